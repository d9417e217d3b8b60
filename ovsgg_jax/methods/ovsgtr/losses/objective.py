"""OvSGTR's total loss on a batch.

A stage is one supervised output of the detector: a decoder layer, or the encoder's query selection. The edge
head is the relation classifier. "Sums" are loss terms summed over one image, before normalization.
"""

import dataclasses

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from ovsgg_jax.methods.ovsgtr.data.batches import DetectionExample
from ovsgg_jax.methods.ovsgtr.losses import denoising, edges
from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.methods.ovsgtr.losses.detection import LossSums, compute_detection_sums, invert_matches
from ovsgg_jax.methods.ovsgtr.losses.retention import (
    EdgeOutput,
    PredicateTokens,
    compute_feature_distance,
    compute_text_head_sums,
)
from ovsgg_jax.methods.ovsgtr.losses.stages import STAGE_AXES, MatchedStage, match_stages
from ovsgg_jax.models.grounding_dino.detector import GroundingDinoOutput
from ovsgg_jax.models.inputs import Prompt, Targets
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTR
from ovsgg_jax.models.prompts import PromptTokens, encode_tokens
from ovsgg_jax.training.step import LossAndMetrics

# The predicate loss, feature distillation and score distillation are normalized by the number of pairs, and
# all other terms by the number of boxes.
_PAIR_TERMS = ("edge", "distill", "retain")


@flax.struct.dataclass
class TeacherConstants:
    """The teacher's parameters and encoded prompt. Without "swin" or "bert", it uses the student's output."""

    params: Params
    prompt: Prompt


@flax.struct.dataclass
class OvSGTRConstants:
    """The arrays that every step reads and none changes.

    Attributes:
        frozen: The student's frozen parameters.
        prompt: The encoded prompt of all images. An example with its own tokens uses only its labels.
        teacher: None to train without distillation.
    """

    frozen: Params
    prompt: Prompt
    teacher: TeacherConstants | None = None


@flax.struct.dataclass
class PreparedExamples:
    """Some or all rows of a batch, each with a random key and the normalizers of the global batch."""

    examples: DetectionExample
    keys: PRNGKeyArray
    global_box_counts: Int[Array, "batch"]
    global_pair_counts: Int[Array, "batch"]


