"""Samples the class names of a training image's prompt, at a cost independent of the vocabulary size."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from ovsgg_jax.datasets.graph_table import build_graph_table
from ovsgg_jax.graphs import Names, SceneGraph, normalize_name


class NameSampler:
    """Samples a fixed number of distinct names.

    Attributes:
        names: All candidate names.
        sample_size: The number of names in a sample.
    """

    def __init__(self, names: Sequence[str], sample_size: int, *, by_rank: bool = False) -> None:
        """Indexes the candidates.

        Args:
            names: The candidate names.
            sample_size: The number of names in a sample. If there are no more candidates than that, every
                sample has all of them, in order.
            by_rank: Whether to sample from Zipf's distribution: the nth name about 1/n as often as the first,
                for `names` that are sorted most frequent first. Otherwise sampling is uniform.
        """
        self.names = tuple(names)
        self.sample_size = min(sample_size, len(names))
        self._by_rank = by_rank
        self._name_index = {normalize_name(name): index for index, name in enumerate(names)}

    @property
    def samples_all_names(self) -> bool:
        return self.sample_size == len(self.names)

    def get_indices(self, names: Iterable[str]) -> list[int]:
        """Returns the index of each of `names` in `self.names`."""
        return [self._name_index[normalize_name(name)] for name in names]

    def sample_names(self, required_names: Iterable[str], rng: np.random.Generator) -> Names:
        """Returns `required_names`, followed by names sampled with `rng`, up to `sample_size` in total."""
        if self.samples_all_names:
            return self.names
        name_count = len(self.names)
        indices = dict.fromkeys(self.get_indices(required_names))  # An ordered set.
        while (missing_count := self.sample_size - len(indices)) > 0:
            quantiles = rng.random(missing_count)
            positions = (name_count + 1) ** quantiles - 1 if self._by_rank else name_count * quantiles
            indices |= dict.fromkeys(positions.astype(int).clip(max=name_count - 1).tolist())
        return tuple(self.names[index] for index in indices)


@dataclasses.dataclass(frozen=True)
class PromptSampler:
    """Samples the objects and predicates of a prompt. Every image gets the same number of each.

    Attributes:
        objects: Samples from the annotated object classes.
        predicates: Samples from the annotated predicates.
        teacher_predicates: Samples from the teacher's predicates that have no annotations.
    """

    objects: NameSampler
    predicates: NameSampler
    teacher_predicates: NameSampler

    @property
    def samples_all_names(self) -> bool:
        """Whether every image gets the same prompt."""
        samplers = self.objects, self.predicates, self.teacher_predicates
        return all(sampler.samples_all_names for sampler in samplers)

    def sample_names(self, graph: SceneGraph, rng: np.random.Generator) -> tuple[Names, Names]:
        """Returns objects and predicates that include those of `graph`, with others sampled by `rng`."""
        objects = self.objects.sample_names((node.name for node in graph.objects), rng)
        return objects, self.sample_predicates(graph, rng)

    def sample_predicates(self, graph: SceneGraph, rng: np.random.Generator) -> Names:
        """Returns annotated predicates that include those of `graph`, followed by teacher predicates.

        All random choices use `rng`.
        """
        annotated_predicates = self.predicates.sample_names(
            (relation.predicate for relation in graph.relations), rng
        )
        return annotated_predicates + self.teacher_predicates.sample_names((), rng)


def build_annotated_samplers(
    graphs: Sequence[SceneGraph], objects: Names, predicates: Names, sample_size: int
) -> tuple[NameSampler, NameSampler]:
    """Returns uniform samplers of the annotated objects and predicates.

    Args:
        graphs: The training annotations.
        objects: The candidate object classes.
        predicates: The candidate predicates.
        sample_size: The size of each sample, which is raised if one graph has more classes. 0 means all.
    """
    if not sample_size:
        return NameSampler(objects, len(objects)), NameSampler(predicates, len(predicates))
    table = build_graph_table(graphs)
    max_object_count = int(table.count_distinct_classes("objects").max())
    max_predicate_count = int(table.count_distinct_classes("predicates").max())
    return (
        NameSampler(objects, max(sample_size, max_object_count)),
        NameSampler(predicates, max(sample_size, max_predicate_count)),
    )
