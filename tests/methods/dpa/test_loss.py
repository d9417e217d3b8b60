"""Compares DPA-SGG's losses and gradients, on batches from `DpaBatchSource`, with the NumPy reference.

A text scene is a generated description of an image, with its triplets. A chunk is a fixed-length token
sequence into which several prompts are packed.
"""

import jax
import numpy as np
import optax
import pytest

from ovsgg_jax.datasets.scenes import Scenes, TextScene, TextTriplet
from ovsgg_jax.methods.dpa.batches import DpaBatchSource, StageData
from ovsgg_jax.methods.dpa.config import build_dpa_config
from ovsgg_jax.methods.dpa.data import PREDICATE_COLUMN, EmbeddedDataset, build_text_dataset
from ovsgg_jax.methods.dpa.loss import DpaLoss
from ovsgg_jax.methods.dpa.prompt_builder import PromptBuilder
from ovsgg_jax.models.clip import l2_normalize
from ovsgg_jax.training.batch_iterator import get_epoch_indices
from ovsgg_jax.training.sharding import make_mesh, shard_batch, shard_tree
from ovsgg_jax.training.step import init_train_state, make_train_step
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from tests.methods.dpa.reference import DpaReference

ENCODER = load_dual_encoder("random-clip")
PREFIX_LENGTH, TEMPERATURE = 3, 0.05
PREFIXES = np.random.default_rng(0).normal(0, 0.3, (3, PREFIX_LENGTH, 32))
IMAGE_PREDICATES = ("on", "on top of", "near", "holding")
ALL_PREDICATES = (*IMAGE_PREDICATES, "under")  # The last one occurs only in text scenes.


def build_random_dataset(class_count):
    """Returns the object classes, and eight images with four boxes and 1 to 5 triplets each."""
    rng = np.random.default_rng(1)
    embeddings, triplets = np.asarray(l2_normalize(rng.normal(size=(40, 32)))), []
    for image_index in range(8):
        class_indices = rng.integers(class_count, size=4)
        node_pairs = rng.integers(4, size=(1 + image_index % 5, 2))
        labels = rng.integers(len(IMAGE_PREDICATES), size=len(node_pairs))
        triplets.append(
            np.column_stack([5 * image_index + 1 + node_pairs, class_indices[node_pairs], labels])
        )
    objects = tuple(f"{index} thing" for index in range(class_count))
    return objects, EmbeddedDataset(embeddings, range(0, 40, 5), triplets)


def build_batch_source(objects, images, text=None, predicates=IMAGE_PREDICATES, overrides=None):
    config = build_dpa_config()
    config.update_from_flattened_dict({"steps": 6, "batch_size": 3} | (overrides or {}))
    image_data = StageData(images, np.isin(predicates, IMAGE_PREDICATES))
    text_data = text and StageData(text, np.ones(len(predicates), bool))
    prompt_builder = PromptBuilder(ENCODER, PREFIX_LENGTH)
    return DpaBatchSource(
        image_data, text_data, (objects, predicates), prompt_builder, ENCODER.config.text, config
    )


def assert_matches_reference(batch, reference_examples, follow_paper_exactly, predicates):
    """Checks both loss terms, and each prefix's gradient against a central finite difference."""

    def compute_expected_losses(prefixes):
        return DpaReference(ENCODER, prefixes, predicates, TEMPERATURE).compute_losses(
            reference_examples, follow_paper_exactly
        )

    loss = DpaLoss(ENCODER.config.text, TEMPERATURE, follow_paper_exactly, follow_paper_exactly)
    value_and_grad = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (total, terms), gradients = value_and_grad({"prefixes": PREFIXES}, ENCODER.params["text"], batch, None)
    expected = compute_expected_losses(PREFIXES)
    np.testing.assert_allclose(
        [terms["global"], terms["local"], total], [*expected, sum(expected)], rtol=1e-5
    )
    for branch in range(3):
        direction = np.zeros_like(PREFIXES)
        direction[branch] = np.random.default_rng(branch).normal(size=PREFIXES.shape[1:])
        forward, backward = (sum(compute_expected_losses(PREFIXES + h * direction)) for h in (1e-6, -1e-6))
        expected_slope = (forward - backward) / 2e-6
        assert abs(expected_slope) > 1e-4
        np.testing.assert_allclose((gradients["prefixes"] * direction).sum(), expected_slope, rtol=1e-3)


