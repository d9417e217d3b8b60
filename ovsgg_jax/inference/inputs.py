"""Validates the images and names that a caller passes to the predictor."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ovsgg_jax.datasets.images import DecodedImage, ImageInput, is_encoded_image, load_graph_image, open_image
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, deduplicate_names

ImageSource = ImageInput | SceneGraph | DecodedImage
UNLABELED = ""  # the name of an input box that the model must classify


def decode_image(source: ImageSource) -> DecodedImage:
    """Returns the pixels of `source`, and a graph with its metadata and any objects."""
    if isinstance(source, DecodedImage):
        return source
    if isinstance(source, SceneGraph):
        return DecodedImage(source, load_graph_image(source))
    image = open_image(source)
    path = str(source) if isinstance(source, str | Path) else None
    return DecodedImage(SceneGraph(path, *image.size), image)


def check_image_collection(images: object) -> None:
    """Raises InputError if `images` is a single image instead of an iterable of images."""
    is_single_array = isinstance(images, np.ndarray) and (
        images.ndim == 2 or (images.ndim == 3 and images.shape[2] <= 4)
    )
    is_single_file = isinstance(images, str) or is_encoded_image(images)
    if is_single_array or is_single_file or not isinstance(images, Iterable):
        raise InputError(
            f"`images` must be a list of images, not a single {type(images).__name__}; use predict for one"
        )


def validate_names(names: Iterable[str], parameter_name: str) -> tuple[str, ...]:
    """Returns `names` without duplicates, or raises an InputError that mentions `parameter_name`."""
    if isinstance(names, str):
        example = names.split(",")
        raise InputError(f"{parameter_name} must be a list of names, such as {example}, not one string")
    unique_names = deduplicate_names(validate_strings(names, parameter_name))
    if not unique_names:
        raise InputError(f"the list of {parameter_name} is empty; specify at least one name")
    return unique_names


def check_latin_script(names: Iterable[str]) -> None:
    """Raises InputError if one of `names` is not in Latin script, since the text encoder is English."""
    if non_latin_names := [name for name in names if not is_latin(name)]:
        others = f", as are {len(non_latin_names) - 1} more" if len(non_latin_names) > 1 else ""
        raise InputError(
            f"the model requires English, and the name {non_latin_names[0]!r} is in another script{others}. "
            "Translate the names into English."
        )


def is_latin(text: str) -> bool:
    """Returns whether all letters of `text` are Latin, with or without accents."""
    return text.isascii() or all(
        unicodedata.name(character, "").startswith("LATIN")
        for character in unicodedata.normalize("NFKD", text)
        if unicodedata.category(character) in ("Lu", "Ll", "Lo")
    )


def validate_strings(names: Iterable[str], parameter_name: str) -> list[str]:
    """Returns `names` as a list, or raises an InputError that mentions `parameter_name`."""
    names = list(names)
    if non_strings := [name for name in names if not isinstance(name, str)]:
        raise InputError(f"{parameter_name} must be strings, such as 'horse', not {non_strings[0]}")
    return names
