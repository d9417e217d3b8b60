"""Download and convert the annotations that configs/layout.py and configs/visual.py train on.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features, so it
also needs the images, which are not downloaded. VRD and V-COCO supply graphs, and FACTUAL text-only triplets.

python -m ovsgg_jax.data_prep.layout [--source DIRECTORY]... [--images DIRECTORY]... [--out data/layout]
"""

import argparse
import csv
import dataclasses
import hashlib
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ovsgg_jax.datasets.directory_walk import walk_directory
from ovsgg_jax.datasets.formats.vrd import build_graph_from_triplets, read_vrd_triplets
from ovsgg_jax.datasets.images import read_image_header
from ovsgg_jax.datasets.triplet_counts import TripletCounts, write_triplet_counts
from ovsgg_jax.errors import InputError, run_command
from ovsgg_jax.graphs import Node, SceneGraph, write_graphs
from ovsgg_jax.storage.files import open_text_file, write_file_atomically

from .downloads import RemoteFile, fetch_file

_GITHUB_URL = "https://raw.githubusercontent.com"
_VRD_URL = (
    f"{_GITHUB_URL}/StanfordVL/ReferringRelationships/c479ec870763afb879cd98fb98da85e97e9b7a4d/data/VRD"
)
_VCOCO_URL = f"{_GITHUB_URL}/fredzzhang/vcoco/cb13e3d3cd74158b41acee09979e25e875c02053"
_FACTUAL_URL = f"{_GITHUB_URL}/zhuang-li/FactualSceneGraph/79effff4f53b9625f2068c585cbc1fe08bc15c50"
REMOTE_FILES = {
    "vrd": RemoteFile(
        f"{_VRD_URL}/annotations_train.json",
        "2e7404157ffc2022fb7230baf2ffd453d5a4dc5875cd5adbc688002a7d401d6c",
    ),
    "vrd_sizes": RemoteFile(
        f"{_VRD_URL}/train_image_metadata.json",
        "f41ad05096683338f05482046e1a74f001053a3e3bbff83214ef6bb456da5578",
    ),
    "vrd_objects": RemoteFile(
        f"{_VRD_URL}/objects.json", "1c57d1730f9991ec8e11ee6dd42e05cb1497ced2126bb93feda91dd4fe627ef3"
    ),
    "vrd_predicates": RemoteFile(
        f"{_VRD_URL}/predicates.json", "b16fc9f3ec075d0deb72cbaf251fdb39b9bc200624b8e51122f1c6e1b886287a"
    ),
    "vcoco": RemoteFile(
        f"{_VCOCO_URL}/instances_vcoco_trainval.json",
        "a9cd182d9fe4574e6743e43a40367fe524bab08d9cb56377f9be98bc7430d272",
    ),
    "factual": RemoteFile(
        f"{_FACTUAL_URL}/data/factual_sg/random/train.csv",
        "1931a04bd3a1b4a0a5b935a88ccb0e470ad85405e35a5f698eceb73b41bf3c79",
    ),
}
# A V-COCO class is a verb and a role: "obj" (direct object) or "instr" (instrument).
# For a class that is not listed here, the predicate is the verb.
_VCOCO_PREDICATES = {
    "cut instr": "cut with",
    "drink instr": "drink from",
    "eat instr": "eat with",
    "hit instr": "hit with",
    "jump instr": "jump with",
    "lay instr": "lay on",
    "look obj": "look at",
    "sit instr": "sit on",
    "skateboard instr": "skateboard on",
    "ski instr": "ski on",
    "snowboard instr": "snowboard on",
    "surf instr": "surf on",
    "talk_on_phone instr": "talk on",
    "work_on_computer instr": "work on",
}
FOLD_COUNT = 5
_BOX_TOLERANCE = 2  # pixels by which a COCO box may extend beyond its image


def write_layout_data(
    output_directory: Path, search_directories: Sequence[Path] = (), image_directories: Sequence[Path] = ()
) -> None:
    """Writes graph files for VRD and V-COCO, and FACTUAL's triplet counts.

    Args:
        output_directory: Receives those files, and the downloads.
        search_directories: Searched for the source files before downloading.
        image_directories: Searched recursively for each graph's image. The first match is used.

    Raises:
        InputError: If one of `image_directories` is not a directory, or a download fails.
    """
    image_paths = _index_files(image_directories)
    paths = {
        name: fetch_file(remote_file, search_directories, output_directory / "downloads")
        for name, remote_file in REMOTE_FILES.items()
    }
    vrd_graphs = list(
        _read_vrd_graphs(paths["vrd"], paths["vrd_sizes"], paths["vrd_objects"], paths["vrd_predicates"])
    )
    vcoco_graphs = list(_read_vcoco_graphs(paths["vcoco"]))
    if image_directories:
        vrd_graphs = [
            dataclasses.replace(graph, image=image_paths.get(str(graph.id))) for graph in vrd_graphs
        ]
        vcoco_graphs = [_add_coco_image(graph, image_paths) for graph in vcoco_graphs]
        for name, graphs in (("VRD", vrd_graphs), ("V-COCO", vcoco_graphs)):
            print(f"{name}: found {sum(bool(graph.image) for graph in graphs):,} of {len(graphs):,} images")
    graphs_by_file = {
        "vrd.jsonl": vrd_graphs,
        "vrd_fit.jsonl": [graph for graph in vrd_graphs if get_fold(graph) != 0],
        "vrd_validation.jsonl": [graph for graph in vrd_graphs if get_fold(graph) == 0],
        "vcoco.jsonl": vcoco_graphs,
    }
    for file_name, graphs in graphs_by_file.items():
        with write_file_atomically(output_directory / file_name) as temporary_path:
            write_graphs(temporary_path, graphs)
    write_triplet_counts(output_directory / "factual.csv", _count_factual_triplets(paths["factual"]))


