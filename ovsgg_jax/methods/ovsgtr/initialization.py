"""The initial parameters of the student and the teacher.

The edge head is OvSGTR's relation classifier.
"""

from collections.abc import Sequence

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import SceneGraph, normalize_name
from ovsgg_jax.methods.ovsgtr.frequency_bias import compute_frequency_bias
from ovsgg_jax.methods.ovsgtr.initial_weights import InitialOvSGTRWeights
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTRConfig, get_ovsgtr_shapes, init_ovsgtr_params
from ovsgg_jax.training.sharding import gather_tree, infer_shardings
from ovsgg_jax.training.vocabulary import Vocabulary
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel, load_bert_tokenizer

_CLASS_SPECIFIC_MODULES = ("classifier", "frequency_bias")
_FREQUENCY_BIAS_PATH = ("edge_head", "frequency_bias", "embedding")


def initialize_student(
    initial_weights: InitialOvSGTRWeights | None,
    config: OvSGTRConfig,
    vocabulary: Vocabulary,
    graphs: Sequence[SceneGraph],
    seed: int,
    mesh: Mesh,
) -> OvSGTRModel:
    """Returns a model with the parameters of `initial_weights`, and random values for missing ones.

    Args:
        initial_weights: None means random weights. A closed-set head is reused only for the same classes.
        config: The architecture.
        vocabulary: The model's classes.
        graphs: The training annotations, from which a new frequency bias is counted.
        seed: The seed of the random parameters.
        mesh: The devices on which they are created.
    """
    params = {} if initial_weights is None else flatten_dict(initial_weights.params)
    if initial_weights is not None and config.edges.kind != "text":
        if _have_same_classes((initial_weights.objects, initial_weights.predicates), vocabulary):
            # The head's rows and columns are in this order.
            vocabulary = initial_weights.objects, initial_weights.predicates
        else:
            params = {path: value for path, value in params.items() if path[1] not in _CLASS_SPECIFIC_MODULES}
    if config.edges.kind == "frequency" and _FREQUENCY_BIAS_PATH not in params:
        params[_FREQUENCY_BIAS_PATH] = compute_frequency_bias(graphs, *vocabulary)

    shapes = flatten_dict(get_ovsgtr_shapes(config))
    if missing_paths := shapes.keys() - params.keys():

        def initialize_missing_params() -> Params:
            random_params = flatten_dict(init_ovsgtr_params(config, jax.random.key(seed)))
            return {path: value for path, value in random_params.items() if path in missing_paths}

        shardings = infer_shardings({path: shapes[path] for path in missing_paths}, mesh)
        params |= jax.jit(initialize_missing_params, out_shardings=shardings)()
    tokenizer = load_bert_tokenizer() if initial_weights is None else initial_weights.tokenizer
    objects, predicates = vocabulary
    return OvSGTRModel(
        config, unflatten_dict(params), tokenizer=tokenizer, objects=objects, predicates=predicates
    )


def check_teacher(teacher: InitialOvSGTRWeights | None, source: str) -> None:
    """Raises InputError unless `teacher`, which was loaded from `source`, has a trained edge head."""
    if teacher is None or not teacher.has_trained_edge_head:
        raise InputError(
            f"the teacher, {source or 'a model of random weights'}, has no trained edge head of the "
            "student's kind, so its distillation targets would be noise. Set --config.teacher=MODEL to a "
            "pre-trained OvSGTR, or set --config.loss.distillation=none"
        )


def select_teacher_params(teacher: InitialOvSGTRWeights, student: OvSGTRModel) -> Params:
    """Returns the parameters of `teacher`, without each frozen encoder that equals the one of `student`.

    Such an encoder is then stored and run only once.
    """

    def is_shared_encoder(module_name: str) -> bool:
        if module_name not in ("swin", "bert"):
            return False
        student_params = gather_tree(student.params[module_name])
        return jax.tree.all(jax.tree.map(np.array_equal, teacher.params[module_name], student_params))

    return {name: params for name, params in teacher.params.items() if not is_shared_encoder(name)}


def _have_same_classes(vocabulary_a: Vocabulary, vocabulary_b: Vocabulary) -> bool:
    return all(
        set(map(normalize_name, names_a)) == set(map(normalize_name, names_b))
        for names_a, names_b in zip(vocabulary_a, vocabulary_b, strict=True)
    )
