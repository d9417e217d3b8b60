"""Small models with random weights for the methods that use a dual encoder, and random images.

The layout scorer predicts relations from class names and boxes, without pixels. The edge head is OvSGTR's
relation classifier.
"""

import jax
import numpy as np

from ovsgg_jax.language.predicates import parse_predicate
from ovsgg_jax.methods.dpa.model import DpaModel
from ovsgg_jax.methods.dpa.network import DualPromptConfig, FusionConfig, get_dpa_shapes
from ovsgg_jax.methods.layout.model import LayoutModel
from ovsgg_jax.methods.layout.network import LayoutConfig, get_layout_shapes
from ovsgg_jax.methods.ovsgtr_owlvit.model import EdgeHeadModel
from ovsgg_jax.methods.ovsgtr_owlvit.network import EdgeScorerConfig, get_edge_scorer_shapes
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT, build_random_dual_encoder

OBJECTS, PREDICATES = ("T-Shirt", "café", 'a "dog"'), ("on", "Next to", "持つ")


def sample_params(shapes):
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: rng.normal(0, leaf.shape[0] ** -0.5, leaf.shape).astype(np.float32), shapes
    )


def build_layout_model():
    config = LayoutConfig(text_embed_dim=32, name_width=8, hidden=16, predicate_dim=8)
    params, phrases = sample_params(get_layout_shapes(config)), (parse_predicate("on")[0],)
    return LayoutModel(config, params, OBJECTS, PREDICATES, text_encoder=RANDOM_OWLVIT, phrases=phrases)


def build_edge_head_model():
    config = EdgeScorerConfig(image_feature_dim=32, text_embed_dim=32, name_width=8, width=16, hidden=16)
    params = sample_params(get_edge_scorer_shapes(config))
    checksum = build_random_dual_encoder(RANDOM_OWLVIT).image_checksum
    return EdgeHeadModel(config, params, OBJECTS, PREDICATES, RANDOM_OWLVIT, checksum)


def build_dpa_model(encoder_source=RANDOM_OWLVIT):
    config, fusion = DualPromptConfig(prefix_length=2, embed_dim=32), FusionConfig(0.7, 0.05, 0.1, 0.4)
    params = sample_params(get_dpa_shapes(config))
    encoder = build_random_dual_encoder(encoder_source)
    model = DpaModel(config, params, OBJECTS, PREDICATES, encoder_source, encoder.full_checksum, fusion)
    mean_embedding = np.linspace(-0.1, 0.1, encoder.config.text.projection_dim, dtype=np.float32)
    # The model also gets both optional branches of DPA-SGG; docs/guides/dpa.md describes them.
    return model.with_layout(build_layout_model()).with_name_branch(mean_embedding)


def build_random_image(height=64, width=64):
    return np.random.default_rng(height * width).integers(256, size=(height, width, 3), dtype=np.uint8)
