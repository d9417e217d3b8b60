"""The training recipe of DPA-SGG: stage 1 trains the prefixes on images, and stage 2 on text scenes.

A prefix is the learned tokens at the start of a prompt. A text scene is a generated description of an image,
with its triplets (`datasets.scenes`). The name branch is an untrained addition to the paper's global and
local branches (`BranchScores`). The static state is the checkpointed data that is constant during a run.
"""

import dataclasses
import functools
from collections.abc import Container

import jax
import numpy as np
import optax
from ml_collections import ConfigDict

from ovsgg_jax.datasets.scenes import Scenes
from ovsgg_jax.detectors.feature_cache import get_feature_cache_directory
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import deduplicate_names
from ovsgg_jax.methods.dpa.batches import DpaBatchSource, StageData
from ovsgg_jax.methods.dpa.data import (
    EmbeddedDataset,
    build_image_dataset,
    build_text_dataset,
    compute_mean_box_embedding,
    extend_vocabulary,
)
from ovsgg_jax.methods.dpa.fusion_tuning import MAX_TUNING_IMAGES, tune_fusion
from ovsgg_jax.methods.dpa.image_encoding import build_region_encoder, encode_images
from ovsgg_jax.methods.dpa.initialization import (
    build_untrained_model,
    load_initial_model,
    load_layout_branch,
    load_text_scenes,
)
from ovsgg_jax.methods.dpa.loss import DpaLoss
from ovsgg_jax.methods.dpa.model import DpaModel
from ovsgg_jax.methods.dpa.network import get_dpa_shapes
from ovsgg_jax.methods.dpa.prompt_builder import PromptBuilder
from ovsgg_jax.methods.layout.model import LayoutModel
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import parse_compute_dtype
from ovsgg_jax.storage.hashing import hash_repr
from ovsgg_jax.training.batch_iterator import make_batch_iterator
from ovsgg_jax.training.checkpoints import StaticState
from ovsgg_jax.training.config import validate_common_config
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.loop import TrainingTask
from ovsgg_jax.training.optimizer import build_cosine_optimizer
from ovsgg_jax.training.recipe import InitialWeights, InputErrorCollector, Recipe
from ovsgg_jax.training.step import make_train_step
from ovsgg_jax.training.vocabulary import Vocabulary, collect_vocabulary
from ovsgg_jax.weights.dual_encoder import DualEncoder
from ovsgg_jax.weights.dual_encoder_loading import load_dual_encoder
from ovsgg_jax.weights.stored_model import StoredModel

_MAX_PROMPT_COUNT = 500_000


@dataclasses.dataclass(frozen=True)
class DpaResources:
    """The inputs that a DPA-SGG run loads once.

    Attributes:
        encoder: The frozen image and text encoders, from the config key `model.towers`.
        untrained_model: A model with random prefixes and the run's fusion config.
        layout: The layout scorer, which reads only class names and boxes, from `model.layout`.
        scenes: The text scenes, from `data.augmentation`.
        dropped_triplet_count: The number of text triplets whose classes the run may not train on.
    """

    encoder: DualEncoder
    untrained_model: DpaModel
    layout: LayoutModel | None
    scenes: Scenes | None
    dropped_triplet_count: int


