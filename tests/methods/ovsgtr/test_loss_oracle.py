"""Compares OvSGTR's losses and gradients with values recorded from the authors' code.

Those values are the oracle (tests/ovsgtr_oracle.py), whose array names are used as recorded. The edge head is
OvSGTR's relation classifier. A stage is a decoder layer or the encoder's query selection.
"""

import dataclasses
import json

import jax
import numpy as np
import pytest

from ovsgg_jax.datasets.targets import stack_trees
from ovsgg_jax.methods.ovsgtr.data.batches import DetectionExample
from ovsgg_jax.methods.ovsgtr.losses import denoising
from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.methods.ovsgtr.losses.edges import SampledPairs
from ovsgg_jax.methods.ovsgtr.losses.objective import (
    OvSGTRConstants,
    OvSGTRObjective,
    TeacherConstants,
    compute_denoising_sums,
)
from ovsgg_jax.methods.ovsgtr.losses.stages import STAGE_AXES, match_stages
from ovsgg_jax.models.inputs import PADDING
from ovsgg_jax.models.ovsgtr import DenoisingQueries, OvSGTR
from ovsgg_jax.weights import official_key_map
from ovsgg_jax.weights.conversion import convert_state_dict
from tests import ovsgtr_oracle as oracle
from tests.ovsgtr_oracle import (
    ACTIVATION_TOLERANCE,
    BOX_TOLERANCE,
    CASES,
    GRADIENT_TOLERANCE,
    LOSS_TOLERANCE,
    assert_close,
)

PAIR_CAPACITY = 70
ORACLE_STAGE_ORDER = [5, 0, 1, 2, 3, 4, 6]  # The oracle lists the last decoder layer first.
# Maps loss keys to those of the reference code. "name" is the object classification loss.
ORACLE_TERM_NAMES = {"name": "ce", "l1": "bbox", "giou": "giou", "edge": "edges", "distill": "distill"}
FEATURE_DISTILLATION = LossConfig(distillation="features")
THREE_NEGATIVES_PER_EDGE = LossConfig(pairs_per_image=0, negatives_per_edge=3)
RNG_KEY = jax.random.key(0)

match_batch_stages = jax.jit(jax.vmap(match_stages, (0, None, 0, None)))


class LossCase:
    """The loss sums for one of the oracle's targets, computed from a cached forward pass."""

    def __init__(self, config, target_name, case="batch", variant="swint_open", outputs=None):
        model = oracle.build_oracle_model(variant)
        self.objective = OvSGTRObjective(
            OvSGTR(model.config), config, PAIR_CAPACITY, follow_published_code=True
        )
        self.prompt = model.build_prompt(CASES[case]["objects"][0], CASES[case]["predicates"][0])
        self.batch = DetectionExample(None, *oracle.build_targets(target_name, case))
        # The two classifier variants differ only in their edge head.
        outputs = outputs or oracle.compute_outputs(case, variant.replace("ovd", "closed"))
        self.student, self.teacher = self.match_outputs(outputs, model), None
        if config.distillation != "none":
            teacher_model = oracle.build_oracle_model(variant, 1)
            self.teacher = self.match_outputs(oracle.compute_outputs(case, variant, 1), teacher_model)
        self.sums = self.map_images(
            lambda *arguments: self.objective.compute_stage_sums(*arguments, RNG_KEY), self.batch
        )

    def match_outputs(self, outputs, model):
        return match_batch_stages(outputs, model.params["edge_head"], self.batch.targets, self.prompt)

    def map_images(self, function, *batched_arguments):
        """Calls `function(student, teacher, *arguments, prompt)` for each image."""
        in_axes = (0, 0, *[0] * len(batched_arguments), None)
        return jax.jit(jax.vmap(function, in_axes))(
            self.student, self.teacher, *batched_arguments, self.prompt
        )

    def assert_matches(self, expected):
        box_mask = np.arange(12) < self.batch.targets.box_count[:, None]
        for name, stages in (("match", self.student), ("teacher_match", self.teacher)):
            if stages is not None:
                matches = np.asarray(stages.matches).swapaxes(0, 1)[:, box_mask]
                assert np.array_equal(matches[ORACLE_STAGE_ORDER], expected[name])
        examples = jax.jit(self.objective.prepare_examples)(self.batch, RNG_KEY)
        # "rel_batch" is the oracle's number of sampled pairs in the batch.
        assert (expected["rel_batch"] == examples.global_pair_counts[0]).all()
        assert_losses_match(*jax.jit(self.objective.combine_loss_terms)(self.sums, examples), expected)


