"""OvSGTR's edge loss, for an edge head on a frozen detector. The detection losses do not apply.

The edge head is OvSGTR's relation classifier.
"""

import dataclasses
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.methods.ovsgtr.losses.detection import LossSums
from ovsgg_jax.methods.ovsgtr.losses.edges import sample_pairs
from ovsgg_jax.methods.ovsgtr.losses.retention import EdgeOutput, PredicateTokens, compute_text_head_sums
from ovsgg_jax.methods.ovsgtr_owlvit.network import EdgeScorer, NodeInputs
from ovsgg_jax.models.inputs import Targets
from ovsgg_jax.models.layers import Params
from ovsgg_jax.ops.boxes import convert_cxcywh_to_xyxy


class EdgeHeadExample(NamedTuple):
    """One training image, or a batch if every array has a leading batch axis.

    Attributes:
        targets: The boxes. Their class indices are rows of `ClassEmbeddings.objects`.
        box_features: Each box's detector feature, or None without `model.image_features`.
        aspect_ratio: The image's width divided by its height.
        predicate_indices: The predicates sampled for this image, as rows of `ClassEmbeddings.predicates`.
        edges: For each [subject, object], an index into `predicate_indices`, or PADDING if unrelated.
    """

    targets: Targets
    box_features: Float[Array, "boxes feature_dim"] | None
    aspect_ratio: Float[Array, ""]
    predicate_indices: Int[Array, "sampled_predicates"]
    edges: Int[Array, "boxes boxes"]


class ClassEmbeddings(NamedTuple):
    """The text embeddings of the training classes, after the student's or the teacher's projections."""

    objects: Float[Array, "objects name_dim"]
    predicates: Float[Array, "predicates name_dim"]


@flax.struct.dataclass
class EdgeHeadConstants:
    """The inputs of the loss that are the same at every step."""

    embeddings: ClassEmbeddings
    teacher: tuple[Params, ClassEmbeddings] | None = None


@dataclasses.dataclass(frozen=True)
class EdgeHeadLoss:
    """The loss function of the edge head.

    Attributes:
        scorer: The student network.
        config: The term weights, the pair sampling and the type of distillation.
        pair_capacity: The padded number of sampled pairs per image.
        annotated_predicate_count: How many leading predicates of an example have ground truth. Only the
            teacher supervises the rest.
    """

    scorer: EdgeScorer
    config: LossConfig
    pair_capacity: int
    annotated_predicate_count: int

    def __call__(
        self, params: Params, constants: EdgeHeadConstants, batch: EdgeHeadExample, key: PRNGKeyArray
    ) -> tuple[Float[Array, ""], LossSums]:
        """Returns the total loss and the unweighted terms, as means over all sampled pairs of `batch`."""
        keys = jax.random.split(key, len(batch.edges))
        sums = jax.vmap(self._compute_image_sums, (None, None, 0, 0))(params, constants, batch, keys)
        pair_count = sums.pop("pairs").sum().clip(1)
        terms = {name: value.sum() / pair_count for name, value in sums.items()}
        weighted_terms = [getattr(self.config, f"{name}_weight") * term for name, term in terms.items()]
        return jnp.stack(weighted_terms).sum(), terms

    def _compute_image_sums(
        self, params: Params, constants: EdgeHeadConstants, example: EdgeHeadExample, key: PRNGKeyArray
    ) -> LossSums:
        dropout_key, pair_key = jax.random.split(key)
        targets = example.targets
        priorities = jax.random.uniform(pair_key, example.edges.shape)
        pairs = sample_pairs(self.config, example.edges, targets.valid_mask, priorities, self.pair_capacity)

        def score_pairs(scorer: EdgeScorer, embeddings: ClassEmbeddings) -> EdgeOutput:
            nodes = NodeInputs(
                embeddings.objects[targets.class_indices],
                convert_cxcywh_to_xyxy(targets.boxes),
                example.box_features,
                example.aspect_ratio,
            )
            features = scorer.compute_edge_features(nodes, pairs.subjects, pairs.objects)
            logits = scorer.compute_logits(features, embeddings.predicates[example.predicate_indices])
            return EdgeOutput(features, logits)

        student = self.scorer.bind({"params": params}, rngs={"dropout": dropout_key})
        student_output, teacher_output = score_pairs(student, constants.embeddings), None
        if constants.teacher is not None:
            teacher_params, teacher_embeddings = constants.teacher
            teacher = EdgeScorer(self.scorer.config).bind({"params": teacher_params})  # without dropout
            teacher_output = score_pairs(teacher, teacher_embeddings)
        tokens = PredicateTokens.from_predicate_count(len(example.predicate_indices))  # one token each
        sums = compute_text_head_sums(
            self.config, student_output, teacher_output, pairs, tokens, self.annotated_predicate_count
        )
        return sums | {"pairs": pairs.valid_mask.sum()}