class DpaRecipe(Recipe[DpaResources, DpaModel]):
    """Trains three prompt prefixes for a frozen dual encoder.

    `Recipe` documents the methods.
    """

    requires_images = True
    validation_task = "predcls"

    @classmethod
    def validate_config(cls, config: ConfigDict) -> None:
        count_keys = ("model.prefix_length", "data.max_triplets", "text.steps", "batch_size", "fsdp")
        validate_common_config(config, choices={}, minimums=dict.fromkeys(count_keys, 1))
        # `text.image_share` is the fraction of each stage 2 batch that is images.
        for key in ("model.local_weight", "text.image_share"):
            if config[key] > 1:
                raise InputError(f"{key} is {config[key]}, and must be from 0 to 1")
        if not (config.steps or config.epochs or config.data.augmentation):
            raise InputError(
                "there is nothing to train: steps and epochs are 0, and data.augmentation is empty"
            )

    @classmethod
    def load_resources(
        cls, config: ConfigDict, dataset: DatasetSplits | None, errors: InputErrorCollector
    ) -> DpaResources | None:
        if dataset is None:
            return None
        objects, predicates = dataset.vocabulary
        if (prompt_count := 2 * len(objects) * len(predicates)) > _MAX_PROMPT_COUNT:
            errors.messages.append(
                f"data: {len(objects):,} object classes and {len(predicates):,} predicates need "
                f"{prompt_count:,} prompts; the limit is {_MAX_PROMPT_COUNT:,}"
            )
        scenes, dropped_triplet_count, layout = None, 0, None
        if config.data.augmentation:
            with errors.collect_errors("data.augmentation"):
                scenes, dropped_triplet_count = load_text_scenes(config.data.augmentation, dataset)
        if config.model.layout:
            with errors.collect_errors("model.layout"):
                layout = load_layout_branch(config.model.layout, dataset.class_split)
        if errors.messages:  # Report invalid data without waiting for a download.
            return None
        with errors.collect_errors("model.towers"):
            encoder = load_dual_encoder(config.model.towers)
            PromptBuilder(encoder, config.model.prefix_length).check_prompt_length(objects, predicates)
            untrained_model = build_untrained_model(config, encoder, config.model.prefix_length)
            return DpaResources(encoder, untrained_model, layout, scenes, dropped_triplet_count)
        return None

    @classmethod
    def load_initial_weights(
        cls,
        config: ConfigDict,
        dataset: DatasetSplits | None,
        resources: DpaResources | None,
        errors: InputErrorCollector,
    ) -> InitialWeights[DpaModel]:
        # `start` is the config key of the initial checkpoint.
        if config.start and dataset is not None and resources is not None:
            with errors.collect_errors("start"):
                return InitialWeights(
                    load_initial_model(config.start, resources.untrained_model, dataset.class_split)
                )
        return InitialWeights()

    @classmethod
    def apply_evaluation_overrides(
        cls, model: StoredModel, config: ConfigDict, overridden_keys: Container[str]
    ) -> StoredModel:
        # Neither key enters the loss, so a trained model can be evaluated at other values.
        if not isinstance(model, DpaModel):
            return model
        fusion = model.fusion
        if "model.local_weight" in overridden_keys:
            fusion = dataclasses.replace(fusion, local_weight=config.model.local_weight)
        if "model.name_branch" in overridden_keys:
            if not config.model.name_branch:
                fusion = dataclasses.replace(fusion, name_weight=None)
            elif not model.config.mean_embedding_dim:
                raise InputError("model.name_branch is True, but the model was trained without that branch")
        return dataclasses.replace(model, fusion=fusion)

    @property
    def stage_last_steps(self) -> tuple[int, ...]:
        steps = self.config.steps
        return (steps, steps + self.config.text.steps) if self.config.data.augmentation else (steps,)

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        config = self.config
        return build_cosine_optimizer(
            config.optimizer, config.steps, (config.text.learning_rate, config.text.steps)
        )

    def initialize_params(self, initial_weights: InitialWeights[DpaModel]) -> tuple[Params, StaticState]:
        initial_model = initial_weights.start or self.resources.untrained_model
        params = {"prefixes": initial_model.params["prefixes"]}
        # The keys of the static state are part of the checkpoint format. "start" describes the initial
        # model, and "knows" is whether its training text included the novel predicates.
        metadata = {
            "inputs": self._input_fingerprints,
            "name_branch": self.config.model.name_branch,
            "start": {
                "objects": initial_model.objects,
                "predicates": initial_model.predicates,
                "knows": initial_model.novel_names_known,
            },
        }
        return params, StaticState(params, metadata)

    def get_trainable_shapes(self) -> Params:
        return get_dpa_shapes(self.resources.untrained_model.config)

    def build_task(self, static_state: StaticState) -> TrainingTask:
        config, dataset, encoder = self.config, self.dataset, self.resources.encoder
        for key, fingerprint in self._input_fingerprints.items():
            if (expected_fingerprint := static_state.metadata["inputs"][key]) != fingerprint:
                raise InputError(
                    f"{key} differs from the start of the run (expected {expected_fingerprint}, got "
                    f"{fingerprint}); restore it, or use a new --workdir"
                )
        frozen_model = self._build_frozen_model(static_state)

        print(
            f"Encoding the images; their embeddings are cached in {get_feature_cache_directory()}", flush=True
        )
        region_encoder = build_region_encoder(config, encoder)
        vocabulary = extend_vocabulary(self._image_vocabulary, self.resources.scenes)
        images = encode_images(self.training_graphs, region_encoder, self.skipped_inputs)
        image_dataset = build_image_dataset(images, vocabulary)
        if static_state.metadata.get("name_branch"):  # A run that release 0.1.0 started has none.
            frozen_model = frozen_model.with_name_branch(compute_mean_box_embedding(image_dataset))
        source = self._build_batch_source(image_dataset, vocabulary)
        validation_graphs = dataset.base_validation[:MAX_TUNING_IMAGES]
        validation_images = list(encode_images(validation_graphs, region_encoder, self.skipped_inputs))
        _, base_predicates = dataset.base_vocabulary

        def build_model(trainable_params: Params) -> DpaModel:
            model = dataclasses.replace(
                frozen_model, params=frozen_model.params | jax.device_get(trainable_params)
            )
            return tune_fusion(model, encoder, validation_images, base_predicates)

        loss = DpaLoss(
            text_config=encoder.config.text,
            temperature=frozen_model.fusion.temperature,
            # "literal" selects the loss exactly as the paper prints it.
            literal_global=config.loss.literal_global,
            literal_local=config.loss.literal_local,
            dtype=parse_compute_dtype(config.model.dtype),
        )
        return TrainingTask(
            train_step=make_train_step(loss, self.optimizer, config.seed, self.mesh),
            constants=encoder.params["text"],
            make_batches=lambda step: make_batch_iterator(source.__getitem__, range(step, source.step_count)),
            build_model=build_model,
            validate=self.validate_model if dataset.validation else None,
        )

    def _build_frozen_model(self, static_state: StaticState) -> DpaModel:
        """Returns the model that the run saves, but with untrained prefixes and an untuned fusion config."""
        resources, initial_metadata = self.resources, static_state.metadata["start"]
        objects, predicates = self._image_vocabulary
        model = dataclasses.replace(
            resources.untrained_model,
            objects=deduplicate_names([*objects, *initial_metadata["objects"]]),
            predicates=deduplicate_names([*predicates, *initial_metadata["predicates"]]),
            novel_names_known=initial_metadata["knows"]
            or bool(resources.scenes and resources.scenes.novel_names_known),
        )
        return model if resources.layout is None else model.with_layout(resources.layout)

    def _build_batch_source(self, image_dataset: EmbeddedDataset, vocabulary: Vocabulary) -> DpaBatchSource:
        encoder, scenes = self.resources.encoder, self.resources.scenes
        _, image_predicates = self._image_vocabulary
        predicate_count = len(vocabulary[1])
        # A predicate that occurs only in the text must not be a negative for the images.
        image_data = StageData(image_dataset, np.arange(predicate_count) < len(image_predicates))
        text_data = None
        if scenes:
            note = " The scenes include novel predicates." if scenes.novel_names_known else ""
            print(
                f"Stage 2 trains on {len(scenes.scenes):,} text scenes. "
                f"Excluded: {self.resources.dropped_triplet_count:,} triplets.{note}",
                flush=True,
            )
            text_data = StageData(
                build_text_dataset(scenes, encoder, vocabulary), np.ones(predicate_count, bool)
            )
        prompt_builder = PromptBuilder(encoder, self.config.model.prefix_length)
        return DpaBatchSource(
            image_data, text_data, vocabulary, prompt_builder, encoder.config.text, self.config
        )

    @functools.cached_property
    def _image_vocabulary(self) -> Vocabulary:
        """The classes of the training images, without those that occur only in the text scenes."""
        return collect_vocabulary(self.training_graphs)

    @functools.cached_property
    def _input_fingerprints(self) -> dict[str, str | int]:
        """The values that must not change when the run resumes, by config key."""
        scenes = self.resources.scenes
        return {
            "model.towers": self.resources.untrained_model.encoder_checksum,
            "data.augmentation": hash_repr(scenes),
            "steps": self.config.steps if scenes else 0,  # the first step of stage 2
        }
