"""Measures how many of the teacher's unannotated predictions the student retains, without novel labels."""

import functools
from collections.abc import Callable, Sequence

from ml_collections import ConfigDict

from ovsgg_jax.graphs import Names, SceneGraph
from ovsgg_jax.inference.postprocessing import OutputOptions
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.training.vocabulary import collect_vocabulary, exclude_names, rank_names_by_frequency
from ovsgg_jax.weights.stored_model import StoredModel

_IMAGE_COUNT = 32
_MAX_PREDICATE_COUNT = 50  # For the annotated and for the unannotated predicates.
_TEACHER_TOP_K = 20
_STUDENT_TOP_K = 50

_RelationKey = tuple[int, int, str, int]
"""The image index, subject index, predicate and object index of a predicted relation."""


class TeacherAgreement:
    """Compares the PredCls predictions of a student and its teacher on a sample of training images.

    The reference relations are those of the teacher's top 20 in which neither the pair nor the predicate is
    annotated. The agreement is the fraction of them, weighted by the teacher's scores, in the student's
    top 50.
    """

    def __init__(
        self,
        load_teacher: Callable[[], StoredModel],
        graphs: Sequence[SceneGraph],
        teacher_predicates: Names,
        config: ConfigDict,
    ) -> None:
        """Selects the images and the candidate predicates.

        Args:
            load_teacher: Returns the teacher. It is called at most once, at the first measurement.
            graphs: The training annotations.
            teacher_predicates: The teacher's predicates, most frequent first.
            config: Provides `model.dtype`.
        """
        annotated_predicates = rank_names_by_frequency(graphs)[1]
        self._unannotated_predicates = exclude_names(teacher_predicates, annotated_predicates)[
            :_MAX_PREDICATE_COUNT
        ]
        self._predicates = annotated_predicates[:_MAX_PREDICATE_COUNT] + self._unannotated_predicates
        self._graphs = graphs[:: max(len(graphs) // _IMAGE_COUNT, 1)][:_IMAGE_COUNT]
        self._load_teacher = load_teacher
        self._dtype = config.model.dtype

    def __call__(self, student: StoredModel) -> float | None:
        """Returns the agreement of `student`, from 0 to 1, or None if there are no reference relations."""
        total_score = sum(self._reference_scores.values())
        if not total_score:
            return None
        student_scores = self._predict_relations(student, _STUDENT_TOP_K)
        return (
            sum(score for key, score in self._reference_scores.items() if key in student_scores) / total_score
        )

    @functools.cached_property
    def _reference_scores(self) -> dict[_RelationKey, float]:
        if not self._unannotated_predicates:
            return {}
        annotated_pairs = [
            {(relation.subject, relation.object) for relation in graph.relations} for graph in self._graphs
        ]
        teacher_scores = self._predict_relations(self._load_teacher(), _TEACHER_TOP_K)
        return {
            (image_index, subject, predicate, object_): score
            for (image_index, subject, predicate, object_), score in teacher_scores.items()
            if predicate in self._unannotated_predicates
            and (subject, object_) not in annotated_pairs[image_index]
        }

    def _predict_relations(self, model: StoredModel, top_k: int) -> dict[_RelationKey, float]:
        predictor = Predictor(model.with_feature_cache(), self._dtype)
        objects = collect_vocabulary(self._graphs)[0]
        predictions = predictor.try_predict_stream(
            self._graphs,
            objects,
            self._predicates,
            annotation_kind="objects",  # PredCls: the ground-truth boxes and classes are inputs.
            options=OutputOptions(top_k, min_score=0),
        )
        return {
            (image_index, relation.subject, relation.predicate, relation.object): relation.score or 0
            for image_index, prediction in enumerate(predictions)
            if isinstance(prediction, SceneGraph)  # The input pipeline already reports unreadable images.
            for relation in prediction.relations
        }
