"""Builds the edge head's initial parameters, at random or from a trained head.

The edge head is OvSGTR's relation classifier.
"""

import jax
import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr_owlvit.model import (
    EdgeHeadModel,
    format_predicate_prompt,
    project_text_embeddings,
)
from ovsgg_jax.methods.ovsgtr_owlvit.network import EdgeScorerConfig, init_edge_scorer_params
from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.text_projection import fit_projection
from ovsgg_jax.training.vocabulary import Vocabulary
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.owlvit import OwlViTEncoder, format_object_prompt

# The parameter name of each frozen text projection, and the layer that consumes its output. The first rows
# of that layer's kernel correspond to the projection's components.
TEXT_PROJECTIONS = {"object_texts": "node", "predicate_texts": "predicate"}
_MIN_SINGULAR_VALUE = 1e-4


def build_scorer_config(model_config: ConfigDict, encoder: OwlViTEncoder) -> EdgeScorerConfig:
    """Returns the edge head's dimensions, from `model_config` (`config.model`) and the frozen `encoder`."""
    feature_dim = encoder.config.image.transformer.embed_dim if model_config.image_features else 0
    text_dim = encoder.config.text.projection_dim
    return EdgeScorerConfig(
        feature_dim, text_dim, model_config.name_width, model_config.width, model_config.hidden
    )


def load_edge_head(source: str, model_config: ConfigDict, encoder: OwlViTEncoder) -> EdgeHeadModel:
    """Loads a trained edge head, for use as the initial checkpoint (`config.start`) or as `config.teacher`.

    Args:
        source: A workdir or model directory.
        model_config: `config.model`, whose dimensions the head must have.
        encoder: The OWL-ViT on which the head must have been trained.

    Raises:
        InputError: `source` is another type of model, or does not match `model_config` or `encoder`.
    """
    remedy = "use an edge head for OWL-ViT, from a run of --config=pretrain:owlvit or ovsgtr_owlvit"
    model = resolve_model(source).require_class(EdgeHeadModel, source, remedy)
    if model.detector_checksum != encoder.image_checksum:
        raise InputError(
            f"{source} was trained on {model.detector}, whose weights differ from those of "
            f"model.detector={model_config.detector}"
        )
    required_values = {
        "name_width": model.config.name_width,
        "width": model.config.width,
        "hidden": model.config.hidden,
        "image_features": model.config.image_feature_dim > 0,
    }
    flags = [
        f"--config.model.{key}={value}"
        for key, value in required_values.items()
        if model_config[key] != value
    ]
    if flags:
        raise InputError(f"the dimensions of {source} differ from the config's; add {' '.join(flags)}")
    return model


def embed_vocabulary(vocabulary: Vocabulary, encoder: OwlViTEncoder) -> dict[str, np.ndarray]:
    """Embeds the objects and predicates of `vocabulary` with `encoder`, keyed like `TEXT_PROJECTIONS`."""
    objects, predicates = vocabulary
    return {
        "object_texts": encoder.embed_texts([format_object_prompt(name) for name in objects]),
        "predicate_texts": encoder.embed_texts([format_predicate_prompt(name) for name in predicates]),
    }


def build_initial_params(
    initial_model: EdgeHeadModel | None,
    scorer_config: EdgeScorerConfig,
    vocabulary: Vocabulary,
    encoder: OwlViTEncoder,
    seed: int,
) -> Params:
    """Builds the parameters of step 0, including the text projections.

    Args:
        initial_model: A trained head to copy, or None for random initialization.
        scorer_config: The head's dimensions.
        vocabulary: The training classes, to which the text projections are fitted.
        encoder: The frozen text encoder.
        seed: The seed of the random initialization.
    """
    if initial_model is None:
        params = jax.jit(init_edge_scorer_params, static_argnums=0)(scorer_config, jax.random.key(seed))
    else:
        params = dict(initial_model.params)
    for name, embeddings in embed_vocabulary(vocabulary, encoder).items():
        if initial_model is None:
            params[name] = _fit_whitening_projection(embeddings, scorer_config.name_width)
        else:
            layer = TEXT_PROJECTIONS[name]
            params[name], params[layer] = _extend_projection(params[name], params[layer], embeddings)
    return params


def _fit_whitening_projection(embeddings: Float[np.ndarray, "names text_dim"], output_dim: int) -> Params:
    """Whitens fully, because antonyms such as "left of" and "right of" have nearly equal embeddings."""
    projection = fit_projection(embeddings, output_dim, whitening_exponent=1)
    stddev = project_text_embeddings(projection, embeddings).std()
    return projection | {"basis": projection["basis"] / (stddev or 1)}


def _extend_projection(
    projection: Params, layer: Params, embeddings: Float[np.ndarray, "names text_dim"]
) -> tuple[Params, Params]:
    """Fills the unused components of `projection` with directions that separate the new `embeddings`.

    A projection fitted to few names has all-zero components. If they stayed zero, a new name's logit would
    always be a fixed linear combination of the old names' logits. The corresponding kernel rows of `layer`
    are zeroed, so no score changes at initialization.
    """
    basis, kernel = np.array(projection["basis"]), np.array(layer["kernel"])
    used_count, output_dim = basis.any(axis=0).sum(), basis.shape[1]
    used_subspace = np.linalg.qr(basis[:, :used_count].astype(np.float64)).Q
    centered_embeddings = embeddings - projection["mean"]
    residuals = centered_embeddings - centered_embeddings @ used_subspace @ used_subspace.T
    _, singular_values, directions = np.linalg.svd(residuals, full_matrices=False)
    added_count = min(output_dim - used_count, (singular_values > _MIN_SINGULAR_VALUE).sum())
    added_components = slice(used_count, used_count + added_count)
    basis[:, added_components] = directions[:added_count].T / singular_values[:added_count] * output_dim**0.5
    kernel[added_components] = 0
    return projection | {"basis": basis}, layer | {"kernel": kernel}
