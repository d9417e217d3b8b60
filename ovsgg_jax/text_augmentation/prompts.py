"""LLM prompts that generate scenes (DPA-SGG, equation 7) and entity descriptions (equation 12).

A scene is a short text that describes an imaginary image. For a novel predicate, a `SceneSpec` has an empty
subject and object.

Cached replies are keyed by the prompt text, so changing any prompt invalidates them.
"""

import random
import re
from collections.abc import Sequence

from ovsgg_jax.graphs import Triplet, normalize_name
from ovsgg_jax.language.llm_client import ChatRequest
from ovsgg_jax.text_augmentation.sampling import SceneSpec

_SCENE_INSTRUCTION = (
    "Describe a photo that shows the given relation, in one or two plain sentences that start with it and "
    "use its words. You may add other things and their relations. Each scene number is another photo."
)
_SCENE_EXAMPLES = (
    (
        "Relation: (boy, feeding, goat)\nScene 1",
        "A boy is feeding a white goat. He wears rubber boots, while a hen pecks at the straw.",
    ),
    (
        "Relation: (?, leaning against, ?), where each ? is one of: cup, ladder, sheep, wall\nScene 4",
        "A wooden ladder is leaning against a brick wall. Ivy covers a small window.",
    ),
)
_DESCRIPTION_INSTRUCTION = (
    "Say how the subject and the object of the relation each look in the scene, as a close crop would show "
    "them: pose, state and appearance. Answer in two short lines that start with Subject: and Object:"
)
_DESCRIPTION_EXAMPLES = (
    (
        "Scene: A boy is feeding a white goat.\nRelation: (boy, feeding, goat)",
        "Subject: a boy bending forward, his open hand stretched out\n"
        "Object: a white goat, its neck raised, chewing",
    ),
    (
        "Scene: A wooden ladder is leaning against a brick wall.\nRelation: (ladder, leaning against, wall)",
        "Subject: a tall, tilted wooden ladder\nObject: a red brick wall, partly hidden by rungs",
    ),
)
_MAX_CANDIDATE_OBJECTS = 12


def build_scene_request(
    spec: SceneSpec, objects: Sequence[str], forbidden_names: Sequence[str]
) -> ChatRequest:
    """Returns the request that generates one scene.

    Args:
        spec: The triplet that the scene must show.
        objects: The object classes. For a novel predicate, the model chooses from a sample of them.
        forbidden_names: The predicates that the reply must not mention.
    """
    subject, predicate, object_ = spec.triplet
    relation = f"({subject or '?'}, {predicate}, {object_ or '?'})"
    if not subject:
        candidates = random.Random(repr(spec)).sample(objects, min(len(objects), _MAX_CANDIDATE_OBJECTS))
        relation += f", where each ? is one of: {', '.join(candidates)}"
    instruction = _SCENE_INSTRUCTION + _format_forbidden_names(forbidden_names)
    user_prompt = f"Relation: {relation}\nScene {spec.scene_index + 1}"
    return ChatRequest(instruction, _SCENE_EXAMPLES, user_prompt, max_tokens=96, temperature=1.0)


def parse_scene_reply(reply: str, spec: SceneSpec, objects: Sequence[str]) -> str | None:
    """Returns `reply` on one line, or None if it names neither entity of `spec`, as in a refusal.

    For a novel predicate, the reply must name one of `objects` instead.
    """
    names = spec.triplet[::2] if spec.triplet[0] else objects
    alternatives = "|".join(re.escape(normalize_name(name)) for name in names)
    return " ".join(reply.split()) if re.search(rf"(?<!\w)({alternatives})", normalize_name(reply)) else None


def build_description_request(scene: str, triplet: Triplet, forbidden_names: Sequence[str]) -> ChatRequest:
    """Returns the request that describes the subject and the object of a triplet.

    Args:
        scene: The text of the scene.
        triplet: The triplet, with the words that `scene` uses.
        forbidden_names: The predicates that the reply must not mention.
    """
    instruction = _DESCRIPTION_INSTRUCTION + _format_forbidden_names(forbidden_names)
    user_prompt = f"Scene: {scene}\nRelation: ({', '.join(triplet)})"
    return ChatRequest(instruction, _DESCRIPTION_EXAMPLES, user_prompt, max_tokens=80)


def parse_description_reply(reply: str) -> tuple[str, str] | None:
    """Returns the subject and object descriptions in `reply`, or None if either is missing."""
    subject, object_ = (
        re.search(rf"^[^\w\n]*{role}\b[^:\n]*:[^\w\n]*(\w.*)", reply, re.IGNORECASE | re.MULTILINE)
        for role in ("subject", "object")
    )
    return (subject[1].strip(), object_[1].strip()) if subject and object_ else None


def _format_forbidden_names(names: Sequence[str]) -> str:
    """Returns an instruction to avoid `names`, since a reply that mentions one of them is discarded."""
    return f"\nNever use any form of these words: {'; '.join(names)}." if names else ""
