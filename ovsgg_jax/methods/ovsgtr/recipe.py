"""The training recipe of OvSGTR.

The edge head is OvSGTR's relation classifier. The static state is what stays constant during a run, such as
the frozen parameters. Caption labels are pseudo labels parsed from image captions. `LossConfig` defines the
forms of distillation: "scores", "features" and "labels".
"""

import dataclasses
import functools
from collections.abc import Callable, Container

import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict
from tokenizers import Tokenizer

from ovsgg_jax.choices import is_published_protocol
from ovsgg_jax.datasets.size_buckets import compute_training_buckets
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs import Names
from ovsgg_jax.methods.ovsgtr.config import build_pretraining_config
from ovsgg_jax.methods.ovsgtr.data.augmentation import AugmentationConfig
from ovsgg_jax.methods.ovsgtr.data.batches import OvSGTRBatchSource
from ovsgg_jax.methods.ovsgtr.data.name_sampling import PromptSampler
from ovsgg_jax.methods.ovsgtr.data.sampled_prompts import SampledPromptBuilder
from ovsgg_jax.methods.ovsgtr.distillation import (
    TEACHER_PREDICATES_KEY,
    TRAINED_PREDICATES_KEY,
    build_loss_config,
    build_prompt_sampler,
    get_teacher_predicates,
    merge_trained_predicates,
)
from ovsgg_jax.methods.ovsgtr.initial_weights import InitialOvSGTRWeights, load_initial_ovsgtr_weights
from ovsgg_jax.methods.ovsgtr.initialization import check_teacher, initialize_student, select_teacher_params
from ovsgg_jax.methods.ovsgtr.losses.edges import compute_pair_capacity
from ovsgg_jax.methods.ovsgtr.losses.objective import OvSGTRConstants, OvSGTRObjective, TeacherConstants
from ovsgg_jax.methods.ovsgtr.model_sizes import MODEL_SIZES, build_model_config
from ovsgg_jax.methods.ovsgtr.optimizer import build_ovsgtr_optimizer
from ovsgg_jax.methods.ovsgtr.teacher_agreement import TeacherAgreement
from ovsgg_jax.models.layers import Params
from ovsgg_jax.models.ovsgtr import OvSGTR, OvSGTRConfig, get_ovsgtr_shapes, parse_compute_dtype
from ovsgg_jax.ops.chunks import is_chunking_enabled
from ovsgg_jax.training.checkpoints import StaticState
from ovsgg_jax.training.config import validate_common_config
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.gradient_accumulation import make_accumulating_grad_fn
from ovsgg_jax.training.loop import TrainingTask
from ovsgg_jax.training.multihost import run_on_primary_host
from ovsgg_jax.training.recipe import InitialWeights, InputErrorCollector, Recipe
from ovsgg_jax.training.sharding import gather_tree, get_local_batch_rows
from ovsgg_jax.training.split_files import AUTO, generate_shapes_file, uses_caption_labels
from ovsgg_jax.training.step import make_train_step
from ovsgg_jax.training.vocabulary import (
    Vocabulary,
    collect_vocabulary,
    exclude_names,
    select_default_vocabulary,
)
from ovsgg_jax.weights.ovsgtr_model import OvSGTRModel
from ovsgg_jax.weights.stored_model import StoredModel

_CHOICES = {
    "model.size": tuple(MODEL_SIZES),
    "model.head": ("text", "classifier", "frequency"),
    "loss.distillation": (AUTO, "none", "scores", "features", "labels"),
}
_MINIMUMS = {"epochs": 1, "data.max_boxes": 2, "microbatches": 1}


