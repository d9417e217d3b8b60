"""Batches of annotated boxes and their detector features. A batch depends only on the seed and the step.

They train the edge head, OvSGTR's relation classifier.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from ovsgg_jax.datasets.targets import (
    build_edge_matrix,
    build_targets,
    count_max_edges,
    shuffle_relations,
    stack_trees,
)
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.methods.ovsgtr.data.name_sampling import NameSampler, PromptSampler
from ovsgg_jax.methods.ovsgtr_owlvit.loss import EdgeHeadExample
from ovsgg_jax.training.batch_iterator import get_epoch_indices

_RNG_STREAM = 1  # Stream 0 shuffles the epochs.


class EdgeHeadBatchSource:
    """Maps a step to its batch: `source[step]`.

    Args:
        graphs: The training graphs.
        box_features: One row per box of `graphs`, or None to train without image features.
        prompt_sampler: Samples the predicates that each image is scored against.
        config: The run's config, for `seed`, `batch_size` and `data.max_boxes`.

    Attributes:
        predicates: The annotated predicates, then the teacher's. Examples hold indices into these.
        box_capacity: The padded number of boxes per example.
        max_edge_count: The largest number of edges in one graph.
    """

    def __init__(
        self,
        graphs: Sequence[SceneGraph],
        box_features: Float[np.ndarray, "boxes feature_dim"] | None,
        prompt_sampler: PromptSampler,
        config: ConfigDict,
    ) -> None:
        self._graphs, self._box_features = graphs, box_features
        self._prompt_sampler, self._config = prompt_sampler, config
        self.predicates = NameSampler(
            prompt_sampler.predicates.names + prompt_sampler.teacher_predicates.names, 0
        )
        box_counts = [len(graph.objects) for graph in graphs]
        self._box_offsets = np.cumsum([0, *box_counts])
        self.box_capacity = min(max(box_counts), config.data.max_boxes)
        self.max_edge_count = count_max_edges(graphs)

    def __getitem__(self, step: int) -> EdgeHeadExample:
        seed, batch_size = self._config.seed, self._config.batch_size
        rng = np.random.default_rng([seed, _RNG_STREAM, step])
        indices = get_epoch_indices(
            seed, len(self._graphs), range(step * batch_size, (step + 1) * batch_size)
        )
        return stack_trees([self._build_example(index, rng) for index in indices])

    def _build_example(self, graph_index: int, rng: np.random.Generator) -> EdgeHeadExample:
        graph, capacity = self._graphs[graph_index], self.box_capacity
        box_indices = np.arange(len(graph.objects))
        if len(box_indices) > capacity:
            box_indices = rng.permutation(box_indices)[:capacity]
            graph = graph.keep(box_indices.tolist())  # `keep` selects objects by index.
        graph = shuffle_relations(graph, rng)
        predicates = self._prompt_sampler.sample_predicates(graph, rng)

        # The padding repeats valid boxes. The loss samples no pair that includes a padded box.
        feature_rows = self._box_offsets[graph_index] + np.resize(box_indices, capacity)
        class_indices = self._prompt_sampler.objects.get_indices(node.name for node in graph.objects)
        targets = dataclasses.replace(
            build_targets(graph, (), capacity),
            class_indices=np.resize(class_indices, capacity).astype(np.int32),  # type: ignore[arg-type]
        )
        return EdgeHeadExample(
            targets=targets,
            box_features=None if self._box_features is None else self._box_features[feature_rows],
            aspect_ratio=np.float32(graph.width / graph.height),  # type: ignore[arg-type]
            predicate_indices=np.array(self.predicates.get_indices(predicates), np.int32),  # type: ignore[arg-type]
            edges=build_edge_matrix(graph, predicates, capacity),  # type: ignore[arg-type]
        )
