"""Loads OWL-ViT, the dual encoder that also predicts boxes, and formats its text prompts."""

from pathlib import Path

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.models.owlvit import OwlViTConfig
from ovsgg_jax.weights.dual_encoder import DualEncoder
from ovsgg_jax.weights.dual_encoder_loading import OWLVIT, load_dual_encoder

OwlViTEncoder = DualEncoder[OwlViTConfig]


def load_owlvit(source: str | Path = OWLVIT) -> OwlViTEncoder:
    """Loads the OWL-ViT or OWLv2 at `source`, a Hugging Face name or a directory, or raises InputError."""
    encoder = load_dual_encoder(source)
    if not isinstance(encoder.config, OwlViTConfig):
        raise InputError(f"{source} is not an OWL-ViT, and predicts no boxes; pass one, such as {OWLVIT}")
    return encoder


def format_object_prompt(name: str) -> str:
    """Returns the text that is embedded for the object class `name`."""
    return f"a photo of a {normalize_name(name).replace('_', ' ')}"


def format_phrase_prompt(phrase: str) -> str:
    """Returns the text that is embedded for `phrase`: a predicate, or its verb or preposition."""
    return f"something {phrase} something"
