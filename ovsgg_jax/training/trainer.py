"""Runs a config from start to end: loads its inputs, trains or resumes, and evaluates.

A workdir is the output directory of one training run. A `Recipe` defines how one method is trained. The
static state is the arrays and metadata that training does not change, such as frozen parameters.
"""

import contextlib
import copy
import dataclasses
import functools
import os
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
from etils import epath
from ml_collections import ConfigDict

from ovsgg_jax.datasets.reader import DEFAULT_VG150_DIRECTORY
from ovsgg_jax.errors import InputError, SkippedInputLog
from ovsgg_jax.evaluation import Report, format_report
from ovsgg_jax.registry import get_method
from ovsgg_jax.training.annotation_checksum import CHECKSUM_KEY, compute_annotation_checksum
from ovsgg_jax.training.checkpoints import CheckpointStore, StaticState
from ovsgg_jax.training.config_flags import list_overridden_keys
from ovsgg_jax.training.config_resolution import (
    DERIVED_VALUES_KEY,
    apply_recorded_config,
    get_recorded_vocabulary,
    resolve_batch_size,
    resolve_step_counts,
)
from ovsgg_jax.training.dataset_splits import DatasetSplits, read_dataset_splits
from ovsgg_jax.training.loop import LoopSchedule, run_training_loop
from ovsgg_jax.training.model_evaluation import (
    RESTRICTED_TASK_PROTOCOLS,
    evaluate_model,
    parse_evaluation_tasks,
)
from ovsgg_jax.training.multihost import run_on_primary_host
from ovsgg_jax.training.profiling import parse_profile_steps
from ovsgg_jax.training.recipe import InitialWeights, InputErrorCollector, Recipe
from ovsgg_jax.training.sharding import shard_tree
from ovsgg_jax.training.split_files import (
    AUTO,
    SplitFiles,
    check_images_exist,
    describe_missing_files,
    find_split_files,
)
from ovsgg_jax.training.step import TrainState, build_abstract_train_state, init_train_state
from ovsgg_jax.training.training_graphs import exclude_trained_images, select_training_graphs
from ovsgg_jax.training.untuned_comparison import format_comparison, select_overall_recalls
from ovsgg_jax.training.workdir import Workdir
from ovsgg_jax.weights.hub import resolve_model
from ovsgg_jax.weights.stored_model import StoredModel

_PRETRAINING_DIRECTORY = "pretraining"


class RunInputs(NamedTuple):
    """What a run loads before it trains.

    Attributes:
        dataset: The annotations of all splits.
        resources: Method-specific objects from `Recipe.load_resources`, such as a frozen encoder.
        initial_weights: The initial model and the distillation teacher.
    """

    dataset: DatasetSplits
    resources: Any
    initial_weights: InitialWeights[Any]


def run_trainer(config: ConfigDict, overrides: Sequence[str], workdir_path: str, mode: str) -> int:
    """Runs `run_training` or `run_evaluation`, and returns its exit status.

    Args:
        config: The config, with `overrides` applied.
        overrides: The `--config.KEY=VALUE` arguments of the command line.
        workdir_path: The directory of the run.
        mode: "train" or "eval".
    """
    if mode == "train":
        return run_training(config, workdir_path)
    return run_evaluation(config, workdir_path, list_overridden_keys(overrides))


