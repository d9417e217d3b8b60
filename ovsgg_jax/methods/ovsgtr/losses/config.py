"""The hyperparameters of OvSGTR's loss."""

import dataclasses
from typing import Literal

FOCAL_LOGIT_SCALE = 3
"""Calibrates logits: the focal loss is minimal at about a third of the true log odds."""


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The `loss` section of the config. The loss term NAME is weighted by the field NAME_weight.

    Attributes:
        name_weight: The weight of the focal loss on object classes.
        l1_weight: The weight of the L1 loss on boxes.
        giou_weight: The weight of the generalized IoU loss on boxes.
        edge_weight: The weight of the loss on predicates.
        distill_weight: The weight of "features" distillation.
        retain_weight: The weight of "scores" distillation.
        distillation: With "scores", the teacher's scores are the target wherever the pair or the predicate
            has no annotation. The two published forms apply to negative pairs: "features" is an L1 loss on
            the teacher's edge features, and "labels" uses its scores as soft labels.
        discount_labels: With "scores", whether the label of an annotated pair is 1 minus the teacher's
            highest probability of an unannotated predicate, instead of 1.
        pairs_per_image: Negative pairs are sampled until an image has this many pairs.
        negatives_per_edge: The minimum number of negative pairs for each annotated one.
        denoising: The number of noised boxes that the decoder learns to reconstruct. It learns to reject an
            equal number. 0 disables denoising.
    """

    name_weight: float = 2.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0
    edge_weight: float = 1.0
    distill_weight: float = 0.1
    retain_weight: float = 0.3
    distillation: Literal["none", "scores", "features", "labels"] = "none"
    discount_labels: bool = False
    pairs_per_image: int = 64
    negatives_per_edge: int = 0
    denoising: int = 0
