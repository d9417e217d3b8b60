"""The visual scorer's network: a frozen layout scorer, plus an image branch that corrects and extends it.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
Actions are the predicates that have a binary classifier, such as "holding". An actor is an action's subject.
Relatedness is the probability that a pair has any relation.
"""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from ovsgg_jax.methods.layout.network import LayoutConfig, LayoutScorer, get_layout_shapes
from ovsgg_jax.methods.visual.regions import PairRegions, compute_union_and_contact, pool_patches
from ovsgg_jax.methods.visual.verifier import get_verifier_shapes
from ovsgg_jax.models.box_features import append_box_features, compute_pair_features
from ovsgg_jax.models.layers import Params
from ovsgg_jax.ops.chunks import map_rows

INITIAL_ACTION_LOGIT = -3.0
_PAIRS_PER_CHUNK = 2000  # on a CPU


@dataclasses.dataclass(frozen=True)
class VisualConfig:
    """The visual scorer's dimensions, and the weights with which it combines its components.

    Attributes:
        layout: The dimensions of the layout scorer.
        image_dim: The dimension of the image encoder's tokens.
        num_actions: The number of actions, which are the predicates that have a binary classifier.
        region_dim: The dimension to which each region's feature is projected.
        hidden_dim: The hidden dimension of the image branch.
        correction_weight: Scales the image branch's correction to the layout scorer's relatedness logit.
        action_weight: The exponent of an action's classifier in its geometric mean with the layout scorer.
        action_scale: Multiplies that mean, to make it comparable with the scores of other predicates.
        calibration_dim: The number of weights that calibrate the default detector's scores. It may be 0.
        verified_classes: The classes whose detections `methods.visual.verifier` rescores. It may be empty.
    """

    layout: LayoutConfig
    image_dim: int
    num_actions: int
    region_dim: int
    hidden_dim: int
    correction_weight: float
    action_weight: float
    action_scale: float
    calibration_dim: int = 0
    verified_classes: tuple[str, ...] = ()


class PairInputs(NamedTuple):
    """The names and the normalized xyxy boxes of subject-object pairs. Their leading axes broadcast."""

    subject_embeddings: Float[Array, "*#pairs name_dim"]
    subject_boxes: Float[Array, "*#pairs 4"]
    object_embeddings: Float[Array, "*#pairs name_dim"]
    object_boxes: Float[Array, "*#pairs 4"]
    aspect_ratio: Float[Array, "*#pairs"]


class BranchOutput(NamedTuple):
    """A correction to the layout scorer's relatedness logit, and a logit for each action."""

    relatedness_correction: Float[Array, "*pairs"]
    action_logits: Float[Array, "*pairs actions"]


class ImageOutputs(NamedTuple):
    """The image encoder's tokens for one image, and the image branch's output for its pairs."""

    tokens: Float[Array, "1+patches image_dim"]
    branch_output: BranchOutput


class EncodedPairs(NamedTuple):
    """The outputs for pairs of one image that do not depend on the predicates.

    Attributes:
        inputs: The names and the boxes.
        relatedness_logits: The layout scorer's logit that a pair has any relation.
        queries: The layout scorer's vector for each pair, in the predicate embedding space.
        image_outputs: The outputs that depend on the pixels, or None without an image.
    """

    inputs: PairInputs
    relatedness_logits: Float[Array, "subjects nodes"]
    queries: Float[Array, "subjects nodes predicate_dim"]
    image_outputs: ImageOutputs | None


class PredicateRows(NamedTuple):
    """The columns of the matrix that encodes a list of predicates.

    Attributes:
        layout: The embedding, the log prior and the passive flag, as `LayoutScorer` reads them.
        actions: The weight of each action's classifier. A row sums to at most 1.
        confidence: Scales the score. It is below 1 if the predicate's meaning is uncertain, and 0 if the
            predicate cannot be recognized in an image, or is padding.
    """

    layout: Float[Array, "predicates predicate_dim+2"]
    actions: Float[Array, "predicates actions"]
    confidence: Float[Array, "predicates"]

    @classmethod
    def split_matrix(cls, matrix: Float[Array, "predicates columns"], num_actions: int) -> "PredicateRows":
        """Splits `matrix`, the concatenation of the fields, in which `actions` has `num_actions` columns."""
        return cls(matrix[:, : -num_actions - 1], matrix[:, -num_actions - 1 : -1], matrix[:, -1])

    @property
    def is_inverse(self) -> Bool[Array, "predicates"]:
        """Whether each predicate is a passive or an inverse."""
        return self.layout[:, -1] > 0

    def transpose_inverses(
        self, scores: Float[Array, "nodes nodes predicates"]
    ) -> Float[Array, "nodes nodes predicates"]:
        """Exchanges the subject and object axes of `scores` for each passive or inverse predicate."""
        return jnp.where(self.is_inverse, scores.swapaxes(0, 1), scores)


