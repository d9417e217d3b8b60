"""The frequency baseline, which predicts predicates from the subject and object classes alone."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from itertools import permutations

from ovsgg_jax.evaluation.matching import rank_relations
from ovsgg_jax.graphs import Relation, SceneGraph, normalize_name


class FrequencyBaseline:
    """Scores a triplet by P(predicate | subject class, object class), estimated from the training graphs.

    Args:
        graphs: The training graphs.
    """

    def __init__(self, graphs: Iterable[SceneGraph]) -> None:
        self._pair_counts: Counter[tuple[str, ...]] = Counter()
        self._triplet_counts: Counter[tuple[str, ...]] = Counter()
        self._predicate_counts: Counter[str] = Counter()
        self._display_names: dict[str, str] = {}
        for graph in graphs:
            classes = [normalize_name(node.name) for node in graph.objects]
            self._pair_counts.update(permutations(classes, 2))
            for edge in graph.relations:
                predicate = normalize_name(edge.predicate)
                self._display_names.setdefault(predicate, edge.predicate)
                self._predicate_counts[predicate] += 1
                self._triplet_counts[classes[edge.subject], predicate, classes[edge.object]] += 1
        self._total_pair_count = max(self._pair_counts.total(), 1)
        self._get_ranking = cache(self._rank_predicates)

    def predict(self, graph: SceneGraph, *, top_k: int = 100, predicates_per_pair: int = 1) -> SceneGraph:
        """Predicts relations between the given objects, as in predicate classification (PredCls).

        Args:
            graph: Supplies the objects. Its relations are ignored.
            top_k: The maximum number of relations to return.
            predicates_per_pair: The maximum number of relations for each ordered pair of objects.
        """
        classes = [normalize_name(node.name) for node in graph.objects]
        relations = [
            Relation(subject, self._display_names[predicate], object_, score)
            for subject, object_ in permutations(range(len(classes)), 2)
            for predicate, score in self._get_ranking(classes[subject], classes[object_])[
                :predicates_per_pair
            ]
        ]
        return replace(graph, relations=tuple(rank_relations(relations)[:top_k]))

    def _rank_predicates(self, subject: str, object_: str) -> list[tuple[str, float]]:
        """Returns every predicate with its score, in descending order of score."""
        # One pseudo-count, distributed as the predicate prior, also gives unseen classes a ranking.
        pair_count = self._pair_counts[subject, object_] + 1
        scores = {}
        for predicate, count in self._predicate_counts.items():
            prior = count / self._total_pair_count
            scores[predicate] = (self._triplet_counts[subject, predicate, object_] + prior) / pair_count
        return sorted(scores.items(), key=lambda item: (-item[1], item[0]))
