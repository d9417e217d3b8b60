"""Attaches the verbs and prepositions of a caption to its noun chunks, which gives triplets.

A chunk's connector is the tokens between the previous chunk and it: "sitting on" in "a cat sitting on a mat".
The governor is the group of chunks that a phrase modifies, here "a cat". `connector_tags` has one letter per
token. These are used here (the `tokens` module lists all):

    V finite verb   G verb in -ing   E past participle   B is, can       T "to" before a verb
    P preposition   O of             J adjective         W that, which   A adverb
    C and, comma    L while          . end of a sentence
"""

import re
from collections.abc import Iterable, Sequence

from ovsgg_jax.graphs import Triplet
from ovsgg_jax.language.caption_parser import lexicon
from ovsgg_jax.language.caption_parser.chunking import NounChunk
from ovsgg_jax.language.caption_parser.noun_phrases import reduce_noun_phrases
from ovsgg_jax.language.caption_parser.passives import get_active_predicate, get_delayed_agent_predicate
from ovsgg_jax.language.caption_parser.tokens import Token
from ovsgg_jax.language.predicates import to_present_participle

_NEGATED_PREDICATE = "without"
_LEFT_RIGHT_PREDICATES = ("to the left of", "to the right of")
# A color without a noun after it is tagged as a noun.
_NON_OBJECT_NOUNS = lexicon.ABSTRACT_NOUNS | lexicon.COLORS

_Group = Sequence[NounChunk]
"""Coordinated chunks with one grammatical role, as in "a sink, a tub and a mirror"."""


def build_triplets(chunks: Iterable[NounChunk]) -> list[Triplet]:
    """Returns the distinct triplets that the `chunks` of one caption express."""
    head_chunks, triplets = reduce_noun_phrases(chunks)
    triplets += _relate_groups(_group_coordinated_chunks(head_chunks))
    return list(dict.fromkeys(filter(_is_visual_triplet, triplets)))


def _group_coordinated_chunks(chunks: Sequence[NounChunk]) -> list[list[NounChunk]]:
    """Groups "a sink, a tub and a mirror", but not "a man on a horse and a woman on a bike"."""
    groups: list[list[NounChunk]] = []
    for chunk, next_chunk in zip(chunks, [*chunks[1:], None], strict=False):
        is_conjunct = groups and chunk.name and chunk.is_coordinated
        if is_conjunct and not (len(groups) > 1 and next_chunk and _starts_clause(chunk, next_chunk, groups)):
            groups[-1].append(chunk)
        else:
            groups.append([chunk])
    return groups


def _starts_clause(chunk: NounChunk, next_chunk: NounChunk, groups: Sequence[_Group]) -> bool:
    """Returns whether the coordinated `chunk` starts a clause, instead of extending the last of `groups`."""
    if next_chunk.connector_tags.startswith("C"):
        return False
    has_verb = any(re.search("[VB]", group[0].connector_tags) for group in groups)
    changes_category = any(
        chunk.head in category and groups[-1][0].head not in category
        for category in (lexicon.PEOPLE, lexicon.ANIMATE_NOUNS)
    )
    is_subject = has_verb and next_chunk.connector_tags.startswith(("V", "B"))
    return changes_category or is_subject or _starts_absolute_clause(chunk, next_chunk, groups[-1])


def _starts_absolute_clause(chunk: NounChunk, next_chunk: NounChunk, group: _Group) -> bool:
    """Returns whether `chunk` starts a verbless clause after `group`: "on a stool, a bag on her lap"."""
    next_tags = next_chunk.connector_tags
    if chunk.follows_comma and chunk.determiner in lexicon.POSSESSIVES and re.match("A*[GE]", next_tags):
        return True  # "by a car, his arms crossed"
    if not next_chunk.tokens or not re.match("[AJ]*[PGE]", next_tags):
        return False
    predicate = _extract_predicate(group[0].connector)
    if predicate.endswith(_LEFT_RIGHT_PREDICATES) and (
        _extract_predicate(next_chunk.connector).endswith(_LEFT_RIGHT_PREDICATES)
        or next_chunk.head in ("left", "right")
    ):
        return True  # "a lamp left of a bed and a chair on the right"
    takes_object_list = predicate in ("with", "has", "wearing")
    if chunk.follows_comma:
        return next_chunk.is_anaphoric or not takes_object_list
    # "and" continues a list of objects ("holding a cup and a plate in his hands"), but not a location.
    is_location = group[0].connector_tags.endswith("P") and not predicate.endswith("with")
    if not is_location or group[0].head in lexicon.CLOTHES:
        return False
    # "sitting on" and "lying in" take one supporting object, so "and a ..." after it starts a clause.
    takes_single_object = predicate.endswith(("ing on", "ing in")) and bool(chunk.determiner)
    return next_chunk.is_anaphoric or takes_single_object