@pytest.mark.parametrize(("class_count", "follow_paper_exactly"), [(2, True), (30, False)])
def test_loss_matches_reference_on_images(class_count, follow_paper_exactly):
    objects, dataset = build_random_dataset(class_count)
    batch = build_batch_source(objects, dataset, predicates=ALL_PREDICATES)[0]
    microbatch_count = batch.prompts.ids.shape[1]
    assert (microbatch_count > 1) == (class_count == 30)
    embeddings = dataset.embeddings
    reference_examples = [
        (
            embeddings[dataset.global_rows[index]],
            [
                (
                    embeddings[subject_row],
                    objects[subject],
                    IMAGE_PREDICATES[label],
                    embeddings[object_row],
                    objects[object_],
                )
                for subject_row, object_row, subject, object_, label in dataset.triplets[index]
            ],
        )
        for index in get_epoch_indices(0, 8, range(3))
    ]
    # The text-only predicate must not enter the images' softmaxes.
    assert_matches_reference(batch, reference_examples, follow_paper_exactly, IMAGE_PREDICATES)


def test_loss_matches_reference_on_text():
    objects, images = build_random_dataset(2)
    triplets = [
        TextTriplet(objects[index % 2], predicate, objects[0], f"a red {index}", "blue", (), ())
        for index, predicate in enumerate(ALL_PREDICATES)
    ]
    scenes = [TextScene(f"scene {index}", (), tuple(triplets[index : index + 3])) for index in range(3)]
    text = build_text_dataset(Scenes(scenes, "another tokenizer", True), ENCODER, (objects, ALL_PREDICATES))
    reference = DpaReference(ENCODER, None, ALL_PREDICATES, TEMPERATURE)

    def embed_text(text):
        return reference.embed_prompt(None, text)

    reference_examples = [
        (
            embed_text(scene.text),
            [
                (
                    embed_text(triplet.subject_text),
                    triplet.subject,
                    triplet.predicate,
                    embed_text("blue"),
                    triplet.object,
                )
                for triplet in scene.triplets
            ],
        )
        for scene in scenes
    ]
    first_text_batch = build_batch_source(objects, images, text, ALL_PREDICATES)[6]
    assert_matches_reference(first_text_batch, reference_examples, False, ALL_PREDICATES)


def test_train_step_compiles_once_for_all_batches():
    (objects, images), (_, text) = build_random_dataset(30), build_random_dataset(5)
    # `text.image_share` is the fraction of each text-stage batch that is images.
    source = build_batch_source(objects, images, text, overrides={"text.steps": 3, "text.image_share": 0.4})
    batches = [source[step] for step in range(source.step_count)]
    used_chunk_counts = {int((batch.prompts.output_indices[..., 0] >= 0).sum()) for batch in batches}
    assert len(used_chunk_counts) > 2
    optimizer, mesh = optax.adam(0.01), make_mesh()
    train_step = make_train_step(DpaLoss(ENCODER.config.text, TEMPERATURE), optimizer, 0, mesh)
    state = init_train_state({"prefixes": np.float32(PREFIXES)}, optimizer, mesh)
    constants = shard_tree(ENCODER.params["text"], mesh)
    for batch in batches:
        state, _ = train_step(state, constants, shard_batch(batch, mesh, True))
    assert (state.step, train_step.func._cache_size()) == (9, 1)


def test_batch_source_keeps_all_global_labels_when_sampling_triplets():
    objects, dataset = build_random_dataset(2)
    source = build_batch_source(objects, dataset, overrides={"batch_size": 8, "data.max_triplets": 1})
    examples = source[0].examples
    assert examples.labels.shape == (8, 1)
    for positive_mask, index in zip(examples.positive_mask, get_epoch_indices(0, 8, range(8)), strict=True):
        assert set(np.flatnonzero(positive_mask)) == set(dataset.triplets[index][:, PREDICATE_COLUMN])
