"""The class names of the training data, and the frequency of each triplet with a base predicate."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, Triplet, normalize_name


@dataclass(frozen=True)
class TrainingVocabulary:
    """Sorted class names and triplet frequencies.

    Attributes:
        triplet_counts: The frequencies of base triplets only, so that no novel annotation affects training.
    """

    objects: tuple[str, ...]
    base_predicates: tuple[str, ...]
    novel_predicates: tuple[str, ...]
    triplet_counts: Counter[Triplet]


def build_vocabulary(
    graphs: Iterable[SceneGraph], novel_predicates: Sequence[str], extra_predicates: Sequence[str] = ()
) -> TrainingVocabulary:
    """Collects the class names, each in its first spelling, and counts the base triplets.

    Args:
        graphs: The training graphs.
        novel_predicates: The predicates that are held out of training.
        extra_predicates: Predicates to include even if no graph has them.

    Raises:
        InputError: If a novel predicate is in neither `graphs` nor `extra_predicates`, or no relation has a
            base predicate.
    """
    object_spellings: dict[str, str] = {}
    predicate_spellings: dict[str, str] = {}
    counts: Counter[Triplet] = Counter()
    for graph in graphs:
        names = [_register_spelling(node.name, object_spellings) for node in graph.objects]
        for relation in graph.relations:
            predicate = _register_spelling(relation.predicate, predicate_spellings)
            if relation.subject != relation.object:
                counts[names[relation.subject], predicate, names[relation.object]] += 1
    for name in extra_predicates:
        _register_spelling(name, predicate_spellings)

    # A misspelled novel predicate would leave the intended class in the generated training text.
    if unknown_names := [
        name for name in novel_predicates if normalize_name(name) not in predicate_spellings
    ]:
        raise InputError(
            f"these novel predicates are not in the data: {', '.join(unknown_names)}. "
            "If they are spelled correctly, list them in --predicates too"
        )
    held_out = {predicate_spellings[normalize_name(name)] for name in novel_predicates}
    base_counts = Counter({triplet: count for triplet, count in counts.items() if triplet[1] not in held_out})
    if not base_counts:
        raise InputError("the training data has no relation with a base predicate")
    return TrainingVocabulary(
        objects=tuple(sorted(object_spellings.values())),
        base_predicates=tuple(sorted(set(predicate_spellings.values()) - held_out)),
        novel_predicates=tuple(sorted(novel_predicates)),
        triplet_counts=base_counts,
    )


def _register_spelling(name: str, spellings: dict[str, str]) -> str:
    """Returns the first spelling of `name`, and adds `name` to `spellings` if it is new."""
    return spellings.setdefault(normalize_name(name), name.strip())
