"""Resolves the config values that depend on the devices, the dataset or the workdir's config.json."""

import copy
import math
from collections.abc import Container, Iterable
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph
from ovsgg_jax.storage.hashing import compute_checksum
from ovsgg_jax.training.vocabulary import Vocabulary

RunRecord = dict[str, Any]
"""The content of config.json: the resolved config, and the values derived from the data."""

DERIVED_VALUES_KEY = "found"
"""The stored key of the derived values in config.json."""

# These keys set the precision and gradient checkpointing (`recompute`), and do not change the parameters.
_RUNTIME_MODEL_KEYS = "model.dtype", "model.recompute"
# OvSGTR's authors train on 4 GPUs with 4 images each. The other methods' configs set batch_size.
_DEFAULT_BATCH_SIZE = 16
_MAX_MICROBATCH_SIZE = 4
_MIN_VALIDATION_INTERVAL = 500


def resolve_batch_size(config: ConfigDict, run_record: RunRecord | None) -> ConfigDict:
    """Returns a copy of `config` with `batch_size` and `microbatches` resolved.

    The number of devices never changes the global batch size.

    Args:
        config: A config in which `batch_size` may be 0 and `microbatches` may be None.
        run_record: The record of the run that is resumed, or None for a new run.

    Raises:
        InputError: If the batch cannot be split equally over the devices and microbatches.
    """
    config, device_count = copy.deepcopy(config), jax.device_count()
    uses_default = not config.batch_size
    if uses_default:
        config.batch_size = run_record["batch_size"] if run_record else _DEFAULT_BATCH_SIZE
        if not run_record and config.batch_size % device_count:
            raise InputError(
                f"the recipe's batch_size of {config.batch_size} cannot be split over {device_count} "
                "devices. Use a number of devices that divides it, or set --config.batch_size to a multiple "
                f"of {device_count}. That changes the number of updates in an epoch, and the learning rates "
                "in --config.optimizer are not scaled to match"
            )
    if config.get("microbatches", 1) is None:
        config.microbatches = _count_microbatches(config.batch_size // device_count) if uses_default else 1
    microbatch_count = config.get("microbatches", 1)
    if config.batch_size % (device_count * microbatch_count):
        raise InputError(
            f"batch_size is {config.batch_size}, and must be a multiple of the devices times the "
            f"microbatches: {device_count} x {microbatch_count}"
        )
    return config


def _count_microbatches(images_per_device: int) -> int:
    """Returns the smallest number of equal microbatches of at most `_MAX_MICROBATCH_SIZE` images."""
    size = max(size for size in range(1, _MAX_MICROBATCH_SIZE + 1) if images_per_device % size == 0)
    return max(images_per_device // size, 1)


def resolve_step_counts(config: ConfigDict, image_count: int) -> ConfigDict:
    """Returns a copy of `config` with `steps` and `validate_every` resolved for `image_count` images."""
    config = copy.deepcopy(config)
    steps_per_epoch = math.ceil(image_count / config.batch_size)
    config.steps = config.steps or config.epochs * steps_per_epoch
    config.validate_every = config.validate_every or max(steps_per_epoch, _MIN_VALIDATION_INTERVAL)
    return config


def apply_recorded_config(
    config: ConfigDict, run_record: RunRecord, overridden_keys: Container[str]
) -> ConfigDict:
    """Returns a copy of `config` with the values of a trained run, such as its split and image size.

    Args:
        config: The config from the command line of `--mode=eval`. It keeps its `evaluation` section.
        run_record: The record of the run to evaluate.
        overridden_keys: The dotted keys set on the command line, which keep their values.

    Raises:
        InputError: If the run has another method, or an override would change the trained model.
    """
    if run_record["method"] != config.method:
        raise InputError(f"the workdir contains a run of {run_record['name']}; pass that --config")
    current_values = flatten_dict(config.to_dict(), sep=".")
    config = copy.deepcopy(config)
    for key, recorded_value in flatten_dict(run_record, sep=".").items():
        if key in overridden_keys:
            defines_model = key.startswith("model.") and key not in _RUNTIME_MODEL_KEYS
            if defines_model and current_values[key] != recorded_value:
                raise InputError(f"{key} is part of the trained model, and --mode=eval cannot change it")
        elif key in current_values and not key.startswith("evaluation."):
            config.update_from_flattened_dict({key: recorded_value})
    return config


def get_recorded_vocabulary(run_record: RunRecord) -> Vocabulary:
    """Returns the object and predicate classes that the run of `run_record` started with."""
    objects, predicates = run_record[DERIVED_VALUES_KEY]["vocabulary"]
    return tuple(objects), tuple(predicates)


def hash_annotations(graphs: Iterable[SceneGraph]) -> str:
    """Returns a checksum of the annotations in `graphs`, which does not depend on their image paths."""

    def serialize_annotations(graph: SceneGraph) -> np.ndarray:
        objects = [(node.name, *map(float, node.box)) for node in graph.objects]
        triplets = list(map(graph.triplet, graph.relations))  # `triplet` returns a relation's three names.
        return np.frombuffer(ascii((objects, triplets)).encode(), np.uint8)

    return compute_checksum(map(serialize_annotations, graphs))
