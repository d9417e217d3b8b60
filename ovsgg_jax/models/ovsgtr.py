"""OvSGTR (Chen et al., 2024): Grounding DINO with relation queries and an edge head."""

import dataclasses
import functools

import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from ovsgg_jax.choices import PORTABLE_DTYPES
from ovsgg_jax.errors import InputError
from ovsgg_jax.models.bert import Bert, BertConfig
from ovsgg_jax.models.edge_head import EdgeConfig, EdgeHead
from ovsgg_jax.models.grounding_dino.config import DetectorConfig
from ovsgg_jax.models.grounding_dino.decoder import Queries
from ovsgg_jax.models.grounding_dino.detector import GroundingDino, GroundingDinoOutput
from ovsgg_jax.models.inputs import PaddedImage, Prompt, build_extent_mask
from ovsgg_jax.models.layers import Dense, Params
from ovsgg_jax.models.serialization import SerializableConfig
from ovsgg_jax.models.swin import SWIN_T, FeatureMap, Swin, SwinConfig

DENOISING_LABELS = 2000  # the number of classes that denoising queries can embed
_PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_PIXEL_STD = np.array([0.229, 0.224, 0.225], np.float32)


@dataclasses.dataclass(frozen=True, repr=False)
class OvSGTRConfig(SerializableConfig):
    """The defaults are those of the published Swin-T checkpoints that score predicates by their text."""

    swin: SwinConfig = SWIN_T
    bert: BertConfig = dataclasses.field(default_factory=BertConfig)
    detector: DetectorConfig = dataclasses.field(default_factory=DetectorConfig)
    edges: EdgeConfig = dataclasses.field(default_factory=EdgeConfig)


@flax.struct.dataclass
class DenoisingQueries:
    """Noised ground truth, which training feeds to the decoder together with the selected queries."""

    labels: Int[Array, "denoising_queries"]
    boxes: Float[Array, "denoising_queries 4"]  # normalized cxcywh
    attention_mask: Bool[Array, "sequence sequence"]  # over denoising, selected and relation queries


class OvSGTR(nn.Module):
    """The OvSGTR network.

    Its stages are separate methods, so that their results can be reused across images, across vocabularies
    and by a distillation teacher. Call them on `model.bind({"params": params})`. Binding a "dropout" key
    enables dropout.

    Attributes:
        config: The hyperparameters.
        dtype: The dtype of the large matmuls.
        recompute: Whether the backward pass recomputes each layer, which trades time for memory.
    """

    config: OvSGTRConfig
    dtype: DTypeLike = jnp.float32
    recompute: bool = False

    def setup(self) -> None:
        config, embed_dim = self.config, self.config.detector.embed_dim
        self.swin = Swin(config.swin, self.dtype)
        self.bert = Bert(config.bert, self.dtype)
        self.object_projection = Dense(embed_dim)
        self.predicate_projection = Dense(embed_dim)
        self.label_embedding = nn.Embed(
            DENOISING_LABELS + 1, embed_dim, embedding_init=nn.initializers.normal(1.0)
        )
        self.detector = GroundingDino(config.detector, self.dtype, self.recompute)
        self.edge_head = EdgeHead(config.edges, embed_dim, config.detector.relation_queries, self.dtype)

    def extract_features(self, image: PaddedImage) -> list[FeatureMap]:
        """Normalizes `image`, and returns the backbone's feature maps."""
        pixels = (image.pixels / np.float32(255) - _PIXEL_MEAN) / _PIXEL_STD
        pixels = jnp.where(build_extent_mask(pixels.shape, image.size)[..., None], pixels, 0)
        return self.swin(FeatureMap(pixels, image.extent))

    def project_text(self, prompt: Prompt) -> Float[Array, "tokens dim"]:
        """Projects the BERT features of `prompt` to the detector's dimension."""
        text = self.object_projection(prompt.features)
        if self.config.edges.kind != "text":
            return text
        return jnp.where(prompt.is_predicate[:, None], self.predicate_projection(prompt.features), text)

    def detect_objects(
        self,
        feature_maps: list[FeatureMap],
        image: PaddedImage,
        prompt: Prompt,
        denoising: DenoisingQueries | None = None,
    ) -> GroundingDinoOutput:
        """Runs the detector's encoder and decoder.

        Args:
            feature_maps: The result of `extract_features(image)`.
            image: The image, of which only `size` and `extent` (the size of the processed region) are read.
            prompt: The encoded vocabulary.
            denoising: Additional queries, in training.
        """
        text = self.project_text(prompt)
        if denoising is None:
            return self.detector(feature_maps, image, text, prompt)
        denoising_queries = Queries(self.label_embedding(denoising.labels), denoising.boxes)
        return self.detector(feature_maps, image, text, prompt, denoising_queries, denoising.attention_mask)

    def __call__(self, image: PaddedImage, prompt: Prompt) -> GroundingDinoOutput:
        return self.detect_objects(self.extract_features(image), image, prompt)


def parse_compute_dtype(name: str) -> DTypeLike:
    """Returns the matmul dtype called `name`. Parameters, norms, softmaxes and boxes are always float32.

    Raises:
        InputError: If `name` is neither "float32" nor "bfloat16".
    """
    if name not in PORTABLE_DTYPES:
        raise InputError(f"the dtype must be {' or '.join(PORTABLE_DTYPES)}, not {name!r}")
    return getattr(jnp, name)


def init_ovsgtr_params(config: OvSGTRConfig, key: PRNGKeyArray) -> Params:
    """Returns the parameters of a model with `config`, initialized from the random `key`."""

    def call_all_submodules(model: OvSGTR) -> None:
        side = 8 * int(np.ceil(np.sqrt(config.detector.num_queries)))
        image = PaddedImage(jnp.zeros((side, side, 3), jnp.uint8), jnp.full(2, side), jnp.full(2, side))
        zero, mask = jnp.zeros(1, int), jnp.ones((1, 1), bool)
        prompt = Prompt(model.bert(zero, zero, zero), zero, zero, mask[0], mask, mask, zero, zero)
        output = model(image, prompt)
        nodes = model.label_embedding(zero)
        edge_features = model.edge_head.compute_features(nodes, nodes, output.relations[-1])
        model.edge_head.compute_logits(edge_features, output.text, zero, zero)

    return dict(OvSGTR(config).init(key, method=call_all_submodules)["params"])


@functools.cache  # Tracing the model takes about a second.
def get_ovsgtr_shapes(config: OvSGTRConfig) -> Params:
    """Returns the shape and dtype of each parameter for `config`. The result is cached: do not mutate it."""
    return jax.eval_shape(lambda: init_ovsgtr_params(config, jax.random.key(0)))
