"""OvSGTR's prediction and OvD+R training step, traced on abstract arrays, so that no device is needed.

OvD+R is OvSGTR's setting with novel objects and novel predicates.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ovsgg_jax.detectors.grounding_dino import run_grounding_dino
from ovsgg_jax.methods.ovsgtr.config import build_base_config
from ovsgg_jax.methods.ovsgtr.data.batches import DetectionExample
from ovsgg_jax.methods.ovsgtr.losses.config import LossConfig
from ovsgg_jax.methods.ovsgtr.losses.objective import OvSGTRConstants, OvSGTRObjective, TeacherConstants
from ovsgg_jax.methods.ovsgtr.optimizer import build_ovsgtr_optimizer
from ovsgg_jax.methods.ovsgtr.predictor import rank_batch_relations
from ovsgg_jax.models.inputs import PaddedImage, Prompt, Targets
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTR, get_ovsgtr_shapes
from ovsgg_jax.training.gradient_accumulation import make_accumulating_grad_fn
from ovsgg_jax.training.sharding import BATCH_SPEC
from ovsgg_jax.training.step import build_abstract_train_state, build_abstract_tree, jit_train_step

IMAGES_PER_DEVICE = 4  # in training
_MAX_BOX_COUNT, _MAX_PAIR_COUNT, _RANKED_PAIR_COUNT = 100, 256, 200


class PromptSize(NamedTuple):
    """The lengths of a prompt's axes after padding."""

    token_count: int
    object_count: int
    predicate_count: int


VG150_PROMPT, VG150_BASE_PROMPT = PromptSize(448, 160, 64), PromptSize(320, 128, 64)


def trace_training_step(model: OvSGTR, image_size: tuple[int, int], mesh: Mesh) -> jax.stages.Traced:
    """Traces the step of `model` on `mesh` for images of `image_size` (height, width).

    The step uses a frozen teacher with the paper's feature distillation loss, and VG150's base classes.
    """
    optimizer = build_ovsgtr_optimizer(build_base_config("ovdr", "swint").optimizer, 1000)
    shapes, prompt = get_ovsgtr_shapes(model.config), _build_prompt(model, VG150_BASE_PROMPT)
    trainable_shapes = {
        name: shapes[name] for name in sorted(shapes.keys() - {"swin", "bert", "label_embedding"})
    }

    def build_batch_array(dtype: Any, *shape: int) -> Any:
        batch_size = IMAGES_PER_DEVICE * mesh.size
        return jax.ShapeDtypeStruct((batch_size, *shape), dtype, sharding=NamedSharding(mesh, BATCH_SPEC))

    sizes = build_batch_array(np.int32, 2)
    batch = DetectionExample(
        PaddedImage(build_batch_array(np.uint8, *image_size, 3), sizes, sizes),
        Targets(
            build_batch_array(np.float32, _MAX_BOX_COUNT, 4),
            build_batch_array(np.int32, _MAX_BOX_COUNT),
            build_batch_array(np.int32),
        ),
        build_batch_array(np.int32, _MAX_BOX_COUNT, _MAX_BOX_COUNT),
    )
    constants = build_abstract_tree(
        OvSGTRConstants({"swin": shapes["swin"]}, prompt, TeacherConstants(trainable_shapes, prompt)), mesh
    )
    objective = OvSGTRObjective(model, LossConfig(distillation="features"), _MAX_PAIR_COUNT)
    make_grad_fn = functools.partial(make_accumulating_grad_fn, mesh=mesh, microbatch_count=1)
    step = jit_train_step(objective, optimizer, mesh, make_grad_fn)
    seed = build_abstract_tree(_build_abstract_array(np.uint32, 2), mesh)
    return step.trace(build_abstract_train_state(trainable_shapes, optimizer, mesh), constants, batch, seed)


def trace_prediction(model: OvSGTR, image_size: tuple[int, int], mesh: Mesh) -> jax.stages.Traced:
    """Traces `model` on `mesh` from one image of `image_size` to ranked pairs, with VG150's classes."""

    def predict_pairs(params: Params, images: PaddedImage, prompt: Prompt) -> Any:
        detector_outputs = run_grounding_dino(model, params, images, prompt)
        # The edge head is the relation classifier.
        return rank_batch_relations(
            model, params["edge_head"], detector_outputs, prompt, None, _RANKED_PAIR_COUNT, False
        )

    sizes = _build_abstract_array(np.int32, 1, 2)
    images = PaddedImage(_build_abstract_array(np.uint8, 1, *image_size, 3), sizes, sizes)
    arguments = get_ovsgtr_shapes(model.config), images, _build_prompt(model, VG150_PROMPT)
    with jax.default_matmul_precision("tensorfloat32"):
        return jax.jit(predict_pairs).trace(*build_abstract_tree(arguments, mesh))


def _build_abstract_array(dtype: Any, *shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def _build_prompt(model: OvSGTR, size: PromptSize) -> Prompt:
    return Prompt(
        features=_build_abstract_array(np.float32, size.token_count, model.config.bert.embed_dim),
        positions=_build_abstract_array(np.int32, size.token_count),
        phrase_ids=_build_abstract_array(np.int32, size.token_count),
        is_predicate=_build_abstract_array(bool, size.token_count),
        object_tokens=_build_abstract_array(bool, size.object_count, size.token_count),
        predicate_tokens=_build_abstract_array(bool, size.predicate_count, size.token_count),
        object_labels=_build_abstract_array(np.int32, size.object_count),
        predicate_labels=_build_abstract_array(np.int32, size.predicate_count),
    )
