"""OWL-ViT or OWLv2, of any size, as a `Detector`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, UInt8

from ovsgg_jax.compilation import LazyJit, lazy_jit
from ovsgg_jax.detectors.base import MAX_INPUT_BOXES, ClassScores, DetectorOptions
from ovsgg_jax.detectors.class_expansion import expand_class_names
from ovsgg_jax.detectors.export_spec import ExportSpec
from ovsgg_jax.detectors.feature_cache import get_or_compute_proposals
from ovsgg_jax.detectors.owlvit_output import ClassExpansion, OwlViTDetectorOutput, OwlViTPrompt
from ovsgg_jax.detectors.square_padding import remove_padding, resize_and_pad
from ovsgg_jax.detectors.tiling import merge_batched_tiles, merge_tiles
from ovsgg_jax.export.runtime.geometry import compute_tile_boxes, convert_to_pixel_box
from ovsgg_jax.export.runtime.preprocessing import PaddedSquarePreprocessing, SquarePreprocessing
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.owlvit import Owlv2Config, OwlViT, OwlViTOutput
from ovsgg_jax.ops.devices import pad_rows, replicate_on_devices
from ovsgg_jax.ops.padding import round_up
from ovsgg_jax.weights.dual_encoder import tokenize_text
from ovsgg_jax.weights.owlvit import OwlViTEncoder, format_object_prompt, load_owlvit

# Class lists are padded to multiples of these, so that most changes of vocabulary need no recompilation.
_SHARED_CLASS_MULTIPLE = 512
_PER_IMAGE_CLASS_MULTIPLE = 32


class OwlViTInputs(NamedTuple):
    """An image resized to a square, or one such square for each tile of a panorama."""

    tiles: tuple[UInt8[np.ndarray, "*batch size size 3"], ...]
    tile_boxes: Float[np.ndarray, "*batch tiles 4"] | None = None  # normalized xyxy; None if not tiled
    tile_aspect_ratio: Float[np.ndarray, "*batch"] | None = None  # before padding; None if not padded


class OwlViTDetector:
    """OWL-ViT or OWLv2.

    The weights are loaded on first use, since a relation scorer that gets input boxes may never need them.
    `Detector` documents the methods.

    Args:
        source: A name on the Hugging Face hub, or a directory in the format of transformers.
        dtype: The dtype of the image encoder's matrix multiplications.
        options: The tiling, caching and class expansion options.
        encoder: The weights at `source`, if the caller has already loaded them.
    """

    max_boxes = MAX_INPUT_BOXES

    def __init__(
        self,
        source: str,
        dtype: DTypeLike,
        options: DetectorOptions | None = None,
        encoder: OwlViTEncoder | None = None,
    ) -> None:
        self._source = source
        self._preloaded_encoder = encoder
        self._dtype = dtype
        self._options = options or DetectorOptions()
        self._get_prompt = functools.lru_cache(maxsize=16)(self._build_shared_prompt)

    @functools.cached_property
    def encoder(self) -> OwlViTEncoder:
        """The config, weights and tokenizer."""
        return self._preloaded_encoder or load_owlvit(self._source)

    @property
    def checksum(self) -> str:
        return self.encoder.image_checksum

    @property
    def fingerprint_parts(self) -> str:
        return self._source

    def embed_texts(self, texts: Sequence[str]) -> Float[np.ndarray, "texts embed_dim"]:
        """Returns the unit-length embeddings of `texts`."""
        return self.encoder.embed_texts(texts)

    def check_class_name(self, name: str) -> None:
        self.encoder.tokenize_name(format_object_prompt(name))

    def encode_classes(self, names: tuple[str, ...]) -> OwlViTPrompt:
        return self._get_prompt(names)

    def preprocess_image(self, image: PIL.Image.Image) -> OwlViTInputs:
        tile_boxes = compute_tile_boxes(image.height, image.width) if self._options.tile_panoramas else None
        tiles, aspect_ratio = [image], np.array(image.width / image.height, np.float32)
        if tile_boxes is not None:
            tiles = [image.crop(convert_to_pixel_box(box, image.height, image.width)) for box in tile_boxes]
            aspect_ratio = _compute_tile_aspect_ratio(aspect_ratio, tile_boxes)
        if not self._pads_images:
            return OwlViTInputs(tuple(map(self.encoder.resize_image, tiles)), tile_boxes)
        side = self.encoder.config.image.image_size
        return OwlViTInputs(tuple(resize_and_pad(tile, side) for tile in tiles), tile_boxes, aspect_ratio)

    def run_batch(self, inputs: OwlViTInputs, prompt: OwlViTPrompt | None = None) -> OwlViTDetectorOutput:
        """Runs the detector on the stacked `inputs`. The image encoder does not read `prompt`."""
        tile_outputs = list(map(self._get_proposals, inputs.tiles))
        if inputs.tile_aspect_ratio is not None:
            tile_outputs = [remove_padding(output, inputs.tile_aspect_ratio) for output in tile_outputs]
        if inputs.tile_boxes is None:
            return OwlViTDetectorOutput(tile_outputs[0])
        return OwlViTDetectorOutput(merge_batched_tiles(tile_outputs, inputs.tile_boxes))

    def precompute_class_embeddings(self, names: Sequence[str]) -> None:
        self._embed_classes(names)  # The encoder memoizes its embeddings.

    def build_scoring_inputs(
        self, image: PIL.Image.Image, names: tuple[str, ...]
    ) -> tuple[OwlViTInputs, OwlViTPrompt]:
        prompt = OwlViTPrompt(*pad_rows(self._embed_classes(names), _PER_IMAGE_CLASS_MULTIPLE))
        return self.preprocess_image(image), prompt

    def score_classes(self, batch: tuple[OwlViTInputs, OwlViTPrompt]) -> ClassScores:
        inputs, prompts = batch
        return _compute_batch_class_scores(self.run_batch(inputs), prompts)

    def build_export_spec(self, prompt: OwlViTPrompt, postprocess: Partial) -> ExportSpec:
        def run(params: Params, prompt: OwlViTPrompt, postprocess: Callable[..., Any], *inputs: Array) -> Any:
            tiles, tile_boxes, aspect_ratio = inputs
            # One tile at a time, as in `run_batch`: a matrix multiplication's rounding depends on its size.
            outputs = jax.lax.map(lambda tile: self._compute_proposals(params, tile[None]), tiles)
            # The barrier keeps the compiler from skipping the rounding to float16.
            outputs = jax.lax.optimization_barrier(jax.tree.map(lambda array: array[:, 0], outputs))
            if self._pads_images:
                outputs = remove_padding(outputs, _compute_tile_aspect_ratio(aspect_ratio, tile_boxes))
            return postprocess(OwlViTDetectorOutput(merge_tiles(outputs, tile_boxes)), prompt, aspect_ratio)

        preprocessing_class = PaddedSquarePreprocessing if self._pads_images else SquarePreprocessing
        preprocessing = preprocessing_class(
            self.encoder.config.image.image_size, self._options.tile_panoramas
        )
        return ExportSpec(preprocessing, Partial(run, self.encoder.image_params, prompt, postprocess))

    @property
    def _pads_images(self) -> bool:
        return isinstance(self.encoder.config, Owlv2Config)

    @functools.cached_property
    def _device_params(self) -> Params:
        return replicate_on_devices(self.encoder.image_params)

    def _embed_classes(self, names: Sequence[str]) -> Float[np.ndarray, "classes embed_dim"]:
        return self.embed_texts(list(map(format_object_prompt, names)))

    def _build_shared_prompt(self, names: tuple[str, ...]) -> OwlViTPrompt:
        embeddings, valid_mask = pad_rows(self._embed_classes(names), _SHARED_CLASS_MULTIPLE)
        expansion = self._build_expansion(names, len(embeddings)) if self._options.expand_classes else None
        return jax.device_put(OwlViTPrompt(embeddings, valid_mask, expansion, self._options.calibration))

    def _build_expansion(self, names: tuple[str, ...], padded_class_count: int) -> ClassExpansion:
        tokenizer, max_length = self.encoder.tokenizer, self.encoder.config.text.max_length
        queries = [
            (class_index, text)
            for class_index, additional_names in enumerate(expand_class_names(names))
            for text in map(format_object_prompt, additional_names)
            if len(tokenize_text(tokenizer, text)) <= max_length  # Only the user's own names raise an error.
        ]
        # An empty list is padded too, so that it shares a compilation with the others.
        padding = round_up(max(len(queries), 1), _SHARED_CLASS_MULTIPLE) - len(queries)
        embeddings = np.pad(self.embed_texts([text for _, text in queries]), [(0, padding), (0, 0)])
        class_indices = [class_index for class_index, _ in queries] + [padded_class_count] * padding
        return ClassExpansion(jnp.asarray(embeddings), jnp.asarray(np.array(class_indices, np.int32)))

    def _get_proposals(self, pixels: UInt8[np.ndarray, "batch size size 3"]) -> OwlViTOutput:
        def compute_batch() -> OwlViTOutput:
            return self._compute_proposals(self._device_params, pixels)

        if not self._options.cache_features:
            return compute_batch()
        feature_suffix = "" if self._options.float16_features else "-float32-features"
        model_key = f"{self.checksum}-{jnp.dtype(self._dtype).name}{feature_suffix}"
        return get_or_compute_proposals(model_key, np.asarray(pixels), compute_batch)

    def _compute_proposals(self, params: Params, pixels: ArrayLike) -> OwlViTOutput:
        proposals = run_owlvit(OwlViT(self.encoder.config, self._dtype), params, pixels)
        return _cast_features_to_float16(proposals) if self._options.float16_features else proposals


def _compute_tile_aspect_ratio[ArrayType: (Array, np.ndarray)](
    aspect_ratio: ArrayType, tile_boxes: ArrayType
) -> ArrayType:
    """Returns the aspect ratio that all `tile_boxes` (tiles, 4) have in an image of `aspect_ratio`."""
    width, height = tile_boxes[0, 2:] - tile_boxes[0, :2]
    return aspect_ratio * width / height


@lazy_jit(static_argnums=[0], prefers_eigen=True)
def run_owlvit(network: OwlViT, params: Params, pixels: UInt8[Array, "batch size size 3"]) -> OwlViTOutput:
    """Applies `network` with `params` to each image in `pixels`."""
    return jax.vmap(functools.partial(network.apply, {"params": params}))(pixels)  # type: ignore[return-value]


_compute_batch_class_scores = LazyJit(jax.vmap(OwlViTDetectorOutput.compute_class_scores))


@jax.jit
def _cast_features_to_float16(proposals: OwlViTOutput) -> OwlViTOutput:
    """Casts `features` and `embeddings`. Later matmuls have a float32 operand, so they run in float32."""
    return dataclasses.replace(
        proposals,
        features=proposals.features.astype(jnp.float16),
        embeddings=proposals.embeddings.astype(jnp.float16),
    )
