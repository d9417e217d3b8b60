"""A small random OvSGTR in which every parameter affects the output."""

import dataclasses
import functools

import jax
import numpy as np

from ovsgg_jax.methods.ovsgtr.model_sizes import MODEL_SIZES
from ovsgg_jax.models.ovsgtr import get_ovsgtr_shapes
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel

OBJECTS, PREDICATES = ("dog", "t-shirt", "St. Bernard"), ("on", "in front of")


@functools.cache
def build_random_model(relation_queries=1, kind="text", seed=0):
    config = MODEL_SIZES["tiny"]
    edges = dataclasses.replace(
        config.edges, kind=kind, num_objects=len(OBJECTS), num_predicates=len(PREDICATES)
    )
    detector = dataclasses.replace(config.detector, relation_queries=relation_queries)
    config = dataclasses.replace(config, detector=detector, edges=edges)
    rng = np.random.default_rng(seed)

    def sample_param(path, leaf):
        noise, name = rng.standard_normal(leaf.shape, np.float32), path[-1].key
        if name == "kernel":
            return noise * leaf.shape[-2] ** -0.5
        return 0.4 + noise / 10 if name == "scale" else noise / 10

    params = jax.tree.map_with_path(sample_param, get_ovsgtr_shapes(config))
    return OvSGTRModel(config, params, objects=OBJECTS, predicates=PREDICATES, short_side=64, long_side=96)
