"""Compares the embeddings of an image and its boxes with DPA-SGG's prompts, giving the branch scores.

`BranchScores` defines the branches: global (the full image), local (each box), name (each box against the
predicate's name alone) and layout (class names and boxes, without pixels).
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from ovsgg_jax.detectors.detections import Detections
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Names
from ovsgg_jax.inference.vocabulary import check_name_count
from ovsgg_jax.methods.dpa.model import DpaModel
from ovsgg_jax.methods.dpa.network import BranchScores
from ovsgg_jax.methods.dpa.prompt_builder import PromptBuilder
from ovsgg_jax.methods.dpa.region_encoder import RegionEmbeddings
from ovsgg_jax.methods.layout.model import LayoutModel
from ovsgg_jax.methods.layout.network import LayoutScorer
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.text_packing import TokenIds, pad_token_ids
from ovsgg_jax.weights.dual_encoder import DualEncoder, embed_token_ids

# The maximum size of the local prompts' embeddings, both in the in-memory cache and in an export.
_MAX_LOCAL_EMBEDDING_BYTES = 1 << 30


class PromptScorer:
    """Computes branch scores. A class's prompts are embedded lazily, when the class first occurs.

    Args:
        model: Supplies the learned prefixes and any name or layout branch.
        encoder: The model's dual encoder.
    """

    def __init__(self, model: DpaModel, encoder: DualEncoder) -> None:
        self._text_config = encoder.config.text
        self._prompt_builder = PromptBuilder(encoder, model.config.prefix_length)
        prefixes = np.reshape(model.params["prefixes"], (-1, model.config.embed_dim))
        self._text_params, self._prefixes = jax.device_put((encoder.params["text"], prefixes))
        self._local_cache = cachetools.LRUCache[tuple[str, Names], np.ndarray](
            _MAX_LOCAL_EMBEDDING_BYTES, lambda embeddings: embeddings.nbytes
        )
        self._local_cache_lock = threading.Lock()  # A predictor may be called from several threads.
        self._get_global_embeddings = functools.lru_cache(maxsize=16)(self._embed_global_prompts)
        self._layout_branch = None if model.layout is None else _LayoutBranch(model.layout)
        self._mean_embedding = model.params.get("mean_embedding")
        self._name_prompt_builder = PromptBuilder(encoder, prefix_length=0)
        self._get_name_branch = functools.lru_cache(maxsize=16)(self._build_name_branch)

    def check_vocabulary(self, objects: Names, predicates: Names) -> None:
        """Raises InputError if there are too many `predicates`, or a prompt with `objects` is too long."""
        check_name_count(predicates, "predicates")
        self._prompt_builder.check_prompt_length(objects, predicates)

    def embed_local_prompts(
        self, objects: Sequence[str], predicates: Names
    ) -> list[Float[np.ndarray, "2 predicates embed_dim"]]:
        """Returns, for each of `objects`, its prompts with `predicates` as the subject and as the object."""
        cache = self._local_cache
        with self._local_cache_lock:
            embeddings = {name: cache[name, predicates] for name in objects if (name, predicates) in cache}
            if missing_names := [name for name in dict.fromkeys(objects) if name not in embeddings]:
                rows = self._embed_prompts(
                    self._prompt_builder.build_local_prompts(missing_names, predicates)
                )
                rows = rows.reshape(len(missing_names), 2, len(predicates), -1)
                for name, row in zip(missing_names, rows, strict=True):
                    embeddings[name] = cache[name, predicates] = row.copy()  # A view would retain all rows.
        return [embeddings[name] for name in objects]

    def compute_branch_scores(
        self,
        embeddings: RegionEmbeddings,
        detections: Detections,
        aspect_ratio: float,
        objects: Names,
        predicates: Names,
    ) -> BranchScores:
        """Returns one image's scores from each branch.

        Args:
            embeddings: The embeddings of the image and of each valid detection.
            detections: NumPy arrays, with the valid detections first.
            aspect_ratio: The image's width divided by its height.
            objects: The object classes that `detections` indexes.
            predicates: The predicates to score.
        """
        names = [objects[index] for index in detections.class_indices[detections.valid_mask]]
        local_cosines: Any = np.zeros((len(detections.valid_mask), 2, len(predicates)), np.float32)
        for index, prompt_embeddings in enumerate(self.embed_local_prompts(names, predicates)):
            local_cosines[index] = prompt_embeddings @ embeddings[1 + index]
        layout_scores = None
        if self._layout_branch is not None:
            layout_scores = self._layout_branch.score_pairs(names, detections, aspect_ratio, predicates)
        global_cosines = self._get_global_embeddings(predicates) @ embeddings[0]
        name_cosines: Any = None
        if score_names := self._get_name_branch(predicates):
            name_cosines = np.resize(score_names(embeddings[1:]), (len(local_cosines), len(predicates)))
        return BranchScores(global_cosines, local_cosines, layout_scores, name_cosines)

    def build_export_function(self, objects: Names, predicates: Names) -> Partial:
        """Returns a traceable `compute_branch_scores` for fixed `objects` and `predicates`.

        Its arguments are the embeddings, the detections and the aspect ratio.

        Raises:
            InputError: If the prompts' embeddings would be too large.
        """
        byte_count = len(objects) * 2 * len(predicates) * self._text_config.projection_dim * 4
        if byte_count > _MAX_LOCAL_EMBEDDING_BYTES:
            raise InputError(
                f"the prompts for {len(objects):,} objects and {len(predicates):,} predicates take "
                f"{byte_count / 2**30:.1f} GiB, and the limit is {_MAX_LOCAL_EMBEDDING_BYTES / 2**30:.0f} "
                "GiB; use shorter lists"
            )
        score_layout = None
        if self._layout_branch is not None:
            score_layout = self._layout_branch.build_export_function(objects, predicates)
        global_embeddings = self._get_global_embeddings(predicates)
        local_embeddings = np.stack(self.embed_local_prompts(objects, predicates))
        score_names = self._get_name_branch(predicates)
        return Partial(
            _compute_exported_branch_scores, global_embeddings, local_embeddings, score_layout, score_names
        )

    def _build_name_branch(self, predicates: Names) -> Partial | None:
        """Returns the function from box embeddings to `BranchScores.name_cosines`, if the model has one."""
        if self._mean_embedding is None:
            return None
        name_embeddings = self._embed_prompts(self._name_prompt_builder.build_global_prompts(predicates))
        return Partial(_compute_name_cosines, np.asarray(self._mean_embedding), name_embeddings)

    def _embed_global_prompts(self, predicates: Names) -> Float[np.ndarray, "predicates embed_dim"]:
        return self._embed_prompts(self._prompt_builder.build_global_prompts(predicates))

    def _embed_prompts(self, prompts: Sequence[TokenIds]) -> Float[np.ndarray, "prompts embed_dim"]:
        return embed_token_ids(self._text_config, self._text_params, pad_token_ids(prompts), self._prefixes)


class _LayoutBranch:
    """A layout scorer (`methods.layout`) with memoized name embeddings."""

    def __init__(self, model: LayoutModel) -> None:
        embed_texts = OwlViTDetector(model.text_encoder, np.float32).embed_texts  # It loads on first use.
        self._network = LayoutScorer(model.config)
        self._params = jax.device_put(model.params)
        self._encode_object = functools.cache(lambda name: model.encode_objects([name], embed_texts)[0])
        self._encode_predicates = functools.lru_cache(maxsize=16)(
            lambda names: model.encode_predicates(names, embed_texts)
        )

    def score_pairs(
        self, names: Sequence[str], detections: Detections, aspect_ratio: float, predicates: Names
    ) -> Float[Array, "detections detections predicates"]:
        """Scores `predicates` for all pairs of `detections`, whose valid entries have the classes `names`."""
        name_dim = self._network.config.name_width
        name_embeddings = np.zeros((len(detections.valid_mask), name_dim), np.float32)
        for index, name in enumerate(names):
            name_embeddings[index] = self._encode_object(name)
        return _apply_layout_scorer(
            self._network,
            self._params,
            name_embeddings,
            detections.boxes_xyxy,
            np.float32(aspect_ratio),
            self._encode_predicates(predicates),
            np.ones(len(predicates), bool),
        )

    def build_export_function(self, objects: Names, predicates: Names) -> Partial:
        """Returns a traceable `score_pairs` of the detections and the aspect ratio."""

        def score_pairs(
            params: Params,
            object_embeddings: Float[Array, "objects name_dim"],
            predicate_embeddings: Float[Array, "predicates predicate_dim"],
            detections: Detections,
            aspect_ratio: Float[Array, ""],
        ) -> Float[Array, "detections detections predicates"]:
            return _apply_layout_scorer(
                self._network,
                params,
                object_embeddings[detections.class_indices],
                detections.boxes_xyxy,
                aspect_ratio,
                predicate_embeddings,
                jnp.ones(len(predicates), bool),
            )

        object_embeddings = np.stack(list(map(self._encode_object, objects)))
        return Partial(score_pairs, self._params, object_embeddings, self._encode_predicates(predicates))


@functools.partial(jax.jit, static_argnames="network")
def _apply_layout_scorer(
    network: LayoutScorer, params: Params, *inputs: ArrayLike
) -> Float[Array, "detections detections predicates"]:
    return network.apply({"params": params}, *inputs)  # type: ignore[return-value]


def _compute_name_cosines(
    mean_embedding: Float[Array, "embed_dim"],
    name_embeddings: Float[Array, "predicates embed_dim"],
    box_embeddings: Float[Array, "detections embed_dim"],
) -> Float[Array, "detections predicates"]:
    """Subtracts `mean_embedding` first, since that component would favor the same predicates on every box."""
    return (box_embeddings - mean_embedding) @ name_embeddings.T


def _compute_exported_branch_scores(
    global_embeddings: Float[Array, "predicates embed_dim"],
    local_embeddings: Float[Array, "objects 2 predicates embed_dim"],
    score_layout: Partial | None,
    score_names: Partial | None,
    embeddings: Float[Array, "1+detections embed_dim"],
    detections: Detections,
    aspect_ratio: Float[Array, ""],
) -> BranchScores:
    local_cosines = jax.vmap(jnp.matmul)(local_embeddings[detections.class_indices], embeddings[1:])
    layout_scores = None if score_layout is None else score_layout(detections, aspect_ratio)
    name_cosines = None if score_names is None else score_names(embeddings[1:])
    return BranchScores(global_embeddings @ embeddings[0], local_cosines, layout_scores, name_cosines)