def assert_losses_match(total, terms, expected):
    actual = {}
    for name, term in terms.items():
        suffix = "_dn" if name.startswith("denoising_") else ""
        oracle_name = f"loss_{ORACLE_TERM_NAMES[name.removeprefix('denoising_')]}{suffix}"
        actual[oracle_name] = np.take(np.asarray(term), ORACLE_STAGE_ORDER[: len(term)])
    # The oracle also has the edge loss in two parts, whose sum is "loss_edges".
    expected_names = {name for name in expected if name.startswith("loss_")} - {
        "loss_edges_pos",
        "loss_edges_neg",
    }
    assert actual.keys() == expected_names
    for name, values in (actual | {"total": total}).items():
        np.testing.assert_allclose(values, expected[name], rtol=LOSS_TOLERANCE, err_msg=name)


def build_recorded_pairs(rows_by_stage, image_count):
    """Converts the oracle's (image, subject, object, label) rows to shape [images, stages, pairs]."""

    def build_pairs(rows, image_index):
        image_rows = rows[rows[:, 0] == image_index, 1:].astype(np.int32)
        subjects, objects, labels = np.pad(image_rows, [(0, PAIR_CAPACITY - len(image_rows)), (0, 0)]).T
        return SampledPairs(subjects, objects, labels + PADDING, np.arange(PAIR_CAPACITY) < len(image_rows))

    rows_by_stage = rows_by_stage[np.argsort(ORACLE_STAGE_ORDER)]
    return stack_trees(
        [stack_trees([build_pairs(rows, index) for rows in rows_by_stage]) for index in range(image_count)]
    )


def locate_oracle_elements(params, tensor_names):
    """Returns each `params` element's index into `tensor_names`, and its offset there, capped at 8."""
    manifest = json.loads((oracle.ORACLE_DIRECTORY / "manifest_swint_open.json").read_text())
    tensor_indices = {manifest[name].get("alias", name): index for index, name in enumerate(tensor_names)}
    # Each source element is replaced by its own encoded location, which conversion then moves with it.
    locations = {
        key: (9 * tensor_indices[source] + np.arange(np.prod(entry["shape"])).clip(max=8)).reshape(
            entry["shape"]
        )
        for key, entry in manifest.items()
        if (source := entry.get("alias", key)) in tensor_indices
    }
    converted = convert_state_dict(locations, official_key_map.build_key_map(), params, ".*", "locations")
    return np.divmod(np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(converted)]).astype(int), 9)


def test_teacher_outputs_match_oracle():
    outputs, expected = oracle.compute_outputs("batch", "swint_open", 1), oracle.load_recorded_arrays("train")
    assert np.array_equal(outputs.selection.indices, expected["teacher_select_index"])
    assert_close(outputs.queries.boxes[:, -1], expected["teacher_boxes"], BOX_TOLERANCE)
    relation_features = outputs.relations[:, :, 0].swapaxes(0, 1)
    assert_close(relation_features, expected["teacher_relation_query"], ACTIVATION_TOLERANCE)


@pytest.mark.parametrize(
    ("target_name", "config"),
    [
        ("exhaustive", FEATURE_DISTILLATION),  # so few objects that the edge loss uses every pair
        ("soft", LossConfig(distillation="labels")),
        ("caption", THREE_NEGATIVES_PER_EDGE),
    ],
)
def test_text_head_losses_match_oracle(target_name, config):
    LossCase(config, target_name).assert_matches(oracle.load_recorded_arrays("train", f"{target_name}_"))


