"""Tokenizes a sampled prompt for each training image, at one length so that the step compiles once."""

from collections.abc import Iterable, Sequence

import numpy as np
from tokenizers import Tokenizer

from ovsgg_jax.datasets.graph_table import GraphTable, build_graph_table
from ovsgg_jax.graphs import Names, SceneGraph, normalize_name
from ovsgg_jax.methods.ovsgtr.data.name_sampling import PromptSampler
from ovsgg_jax.models.prompts import (
    PromptTokens,
    compute_prompt_length,
    tokenize_class_names,
    tokenize_prompt,
)

_LENGTH_ESTIMATE_SAMPLE_COUNT = 100


class SampledPromptBuilder:
    """Samples and tokenizes prompts, and pads them all to the same length."""

    def __init__(self, sampler: PromptSampler, tokenizer: Tokenizer, graphs: Sequence[SceneGraph]) -> None:
        """Chooses the padded length.

        Args:
            sampler: Samples the names of a prompt.
            tokenizer: BERT's tokenizer.
            graphs: The training annotations, whose names must fit in their prompts.

        Raises:
            InputError: If any candidate name cannot be tokenized, so that no run fails later by sampling it.
        """
        self._sampler = sampler
        self._tokenizer = tokenizer
        names = sampler.objects.names + sampler.predicates.names + sampler.teacher_predicates.names
        self._token_counts = {
            normalize_name(name): len(token_ids) + 1  # With the closing period.
            for name, token_ids in zip(names, tokenize_class_names(tokenizer, names), strict=True)
        }
        # The worst-case length would be mostly padding, so the maximum is estimated from sampled prompts.
        # `keep(())` removes all objects and relations.
        rng, empty_graph = np.random.default_rng(0), graphs[0].keep(())
        max_sampled_tokens = max(
            self._count_tokens(*sampler.sample_names(empty_graph, rng))
            for _ in range(_LENGTH_ESTIMATE_SAMPLE_COUNT)
        )
        self._max_name_tokens = max_sampled_tokens + self._count_max_required_tokens(
            build_graph_table(graphs)
        )
        objects, predicates = sampler.sample_names(empty_graph, rng)
        self._padded_length = compute_prompt_length(self._max_name_tokens, len(objects), len(predicates))

    def sample_prompt(self, graph: SceneGraph, rng: np.random.Generator) -> tuple[Names, Names, PromptTokens]:
        """Returns the objects, predicates and tokens of a prompt for `graph`, resampled until it fits.

        All random choices use `rng`.
        """
        while True:
            objects, predicates = self._sampler.sample_names(graph, rng)
            if self._count_tokens(objects, predicates) <= self._max_name_tokens:
                tokens = tokenize_prompt(self._tokenizer, objects, predicates, self._padded_length)
                return objects, predicates, tokens

    def _count_max_required_tokens(self, table: GraphTable) -> int:
        """Returns the maximum token count of one graph's class names, over the graphs of `table`.

        Objects or predicates are not counted if their sampler has `samples_all_names`, because the sampled
        token count already includes them.
        """
        weights = np.array([self._token_counts.get(normalize_name(name), 0) for name in table.names])
        token_counts = np.zeros(len(table), np.int64)
        if not self._sampler.objects.samples_all_names:
            token_counts += table.sum_name_weights("objects", weights)
        if not self._sampler.predicates.samples_all_names:
            token_counts += table.sum_name_weights("predicates", weights)
        return int(token_counts.max())

    def _count_tokens(self, objects: Iterable[str], predicates: Iterable[str]) -> int:
        return sum(self._token_counts[normalize_name(name)] for name in (*objects, *predicates))
