"""OvSGTR in the configurations that the official implementation cannot run.

These are bfloat16, the code paths for GPUs and TPUs, and zero or several relation queries.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovsgg_jax.models.inputs import PaddedImage
from ovsgg_jax.models.ovsgtr import DenoisingQueries, OvSGTR
from ovsgg_jax.ops.padding import LENGTH_MULTIPLE
from ovsgg_jax.ops.platforms import traced_for
from tests.tiny_model import OBJECTS, PREDICATES, build_random_model
from tests.unoptimized_jit import unoptimized_jit

# No feature map of this array has a multiple of 8 entries, and the image does not fill it.
PIXELS = np.random.default_rng(0).integers(256, size=(68, 84, 3), dtype=np.uint8)
IMAGE = PaddedImage(PIXELS, np.array([66, 71]), np.array([66, 71]))


def build_arguments(model, dtype=jnp.float32):
    return {"params": model.params}, IMAGE, model.build_prompt(OBJECTS, PREDICATES, dtype)


def run_forward(model, platform):
    # `traced_for` selects the platform to trace for.
    with traced_for(platform):
        return unoptimized_jit(OvSGTR(model.config).apply)(*build_arguments(model))


@pytest.fixture(scope="module")
def model():
    return build_random_model()


@pytest.fixture(scope="module")
def cpu_output(model):
    return run_forward(model, "cpu")


@pytest.mark.parametrize("platform", ["gpu", pytest.param("tpu", marks=pytest.mark.slow)])
def test_accelerator_forward_pass_matches_cpu(model, cpu_output, platform):
    output = run_forward(model, platform)
    for actual, expected in zip(jax.tree.leaves(output), jax.tree.leaves(cpu_output), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, strict=True)


def test_bfloat16_forward_pass_approximates_float32(model, cpu_output):
    output = unoptimized_jit(OvSGTR(model.config, jnp.bfloat16).apply)(*build_arguments(model, jnp.bfloat16))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(output)} == {"float32", "int32"}
    # These precede query selection, whose ranks may swap. bfloat16 has a rounding error of 0.4%.
    pairs = (output.text, cpu_output.text), (output.selection.scores, cpu_output.selection.scores)
    for actual, expected in jax.device_get(pairs):
        is_finite = np.isfinite(expected)  # Scores are -inf for padding.
        error = np.linalg.norm(actual[is_finite] - expected[is_finite])
        assert 1e-5 < error / np.linalg.norm(expected[is_finite]) < 0.03


def test_query_selection_ranks_at_full_precision_under_tensorfloat32(model):
    arguments = build_arguments(model)
    with jax.default_matmul_precision("tensorfloat32"):
        text = jax.jit(OvSGTR(model.config).apply).lower(*arguments).as_text()
    assert text.count("precision = [HIGHEST, HIGHEST]") == 2  # the projection, and the scores


@pytest.fixture(scope="module")
def detector_inputs(model):
    """Random feature maps, the image and a prompt. Tests that use them do not compile the backbones."""
    variables, image, prompt = build_arguments(model)
    feature_maps = jax.eval_shape(
        lambda: OvSGTR(model.config).apply(variables, image, method=OvSGTR.extract_features)
    )
    rng = np.random.default_rng(0)
    feature_maps = [
        features._replace(
            values=rng.standard_normal(features.values.shape, np.float32),
            extent=np.array(features.values.shape[:2]),
        )
        for features in feature_maps
    ]
    return feature_maps, image, prompt


@pytest.mark.parametrize("relation_queries", [0, 3])
def test_edge_features_average_mlp_over_relation_queries(detector_inputs, relation_queries):
    model = build_random_model(relation_queries=relation_queries)

    @unoptimized_jit
    def compute_edge(params, *inputs):
        network = OvSGTR(model.config).bind({"params": params})
        output = network.detect_objects(*inputs)
        edge_inputs = *output.queries.contents[-1, :2], output.relations[-1]
        return network.edge_head.compute_features(*edge_inputs), *edge_inputs

    def apply_reference_mlp(*inputs):
        first, second = (model.params["edge_head"][name] for name in ("layer_0", "layer_1"))
        hidden = np.maximum(np.concatenate(inputs) @ first["kernel"] + first["bias"], 0)
        return hidden @ second["kernel"] + second["bias"]

    actual, subject, object_, relations = jax.device_get(compute_edge(model.params, *detector_inputs))

    assert len(np.unique(relations, axis=0)) == relation_queries
    if relation_queries:
        expected = np.mean([apply_reference_mlp(subject, object_, query) for query in relations], axis=0)
    else:
        expected = apply_reference_mlp(subject, object_)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_gpu_gradients_with_recomputation_match_cpu(model, detector_inputs):
    rng, detector = np.random.default_rng(0), model.config.detector
    denoising_count = 2
    sequence_length = denoising_count + detector.num_queries + detector.relation_queries
    assert sequence_length % LENGTH_MULTIPLE  # so that a GPU pads the decoder's sequence
    denoising = DenoisingQueries(
        labels=np.arange(denoising_count),
        boxes=rng.uniform(0.2, 0.6, (denoising_count, 4)).astype(np.float32),
        attention_mask=rng.random((sequence_length, sequence_length)) < 0.8,
    )

    def compute_gradients(platform):
        def compute_loss(detector_params):
            network = OvSGTR(model.config, recompute=platform == "gpu")
            network = network.bind({"params": model.params | {"detector": detector_params}})
            output = network.detect_objects(*detector_inputs, denoising)
            arrays = jax.tree.leaves(
                (output.text, output.queries, output.denoising_queries, output.relations)
            )
            return sum(jnp.sin(array).sum() for array in arrays)

        with traced_for(platform):
            return jax.tree.leaves(unoptimized_jit(jax.grad(compute_loss))(model.params["detector"]))

    for actual, expected in zip(compute_gradients("gpu"), compute_gradients("cpu"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * max(1, abs(expected).max()))
