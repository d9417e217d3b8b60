"""Loads a dual encoder from the Hugging Face hub or a directory.

The first load converts it into the cache directory, and later loads memory-map the converted weights.
"""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from ovsgg_jax.errors import InputError
from ovsgg_jax.storage.cache import ArrayCache
from ovsgg_jax.storage.hashing import get_size_and_mtime
from ovsgg_jax.weights.conversion_cache import (
    Conversion,
    check_repository_name,
    get_conversion_directory,
    load_or_convert,
)
from ovsgg_jax.weights.download import download_hub_file
from ovsgg_jax.weights.dual_encoder import TEXT_CACHE_KEY, DualEncoder, DualEncoderConfig
from ovsgg_jax.weights.dual_encoder_conversion import (
    HF_TOKENIZER_FILE,
    WEIGHT_FILES,
    get_tokenizer_file_names,
    read_dual_encoder_config,
    read_dual_encoder_params,
    read_tokenizer,
)
from ovsgg_jax.weights.dual_encoder_random import RANDOM_CLIP, RANDOM_OWLVIT, build_random_dual_encoder
from ovsgg_jax.weights.transformers_config import HF_CONFIG_FILE

CLIP = "openai/clip-vit-base-patch32"
SIGLIP = "google/siglip-base-patch16-224"
OWLVIT = "google/owlvit-base-patch32"


class _SourceFiles(NamedTuple):
    config: Path
    tokenizer: dict[str, Path]  # by file name
    weights: Path


def load_dual_encoder(source: str | Path) -> DualEncoder:
    """Loads a CLIP, SigLIP or OWL-ViT.

    Args:
        source: A repository name on the hub, a directory written by transformers' `save_pretrained`,
            `RANDOM_OWLVIT` or `RANDOM_CLIP`.

    Raises:
        InputError: If `source` is none of those, cannot be downloaded, or has missing or invalid files.
    """
    name, path = str(source), Path(source).expanduser()
    if name in (RANDOM_OWLVIT, RANDOM_CLIP):
        return build_random_dual_encoder(name)
    if name and path.is_dir():
        files = _find_local_files(path.resolve())
        versions = [
            get_size_and_mtime(file) for file in (files.config, *files.tokenizer.values(), files.weights)
        ]
        cache_directory = get_conversion_directory(str(path.resolve()), versions)
        return _load_encoder(cache_directory, lambda: files)
    check_repository_name(name, OWLVIT)
    return _load_encoder(get_conversion_directory(name, file_versions=[]), lambda: _download_files(name))


def resolve_encoder_name(source: str) -> str:
    """Returns `source` as a model stores it: an absolute path for a directory, and otherwise unchanged."""
    path = Path(source).expanduser()
    return str(path.resolve()) if source not in (RANDOM_OWLVIT, RANDOM_CLIP) and path.is_dir() else source


def _find_local_files(directory: Path) -> _SourceFiles:
    config = read_dual_encoder_config(directory / HF_CONFIG_FILE)
    has_tokenizer_file = (directory / HF_TOKENIZER_FILE).is_file()
    tokenizer_names = (HF_TOKENIZER_FILE,) if has_tokenizer_file else get_tokenizer_file_names(config)
    weights_name = next((name for name in WEIGHT_FILES if (directory / name).is_file()), WEIGHT_FILES[0])
    if missing_names := [
        name for name in (*tokenizer_names, weights_name) if not (directory / name).is_file()
    ]:
        raise InputError(
            f"{directory} is not a complete model: it is missing {', '.join(missing_names)}. Save the model "
            "and its processor there, or download the files from its page on https://huggingface.co"
        )
    tokenizer_paths = {name: directory / name for name in tokenizer_names}
    return _SourceFiles(directory / HF_CONFIG_FILE, tokenizer_paths, directory / weights_name)


def _download_files(repository: str) -> _SourceFiles:
    manual_steps = f"{HF_CONFIG_FILE}, the tokenizer files and the weights to a directory, and pass its path"
    config_path = download_hub_file(repository, HF_CONFIG_FILE, manual_steps)
    config = read_dual_encoder_config(config_path)  # Rejects an unsupported model before the large download.
    tokenizer_paths = {
        name: download_hub_file(repository, name, manual_steps) for name in get_tokenizer_file_names(config)
    }
    weights_path = download_hub_file(repository, WEIGHT_FILES[0], manual_steps, WEIGHT_FILES[1:])
    return _SourceFiles(config_path, tokenizer_paths, weights_path)


def _load_encoder(directory: Path, get_files: Callable[[], _SourceFiles]) -> DualEncoder:
    text_cache = ArrayCache(directory)

    def read_metadata() -> tuple[DualEncoderConfig, Tokenizer]:
        config = read_dual_encoder_config(directory / HF_CONFIG_FILE)
        return config, Tokenizer.from_file(str(directory / HF_TOKENIZER_FILE))

    def convert_files() -> Conversion[tuple[DualEncoderConfig, Tokenizer]]:
        files = get_files()
        config = read_dual_encoder_config(files.config)
        tokenizer = read_tokenizer(files.tokenizer, config)
        params = read_dual_encoder_params(files.weights, config)
        with contextlib.suppress(OSError):  # The cache may be read-only.
            # The weights on the hub may have changed since these embeddings were computed.
            text_cache.get_path(TEXT_CACHE_KEY).unlink(missing_ok=True)
        contents = {HF_CONFIG_FILE: files.config.read_bytes(), HF_TOKENIZER_FILE: tokenizer.to_str().encode()}
        return Conversion((config, tokenizer), params, contents)

    (config, tokenizer), params, is_cached = load_or_convert(directory, read_metadata, convert_files)
    encoder = DualEncoder(config, params, tokenizer)
    if is_cached:
        object.__setattr__(encoder, "text_cache", text_cache)
    return encoder
