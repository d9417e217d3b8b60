"""Coordination between the processes of a run. With a single process, no function communicates."""

import contextlib
import ipaddress
import os
import pickle
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from ovsgg_jax.errors import InputError


def initialize_distributed(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Connects this process to the others. If all arguments are None, JAX detects a TPU pod or Slurm job.

    Args:
        coordinator: The HOST:PORT at which process 0 listens.
        process_count: The total number of processes.
        process_id: The index of this process, from 0.

    Raises:
        InputError: If the arguments are incomplete or invalid, or no cluster is detected.
    """
    if coordinator is None and process_count is None and process_id is None:
        try:
            jax.distributed.initialize()
        except ValueError:
            raise InputError(
                "--distributed found no TPU pod or Slurm job; pass --coordinator, --processes and "
                "--process-id instead"
            ) from None
        return
    if (
        coordinator is None
        or process_count is None
        or process_id is None
        or not 0 <= process_id < process_count
    ):
        raise InputError(
            "pass all of --coordinator HOST:PORT, --processes N and --process-id, from 0 to N - 1; got "
            f"--coordinator={coordinator}, --processes={process_count} and --process-id={process_id}"
        )
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=_choose_bind_address(coordinator),
    )


def _choose_bind_address(coordinator: str) -> str | None:
    """Returns where process 0 listens. None means $JAX_COORDINATOR_BIND_ADDRESS, or every interface."""
    match = re.fullmatch(r"(\[.+\]|[^:]+):(\d+)", coordinator)
    if match is None or not 0 < int(match[2]) < 2**16:
        raise InputError(f"--coordinator must be HOST:PORT, as in 10.0.0.1:1234, not {coordinator!r}")
    if "JAX_COORDINATOR_BIND_ADDRESS" in os.environ:
        return None
    host = match[1].strip("[]")
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return coordinator
    if host == "localhost":
        return coordinator
    try:
        addresses = [ipaddress.ip_address(info[4][0]) for info in socket.getaddrinfo(host, None)]
    except socket.gaierror:  # A cluster's DNS may list a host only some time after it starts.
        return None
    # Debian maps a machine's own name to 127.0.1.1, while the other hosts resolve it to a network address.
    return None if any(address.is_loopback for address in addresses) else coordinator


def is_primary_host() -> bool:
    """Returns whether this is process 0, which prints and writes files."""
    return jax.process_index() == 0


def all_gather_objects[Value](value: Value) -> list[Value]:
    """Returns the picklable `value` of every process, in order of process index. All must call it."""
    if jax.process_count() == 1:
        return [value]
    pickled_bytes = np.frombuffer(pickle.dumps(value), np.uint8)
    max_length = int(multihost_utils.process_allgather(np.int32(len(pickled_bytes))).max())
    # Padded to a power of two, so that few sizes are compiled. Unpickling ignores the padding.
    padded_bytes = np.pad(pickled_bytes, (0, (1 << max_length.bit_length()) - len(pickled_bytes)))
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded_bytes)]


def run_on_primary_host[Value](function: Callable[..., Value], *arguments: Any) -> Value:
    """Calls `function(*arguments)` on process 0 only, once every process has reached this call.

    Use it for functions that write files. Every process gets the result, or the InputError or OSError.
    """
    if jax.process_count() == 1:
        return function(*arguments)
    multihost_utils.sync_global_devices("run_on_primary_host")
    try:
        result_or_error: Any = function(*arguments) if is_primary_host() else None
    except (InputError, OSError) as error:
        result_or_error = error
    result_or_error = all_gather_objects(result_or_error)[0]
    if isinstance(result_or_error, Exception):
        raise result_or_error
    return result_or_error


@contextlib.contextmanager
def watch_preemption() -> Iterator[Callable[[int], bool]]:
    """Yields a function to call with each step number.

    After any process receives SIGTERM, it returns true on all processes at the same step.
    """
    if jax.distributed.is_initialized() or threading.current_thread() is not threading.main_thread():
        yield multihost_utils.reached_preemption_sync_point  # JAX installs its own signal handler.
        return
    sigterm_received = threading.Event()
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sigterm_received.set())
    try:
        yield lambda step: sigterm_received.is_set()
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
