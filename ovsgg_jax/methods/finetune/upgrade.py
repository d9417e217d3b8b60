"""Rejects the commands of release 0.1.0 in which `--config=finetune` must train the edge head on OWL-ViT.

The visual scorer, the default model, predicts relations from image features, class names and boxes. The edge
head is OvSGTR's relation classifier. `start` is the config key of the initial checkpoint.
"""

import argparse
import re
import shlex
from collections.abc import Sequence

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr_owlvit.config import build_edge_head_config
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.workdir import read_json, resolve_path

_FINETUNE_CONFIG = re.compile(r"(?:finetune|(?:.*/)?configs/finetune\.py)(?P<preset>:.*)?")
_OVERRIDE_KEY = re.compile(r"--(?:no)?config\.([^=]*)")
# The replacement of each removed key. The keys that are not listed configure distillation.
_DISTILLATION_REPLACEMENT = "predicates that are absent from data.train keep their scores without a teacher"
_REPLACEMENTS = {
    "model.image_features": "the model also scores graphs that have no image",
    "loss.negatives_per_edge": "loss.pairs_per_image sets the number of sampled pairs",
    "data.prompt_names": "every pair is trained on every predicate",
    "data.max_boxes": "loss.pairs_per_image sets the number of sampled pairs",
} | dict.fromkeys(
    ("model.name_width", "model.width", "model.hidden"), "--config.start determines the dimensions"
)


def reject_legacy_finetune_command(argv: Sequence[str]) -> None:
    """Raises InputError if `argv` has `--config=finetune` with a config key or a workdir of the edge head.

    The message has the command that trains or resumes the edge head.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    parser.add_argument("--workdir")
    options, arguments = parser.parse_known_args(argv)
    if not (config_match := _FINETUNE_CONFIG.fullmatch(options.config)):
        return
    config, edge_head_config = load_config(options.config, []), build_edge_head_config()
    workdir_path = options.workdir or f"runs/{config.name}"
    flags = f"--config=ovsgtr_owlvit{config_match['preset'] or ''}", f"--workdir={workdir_path}"
    command = f"python -m ovsgg_jax.main {shlex.join([*flags, *arguments])}"

    # `Workdir.read_config` calls Orbax, which must not run before the processes are connected.
    run_record = read_json(resolve_path(workdir_path) / "config.json")
    method = run_record.get("method") if isinstance(run_record, dict) else None
    if method in ("finetune", edge_head_config.method):
        raise InputError(
            f"{workdir_path} contains a run of the edge head on OWL-ViT, and --config=finetune now trains "
            f"the visual scorer. Choose a new --workdir, or continue the existing run with:\n  {command}"
        )
    removed_keys = _list_keys(edge_head_config) - _list_keys(config)
    keys = [match[1] for match in map(_OVERRIDE_KEY.match, arguments) if match and match[1] in removed_keys]
    if keys:
        lines = [
            f"Remove --config.{key}: {_REPLACEMENTS.get(key, _DISTILLATION_REPLACEMENT)}" for key in keys
        ]
        summary = "--config=finetune now trains the visual scorer, and not the edge head on OWL-ViT."
        raise InputError("\n".join([summary, *lines, f"Or train the edge head with:\n  {command}"]))


def _list_keys(config: ConfigDict) -> set[str]:
    return set(flatten_dict(config.to_dict(), sep="."))