def get_fold(graph: SceneGraph) -> int:
    """Returns the cross-validation fold of `graph`, from a hash of its id. Fold 0 is the validation set."""
    return hashlib.sha256(str(graph.id).encode()).digest()[0] % FOLD_COUNT


def _index_files(directories: Sequence[Path]) -> dict[str, str]:
    """Maps the name of each file under `directories` to the absolute path of its first occurrence."""
    paths: dict[str, str] = {}
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"--images: {directory} is not a directory")
        for listing in walk_directory(directory):
            for name in listing.file_names:
                paths.setdefault(name, str(listing.resolved_path / name))
    return paths


def _add_coco_image(graph: SceneGraph, image_paths: Mapping[str, str]) -> SceneGraph:
    """Returns `graph` with the path and the size of its image, or unchanged if there is no usable file."""
    name = str(graph.id)
    path = image_paths.get(name) or image_paths.get(name.rpartition("_")[2])  # COCO 2017 has no prefix.
    if path is None:
        return graph
    if (header := read_image_header(path)) is None:
        print(f"Skipped {path}: not a readable image", file=sys.stderr)
        return graph
    width, height = header.oriented_size
    if any(max(node.box[2] - width, node.box[3] - height) > _BOX_TOLERANCE for node in graph.objects):
        print(f"Skipped {path}: its boxes exceed {width}x{height}; use the original size", file=sys.stderr)
        return graph
    return dataclasses.replace(graph, image=path, width=width, height=height)


def _read_vrd_graphs(
    annotations_path: Path, sizes_path: Path, objects_path: Path, predicates_path: Path
) -> Iterator[SceneGraph]:
    sizes = json.loads(sizes_path.read_bytes())
    for name, triplets in read_vrd_triplets(annotations_path, objects_path, predicates_path):
        if triplets:
            yield build_graph_from_triplets(name, sizes[name]["width"], sizes[name]["height"], triplets)


def _read_vcoco_graphs(path: Path) -> Iterator[SceneGraph]:
    content = json.loads(path.read_bytes())
    predicates = [_VCOCO_PREDICATES.get(name, name.split()[0]) for name in content["classes"]]
    for entry in content["annotations"]:
        columns = zip(entry["boxes_h"], entry["actions"], entry["objects"], entry["boxes_o"], strict=True)
        triplets = [
            (Node("person", tuple(person)), predicates[action], Node(content["objects"][label], tuple(box)))
            for person, action, label, box in columns
        ]
        if triplets:
            # The file has no image sizes. Most COCO images are 640x480 or 480x640.
            right, bottom = (max(box[axis] for box in entry["boxes_h"] + entry["boxes_o"]) for axis in (2, 3))
            width, height = (480, 640) if bottom > 480 else (640, 480)
            size = max(width, math.ceil(right)), max(height, math.ceil(bottom))
            yield build_graph_from_triplets(entry["file_name"], *size, triplets)


def _count_factual_triplets(path: Path) -> TripletCounts:
    with open_text_file(path, newline="") as file:
        scene_graphs = [row["scene_graph"] for row in csv.DictReader(file)]
    counts: TripletCounts = Counter()
    for scene_graph in scene_graphs:
        for triplet in re.findall(r"\(([^(),]+),([^(),]+),([^(),]+)\)", scene_graph):
            # "man:1" is a second man, and "is" marks an attribute.
            subject, predicate, object_ = (re.sub(r":\d+", "", name).strip() for name in triplet)
            if subject and object_ and predicate not in ("", "is"):
                counts[subject, predicate, object_] += 1
    return counts


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the script with the command-line arguments `argv`, and returns its exit status."""
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}.layout", description=__doc__)
    parser.add_argument(
        "--source", type=Path, action="append", default=[], help="directory to search before downloading"
    )
    parser.add_argument(
        "--images",
        type=Path,
        action="append",
        default=[],
        metavar="DIR",
        help="directory to search recursively for VRD's and COCO's original images; may be repeated",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("data/layout"), help="output directory (default: %(default)s)"
    )
    arguments = parser.parse_args(argv)

    def write_and_report() -> int:
        write_layout_data(arguments.out, arguments.source, arguments.images)
        print(f"Wrote {arguments.out}")
        return 0

    return run_command(write_and_report, "data_prep.layout")


if __name__ == "__main__":
    sys.exit(main())
