"""Reports training progress on the terminal and in TensorBoard event files.

The metric writers of the `clu` library need TensorFlow, so the events are written with tensorboardX.
"""

import contextlib
import textwrap
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from clu import parameter_overview
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar, text
from tqdm import tqdm

from ovsgg_jax.models.layers import Params
from ovsgg_jax.training.multihost import is_primary_host
from ovsgg_jax.training.workdir import Workdir


class MetricWriter:
    """Writes the metrics of a run. Only the primary host writes events."""

    def __init__(self, workdir: Workdir, event_directory: Path, progress_bar: tqdm) -> None:
        """Starts a new event file.

        Args:
            workdir: The workdir, to which `upload_events` copies the events if it is remote.
            event_directory: The local directory of the event files.
            progress_bar: A bar whose position is the number of completed steps.
        """
        self._workdir = workdir
        self._event_directory = event_directory
        self._progress_bar = progress_bar
        self._record_writer = None
        if is_primary_host():
            event_directory.mkdir(parents=True, exist_ok=True)
            # SummaryWriter is unsuitable: a full disk kills its thread, and training then blocks forever.
            self._record_writer = RecordWriter(
                str(event_directory / f"events.out.tfevents.{time.time():.6f}")
            )
        self._write_event(file_version="brain.Event:2")
        # This makes TensorBoard discard what an interrupted run logged after its last checkpoint.
        self._write_event(step=progress_bar.n + 1, session_log=SessionLog(status=SessionLog.START))

    def advance_progress_bar(self) -> None:
        """Counts one completed step."""
        self._progress_bar.update()

    def write_parameter_overview(self, params: Params) -> None:
        """Prints the size of the trainable `params`, and writes a table of their shapes and shardings."""
        tqdm.write(f"Trainable parameters: {int(parameter_overview.count_parameters(params)):,}")
        table = parameter_overview.get_parameter_overview(params, include_stats="sharding")
        # TensorBoard renders Markdown, in which indented text keeps its alignment.
        summary = text("parameters", textwrap.indent(table, "    "))
        self._write_event(step=self._progress_bar.n + 1, summary=summary)

    def write_training_metrics(self, step: int, means: Mapping[str, float]) -> None:
        """Writes the `means` of the loss terms over the logging interval that ends at `step`."""
        for name, value in means.items():
            self._write_event(step=step, summary=scalar(f"train/{name}", value))
        if self._progress_bar.disable:  # The output is not a terminal.
            print(f"step {step}/{self._progress_bar.total}: loss {means['loss']:.4f}", flush=True)
        self._progress_bar.set_postfix(loss=f"{means['loss']:.3f}")

    def write_validation_metrics(self, step: int, report: Mapping[str, Any]) -> None:
        """Writes the validation `report` of `step`, except the recalls of individual predicates."""
        for name, value in report.items():
            if isinstance(value, float) and not name.startswith("predicate/"):
                self._write_event(step=step, summary=scalar(f"validation/{name.replace('@', '_')}", value))
        tqdm.write(f"step {step}: validation R@50 {report['R@50'] or 0:.2%}")

    def write_agreement(self, step: int, agreement: float | None) -> None:
        """Writes the student's `agreement` with the distillation teacher at `step`, unless it is None.

        It is the fraction of the teacher's top unannotated relations that the student also ranks highly.
        """
        if agreement is not None:
            self._write_event(step=step, summary=scalar("train/agreement", agreement))
            tqdm.write(f"step {step}: agreement with the teacher {agreement:.0%}")

    def upload_events(self) -> None:
        """Copies the event files to the workdir if it is remote."""
        if is_primary_host():
            self._workdir.upload_directory(self._event_directory)

    def close(self) -> None:
        """Closes the event file."""
        if self._record_writer is not None:
            with contextlib.suppress(OSError):  # Each write was flushed, so this would only repeat its error.
                self._record_writer.close()

    def _write_event(self, **fields: Any) -> None:
        if self._record_writer is not None:
            self._record_writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._record_writer.flush()


@contextlib.contextmanager
def open_metric_writer(workdir: Workdir, initial_step: int, last_step: int) -> Iterator[MetricWriter]:
    """Yields a writer for the run in `workdir`, which continues from `initial_step` to `last_step`."""
    disable = None if is_primary_host() else True  # With None, tqdm shows the bar only on a terminal.
    with (
        workdir.open_local_directory("events") as event_directory,
        tqdm(total=last_step, initial=initial_step, unit="step", disable=disable, dynamic_ncols=True) as bar,
        contextlib.closing(MetricWriter(workdir, event_directory, bar)) as writer,
    ):
        yield writer
