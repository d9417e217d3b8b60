"""The recipe that fine-tunes the visual scorer. It trains a head for the predicates of `data.train`.

The visual scorer, the default model, predicts relations from image features, class names and boxes. Actions
are the predicates that have a binary classifier, such as "holding". The untuned model is the visual scorer
without a fine-tuned head. The static state is the checkpointed data that is constant during a run.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from ovsgg_jax.detectors.loading import load_detector
from ovsgg_jax.detectors.owlvit import OwlViTDetector
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import normalize_name
from ovsgg_jax.methods.finetune.action_agreement import measure_action_agreement
from ovsgg_jax.methods.finetune.batches import FineTuneSampler
from ovsgg_jax.methods.finetune.initialization import build_initial_params, load_initial_model
from ovsgg_jax.methods.finetune.loss import FineTuneLoss
from ovsgg_jax.methods.visual.data import PredicateLabel, build_pair_table, iterate_image_tokens
from ovsgg_jax.methods.visual.finetuned_network import FineTunedHead, get_finetuned_shapes
from ovsgg_jax.methods.visual.model import VisualModel
from ovsgg_jax.models.layers import Params
from ovsgg_jax.storage.hashing import compute_checksum
from ovsgg_jax.training.batch_iterator import make_batch_iterator
from ovsgg_jax.training.checkpoints import StaticState
from ovsgg_jax.training.config import validate_common_config
from ovsgg_jax.training.config_checks import check_dropout_rates
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.loop import TrainingTask
from ovsgg_jax.training.optimizer import build_cosine_optimizer
from ovsgg_jax.training.recipe import InitialWeights, InputErrorCollector, Recipe
from ovsgg_jax.training.step import make_train_step
from ovsgg_jax.training.vocabulary import collect_vocabulary, exclude_names, rank_names_by_frequency
from ovsgg_jax.weights.dinov2 import Dinov2Encoder
from ovsgg_jax.weights.dual_encoder_loading import resolve_encoder_name

_MIN_RECOMMENDED_EPOCHS = 3
_AGREEMENT_BATCH_COUNT = 50


class _Resources(NamedTuple):
    initial_model: VisualModel  # the model of `config.start`
    image_encoder: Dinov2Encoder


class FineTuneRecipe(Recipe[_Resources, VisualModel]):
    """Trains a `FineTunedHead`. The visual scorer stays frozen, and scores all other predicates."""

    requires_images = True
    validation_task = "predcls"

    @classmethod
    def validate_config(cls, config: ConfigDict) -> None:
        validate_common_config(config, choices={}, minimums={"steps": 2, "loss.pairs_per_image": 1})
        check_dropout_rates(config, "model.dropout", "noise.dropout", "noise.images")

    @classmethod
    def load_resources(
        cls, config: ConfigDict, dataset: DatasetSplits | None, errors: InputErrorCollector
    ) -> _Resources | None:
        if dataset is None or errors.messages:  # Report invalid data without waiting for a download.
            return None
        if config.model.detector:  # Only the final evaluation runs the detector.
            with errors.collect_errors("model.detector"):
                load_detector(config.model.detector, np.float32)
        # `start` is the config key of the initial checkpoint.
        with errors.collect_errors("start"):
            model = load_initial_model(config.start)
            return _Resources(model, model.load_image_encoder())
        return None

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return build_cosine_optimizer(self.config.optimizer, self.config.steps)

    def initialize_params(self, initial_weights: InitialWeights[VisualModel]) -> tuple[Params, StaticState]:
        config, model = self.config, self.resources.initial_model
        if config.steps * config.batch_size < _MIN_RECOMMENDED_EPOCHS * len(self.training_graphs):
            print(f"The run is under {_MIN_RECOMMENDED_EPOCHS} epochs long; consider raising --config.steps")
        if dropped_predicates := exclude_names(model.finetuned_predicates, self._predicates):
            names = ", ".join(map(repr, dropped_predicates))
            print(f"Fine-tuned in {config.start}, but absent from data.train and so not retained: {names}")
        params = build_initial_params(model, self._predicates)
        trainable_params = params.pop("finetuned_head")
        return trainable_params, StaticState(params, {"start_checksum": self._start_checksum})

    def get_trainable_shapes(self) -> Params:
        config = self.resources.initial_model.config
        return get_finetuned_shapes(config, len(self._predicates))["finetuned_head"]

    def build_task(self, static_state: StaticState) -> TrainingTask:
        config, model = self.config, self.resources.initial_model
        if static_state.metadata["start_checksum"] != self._start_checksum:
            raise InputError(
                f"the model of start={config.start} has changed since the run started; use a new --workdir"
            )
        untuned_model = model.get_untuned_model() or model
        frozen_params = untuned_model.params | jax.device_get(static_state.arrays)
        # A predicate's layout row encodes it for `methods.layout`. The last column is its passive flag.
        sampler = self._build_sampler(frozen_params["finetuned_layout_rows"][:, -1] > 0)
        if (action_weights := frozen_params["finetuned_action_weights"]).any():
            batches = map(sampler.__getitem__, range(_AGREEMENT_BATCH_COUNT))
            agreement = measure_action_agreement(model.config, frozen_params, batches)
            frozen_params["finetuned_action_weights"] = action_weights * agreement[:, None]
        if self.dataset.validation:
            recall = self.validate_model(untuned_model)["R@50"] or 0
            print(f"untuned model: validation R@50 {recall:.2%}", flush=True)

        objects, predicates = collect_vocabulary(self.training_graphs)
        frozen_model = dataclasses.replace(
            model,
            params=frozen_params,
            objects=objects,
            predicates=predicates,
            finetuned_predicates=self._predicates,
        )
        if config.model.detector:
            frozen_model = frozen_model.with_detector(resolve_encoder_name(config.model.detector))

        def build_model(head_params: Params) -> VisualModel:
            params = frozen_model.params | {"finetuned_head": jax.device_get(head_params)}
            return dataclasses.replace(frozen_model, params=params)

        head = FineTunedHead(model.config, len(self._predicates), config.noise.dropout)
        loss = FineTuneLoss(head, config.noise.names, config.model.dropout, config.noise.images)
        return TrainingTask(
            train_step=make_train_step(loss, self.optimizer, config.seed),
            constants=jax.tree.map(jax.numpy.asarray, frozen_params),
            make_batches=lambda step: make_batch_iterator(sampler.__getitem__, range(step, config.steps)),
            build_model=build_model,
            validate=self.validate_model if self.dataset.validation else None,
        )

    def _build_sampler(self, inverse_mask: np.ndarray) -> FineTuneSampler:
        """Extracts the image features. The predicates in `inverse_mask` are trained in the active voice."""
        (model, image_encoder), graphs = self.resources, self.training_graphs
        names = sorted({normalize_name(node.name) for graph in graphs for node in graph.objects})
        embed_texts = OwlViTDetector(model.layout.text_encoder, np.float32).embed_texts
        name_embeddings = model.encode_objects(names, embed_texts)
        labels = {
            normalize_name(name): PredicateLabel(index, bool(inverse_mask[index]))
            for index, name in enumerate(self._predicates)
        }
        tokens = iterate_image_tokens(graphs, image_encoder, self.skipped_inputs)
        table = build_pair_table(graphs, tokens, names, labels, np.random.default_rng(self.config.seed))
        return FineTuneSampler(table, name_embeddings, self.config)

    @functools.cached_property
    def _predicates(self) -> tuple[str, ...]:
        """The predicates of the training data, most frequent first. Each has its own classifier."""
        return rank_names_by_frequency(self.training_graphs)[1]

    @functools.cached_property
    def _start_checksum(self) -> str:
        return compute_checksum(jax.tree.leaves(self.resources.initial_model.params))
