"""The valid values of the `dtype` and `protocol` options. Importing this module does not import JAX."""

from ovsgg_jax.errors import InputError

PORTABLE_DTYPES = ("float32", "bfloat16")
"""The compute dtypes that have the same meaning on every device. The first is the default."""

PREDICTION_DTYPES = ("auto", *PORTABLE_DTYPES, "tensorfloat32")
"""The dtypes that prediction accepts. The first is the default."""

PROTOCOLS = ("standard", "published")
"""The ranking and evaluation protocols: this project's default, and the one that the papers used."""


def is_published_protocol(protocol: str) -> bool:
    """Returns whether `protocol` is "published". Raises InputError if it is not one of `PROTOCOLS`."""
    if protocol not in PROTOCOLS:
        raise InputError(f"the protocol must be {' or '.join(PROTOCOLS)}, not {protocol!r}")
    return protocol == "published"
