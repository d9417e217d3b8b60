import io
import sys

import jax
import pytest

from ovsgg_jax import compilation


@pytest.mark.parametrize("is_terminal", [True, False])
def test_configure_compilation_shows_progress_only_on_terminal(monkeypatch, is_terminal):
    stderr = io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(compilation, "_PROGRESS_INTERVAL_SECONDS", 0)
    compilation.configure_compilation()
    jax.jit(lambda x: x + 1)(1.0)
    assert ("Compiling for this device" in stderr.getvalue()) == is_terminal


def test_lazy_jit_passes_compiler_options_only_at_top_level(monkeypatch):
    monkeypatch.setattr(compilation, "get_compiler_options", lambda: {"xla_unknown_option": True})
    increment = compilation.LazyJit(lambda x: x + 1)
    (equation,) = jax.make_jaxpr(increment)(1.0).eqns
    assert not equation.params["compiler_options_kvs"]
    with pytest.raises(jax.errors.JaxRuntimeError, match="xla_unknown_option"):
        increment(1.0)