def _relate_groups(groups: Sequence[_Group]) -> list[Triplet]:
    """Returns the triplets that the connectors between `groups` express."""
    triplets: list[Triplet] = []
    clause_subject: _Group = ()
    # The most recent attachment: `governor` - `last_predicate` - `last_group`. Its triplets start at
    # `last_triplets_offset`, because a following pronoun can replace them.
    governor: _Group = ()
    last_group: _Group = ()
    last_predicate, last_triplets_offset = "", 0
    for index, group in enumerate(groups):
        chunk = group[0]
        predicate = _extract_predicate(chunk.connector)
        if not chunk.name:
            if group is groups[-1]:  # "the table a cup is on"
                refers_to_governor = bool(last_group) and not last_group[0].connector
            else:  # "a table with a cup on it"
                refers_to_governor = bool(last_group) and last_predicate in ("with", "has")
            if predicate and refers_to_governor:
                triplets[last_triplets_offset:] = _relate_all_pairs(
                    last_group, predicate, governor, chunk.connector
                )
            elif predicate and chunk.pronoun and not last_predicate:  # "..., a laptop in front of him"
                antecedents = _find_antecedents(chunk.pronoun, groups[: max(index - 1, 0)])
                triplets += _relate_all_pairs(last_group, predicate, antecedents, chunk.connector)
        elif index == 1 and clause_subject and _is_locative_inversion(clause_subject[0], chunk):
            governor, last_triplets_offset = group, len(triplets)
            last_predicate = _extract_predicate(clause_subject[0].connector)
            triplets += (
                (subject.name, last_predicate, location.name)
                for subject in group
                for location in clause_subject
            )
            clause_subject = group
        # Another phrase separates the agent from its passive verb: "a dog washed in a tub by a man".
        elif last_predicate and (
            verb := get_delayed_agent_predicate(governor[0], last_group[0].connector, chunk)
        ):
            last_triplets_offset = len(triplets)
            triplets += ((agent.name, verb, patient.name) for patient in governor for agent in group)
            last_group, last_predicate = group, predicate
        elif predicate and clause_subject:
            if last_predicate and _attaches_to_last_group(
                clause_subject, last_group, last_predicate, chunk, predicate
            ):
                # In "a cup and a plate with a cake", only the plate has the cake.
                governor = last_group[-1:] if predicate == "with" else last_group
            else:
                governor = clause_subject
            last_triplets_offset = len(triplets)
            triplets += _relate_all_pairs(governor, predicate, group, chunk.connector)
            last_group, last_predicate = group, predicate
        else:
            governor, last_triplets_offset = clause_subject, len(triplets)
            clause_subject, last_group, last_predicate = group, group, ""
    return triplets


def _is_locative_inversion(location: NounChunk, subject: NounChunk) -> bool:
    """Returns whether the location precedes the subject, as in "to the left of the sofa is a lamp"."""
    return location.connector_tags == "P" and bool(re.fullmatch("C?A?B", subject.connector_tags))


def _find_antecedents(pronoun: str, groups: Sequence[_Group]) -> _Group:
    """Returns the chunks that `pronoun` refers to, among the `groups` before its clause."""
    chunks = [chunk for group in groups for chunk in group if chunk.name]
    if pronoun in ("him", "her"):
        return [chunk for chunk in chunks if chunk.head in lexicon.ANIMATE_NOUNS][:1]
    if pronoun == "it":
        return [chunk for chunk in chunks if chunk.head not in lexicon.PEOPLE][:1]
    return groups[0] if pronoun == "them" and groups else ()


