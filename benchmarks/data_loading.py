"""The time and memory that a training process needs until its first batch of a large prepared dataset."""

import argparse
import io
import json
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath
from PIL import Image
from skimage import data as sample_images

from ovsgg_jax.datasets.graph_index import write_dataset_index
from ovsgg_jax.datasets.reader import FORMAT_VERSION, METADATA_FILE, SPLITS_KEY, get_shard_name
from ovsgg_jax.datasets.records import IMAGES_PER_SHARD, RecordWriter, get_file_sizes
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.methods.ovsgtr.distillation import merge_trained_predicates
from ovsgg_jax.methods.ovsgtr.recipe import OvSGTRRecipe
from ovsgg_jax.storage.files import write_directory_atomically
from ovsgg_jax.training.annotation_checksum import compute_annotation_checksum
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.config_resolution import resolve_batch_size, resolve_step_counts
from ovsgg_jax.training.trainer import load_run_inputs
from ovsgg_jax.training.training_graphs import select_training_graphs
from ovsgg_jax.training.vocabulary import select_default_vocabulary
from ovsgg_jax.weights.ovsgtr_model import load_bert_tokenizer

_IMAGE_SIZE = (640, 480)
_BOXES_PER_IMAGE, _RELATIONS_PER_IMAGE = 10, 6
# As in the OvSGTR paper's 569,000 caption images.
_OBJECT_CLASS_COUNT, _PREDICATE_COUNT = 198_000, 5_000
_WORD_COUNT = 1000


def main() -> None:
    """Generates the dataset unless it exists, and prints the cost of each stage."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.data_loading", description=__doc__)
    parser.add_argument("directory", type=Path, help="a prepared dataset, which is generated if it is absent")
    parser.add_argument(
        "--images", type=int, default=569_000, help="images to generate (default: %(default)s)"
    )
    arguments = parser.parse_args()
    if not arguments.directory.exists():
        with ProcessPoolExecutor(1) as pool:  # The memory of this step must not be measured.
            pool.submit(generate_dataset, arguments.directory, arguments.images).result()

    initial_memory = _get_peak_megabytes()
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    print("| Stage completed | Elapsed | CPU time | Peak memory beyond imports |\n|---|---|---|---|")
    for stage in run_until_first_batch(arguments.directory):
        elapsed, cpu_time = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        memory = _get_peak_megabytes() - initial_memory
        print(f"| {stage} | {elapsed:.1f} s | {cpu_time:.1f} s | {memory:.0f} MB |", flush=True)


def run_until_first_batch(directory: Path) -> Iterator[str]:
    """Does all that a new `pretrain` run does with the dataset `directory`. Yields each finished stage."""
    config = resolve_batch_size(load_config("pretrain", [f"--config.data.train={directory}"]), None)
    # `is_resuming=True` has one effect here: the initial weights are not loaded.
    dataset = load_run_inputs(OvSGTRRecipe, config, epath.Path(directory), is_resuming=True).dataset
    yield "Verify and load the index"
    graphs = select_training_graphs(dataset, config)
    compute_annotation_checksum(graphs, None)
    yield "Filter and checksum the annotations"
    recipe = OvSGTRRecipe(resolve_step_counts(config, len(graphs)), dataset, graphs, None)
    recipe.report_images_over_max_boxes()
    select_default_vocabulary(graphs)
    merge_trained_predicates(graphs, ())
    yield "Sort the classes by frequency"
    _, _, batches = recipe.build_training_input(load_bert_tokenizer(), ())
    yield "Tokenize the classes, and compute the batch shapes"
    batch = next(iter(batches.iterate_from(0, thread_count=0)))
    yield f"First batch of {len(batch.edges)} images"


def generate_dataset(directory: Path, image_count: int) -> None:
    """Writes `image_count` random graphs to `directory`.

    Every record has the same image, so all shards are hard links to the first.
    """
    Image.fromarray(sample_images.astronaut()).resize(_IMAGE_SIZE).save(jpeg := io.BytesIO(), "JPEG")
    with write_directory_atomically(directory) as output_directory:
        example = SceneGraph("image.jpg", *_IMAGE_SIZE), jpeg.getvalue()
        RecordWriter(output_directory).write_split("train", [example] * min(image_count, IMAGES_PER_SHARD))
        first_shard = output_directory / get_shard_name("train", 0)
        for first_index in range(IMAGES_PER_SHARD, image_count, IMAGES_PER_SHARD):
            shard_name = get_shard_name("train", first_index // IMAGES_PER_SHARD)
            (output_directory / shard_name).hardlink_to(first_shard)
        graph_file = output_directory / "train.jsonl"
        with graph_file.open("w", encoding="utf-8") as file:
            file.writelines(_generate_graph_lines(image_count))
        metadata = {
            "version": FORMAT_VERSION,
            SPLITS_KEY: {"train": {"description": "random graphs"}},
            "bytes": get_file_sizes(output_directory),
        }
        write_dataset_index(graph_file)
        (output_directory / METADATA_FILE).write_text(json.dumps(metadata))


def _generate_graph_lines(image_count: int) -> Iterator[str]:
    rng = np.random.default_rng(0)
    tokens = sorted(load_bert_tokenizer().get_vocab())
    words = rng.choice([token for token in tokens if token.isascii() and token.isalpha()], _WORD_COUNT, False)
    names = [
        f"{words[index // _WORD_COUNT]} {words[index % _WORD_COUNT]}"
        for index in range(_OBJECT_CLASS_COUNT + _PREDICATE_COUNT)
    ]

    def sample_names(candidates: list[str], count: int) -> list[list[str]]:
        """Samples the nth name about 1/n as often as the first, as in natural language."""
        ranks = (len(candidates) ** rng.random((IMAGES_PER_SHARD, count))).astype(int)
        return [[candidates[rank] for rank in row] for row in ranks.tolist()]

    for first_index in range(0, image_count, IMAGES_PER_SHARD):
        shard_name = get_shard_name("train", first_index // IMAGES_PER_SHARD)
        corners = np.sort(rng.random((IMAGES_PER_SHARD, _BOXES_PER_IMAGE, 2, 2)), axis=2) * _IMAGE_SIZE
        columns: tuple[Any, ...] = (
            sample_names(names[:_OBJECT_CLASS_COUNT], _BOXES_PER_IMAGE),
            corners.reshape(IMAGES_PER_SHARD, _BOXES_PER_IMAGE, 4).round(2).tolist(),
            sample_names(names[_OBJECT_CLASS_COUNT:], _RELATIONS_PER_IMAGE),
            rng.integers(_BOXES_PER_IMAGE, size=(IMAGES_PER_SHARD, _RELATIONS_PER_IMAGE, 2)).tolist(),
        )
        for index in range(first_index, min(first_index + IMAGES_PER_SHARD, image_count)):
            objects, boxes, predicates, pairs = (column[index - first_index] for column in columns)
            record = {
                "image": f"{shard_name}/{index - first_index}/{index:012d}.jpg",
                "id": index,
                "width": _IMAGE_SIZE[0],
                "height": _IMAGE_SIZE[1],
                "objects": [{"name": name, "box": box} for name, box in zip(objects, boxes, strict=True)],
                "relations": [
                    {"subject": subject, "predicate": predicate, "object": object_}
                    for predicate, (subject, object_) in zip(predicates, pairs, strict=True)
                ],
            }
            yield json.dumps(record) + "\n"


def _get_peak_megabytes() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e6


if __name__ == "__main__":
    main()
