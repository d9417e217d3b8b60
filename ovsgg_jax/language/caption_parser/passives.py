"""Recognizes the agent of a passive: "by a chef" in "a pizza cut by a chef", but not "parked by a tree".

A connector is the tokens between two noun chunks, here "cut by". A delayed agent is one that another phrase
separates from its verb. These one-letter token tags are used here (the `tokens` module lists all):

    V finite verb   G verb in -ing   E past participle   P preposition or particle   A adverb
"""

from collections.abc import Sequence

from ovsgg_jax.language.caption_parser import lexicon
from ovsgg_jax.language.caption_parser.chunking import NounChunk
from ovsgg_jax.language.caption_parser.tokens import Token
from ovsgg_jax.language.predicates import parse_predicate, to_present_participle


def get_active_predicate(patient: NounChunk, connector: Sequence[Token], agent: NounChunk) -> str | None:
    """Converts a passive to the active voice. A particle remains: "picked up by" gives "picking up".

    Args:
        patient: The grammatical subject, which undergoes the action: "a pizza".
        connector: The tokens between `patient` and `agent`.
        agent: The chunk after `connector`.

    Returns:
        The active predicate, or None unless `connector` is a passive whose "by" introduces an agent.
    """
    verb_index = _find_past_participle(connector)
    if verb_index is None or connector[-1].text != "by":
        return None
    verb, particles = connector[verb_index].text, connector[verb_index + 1 : -1]
    if any(token.tag not in "PA" for token in particles):
        return None
    is_progressive = any(token.text in lexicon.PROGRESSIVE_AUXILIARIES for token in connector[:verb_index])
    if not is_progressive and not _takes_agent(patient, verb, agent):
        return None
    return " ".join([to_present_participle(verb), *(token.text for token in particles if token.tag == "P")])


def get_delayed_agent_predicate(
    patient: NounChunk, verb_connector: Sequence[Token], agent: NounChunk
) -> str | None:
    """Like `get_active_predicate`, for an `agent` after another phrase: "a dog washed in a tub by a man".

    `verb_connector` is the connector that follows `patient`, here "washed in".
    """
    verb_index = _find_past_participle(verb_connector)
    follows_by = [token.text for token in agent.connector] == ["by"]
    if verb_index is None or not follows_by or agent.head not in lexicon.ANIMATE_NOUNS:
        return None
    return get_active_predicate(patient, [*verb_connector[: verb_index + 1], *agent.connector], agent)


def _find_past_participle(connector: Sequence[Token]) -> int | None:
    """Returns the index of the last verb in `connector` if it is a past participle that is not negated."""
    verb_indices = [index for index, token in enumerate(connector) if token.tag in "VGE"]
    if not verb_indices or any(token.text in lexicon.NEGATIONS for token in connector):
        return None
    return verb_indices[-1] if connector[verb_indices[-1]].tag == "E" else None


def _takes_agent(patient: NounChunk, verb: str, agent: NounChunk) -> bool:
    """Returns whether "by" after `verb` introduces who performs the action, and not a location."""
    if verb in lexicon.PLACEMENT_VERBS:
        return False
    if verb in lexicon.UNINFLECTED_PARTICIPLES or verb == "flown":
        return verb not in ("put", "set") or agent.head in lexicon.PEOPLE
    if verb == "walked":
        return patient.head in lexicon.ANIMALS and agent.head in lexicon.PEOPLE
    _, is_passive = parse_predicate(f"{verb} by")
    return is_passive
