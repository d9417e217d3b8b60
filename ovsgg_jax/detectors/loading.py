"""Chooses and loads the detector that a user names."""

import re
from pathlib import Path

from jax.typing import DTypeLike

from ovsgg_jax.detectors.base import Detector, DetectorOptions
from ovsgg_jax.detectors.grounding_dino import GroundingDinoDetector
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.weights import hub
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT

# Matching by name needs no network access, and a mistyped relative path is not sent to Hugging Face.
_OWL_REPOSITORY_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]*owl[-_]?(vit|v2)[\w.-]*", re.IGNORECASE)


def load_detector(source: str, dtype: DTypeLike, options: DetectorOptions | None = None) -> Detector:
    """Loads an OWL-ViT, an OWLv2, a Grounding DINO or the detector of an OvSGTR.

    Args:
        source: A model name, a directory or a checkpoint file. The hub name of an OWL-ViT or an OWLv2 must
            contain "owlvit" or "owlv2".
        dtype: The dtype of the matrix multiplications.
        options: The tiling, caching, resizing and class expansion options.

    Raises:
        InputError: If `source` is not a detector.
    """
    path = Path(source).expanduser()
    is_owl_repository = _OWL_REPOSITORY_PATTERN.fullmatch(source) and not path.exists()
    if source == RANDOM_OWLVIT or is_owl_repository or hub.is_owlvit_directory(path):
        return OwlViTDetector(source, dtype, options)
    return GroundingDinoDetector(hub.resolve_ovsgtr_weights(source), dtype, options)
