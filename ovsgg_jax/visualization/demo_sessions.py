"""The state of each page of `ovsgg demo`. Unlike Gradio's own state, it can be restored after a reload."""

import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from ovsgg_jax.datasets.images import DecodedImage
from ovsgg_jax.graphs import SceneGraph

MAX_SESSIONS = 16  # Each stores a decoded image.


class DemoSettings(NamedTuple):
    """The values of the controls that determine a prediction.

    Attributes:
        model_name: The label of the selected model.
        objects: A list of object classes as text. If empty, the model's default is used.
        predicates: A list of predicates as text. If empty, the model's default is used.
        include_low_scores: Whether to replace the model's default thresholds with one low threshold.
    """

    model_name: str
    objects: str = ""
    predicates: str = ""
    include_low_scores: bool = False


class DemoPrediction(NamedTuple):
    """A predicted graph, with what is needed to render it.

    Attributes:
        graph: The predicted graph.
        image: A downscaled copy of the input image.
        model_name: The label of the model that predicted it.
        explanation: Why the graph has no relations, if it has none.
    """

    graph: SceneGraph
    image: Image.Image
    model_name: str
    explanation: str | None


@dataclass
class DemoSession:
    """The state of one page.

    Attributes:
        image: The last valid upload, or the sample image.
        settings: The settings of the last request.
        result: Its prediction, or its error message.
        min_score: The score threshold of the displayed graph.
    """

    image: DecodedImage
    settings: DemoSettings
    result: DemoPrediction | str
    min_score: float = 0


class SessionStore:
    """A thread-safe mapping of ids to the `MAX_SESSIONS` most recently used sessions."""

    def __init__(self) -> None:
        self._sessions: OrderedDict[str | None, DemoSession] = OrderedDict()
        self._lock = threading.Lock()

    def find_session(self, session_id: str | None) -> DemoSession | None:
        """Returns the session `session_id` and marks it as used, or returns None if it is not stored."""
        with self._lock:
            if session_id in self._sessions:
                self._sessions.move_to_end(session_id)
            return self._sessions.get(session_id)

    def add_session(self, session_id: str | None, session: DemoSession) -> DemoSession:
        """Stores `session` unless `session_id` already has one, and returns the stored session."""
        with self._lock:
            session = self._sessions.setdefault(session_id, session)
            if len(self._sessions) > MAX_SESSIONS:
                self._sessions.popitem(last=False)
            return session
