"""The table `statistics`: the counts of images, classes and parameters that the OvSGTR paper states."""

import math
from collections.abc import Iterator

import jax

from ovsgg_jax.choices import is_published_protocol
from ovsgg_jax.datasets.reader import describe_split, read_split
from ovsgg_jax.errors import SkippedInputLog
from ovsgg_jax.graphs import ValidationLog
from ovsgg_jax.methods.ovsgtr.recipe import OvSGTRRecipe
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import get_ovsgtr_shapes
from ovsgg_jax.tables.formatting import PUBLISHED_NOTE, TINY_NOTE, format_markdown_table
from ovsgg_jax.tables.jobs import check_inputs_exist
from ovsgg_jax.tables.ovsgtr import PAPER
from ovsgg_jax.tables.plan import JobPlanner, format_flags
from ovsgg_jax.training.annotation_filter import filter_training_graphs
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.dataset_splits import read_dataset_splits
from ovsgg_jax.training.recipe import InputErrorCollector
from ovsgg_jax.training.split_files import describe_missing_files, find_split_files
from ovsgg_jax.training.vocabulary import collect_vocabulary

StatisticsRow = tuple[str, str, str]
"""A label, the computed count and the published count."""

_HEADER = ("", "Computed", "Published")
# The keys are the paper's settings: novel objects (OvD), novel predicates (OvR) and both (OvD+R).
_PUBLISHED_TRAINING_IMAGE_COUNTS = {"ovd": "50,107", "ovr": "44,333", "ovdr": "36,425"}
_PUBLISHED_PARAMETER_COUNTS = {"swint": "41M/178M", "swinb": "41M/238M"}
_PUBLISHED_CAPTION_COUNTS = {("coco",): "~117k/~44k/~2.5k", ("coco", "flickr30k", "sbu"): "~569k/~198k/~5k"}


def format_statistics(planner: JobPlanner) -> str:
    """Computes the counts for the inputs of `planner`, and formats them next to the published ones."""
    check_inputs_exist(["data"], planner.input_paths)
    rows = [*_build_dataset_rows(planner), *_build_parameter_rows(planner), *_build_caption_rows(planner)]
    overrides = planner.get_common_overrides(PAPER)
    test_description = describe_split(overrides["data.test"], "test").get("data", overrides["data.test"])
    note = f"Computed with protocol {overrides['protocol']}. The test images: {test_description}."
    if planner.is_tiny:
        return "\n".join(
            [TINY_NOTE, "", format_markdown_table(_HEADER[:2], [row[:2] for row in rows]), "", note]
        )
    return "\n".join([format_markdown_table(_HEADER, rows), "", note, PUBLISHED_NOTE])


def _build_dataset_rows(planner: JobPlanner) -> Iterator[StatisticsRow]:
    dataset = _load_recipe(planner, "closed").dataset
    yield "Objects/predicates", _format_counts(*map(len, dataset.vocabulary)), "150/50"
    yield "Validation images", _format_counts(len(dataset.validation)), "5,000"
    yield "Test images", _format_counts(len(dataset.test)), "14,700"
    if dataset.leak_counts:
        leak_count = _format_counts(dataset.leak_counts.total())
        yield "Training images excluded as validation or test images", leak_count, ""
    for config_name, published_count in _PUBLISHED_TRAINING_IMAGE_COUNTS.items():
        recipe = _load_recipe(planner, config_name)
        is_published = is_published_protocol(recipe.config.protocol)
        graphs, _ = filter_training_graphs(
            dataset.train, recipe.dataset.class_split, is_published, recipe.config.seed
        )
        yield f"Training images, {config_name}", _format_counts(len(graphs)), published_count


def _build_parameter_rows(planner: JobPlanner) -> Iterator[StatisticsRow]:
    for preset, published_counts in _PUBLISHED_PARAMETER_COUNTS.items():
        recipe = _load_recipe(planner, "closed", preset)
        trees = recipe.get_trainable_shapes(), get_ovsgtr_shapes(recipe.model_config)
        counts = "/".join(f"{_count_parameters(tree) / 1e6:.1f}M" for tree in trees)
        yield f"Parameters, {preset}: trained/all", counts, published_counts


def _build_caption_rows(planner: JobPlanner) -> Iterator[StatisticsRow]:
    for input_names, published_counts in _PUBLISHED_CAPTION_COUNTS.items():
        paths = dict.fromkeys(planner.input_paths[name] for name in input_names)
        if all(path.exists() for path in paths):
            graphs = [
                graph
                for path in paths
                for graph in read_split(path, "train", ValidationLog(SkippedInputLog().record))
            ]
            counts = _format_counts(len(graphs), *map(len, collect_vocabulary(graphs)))
        else:
            counts = "needs " + ", ".join(f"--{name}" for name in input_names)
        yield f"{' + '.join(input_names)}: images/nouns/predicates", counts, published_counts


def _load_recipe(planner: JobPlanner, config_name: str, preset: str = "swint") -> OvSGTRRecipe:
    """Returns a recipe with the config and the dataset, but without training graphs or weights."""
    flags = format_flags(planner.get_common_overrides(PAPER))
    config = load_config(f"{config_name}:{'tiny' if planner.is_tiny else preset}", flags)
    files = find_split_files(config.data, planner.root_directory)
    InputErrorCollector(describe_missing_files(files)).raise_if_any()
    return OvSGTRRecipe(config, read_dataset_splits(config.data, files), (), None)


def _count_parameters(shapes: Params) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))


def _format_counts(*counts: int) -> str:
    return "/".join(f"{count:,}" for count in counts)
