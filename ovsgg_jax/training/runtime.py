"""The command-line options and the JAX setup of a process. Importing this module does not import JAX."""

import argparse
import contextlib
import sys
from collections.abc import Iterator


def add_process_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the options of multi-process training to `parser`."""
    group = parser.add_argument_group("multi-process training (see docs/guides/launching.md)")
    group.add_argument(
        "--distributed", action="store_true", help="detect the other processes on a TPU pod or under Slurm"
    )
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="the address of process 0, as an alternative to --distributed",
    )
    group.add_argument(
        "--processes", type=int, metavar="N", help="with --coordinator: the number of processes"
    )
    group.add_argument(
        "--process-id", type=int, metavar="I", help="with --coordinator: the index of this process, from 0"
    )


@contextlib.contextmanager
def initialize_runtime(arguments: argparse.Namespace) -> Iterator[None]:
    """Enables the compilation cache and connects to the other processes. Only process 0 keeps its stdout.

    Args:
        arguments: The parsed options of `add_process_arguments`, and `workdir`, which may be None.
    """
    import jax

    from ovsgg_jax.compilation import configure_compilation
    from ovsgg_jax.training import multihost
    from ovsgg_jax.training.workdir import resolve_path

    has_user_cache = jax.config.values["jax_compilation_cache_dir"] is not None
    configure_compilation()
    cluster_options = arguments.coordinator, arguments.processes, arguments.process_id
    if arguments.distributed or any(value is not None for value in cluster_options):
        if not has_user_cache:
            # Only process 0 writes to JAX's cache, so it must be where every host can read it.
            shared_cache = resolve_path(arguments.workdir or "runs") / "compiled"
            jax.config.update("jax_compilation_cache_dir", str(shared_cache))
        multihost.initialize_distributed(*cluster_options)
    with contextlib.redirect_stdout(sys.stdout if multihost.is_primary_host() else None):
        yield
