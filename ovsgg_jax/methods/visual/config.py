"""The default config of a training run of the visual scorer, and the descriptions of its keys.

The visual scorer adds an image branch, an MLP on image features, to a frozen layout scorer. Actions are the
predicates that have a binary classifier. Relatedness is the probability that a pair has any relation.
"""

from ml_collections import ConfigDict

from ovsgg_jax.training.config import add_optimizer_config, add_schedule_config, build_common_config
from ovsgg_jax.weights.dinov2 import DINOV2
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT
from ovsgg_jax.weights.sentence_encoder import MINILM

KEY_DESCRIPTIONS = {
    "start": "A layout scorer, which predicts from class names and boxes and stays frozen. Empty means a "
    "random one. Novel classes are not removed from it",
    "batch_size": "The global batch size, in pairs of boxes",
    "calibration_images": "The number of images of `data.train` on which the detector's scores are "
    "calibrated. The other images train the verifier, which refines those scores. 0 disables both",
    "model.image_encoder": "The Hugging Face name or directory of a DINOv2 without SwiGLU",
    "model.sentence_encoder": "The Hugging Face name or directory of a mean-pooling BERT with "
    "bert-base-uncased's vocabulary",
    "model.detector": "The saved model's default detector",
    "model.region_dim": "The dimension of each region's features in the image branch",
    "model.hidden_dim": "The width of the hidden layers of the image branch",
    "model.correction_weight": "The weight of the image branch's correction of the relatedness logit",
    "model.action_weight": "The exponent of an action's classifier in its score. That of the layout score "
    "is 1 minus this",
    "model.action_scale": "The constant factor of an action's score",
    "model.general_vocabulary": "Whether the default vocabulary is the built-in lists of common classes, "
    "instead of the classes of `data.train`",
    "data.train": "Graph files or prepared datasets, in which a pair without a relation counts as unrelated",
    "data.actions": "Graphs that annotate only the actions: the predicates that get a binary classifier, "
    "such as `holding`. If empty, the actions are the predicates of `data.train`",
    "mix.actions": "The fraction of a batch from `data.actions`. The rest of a batch is related and "
    "unrelated pairs of `data.train`, in equal numbers",
    "mix.wrong_names": "The fraction of a batch that is negatives with one class replaced at random",
    "noise.boxes": "The jitter of box coordinates, as a fraction of the box size",
    "noise.synonyms": "The probability of replacing a class by a synonym",
    "noise.names": "The standard deviation of the noise added to name embeddings, whose mean square is 1",
    "noise.features": "The dropout rate of the image features",
    "noise.dropout": "The dropout rate of the hidden units",
}


def build_visual_config() -> ConfigDict:
    """Returns the locked default config of the visual method."""
    config = build_common_config("visual")
    config.start = "layout"  # the initial checkpoint

    config.calibration_images = 300

    config.model.image_encoder = DINOV2
    config.model.sentence_encoder = MINILM
    config.model.detector = OWLVIT
    config.model.region_dim = 128
    config.model.hidden_dim = 256
    config.model.correction_weight = 0.5
    config.model.action_weight = 0.75
    config.model.action_scale = 0.7
    config.model.general_vocabulary = True

    config.data.train = "data/layout/vrd.jsonl"
    config.data.actions = "data/layout/vcoco.jsonl"

    config.mix = ConfigDict()
    config.mix.actions = 0.78
    config.mix.wrong_names = 0.08

    config.noise = ConfigDict()
    config.noise.boxes = 0.03
    config.noise.synonyms = 0.15
    config.noise.names = 0.2
    config.noise.features = 0.4
    config.noise.dropout = 0.2

    add_optimizer_config(config, learning_rate=2e-3, weight_decay=0.3, clip_norm=1.0)
    # The learning rate decays to 0, so only the final model is validated and saved.
    add_schedule_config(
        config, steps=2000, batch_size=256, log_every=200, checkpoint_every=2000, validate_every=1_000_000
    )
    return config.lock()
