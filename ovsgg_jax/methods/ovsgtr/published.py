"""The OvSGTR checkpoints that its authors publish. Each is downloaded and converted once.

A name gives the held-out classes ("ovd": objects, "ovr": predicates, "ovdr": both, "closed": none) and the
backbone (Swin-T or Swin-B).
"""

import dataclasses
import functools

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SPLITS
from ovsgg_jax.storage.cache import get_cache_directory
from ovsgg_jax.weights.download import download_hub_file
from ovsgg_jax.weights.folder import FORMAT_VERSION, is_model_directory, load_model, save_model
from ovsgg_jax.weights.official_checkpoint import read_official_checkpoint
from ovsgg_jax.weights.stored_model import StoredModel
from ovsgg_jax.weights.torch_checkpoint import import_torch

REPOSITORY = "JosephZ/OvSGTR"
PUBLISHED_CHECKPOINTS = {
    "ovsgtr-closed-swint": "vg-swint-full.pth",
    "ovsgtr-closed-swinb": "vg-swinb-full.pth",
    "ovsgtr-closed-open-swinb": "vg-swinb-full-open.pth",
    "ovsgtr-ovd-swint": "vg-ovd-swint.pth",
    "ovsgtr-ovd-swinb": "vg-ovd-swinb.pth",
    "ovsgtr-ovr-swint": "vg-ovr-swint.pth",
    "ovsgtr-ovr-swinb": "vg-ovr-swinb.pth",
    "ovsgtr-ovdr-swint": "vg-ovdr-swint.pth",
    "ovsgtr-ovdr-swinb": "vg-ovdr-swinb.pth",
    "ovsgtr-pretrain-swinb": "vg-pretrain-coco-swinb.pth",
    # These were pre-trained on MegaSG.
    **{
        f"ovsgtr-{split}-{backbone}-mega": f"vg-{file_prefix}-{backbone}-mega-best.pth"
        for split, file_prefix in {"closed": "full", "ovd": "ovd", "ovr": "ovr", "ovdr": "ovdr"}.items()
        for backbone in ("swint", "swinb")
    },
}


def load_published_model(name: str) -> StoredModel:
    """Returns the model `name`, a key of `PUBLISHED_CHECKPOINTS`, from the cache or else Hugging Face."""
    directory = get_cache_directory() / "models" / f"v{FORMAT_VERSION}" / name
    if is_model_directory(directory):
        return load_model(directory)
    import_torch()  # A missing PyTorch should fail before the long download.
    file_name = PUBLISHED_CHECKPOINTS[name]
    manual_steps = f"{file_name}, and run `ovsgg convert {file_name} --out {directory}`"
    model = read_official_checkpoint(download_hub_file(REPOSITORY, file_name, manual_steps))
    if (split := SPLITS.get(name.split("-")[1])) is not None:
        model = dataclasses.replace(model, novel=split.novel_objects + split.novel_predicates)
    try:
        save_model(model, directory)
    except (InputError, OSError):
        if not is_model_directory(directory):  # Another process of the same job may have saved it first.
            raise
    return model


PUBLISHED_MODELS = {name: functools.partial(load_published_model, name) for name in PUBLISHED_CHECKPOINTS}
