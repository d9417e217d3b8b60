"""Reduces noun phrases with "of" and "'s" to their head nouns, and extracts the relations inside them.

A chunk's connector is the tokens between the previous chunk and it. `connector_tags` has one letter per
token. These are used here (the `tokens` module lists all):

    O of   S possessive 's   P preposition
"""

from collections.abc import Iterable, Sequence

from ovsgg_jax.graphs import Triplet
from ovsgg_jax.language.caption_parser import lexicon
from ovsgg_jax.language.caption_parser.chunking import NounChunk
from ovsgg_jax.language.caption_parser.tokens import Token


def reduce_noun_phrases(chunks: Iterable[NounChunk]) -> tuple[list[NounChunk], list[Triplet]]:
    """Merges the `chunks` of each complex noun phrase.

    Returns:
        One chunk for each phrase such as "a cow's head", and triplets such as (cow, has, head).
    """
    chunk_list = _remove_partitives(chunks)
    heads: list[NounChunk] = []
    triplets: list[Triplet] = []
    governor: NounChunk | None = None  # The noun before "of", while its list of complements can continue.
    complements: list[NounChunk] = []
    for index, chunk in enumerate(chunk_list):
        previous_chunk = chunk_list[index - 1]
        if governor is not None and chunk.name and _continues_list(governor, complements, chunk_list[index:]):
            complements.append(chunk)
            triplets.append(_relate_complement(governor, chunk))
            continue
        governor = None
        if not heads or not chunk.name or chunk.connector_tags not in ("S", "O"):
            heads.append(chunk)
        elif chunk.connector_tags == "O":
            governor, complements = previous_chunk, [chunk]
            triplets.append(_relate_complement(governor, chunk))
        elif (side := _get_side(chunk)) and heads[-1].connector_tags.endswith("P"):
            # "on the sofa's left side" becomes "to the left of the sofa".
            connector = [*heads[-1].connector[:-1], Token(f"to the {side} of", "P")]
            heads[-1] = heads[-1]._replace(connector=connector)
        else:
            triplets.append((previous_chunk.name, "has", chunk.name))
            if heads[-1].name == previous_chunk.name:
                heads[-1] = heads[-1]._replace(name=chunk.name)
    return heads, triplets


def _remove_partitives(chunks: Iterable[NounChunk]) -> list[NounChunk]:
    """Removes nouns of quantity before "of": "a slice of pizza" becomes "a pizza"."""
    result: list[NounChunk] = []
    for chunk in chunks:
        if result and chunk.name and chunk.connector_tags == "O" and result[-1].head in lexicon.PARTITIVES:
            result[-1] = result[-1]._replace(name=chunk.name)
        else:
            result.append(chunk)
    return result


def _relate_complement(governor: NounChunk, complement: NounChunk) -> Triplet:
    """Returns the triplet for "GOVERNOR of COMPLEMENT": "a bowl of soup" gives (soup, in, bowl)."""
    if governor.head in lexicon.CONTAINER_PREPOSITIONS:
        return complement.name, lexicon.CONTAINER_PREPOSITIONS[governor.head], governor.name
    return governor.name, "of", complement.name


def _continues_list(
    governor: NounChunk, complements: Sequence[NounChunk], remaining: Sequence[NounChunk]
) -> bool:
    """Returns whether `remaining[0]` is a complement: "a bowl of apples and pears", not "and a spoon"."""
    chunk, next_chunk, first_complement = remaining[0], remaining[1], complements[0]
    if not chunk.is_coordinated or next_chunk.connector_tags == "O" or next_chunk.is_anaphoric:
        return False
    if governor.follows_comma:  # The governor is itself in a list: "a sandwich, a bowl of soup, chips".
        return False
    if governor.head in lexicon.DEPICTIONS:
        return True
    if chunk.head in lexicon.CONTAINER_PREPOSITIONS or chunk.head in lexicon.TABLEWARE:
        can_contain_tableware = (
            governor.head in lexicon.STORAGE_CONTAINERS or first_complement.head in lexicon.TABLEWARE
        )
        return can_contain_tableware and not chunk.determiner
    if chunk.head in lexicon.PEOPLE and first_complement.head not in lexicon.PEOPLE:
        return False
    if first_complement.head in lexicon.DRINKS:  # "a cup of coffee and donuts"
        return chunk.head in lexicon.DRINKS and not chunk.determiner
    if governor.head not in lexicon.CONTAINER_PREPOSITIONS:
        return not first_complement.determiner and not chunk.determiner
    is_list_open = len(complements) > 1 and complements[-1].follows_comma
    return is_list_open or not chunk.determiner or bool(first_complement.determiner)


def _get_side(chunk: NounChunk) -> str | None:
    """Returns "left" or "right" if `chunk` names only a side, as in "left-hand side"."""
    match = lexicon.LEFT_OR_RIGHT_PATTERN.fullmatch(" ".join(token.text for token in chunk.tokens))
    return match["side"] if match else None
