"""Traces the steps in `config.profile` with the JAX profiler."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ovsgg_jax.errors import InputError
from ovsgg_jax.training.multihost import is_primary_host
from ovsgg_jax.training.workdir import Workdir


def parse_profile_steps(value: str) -> range:
    """Returns the steps that `value` selects: "" for none, "20" for one, or "20-25" for an inclusive range.

    Raises:
        InputError: If `value` has another form, or selects no step from 1 on.
    """
    if not value:
        return range(0)
    match = re.fullmatch(r"([0-9]{1,12})(?:-([0-9]{1,12}))?", value)
    steps = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not steps or steps.start < 1:
        raise InputError(
            f"profile is {value!r}; expected a step or a range of steps from 1 on, such as 20-25"
        )
    return steps


@contextlib.contextmanager
def open_step_profiler(
    profile_steps: range, remaining_steps: range, pending_results: list[Any], workdir: Workdir
) -> Iterator[Callable[[int], contextlib.AbstractContextManager[None]]]:
    """Yields a function that maps a step to the context manager in which to run it.

    Args:
        profile_steps: The steps to trace.
        remaining_steps: The steps that the loop will run.
        pending_results: A list to which the loop appends each step's outputs. Dispatch is asynchronous, so
            the trace waits for them before it starts and before it stops.
        workdir: Receives the trace, in profile/.
    """
    traced_steps = range(
        max(profile_steps.start, remaining_steps.start), min(profile_steps.stop, remaining_steps.stop)
    )
    if profile_steps and not traced_steps:
        print("No profile will be written: this run includes none of the steps in config.profile", flush=True)
    if not is_primary_host():
        traced_steps = range(0)

    @contextlib.contextmanager
    def profile_step(step: int) -> Iterator[None]:
        if step in traced_steps[:1]:
            jax.block_until_ready(pending_results)
            active_trace.enter_context(_record_trace(workdir))
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if step in traced_steps[-1:]:
            jax.block_until_ready(pending_results)
            active_trace.close()

    with contextlib.ExitStack() as active_trace:
        yield profile_step


@contextlib.contextmanager
def _record_trace(workdir: Workdir) -> Iterator[None]:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Tracing Python would slow the input threads, and distort the profile.
    with workdir.open_local_directory("profile") as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            yield
        workdir.upload_directory(directory)
    print(f"The profile is in {workdir.path / 'profile'}", flush=True)
