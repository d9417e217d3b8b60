"""The Gradio interface of `ovsgg demo`: its components and event handlers."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gradio as gr

from ovsgg_jax.datasets.images import DecodedImage
from ovsgg_jax.datasets.photos import sample_photo
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.graphs.jsonl import format_graph_line
from ovsgg_jax.visualization.demo_models import MAX_UPLOAD_MEGABYTES, DemoModels, decode_upload
from ovsgg_jax.visualization.demo_sessions import (
    MAX_SESSIONS,
    DemoPrediction,
    DemoSession,
    DemoSettings,
    SessionStore,
)
from ovsgg_jax.visualization.drawing import downscale_for_drawing, draw_panels
from ovsgg_jax.visualization.templates import render_template

if TYPE_CHECKING:
    from ovsgg_jax.inference.empty_results import EmptyGraphExplanation

_LOW_SCORE_THRESHOLD = 0.1
_MAX_RELATIONS = 20
_SESSION_EXPIRED_MESSAGE = "This page's session has expired, so its image was reset to the sample."
# Gradio reloads the page after a lost connection, and every page load gets a new session id.
_READ_SESSION_ID_SCRIPT = "() => sessionStorage.getItem('ovsgg-session') ?? ''"
_WRITE_SESSION_ID_SCRIPT = "id => { sessionStorage.setItem('ovsgg-session', id); }"
# In a narrow window, the output column is below the controls.
_SCROLL_TO_OUTPUT_SCRIPT = """() => {
    const output = document.getElementById('output');
    if (output.getBoundingClientRect().top > innerHeight / 2) output.scrollIntoView();
}"""


class Demo:
    """The components and event handlers of the demo's page.

    Args:
        models: The models that a user can select.
    """

    def __init__(self, models: DemoModels) -> None:
        self._models = models
        self._sessions = SessionStore()
        image = decode_upload(sample_photo().read_bytes(), sample_photo().name)
        settings = [DemoSettings(name) for name in models.predictors]
        # Every model runs once at startup, so that downloads and their errors never happen during a request.
        predictions = [self._run_model(image, model_settings) for model_settings in settings]
        self._initial_session = DemoSession(image, settings[0], predictions[0])

    def build_interface(self) -> gr.Blocks:
        """Returns the Gradio interface, with its event handlers connected."""
        with gr.Blocks(title="Scene graphs", analytics_enabled=False, fill_width=True) as interface:
            session_id = gr.Textbox(visible=False)
            with gr.Row():
                with gr.Column(scale=0, min_width=340):
                    gr.HTML("<h1>Scene graphs</h1><p>Upload an image, and enter the classes to predict.</p>")
                    # Unlike gr.Image, gr.File passes on the file's original bytes.
                    upload = gr.File(label=f"Image, up to {MAX_UPLOAD_MEGABYTES} MB", height=150)
                    objects = _build_vocabulary_textbox("Objects", "person, horse, hat")
                    predicates = _build_vocabulary_textbox("Predicates", "riding, wearing")
                    model = gr.Dropdown(list(self._models.predictors), label="Model", filterable=False)
                    threshold_checkbox = gr.Checkbox(label=f"Include scores down to {_LOW_SCORE_THRESHOLD}")
                    button = gr.Button("Predict", variant="primary")
                with gr.Column(min_width=340, elem_id="output"):
                    min_score = gr.Slider(0, 1, 0, step=0.01, label="Score threshold")
                    view = gr.HTML(self._render_session(self._initial_session), min_height=400)

            settings = [model, objects, predicates, threshold_checkbox]  # The fields of `DemoSettings`.
            # Gradio's preprocessing would alter a file name, and log a traceback for an invalid threshold.
            options: dict[str, Any] = {"preprocess": False, "trigger_mode": "always_last"}
            # One queue for prediction and one for rendering keep the results in request order.
            predict_options: dict[str, Any] = options | {
                "concurrency_id": "predict",
                "show_progress_on": view,
            }
            render_options: dict[str, Any] = options | {"concurrency_id": "render", "show_progress": "hidden"}
            submit_triggers = [button.click, objects.submit, predicates.submit]
            predict_triggers = [*submit_triggers, model.change, threshold_checkbox.change]
            for event in (
                upload.upload(self.handle_upload, [upload, *settings], upload, **predict_options),
                gr.on(predict_triggers, self.update_prediction, settings, **predict_options),
            ):
                event.success(self.render_result, min_score, view, **render_options)
            min_score.change(self.render_result, min_score, view, **render_options)
            gr.on([upload.upload, *submit_triggers], js=_SCROLL_TO_OUTPUT_SCRIPT, fn=None)
            interface.load(
                self.restore_session,
                session_id,
                [session_id, *settings, min_score, view],
                js=_READ_SESSION_ID_SCRIPT,
                **render_options,
            ).success(None, session_id, js=_WRITE_SESSION_ID_SCRIPT)
        interface.state_session_capacity = MAX_SESSIONS
        return interface

    def restore_session(self, request: gr.Request, previous_id: str) -> tuple[Any, ...]:
        """Starts the session of a loaded page as a copy of the browser tab's previous session.

        Args:
            request: Identifies the new session.
            previous_id: The id of the session before a reload. It is empty in a new tab.

        Returns:
            The new id, the values of the settings' controls, the score threshold and the result's HTML.
        """
        previous = self._sessions.find_session(previous_id)
        session = self._sessions.add_session(request.session_hash, replace(previous or self._initial_session))
        if previous:
            return request.session_hash, *session.settings, session.min_score, self._render_session(session)
        if previous_id:
            gr.Warning(_SESSION_EXPIRED_MESSAGE)
        return request.session_hash, *[gr.skip()] * (len(session.settings) + 2)

    def handle_upload(self, request: gr.Request, file: dict[str, str], *settings: Any) -> None:
        """Decodes an uploaded image, deletes the file and predicts. The result, None, clears the component.

        Args:
            request: Identifies the session.
            file: Gradio's record of the upload, with `path` and `orig_name`.
            *settings: The fields of `DemoSettings`.
        """
        session = self._sessions.add_session(request.session_hash, replace(self._initial_session))
        try:
            session.image = decode_upload(Path(file["path"]).read_bytes(), file["orig_name"])
        except InputError as error:
            session.result = str(error)
            return
        finally:
            Path(file["path"]).unlink(missing_ok=True)
        self.update_prediction(request, *settings)

    def update_prediction(self, request: gr.Request, *settings: Any) -> None:
        """Predicts the graph of the session of `request`. `settings` are the fields of `DemoSettings`."""
        session = self._get_session(request)
        session.settings = DemoSettings(*settings)
        try:
            session.result = self._run_model(session.image, session.settings)
        except InputError as error:
            session.result = str(error)

    def render_result(self, request: gr.Request, min_score: float | None) -> str:
        """Returns the HTML of the result for `request`, without relations that score below `min_score`."""
        if not 0 <= (min_score := min_score or 0) <= 1:
            message = f"The score threshold must be from 0 to 1, not {min_score}."
            return render_template("demo.html", error_message=message)
        session = self._get_session(request)
        session.min_score = min_score
        return self._render_session(session)

    def _get_session(self, request: gr.Request) -> DemoSession:
        if session := self._sessions.find_session(request.session_hash):
            return session
        gr.Warning(_SESSION_EXPIRED_MESSAGE)
        return self._sessions.add_session(request.session_hash, replace(self._initial_session))

    def _render_session(self, session: DemoSession) -> str:
        if isinstance(result := session.result, str):
            return render_template("demo.html", error_message=result)
        graph, labels = filter_graph(result.graph, session.min_score)
        is_novel = self._models.predictors[result.model_name].is_novel
        return render_template(
            "demo.html",
            error_message=None,
            graph=graph,
            labels=labels,
            explanation=result.explanation,
            is_at_limit=len(result.graph.relations) == _MAX_RELATIONS,
            hidden_count=len(result.graph.relations) - len(graph.relations),
            panels=draw_panels(graph, result.image, is_novel, len(graph.relations), labels=labels),
            file_name=f"{Path(graph.image or '').stem}.jsonl",
            file_text=format_graph_line(graph, Path().resolve()) + "\n",
        )

    def _run_model(self, image: DecodedImage, settings: DemoSettings) -> DemoPrediction:
        model_name, objects, predicates, include_low_scores = settings
        explanations: list[EmptyGraphExplanation] = []
        graph = self._models.predict_graph(
            image,
            model_name,
            objects or "",
            predicates or "",
            top_k=_MAX_RELATIONS,
            min_score=_LOW_SCORE_THRESHOLD if include_low_scores else None,
            # `distinct` drops duplicate detections.
            distinct=True,
            on_empty=explanations.append,
        )
        explanation = _format_explanation(explanations[0], include_low_scores) if explanations else None
        return DemoPrediction(graph, downscale_for_drawing(image.image), model_name, explanation)


def filter_graph(graph: SceneGraph, min_score: float) -> tuple[SceneGraph, list[str]]:
    """Removes the relations of `graph` that score below `min_score`, then such objects with no relation.

    Returns:
        The filtered graph, and its objects' labels in the unfiltered graph, so "person #2" keeps its number.
    """
    relations = tuple(edge for edge in graph.relations if (edge.score or 0) >= min_score)
    graph = replace(graph, relations=relations)
    hidden_indices = {
        index for index in graph.get_unrelated_indices() if (graph.objects[index].score or 0) < min_score
    }
    labels = {
        index: label for index, label in enumerate(graph.format_labels()) if index not in hidden_indices
    }
    return graph.keep(labels), list(labels.values())  # `keep` selects objects by index.


def _format_explanation(explanation: "EmptyGraphExplanation", include_low_scores: bool) -> str:
    can_lower_threshold = not include_low_scores and (explanation.min_score or 0) >= _LOW_SCORE_THRESHOLD
    checkbox_hint = ", or select the checkbox above the button" if can_lower_threshold else ""
    return f"{explanation.cause}. Try more common English class names{checkbox_hint}."


def _build_vocabulary_textbox(label: str, example: str) -> gr.Textbox:
    return gr.Textbox(
        label=label, info=f"Comma-separated: {example}", placeholder="The model's default", max_lines=4
    )
