"""Annotations as flat arrays of boxes and edges, the training input of the layout scorer.

The layout scorer predicts relations from class names and boxes, without pixels. A phrase is a predicate's
canonical form: a verb and a preposition.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, Int

from ovsgg_jax.datasets.triplet_counts import TripletCounts
from ovsgg_jax.graphs import SceneGraph, normalize_name
from ovsgg_jax.language.predicates import Phrase, parse_predicate

# Rarer names and phrases in a table of triplets are mostly annotation errors, and each needs an embedding.
_MIN_OCCURRENCES = 8
# A phrase or preposition with fewer annotated edges is not used to select candidate edges.
_MIN_MATCHING_EDGE_COUNT = 10
_CANDIDATE_COUNT = 32  # annotated edges sampled for each text-only triplet


@dataclasses.dataclass(frozen=True)
class BoxTable:
    """The boxes and edges of many images. The boxes of one image are consecutive."""

    name_indices: Int[np.ndarray, "boxes"]
    boxes_xyxy: Float[np.ndarray, "boxes 4"]  # normalized to [0, 1]
    aspect_ratios: Float[np.ndarray, "boxes"]  # width / height of each box's image
    image_indices: Int[np.ndarray, "boxes"]
    edges: Int[np.ndarray, "edges 3"]  # subject box index, phrase index, object box index


def collect_phrases(graphs: Iterable[SceneGraph]) -> list[Phrase]:
    """Returns the sorted, unique phrases of the predicates in `graphs`."""
    return sorted({parse_predicate(predicate)[0] for predicate in _collect_predicates(graphs)})


def build_box_table(
    graphs: Sequence[SceneGraph], names: Sequence[str], phrases: Sequence[Phrase]
) -> BoxTable:
    """Concatenates the boxes and edges of `graphs`. Passive edges are reversed, and self-loops dropped.

    Args:
        graphs: The annotations.
        names: The normalized object names that `name_indices` refers to.
        phrases: The phrases that `edges` refers to.
    """
    name_to_index, phrase_to_index = _build_index(names), _build_index(phrases)
    parsed_predicates = {predicate: parse_predicate(predicate) for predicate in _collect_predicates(graphs)}
    edges, box_offset = [], 0
    for graph in graphs:
        for relation in graph.relations:
            phrase, is_passive = parsed_predicates[relation.predicate]
            edge = box_offset + relation.subject, phrase_to_index[phrase], box_offset + relation.object
            edges.append(edge[::-1] if is_passive else edge)
        box_offset += len(graph.objects)
    nodes = [node for graph in graphs for node in graph.objects]
    image_indices = np.repeat(np.arange(len(graphs)), [len(graph.objects) for graph in graphs])
    image_sizes = np.array([(graph.width, graph.height) for graph in graphs])[image_indices]
    return BoxTable(
        name_indices=np.array([name_to_index[normalize_name(node.name)] for node in nodes]),
        boxes_xyxy=np.clip([node.box for node in nodes] / np.tile(image_sizes, 2), 0, 1),
        aspect_ratios=image_sizes[:, 0] / image_sizes[:, 1],
        image_indices=image_indices,
        edges=np.array([edge for edge in edges if edge[0] != edge[2]], int).reshape(-1, 3),
    )


def count_frequent_triplets(counts: TripletCounts) -> Counter[tuple[str, Phrase, str]]:
    """Returns `counts` in the active voice, without the triplets that have a rare name or phrase."""
    triplet_counts: Counter[tuple[str, Phrase, str]] = Counter()
    occurrences: Counter[str | Phrase] = Counter()
    for (subject, predicate, object_), count in counts.items():
        phrase, is_passive = parse_predicate(predicate)
        subject, object_ = map(normalize_name, (object_, subject) if is_passive else (subject, object_))
        triplet_counts[subject, phrase, object_] += count
        occurrences.update({subject: count, phrase: count, object_: count})
    return Counter(
        {
            triplet: count
            for triplet, count in triplet_counts.items()
            if all(occurrences[term] >= _MIN_OCCURRENCES for term in triplet)
        }
    )


def sample_boxes_for_triplets(
    triplet_counts: Counter[tuple[str, Phrase, str]],
    annotations: BoxTable,
    names: Sequence[str],
    phrases: Sequence[Phrase],
    name_embeddings: Float[np.ndarray, "names embed_dim"],
    rng: np.random.Generator,
) -> BoxTable:
    """Gives each text-only triplet the boxes of an annotated edge with a similar predicate and names.

    Candidate edges are sampled from those with the same phrase, or else the same preposition, or else from
    all. The candidate whose subject and object names have the highest cosine similarity is chosen.

    Args:
        triplet_counts: The text-only triplets.
        annotations: The edges to take boxes from.
        names: The normalized object names of both inputs.
        phrases: The phrases of both inputs.
        name_embeddings: One row for each of `names`.
        rng: Samples the candidates.

    Returns:
        A table in which each occurrence of a triplet is one image with two boxes.
    """
    name_to_index, phrase_to_index = _build_index(names), _build_index(phrases)
    triplets = np.array(
        [
            (name_to_index[subject], phrase_to_index[phrase], name_to_index[object_])
            for subject, phrase, object_ in triplet_counts.elements()
        ]
    )
    unit_embeddings = name_embeddings / (np.linalg.norm(name_embeddings, axis=1, keepdims=True) + 1e-9)
    name_similarities = unit_embeddings @ unit_embeddings.T
    prepositions = np.array([phrase.preposition for phrase in phrases])
    edges, edge_phrases = annotations.edges, annotations.edges[:, 1]
    box_indices = np.zeros((len(triplets), 2), int)
    for phrase_index in np.unique(triplets[:, 1]):
        masks = (edge_phrases == phrase_index, (prepositions == prepositions[phrase_index])[edge_phrases])
        matching_edges = next(
            (edges[mask] for mask in masks if mask.sum() >= _MIN_MATCHING_EDGE_COUNT), edges
        )
        rows = np.flatnonzero(triplets[:, 1] == phrase_index)
        candidates = rng.choice(matching_edges[:, ::2], (len(rows), _CANDIDATE_COUNT))
        scores = name_similarities[triplets[rows, None, ::2], annotations.name_indices[candidates]].sum(
            axis=-1
        )
        box_indices[rows] = candidates[np.arange(len(rows)), scores.argmax(axis=1)]
    image_indices = np.arange(len(triplets))
    return BoxTable(
        name_indices=triplets[:, ::2].ravel(),
        boxes_xyxy=annotations.boxes_xyxy[box_indices.ravel()],
        aspect_ratios=annotations.aspect_ratios[box_indices.ravel()],
        image_indices=image_indices.repeat(2),
        edges=np.column_stack([2 * image_indices, triplets[:, 1], 2 * image_indices + 1]),
    )


def _collect_predicates(graphs: Iterable[SceneGraph]) -> set[str]:
    return {relation.predicate for graph in graphs for relation in graph.relations}


def _build_index[Item](items: Sequence[Item]) -> dict[Item, int]:
    return {item: index for index, item in enumerate(items)}
