"""Converts the rows of a table to trainer commands."""

import dataclasses
import shlex
from collections.abc import Iterable, Mapping

from etils import epath

from ovsgg_jax.datasets.reader import SPLIT_NAMES
from ovsgg_jax.errors import InputError
from ovsgg_jax.storage.hashing import hash_repr
from ovsgg_jax.tables.table import INPUTS, Paper, Row, RunSpec, Table
from ovsgg_jax.training.workdir import RUNTIME_CONFIG_KEYS

Overrides = Mapping[str, str]
"""Config values by dotted key."""

_TINY_OVERRIDES = {"steps": "4", "batch_size": "8"}


@dataclasses.dataclass(frozen=True)
class TrainerJob:
    """One trainer command, which `str(job)` formats. It is finished once `workdir` has a metrics.json.

    Attributes:
        config: The value of `--config`.
        mode: "train" or "eval".
        overrides: The config overrides.
        workdir: The value of `--workdir`.
        input_names: The keys of `INPUTS` that the job reads.
        dependency: The job that produces the model that this one starts from or evaluates.
    """

    config: str
    mode: str
    overrides: Overrides
    workdir: epath.Path
    input_names: frozenset[str]
    dependency: "TrainerJob | None"

    @property
    def flags(self) -> list[str]:
        """The overrides as `--config.KEY=VALUE` arguments."""
        return format_flags(self.overrides)

    def __str__(self) -> str:
        options = f"--config={self.config}", f"--mode={self.mode}", f"--workdir={self.workdir}"
        return shlex.join(["python", "-m", "ovsgg_jax.main", *options, *self.flags])


@dataclasses.dataclass(frozen=True)
class JobPlanner:
    """Builds the jobs of a table from the command-line options.

    Attributes:
        root_directory: The parent of all workdirs.
        input_paths: The path for each key of `INPUTS`.
        user_overrides: The `--config.KEY=VALUE` arguments.
        replacement_models: The existing model to use instead of training, by run name (`--use RUN=MODEL`).
        use_released: Whether to evaluate the authors' released checkpoints instead of training.
        is_tiny: Whether to run a smoke test, with small models on synthetic data.
    """

    root_directory: epath.Path
    input_paths: Mapping[str, epath.Path]
    user_overrides: Overrides
    replacement_models: Mapping[str, str]
    use_released: bool
    is_tiny: bool

    def get_replacement_model(self, run: RunSpec) -> str:
        """Returns the model that replaces `run`, or "" if there is none."""
        return self.replacement_models.get(run.name) or (run.released_checkpoint if self.use_released else "")

    def get_common_overrides(self, paper: Paper) -> dict[str, str]:
        """Returns the overrides of all runs of `paper`, including the user's and the data paths."""
        data_paths = {f"data.{name}": self._get_split_path(name) for name in SPLIT_NAMES}
        tiny_overrides = _TINY_OVERRIDES if self.is_tiny else {}
        return {**paper.default_overrides, **tiny_overrides, **self.user_overrides, **data_paths}

    def plan_row(self, table: Table, row: Row) -> TrainerJob | None:
        """Returns the job whose metrics fill `row` of `table`, or None if `--released` has no checkpoint."""
        if self.use_released and not self.get_replacement_model(row.run):
            return None
        model, training_job = self._plan_training(row.run, table.paper)
        if (
            training_job
            and table.split_name == "test"
            and not (row.evaluation_overrides or row.evaluation_run)
        ):
            return training_job  # Training ends with this evaluation.
        run = dataclasses.replace(row.evaluation_run or row.run, variant="scores", overrides=())
        # `start` is the config key of the initial checkpoint.
        overrides = {"data.test": self._get_split_path(table.split_name), "start": model}
        overrides |= parse_assignments(row.evaluation_overrides)
        return self._build_job(run, table.paper, "eval", overrides, training_job)

    def _plan_training(self, run: RunSpec, paper: Paper) -> tuple[str, TrainerJob | None]:
        """Returns the location of the model of `run`, and the job that trains it unless it is replaced."""
        if model := self.get_replacement_model(run):
            return model, None
        overrides = {
            key: value.format_map(self.input_paths) for key, value in parse_assignments(run.overrides).items()
        }
        dependency = None
        if run.pretraining_run:
            overrides["start"], dependency = self._plan_training(run.pretraining_run, paper)
        if run.config == "pretrain" and self.get_common_overrides(paper)["protocol"] != "published":
            # Selecting the teacher on validation data would leak that data's novel annotations.
            overrides["data.validation"] = ""
        job = self._build_job(run, paper, "train", overrides, dependency)
        return str(job.workdir), job

    def _build_job(
        self, run: RunSpec, paper: Paper, mode: str, run_overrides: Overrides, dependency: TrainerJob | None
    ) -> TrainerJob:
        if self.is_tiny:
            run = dataclasses.replace(run, preset="tiny")
        overrides = {**self.get_common_overrides(paper), "evaluation.tasks": run.tasks, **run_overrides}
        # The workdir's name hashes the overrides, which include the initial model's path. A result is thus
        # never reused for different settings.
        hash_input = repr(sorted(exclude_runtime_keys(overrides).items())).replace(
            str(self.root_directory), ""
        )
        workdir = self.root_directory / f"{run.name}-{hash_repr(hash_input)[:8]}"
        overrides = {**paper.unhashed_overrides, **overrides}
        input_names = {"data", *(name for name in INPUTS if f"{{{name}}}" in "".join(run.overrides))}
        return TrainerJob(
            f"{run.config}:{run.preset}", mode, overrides, workdir, frozenset(input_names), dependency
        )

    def _get_split_path(self, split_name: str) -> str:
        return str(self.input_paths["data"] / f"{split_name}.jsonl")


def sort_by_dependency(jobs: Iterable[TrainerJob | None]) -> list[TrainerJob]:
    """Returns `jobs` and their dependencies without duplicates, each after its dependency. Skips None."""

    def list_with_dependencies(job: TrainerJob | None) -> list[TrainerJob]:
        return [*list_with_dependencies(job.dependency), job] if job else []

    return list(
        {str(job.workdir): job for last_job in jobs for job in list_with_dependencies(last_job)}.values()
    )


def format_flags(overrides: Overrides) -> list[str]:
    """Formats `overrides` as `--config.KEY=VALUE` arguments."""
    return [f"--config.{key}={value}" for key, value in overrides.items()]


def parse_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Parses `assignments` of the form KEY=VALUE. Raises InputError for one without "="."""
    values = {}
    for assignment in assignments:
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"{key!r} needs a value, as in {key}=VALUE")
        values[key] = value
    return values


def exclude_runtime_keys(overrides: Overrides) -> Overrides:
    """Returns those of `overrides` that can change a result."""
    return {key: value for key, value in overrides.items() if key not in RUNTIME_CONFIG_KEYS}
