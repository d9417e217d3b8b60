"""JAX's persistent compilation cache, a progress indicator for long compilations, and compiler options."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
from tqdm import tqdm

from ovsgg_jax.export.runtime.compiler_options import get_compiler_options
from ovsgg_jax.storage.cache import get_cache_directory

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_PROGRESS_INTERVAL_SECONDS = 1.0


def configure_compilation() -> None:
    """Enables the progress indicator, and the persistent cache unless `jax_compilation_cache_dir` is set."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    _register_progress_listeners()


class LazyJit[Result]:
    """`jax.jit` of `function`, with the compiler options of the default backend.

    The options are looked up on the first call, because an import must not initialize the backend.

    Args:
        function: The function to compile.
        static_argnums: As in `jax.jit`.
        **preferences: The arguments of `get_compiler_options`.
    """

    def __init__(
        self, function: Callable[..., Result], static_argnums: Sequence[int] = (), **preferences: bool
    ) -> None:
        functools.update_wrapper(self, function)
        self._jit = functools.partial(jax.jit, function, static_argnums=static_argnums)
        self._preferences = preferences

    @functools.cached_property
    def jitted_function(self) -> Any:
        return self._jit(compiler_options=get_compiler_options(**self._preferences))

    def __call__(self, *arguments: Any) -> Result:
        # Inside another jitted function, that function's options apply. JAX 0.11 rejects nested ones.
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            return self._jit()(*arguments)
        return self.jitted_function(*arguments)


def lazy_jit[Result](
    *, static_argnums: Sequence[int] = (), **preferences: bool
) -> Callable[[Callable[..., Result]], LazyJit[Result]]:
    """Returns a decorator that builds a `LazyJit` with `static_argnums` and `preferences`."""
    return lambda function: LazyJit(function, static_argnums, **preferences)


@functools.cache
def _register_progress_listeners() -> None:
    """JAX reports the start of a compilation as a scalar, and its end as a duration, on the same thread."""
    thread_state = threading.local()

    def start_progress(event: str, *_: object, **__: object) -> None:
        if event == _COMPILE_EVENT:
            thread_state.finished = threading.Event()
            thread_state.thread = threading.Thread(
                target=_show_progress, args=(thread_state.finished,), daemon=True
            )
            thread_state.thread.start()

    def stop_progress(event: str, *_: object, **__: object) -> None:
        if event == _COMPILE_EVENT and hasattr(thread_state, "thread"):
            thread_state.finished.set()
            thread_state.thread.join()

    jax.monitoring.register_scalar_listener(start_progress)
    jax.monitoring.register_event_duration_secs_listener(stop_progress)


def _show_progress(finished: threading.Event) -> None:
    """Shows the elapsed time until `finished` is set, if stderr is a terminal and one interval has passed."""
    bar_format = "Compiling for this device and input size; later runs reuse the result [{elapsed}]"
    with tqdm(bar_format=bar_format, delay=_PROGRESS_INTERVAL_SECONDS, leave=False, disable=None) as bar:
        while not finished.wait(_PROGRESS_INTERVAL_SECONDS):
            bar.update()
