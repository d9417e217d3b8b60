"""Builds DPA-SGG's prompts as token ids. Equation numbers refer to the paper.

The global branch compares a predicate with the full image. The local branch compares it with one box, as a
subject ("man riding something") or as an object ("something riding horse").
"""

import functools
from collections.abc import Sequence

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.methods.dpa.network import BRANCHES, GLOBAL, OBJECT, SUBJECT
from ovsgg_jax.models.text_packing import TokenIds
from ovsgg_jax.weights.dual_encoder import DualEncoder, tokenize_text


class PromptBuilder:
    """Builds prompts of a start token, a branch's learned prefix, the names and an end token.

    Prefix tokens have negative ids: id -1 - i stands for row i of the flattened prefixes.

    Args:
        encoder: The dual encoder whose tokenizer and maximum text length apply.
        prefix_length: The number of learned tokens in each branch's prefix.
    """

    def __init__(self, encoder: DualEncoder, prefix_length: int) -> None:
        self._tokenizer = encoder.tokenizer
        self._max_length = encoder.config.text.max_length
        *start_ids, self._end_id = tokenize_text(encoder.tokenizer, "")
        self._prefix_ids = [
            (*start_ids, *(-1 - branch * prefix_length - offset for offset in range(prefix_length)))
            for branch in BRANCHES
        ]
        self._tokenize_name = functools.lru_cache(maxsize=1 << 16)(self._tokenize_name_uncached)

    def build_global_prompts(self, predicates: Sequence[str]) -> list[TokenIds]:
        """Returns the global branch's prompt for each of `predicates` (equation 1)."""
        return [(*self._prefix_ids[GLOBAL], *self._tokenize_name(name), self._end_id) for name in predicates]

    def build_local_prompts(self, objects: Sequence[str], predicates: Sequence[str]) -> list[TokenIds]:
        """Returns the local prompts (equation 4), flattened over [objects, subject or object, predicates]."""
        placeholder_ids = self._tokenize_name("something")
        all_predicate_ids = list(map(self._tokenize_name, predicates))
        return [
            (*self._prefix_ids[branch], *subject_ids, *predicate_ids, *object_ids, self._end_id)
            for name_ids in map(self._tokenize_name, objects)
            for branch, subject_ids, object_ids in (
                (SUBJECT, name_ids, placeholder_ids),
                (OBJECT, placeholder_ids, name_ids),
            )
            for predicate_ids in all_predicate_ids
        ]

    def check_prompt_length(self, objects: Sequence[str], predicates: Sequence[str]) -> None:
        """Raises InputError if a prompt for `objects` and `predicates` exceeds the text encoder's limit."""
        longest_object, longest_predicate = (
            max(names, key=lambda name: len(self._tokenize_name(name))) for names in (objects, predicates)
        )
        length = len(self.build_local_prompts([longest_object], [longest_predicate])[0])
        if length > self._max_length:
            raise InputError(
                f"the prompt for {longest_object!r} and {longest_predicate!r} is too long: it has {length} "
                f"tokens with the learned prefix, and the text encoder reads at most {self._max_length}. Use "
                "shorter names, or train with a lower model.prefix_length"
            )

    def _tokenize_name_uncached(self, name: str) -> TokenIds:
        return tokenize_text(
            self._tokenizer, normalize_name(name).replace("_", " "), add_special_tokens=False
        )
