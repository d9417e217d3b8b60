"""Open-vocabulary scene graph generation in JAX."""

from pathlib import Path
from typing import TYPE_CHECKING

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Mask, Node, Relation, SceneGraph
from ovsgg_jax.registry import DEFAULT_MODEL

if TYPE_CHECKING:
    from ovsgg_jax.inference.predictor import Predictor

__all__ = ["DEFAULT_MODEL", "InputError", "Mask", "Node", "Relation", "SceneGraph", "load"]


def load(
    model: str | Path = DEFAULT_MODEL,
    *,
    dtype: str = "auto",
    protocol: str = "standard",
    batch_size: int | None = None,
    detector: str | Path | None = None,
) -> "Predictor":
    """Loads a model for prediction.

    Args:
        model: A model name, a model directory, a training workdir or a .pth checkpoint.
        dtype: The precision of matrix multiplications: "float32", "tensorfloat32", "bfloat16" or "auto".
        protocol: "standard", or "published" to rank relations as OvSGTR's authors do.
        batch_size: The batch size of `predict_many`. By default, 1 on a CPU and 8 for each accelerator.
        detector: For the default model ("visual") and DPA-SGG: the name or path of an OWL-ViT, an OWLv2, a
            Grounding DINO or an OvSGTR.

    Raises:
        InputError: If the model cannot be loaded, or an option is invalid.
    """
    # Imported here, so that importing the package does not import JAX.
    from ovsgg_jax.compilation import configure_compilation
    from ovsgg_jax.inference.predictor import Predictor
    from ovsgg_jax.weights.hub import resolve_model

    configure_compilation()
    detector_source = None if detector is None else str(detector)
    return Predictor(resolve_model(model), dtype, protocol, batch_size, detector_source)
