"""Implements `python -m ovsgg_jax.tables TABLE`, which reproduces a results table of a paper."""

import argparse
import dataclasses
from collections.abc import Sequence

from ovsgg_jax.errors import InputError
from ovsgg_jax.methods.ovsgtr.published import PUBLISHED_CHECKPOINTS
from ovsgg_jax.tables.formatting import format_table
from ovsgg_jax.tables.jobs import find_changed_inputs, read_job_metrics, run_jobs
from ovsgg_jax.tables.plan import JobPlanner, parse_assignments, sort_by_dependency
from ovsgg_jax.tables.statistics import format_statistics
from ovsgg_jax.tables.table import INPUTS, Table
from ovsgg_jax.tables.tiny import generate_tiny_inputs
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.multihost import run_on_primary_host
from ovsgg_jax.training.workdir import resolve_path

# Config keys that the table sets, and that the user cannot override.
_RESERVED_KEYS = ("data.train", "data.validation", "data.test", "data.augmentation", "evaluation.tasks")


def run_table(table: Table, arguments: argparse.Namespace, flags: Sequence[str]) -> int:
    """Runs a table's unfinished jobs and prints the table, or only prints under `--list` and `--show`.

    Args:
        table: The table to reproduce.
        arguments: The parsed options.
        flags: The remaining arguments, each of the form `--config.KEY=VALUE`.

    Returns:
        The exit status: 1 if inputs were skipped or were modified after the runs, and otherwise 0.

    Raises:
        InputError: An option or an input is invalid.
    """
    _check_replaced_runs(table, arguments.use)
    table = _select_rows(table, arguments.rows or "")
    planner = _build_planner(arguments, flags)
    row_jobs = [planner.plan_row(table, row) for row in table.rows]
    if not (jobs := sort_by_dependency(row_jobs)):
        raise InputError("the authors released no checkpoint for these rows; remove --released")
    for job in jobs:
        load_config(job.config, job.flags)  # Rejects an unknown key, also under --list and --show.

    warnings = []
    if arguments.list or arguments.show:
        warnings = [
            f"STALE: {path} was modified after these runs; rerun with a new --workdir."
            for path in run_on_primary_host(find_changed_inputs, jobs, planner)
        ]
        status = int(bool(warnings))
    else:
        status = run_jobs(jobs, planner)

    if arguments.list:
        commands = [f"# done: {job}" if read_job_metrics(job) else str(job) for job in jobs]
        print(*(f"# {warning}" for warning in warnings), *commands, sep="\n")
    else:
        reports = [read_job_metrics(job) if job else None for job in row_jobs]
        print("", *warnings, format_table(table, reports, planner), sep="\n")
    return status


def run_statistics(arguments: argparse.Namespace, flags: Sequence[str]) -> int:
    """Prints the table `statistics` and returns 0. `arguments` and `flags` are as for `run_table`."""
    if arguments.list or arguments.rows or arguments.released or arguments.use:
        raise InputError("statistics has no runs, so it takes none of --list, --rows, --released and --use")
    print(format_statistics(_build_planner(arguments, flags)))
    return 0


def _check_replaced_runs(table: Table, use_arguments: Sequence[str]) -> None:
    """Raises InputError unless each `--use RUN=MODEL` names a run of `table`."""
    run_names = {run.name for row in table.rows for run in (row.run, row.run.pretraining_run) if run}
    if unknown_names := parse_assignments(use_arguments).keys() - run_names:
        raise InputError(
            f"--use: this table has no run {min(unknown_names)}; it has {', '.join(sorted(run_names))}"
        )


def _select_rows(table: Table, label_text: str) -> Table:
    rows = tuple(row for row in table.rows if label_text.lower() in row.label.lower())
    if not rows:
        labels = "; ".join(row.label for row in table.rows)
        raise InputError(f"--rows: no label contains {label_text!r}; the labels are: {labels}")
    return dataclasses.replace(table, rows=rows)


def _build_planner(arguments: argparse.Namespace, flags: Sequence[str]) -> JobPlanner:
    if unknown_flags := [flag for flag in flags if not flag.startswith("--config.")]:
        raise InputError(f"unknown argument {unknown_flags[0]!r}; write each override as --config.KEY=VALUE")
    overrides = parse_assignments(flag.removeprefix("--config.") for flag in flags)
    if reserved_keys := [key for key in _RESERVED_KEYS if key in overrides]:
        raise InputError(f"the table sets {reserved_keys[0]} itself; its inputs are --{', --'.join(INPUTS)}")

    user_paths = {name: path for name in INPUTS if (path := getattr(arguments, name))}
    root_directory = resolve_path(
        arguments.workdir or ("runs/tables-tiny" if arguments.tiny else "runs/tables")
    )
    if not arguments.tiny:
        input_paths = {
            name: resolve_path(user_paths.get(name, spec.default_path)) for name, spec in INPUTS.items()
        }
    elif user_paths or arguments.released:
        raise InputError(
            "--tiny generates its own data for a small model; remove the input options and --released"
        )
    else:
        input_paths = run_on_primary_host(generate_tiny_inputs, root_directory)

    replacement_models = {
        run_name: model if model in PUBLISHED_CHECKPOINTS else str(resolve_path(model))
        for run_name, model in parse_assignments(arguments.use).items()
    }
    return JobPlanner(
        root_directory, input_paths, overrides, replacement_models, arguments.released, arguments.tiny
    )
