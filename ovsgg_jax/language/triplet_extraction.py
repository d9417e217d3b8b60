"""Extracts triplets from text with a language model (equation 10 of DPA-SGG)."""

import re
from collections.abc import Sequence

from ovsgg_jax.graphs import Triplet
from ovsgg_jax.language.llm_client import ChatRequest, LlmClient

# The prompt is part of the reply cache's key, so any edit invalidates users' cached replies.
_INSTRUCTION = (
    "List the visible relations between things in the text, one a line, as (subject, predicate, object). "
    "Name each thing with a singular noun, without adjectives, and keep the text's verbs and prepositions. "
    "If there is no relation, answer: none"
)
_FEW_SHOT_EXAMPLES = (
    (
        "A young woman holding a red umbrella stands beside two parked bicycles.",
        "(woman, holding, umbrella)\n(woman, standing beside, bicycle)",
    ),
    ("A bright, cloudless day.", "none"),
    (
        "Steam rises from a mug on the desk, where a grey cat is touching the keyboard.",
        "(steam, rising from, mug)\n(mug, on, desk)\n(cat, touching, keyboard)",
    ),
)
_BRACKETED_PATTERN = re.compile(r"[(\[]([^()\[\]\n]*)[)\]]")
_MAX_NAME_WORDS = 6


def extract_triplets(client: LlmClient, texts: Sequence[str]) -> list[list[Triplet] | None]:
    """Returns the triplets of each of `texts`, or None where `client` got no reply or a malformed one."""
    requests = [build_triplet_request(text) for text in texts]
    return client.complete_requests(requests, lambda _, reply: parse_triplet_reply(reply), "triplets")


def build_triplet_request(text: str) -> ChatRequest:
    """Returns the request for the triplets of `text`."""
    return ChatRequest(_INSTRUCTION, _FEW_SHOT_EXAMPLES, text, max_tokens=160)


def parse_triplet_reply(reply: str) -> list[Triplet] | None:
    """Returns the triplets in `reply`: an empty list if it reports none, and None if it is malformed."""
    if re.fullmatch(r"\W*(none)\W*|\[\s*\]", reply, re.IGNORECASE):
        return []
    return parse_bracketed_triplets(reply.lower()) or None


def parse_bracketed_triplets(text: str) -> list[Triplet]:
    """Returns each distinct `(a, b, c)` or `["a", "b", "c"]` in `text`. Truncated triplets are ignored."""
    triplets = []
    for group in _BRACKETED_PATTERN.findall(text):
        names = [" ".join(name.replace("_", " ").strip(" \t\"'`*").split()) for name in group.split(",")]
        if len(names) == 3 and all(0 < len(name.split()) <= _MAX_NAME_WORDS for name in names):
            triplets.append((names[0], names[1], names[2]))
    return [triplet for triplet in dict.fromkeys(triplets) if triplet != ("subject", "predicate", "object")]
