"""The default config of a layout run, and the descriptions of its keys.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

from ml_collections import ConfigDict

from ovsgg_jax.training.config import add_optimizer_config, add_schedule_config, build_common_config
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT

KEY_DESCRIPTIONS = {
    "batch_size": "The global batch size, in pairs of boxes",
    "model.text_encoder": "The Hugging Face name or directory of an OWL-ViT, or `letters`, which "
    "hashes character trigrams and carries no semantics",
    "model.name_width": "The number of principal components kept of each text embedding",
    "model.whitening": "0 keeps the variances of the principal components, and 1 equalizes them",
    "model.hidden": "The width of the hidden layers",
    "model.layers": "The number of residual layers",
    "model.code_width": "The dimension of the predicate embeddings",
    "model.added_share": "A predicate with frequency `f` has the prior `min(f + added_share, f * "
    "largest_boost)`. Higher values raise mR and lower R",
    "model.largest_boost": "The maximum ratio of a predicate's prior to its frequency",
    "data.train": "Graph files or prepared datasets, in which a pair without a relation is a negative. Their "
    "classes become the model's vocabulary",
    "data.extra": "Partially annotated graphs, which label only some kinds of relation. Empty means none",
    "data.wording": "Text-only triplets, as a CSV file of `subject,predicate,object,count`. Empty means none",
    "mix.extra": "The fraction of a batch from `data.extra`. The remainder after all `mix` keys is from "
    "`data.train`",
    "mix.wording": "The fraction of a batch from `data.wording`",
    "mix.unrelated": "The fraction of a batch that is negative pairs from one image",
    "mix.strangers": "The fraction of a batch that pairs boxes of two images, to simulate false detections",
    "mix.duplicates": "The fraction of a batch that pairs two jittered copies of a box, to simulate "
    "duplicates",
    "noise.boxes": "The jitter of box coordinates, as a fraction of the box size",
    "noise.synonyms": "The probability of replacing a word by a synonym",
    "noise.names": "The standard deviation of the noise added to name embeddings, whose mean square is 1",
    "noise.dropout": "The dropout rate of the hidden units",
}
DEFAULT_DATA_FILES = {
    "train": "data/layout/vrd.jsonl",
    "extra": "data/layout/vcoco.jsonl",
    "wording": "data/layout/factual.csv",
}


def build_layout_config() -> ConfigDict:
    """Returns the locked default config of the layout method."""
    config = build_common_config("layout")

    config.model.text_encoder = OWLVIT
    config.model.name_width = 64
    config.model.whitening = 0.5
    config.model.hidden = 256
    config.model.layers = 2
    config.model.code_width = 64
    config.model.added_share = 0.0055  # additive smoothing of the predicate priors
    config.model.largest_boost = 50.0  # the maximum ratio of a prior to its frequency

    config.data.update(DEFAULT_DATA_FILES)

    config.mix = ConfigDict()  # the fraction of a batch from each source of pairs
    config.mix.extra = 0.05
    config.mix.wording = 0.22  # text-only triplets
    config.mix.unrelated = 0.22
    config.mix.strangers = 0.07  # cross-image negatives
    config.mix.duplicates = 0.02

    config.noise = ConfigDict()
    config.noise.boxes = 0.05
    config.noise.synonyms = 0.25
    config.noise.names = 0.6
    config.noise.dropout = 0.2

    add_optimizer_config(config, learning_rate=3e-3, weight_decay=0.3, clip_norm=1.0)
    # The learning rate decays to 0, so only the final model is validated and saved.
    add_schedule_config(
        config, steps=4000, batch_size=512, log_every=200, checkpoint_every=2000, validate_every=1_000_000
    )
    return config.lock()
