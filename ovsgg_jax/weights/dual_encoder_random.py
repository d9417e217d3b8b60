"""Small dual encoders with random weights, for tests and smoke runs without a download."""

import functools

import jax
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from ovsgg_jax.models.clip import ClipConfig, ImageEncoderConfig, TextEncoderConfig, TransformerConfig
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.owlvit import OwlViTConfig
from ovsgg_jax.weights.dual_encoder import DualEncoder, get_dual_encoder_shapes

RANDOM_OWLVIT = "random"
RANDOM_CLIP = "random-clip"
_END_TOKEN = "<end>"


@functools.cache
def build_random_dual_encoder(name: str) -> DualEncoder:
    """Returns the encoder `name`, `RANDOM_OWLVIT` or `RANDOM_CLIP`, with a byte-level tokenizer.

    Its weights are the same on every machine.
    """
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), _END_TOKEN]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"$A {_END_TOKEN}", special_tokens=[(_END_TOKEN, len(tokens) - 1)]
    )
    transformer = TransformerConfig(embed_dim=32, mlp_dim=64, num_heads=2, num_layers=1)
    config = (OwlViTConfig if name == RANDOM_OWLVIT else ClipConfig)(
        ImageEncoderConfig(transformer, image_size=64, patch_size=8),
        TextEncoderConfig(transformer, len(tokens), max_length=128, projection_dim=32),
    )
    return DualEncoder(config, build_random_params(get_dual_encoder_shapes(config)), tokenizer)


def build_random_params(shapes: Params) -> Params:
    """Returns parameters with `shapes`, which are the same on every machine."""
    rng = np.random.RandomState(0)  # Unlike a Generator's, its stream is stable across NumPy releases.

    def init_param(path: jax.tree_util.KeyPath, spec: jax.ShapeDtypeStruct) -> np.ndarray:
        param_name = path[-1].key
        # With a zero box head, each patch proposes its own prior box.
        if param_name == "bias" or path[0].key == "box_head":
            return np.zeros(spec.shape, np.float32)
        if param_name == "logit_scale":
            return np.full(spec.shape, np.log(100), np.float32)
        if param_name == "scale":
            return np.ones(spec.shape, np.float32)
        return rng.normal(0, spec.shape[0] ** -0.5, spec.shape).astype(np.float32)

    return jax.tree.map_with_path(init_param, shapes)
