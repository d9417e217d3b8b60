"""Cross-validates the default model's triplet filter, a logistic regression, on model-labelled triplets.

python -m benchmarks.triplet_filter [--save]

triplet_filter_labels.csv has the default model's predictions for COCO images, with their scores and labels.
"""

import argparse
import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from ovsgg_jax.methods.visual.calibration import fit_logistic_regression
from ovsgg_jax.methods.visual.model import VisualModel
from ovsgg_jax.methods.visual.triplet_filter import WEIGHTS_FILE, compute_triplet_features, is_likely_true
from ovsgg_jax.methods.visual.verifier import match_verified_classes
from ovsgg_jax.weights.hub import load_packaged_model

_LABELS_PATH = Path(__file__).with_name("triplet_filter_labels.csv")
_L2_PENALTY = 4.0
_FOLD_COUNT = 5
_DECIMAL_COUNT = 3


class LabelledTriplets(NamedTuple):
    """The regression's inputs and labels."""

    # The columns of `compute_triplet_features`, each class's count, the one-hot predicate, and the count of
    # classes whose detections `methods.visual.verifier` rescores.
    features: Float[np.ndarray, "triplets features"]
    is_action: Bool[np.ndarray, "triplets"]
    is_true: Bool[np.ndarray, "triplets"]
    image_ids: Int[np.ndarray, "triplets"]


def read_labelled_triplets(model: VisualModel) -> LabelledTriplets:
    """Reads the labelled triplets, with a column of features for each default class of `model`."""
    with _LABELS_PATH.open(encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    columns = dict(zip(header, np.array(rows).T, strict=True))

    def encode_one_hot(column: str, names: Sequence[str]) -> np.ndarray:
        return (columns[column][:, None] == np.array(names)).astype(float)

    is_action = (columns["subject"] == "person") & np.isin(columns["predicate"], _list_actions(model))
    scores = jnp.array(
        [columns[f"{role}_score"].astype(float) for role in ("subject", "object", "predicate")]
    )
    class_counts = encode_one_hot("subject", model.objects) + encode_one_hot("object", model.objects)
    features = [
        compute_triplet_features(scores[:2], scores[2], jnp.array(is_action)),
        class_counts,
        encode_one_hot("predicate", model.predicates),
        class_counts @ _find_verified_classes(model),
    ]
    is_true, image_ids = columns["is_true"] == "1", columns["coco_image_id"].astype(int)
    return LabelledTriplets(np.column_stack(features), is_action, is_true, image_ids)


def fit_filter_weights(model: VisualModel, triplets: LabelledTriplets) -> dict[str, Any]:
    """Returns the contents of `WEIGHTS_FILE` for the default classes of `model`, fitted to `triplets`."""
    weights = fit_logistic_regression(triplets.features, triplets.is_true, _L2_PENALTY).astype(float)
    split_indices = -len(model.objects) - len(model.predicates) - 1, -len(model.predicates) - 1, -1
    feature_weights, class_biases, predicate_biases, verified_bias = np.split(weights, split_indices)
    class_biases += verified_bias * _find_verified_classes(model)
    return {
        "feature_weights": feature_weights.round(_DECIMAL_COUNT).tolist(),
        "actions": _list_actions(model),
        "class_biases": dict(zip(model.objects, class_biases.round(_DECIMAL_COUNT).tolist(), strict=True)),
        "predicate_biases": dict(
            zip(model.predicates, predicate_biases.round(_DECIMAL_COUNT).tolist(), strict=True)
        ),
    }


def cross_validate_filter(triplets: LabelledTriplets) -> Bool[np.ndarray, "triplets"]:
    """Returns whether a filter that was fitted on other images keeps each of `triplets`."""
    folds, logits = triplets.image_ids % _FOLD_COUNT, np.zeros(len(triplets.is_true))
    for fold in range(_FOLD_COUNT):
        is_train = folds != fold
        weights = fit_logistic_regression(
            triplets.features[is_train], triplets.is_true[is_train], _L2_PENALTY
        )
        logits[~is_train] = triplets.features[~is_train] @ weights
    return np.asarray(is_likely_true(jnp.array(logits), jnp.array(triplets.is_action)))


def _list_actions(model: VisualModel) -> list[str]:
    """Returns the default predicates of `model` that have an action classifier."""
    resolved_predicates = model.resolver.resolve_predicates(model.predicates)
    return [
        name
        for name, resolved in zip(model.predicates, resolved_predicates, strict=True)
        if not resolved.weights.keys().isdisjoint(model.actions)
    ]


def _find_verified_classes(model: VisualModel) -> Bool[np.ndarray, "classes"]:
    return np.any(match_verified_classes(model.objects, model.config.verified_classes), axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--save", action="store_true", help="replace the packaged weights of the filter")
    arguments = parser.parse_args()
    model = cast(VisualModel, load_packaged_model("visual"))
    triplets = read_labelled_triplets(model)
    is_kept = cross_validate_filter(triplets)
    for title, mask in {"kept": is_kept, "removed": ~is_kept}.items():
        print(f"{title}: {mask.sum()} triplets, of which {triplets.is_true[mask].mean():.1%} are true")
    if arguments.save:
        Path(str(WEIGHTS_FILE)).write_text(json.dumps(fit_filter_weights(model, triplets), indent=1) + "\n")


if __name__ == "__main__":
    main()
