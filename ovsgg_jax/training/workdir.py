"""The files in a run's directory, which may be on gs://. docs/reference/training-config.md lists them."""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from etils import epath
from flax.traverse_util import flatten_dict

from ovsgg_jax.errors import InputError
from ovsgg_jax.registry import RENAMED_METHODS
from ovsgg_jax.storage.files import TEMPORARY_PREFIX, write_file_atomically
from ovsgg_jax.storage.remote import get_checked_path, is_remote_path
from ovsgg_jax.weights.folder import METADATA_FILE, save_model
from ovsgg_jax.weights.hub import WORKDIR_MODEL_DIRECTORY
from ovsgg_jax.weights.stored_model import StoredModel

FORMAT_VERSION = 1
RUNTIME_CONFIG_KEYS = (
    *("fsdp", "microbatches", "model.recompute", "data.threads"),
    *("log_every", "checkpoint_every", "profile"),
)
"""The config keys that affect the speed, memory use and logging of a run, and not its result.

`model.recompute` is gradient checkpointing.
"""
# A resumed run may change the keys that start with one of these.
_MUTABLE_KEY_PREFIXES = (
    *RUNTIME_CONFIG_KEYS,
    # `compare_every` is the number of steps between comparisons of the student with its teacher.
    *("name", "steps", "epochs", "validate_every", "compare_every"),
    # The stored section `found` has the values that are derived from the data.
    *("evaluation.", "data.test", "found.vocabulary"),
)


class Workdir:
    """Reads and writes the files of one run.

    Attributes:
        path: The absolute path of the directory.
        model_directory: The directory of the best model.
        checkpoint_directory: The directory of the `CheckpointStore`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Refers to the local or remote `path`, which need not exist."""
        self.path = resolve_path(path)
        if "[" in str(self.path):
            raise InputError(f"--workdir={self.path}: Orbax cannot restore from a path that contains '['")
        self.model_directory = self.path / WORKDIR_MODEL_DIRECTORY
        self.checkpoint_directory = self.path / "checkpoints"
        self._config_path = self.path / "config.json"
        self._best_record_path = self.path / "best.json"
        self._metrics_path = self.path / "metrics.json"

    @property
    def has_checkpoints(self) -> bool:
        steps_directory = self.checkpoint_directory / "steps"
        return steps_directory.exists() and bool(ocp.utils.checkpoint_steps(steps_directory))

    def read_config(self) -> dict[str, Any] | None:
        """Returns the content of config.json, or None if no run has saved a checkpoint or a model here.

        Raises:
            InputError: If the directory has unrelated files of those names, or is from a later release.
        """
        record = read_json(self._config_path)
        if record is None:
            if self.model_directory.exists() or self.checkpoint_directory.exists():
                raise InputError(
                    f"{self.path} contains model/ or checkpoints/ but no config.json; choose a new --workdir"
                )
            return None
        if not isinstance(record, dict) or "format_version" not in record or "data" not in record:
            raise InputError(f"{self._config_path} is not the config of a run; choose a new --workdir")
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.path} was written by a later release; upgrade ovsgg-jax")
        record["method"] = RENAMED_METHODS.get(record["method"], record["method"])
        return record if self.has_checkpoints or self.model_directory.exists() else None

    def check_config(self, config: dict[str, Any]) -> None:
        """Raises InputError if `config` differs from config.json in a key that is fixed for a run."""
        recorded_values = flatten_dict(self.read_config() or {}, sep=".")
        current_values = flatten_dict(
            json.loads(json.dumps(config)), sep="."
        )  # JSON turns tuples into lists.
        differences = [
            f"{key} was {recorded_values[key]!s:.80} and is now {value!s:.80}"
            for key, value in current_values.items()
            if recorded_values.get(key, value) != value and not key.startswith(_MUTABLE_KEY_PREFIXES)
        ]
        if differences:
            summary = f"{self.path} contains another run; choose a new --workdir."
            raise InputError("\n  ".join([summary, *differences]))

    def write_config(self, config: dict[str, Any]) -> None:
        """Writes `config` to config.json, and removes stale files of an earlier attempt at the run."""
        if self.read_config() is None:
            self._best_record_path.unlink(missing_ok=True)
        write_json(self._config_path, {"format_version": FORMAT_VERSION} | config)
        for directory in (self.path, self.model_directory):
            # A run that is killed while saving its model leaves these behind.
            for temporary_directory in directory.glob(f"{TEMPORARY_PREFIX}*"):
                temporary_directory.rmtree()

    def read_best_record(self) -> dict[str, Any] | None:
        """Returns best.json: the model's "step" and "R@50", and the last validated step, "considered"."""
        return read_json(self._best_record_path)

    def save_model_if_best(self, model: StoredModel, step: int, recall: float | None) -> None:
        """Saves `model` unless an earlier one had a higher recall, and updates best.json.

        Args:
            model: The model after `step`.
            step: The number of completed steps.
            recall: Its validation R@50. None, for a run without validation data, always saves the model.
        """
        best_record = self.read_best_record()
        if recall is None or best_record is None or recall >= best_record["R@50"]:
            with self.open_local_directory(WORKDIR_MODEL_DIRECTORY) as directory:
                save_model(model, directory, replace=True)
                self.upload_directory(directory)
            best_record = {"step": step, "R@50": recall}
        write_json(self._best_record_path, best_record | {"considered": step})

    def read_metrics(self) -> dict[str, Any] | None:
        """Returns the content of metrics.json, or None if it does not exist."""
        return read_json(self._metrics_path)

    def write_metrics(self, report: dict[str, Any]) -> str:
        """Writes `report` to metrics.json and returns its path. An older report moves to metrics.N.json."""
        path = self._metrics_path
        if path.exists() and read_json(path) != report:
            backup_paths = (path.with_suffix(f".{number}.json") for number in itertools.count(1))
            path.rename(next(backup_path for backup_path in backup_paths if not backup_path.exists()))
        write_json(path, report)
        return str(path)

    @contextlib.contextmanager
    def open_local_directory(self, name: str) -> Iterator[Path]:
        """Yields a local path for the subdirectory `name`, for libraries that write only local files.

        For a remote workdir, the path is temporary, and must be passed to `upload_directory`.
        """
        if not is_remote_path(self.path):
            yield Path(self.path / name)
            return
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield Path(temporary_directory, name)

    def upload_directory(self, local_directory: Path) -> None:
        """Copies `local_directory`, from `open_local_directory`, to the workdir if that is remote."""
        if not is_remote_path(self.path):
            return
        files = filter(Path.is_file, local_directory.rglob("*"))
        # A model's metadata file is uploaded last, because it marks the model directory as complete.
        for file in sorted(files, key=lambda file: file.name == METADATA_FILE):
            epath.Path(file).copy(self.path / file.relative_to(local_directory.parent), overwrite=True)


def resolve_path(path: str | os.PathLike[str]) -> epath.Path:
    """Returns the local or remote `path` as an absolute path."""
    return get_checked_path(path if is_remote_path(path) else Path(path).expanduser().resolve())


def read_json(path: epath.Path) -> Any:
    """Returns the JSON value in `path`, or None if there is no such file. Invalid JSON raises InputError."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def write_json(path: epath.Path, content: dict[str, Any]) -> None:
    """Atomically writes `content` as JSON to the local or remote `path`."""
    text = json.dumps(content, indent=2) + "\n"
    if is_remote_path(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")  # An upload to a bucket is already atomic.
        return
    with write_file_atomically(Path(path)) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
