"""Error messages for unreadable weight, config and tokenizer files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from ovsgg_jax.errors import InputError


@contextmanager
def report_read_errors(path: Path, *other_paths: Path) -> Iterator[Path]:
    """Yields `path`, and converts an exception in the `with` block into an `InputError` that names it.

    `InputError`, `PermissionError` and `MemoryError` propagate unchanged.

    Args:
        path: The file that the block reads.
        *other_paths: Any files that it parses together with `path`. The message names them too.

    Raises:
        InputError: If a path is not a file, or the block fails.
    """
    paths = path, *other_paths
    if missing_paths := [path for path in paths if not path.is_file()]:
        raise InputError(f"{missing_paths[0]} is missing")
    subject = " or ".join(map(str, paths))
    try:
        yield path
    except (InputError, PermissionError, MemoryError):
        raise
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise InputError(
            f"{subject} is invalid: {field}{': ' if field else ''}{first_error['msg']}"
        ) from None
    except Exception as error:  # The tokenizers library raises plain Exception.
        reason = " ".join(str(error).split())
        raise InputError(f"{subject} is corrupt ({reason}); download or convert it again") from error
