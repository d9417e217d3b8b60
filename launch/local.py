"""Train with several processes on this machine, on the CPU or on one GPU each."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from .commands import (
    TRAINER_PROGRAM,
    Command,
    LauncherArgumentParser,
    get_exit_status,
    parse_positive_int,
    report_spawn_error,
)

# The trainer exits with this status once it has saved a checkpoint on SIGTERM.
_CHECKPOINTED_STATUS = 128 + signal.SIGTERM
# After one process fails, the others cannot agree on a step to checkpoint, so their timeout is short.
_FAILURE_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.05


def plan(
    arguments: Sequence[str],
    processes: int,
    *,
    gpus: bool = False,
    cpu_devices: int = 1,
    program: Sequence[str] = (sys.executable, *TRAINER_PROGRAM),
) -> list[Command]:
    """Builds one command per process. The coordinator address is a currently free port of 127.0.0.1.

    Args:
        arguments: The arguments of `program`.
        processes: The number of processes.
        gpus: Whether each process uses one GPU instead of the CPU.
        cpu_devices: The number of CPU devices per process, if `gpus` is False.
        program: The executable and its leading arguments.

    Returns:
        The commands, ordered by process ID.

    Raises:
        ValueError: `gpus` is True and CUDA_VISIBLE_DEVICES lists fewer than `processes` GPUs.
    """
    if gpus:
        environments = [{"CUDA_VISIBLE_DEVICES": gpu_id} for gpu_id in _get_gpu_ids(processes)]
    else:
        environments = [{"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cpu_devices)}] * processes
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    distributed_flags = ["--coordinator", f"127.0.0.1:{port}", "--processes", str(processes)]
    return [
        Command([*program, *arguments, *distributed_flags, "--process-id", str(process_id)], environment)
        for process_id, environment in enumerate(environments)
    ]


def run_together(
    commands: Sequence[Command],
    *,
    grace: float = 300,
    timeout: float | None = None,
    env: Mapping[str, str] | None = None,
    output: IO[Any] | None = None,
) -> int:
    """Runs commands concurrently. No process or descendant outlives the call.

    Args:
        commands: The commands to run.
        grace: The seconds that the processes have to save a checkpoint after a stop signal.
        timeout: The maximum run time in seconds, or None for no limit.
        env: Variables to add to each process's environment.
        output: A file for the standard output and error of all processes.

    Returns:
        The exit status of the first process to fail; otherwise 143 if the processes stopped on a signal,
        137 if they had to be killed, and 0 if they finished.

    Raises:
        TimeoutError: `timeout` expired. The processes have been killed.
    """
    children: list[subprocess.Popen[bytes]] = []
    with _record_stop_signals() as stop_signals:
        try:
            with _create_process_group() as process_group:
                for command in commands:
                    child = subprocess.Popen(
                        command.arguments,
                        env={**os.environ, **(env or {}), **command.environment},
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=output,
                        process_group=process_group,
                    )
                    children.append(child)
                return _supervise_processes(children, stop_signals, grace, timeout)
        finally:
            for child in children:
                child.kill()
                child.wait()


def _supervise_processes(
    children: Sequence[subprocess.Popen[bytes]],
    stop_signals: Sequence[int],
    grace_period_seconds: float,
    timeout: float | None,
) -> int:
    """Polls `children` until all have exited or must be killed, and returns the exit status."""
    running_children = dict(enumerate(children))
    start_time, deadline = time.monotonic(), float("inf")
    failure_status, has_checkpointed, has_sent_sigterm = 0, False, False
    while True:
        now = time.monotonic()
        for process_id, child in list(running_children.items()):
            if (returncode := child.poll()) is None:
                continue
            del running_children[process_id]
            if returncode == _CHECKPOINTED_STATUS:
                has_checkpointed = True
                deadline = min(deadline, now + grace_period_seconds)
            elif returncode and not failure_status:
                failure_status = get_exit_status(returncode)
                deadline = min(deadline, now + _FAILURE_TIMEOUT_SECONDS)
                print(f"launch: process {process_id} failed with status {failure_status}", file=sys.stderr)
        if not running_children:
            return failure_status or (_CHECKPOINTED_STATUS if has_checkpointed else 0)
        if (stop_signals or failure_status) and not has_sent_sigterm:
            has_sent_sigterm = True
            deadline = min(deadline, now + grace_period_seconds)
            if not failure_status:
                print(
                    f"launch: waiting up to {grace_period_seconds:g} s for a checkpoint; "
                    "press Ctrl-C again to kill",
                    file=sys.stderr,
                )
            # Signal the trainers, not the process group: they need their data workers until they have saved.
            for child in running_children.values():
                child.terminate()
        if now > deadline or stop_signals.count(signal.SIGINT) > 1:
            print(
                f"launch: killing the processes still running: {sorted(running_children)}",
                file=sys.stderr,
            )
            return failure_status or 128 + signal.SIGKILL
        if timeout is not None and now > start_time + timeout:
            raise TimeoutError(
                f"processes {sorted(running_children)} were still running after timeout={timeout:g} s"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)


@contextmanager
def _create_process_group() -> Iterator[int]:
    """Yields the ID of a process group that is killed when the block or this process ends, even by SIGKILL.

    The group leader blocks on a pipe, and kills the group when the pipe closes. A separate group also does
    not receive the terminal's Ctrl-C.
    """
    command = ["/bin/sh", "-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as group_leader:
        yield group_leader.pid


@contextmanager
def _record_stop_signals() -> Iterator[list[int]]:
    """Yields a list to which each received SIGTERM, SIGINT and SIGHUP is appended."""
    stop_signals: list[int] = []
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN:
                continue  # Under nohup, SIGHUP stays ignored.
            previous_handlers[signal_number] = signal.signal(
                signal_number, lambda received, _: stop_signals.append(received)
            )
    try:
        yield stop_signals
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _get_gpu_ids(count: int) -> list[str]:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return [str(index) for index in range(count)]
    gpu_ids = visible_devices.replace(",", " ").split()
    if len(gpu_ids) < count:
        raise ValueError(f"{count} processes need a GPU each, but CUDA_VISIBLE_DEVICES={visible_devices!r}")
    return gpu_ids[:count]


def _build_parser() -> LauncherArgumentParser:
    parser = LauncherArgumentParser("local", __doc__)
    parser.add_argument(
        "--processes", type=parse_positive_int, required=True, metavar="N", help="number of processes"
    )
    devices = parser.add_mutually_exclusive_group()
    devices.add_argument("--gpus", action="store_true", help="use one NVIDIA GPU per process, not the CPU")
    devices.add_argument(
        "--cpu-devices",
        type=parse_positive_int,
        default=1,
        metavar="N",
        help="CPU devices per process (default: 1)",
    )
    parser.add_grace_argument()
    parser.add_argument(
        "--python", default=sys.executable, metavar="PATH", help="interpreter (default: the launcher's)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the launcher with the arguments `argv` (default: `sys.argv[1:]`), and returns the exit status."""
    parser = _build_parser()
    options = parser.parse_options(argv)
    parser.validate_program_arguments(options)
    try:
        commands = plan(
            options.program_arguments,
            options.processes,
            gpus=options.gpus,
            cpu_devices=options.cpu_devices,
            program=(options.python, *options.program),
        )
    except ValueError as error:
        parser.error(str(error))
    if options.dry_run:
        print(*(f"{command} &" for command in commands), "wait", sep="\n")
        return 0
    try:
        return run_together(commands, grace=options.grace)
    except OSError as error:
        return report_spawn_error(error)


if __name__ == "__main__":
    sys.exit(main())
