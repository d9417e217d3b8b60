"""The default config of a DPA-SGG run, and the descriptions of its keys.

A text scene is a generated description of an image, with its triplets. The local branch compares prompts with
each box, and the global branch with the full image.
"""

from ml_collections import ConfigDict

from ovsgg_jax.datasets.reader import DEFAULT_VG150_DIRECTORY
from ovsgg_jax.training.config import add_optimizer_config, add_schedule_config, build_common_config
from ovsgg_jax.weights.dual_encoder_loading import CLIP

KEY_DESCRIPTIONS = {
    "start": "A trained DPA-SGG model, whose prefixes initialize this run's",
    "epochs": "The length of stage 1, which trains on images. With `epochs` and `steps` 0, only stage 2 runs",
    "steps": "The number of steps of stage 1. 0 derives it from `epochs`",
    "batch_size": "The global batch size, in images or text scenes (scene descriptions with their triplets)",
    "model.towers": "The frozen image and text encoders: the Hugging Face name or directory of a CLIP, "
    "SigLIP or OWL-ViT",
    "model.prefix_length": "The number of learned tokens in each prompt prefix",
    "model.temperature": "τ, the softmax temperature. 0 means the encoder's",
    "model.local_weight": "λ, the weight of the local branch",
    "model.name_branch": "Whether to fuse an untrained branch that matches both boxes to the predicate's "
    "name alone. False gives the paper's model",
    "model.layout": "A layout scorer, which predicts from class names and boxes, to fuse as another branch",
    "data.augmentation": "An output directory of `ovsgg augment`. It enables stage 2, which trains on text",
    "data.max_triplets": "The maximum number of triplets sampled from each image or text scene",
    "loss.literal_global": "Whether to use the paper's equation 14 as printed",
    "loss.literal_local": "Whether to use the paper's equation 15 as printed",
    "optimizer.learning_rate": "The peak learning rate of stage 1",
    "text.steps": "The number of steps of stage 2",
    "text.learning_rate": "The peak learning rate of stage 2",
    "text.image_share": "The fraction of each stage 2 batch that is images",
}


def build_dpa_config() -> ConfigDict:
    """Returns the locked default config of DPA-SGG."""
    config = build_common_config("dpa")
    config.start = ""  # the initial checkpoint

    config.model.towers = CLIP
    config.model.prefix_length = 12
    config.model.temperature = 0.0
    config.model.local_weight = 0.8
    config.model.name_branch = True
    config.model.layout = ""

    config.data.train = DEFAULT_VG150_DIRECTORY
    config.data.augmentation = ""
    config.data.split = "dpa"
    config.data.max_triplets = 64

    config.loss = ConfigDict()
    config.loss.literal_global = False
    config.loss.literal_local = False

    add_optimizer_config(config, learning_rate=0.01, weight_decay=0.0, clip_norm=0.0)
    config.fsdp = 1

    # The paper gives no stage lengths.
    config.epochs = 2
    add_schedule_config(
        config, steps=0, batch_size=24, log_every=50, checkpoint_every=500, validate_every=250
    )

    config.text = ConfigDict()
    config.text.steps = 1000
    config.text.learning_rate = 0.01
    config.text.image_share = 0.0

    config.evaluation.tasks = "predcls,predcls-base,predcls-novel"
    return config.lock()