def test_edge_losses_on_recorded_pairs_match_oracle():
    case, expected = (
        LossCase(FEATURE_DISTILLATION, "sampled"),
        oracle.load_recorded_arrays("train", "sampled_"),
    )
    compute_edge_sums = jax.vmap(case.objective.compute_edge_sums, (STAGE_AXES, STAGE_AXES, 0, None, None))
    pairs = build_recorded_pairs(expected["edges"], image_count=2)
    case.sums |= case.map_images(compute_edge_sums, pairs, case.batch.targets)
    case.assert_matches(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prefix", "variant", "config"),
    [("ce_", "swint_closed", THREE_NEGATIVES_PER_EDGE), ("ovd_", "swint_ovd", LossConfig())],
)
def test_classifier_head_losses_match_oracle(prefix, variant, config):
    LossCase(config, "closed", "single", variant).assert_matches(
        oracle.load_recorded_arrays("closed", prefix)
    )


@pytest.mark.slow
def test_denoising_losses_match_oracle():
    model, expected = oracle.build_oracle_model("swint_closed"), oracle.load_recorded_arrays("closed", "dn_")
    batch = oracle.build_images("single"), oracle.build_targets("closed", "single")[0]
    image, targets = jax.tree.map(lambda array: array[0], batch)

    @jax.jit
    def run_with_recorded_noise(params, image, targets, prompt):
        assignment = denoising.assign_denoising_queries(targets, 100, follow_published_code=True)
        attention_mask = denoising.build_attention_mask(
            assignment, model.config.detector, follow_published_code=True
        )
        queries = DenoisingQueries(
            expected["label_ids"], jax.nn.sigmoid(expected["box_logits"]), attention_mask
        )
        network = OvSGTR(model.config).bind({"params": params})
        output = network.detect_objects(network.extract_features(image), image, prompt, queries)
        return output, compute_denoising_sums(output, assignment, targets, prompt)

    prompt = model.build_prompt(model.objects, model.predicates)
    output, denoising_sums = run_with_recorded_noise(model.params, image, targets, prompt)
    assert_close(output.relations, expected["relation_query"], ACTIVATION_TOLERANCE)
    case = LossCase(THREE_NEGATIVES_PER_EDGE, "closed", "single", "swint_closed", stack_trees([output]))
    case.sums |= stack_trees([denoising_sums])
    case.assert_matches(expected)


@pytest.mark.slow
def test_objective_gradients_match_oracle():
    student, teacher = oracle.build_oracle_model("swint_open"), oracle.build_oracle_model("swint_open", 1)
    vocabulary = CASES["batch"]["objects"][0], CASES["batch"]["predicates"][0]
    detector_without_dropout = dataclasses.replace(student.config.detector, fusion_drop_rate=0.0)
    network = OvSGTR(dataclasses.replace(student.config, detector=detector_without_dropout))
    objective = OvSGTRObjective(network, FEATURE_DISTILLATION, PAIR_CAPACITY)
    params = dict(student.params)
    frozen_params = {name: params.pop(name) for name in ("swin", "bert", "label_embedding")}
    teacher_constants = TeacherConstants(teacher.params, teacher.build_prompt(*vocabulary))
    constants = OvSGTRConstants(frozen_params, student.build_prompt(*vocabulary), teacher_constants)
    batch = DetectionExample(oracle.build_images("batch"), *oracle.build_targets("exhaustive", "batch"))

    losses, gradients = jax.jit(jax.value_and_grad(objective, has_aux=True))(
        params, constants, batch, RNG_KEY
    )
    assert_losses_match(*losses, oracle.load_recorded_arrays("train", "exhaustive_"))

    expected = oracle.load_recorded_arrays("train", "grad_")
    tensor_indices, offsets = locate_oracle_elements(params, list(expected["names"]))
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(gradients))])
    norms = np.sqrt(np.bincount(tensor_indices, values.astype(float) ** 2))
    # The bias of an attention key cancels in the softmax, so a few exact gradients are zero.
    np.testing.assert_allclose(norms, expected["norms"], rtol=GRADIENT_TOLERANCE, atol=1e-12)
    first_values, is_recorded = np.zeros_like(expected["first8"]), offsets < 8
    first_values[tensor_indices[is_recorded], offsets[is_recorded]] = values[is_recorded]
    assert (
        np.abs(first_values - expected["first8"]).max(axis=1) <= GRADIENT_TOLERANCE * expected["norms"]
    ).all()
