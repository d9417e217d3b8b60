"""The compiler options that select XLA's matmul library."""

import platform

import jax
import numpy as np
import pytest

from ovsgg_jax.export.runtime import compiler_options


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The options apply to x86 only.")
def test_get_compiler_options_moves_dense_layer_out_of_ynnpack():
    matrix = jax.ShapeDtypeStruct((512, 512), np.float32)
    lowered = jax.jit(jax.lax.dot).lower(matrix, matrix)
    assert "ynn_fusion" in lowered.compile().as_text()
    assert (
        "ynn_fusion"
        not in lowered.compile(compiler_options.get_compiler_options(prefers_eigen=True)).as_text()
    )


def test_get_compiler_options_omits_option_that_xla_lacks(monkeypatch):
    monkeypatch.setattr(compiler_options, "_EIGEN_MATMUL_OPTIONS", {"xla_cpu_removed_option": "1"})
    assert compiler_options.get_compiler_options(prefers_eigen=True) == {}


def test_get_compiler_options_disables_gpu_autotuning_unless_xla_flags_sets_it(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert compiler_options.get_compiler_options() == compiler_options.GPU_OPTIONS
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=4")
    options = compiler_options.get_compiler_options()
    assert compiler_options.GPU_OPTIONS.keys() - options.keys() == {"xla_gpu_autotune_level"}
