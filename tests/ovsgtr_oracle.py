"""The inputs and recorded outputs of the official OvSGTR implementation, in this project's types.

A case is a named batch of images and vocabularies in cases.json. A variant is a key of `CONFIGS`: a backbone
(Swin-T or Swin-B) and a predicate classifier. `PaddedImage` defines the extent.
"""

import functools
import json
from pathlib import Path

import jax
import numpy as np

from ovsgg_jax.datasets.targets import build_edge_matrix, stack_trees
from ovsgg_jax.datasets.targets import build_targets as build_target_arrays
from ovsgg_jax.graphs import Node, Relation, SceneGraph
from ovsgg_jax.models.edge_head import EdgeConfig
from ovsgg_jax.models.inputs import PaddedImage
from ovsgg_jax.models.ovsgtr import OvSGTR, OvSGTRConfig, get_ovsgtr_shapes
from ovsgg_jax.models.swin import SWIN_B
from ovsgg_jax.weights.conversion import convert_state_dict
from ovsgg_jax.weights.official_key_map import IGNORED_KEYS, build_key_map
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel
from tests.oracles.ovsgtr import weights

ORACLE_DIRECTORY = Path(weights.__file__).parent
CASES = json.loads((ORACLE_DIRECTORY / "cases.json").read_text())
CONFIGS = {
    "swint_open": OvSGTRConfig(),
    "swint_closed": OvSGTRConfig(edges=EdgeConfig("frequency")),
    "swint_ovd": OvSGTRConfig(edges=EdgeConfig("classifier")),
    "swinb_open": OvSGTRConfig(swin=SWIN_B),
}
CAPTURED_MODULES = {"patch_norm", "swin", "pyramid", "fusion", "text", "encoder", "layers"}
ACTIVATION_TOLERANCE = 1e-4
BOX_TOLERANCE = 1e-5
PIXEL_TOLERANCE = 5e-3
SCORE_TOLERANCE = 1e-5
LOSS_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = 2e-3


def load_recorded_arrays(file_stem, prefix=""):
    """Returns the arrays in `file_stem`.npz whose names start with `prefix`, with the prefix removed."""
    with np.load(ORACLE_DIRECTORY / f"{file_stem}.npz") as arrays:
        return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def assert_close(actual, expected, tolerance):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def convert_variant(state_dict, variant):
    shapes = get_ovsgtr_shapes(CONFIGS[variant])
    return convert_state_dict(state_dict, build_key_map(), shapes, IGNORED_KEYS, variant)


def build_oracle_model(variant, seed=0):
    """Returns `variant` with the synthetic weights that produced the recorded outputs."""
    return _build_cached_model(variant, seed)  # `lru_cache` distinguishes an omitted `seed` from 0.


@functools.lru_cache(maxsize=4)
def _build_cached_model(variant, seed):
    params = convert_variant(weights.state_dict(variant, seed), variant)
    return OvSGTRModel(CONFIGS[variant], jax.device_put(params))


def build_padded_image(name, height, width, extent, shape):
    """Pads the image `name` to `shape` with noise, so that any dependence on the padding changes results."""
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    pixels[:height, :width] = weights.image(name, height, width)
    return PaddedImage(pixels, np.array([height, width]), np.array(extent))


def build_images(case, shape=None):
    """Returns the batch of `case`, with the official padding as its extent, in arrays of `shape`."""
    entries = CASES[case]["images"]
    extent = np.max([entry[1:] for entry in entries], axis=0)
    return stack_trees([build_padded_image(*entry, extent, shape or extent) for entry in entries])


def build_prompts(case, model):
    vocabularies = zip(CASES[case]["objects"], CASES[case]["predicates"], strict=True)
    return stack_trees([model.build_prompt(objects, predicates) for objects, predicates in vocabularies])


def build_targets(name, case, capacity=12):
    """Returns the batched boxes and edge matrices of the target `name`, for the vocabulary of `case`."""
    objects, predicates = tuple(CASES[case]["objects"][0]), tuple(CASES[case]["predicates"][0])

    def convert_target(target):
        nodes = [
            Node(name, (x - w / 2, y - h / 2, x + w / 2, y + h / 2))
            for name, (x, y, w, h) in zip(target["names"], target["boxes"], strict=True)
        ]
        edges = [
            Relation(subject, predicate, object_) for subject, object_, predicate in target.get("edges", ())
        ]
        graph = SceneGraph(None, 1, 1, nodes, edges)
        return build_target_arrays(graph, objects, capacity), build_edge_matrix(graph, predicates, capacity)

    return stack_trees([convert_target(target) for target in CASES["targets"][name]])


@functools.partial(jax.jit, static_argnums=0)
def run_forward(config, params, images, prompts):
    """Returns the outputs for a batch, and the intermediates of `project_text` and `CAPTURED_MODULES`."""

    def should_capture(module, method):
        return method == "project_text" or (module.name in CAPTURED_MODULES and method == "__call__")

    def apply_model(image, prompt):
        output, state = OvSGTR(config).apply(
            {"params": params}, image, prompt, capture_intermediates=should_capture
        )
        return output, state["intermediates"]

    return jax.vmap(apply_model)(images, prompts)


@functools.cache
def compute_forward_pass(case, variant, seed):
    """Returns the result of `run_forward` for `case`. The model, loss and predictor tests share it."""
    model = build_oracle_model(variant, seed)
    return run_forward(model.config, model.params, build_images(case), build_prompts(case, model))


def compute_outputs(case, variant="swint_open", seed=0):
    return compute_forward_pass(case, variant, seed)[0]
