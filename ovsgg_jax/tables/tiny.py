"""Generates synthetic inputs for `python -m ovsgg_jax.tables TABLE --tiny`, a smoke test without data.

The shapes dataset has images of colored shapes. A text scene is a short text with its triplets.
"""

from pathlib import Path

from etils import epath

from ovsgg_jax.datasets.reader import SPLIT_NAMES
from ovsgg_jax.datasets.scenes import Scenes, TextScene, TextTriplet, write_scenes
from ovsgg_jax.datasets.shapes import NOVEL_PREDICATES
from ovsgg_jax.evaluation import triplets_in
from ovsgg_jax.graphs import read_graphs
from ovsgg_jax.tables.table import INPUTS
from ovsgg_jax.training.split_files import generate_shapes_file


def generate_tiny_inputs(root_directory: epath.Path) -> dict[str, epath.Path]:
    """Writes the shapes dataset under `root_directory`, and returns a path for each key of `INPUTS`."""
    files = {name: generate_shapes_file(root_directory, name) for name in (*SPLIT_NAMES, "pretraining")}
    data_directory = files["train"].parent
    if not (scenes_directory := data_directory / "scenes").exists():
        _write_text_scenes(files["train"], scenes_directory)
    paths = dict.fromkeys(INPUTS, files["pretraining"]) | {"data": data_directory, "scenes": scenes_directory}
    return {name: epath.Path(path) for name, path in paths.items()}


def _write_text_scenes(train_path: Path, output_directory: Path) -> None:
    """Writes one scene per base triplet of `train_path`, without tokens: the trainer tokenizes them."""
    # `without` removes classes, and `triplets_in` collects the distinct name triplets.
    base_graphs = (graph.without(predicates=NOVEL_PREDICATES) for graph in read_graphs(train_path))
    scenes = [
        TextScene(
            f"a {subject} {predicate} a {object_}",
            (),
            (TextTriplet(subject, predicate, object_, subject, object_, (), ()),),
        )
        for subject, predicate, object_ in sorted(triplets_in(base_graphs))
    ]
    write_scenes(output_directory, Scenes(scenes, "none", False, NOVEL_PREDICATES))
