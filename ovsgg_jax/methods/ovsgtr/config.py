"""OvSGTR's config keys, defaults and descriptions. Each file in configs/ overrides some of them.

The class splits hold out object classes ("ovd"), predicates ("ovr"), both ("ovdr") or nothing ("closed").
"""

import dataclasses

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from ovsgg_jax.datasets import shapes
from ovsgg_jax.datasets.reader import DEFAULT_VG150_DIRECTORY
from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr.distillation import (
    DISTILLATION_KEY_DESCRIPTIONS,
    add_distillation_config,
    configure_caption_training,
)
from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.training.config import add_optimizer_config, add_schedule_config, build_common_config
from ovsgg_jax.training.split_files import AUTO, SYNTHETIC_DATASET

KEY_DESCRIPTIONS = DISTILLATION_KEY_DESCRIPTIONS | {
    "start": "The initial weights: the name of a downloadable OvSGTR or Grounding DINO checkpoint, "
    "a model directory, a workdir or a .pth file. Empty means random weights",
    "pretraining_steps": "If `start` is empty, the length of a preceding run on synthetic scenes, which "
    "provides the initial weights and the teacher",
    "epochs": "The length of the run, unless `steps` is set",
    "steps": "The number of training steps. 0 derives it from `epochs`",
    "batch_size": "The global batch size, in images. 0 means the authors' 16, or the size of the resumed run",
    "microbatches": "The number of gradient accumulation steps on each device. None means 1 if `batch_size` "
    "is set, and otherwise enough for at most 4 images in each",
    "model.size": "The architecture: `swint`, `swinb` or `tiny`",
    "model.head": "The edge head, which classifies relations: `text` (open vocabulary), `classifier` "
    "(sigmoid) or `frequency` (softmax with a frequency bias)",
    "model.relation_queries": "The number of relation queries. The paper's ablation has 0 and more than 1",
    "model.recompute": "Gradient checkpointing, which saves memory. None enables it except on a CPU",
    "data.short_side": "The length in pixels to which an image's short side is resized",
    "data.long_side": "The maximum length in pixels of an image's long side",
    "data.max_boxes": "The maximum number of boxes in a training example. An image with more gets a random "
    "subset each time",
    "data.flip": "Whether to flip half of the images, which exchanges `left` and `right` in their classes",
    "data.crop": "Whether to crop half of the images",
    "data.rescale": "Whether training samples the short side from 60% to 100% of `data.short_side`",
    "data.threads": "The number of threads that build batches in each process",
    "loss.name_weight": "The weight of the focal loss on object classes",
    "loss.l1_weight": "The weight of the L1 loss on boxes",
    "loss.giou_weight": "The weight of the generalized IoU loss on boxes",
    "loss.edge_weight": "The weight of the loss on predicates",
    "loss.distillation": "The distillation target: `none`, `scores`, `features` or `labels` (the teacher's "
    "scores as soft labels of negative pairs only). `auto` means `scores`, or `features` with the "
    "published protocol",
    "loss.denoising": "The number of noised boxes that the decoder learns to reconstruct. 0 disables "
    "denoising",
    "optimizer.learning_rate": "The learning rate of the detector",
    "optimizer.relation_learning_rate": "The learning rate of the edge head and the relation queries",
    "optimizer.warmup_steps": "The number of steps in which the learning rates rise linearly",
    "optimizer.decay_after": "The fraction of the run after which the learning rates are divided by 10",
}

PRESETS = ("swint", "swinb", "tiny")
_GROUNDING_DINO_CHECKPOINTS = {
    "swint": "IDEA-Research/grounding-dino-tiny",
    "swinb": "IDEA-Research/grounding-dino-base",
}
_TINY_PRETRAINING_STEPS = 1400


