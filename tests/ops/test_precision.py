import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ovsgg_jax import InputError
from ovsgg_jax.ops.platforms import traced_for
from ovsgg_jax.ops.precision import resolve_precision


@pytest.mark.parametrize(
    ("platform", "dtype", "supports_bfloat16", "expected"),
    [
        ("cpu", "auto", True, "float32"),
        ("gpu", "auto", True, "bfloat16"),
        ("gpu", "auto", False, "tensorfloat32"),
        ("tpu", "auto", False, "tensorfloat32"),
        ("gpu", "float32", True, "float32"),
        ("cpu", "bfloat16", False, "bfloat16"),
    ],
)
def test_resolve_precision_follows_platform_and_model(platform, dtype, supports_bfloat16, expected):
    # `traced_for` selects the platform to trace for.
    with traced_for(platform):
        assert resolve_precision(dtype, supports_bfloat16).name == expected


@pytest.mark.parametrize(("dtype", "expected"), [("float32", "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_precision_applies_to_lowered_program(dtype, expected):
    lower = resolve_precision(dtype, False).apply_to(jax.jit(jnp.matmul).lower)
    assert f"precision = [{expected}, {expected}]" in lower(np.eye(2), np.eye(2)).as_text()


def test_resolve_precision_rejects_unknown_dtype():
    with pytest.raises(InputError, match="one of auto, float32, tensorfloat32, bfloat16, not 'half'"):
        resolve_precision("half", False)