class ImageBranch(nn.Module):
    """An MLP on the pooled image features, the names and the geometry of a pair.

    Attributes:
        config: The dimensions.
        dropout: The dropout rate before the output layers.
    """

    config: VisualConfig
    dropout: float = 0.0

    def setup(self) -> None:
        config = self.config
        self.region_projections = [nn.Dense(config.region_dim, use_bias=False) for _ in PairRegions._fields]
        self.region_layers = [nn.Dense(config.hidden_dim, use_bias=False) for _ in PairRegions._fields]
        self.subject_layer = nn.Dense(config.hidden_dim, use_bias=False)
        self.object_layer = nn.Dense(config.hidden_dim, use_bias=False)
        self.geometry_layer = nn.Dense(config.hidden_dim)
        self.block = nn.Dense(config.hidden_dim)
        self.head_dropout = nn.Dropout(self.dropout, deterministic=not self.dropout)
        self.relatedness_head = nn.Dense(1, kernel_init=nn.initializers.zeros)
        self.action_head = nn.Dense(config.num_actions, kernel_init=nn.initializers.zeros)

    def project_regions(self, features: PairRegions[Array]) -> PairRegions[Array]:
        """Applies each region's linear projection to `features`. It commutes with pooling."""
        return PairRegions(*(dense(x) for dense, x in zip(self.region_projections, features, strict=True)))

    def __call__(self, pairs: PairInputs, regions: PairRegions[Array]) -> BranchOutput:
        """Returns the outputs for `pairs`, whose pooled and projected features are `regions`."""
        terms = [
            self.subject_layer(
                append_box_features(pairs.subject_embeddings, pairs.subject_boxes, pairs.aspect_ratio)
            ),
            self.object_layer(
                append_box_features(pairs.object_embeddings, pairs.object_boxes, pairs.aspect_ratio)
            ),
            self.geometry_layer(compute_pair_features(pairs.subject_boxes, pairs.object_boxes)),
            *(dense(x) for dense, x in zip(self.region_layers, regions, strict=True)),
        ]
        x = nn.relu(sum(terms) / 2)  # The division keeps the initial variance near 2.
        x = self.head_dropout(x + nn.relu(self.block(x)))
        return BranchOutput(self.relatedness_head(x)[..., 0], self.action_head(x) + INITIAL_ACTION_LOGIT)


