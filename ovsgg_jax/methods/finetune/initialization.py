"""Loads the visual scorer to fine-tune, and initializes a head that approximates its scores.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
Actions are the predicates that have a binary classifier, such as "holding".
"""

from collections.abc import Sequence

import jax
import numpy as np

from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.language.predicates import Phrase
from ovsgg_jax.language.trigram_encoder import TRIGRAM_ENCODER
from ovsgg_jax.methods.layout.recipe import build_random_layout
from ovsgg_jax.methods.ovsgtr_owlvit.model import EdgeHeadModel
from ovsgg_jax.methods.visual.model import VisualModel
from ovsgg_jax.methods.visual.network import PredicateRows, VisualConfig, get_visual_shapes
from ovsgg_jax.models.layers import Params
from ovsgg_jax.weights.dinov2 import load_dinov2
from ovsgg_jax.weights.dual_encoder_random import RANDOM_OWLVIT, build_random_params
from ovsgg_jax.weights.hub import resolve_model


def load_initial_model(source: str) -> VisualModel:
    """Returns the visual scorer at `source`, or a random one for "". Raises InputError for another model."""
    if not source:
        return _build_random_model()
    model = resolve_model(source)
    remedy = "use a visual scorer"
    if isinstance(model, EdgeHeadModel):
        remedy = "to train it further, replace --config=finetune with --config=ovsgtr_owlvit"
    return model.require_class(VisualModel, source, remedy)


def build_initial_params(model: VisualModel, predicates: Sequence[str]) -> Params:
    """Returns the parameters that fine-tuning adds to a visual scorer, with shapes `get_finetuned_shapes`.

    A predicate that `model` scores with an action classifier starts from that classifier, and any other from
    its layout score. If `model` is already fine-tuned, its head is the initial one.

    Args:
        model: The initial model.
        predicates: The predicates to fine-tune, one for each classifier.
    """
    embed_texts = OwlViTDetector(model.layout.text_encoder, np.float32).embed_texts
    matrix = (model.get_untuned_model() or model).encode_predicates(predicates, embed_texts)
    rows = PredicateRows.split_matrix(matrix, model.config.num_actions)  # type: ignore[arg-type]
    layout_rows = np.array(rows.layout)  # each predicate's embedding, log prior and passive flag
    layout_weights = np.array(rows.confidence * (1 - rows.actions.sum(axis=1)))

    branch = dict(model.params["branch"])
    branch["relatedness_head"] = jax.tree.map(np.zeros_like, branch["relatedness_head"])
    classifiers = {name: array @ rows.actions.T for name, array in branch["action_head"].items()}
    if model.is_fine_tuned:
        head = model.params["finetuned_head"]
        branch = dict(head["branch"])
        # The action classifiers read the hidden units of the frozen branch, which have since changed.
        classifiers, layout_weights = jax.tree.map(np.zeros_like, classifiers), np.array(rows.confidence)
        for index, (one_based_index, is_inverse) in enumerate(model.match_classifiers(predicates)):
            if one_based_index:  # 0 means that `model` has no classifier for this predicate.
                for name, array in classifiers.items():
                    array[..., index] = branch["action_head"][name][..., one_based_index - 1]
                layout_weights[index] = head["layout_weights"][one_based_index - 1]
                layout_rows[index] = model.params["finetuned_layout_rows"][one_based_index - 1]
                layout_rows[index, -1] = layout_rows[index, -1] != is_inverse
    return {
        "finetuned_head": {"branch": branch | {"action_head": classifiers}, "layout_weights": layout_weights},
        "finetuned_layout_rows": layout_rows,
        "finetuned_action_weights": np.array(rows.actions),
    }


def _build_random_model() -> VisualModel:
    """Returns a small untrained visual scorer, which needs no download."""
    layout, encoder = build_random_layout(), load_dinov2(RANDOM_OWLVIT)
    config = VisualConfig(
        layout.config,
        image_dim=encoder.config.transformer.embed_dim,
        num_actions=1,
        region_dim=16,
        hidden_dim=64,
        correction_weight=1.0,
        action_weight=1.0,
        action_scale=1.0,
    )
    return VisualModel(
        config,
        build_random_params(get_visual_shapes(config)),
        objects=layout.objects,
        predicates=layout.predicates,
        layout_vocabulary=layout.vocabulary,
        actions=(Phrase("holding", ""),),
        image_encoder=RANDOM_OWLVIT,
        image_encoder_checksum=encoder.checksum,
        sentence_encoder=TRIGRAM_ENCODER,
        detector=RANDOM_OWLVIT,
    )