def run_training(
    config: ConfigDict, workdir_path: str | os.PathLike[str], evaluate_test_split: bool = True
) -> int:
    """Trains a new run, or resumes the one in the workdir.

    Args:
        config: The config of the run.
        workdir_path: The directory for its checkpoints, model and metrics.
        evaluate_test_split: Whether to evaluate the best model on the test split afterwards.

    Returns:
        The exit status: 1 if some images or records were skipped, and otherwise 0.

    Raises:
        InputError: If the config or an input is invalid, or the workdir contains another run.
        TerminationRequested: After SIGTERM, once a checkpoint is saved.
    """
    recipe_class, workdir = get_recipe_class(config), Workdir(workdir_path)
    previous_record = workdir.read_config()
    is_resuming = previous_record is not None
    if is_resuming and not workdir.has_checkpoints:
        raise InputError(
            f"{workdir.path} has a model but no checkpoints to resume from. Choose a new --workdir, "
            "or evaluate that model with --mode=eval"
        )
    config = resolve_batch_size(config, previous_record)
    dataset, resources, initial_weights = load_run_inputs(recipe_class, config, workdir.path, is_resuming)
    dataset = exclude_trained_images(dataset, config, previous_record)
    graphs = select_training_graphs(dataset, config)
    config = resolve_step_counts(config, len(graphs))
    print(f"Global batch size: {config.batch_size:,}. Devices: {jax.device_count():,}", flush=True)

    # New test data may add classes, which must not change what a resumed run trains on.
    vocabulary = dataset.vocabulary if previous_record is None else get_recorded_vocabulary(previous_record)
    derived_values = {
        CHECKSUM_KEY: compute_annotation_checksum(graphs, previous_record),
        "vocabulary": vocabulary,
    }
    run_record = config.to_dict() | {DERIVED_VALUES_KEY: derived_values}
    workdir.check_config(run_record)

    recipe = recipe_class(config, dataclasses.replace(dataset, vocabulary=vocabulary), graphs, resources)
    if not is_resuming:
        run_on_primary_host(workdir.write_config, run_record)
    with contextlib.closing(CheckpointStore(workdir.checkpoint_directory)) as checkpoints:
        if is_resuming:
            state, static_state = _restore_run(recipe, checkpoints)
            run_on_primary_host(workdir.write_config, run_record)
        else:
            params, static_state = recipe.initialize_params(initial_weights)
            checkpoints.save_static_state(static_state)
            state = init_train_state(params, recipe.optimizer, recipe.mesh)
            del initial_weights, params  # These copies would otherwise stay in memory for the entire run.
        static_state = dataclasses.replace(static_state, arrays=shard_tree(static_state.arrays, recipe.mesh))
        task = recipe.build_task(static_state)
        run_training_loop(task, state, _build_schedule(recipe), checkpoints, workdir, recipe.mesh)
        del task  # Evaluation needs the memory of its constants.
    print(f"The model is in {workdir.model_directory}", flush=True)

    if dataset.test and evaluate_test_split:
        model = resolve_model(str(workdir.model_directory))
        _evaluate_test_split(model, dataset, config, workdir, recipe.skipped_inputs)
    return _get_exit_status(dataset, recipe.skipped_inputs)


def run_evaluation(
    config: ConfigDict, workdir_path: str | os.PathLike[str], overridden_keys: Container[str] = ()
) -> int:
    """Evaluates the workdir's model on the test split.

    If the workdir has no run, evaluates the initial checkpoint, `config.start`.

    Args:
        config: The config. The values recorded in the workdir replace those not in `overridden_keys`.
        workdir_path: The directory of the run, which receives metrics.json.
        overridden_keys: The dotted keys set on the command line.

    Returns:
        The exit status: 1 if some images or records were skipped, and otherwise 0.

    Raises:
        InputError: If the config, the test data or the model is invalid.
    """
    workdir = Workdir(workdir_path)
    run_record = workdir.read_config()
    if run_record is not None:
        config = apply_recorded_config(config, run_record, overridden_keys)
    recipe_class = get_recipe_class(config)
    model_source = (run_record is None and config.get("start")) or str(workdir.path)

    files = _find_evaluation_files(config, workdir.path, overridden_keys)
    errors = _check_split_files(files, required_split="test")
    with errors.collect_errors("model"):
        model = resolve_model(model_source)
    errors.raise_if_any()

    recorded_vocabulary = get_recorded_vocabulary(run_record) if run_record else ((), ())
    dataset = read_dataset_splits(config.data, files, extra_vocabulary=recorded_vocabulary)
    dataset = exclude_trained_images(dataset, config, run_record)
    if dataset.validation_log.dropped:
        print(f"Excluded: {dataset.validation_log.format_dropped()}", flush=True)
    if recipe_class.requires_images:
        check_images_exist(dataset.test)

    model = recipe_class.apply_evaluation_overrides(model, config, overridden_keys)
    print(f"Evaluating {model_source} on {', '.join(map(str, files['test']))}", flush=True)
    skipped_inputs = SkippedInputLog()
    _evaluate_test_split(model, dataset, config, workdir, skipped_inputs)
    return _get_exit_status(dataset, skipped_inputs)


def get_recipe_class(config: ConfigDict) -> type[Recipe]:
    """Returns the recipe class of `config.method`, after validating `config` with it."""
    recipe_class = get_method(config.method).import_recipe_class()
    recipe_class.validate_config(config)
    return recipe_class


