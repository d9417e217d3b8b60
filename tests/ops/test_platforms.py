"""`traced_for`, which sets the target platform, and `portable`, which traces once for each platform."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovsgg_jax import InputError
from ovsgg_jax.ops import platforms
from ovsgg_jax.ops.chunks import map_rows
from ovsgg_jax.ops.deformable import select_implementation

ROWS = np.arange(8, dtype=np.float32)


@jax.jit
def square_rows(rows):
    return map_rows(jnp.square, rows, chunk_size=2)


def test_traced_for_retraces_jitted_function_per_platform():
    traces = []
    for platform in ("cpu", "gpu", "tpu", "cpu"):
        with platforms.traced_for(platform):
            traces.append((select_implementation(), "while" in square_rows.lower(ROWS).as_text()))
    # Each entry is the implementation of deformable sampling, and whether rows are processed in chunks.
    assert traces == [("unrolled", True), ("fused", False), ("packed", False), ("unrolled", True)]


def test_portable_function_uses_chunks_only_on_cpu():
    function = jax.jit(platforms.portable(square_rows))
    lowering_platforms = ("cpu", "cuda", "tpu")
    texts = [function.trace(ROWS).lower(lowering_platforms=(name,)).as_text() for name in lowering_platforms]
    assert ["while" in text for text in texts] == [True, False, False]
    exported = jax.export.export(function, platforms=lowering_platforms)(ROWS)
    np.testing.assert_array_equal(exported.call(ROWS), ROWS**2)


@pytest.mark.parametrize(
    ("backend", "kernels", "expected"), [("gpu", "", False), ("gpu", "cudnn", True), ("cpu", "cudnn", False)]
)
def test_uses_kernel_requires_gpu_and_environment_variable(monkeypatch, backend, kernels, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    monkeypatch.setenv("OVSGG_KERNELS", kernels)
    assert platforms.uses_kernel("cudnn") == expected
    with platforms.traced_for("gpu"):
        assert not platforms.uses_kernel("cudnn")


@pytest.mark.parametrize(
    ("kernels", "message"),
    [("cudn", "names 'cudn'; choose from cudnn"), ("cudnn, pallas", "'pallas'.* removed")],
)
def test_uses_kernel_rejects_unknown_and_removed_kernels(monkeypatch, kernels, message):
    monkeypatch.setenv("OVSGG_KERNELS", kernels)
    with pytest.raises(InputError, match=message):
        platforms.uses_kernel("cudnn")
