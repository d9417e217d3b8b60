"""OvSGTR's forward pass against the official implementation, stage by stage.

The oracle is the set of arrays recorded from that implementation. `CASES` in tests/ovsgtr_oracle.py defines
the inputs of the cases "single", "batch" and "mixed". "swint" and "swinb" name the backbone, and "open" and
"closed" the vocabulary. `PaddedImage` defines the extent.
"""

import functools

import jax
import numpy as np
import pytest

from ovsgg_jax.datasets.targets import stack_trees
from ovsgg_jax.models.inputs import build_phrase_mask
from ovsgg_jax.models.ovsgtr import OvSGTR
from ovsgg_jax.models.prompts import tokenize_prompt
from tests import ovsgtr_oracle as oracle
from tests.ovsgtr_oracle import ACTIVATION_TOLERANCE, BOX_TOLERANCE, CASES, assert_close


class ForwardPass:
    """The outputs and intermediates for one case, with the recorded arrays, most of which are subsampled."""

    def __init__(self, case):
        self.case, self.expected = case, oracle.load_recorded_arrays(case)
        self.prompts = oracle.build_prompts(case, oracle.build_oracle_model("swint_open"))
        self.output, self.intermediates = jax.device_get(oracle.compute_forward_pass(case, "swint_open", 0))
        self.token_count = self.prompts.valid_mask.sum(axis=1).max()

    def get_module_output(self, path):
        return functools.reduce(dict.get, path.split("/"), self.intermediates)["__call__"][0]

    def assert_matches(self, name, actual, tolerance=ACTIVATION_TOLERANCE):
        assert_close(actual, self.expected[name], tolerance)

    def assert_text_matches(self, name, actual):
        self.assert_matches(name, actual[:, : self.token_count : 7])

    def compute_object_logits(self, states):
        object_token_count = self.expected["object_token_ids"].shape[1]
        return np.einsum("b...w,btw->b...t", states, self.output.text[:, :object_token_count])


@pytest.fixture(scope="module", params=["single", "batch"])
def forward(request):
    return ForwardPass(request.param)


def flatten_maps(feature_maps):
    return np.reshape(feature_maps, (len(feature_maps), -1, feature_maps.shape[-1]))


def test_text_encoder_matches_oracle(forward):
    case, tokenizer = CASES[forward.case], oracle.build_oracle_model("swint_open").tokenizer
    tokens = tokenize_prompt(tokenizer, case["objects"][0], case["predicates"][0])
    valid = slice(forward.token_count)
    expected = {
        name: value[0] for name, value in forward.expected.items() if "text_" in name or "token_" in name
    }
    assert list(tokens.ids[valid]) == [*expected["object_token_ids"], *expected["predicate_token_ids"]]
    assert list(tokens.positions[valid]) == list(expected["text_position_ids"])
    assert (build_phrase_mask(tokens.phrase_ids[valid]) == expected["text_self_mask"]).all()
    forward.assert_text_matches("bert", forward.prompts.features)
    forward.assert_text_matches("text_in", forward.intermediates["project_text"][0])


def test_backbone_matches_oracle(forward):
    forward.assert_matches(
        "patch_embed", flatten_maps(forward.get_module_output("swin/patch_norm"))[:, ::212]
    )
    for level, features in enumerate(forward.get_module_output("swin")):
        forward.assert_matches(f"backbone_{level}", flatten_maps(features.values)[:, ::53])


def test_feature_pyramid_matches_oracle(forward):
    image_tokens, positions, levels = forward.get_module_output("detector/pyramid")
    assert np.array_equal(levels.shapes, forward.expected["level_shapes"])
    assert np.array_equal(
        jax.vmap(lambda levels: ~levels.valid_mask)(levels), forward.expected["image_padding"]
    )
    forward.assert_matches("valid_ratios", levels.sizes / levels.extents, BOX_TOLERANCE)
    forward.assert_matches("image_in", image_tokens[:, ::53])
    forward.assert_matches("image_pos", positions[:, ::53])


def test_encoder_matches_oracle(forward):
    fused_image, fused_text = forward.get_module_output("detector/encoder/fusion")
    forward.assert_matches("fusion0_image", fused_image[:, 0, ::53])
    forward.assert_text_matches("fusion0_text", fused_text[:, 0])
    (image_tokens, text), _ = forward.get_module_output("detector/encoder")
    forward.assert_matches("layer0_image", image_tokens[:, 0, ::53])
    forward.assert_text_matches("layer0_text", text[:, 0])
    forward.assert_matches("image_out", image_tokens[:, -1, ::53])
    forward.assert_text_matches("text_out", forward.output.text)


def test_query_selection_matches_oracle(forward):
    selection = forward.output.selection
    forward.assert_matches("select_scores", selection.scores)
    assert np.array_equal(selection.indices, forward.expected["select_index"])
    forward.assert_matches("select_boxes", selection.boxes, BOX_TOLERANCE)
    forward.assert_matches("select_logits", forward.compute_object_logits(selection.states[:, ::45]))


