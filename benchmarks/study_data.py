"""The data splits and the low-resolution OWL-ViT that benchmarks/dpa.py and benchmarks/retention.py share."""

import argparse
import json
import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Names, SceneGraph, read_graphs, write_graphs
from ovsgg_jax.storage.files import write_directory_atomically
from ovsgg_jax.training.vocabulary import rank_names_by_frequency
from ovsgg_jax.weights.download import download_hub_file
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT

SOURCE_DIRECTORY_HELP = "directory with graphs_train.jsonl, and optionally graphs_test.jsonl"

_SPLIT_SEED = 0
_OBJECT_CLASS_COUNT = 30
_MIN_ANNOTATIONS_PER_PREDICATE = 50
_NOVEL_FRACTION = 0.3
_TEST_FRACTION = 0.3
_VALIDATION_FRACTION = 0.25
_MAX_TRAINVAL_IMAGE_COUNT = 1000  # training and validation together

_IMAGE_SIZE = 384
_POSITION_EMBEDDING_KEY = "owlvit.vision_model.embeddings.position_embedding.weight"
_TOKENIZER_FILES = "vocab.json", "merges.txt"


class StudySplits(NamedTuple):
    """The graph files of one dataset, and its held-out predicates."""

    train: Path
    validation: Path
    test: Path
    novel_predicates: Names


def add_study_arguments(parser: argparse.ArgumentParser, default_output_directory: str) -> None:
    """Adds `--part`, `--seeds` and `--out`, which defaults to `default_output_directory`, to `parser`."""
    parser.add_argument(
        "--part",
        dest="evaluation_split",
        choices=("validation", "test"),
        default="test",
        help="split to evaluate (default: %(default)s)",
    )
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds (default: %(default)s)")
    parser.add_argument(
        "--out", type=Path, default=default_output_directory, help="output directory (default: %(default)s)"
    )


def write_study_splits(source_directory: Path, output_directory: Path) -> StudySplits:
    """Restricts a dataset to its frequent classes, and samples its splits and its novel predicates.

    Args:
        source_directory: Contains graphs_train.jsonl. If it has no graphs_test.jsonl, the test images are
            sampled from the training file too.
        output_directory: Receives the three graph files.

    Raises:
        InputError: Fewer than two predicates are frequent enough.
    """
    graphs = list(read_graphs(source_directory / "graphs_train.jsonl"))
    objects = rank_names_by_frequency(graphs)[0][:_OBJECT_CLASS_COUNT]
    predicate_counts = Counter(
        relation.predicate for graph in graphs for relation in _keep_objects(graph, objects).relations
    )
    predicates = sorted(
        name for name, count in predicate_counts.items() if count >= _MIN_ANNOTATIONS_PER_PREDICATE
    )
    if len(predicates) < 2:
        raise InputError(
            f"{source_directory} has {len(predicates)} predicates with at least "
            f"{_MIN_ANNOTATIONS_PER_PREDICATE} annotations; the study needs two"
        )
    rng = np.random.default_rng(_SPLIT_SEED)
    novel_predicates = rng.choice(predicates, round(_NOVEL_FRACTION * len(predicates)), replace=False)

    graphs = _restrict_classes(graphs, objects, predicates)
    graphs = [graphs[index] for index in rng.permutation(len(graphs))]
    if (test_path := source_directory / "graphs_test.jsonl").exists():
        test_graphs = _restrict_classes(read_graphs(test_path), objects, predicates)
    else:
        test_count = round(_TEST_FRACTION * len(graphs))
        test_graphs, graphs = graphs[:test_count], graphs[test_count:]
    graphs = graphs[:_MAX_TRAINVAL_IMAGE_COUNT]
    validation_count = round(_VALIDATION_FRACTION * len(graphs))

    graphs_by_split = {
        "train": graphs[validation_count:],
        "validation": graphs[:validation_count],
        "test": test_graphs,
    }
    paths = {name: output_directory / f"{name}.jsonl" for name in graphs_by_split}
    for name, path in paths.items():
        write_graphs(path, graphs_by_split[name])
    return StudySplits(**paths, novel_predicates=tuple(sorted(novel_predicates.tolist())))


def write_low_resolution_owlvit(output_directory: Path) -> Path:
    """Writes an OWL-ViT for 384-pixel inputs in `output_directory`, unless it exists, and returns its path.

    It has a quarter as many patches as the original at 768 pixels. It keeps the position embeddings of the
    top left quarter of the patch grid, which classifies boxes better than interpolating them.
    """
    directory = output_directory / f"owlvit-{_IMAGE_SIZE}"
    if directory.exists():
        return directory
    config = json.loads(_download_file("config.json").read_bytes())
    tensors = safetensors.numpy.load_file(_download_file("model.safetensors"))
    vision_config = config["vision_config"]
    old_side, new_side = (
        size // vision_config["patch_size"] for size in (vision_config["image_size"], _IMAGE_SIZE)
    )
    patch_rows = 1 + np.arange(old_side**2).reshape(old_side, old_side)[:new_side, :new_side]
    kept_rows = np.append(0, patch_rows)  # Row 0 is the class token's.
    tensors[_POSITION_EMBEDDING_KEY] = tensors[_POSITION_EMBEDDING_KEY][kept_rows]
    vision_config["image_size"] = _IMAGE_SIZE
    with write_directory_atomically(directory) as temporary_directory:
        (temporary_directory / "config.json").write_text(json.dumps(config), encoding="utf-8")
        safetensors.numpy.save_file(tensors, temporary_directory / "model.safetensors")
        for name in _TOKENIZER_FILES:
            shutil.copyfile(_download_file(name), temporary_directory / name)
    return directory


def _download_file(name: str) -> Path:
    return download_hub_file(OWLVIT, name, "the model into the Hugging Face cache")


def _keep_objects(graph: SceneGraph, objects: Names) -> SceneGraph:
    return graph.keep(index for index, node in enumerate(graph.objects) if node.name in objects)


def _restrict_classes(
    graphs: Iterable[SceneGraph], objects: Names, predicates: list[str]
) -> list[SceneGraph]:
    """Removes the other classes from `graphs`, and then the graphs that have no relation."""
    restricted_graphs = (
        _keep_objects(graph, objects).without(
            predicates={relation.predicate for relation in graph.relations}.difference(predicates)
        )
        for graph in graphs
    )
    return [graph for graph in restricted_graphs if graph.relations]
