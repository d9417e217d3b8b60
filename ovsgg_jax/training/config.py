"""The config keys that every method has, with their descriptions and their validation.

A workdir is the output directory of one training run. A prepared dataset is an output directory of `ovsgg
prepare`. The class splits `ovd`, `ovr` and `ovdr` are OvSGTR's settings with novel objects, novel predicates
and both. `dpa` has the novel predicates of DPA-SGG.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from ovsgg_jax.choices import PORTABLE_DTYPES, PROTOCOLS
from ovsgg_jax.errors import InputError
from ovsgg_jax.training.split_files import AUTO

COMMON_KEY_DESCRIPTIONS = {
    "name": "The name of the run. The default workdir is `runs/NAME`",
    "method": "The method that the config trains",
    "seed": "Determines the random initial weights, the order of the data and its augmentation",
    "protocol": "`standard`, or `published` for the data filters and the scoring of the papers' tables",
    "profile": "The steps to trace with the JAX profiler, such as `20-25`",
    "steps": "The number of training steps",
    "batch_size": "The global batch size, in images",
    "fsdp": "The number of devices that shard one copy of the parameters and the optimizer state",
    "log_every": "The number of steps between logged losses",
    "checkpoint_every": "The number of steps between checkpoints",
    "validate_every": "The number of steps between validations. 0 means one epoch, but at least 500 steps",
    "model.dtype": "`float32`, or `bfloat16` for matrix multiplications. Parameters stay in float32",
    "data.train": "Graph files or prepared datasets, separated by commas. `shapes` is synthetic data",
    "data.validation": "The data that selects the best model. `auto` means that split of `data.train`, if it "
    "is a prepared dataset. Empty means none",
    "data.test": "The data of the final evaluation, in the form of `data.validation`",
    "data.split": "The VG150 classes to hold out as novel: `closed` (none), `ovd`, `ovr`, `ovdr` or `dpa`",
    "data.objects": "The object classes: a comma-separated list or a file. Empty means all in the data",
    "data.predicates": "The predicates: a comma-separated list or a file. Empty means all in the data",
    "data.novel_objects": "The object classes to hold out: a list or a file. Empty means those of "
    "`data.split`",
    "data.novel_predicates": "The predicates to hold out: a list or a file. Empty means those of "
    "`data.split`",
    "optimizer.learning_rate": "The peak learning rate",
    "optimizer.weight_decay": "The weight decay",
    "optimizer.clip_norm": "The maximum global norm of the gradients. 0 disables clipping",
    "evaluation.tasks": "Any of `sgdet,sgcls,predcls,predcls-base,predcls-novel`. In `metrics.json`, the "
    "keys of all but the first have a prefix, as in `predcls/R@50`",
    "evaluation.box_ap": "Whether `sgdet` also reports the average precision of the boxes",
}
"""What `--print-config` and docs/reference/config-keys.md state about each key.

The config module of each method adds or replaces entries in its own `KEY_DESCRIPTIONS`.
"""

_COMMON_CHOICES = {"protocol": PROTOCOLS, "model.dtype": PORTABLE_DTYPES}
_COMMON_MINIMUMS = {"log_every": 1, "checkpoint_every": 1}


def build_common_config(method: str) -> ConfigDict:
    """Returns an unlocked config for the registered `method`, which adds its own keys and then locks it."""
    config = ConfigDict()
    config.name = config.method = method
    config.seed = 0
    config.protocol = "standard"
    config.profile = ""

    config.model = ConfigDict()
    config.model.dtype = "float32"

    config.data = ConfigDict()
    config.data.train = ""
    config.data.validation = config.data.test = AUTO
    config.data.split = "closed"
    config.data.objects = config.data.predicates = ""
    config.data.novel_objects = config.data.novel_predicates = ""

    config.evaluation = ConfigDict()
    config.evaluation.tasks = "predcls"
    config.evaluation.box_ap = False
    return config


def add_optimizer_config(
    config: ConfigDict, *, learning_rate: float, weight_decay: float, clip_norm: float
) -> None:
    """Adds the `optimizer` section with a method's defaults.

    Args:
        config: The unlocked config to modify.
        learning_rate: The peak learning rate.
        weight_decay: AdamW's weight decay.
        clip_norm: The maximum global norm of the gradients. 0 disables clipping.
    """
    config.optimizer = ConfigDict()
    config.optimizer.learning_rate = float(learning_rate)
    config.optimizer.weight_decay = float(weight_decay)
    config.optimizer.clip_norm = float(clip_norm)


def add_schedule_config(
    config: ConfigDict,
    *,
    steps: int,
    batch_size: int,
    log_every: int,
    checkpoint_every: int,
    validate_every: int,
) -> None:
    """Adds the keys that control the training loop, with a method's defaults.

    Args:
        config: The unlocked config to modify.
        steps: The number of training steps. 0 derives it from `config.epochs`.
        batch_size: The global batch size. 0 means 16, or the recorded value when resuming.
        log_every: The number of steps between logged losses.
        checkpoint_every: The number of steps between checkpoints.
        validate_every: The number of steps between validations. 0 means one epoch, but at least 500 steps.
    """
    config.steps = steps
    config.batch_size = batch_size
    config.log_every = log_every
    config.checkpoint_every = checkpoint_every
    config.validate_every = validate_every


def flatten_config(config: ConfigDict) -> dict[str, Any]:
    """Returns the values of `config` by dotted key. Top-level keys come first, and then each section."""
    sections = {name: value for name, value in config.items() if isinstance(value, ConfigDict)}
    values = {name: value for name, value in config.items() if name not in sections}
    for name, section in sections.items():
        values |= {f"{name}.{key}": value for key, value in flatten_config(section).items()}
    return values


def validate_common_config(
    config: ConfigDict, choices: Mapping[str, Sequence[str]], minimums: Mapping[str, int]
) -> None:
    """Checks the common keys, and the ranges of a method's own keys.

    Args:
        config: The config to check.
        choices: The allowed values of the method's string keys, by dotted key.
        minimums: The lower bounds of its numeric keys, by dotted key. Other numbers must be at least 0.

    Raises:
        InputError: If a value is invalid.
    """
    # Imported here, so that --print-config does not import JAX or Orbax.
    from ovsgg_jax.training.model_evaluation import parse_evaluation_tasks
    from ovsgg_jax.training.profiling import parse_profile_steps

    for key, allowed_values in {**_COMMON_CHOICES, **choices}.items():
        if config[key] not in allowed_values:
            raise InputError(f"{key} is {config[key]!r}; choose from {', '.join(allowed_values)}")
    minimums = {**_COMMON_MINIMUMS, **minimums}
    for key, value in flatten_config(config).items():
        minimum = minimums.get(key, 0)
        if isinstance(value, int | float) and not value >= minimum:  # The negation also rejects NaN.
            raise InputError(f"{key} is {value}, and must be at least {minimum}")
    parse_evaluation_tasks(config)
    parse_profile_steps(config.profile)
