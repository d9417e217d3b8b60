"""Resolves a model source (a model name, a directory, a checkpoint file or a URL) to a stored model.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features. The
edge head is OvSGTR's relation classifier.
"""

import dataclasses
import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from ovsgg_jax.errors import InputError
from ovsgg_jax.registry import METHODS, PACKAGED_MODEL_DIRECTORIES
from ovsgg_jax.storage.remote import get_checked_path, is_remote_path
from ovsgg_jax.weights.download import download_hub_file
from ovsgg_jax.weights.folder import METADATA_FILE, is_model_directory, load_model
from ovsgg_jax.weights.official_checkpoint import read_official_checkpoint
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel
from ovsgg_jax.weights.stored_model import StoredModel
from ovsgg_jax.weights.transformers_checkpoint import read_transformers_checkpoint
from ovsgg_jax.weights.transformers_config import HF_CONFIG_FILE, HF_WEIGHTS_FILE

GROUNDING_DINO = ("IDEA-Research/grounding-dino-tiny", "IDEA-Research/grounding-dino-base")
WORKDIR_MODEL_DIRECTORY = "model"
_WITHDRAWN_MODELS = {
    "ovsgtr-pretrain-swint": (
        "the authors withdrew ovsgtr-pretrain-swint, their Swin-T pre-training checkpoint. Use "
        "ovsgtr-pretrain-swinb with a Swin-B config, pass the path of a copy of vg-pretrain-coco-swint.pth, "
        "or train your own with --config=pretrain:swint"
    ),
}


def resolve_model(source: str | Path) -> StoredModel:
    """Loads a model that can predict relations.

    Args:
        source: A model name, a model directory, a training workdir or a .pth checkpoint. Paths may be in
            a bucket. A local OWL-ViT directory gives the packaged layout scorer on that OWL-ViT.

    Raises:
        InputError: If `source` is not a model, or is a standalone Grounding DINO.
    """
    if str(source) not in GROUNDING_DINO and (model := _load_source(source)).predicts_relations:
        return model
    raise InputError(
        f"{source} is a standalone Grounding DINO, which has no edge head and so predicts no relations. "
        "Training can start from it directly: "
        f"python -m ovsgg_jax.main --config=closed --config.start={source}"
    )


def resolve_ovsgtr_weights(source: str | Path) -> OvSGTRModel:
    """Loads `source` as an OvSGTR, or as a standalone Grounding DINO, which has a subset of its weights."""
    return _load_source(source).require_class(OvSGTRModel, source, "name an OvSGTR or a Grounding DINO")


@functools.cache
def load_packaged_model(name: str) -> StoredModel:
    """Loads the model that ships with the package under `name`, once per process."""
    return load_model(PACKAGED_MODEL_DIRECTORIES[name])


def is_owlvit_directory(directory: Path) -> bool:
    """Returns whether `directory` contains an OWL-ViT or an OWLv2 in the format of transformers."""
    try:
        config = json.loads((directory / HF_CONFIG_FILE).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(config, dict) and config.get("model_type") in ("owlvit", "owlv2")


def _load_source(source: str | Path) -> StoredModel:
    if is_remote_path(source):
        return _load_remote_source(str(source))
    name, path = str(source), Path(source).expanduser()
    # A directory of data or results must not shadow a packaged model that has the same name.
    if name in PACKAGED_MODEL_DIRECTORIES and _find_model_directory(path) is None:
        return load_packaged_model(name)
    if name and path.is_dir():
        return _load_directory(path)
    if path.is_file():
        return read_official_checkpoint(path)
    return _load_published_model(name)


def _load_remote_source(url: str) -> StoredModel:
    source = get_checked_path(url)
    if (source / WORKDIR_MODEL_DIRECTORY / METADATA_FILE).exists():
        source /= WORKDIR_MODEL_DIRECTORY
    if not source.exists():
        raise InputError(f"{url} does not exist, or cannot be accessed")
    with tempfile.TemporaryDirectory() as local_directory:
        for file in source.iterdir() if source.is_dir() else [source]:
            if not file.is_dir():
                file.copy(Path(local_directory, file.name))
        try:
            return _load_source(local_directory if source.is_dir() else Path(local_directory, source.name))
        except InputError as error:
            raise InputError(str(error).replace(local_directory, url)) from error


def _find_model_directory(directory: Path) -> Path | None:
    """Returns `directory` if it is a model directory, or its model if it is a workdir."""
    return next(filter(is_model_directory, (directory, directory / WORKDIR_MODEL_DIRECTORY)), None)


def _load_directory(directory: Path) -> StoredModel:
    if (model_directory := _find_model_directory(directory)) is not None:
        return load_model(model_directory)
    if is_owlvit_directory(directory):
        # Unlike the visual scorer, the layout scorer needs no other weights, so this works offline.
        changes: dict[str, Any] = {"text_encoder": str(directory.resolve())}
        return dataclasses.replace(load_packaged_model("layout"), **changes)
    if (directory / HF_CONFIG_FILE).is_file() and any(directory.glob(f"{HF_WEIGHTS_FILE}*")):
        return read_transformers_checkpoint(directory)
    raise InputError(
        f"{directory} contains no model. Pass a directory written by `ovsgg convert`, a workdir in which "
        f"training has saved {WORKDIR_MODEL_DIRECTORY}/, or Grounding DINO's {HF_CONFIG_FILE} and "
        f"{HF_WEIGHTS_FILE}"
    )


def _load_published_model(name: str) -> StoredModel:
    loaders = {key: load for method in METHODS for key, load in method.import_published_models().items()}
    if name in loaders:
        return loaders[name]()
    if name in GROUNDING_DINO:
        return _download_grounding_dino(name)
    if name in _WITHDRAWN_MODELS:
        raise InputError(_WITHDRAWN_MODELS[name])
    raise InputError(
        f"{name!r} is not a file, a directory or a published model. The models are "
        f"{', '.join([*PACKAGED_MODEL_DIRECTORIES, *loaders])}; training can also start from "
        f"{' or '.join(GROUNDING_DINO)}"
    )


def _download_grounding_dino(repository: str) -> OvSGTRModel:
    manual_steps = f"{HF_CONFIG_FILE} and {HF_WEIGHTS_FILE} into one directory, and pass its path"
    download_hub_file(repository, HF_CONFIG_FILE, manual_steps)
    return read_transformers_checkpoint(download_hub_file(repository, HF_WEIGHTS_FILE, manual_steps).parent)