@dataclasses.dataclass(frozen=True)
class OvSGTRObjective:
    """OvSGTR's loss, as a `LossFunction` and an `AdditiveObjective`.

    Attributes:
        model: The architecture of both the student and the teacher.
        config: The hyperparameters of the loss.
        pair_capacity: The padded number of sampled pairs in an image.
        follow_published_code: Whether denoising follows the authors' code.
        annotated_predicate_count: The number of leading predicates in a prompt that have annotations.
    """

    model: OvSGTR
    config: LossConfig
    pair_capacity: int
    follow_published_code: bool = False
    annotated_predicate_count: int = 0

    def __call__(
        self, params: Params, constants: OvSGTRConstants, batch: DetectionExample, key: PRNGKeyArray
    ) -> LossAndMetrics:
        """Returns the total loss of the trainable `params` on `batch`, and each unweighted term by stage."""
        return self.compute_partial_loss(params, constants, self.prepare_examples(batch, key))

    def prepare_examples(self, batch: DetectionExample, key: PRNGKeyArray) -> PreparedExamples:
        """Attaches to each row of the global `batch` a subkey of `key`, and the total box and pair counts."""

        def count_pairs(example: DetectionExample) -> Int[Array, ""]:
            return edges.count_sampled_pairs(self.config, example.edges, example.targets.valid_mask)

        def broadcast_total(counts: Int[Array, "batch"]) -> Int[Array, "batch"]:
            return jnp.full_like(counts, counts.sum().clip(1))

        pair_counts = jax.vmap(count_pairs)(batch)
        keys = jax.random.split(key, len(pair_counts))
        return PreparedExamples(
            batch, keys, broadcast_total(batch.targets.box_count), broadcast_total(pair_counts)
        )

    def compute_partial_loss(
        self, params: Params, constants: OvSGTRConstants, examples: PreparedExamples
    ) -> LossAndMetrics:
        """Returns the contribution of `examples` to the global batch's loss under the trainable `params`.

        `constants` are the step's inputs that receive no gradient.
        """
        compute_sums = jax.vmap(self._compute_image_sums, (None, None, 0, 0))
        image_sums = compute_sums(params, constants, examples.examples, examples.keys)
        return self.combine_loss_terms(image_sums, examples)

    def combine_loss_terms(self, image_sums: LossSums, examples: PreparedExamples) -> LossAndMetrics:
        """Adds up `image_sums`, divides them by the global counts in `examples`, and applies the weights."""
        box_count, pair_count = examples.global_box_counts[0], examples.global_pair_counts[0]
        terms = {
            name: sums.sum(axis=0) / (pair_count if name in _PAIR_TERMS else box_count)
            for name, sums in image_sums.items()
        }
        weights = {name: getattr(self.config, f"{name.removeprefix('denoising_')}_weight") for name in terms}
        return jnp.stack([weights[name] * terms[name].sum() for name in terms]).sum(), terms

    def compute_stage_sums(
        self,
        student: MatchedStage,
        teacher: MatchedStage | None,
        example: DetectionExample,
        prompt: Prompt,
        key: PRNGKeyArray,
    ) -> LossSums:
        """Returns the detection and edge terms of one image, each with a leading stage axis.

        Args:
            student: The student's outputs at all stages.
            teacher: The teacher's outputs at all stages, or None.
            example: The ground truth.
            prompt: The image's encoded prompt.
            key: The random key for sampling negative pairs, which differ between stages.
        """
        targets = example.targets

        def compute_sums(student: MatchedStage, teacher: MatchedStage | None, key: PRNGKeyArray) -> LossSums:
            target_indices = invert_matches(student.matches, targets, len(student.boxes))
            sums = compute_detection_sums(
                student.logits, student.boxes, target_indices, jnp.array([True]), targets, prompt
            )
            pairs = self.select_pairs(teacher, example, prompt, key)
            return sums | self.compute_edge_sums(student, teacher, pairs, targets, prompt)

        stage_keys = jax.random.split(key, len(student.boxes))
        teacher_axes = None if teacher is None else STAGE_AXES
        return jax.vmap(compute_sums, (STAGE_AXES, teacher_axes, 0))(student, teacher, stage_keys)

    def select_pairs(
        self, teacher: MatchedStage | None, example: DetectionExample, prompt: Prompt, key: PRNGKeyArray
    ) -> edges.SampledPairs:
        """Returns the pairs of `example` for one stage.

        Negative pairs are sampled uniformly with `key`. With "labels" distillation, they are instead those to
        which `teacher` gives the highest logit for any predicate of `prompt`.
        """
        if teacher is not None and self.config.distillation == "labels":
            box_indices = jnp.arange(len(example.edges))
            features = teacher.compute_edge_features(self.model, box_indices[:, None], box_indices)
            logits = features @ teacher.text_features.T
            scores = logits.max(axis=-1, where=prompt.valid_mask & prompt.is_predicate, initial=-jnp.inf)
        else:
            scores = jax.random.uniform(key, example.edges.shape)
        return edges.sample_pairs(
            self.config, example.edges, example.targets.valid_mask, scores, self.pair_capacity
        )

    def compute_edge_sums(
        self,
        student: MatchedStage,
        teacher: MatchedStage | None,
        pairs: edges.SampledPairs,
        targets: Targets,
        prompt: Prompt,
    ) -> LossSums:
        """Returns the edge and distillation terms of one stage of one image.

        Args:
            student: The student's outputs at that stage.
            teacher: The teacher's outputs at that stage, or None.
            pairs: The sampled pairs.
            targets: The ground-truth objects.
            prompt: The image's encoded prompt.
        """
        object_labels = prompt.object_labels[targets.class_indices]

        def run_edge_head(stage: MatchedStage) -> EdgeOutput:
            features = stage.compute_edge_features(self.model, pairs.subjects, pairs.objects)
            logits = stage.bind_edge_head(self.model).compute_logits(
                features, stage.text_features, object_labels[pairs.subjects], object_labels[pairs.objects]
            )
            return EdgeOutput(features, logits)

        student_output = run_edge_head(student)
        teacher_output = None if teacher is None else run_edge_head(teacher)
        head_kind = self.model.config.edges.kind
        if head_kind == "text":
            tokens = PredicateTokens.from_prompt(prompt)
            return compute_text_head_sums(
                self.config, student_output, teacher_output, pairs, tokens, self.annotated_predicate_count
            )
        losses = edges.compute_classifier_edge_loss(
            student_output.logits, pairs, prompt, use_softmax=head_kind == "frequency"
        )
        sums = {}
        if teacher_output is not None:
            sums["distill"] = compute_feature_distance(
                student_output.features, teacher_output.features, pairs
            )
        return sums | {"edge": jnp.sum(losses, where=pairs.valid_mask)}

    def _compute_image_sums(
        self, params: Params, constants: OvSGTRConstants, example: DetectionExample, key: PRNGKeyArray
    ) -> LossSums:
        dropout_key, noise_key, pair_key = jax.random.split(key, 3)
        image, targets, prompt = example.image, example.targets, constants.prompt
        if example.tokens is not None:
            prompt = self._encode_prompt(example.tokens, constants.frozen, prompt)
        noised_queries = None
        if self.config.denoising:
            assignment = denoising.assign_denoising_queries(
                targets, self.config.denoising, self.follow_published_code
            )
            noised_queries = denoising.build_noised_queries(
                assignment, targets, prompt, self.model.config.detector, self.follow_published_code, noise_key
            )

        student_model = self.model.bind({"params": params | constants.frozen}, rngs={"dropout": dropout_key})
        feature_maps = student_model.extract_features(image)
        output = student_model.detect_objects(feature_maps, image, prompt, noised_queries)
        student = match_stages(output, params["edge_head"], targets, prompt)
        sums = compute_denoising_sums(output, assignment, targets, prompt) if self.config.denoising else {}

        teacher = None
        if constants.teacher is not None:
            teacher_params, teacher_prompt = constants.teacher.params, constants.teacher.prompt
            teacher_model = self.model.bind({"params": teacher_params})
            if "swin" in teacher_params:
                feature_maps = teacher_model.extract_features(image)
            if example.tokens is not None and "bert" in teacher_params:
                teacher_prompt = self._encode_prompt(example.tokens, teacher_params, prompt)
            elif example.tokens is not None:
                teacher_prompt = prompt
            teacher_output = teacher_model.detect_objects(feature_maps, image, teacher_prompt)
            teacher = match_stages(teacher_output, teacher_params["edge_head"], targets, prompt)
        return sums | self.compute_stage_sums(student, teacher, example, prompt, pair_key)

    def _encode_prompt(self, tokens: PromptTokens, params: Params, label_source: Prompt) -> Prompt:
        return encode_tokens(
            self.model, params["bert"], tokens, label_source.object_labels, label_source.predicate_labels
        )


def compute_denoising_sums(
    output: GroundingDinoOutput, assignment: denoising.DenoisingAssignment, targets: Targets, prompt: Prompt
) -> LossSums:
    """Returns the detection terms of one image's denoising queries by decoder layer, averaged over groups.

    Args:
        output: The detector's output, including the denoising queries.
        assignment: The target of each denoising query.
        targets: The ground truth.
        prompt: Provides the tokens of each object class.
    """

    def compute_layer_sums(states: Array, boxes: Array) -> LossSums:
        logits = output.compute_token_logits(states)
        return compute_detection_sums(
            logits, boxes, assignment.target_indices, assignment.valid_mask, targets, prompt
        )

    sums = jax.vmap(compute_layer_sums)(output.denoising_queries.contents, output.denoising_queries.boxes)
    return {f"denoising_{name}": value / assignment.group_count for name, value in sums.items()}
