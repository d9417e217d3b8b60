"""The HTTP API of `ovsgg demo`. It is stateless, and every error response is `{"detail": message}`."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Form, Request, Response, UploadFile
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.jsonl import format_graph_line
from ovsgg_jax.visualization.demo_models import MAX_UPLOAD_MEGABYTES, DemoModels, decode_upload

_PREDICT_PATH = "/api/predict"
_MAX_TOP_K = 200  # A larger value would compile the model again.


class PredictForm(BaseModel, extra="forbid"):
    """The form fields of a prediction request. They correspond to the options of `ovsgg predict`."""

    image: UploadFile
    model: str = ""
    objects: str = ""
    predicates: str = ""
    top_k: int | None = Field(None, ge=1, le=_MAX_TOP_K)
    min_score: float | None = Field(None, ge=0, le=1)
    distinct: bool = False  # whether to drop duplicate detections


def add_api_routes(application: FastAPI, models: DemoModels) -> None:
    """Adds the routes that list and run `models` to `application`."""
    application.middleware("http")(_check_request)
    application.exception_handler(RequestValidationError)(_report_invalid_fields)

    @application.get("/api/models")
    def list_models() -> list[str]:
        return list(models.predictors)

    @application.post(_PREDICT_PATH)
    def predict_graph(form: Annotated[PredictForm, Form()]) -> Response:
        try:
            image = decode_upload(form.image.file.read(), form.image.filename or "upload")
            model_name = form.model or next(iter(models.predictors))
            options = form.model_dump(include={"top_k", "min_score", "distinct"}, exclude_none=True)
            graph = models.predict_graph(image, model_name, form.objects, form.predicates, **options)
        except InputError as error:
            return _build_error_response(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
        return Response(format_graph_line(graph, Path().resolve()) + "\n", media_type="application/json")


async def _check_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Rejects an oversized prediction request before FastAPI stores its body, and any query parameters."""
    if request.scope["path"] == _PREDICT_PATH and request.method == "POST":
        if "content-length" not in request.headers:
            return _build_error_response(HTTPStatus.LENGTH_REQUIRED, "the Content-Length header is required")
        if int(request.headers["content-length"]) > MAX_UPLOAD_MEGABYTES << 20:
            message = f"the request is larger than {MAX_UPLOAD_MEGABYTES} MB"
            return _build_error_response(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)
        if request.query_params:
            message = f"{', '.join(request.query_params)}: send options as form fields, not in the URL"
            return _build_error_response(HTTPStatus.UNPROCESSABLE_ENTITY, message)
    return await call_next(request)


def _report_invalid_fields(request: Request, error: RequestValidationError) -> Response:
    message = "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
    return _build_error_response(HTTPStatus.UNPROCESSABLE_ENTITY, message)


def _build_error_response(status: HTTPStatus, message: str) -> Response:
    return JSONResponse({"detail": message}, status)