def _attaches_to_last_group(
    clause_subject: _Group, last_group: _Group, last_predicate: str, chunk: NounChunk, predicate: str
) -> bool:
    """Returns whether the phrase `predicate` + `chunk` modifies `last_group` and not `clause_subject`."""
    tags, last_head = chunk.connector_tags.replace("A", ""), last_group[-1].head
    is_last_animate = last_head in lexicon.ANIMATE_NOUNS
    is_last_on_body = last_head in lexicon.CLOTHES or last_head in lexicon.BODY_PARTS
    if tags.startswith("W"):
        return True
    if tags.startswith(("C", "L", "V", "B", "T")) or last_head in lexicon.ABSTRACT_NOUNS:
        return False
    if tags.startswith(("G", "E")):
        if is_last_on_body:
            return False
        return is_last_animate or tags.startswith("E") or last_predicate in ("with", "has")
    if chunk.head in lexicon.BODY_PARTS or last_predicate == "has":
        return True
    if is_last_on_body or chunk.head in lexicon.CLOTHES:
        return is_last_animate or (predicate == "with" and chunk.head not in lexicon.CLOTHES)
    if predicate == "with" and last_head in lexicon.SURFACES:
        return True
    is_subject_animate = clause_subject[0].head in lexicon.ANIMATE_NOUNS
    if is_subject_animate and not is_last_animate and predicate in lexicon.SUBJECT_LOCATION_PREPOSITIONS:
        return False
    return chunk.head not in lexicon.SCENE_LOCATIONS and last_head not in lexicon.SCENE_LOCATIONS


def _extract_predicate(connector: Sequence[Token]) -> str:
    """Returns the last verb and the preposition after it. Finite verbs take -ing, as in Visual Genome."""
    if any(token.text in lexicon.NEGATIONS for token in connector):
        return _NEGATED_PREDICATE
    verb = preposition = ""
    for token in connector:
        if token.tag in "VG":
            verb = "has" if token.text in ("has", "have", "having") else to_present_participle(token.text)
            preposition = ""
        elif token.tag == "E":
            verb, preposition = "sitting" if token.text == "seated" else token.text, ""
        elif token.tag in "PO":
            preposition = lexicon.CANONICAL_PREPOSITIONS.get(token.text, token.text)
        elif token.tag in "C.L":
            verb = preposition = ""
    if not preposition:  # A past tense, or a participle as in "a snow covered hill".
        return verb if verb in ("", "has") else to_present_participle(verb)
    return preposition if verb in lexicon.LIGHT_VERBS else f"{verb} {preposition}".strip()


def _relate_all_pairs(
    subjects: _Group, predicate: str, objects: _Group, connector: Sequence[Token]
) -> list[Triplet]:
    return [
        _build_canonical_triplet(subject, predicate, object_, connector)
        for subject in subjects
        for object_ in objects
    ]


def _build_canonical_triplet(
    subject: NounChunk, predicate: str, object_: NounChunk, connector: Sequence[Token]
) -> Triplet:
    """Returns the triplet in the active voice, with "wearing" for a person "in" clothes."""
    is_person_and_clothing = subject.head in lexicon.PEOPLE and object_.head in lexicon.CLOTHES
    if is_person_and_clothing and predicate in ("in", "dressed in"):
        return subject.name, "wearing", object_.name
    if active_predicate := get_active_predicate(subject, connector, object_):
        return object_.name, active_predicate, subject.name
    verb, _, preposition = predicate.partition(" ")
    is_stative_passive = verb.endswith("ed") and preposition in ("in", "with")
    if is_stative_passive and (active_verb := to_present_participle(verb)) in lexicon.COVERING_VERBS:
        return object_.name, active_verb, subject.name
    return subject.name, predicate, object_.name


def _is_visual_triplet(triplet: Triplet) -> bool:
    """Returns whether `triplet` is a non-negated relation between two distinct, concrete objects."""
    subject, predicate, object_ = triplet
    are_concrete = all(name and name not in _NON_OBJECT_NOUNS for name in (subject, object_))
    return are_concrete and subject != object_ and predicate != _NEGATED_PREDICATE
