"""OvSGTR's augmented batches. Boxes and labels are checked against the pixels."""

import dataclasses
import operator

import jax
import numpy as np
import pytest
from PIL import Image

from ovsgg_jax.datasets.size_buckets import compute_training_buckets
from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.methods.ovsgtr.data.augmentation import AugmentationConfig, flip_graph, sample_view
from ovsgg_jax.methods.ovsgtr.data.batches import OvSGTRBatchSource
from ovsgg_jax.models.inputs import PADDING

COLORS = {"red": (255, 0, 0), "green": (0, 255, 0), "blue": (0, 0, 255)}
PREDICATES = ("left of", "right of")


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """Images of many shapes with three colored rectangles each. Half are stored at half resolution."""
    directory, rng, graphs = tmp_path_factory.mktemp("rectangles"), np.random.default_rng(0), []
    for index in range(10):
        width, height = (12 * rng.integers(8, 30, size=2)).tolist()
        image, nodes = Image.new("RGB", (width, height)), []
        for column, name in enumerate(rng.permutation(list(COLORS)).tolist()):
            left = column * width // 3
            box = left, height // 4, left + width // 4, height // 2 + 6 * column
            image.paste(COLORS[name], box)
            nodes.append(Node(name, box))
        image.reduce(1 + index % 2).save(directory / f"{index}.png")
        relations = Relation(0, "Left of", 1), Relation(2, "right of", 1)
        graphs.append(SceneGraph(str(directory / f"{index}.png"), width, height, tuple(nodes), relations))
    return graphs


def build_source(graphs, seed=0, **options):
    augmentation = AugmentationConfig(short_side=160, long_side=266)
    sizes = {"query_count": 16, "batch_size": 2, "step_count": 40}
    return OvSGTRBatchSource(graphs, tuple(COLORS), PREDICATES, augmentation, seed=seed, **sizes, **options)


def list_examples(source):
    batches = source.iterate_from(0, thread_count=2)
    return [jax.tree.map(operator.itemgetter(row), batch) for batch in batches for row in (0, 1)]


def test_augmented_boxes_and_predicates_match_pixels(graphs):
    seen_variants = set()
    for example in list_examples(build_source(graphs)):
        (height, width), targets = example.image.size, example.targets
        pixels = example.image.pixels[:height, :width]
        for box, class_index in zip(targets.boxes[: targets.box_count], targets.class_indices, strict=False):
            if box[2] * width > 6 and box[3] * height > 6:
                rows, columns = np.nonzero(pixels[..., class_index] > 127)
                pixel_box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                box_xyxy = np.r_[box[:2] - box[2:] / 2, box[:2] + box[2:] / 2] * ((width, height) * 2)
                np.testing.assert_allclose(pixel_box, box_xyxy, atol=3)
        pairs = np.argwhere(example.edges != PADDING)
        assert len(pairs)
        for subject, object_ in pairs:
            is_left = targets.boxes[subject, 0] < targets.boxes[object_, 0]
            assert PREDICATES[example.edges[subject, object_]] == ("left of" if is_left else "right of")
        is_flipped = bool(targets.boxes[0, 0] > targets.boxes[1, 0])
        seen_variants.add((int(targets.box_count), is_flipped))
    assert seen_variants == {(2, False), (2, True), (3, False), (3, True)}  # A count of 2 is a crop.


def test_batch_depends_only_on_seed_and_step(graphs):
    all_batches = list(build_source(graphs).iterate_from(0, thread_count=3))
    resumed_batches = list(build_source(graphs).iterate_from(33, thread_count=0))
    assert len(resumed_batches) == 7
    assert jax.tree.all(jax.tree.map(np.array_equal, all_batches[33:], resumed_batches))
    assert not np.array_equal(build_source(graphs, seed=1)[0].targets.boxes, all_batches[0].targets.boxes)
    assert {batch.image.pixels.shape[1:3] for batch in all_batches} <= set(
        compute_training_buckets(160, 266, 16)
    )


def test_batch_source_reads_local_rows_and_skips_unreadable_images(graphs):
    graphs, errors = [dataclasses.replace(graphs[0], image="absent.png"), *graphs[1:]], []
    global_source = build_source(graphs, on_error=errors.append)
    local_source = build_source(graphs, on_error=errors.append, rows=[1])
    for step in range(32):
        expected = jax.tree.map(lambda array: array[1:], global_source[step])
        assert jax.tree.all(jax.tree.map(np.array_equal, local_source[step], expected))
    assert {str(error) for error in errors} == {"absent.png: No such file or directory"}


def test_flip_does_not_produce_unannotated_predicate(graphs):
    # `without` removes classes.
    source = build_source([graph.without(predicates=["right of"]) for graph in graphs])
    assert {label for example in list_examples(source) for label in example.edges.ravel()} == {PADDING, 0}


@pytest.mark.parametrize(
    ("predicate", "allowed_predicates", "expected"),
    [
        ("to the Left of", ["to the right of"], "to the right of"),
        ("left_of", ["right of"], "right of"),
        ("upright on", ["upright on"], "upright on"),
        ("left of", ["left of"], None),  # Its opposite is novel.
        ("right next to", ["right next to"], None),
    ],
)
def test_flip_graph_swaps_left_and_right_if_allowed(predicate, allowed_predicates, expected):
    nodes = Node("left hand", (0, 0, 2, 2)), Node("cup", (5, 0, 6, 2))
    graph = SceneGraph(None, 10, 10, nodes, (Relation(0, predicate, 1),))
    flipped = flip_graph(graph, {"right hand", "cup"}, allowed_predicates)
    # `triplet` returns a relation's three names.
    assert (flipped and flipped.triplet(flipped.relations[0])) == (
        expected and ("right hand", expected, "cup")
    )


def test_sample_view_covers_all_boxes_and_predicates_across_samples():
    nodes = tuple(Node(str(index), (index, 0, index + 1, 1)) for index in range(4))
    graph = SceneGraph(None, 10, 10, nodes, (Relation(0, "a", 1), Relation(0, "b", 1)))
    config, rng = AugmentationConfig(max_boxes=3, flip=False, crop=False), np.random.default_rng(0)
    samples = [sample_view(graph, config, (), (), rng).graph for _ in range(40)]
    assert {len(sample.objects) for sample in samples} == {3}
    assert {node for sample in samples for node in sample.objects} == set(nodes)
    assert {sample.relations[-1].predicate for sample in samples if sample.relations} == {"a", "b"}
