"""Error messages for missing optional dependencies."""

import shlex

from ovsgg_jax.errors import InputError

EXTRAS = {
    "cloud": ("gcsfs>=2026.12", "fsspec"),
    "convert": ("torch>=2.6",),
    "cuda": ("jax[cuda12]",),
    "dataframe": ("pandas>=3",),
    "demo": ("fastapi", "gradio>=6.34,<7", "python-multipart", "uvicorn"),
    "language": ("nltk>=3.10", "openai>=3.77", "spacy>=3.8"),
    "tpu": ("jax[tpu]",),
    "video": ("av>=19", "supervision>=0.34", "trackers>=2.6.1,<3"),
}
"""The requirements of each extra, as in pyproject.toml.

Error messages list these packages instead of the name of an extra, because this project is not on PyPI, and
anyone could register its name there.
"""


def build_missing_extra_error(extra: str, cause: str) -> InputError:
    """Returns an error that states `cause` and the pip command that installs the packages of `extra`."""
    return InputError(f"{cause}; run: pip install {shlex.join(EXTRAS[extra])}")
