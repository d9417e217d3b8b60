"""Compares the caption parser with SceneGraphParser, which OvSGTR's authors used, on FACTUAL's captions.

FACTUAL is a dataset of captions with annotated scene graphs.
Requires `pip install SceneGraphParser` and a CSV file from https://github.com/zhuang-li/FactualSceneGraph.
"""

import argparse
import csv
import re
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from nltk.stem import PorterStemmer

from ovsgg_jax.graphs import Triplet
from ovsgg_jax.language.parsing import parse_captions
from ovsgg_jax.language.predicates import to_present_participle

_STEMMER = PorterStemmer()
_IRREGULAR_PLURALS = {"men": "man", "women": "woman", "people": "person", "children": "child", "feet": "foot"}
_IRREGULAR_PLURALS |= {
    "leaves": "leaf",
    "shelves": "shelf",
    "knives": "knife",
    "teeth": "tooth",
    "buses": "bus",
}
_STOP_WORDS = {"a", "an", "the", "be", "is", "are"}
# OvSGTR drops the triplets that contain one of these.
_PRONOUNS = {"i", "you", "he", "she", "it", "we", "they", "this", "that", "which", "who"}

MATCH_KEYS: dict[str, Callable[[Triplet], Hashable]] = {
    "triplets, by the last word of each name": lambda triplet: _normalize_triplet(triplet, _stem_last_word),
    "triplets, by full names": lambda triplet: _normalize_triplet(triplet, _stem_all_words),
    "pairs, ignoring the predicate": lambda triplet: frozenset(map(_stem_last_word, triplet[::2])),
}
"""The matching criteria, by label. Two triplets match if their keys are equal."""


def main() -> None:
    """Prints the throughput, precision, recall and F1 of both parsers."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.captions", description=__doc__)
    parser.add_argument("file", type=Path, help="CSV file with the columns caption and scene_graph")
    with parser.parse_args().file.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    captions = [row["caption"] for row in rows]
    ground_truth = [parse_factual_graph(row["scene_graph"]) for row in rows]
    print(f"{len(captions):,} captions, {sum(map(len, ground_truth)):,} relations")

    parsers = {"SceneGraphParser": _parse_with_baseline, "ovsgg": lambda texts: list(parse_captions(texts))}
    for parser_name, parse_texts in parsers.items():
        parse_texts(["a cup on a table"])  # Loads the parser outside the timed region.
        start_time = time.process_time()
        predictions = parse_texts(captions)
        captions_per_second = len(captions) / (time.process_time() - start_time)
        print(f"{parser_name}: {captions_per_second:,.0f} captions per CPU second")
        for label, compute_key in MATCH_KEYS.items():
            precision, recall, f1 = compute_metrics(ground_truth, predictions, compute_key)
            print(f"  {label}: precision {precision:.1%}, recall {recall:.1%}, F1 {f1:.1%}")


def parse_factual_graph(text: str) -> list[Triplet]:
    """Returns the relations in `text`, such as "( girl , on , bed ) , ( girl , is , young )".

    The predicate "is" denotes an attribute, which is skipped.
    """
    triplets = re.findall(r"\( ([^,()]+) , ([^,()]+) , ([^,()]+) \)", text)
    return [triplet for triplet in triplets if triplet[1] != "is"]


def compute_metrics(
    ground_truth: Sequence[list[Triplet]],
    predictions: Sequence[list[Triplet]],
    compute_key: Callable[[Triplet], Hashable],
) -> tuple[float, float, float]:
    """Returns the micro-averaged precision, recall and F1 of `predictions` against `ground_truth`.

    Both have one list per caption. Triplets with equal results of `compute_key` count once.
    """
    match_count = predicted_count = expected_count = 0
    for expected_triplets, predicted_triplets in zip(ground_truth, predictions, strict=True):
        expected_keys = set(map(compute_key, expected_triplets))
        predicted_keys = set(map(compute_key, predicted_triplets))
        match_count += len(expected_keys & predicted_keys)
        predicted_count += len(predicted_keys)
        expected_count += len(expected_keys)
    f1 = 2 * match_count / (predicted_count + expected_count)
    return match_count / predicted_count, match_count / expected_count, f1


def _normalize_triplet(triplet: Triplet, normalize_name: Callable[[str], str]) -> Triplet:
    """Removes inflections and articles, and rewrites "leg of dog" as FACTUAL does: "dog have leg"."""
    subject_name, predicate, object_name = (text.lower() for text in triplet)
    if predicate == "of":
        subject_name, predicate, object_name = object_name, "have", subject_name
    words = [to_present_participle(word) for word in predicate.split() if word not in _STOP_WORDS]
    return normalize_name(subject_name), " ".join(words), normalize_name(object_name)


def _stem_last_word(name: str) -> str:
    word = name.rpartition(" ")[2]
    return _STEMMER.stem(_IRREGULAR_PLURALS.get(word, word))


def _stem_all_words(name: str) -> str:
    return "".join(map(_stem_last_word, name.split()))


def _parse_with_baseline(captions: Sequence[str]) -> list[list[Triplet]]:
    import sng_parser

    def extract_triplets(graph: dict[str, list[dict]]) -> list[Triplet]:
        nouns = [entity["lemma_head"] for entity in graph["entities"]]
        # SceneGraphParser lemmatizes "in front of" to "in front", so its surface forms score better.
        triplets = [
            (nouns[relation["subject"]], relation["relation"], nouns[relation["object"]])
            for relation in graph["relations"]
        ]
        return [
            (subject_name, predicate, object_name)
            for subject_name, predicate, object_name in triplets
            if predicate not in _STOP_WORDS and not _PRONOUNS & {subject_name.lower(), object_name.lower()}
        ]

    return [extract_triplets(sng_parser.parse(caption)) for caption in captions]


if __name__ == "__main__":
    main()