class VisualScorer(nn.Module):
    """Scores every predicate for every ordered pair of one image's objects."""

    config: VisualConfig

    def setup(self) -> None:
        self.layout = LayoutScorer(self.config.layout)
        self.branch = ImageBranch(self.config)

    def __call__(
        self,
        name_embeddings: Float[Array, "nodes name_dim"],
        boxes_xyxy: Float[Array, "nodes 4"],
        aspect_ratio: Float[Array, ""],
        predicate_matrix: Float[Array, "predicates columns"],
        tokens: Float[Array, "1+patches image_dim"] | None,
    ) -> Float[Array, "nodes nodes predicates"]:
        """Returns a score in [0, 1] for each (subject, object, predicate).

        Args:
            name_embeddings: The layout scorer's embedding of each node's class name.
            boxes_xyxy: The nodes' normalized boxes.
            aspect_ratio: The image's width divided by its height.
            predicate_matrix: The concatenated fields of `PredicateRows`.
            tokens: The image encoder's output. If None, the scores are the layout scorer's.
        """
        scorer, variables = self.unbind()

        def score_chunk(subject_embeddings: Array, subject_boxes: Array) -> Array:
            pairs = PairInputs(subject_embeddings, subject_boxes, name_embeddings, boxes_xyxy, aspect_ratio)
            return jnp.asarray(
                scorer.apply(variables, pairs, predicate_matrix, tokens, method="encode_and_score_pairs")
            )

        chunk_size = max(1, _PAIRS_PER_CHUNK // len(boxes_xyxy))
        scores = map_rows(score_chunk, name_embeddings[:, None], boxes_xyxy[:, None], chunk_size=chunk_size)
        return jnp.where(self.find_inverse_predicates(predicate_matrix), scores.swapaxes(0, 1), scores)

    def find_inverse_predicates(
        self, predicate_matrix: Float[Array, "predicates columns"]
    ) -> Bool[Array, "predicates"]:
        """Returns whether the subject and the object are exchanged for each row of `predicate_matrix`."""
        return PredicateRows.split_matrix(predicate_matrix, self.config.num_actions).is_inverse

    def encode_and_score_pairs(
        self,
        pairs: PairInputs,
        predicate_matrix: Float[Array, "predicates columns"],
        tokens: Float[Array, "1+patches image_dim"] | None,
    ) -> Float[Array, "subjects nodes predicates"]:
        """Encodes `pairs`, and applies `score_pairs`. The other arguments are those of `__call__`."""
        relatedness_logits, queries = self.layout.encode_pairs(*pairs)
        image_outputs = None
        if tokens is not None:
            regions = self.pool_regions(self.branch, pairs, tokens)
            image_outputs = ImageOutputs(tokens, self.branch(pairs, regions))
        return self.score_pairs(
            EncodedPairs(pairs, relatedness_logits, queries, image_outputs), predicate_matrix
        )

    def score_pairs(
        self, encoded_pairs: EncodedPairs, predicate_matrix: Float[Array, "predicates columns"]
    ) -> Float[Array, "subjects nodes predicates"]:
        """Scores `encoded_pairs` for the active form of each row of `predicate_matrix`."""
        config = self.config
        pairs, relatedness_logits, queries, image_outputs = encoded_pairs
        predicates = PredicateRows.split_matrix(predicate_matrix, config.num_actions)
        probabilities = jnp.exp(self.layout.compute_log_probabilities(queries, predicates.layout))
        scores = nn.sigmoid(relatedness_logits)[..., None] * probabilities

        if image_outputs is not None:
            output = image_outputs.branch_output
            # Entry (i, j) is how much the probability of action i adds to that of action j, which it implies.
            implications = self.variables["params"]["action_implications"]
            action_probabilities = jnp.minimum(nn.sigmoid(output.action_logits) @ implications, 1)
            action_scores = (
                config.action_scale
                * (action_probabilities**config.action_weight @ predicates.actions.T)
                * scores ** (1 - config.action_weight)
            )
            corrected_logits = relatedness_logits + config.correction_weight * output.relatedness_correction
            non_action_scores = nn.sigmoid(corrected_logits)[..., None] * probabilities
            is_actor = self.classify_actors(pairs.subject_embeddings[:, 0])[:, None, None]
            non_action_weights = 1 - is_actor * predicates.actions.sum(axis=1)
            scores = is_actor * action_scores + non_action_weights * non_action_scores
        return scores * predicates.confidence

    def classify_actors(self, name_embeddings: Float[Array, "nodes name_dim"]) -> Bool[Array, "nodes"]:
        """Returns whether each of `name_embeddings` is of a class for which actions were annotated.

        V-COCO annotates only people's actions, so its classifiers would reject "cat lying on bed".
        """
        weights = self.variables["params"]["actor_weights"]
        return name_embeddings @ weights[:-1] + weights[-1] >= 0

    def pool_regions(
        self, branch: ImageBranch, pairs: PairInputs, tokens: Float[Array, "1+patches dim"]
    ) -> PairRegions[Array]:
        """Returns the features of the regions of `pairs` in `tokens`, projected for `branch`."""
        # Projecting each token costs less than projecting the regions of each pair.
        features = standardize_tokens(self.variables["params"]["token_statistics"], tokens)
        patches = features[1:]
        projected = branch.project_regions(PairRegions(patches, patches, patches, patches, features[0]))
        subject_boxes, object_boxes = pairs.subject_boxes, pairs.object_boxes
        # The contact region is the intersection of two boxes, or else the gap between them.
        boxes = subject_boxes, object_boxes, *compute_union_and_contact(subject_boxes, object_boxes)
        return PairRegions(*[*map(pool_patches, projected[:4], boxes), projected.image])


def standardize_tokens(statistics: Params, tokens: Float[Array, "... dim"]) -> Float[Array, "... dim"]:
    """Standardizes `tokens`, or averages of tokens, with the "mean" and the "scale" of `statistics`."""
    return (tokens - statistics["mean"]) / statistics["scale"]


def init_branch_params(config: VisualConfig, key: PRNGKeyArray) -> Params:
    """Returns the image branch's parameters for `config`, initialized with `key`."""

    def run_branch(branch: ImageBranch) -> BranchOutput:
        name_embedding, box = jnp.zeros(config.layout.name_width), jnp.zeros(4)
        regions = branch.project_regions(PairRegions(*[jnp.zeros(config.image_dim)] * 5))
        return branch(PairInputs(name_embedding, box, name_embedding, box, jnp.ones(())), regions)

    return dict(ImageBranch(config).init(key, method=run_branch)["params"])


def get_visual_shapes(config: VisualConfig) -> Params:
    """Returns the shapes of all parameters of a `VisualScorer` with `config`."""
    name_dim = config.layout.name_width
    shapes = {
        "layout": get_layout_shapes(config.layout),
        "branch": jax.eval_shape(lambda: init_branch_params(config, jax.random.key(0))),
        "token_statistics": {
            "mean": jax.ShapeDtypeStruct((config.image_dim,), jnp.float32),
            "scale": jax.ShapeDtypeStruct((1,), jnp.float32),
        },
        "actor_weights": jax.ShapeDtypeStruct((name_dim + 1,), jnp.float32),
        "action_implications": jax.ShapeDtypeStruct((config.num_actions,) * 2, jnp.float32),
    }
    if config.calibration_dim:
        shapes["detection_calibration"] = jax.ShapeDtypeStruct((config.calibration_dim,), jnp.float32)
    if config.verified_classes:
        shapes["verifier"] = get_verifier_shapes(config.image_dim, len(config.verified_classes))
    return shapes
