"""Paths that may be in a Cloud Storage bucket."""

import functools
import importlib.util
import logging
import os
from typing import TYPE_CHECKING

from ovsgg_jax.errors import InputError
from ovsgg_jax.extras import build_missing_extra_error

if TYPE_CHECKING:
    from etils import epath


def is_remote_path(path: str | os.PathLike[str]) -> bool:
    """Returns whether `path` is a URL."""
    return "://" in str(path)


def get_checked_path(path: str | os.PathLike[str]) -> "epath.Path":
    """Returns the local or gs:// `path` as an `epath.Path`, after checking that its bucket is accessible.

    Raises:
        InputError: If the bucket is unreachable or does not exist. gcsfs would otherwise create it.
    """
    from etils import epath  # Slow to import.

    if str(path).startswith("gs://"):
        _connect_bucket("gs://" + str(path).split("/")[2])
    return epath.Path(path)


@functools.cache
def _connect_bucket(bucket_url: str) -> None:
    if importlib.util.find_spec("gcsfs") is None:
        raise build_missing_extra_error("cloud", f"{bucket_url} needs a client library")
    import fsspec
    from etils import epath

    # A cached directory listing would hide files that TensorStore and other processes have since written.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    gcsfs_logger = logging.getLogger("gcsfs")
    gcsfs_logger.disabled = True  # It would log the same error, with a traceback.
    try:
        exists = epath.Path(bucket_url).exists()
    except Exception as error:  # The errors of gcsfs, aiohttp and google-auth have no common base class.
        raise InputError(f"cannot access {bucket_url}: {' '.join(str(error).split()):.300}") from error
    finally:
        gcsfs_logger.disabled = False
    if not exists:
        raise InputError(f"there is no bucket {bucket_url}")