def build_base_config(split: str, preset: str) -> ConfigDict:
    """Returns the locked config of the published recipe.

    Args:
        split: The name of the class split whose novel classes are held out.
        preset: One of `PRESETS`.

    Raises:
        InputError: If `preset` is unknown.
    """
    if preset not in PRESETS:
        raise InputError(f"unknown preset {preset!r}; choose from {', '.join(PRESETS)}")
    config = build_common_config("ovsgtr")
    config.name = f"{split}-{preset}"

    config.model.size = preset
    config.model.head = "text"
    config.model.relation_queries = 1
    config.model.recompute = placeholder(bool)

    config.data.train = DEFAULT_VG150_DIRECTORY
    config.data.split = split
    config.data.short_side = 800
    config.data.long_side = 1333
    config.data.max_boxes = 100
    config.data.flip = True
    config.data.crop = True
    config.data.rescale = True
    config.data.threads = 8

    add_distillation_config(config)
    config.start = _GROUNDING_DINO_CHECKPOINTS.get(preset, "")
    config.pretraining_steps = 0
    config.loss = ConfigDict(dataclasses.asdict(LossConfig()))

    add_optimizer_config(config, learning_rate=1e-5, weight_decay=1e-4, clip_norm=0.1)
    config.optimizer.relation_learning_rate = 1e-4
    config.optimizer.warmup_steps = 0
    config.optimizer.decay_after = 11 / 12

    add_schedule_config(config, steps=0, batch_size=0, log_every=10, checkpoint_every=1000, validate_every=0)
    config.epochs = 12
    config.microbatches = placeholder(int)
    config.fsdp = 1

    config.evaluation.tasks = "sgdet"
    config.evaluation.box_ap = True

    if preset == "tiny":
        _apply_tiny_preset(config)
    return config.lock()


def build_pretraining_config(preset: str) -> ConfigDict:
    """Returns the config that pre-trains the model of `preset` on pseudo labels parsed from captions."""
    config = build_base_config("closed", preset)
    config.name = f"pretrain-{preset}"
    configure_caption_training(config)
    config.data.crop = False
    if preset == "tiny":
        config.steps = _TINY_PRETRAINING_STEPS
    else:
        config.data.train = ""
    if preset == "swinb":
        config.epochs, config.optimizer.decay_after = 25, 20 / 25
    return config


def enable_distillation(config: ConfigDict) -> None:
    """Modifies `config` to start from a model pre-trained on all predicates, which is also the teacher."""
    config.loss.distillation = AUTO
    if config.model.size == "tiny":
        config.pretraining_steps, config.steps = _TINY_PRETRAINING_STEPS, 200
        config.compare_every = config.steps
        config.optimizer.learning_rate = config.optimizer.relation_learning_rate = 1e-4
    else:
        config.start = f"ovsgtr-pretrain-{config.model.size}"


def enable_denoising(config: ConfigDict) -> None:
    """Modifies `config` to train with contrastive denoising."""
    config.loss.denoising = 8 if config.model.size == "tiny" else 100


def _apply_tiny_preset(config: ConfigDict) -> None:
    """Trains on synthetic shapes, whose own novel classes replace those of `data.split`, a VG150 split."""
    data, split = config.data, config.data.split
    # The run generates this dataset.
    data.train = data.validation = data.test = SYNTHETIC_DATASET
    data.split = "closed"
    data.novel_objects = ",".join(shapes.NOVEL_OBJECTS) if split in ("ovd", "ovdr") else ""
    data.novel_predicates = ",".join(shapes.NOVEL_PREDICATES) if split in ("ovr", "ovdr") else ""
    data.short_side = data.long_side = shapes.IMAGE_SIZE
    data.max_boxes, data.threads = 16, 1
    data.flip = data.crop = data.rescale = False
    config.optimizer.update(learning_rate=2e-3, relation_learning_rate=2e-3, warmup_steps=50, decay_after=0.8)
    config.steps, config.batch_size, config.log_every = 1200, 16, 50
    config.evaluation.tasks = "sgdet,predcls"
