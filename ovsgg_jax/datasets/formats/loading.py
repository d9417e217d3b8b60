"""Opens a source dataset by the name of its format, for `ovsgg prepare` and `ovsgg convert-graphs`."""

import importlib
import logging

from ovsgg_jax.datasets.formats import FORMATS
from ovsgg_jax.datasets.formats.source import FileIndex, SourceDataset
from ovsgg_jax.errors import InputError, escape_unprintable

_LOGGER = logging.getLogger(__name__)


def open_source(
    format_name: str, files: FileIndex, validation_image_count: int | None = None
) -> SourceDataset:
    """Calls a format's reader, and logs its warnings.

    Args:
        format_name: A key of `FORMATS`.
        files: The annotation files and images.
        validation_image_count: The validation split size of `vg150` or `vg`. None means the published size.
    """
    options = {}
    if validation_image_count is not None:
        if format_name not in ("vg150", "vg"):
            raise InputError(f"--validation-images applies only to vg150 and vg, not to {format_name}")
        if validation_image_count < 0:
            raise InputError(f"--validation-images must be at least 0, not {validation_image_count}")
        options["validation_image_count"] = validation_image_count
    reader = importlib.import_module(f"{__package__}.{FORMATS[format_name].reader}")
    source: SourceDataset = reader.read_dataset(files, **options)
    for warning in source.warnings:
        _LOGGER.warning("Warning: %s", escape_unprintable(warning))
    return source
