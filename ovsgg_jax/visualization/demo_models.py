"""The models of `ovsgg demo`, which its page and its HTTP API share."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovsgg_jax.datasets.images import DecodedImage, open_image
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import VG150_OBJECTS, VG150_PREDICATES, SceneGraph, parse_names

if TYPE_CHECKING:
    from ovsgg_jax.inference.predictor import Predictor

MAX_UPLOAD_MEGABYTES = 50


class DemoModels:
    """Runs one prediction at a time, for requests from any thread.

    Attributes:
        predictors: The predictors that a user can select, by their labels. The first is the default.
    """

    def __init__(self, predictors: Mapping[str, "Predictor"]) -> None:
        self.predictors = predictors
        self._prediction_lock = threading.Lock()

    def predict_graph(
        self, image: DecodedImage, model_name: str, objects: str, predicates: str, **options: Any
    ) -> SceneGraph:
        """Returns the graph of `image`.

        Args:
            image: The decoded image.
            model_name: A key of `predictors`.
            objects: A list of object classes as text. If empty, the model's default is used.
            predicates: A list of predicates as text. If empty, the model's default is used.
            **options: Keyword arguments of `Predictor.predict_many`.

        Raises:
            InputError: If `model_name` is unknown, or a list or an option is invalid.
        """
        if model_name not in self.predictors:
            raise InputError(f"model must be one of {list(self.predictors)}, not {model_name!r}")
        # Unlike a command-line argument, the text is never interpreted as a file path.
        object_names = parse_names(objects, VG150_OBJECTS) or None
        predicate_names = parse_names(predicates, VG150_PREDICATES) or None
        with self._prediction_lock:
            (graph,) = self.predictors[model_name].predict_many(
                [image], object_names, predicate_names, **options
            )
        return graph

    def close(self) -> None:
        """Waits for the running prediction and blocks new ones. Exiting during a JAX call would abort."""
        self._prediction_lock.acquire()


def decode_upload(content: bytes, file_name: str) -> DecodedImage:
    """Decodes `content`, the image file that was uploaded as `file_name`.

    Raises:
        InputError: If the file is not a valid image. The message starts with `file_name`.
    """
    file_name = Path(file_name).name
    try:
        image = open_image(content)
    except InputError as error:
        raise InputError(f"{file_name}: {str(error).removeprefix('the image: ')}") from None
    return DecodedImage(SceneGraph(file_name, *image.size), image)
