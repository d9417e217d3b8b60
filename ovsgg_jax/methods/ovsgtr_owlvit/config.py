"""The default config of the edge head on OWL-ViT, and the descriptions of its keys.

The edge head is OvSGTR's relation classifier. The published protocol reproduces the authors' code.
"""

from ml_collections import ConfigDict

from ovsgg_jax.methods.ovsgtr.distillation import DISTILLATION_KEY_DESCRIPTIONS, add_distillation_config
from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.training.config import add_optimizer_config, add_schedule_config, build_common_config
from ovsgg_jax.training.split_files import AUTO
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT

KEY_DESCRIPTIONS = DISTILLATION_KEY_DESCRIPTIONS | {
    "start": "A trained edge head to initialize from. Empty means random weights",
    "model.detector": "An OWL-ViT on the Hugging Face Hub, or a directory saved by transformers",
    "model.image_features": "If False, the head uses only class names and boxes, and training and PredCls "
    "do not run the image encoder",
    "model.name_width": "The number of principal components kept of each text embedding",
    "model.width": "The dimension of the node and edge features",
    "model.hidden": "The width of the edge head's hidden layer",
    "model.dropout": "The dropout rate of the image features",
    "data.max_boxes": "From a training image with more boxes, this many are sampled anew in each epoch",
    "loss.distillation": "The distillation target if there is a teacher: `none`, `scores` or `features`. "
    "`auto` means `scores`, or `features` with the published protocol",
}


def build_edge_head_config() -> ConfigDict:
    """Returns the locked default config of the ovsgtr_owlvit method."""
    config = build_common_config("ovsgtr_owlvit")

    config.model.detector = OWLVIT
    config.model.image_features = True
    config.model.name_width = 64
    config.model.width = 128
    config.model.hidden = 256
    config.model.dropout = 0.3

    config.data.max_boxes = 100
    add_distillation_config(config)

    config.loss = ConfigDict()
    config.loss.pairs_per_image = 64
    config.loss.negatives_per_edge = 3
    config.loss.distillation = AUTO
    config.loss.discount_labels = True  # Lower a label where the teacher predicts another predicate.
    config.loss.distill_weight = LossConfig.distill_weight  # of "features" distillation
    config.loss.retain_weight = LossConfig.retain_weight  # of "scores" distillation

    add_optimizer_config(config, learning_rate=3e-3, weight_decay=0.1, clip_norm=1.0)
    # 400 steps are sufficient for a dataset of a few hundred images.
    add_schedule_config(
        config, steps=400, batch_size=16, log_every=100, checkpoint_every=500, validate_every=100
    )

    config.evaluation.tasks = "predcls,sgdet"
    config.evaluation.box_ap = True
    return config.lock()