def test_decoder_matches_oracle(forward):
    output, queries = forward.output, forward.output.queries
    refined_queries, _ = forward.get_module_output("detector/decoder/layers")
    refined_boxes = refined_queries.boxes[:, :, : queries.boxes.shape[2]]  # without the relation query
    references = np.concatenate([output.selection.boxes[:, None], refined_boxes], axis=1)
    forward.assert_matches("decoder_references", references[:, :, ::45].swapaxes(0, 1), BOX_TOLERANCE)
    forward.assert_matches("decoder_states", queries.contents[:, :, ::45].swapaxes(0, 1))
    forward.assert_matches("relation_query", output.relations[:, :, 0].swapaxes(0, 1))
    forward.assert_matches("aux_boxes", queries.boxes[:, :-1, ::45].swapaxes(0, 1), BOX_TOLERANCE)
    aux_logits = forward.compute_object_logits(queries.contents[:, :-1, ::45])
    forward.assert_matches("aux_logits", aux_logits.swapaxes(0, 1))
    forward.assert_matches("boxes", queries.boxes[:, -1], BOX_TOLERANCE)
    forward.assert_matches("logits", forward.compute_object_logits(queries.contents[:, -1, ::9]))


@pytest.mark.slow
def test_forward_pass_uses_separate_prompt_per_image():
    # Padding to the shape of the "batch" case reuses its compiled program, and must not change results.
    images = oracle.build_images("mixed", oracle.build_images("batch").pixels.shape[1:3])
    model, expected = oracle.build_oracle_model("swint_open"), oracle.load_recorded_arrays("mixed")
    prompts = oracle.build_prompts("mixed", model)
    output, intermediates = jax.device_get(oracle.run_forward(model.config, model.params, images, prompts))
    # The "own_mask" arrays were recorded with each image using its own text self-attention mask.
    for index, expected_mask in enumerate(expected["text_valid"]):
        valid_mask = prompts.valid_mask[index]
        for name, text in (("text_in", intermediates["project_text"][0]), ("own_mask_text_out", output.text)):
            assert_close(text[index, valid_mask], expected[name][index, expected_mask], ACTIVATION_TOLERANCE)
    # Scores are -inf outside the extent.
    scores = np.stack([row[np.isfinite(row)] for row in output.selection.scores])
    assert_close(scores, expected["own_mask_select_scores"], ACTIVATION_TOLERANCE)


@pytest.mark.slow
def test_forward_pass_is_invariant_to_padding_and_batching():
    """Runs the "single" image in a larger array, with another image, and with a longer padded prompt."""
    model, expected = oracle.build_oracle_model("swint_open"), oracle.load_recorded_arrays("single")
    images = [
        oracle.build_padded_image("b", 390, 300, extent=(390, 300), shape=(392, 456)),
        oracle.build_padded_image("a", 320, 416, extent=(320, 416), shape=(392, 456)),
    ]
    prompt = model.build_prompt(model.objects, model.predicates)
    padded_prompt = prompt.replace(
        features=np.pad(prompt.features, [(0, 64), (0, 0)], constant_values=3),
        **{
            name: np.pad(getattr(prompt, name), (0, 64), "edge")
            for name in ("positions", "phrase_ids", "is_predicate")
        },
    )
    outputs, _ = oracle.run_forward(
        model.config, model.params, stack_trees(images), stack_trees([padded_prompt] * 2)
    )
    output = jax.tree.map(lambda x: np.asarray(x[1]), outputs)

    (extent_indices,) = np.nonzero(np.isfinite(output.selection.scores))
    assert_close(output.selection.scores[extent_indices], expected["select_scores"][0], ACTIVATION_TOLERANCE)
    assert np.array_equal(output.selection.indices, extent_indices[expected["select_index"][0]])
    assert_close(output.queries.boxes[-1], expected["boxes"][0], BOX_TOLERANCE)
    logits = output.compute_token_logits(output.queries.contents[-1, ::9])
    assert_close(logits[:, :309], expected["logits"][0], ACTIVATION_TOLERANCE)
    assert_close(output.relations, expected["relation_query"], ACTIVATION_TOLERANCE)


@pytest.mark.slow
def test_classifier_variant_omits_predicates_from_prompt():
    output, expected = oracle.compute_outputs("single", "swint_closed"), oracle.load_recorded_arrays("closed")
    assert_close(output.selection.scores, expected["select_scores"], ACTIVATION_TOLERANCE)
    assert np.array_equal(output.selection.indices, expected["select_index"])
    assert_close(output.queries.boxes[:, -1], expected["boxes"], BOX_TOLERANCE)
    logits = output.queries.contents[0, -1, ::9] @ output.text[0, :309].T
    assert_close(logits, expected["logits"][0], ACTIVATION_TOLERANCE)
    assert_close(output.relations[0], expected["relation_query"], ACTIVATION_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(301, 389), (400, 420)])
def test_swin_b_matches_oracle(shape):
    model, expected = oracle.build_oracle_model("swinb_open"), oracle.load_recorded_arrays("swinb")
    image = oracle.build_padded_image("b", 301, 389, extent=(301, 389), shape=shape)
    extract_features = jax.jit(functools.partial(OvSGTR(model.config).apply, method=OvSGTR.extract_features))
    feature_maps = jax.device_get(extract_features({"params": model.params}, image))
    for level, (values, (height, width)) in enumerate(feature_maps):
        actual = flatten_maps(values[None, :height, :width])[:, ::53]
        assert_close(actual, expected[f"backbone_{level}"], ACTIVATION_TOLERANCE)