class OvSGTRRecipe(Recipe[None, InitialOvSGTRWeights]):
    """Trains the detector and the edge head, with Swin and BERT frozen. `Recipe` documents the methods."""

    requires_images = True
    validation_task = "sgdet"

    @classmethod
    def validate_config(cls, config: ConfigDict) -> None:
        validate_common_config(config, _CHOICES, _MINIMUMS)
        query_count = MODEL_SIZES[config.model.size].detector.num_queries
        if config.data.max_boxes > query_count:
            raise InputError(
                f"data.max_boxes is {config.data.max_boxes}, but the model has only {query_count} queries"
            )
        distillation, has_text_head = build_loss_config(config).distillation, config.model.head == "text"
        if distillation in ("scores", "labels") and not has_text_head:
            raise InputError(f"loss.distillation={distillation} needs model.head=text")
        needs_fixed_classes = not has_text_head or config.loss.denoising or distillation == "labels"
        # `data.prompt_names` is the number of classes sampled for each image's prompt. 0 means all.
        if uses_caption_labels(config.data) and needs_fixed_classes:
            raise InputError(
                "data.prompt_names needs model.head=text, and is incompatible with loss.denoising and "
                "loss.distillation=labels, which need one fixed list of classes"
            )
        if config.optimizer.decay_after > 1:
            raise InputError(
                f"optimizer.decay_after is {config.optimizer.decay_after}; it is a fraction of the run, and "
                "must be at most 1"
            )
        compute_training_buckets(config.data.short_side, config.data.long_side, query_count)

    @classmethod
    def prepare_pretraining(
        cls, config: ConfigDict, workdir_path: epath.Path, errors: InputErrorCollector
    ) -> ConfigDict | None:
        """Returns the config of a run that replaces caption pre-training with fully annotated synthetic data.

        `Recipe.prepare_pretraining` documents the parameters.
        """
        # `start` is the config key of the initial checkpoint.
        if config.start or not config.pretraining_steps:
            return None
        errors.raise_if_any()
        graph_file = run_on_primary_host(generate_shapes_file, workdir_path, "pretraining")
        pretraining = build_pretraining_config("tiny")
        pretraining.update(model=config.model.to_dict(), seed=config.seed, steps=config.pretraining_steps)
        pretraining.data.update(train=str(graph_file), validation="", test="")
        pretraining.data.prompt_names = 0  # All classes fit in one prompt, which allows any model.head.
        print("Pre-training the initial model and teacher on synthetic scenes", flush=True)
        return pretraining

    @classmethod
    def load_initial_weights(
        cls, config: ConfigDict, dataset: DatasetSplits | None, resources: None, errors: InputErrorCollector
    ) -> InitialWeights[InitialOvSGTRWeights]:
        model_config = build_model_config(config.model, dataset.vocabulary if dataset else ((), ()))
        student_weights = teacher = None
        if config.start:
            with errors.collect_errors("start"):
                student_weights = load_initial_ovsgtr_weights(config.start, model_config)
        # If the teacher is the initial model and that failed to load, its error is already recorded.
        is_teacher_error_recorded = not config.teacher and config.start and student_weights is None
        if config.loss.distillation != "none" and not is_teacher_error_recorded:
            with errors.collect_errors("teacher"):
                teacher = (
                    load_initial_ovsgtr_weights(config.teacher, model_config)
                    if config.teacher
                    else student_weights
                )
                check_teacher(teacher, config.teacher or config.start)
        return InitialWeights(student_weights, teacher)

    @classmethod
    def apply_evaluation_overrides(
        cls, model: StoredModel, config: ConfigDict, overridden_keys: Container[str]
    ) -> StoredModel:
        if not isinstance(model, OvSGTRModel):
            return model
        return dataclasses.replace(model, short_side=config.data.short_side, long_side=config.data.long_side)

    @functools.cached_property
    def model_config(self) -> OvSGTRConfig:
        return build_model_config(self.config.model, self.dataset.vocabulary)

    @functools.cached_property
    def optimizer(self) -> optax.GradientTransformation:
        return build_ovsgtr_optimizer(self.config.optimizer, self.config.steps)

    def get_trainable_shapes(self) -> Params:
        return self._select_trainable_params(get_ovsgtr_shapes(self.model_config))

    def initialize_params(
        self, initial_weights: InitialWeights[InitialOvSGTRWeights]
    ) -> tuple[Params, StaticState]:
        config, graphs = self.config, self.training_graphs
        student_weights, teacher = initial_weights.start, initial_weights.teacher
        self.report_images_over_max_boxes()
        vocabulary = (
            select_default_vocabulary(graphs) if uses_caption_labels(config.data) else self.dataset.vocabulary
        )
        student = initialize_student(
            student_weights, self.model_config, vocabulary, graphs, config.seed, self.mesh
        )
        trainable_params = self._select_trainable_params(student.params)

        arrays = {"frozen": _drop_modules(student.params, trainable_params)}
        if teacher is not None:
            arrays["teacher"] = select_teacher_params(teacher, student)
        metadata = {
            "tokenizer": student.tokenizer.to_str(),
            "objects": student.objects,
            "predicates": student.predicates,
            TRAINED_PREDICATES_KEY: merge_trained_predicates(
                graphs, student_weights.trained_predicates if student_weights else ()
            ),
            TEACHER_PREDICATES_KEY: get_teacher_predicates(config, teacher.trained_predicates)
            if teacher
            else (),
        }
        return trainable_params, StaticState(arrays, metadata)

    def build_task(self, static_state: StaticState) -> TrainingTask:
        config, graphs = self.config, self.training_graphs
        frozen_model = self._build_frozen_model(static_state)
        teacher_params = static_state.arrays.get("teacher")
        teacher_predicates = tuple(static_state.metadata[TEACHER_PREDICATES_KEY])

        sampler, prompt_vocabulary, batches = self.build_training_input(
            frozen_model.tokenizer, teacher_predicates
        )
        constants = self._build_constants(
            frozen_model, teacher_params, prompt_vocabulary, not sampler.samples_all_names
        )

        measure_agreement = None
        if teacher_params is not None and config.model.head == "text":
            teacher = _merge_params(frozen_model, teacher_params)
            measure_agreement = TeacherAgreement(
                lambda: dataclasses.replace(teacher, params=gather_tree(teacher.params)),
                graphs,
                teacher_predicates,
                config,
            )
        return TrainingTask(
            train_step=self._build_train_step(batches, sampler),
            constants=constants,
            make_batches=functools.partial(batches.iterate_from, thread_count=config.data.threads),
            build_model=functools.partial(_merge_params, frozen_model),
            validate=self.validate_model if self.dataset.validation else None,
            batches_are_global=False,
            measure_agreement=measure_agreement,
            agreement_interval=config.compare_every,
        )

    def build_training_input(
        self, tokenizer: Tokenizer, teacher_predicates: Names
    ) -> tuple[PromptSampler, Vocabulary, OvSGTRBatchSource]:
        """Returns the sampler of prompts, the classes of one prompt, and the batches.

        Args:
            tokenizer: The model's tokenizer.
            teacher_predicates: The predicates on which the student may be compared with the teacher.
        """
        config, graphs = self.config, self.training_graphs
        sampler = build_prompt_sampler(config, graphs, self._get_prompt_vocabulary(), teacher_predicates)
        prompt_builder = (
            None if sampler.samples_all_names else SampledPromptBuilder(sampler, tokenizer, graphs)
        )
        # With a prompt builder, this sample only sets the number of classes in a prompt.
        prompt_vocabulary = sampler.sample_names(graphs[0], np.random.default_rng(0))
        augmentation = {
            field.name: config.data[field.name] for field in dataclasses.fields(AugmentationConfig)
        }
        batches = OvSGTRBatchSource(
            graphs,
            *prompt_vocabulary,
            AugmentationConfig(**augmentation),
            query_count=self.model_config.detector.num_queries,
            batch_size=config.batch_size,
            step_count=config.steps,
            seed=config.seed,
            rows=get_local_batch_rows(config.batch_size, self.mesh),
            on_error=self.skipped_inputs.record,
            prompt_builder=prompt_builder,
        )
        return sampler, prompt_vocabulary, batches

    def _select_trainable_params(self, params: Params) -> Params:
        # Only denoising uses the label embedding.
        frozen_modules = {"swin", "bert"} | (set() if self.config.loss.denoising else {"label_embedding"})
        return _drop_modules(params, frozen_modules)

    def _build_frozen_model(self, static_state: StaticState) -> OvSGTRModel:
        """Returns the student without its trainable parameters."""
        metadata, dataset = static_state.metadata, self.dataset
        return OvSGTRModel(
            config=self.model_config,
            params=static_state.arrays["frozen"],
            tokenizer=Tokenizer.from_str(metadata["tokenizer"]),
            objects=tuple(metadata["objects"]),
            predicates=tuple(metadata["predicates"]),
            short_side=self.config.data.short_side,
            long_side=self.config.data.long_side,
            novel=exclude_names(sum(dataset.vocabulary, ()), sum(dataset.base_vocabulary, ())),
            trained_predicates=tuple(metadata[TRAINED_PREDICATES_KEY]),
        )

    def _get_prompt_vocabulary(self) -> Vocabulary:
        """Returns the classes that occur in the training graphs.

        A class without annotations would have no positive examples, so the loss would only lower its scores.
        """
        annotated_vocabulary = collect_vocabulary(self.training_graphs)
        if uses_caption_labels(self.config.data):
            return annotated_vocabulary
        # The intersection keeps the order and spelling of the dataset's vocabulary.
        objects, predicates = (
            exclude_names(names, exclude_names(names, annotated_names))
            for names, annotated_names in zip(self.dataset.vocabulary, annotated_vocabulary, strict=True)
        )
        if self.config.loss.distillation == "labels":  # The teacher's soft labels cover the other predicates.
            predicates = self.dataset.vocabulary[1]
        return objects, predicates

    def _build_constants(
        self,
        frozen_model: OvSGTRModel,
        teacher_params: Params | None,
        prompt_vocabulary: Vocabulary,
        has_sampled_prompts: bool,
    ) -> OvSGTRConstants:
        dtype = parse_compute_dtype(self.config.model.dtype)
        # A prompt that all images share is encoded once here, so the step does not need BERT.
        unused_modules = {"label_embedding"} if has_sampled_prompts else {"label_embedding", "bert"}
        prompt = frozen_model.build_prompt(*prompt_vocabulary, dtype)
        teacher = None
        if teacher_params is not None:
            teacher_prompt = prompt
            if "bert" in teacher_params:
                teacher_prompt = _merge_params(frozen_model, teacher_params).build_prompt(
                    *prompt_vocabulary, dtype
                )
            teacher = TeacherConstants(_drop_modules(teacher_params, unused_modules), teacher_prompt)
        return OvSGTRConstants(_drop_modules(frozen_model.params, unused_modules), prompt, teacher)

    def _build_train_step(self, batches: OvSGTRBatchSource, sampler: PromptSampler) -> Callable:
        config, loss_config = self.config, build_loss_config(self.config)
        # `model.recompute` is gradient checkpointing. None disables it on a CPU, where chunking is enabled.
        recompute = not is_chunking_enabled() if config.model.recompute is None else config.model.recompute
        objective = OvSGTRObjective(
            model=OvSGTR(self.model_config, parse_compute_dtype(config.model.dtype), recompute),
            config=loss_config,
            pair_capacity=compute_pair_capacity(loss_config, batches.box_capacity, batches.max_edge_count),
            follow_published_code=is_published_protocol(config.protocol),
            annotated_predicate_count=sampler.predicates.sample_size,
        )
        differentiate = functools.partial(
            make_accumulating_grad_fn, mesh=self.mesh, microbatch_count=config.microbatches
        )
        return make_train_step(objective, self.optimizer, config.seed, self.mesh, differentiate)


def _drop_modules(params: Params, module_names: Container[str]) -> Params:
    return {name: module_params for name, module_params in params.items() if name not in module_names}


def _merge_params(model: OvSGTRModel, params: Params) -> OvSGTRModel:
    return dataclasses.replace(model, params=model.params | params)
