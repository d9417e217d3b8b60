"""Validates and runs the jobs (training and evaluation commands) that reproduce a paper's table."""

from collections.abc import Iterable, Mapping, Sequence

import jax
from etils import epath

from ovsgg_jax.errors import InputError
from ovsgg_jax.evaluation import Report
from ovsgg_jax.storage.hashing import hash_bytes, hash_repr
from ovsgg_jax.tables.plan import JobPlanner, TrainerJob
from ovsgg_jax.tables.table import INPUTS
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.config_resolution import resolve_batch_size
from ovsgg_jax.training.multihost import run_on_primary_host
from ovsgg_jax.training.recipe import InputErrorCollector
from ovsgg_jax.training.trainer import get_recipe_class, load_run_inputs, run_trainer
from ovsgg_jax.training.workdir import Workdir, read_json, write_json
from ovsgg_jax.weights.hub import resolve_model

# A workdir's name depends only on the paths of its inputs, so this file records their contents.
_CHECKSUMS_FILE = "inputs.json"
_HASHED_FILE_PATTERNS = "*.jsonl", "scenes.json", "*.safetensors", "model/*.safetensors"


def read_job_metrics(job: TrainerJob) -> Report | None:
    """Returns the metrics of `job`, or None if it has not finished."""
    return run_on_primary_host(Workdir(job.workdir).read_metrics)


def run_jobs(jobs: Sequence[TrainerJob], planner: JobPlanner) -> int:
    """Validates all unfinished jobs, and then runs them.

    Args:
        jobs: The jobs, each after its dependency.
        planner: The planner that built `jobs`.

    Returns:
        The exit status: 1 if a job skipped an invalid image or record, and otherwise 0.

    Raises:
        InputError: An input is missing or invalid, or its checksum differs from an earlier run's.
    """
    checksums_path = planner.root_directory / _CHECKSUMS_FILE
    pending_jobs = [job for job in jobs if read_job_metrics(job) is None]
    check_inputs_exist({name for job in pending_jobs for name in job.input_names}, planner.input_paths)
    checksums = run_on_primary_host(_verify_checksums, _list_input_paths(jobs, planner), checksums_path)
    print(f"Runs and evaluations: {len(jobs)}, of which {len(jobs) - len(pending_jobs)} are done", flush=True)
    errors = InputErrorCollector()
    for job in pending_jobs:
        with errors.collect_errors(job.workdir.name):
            _validate_job(job)
    errors.raise_if_any()
    run_on_primary_host(write_json, checksums_path, checksums)

    status = 0
    for number, job in enumerate(pending_jobs, start=1):
        print(f"\n[{number} of {len(pending_jobs)}] {job}", flush=True)
        status |= run_trainer(load_config(job.config, job.flags), job.flags, str(job.workdir), job.mode)
        jax.clear_caches()  # Otherwise the executables of every run stay in device memory.
    return status


def find_changed_inputs(jobs: Sequence[TrainerJob], planner: JobPlanner) -> list[str]:
    """Returns the input paths of `planner` that were modified after the finished `jobs` ran."""
    checksums = read_json(planner.root_directory / _CHECKSUMS_FILE) or {}
    finished_jobs = [job for job in jobs if Workdir(job.workdir).read_metrics() is not None]
    changed_paths = []
    for path in _list_input_paths(finished_jobs, planner):
        if str(path) in checksums:
            is_changed = checksums[str(path)] != _compute_input_checksum(path)
        else:  # Commands run from the output of --list record no checksum, so compare modification times.
            consumers = [job for job in finished_jobs if path in _list_input_paths([job], planner)]
            metrics_mtime = min((job.workdir / "metrics.json").stat().mtime for job in consumers)
            is_changed = any(file.stat().mtime > metrics_mtime for file in _list_hashed_files(path))
        if is_changed:
            changed_paths.append(str(path))
    return changed_paths


def check_inputs_exist(input_names: Iterable[str], input_paths: Mapping[str, epath.Path]) -> None:
    """Raises an InputError that lists each of `input_names` whose entry in `input_paths` does not exist."""
    messages = [
        f"--{name}: {input_paths[name]} does not exist. Expected {INPUTS[name].description}, "
        f"from {INPUTS[name].created_by}"
        for name in sorted(input_names)
        if not input_paths[name].exists()
    ]
    if messages:
        InputErrorCollector(
            [*messages, "See docs/guides/reproducing.md. --tiny needs no data"]
        ).raise_if_any()


def _validate_job(job: TrainerJob) -> None:
    """Reads the data of `job`, and downloads any weights that no earlier job produces."""
    config = load_config(job.config, job.flags)
    recipe_class = get_recipe_class(config)
    recorded_config = Workdir(job.workdir).read_config()
    if job.mode == "train":
        resolve_batch_size(config, recorded_config)
    elif job.dependency is None:
        # `start` is the config key of the initial checkpoint.
        resolve_model(config.start)
    loads_initial_weights = job.mode == "train" and job.dependency is None and recorded_config is None
    dataset = load_run_inputs(
        recipe_class, config, job.workdir, is_resuming=not loads_initial_weights
    ).dataset
    if dataset.class_split.novel_predicates and not dataset.has_base_and_novel_predicates:
        raise InputError(
            f"the data needs both base and novel predicates of the split {dataset.class_split.name}"
        )


def _verify_checksums(paths: Iterable[epath.Path], checksums_path: epath.Path) -> dict[str, str]:
    """Returns the recorded checksums plus those of `paths`. Raises InputError on a mismatch."""
    checksums = read_json(checksums_path) or {}
    for path in paths:
        checksum = _compute_input_checksum(path)
        if (expected_checksum := checksums.setdefault(str(path), checksum)) != checksum:
            raise InputError(
                f"checksum mismatch for {path}: the runs in {checksums_path.parent} used "
                f"{expected_checksum}, but it is now {checksum}; use a new --workdir"
            )
    return checksums


def _list_input_paths(jobs: Sequence[TrainerJob], planner: JobPlanner) -> list[epath.Path]:
    """Returns the existing datasets that `jobs` read, and the models that replace training runs."""
    data_paths = {planner.input_paths[name] for job in jobs for name in job.input_names}
    model_paths = map(epath.Path, planner.replacement_models.values() if jobs else ())
    return sorted(path for path in data_paths.union(model_paths) if path.exists())


def _list_hashed_files(path: epath.Path) -> list[epath.Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for pattern in _HASHED_FILE_PATTERNS for file in path.glob(pattern))


def _compute_input_checksum(path: epath.Path) -> str:
    return hash_repr([hash_bytes(file.read_bytes()) for file in _list_hashed_files(path)])
