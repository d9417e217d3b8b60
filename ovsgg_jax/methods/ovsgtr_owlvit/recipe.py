"""The training recipe of the edge head on frozen OWL-ViT.

The edge head is OvSGTR's relation classifier. The static state is the checkpointed data that is constant
during a run. Caption labels are pseudo labels parsed from image captions. With `discount_labels`, score
distillation lowers an annotated pair's label by the teacher's top probability of an unannotated predicate.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from ovsgg_jax.detectors.feature_cache import get_feature_cache_directory
from ovsgg_jax.methods.ovsgtr.distillation import (
    TEACHER_PREDICATES_KEY,
    TRAINED_PREDICATES_KEY,
    build_loss_config,
    build_prompt_sampler,
    get_teacher_predicates,
    merge_trained_predicates,
)
from ovsgg_jax.methods.ovsgtr.losses.edges import compute_pair_capacity
from ovsgg_jax.methods.ovsgtr.teacher_agreement import TeacherAgreement
from ovsgg_jax.methods.ovsgtr_owlvit.box_features import extract_box_features
from ovsgg_jax.methods.ovsgtr_owlvit.data import EdgeHeadBatchSource
from ovsgg_jax.methods.ovsgtr_owlvit.initialization import (
    TEXT_PROJECTIONS,
    build_initial_params,
    build_scorer_config,
    embed_vocabulary,
    load_edge_head,
)
from ovsgg_jax.methods.ovsgtr_owlvit.loss import ClassEmbeddings, EdgeHeadConstants, EdgeHeadLoss
from ovsgg_jax.methods.ovsgtr_owlvit.model import EdgeHeadModel
from ovsgg_jax.methods.ovsgtr_owlvit.network import EdgeScorer, EdgeScorerConfig, get_edge_scorer_shapes
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import parse_compute_dtype
from ovsgg_jax.training.batch_iterator import make_batch_iterator
from ovsgg_jax.training.checkpoints import StaticState
from ovsgg_jax.training.config import validate_common_config
from ovsgg_jax.training.config_checks import check_dropout_rates
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.loop import TrainingTask
from ovsgg_jax.training.optimizer import build_cosine_optimizer
from ovsgg_jax.training.recipe import InitialWeights, InputErrorCollector, Recipe
from ovsgg_jax.training.split_files import AUTO, uses_caption_labels
from ovsgg_jax.training.step import make_train_step
from ovsgg_jax.training.vocabulary import collect_vocabulary, select_default_vocabulary
from ovsgg_jax.weights.dual_encoder_loading import resolve_encoder_name
from ovsgg_jax.weights.owlvit import OwlViTEncoder, load_owlvit

_CHOICES: dict[str, tuple[str, ...]] = {"loss.distillation": (AUTO, "none", "scores", "features")}
_MIN_RECOMMENDED_EPOCHS = 3


class EdgeHeadRecipe(Recipe[OwlViTEncoder, EdgeHeadModel]):
    """Trains an edge head on cached OWL-ViT features. Its only resource is the frozen OWL-ViT."""

    requires_images = True
    validation_task = "predcls"

    @classmethod
    def validate_config(cls, config: ConfigDict) -> None:
        # The dimensions of the class embeddings, the node features and the MLP's hidden layer.
        minimums = {f"model.{key}": 1 for key in ("name_width", "width", "hidden")}
        validate_common_config(
            config, choices=_CHOICES, minimums=minimums | {"steps": 2, "data.max_boxes": 2}
        )
        check_dropout_rates(config, "model.dropout")

    @classmethod
    def load_resources(
        cls, config: ConfigDict, dataset: DatasetSplits | None, errors: InputErrorCollector
    ) -> OwlViTEncoder | None:
        if dataset is None or errors.messages:  # Report invalid data without waiting for a download.
            return None
        encoder = None
        with errors.collect_errors("model.detector"):
            encoder = load_owlvit(config.model.detector)
            # A class name over the token limit would otherwise fail only in the final evaluation.
            embed_vocabulary(dataset.vocabulary, encoder)
        return encoder

    @classmethod
    def load_initial_weights(
        cls,
        config: ConfigDict,
        dataset: DatasetSplits | None,
        resources: OwlViTEncoder | None,
        errors: InputErrorCollector,
    ) -> InitialWeights[EdgeHeadModel]:
        if resources is None:
            return InitialWeights()
        initial_model = teacher = None
        # `start` is the config key of the initial checkpoint.
        if config.start:
            with errors.collect_errors("start"):
                initial_model = load_edge_head(config.start, config.model, resources)
        if config.loss.distillation != "none":
            with errors.collect_errors("teacher"):
                teacher = (
                    load_edge_head(config.teacher, config.model, resources)
                    if config.teacher
                    else initial_model
                )
        return InitialWeights(initial_model, teacher)

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return build_cosine_optimizer(self.config.optimizer, self.config.steps)

    def initialize_params(self, initial_weights: InitialWeights[EdgeHeadModel]) -> tuple[Params, StaticState]:
        config, graphs = self.config, self.training_graphs
        initial_model, teacher = initial_weights.start, initial_weights.teacher
        self.report_images_over_max_boxes()
        if config.steps * config.batch_size < _MIN_RECOMMENDED_EPOCHS * len(graphs):
            print(f"The run is under {_MIN_RECOMMENDED_EPOCHS} epochs long; consider raising --config.steps")
        params = build_initial_params(
            initial_model, self._scorer_config, collect_vocabulary(graphs), self.resources, config.seed
        )
        # These keys are part of the checkpoint format.
        arrays = {"projections": {name: params[name] for name in TEXT_PROJECTIONS}}
        metadata: dict[str, Any] = {
            "detector_checksum": self.resources.image_checksum,
            TRAINED_PREDICATES_KEY: merge_trained_predicates(
                graphs, initial_model.trained_predicates if initial_model else ()
            ),
            TEACHER_PREDICATES_KEY: (),
            "discount_labels": config.loss.discount_labels,
        }
        if teacher is not None:
            arrays["teacher"] = teacher.params
            metadata["teacher"] = teacher.objects, teacher.predicates, teacher.trained_predicates
            metadata[TEACHER_PREDICATES_KEY] = get_teacher_predicates(config, teacher.trained_predicates)
        return _select_trainable_params(params), StaticState(arrays, metadata)

    def get_trainable_shapes(self) -> Params:
        return _select_trainable_params(get_edge_scorer_shapes(self._scorer_config))

    def build_task(self, static_state: StaticState) -> TrainingTask:
        config, graphs = self.config, self.training_graphs
        vocabulary = collect_vocabulary(graphs)
        objects, _ = vocabulary
        frozen_model, teacher = self._restore_frozen_models(static_state)
        teacher_predicates = tuple(static_state.metadata[TEACHER_PREDICATES_KEY])

        box_features = None
        if config.model.image_features:
            print(
                f"Extracting OWL-ViT features; they are cached in {get_feature_cache_directory()}", flush=True
            )
            detector = frozen_model.with_feature_cache().load_detector(
                parse_compute_dtype(config.model.dtype)
            )
            graphs, box_features = extract_box_features(graphs, objects, detector, self.skipped_inputs)
        prompt_sampler = build_prompt_sampler(config, graphs, vocabulary, teacher_predicates)
        source = EdgeHeadBatchSource(graphs, box_features, prompt_sampler, config)

        predicates = source.predicates.names
        constants = EdgeHeadConstants(self._embed_classes(frozen_model, objects, predicates))
        agreement = None
        if teacher is not None:
            teacher_constants = (
                _select_trainable_params(teacher.params),
                self._embed_classes(teacher, objects, predicates),
            )
            constants = dataclasses.replace(constants, teacher=teacher_constants)
            agreement = TeacherAgreement(lambda: teacher, graphs, teacher_predicates, config)

        def build_model(trainable_params: Params) -> EdgeHeadModel:
            return dataclasses.replace(
                frozen_model, params=jax.device_get(trainable_params) | frozen_model.params
            )

        discount_labels = static_state.metadata.get("discount_labels", False)  # Release 0.1.0 stored none.
        loss_config = dataclasses.replace(build_loss_config(config), discount_labels=discount_labels)
        loss = EdgeHeadLoss(
            scorer=EdgeScorer(self._scorer_config, config.model.dropout),
            config=loss_config,
            pair_capacity=compute_pair_capacity(loss_config, source.box_capacity, source.max_edge_count),
            annotated_predicate_count=prompt_sampler.predicates.sample_size,
        )
        return TrainingTask(
            train_step=make_train_step(loss, self.optimizer, config.seed),
            constants=constants,
            make_batches=lambda step: make_batch_iterator(source.__getitem__, range(step, config.steps)),
            build_model=build_model,
            validate=self.validate_model if self.dataset.validation else None,
            measure_agreement=agreement,
            agreement_interval=config.compare_every,
        )

    def _restore_frozen_models(self, static_state: StaticState) -> tuple[EdgeHeadModel, EdgeHeadModel | None]:
        """Returns the student without its trainable parameters, and the teacher if the run has one."""
        arrays, metadata = jax.device_get(static_state.arrays), static_state.metadata
        select_vocabulary = (
            select_default_vocabulary if uses_caption_labels(self.config.data) else collect_vocabulary
        )
        objects, predicates = select_vocabulary(self.training_graphs)
        frozen_model = EdgeHeadModel(
            config=self._scorer_config,
            params=arrays["projections"],
            objects=objects,
            predicates=predicates,
            detector=resolve_encoder_name(self.config.model.detector),
            detector_checksum=metadata["detector_checksum"],
            trained_predicates=tuple(metadata[TRAINED_PREDICATES_KEY]),
        )
        if "teacher" not in arrays:
            return frozen_model, None
        objects, predicates, trained_predicates = map(tuple, metadata["teacher"])
        teacher = dataclasses.replace(
            frozen_model,
            params=arrays["teacher"],
            objects=objects,
            predicates=predicates,
            trained_predicates=trained_predicates,
        )
        return frozen_model, teacher

    def _embed_classes(
        self, model: EdgeHeadModel, objects: Sequence[str], predicates: Sequence[str]
    ) -> ClassEmbeddings:
        return ClassEmbeddings(
            jnp.asarray(model.encode_objects(objects, self.resources.embed_texts)),
            jnp.asarray(model.encode_predicates(predicates, self.resources.embed_texts)),
        )

    @functools.cached_property
    def _scorer_config(self) -> EdgeScorerConfig:
        return build_scorer_config(self.config.model, self.resources)


def _select_trainable_params(params: Params) -> Params:
    return {name: value for name, value in params.items() if name not in TEXT_PROJECTIONS}