def load_run_inputs(
    recipe_class: type[Recipe], config: ConfigDict, workdir_path: epath.Path, is_resuming: bool
) -> RunInputs:
    """Loads the data and the weights of a run, after running any pre-training that its recipe requires.

    Args:
        recipe_class: The method's recipe.
        config: The validated config.
        workdir_path: The workdir, which stores synthetic data and the pre-training run.
        is_resuming: Whether the run has checkpoints, and so needs no initial weights.

    Raises:
        InputError: With a list of all missing or invalid inputs.
    """
    files = run_on_primary_host(find_split_files, config.data, workdir_path)  # It may write files.
    errors = _check_split_files(files, required_split="train")
    dataset = None
    if not errors.messages:
        with errors.collect_errors("data"):
            dataset = read_dataset_splits(config.data, files)
            if recipe_class.requires_images:
                check_images_exist(dataset.train, dataset.validation, dataset.test)
    resources = recipe_class.load_resources(config, dataset, errors)

    initial_weights: InitialWeights[Any] = InitialWeights()
    if not is_resuming:
        pretraining_config = recipe_class.prepare_pretraining(config, workdir_path, errors)
        if pretraining_config is not None:
            run_training(pretraining_config, workdir_path / _PRETRAINING_DIRECTORY)
            config = copy.deepcopy(config)
            config.start = str(workdir_path / _PRETRAINING_DIRECTORY)
        initial_weights = recipe_class.load_initial_weights(config, dataset, resources, errors)
    errors.raise_if_any()
    assert dataset is not None
    return RunInputs(dataset, resources, initial_weights)


def _check_split_files(files: SplitFiles, required_split: str) -> InputErrorCollector:
    if required_split not in files:
        return InputErrorCollector([f"data.{required_split}: no data; set it to a graph file"])
    return InputErrorCollector(describe_missing_files(files))


def _find_evaluation_files(
    config: ConfigDict, workdir_path: epath.Path, overridden_keys: Container[str]
) -> SplitFiles:
    """Returns the test files, and those of the other splits that exist or are set on the command line.

    The other splits are optional: they add their classes, and the training split defines zero-shot triplets.
    """
    files = run_on_primary_host(find_split_files, config.data, workdir_path)  # It may write files.
    has_custom_test_split = config.data.test not in (AUTO, DEFAULT_VG150_DIRECTORY)
    if config.data.train == DEFAULT_VG150_DIRECTORY and has_custom_test_split:
        # VG150's classes would otherwise be added to those of the user's test data.
        return {"test": files["test"]} if "test" in files else {}
    return {
        split_name: paths
        for split_name, paths in files.items()
        if split_name == "test"
        or f"data.{split_name}" in overridden_keys
        or all(path.exists() for path in paths)
    }


def _restore_run(recipe: Recipe, checkpoints: CheckpointStore) -> tuple[TrainState, StaticState]:
    abstract_state = build_abstract_train_state(recipe.get_trainable_shapes(), recipe.optimizer, recipe.mesh)
    state = checkpoints.restore(abstract_state)
    step, last_step = int(state.step), recipe.stage_last_steps[-1]
    if step > last_step:
        raise InputError(f"the run is already at step {step}, but the config ends at step {last_step}")
    print(f"Resuming from step {step}", flush=True)
    return state, checkpoints.restore_static_state()


def _build_schedule(recipe: Recipe) -> LoopSchedule:
    config = recipe.config
    return LoopSchedule(
        last_step=recipe.stage_last_steps[-1],
        log_every=config.log_every,
        checkpoint_every=config.checkpoint_every,
        validate_every=config.validate_every,
        extra_validation_steps=recipe.stage_last_steps,
        profile_steps=parse_profile_steps(config.profile),
    )


def _evaluate_test_split(
    model: StoredModel,
    dataset: DatasetSplits,
    config: ConfigDict,
    workdir: Workdir,
    skipped_inputs: SkippedInputLog,
) -> None:
    """Prints each task's report, and writes metrics.json. Only the first task's keys have no prefix."""
    seen_triplets = dataset.collect_seen_triplets()
    metrics: Report = {}
    for task in parse_evaluation_tasks(config):
        if task in RESTRICTED_TASK_PROTOCOLS and not dataset.has_base_and_novel_predicates:
            continue
        evaluate = functools.partial(
            evaluate_model,
            graphs=dataset.test,
            vocabulary=dataset.vocabulary,
            split=dataset.class_split,
            config=config,
            task=task,
            skipped_inputs=skipped_inputs,
            seen_triplets=seen_triplets,
        )
        report = evaluate(model) | dataset.test_metadata
        print(f"\nTask: {task}. {format_report(report)}", flush=True)
        # For a fine-tuned model, also report the recall of the model before fine-tuning.
        if untuned_model := model.get_untuned_model():
            untuned_recalls = select_overall_recalls(evaluate(untuned_model))
            print(f"\n{format_comparison(report, untuned_recalls)}", flush=True)
            report |= {f"untuned/{key}": value for key, value in untuned_recalls.items()}
        prefix = f"{task}/" if metrics else ""
        metrics |= {prefix + key: value for key, value in report.items()}
    print(f"\nWrote {run_on_primary_host(workdir.write_metrics, metrics)}")


def _get_exit_status(dataset: DatasetSplits, skipped_inputs: SkippedInputLog) -> int:
    return int(bool(skipped_inputs.messages or dataset.validation_log.errors))
