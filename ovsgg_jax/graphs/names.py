"""Object and predicate names: normalization for comparison, and reading lists of them."""

import os
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.name_lists import HEADER_PATTERN, split_name_list

Names = tuple[str, ...]
"""An ordered list of object or predicate names."""

_LIST_SUFFIXES = (
    ".txt",
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".yaml",
    ".yml",
    ".names",
    ".lst",
    ".list",
    ".xlsx",
)
_FILE_NAME = re.compile(r"\S*(classes|labels|vocab|vocabulary|\w\.[a-z][a-z\d]{1,4})")
_DATASET_NAME = re.compile(r"(vg|(ms)?coco|lvis|(pascal)?voc|vrd|gqa|psg|openimages|imagenet)\d*")
# Null, soft hyphen, zero-width space, direction marks, word joiner and byte order mark.
_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")


@lru_cache(maxsize=1 << 19)  # Labels parsed from captions have hundreds of thousands of names.
def normalize_name(name: str) -> str:
    """Returns the canonical form of `name`, which every comparison of names uses.

    Case, spacing, Unicode form and invisible characters are ignored, and an underscore equals a space.
    """
    text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", name)).casefold()
    return " ".join(text.replace("_", " ").split() or name.split())


def deduplicate_names(names: Iterable[str]) -> Names:
    """Returns `names` in order and stripped, without blanks. Of duplicates, the first is kept."""
    spellings: dict[str, str] = {}
    for name in names:
        if key := normalize_name(name):
            spellings.setdefault(key, name.strip())
    return tuple(spellings.values())


def sort_names(names: Iterable[str]) -> Names:
    """Returns the unique `names` in alphabetical order.

    Checkpoints are indexed in this order, so it must not change: here an underscore is not a space.
    """
    return tuple(
        sorted(
            deduplicate_names(names),
            key=lambda name: " ".join(unicodedata.normalize("NFKC", name).casefold().split()),
        )
    )


def parse_names(text: str, vg150_names: Names = (), file_name: str | None = None) -> Names:
    """Returns the unique names in the list `text`, or () for blank text. It never opens a file.

    Args:
        text: A list in any form that `split_name_list` reads.
        vg150_names: The result if `text` is 'vg150', in any case.
        file_name: The file that `text` was read from, if any.

    Raises:
        InputError: If the list is ambiguous, or `text` is the name of a dataset with no built-in list.
    """
    compact_text = re.sub(r"[ -]", "", normalize_name(text))
    if vg150_names and compact_text == "vg150":
        return vg150_names
    try:
        if _DATASET_NAME.fullmatch(compact_text):
            hint = "The only built-in list is 'vg150'" if vg150_names else "List the names themselves"
            raise InputError(f"'{text.strip()}' is not a built-in list here. {hint}.")
        return deduplicate_names(split_name_list(text, is_file=file_name is not None))
    except InputError as error:
        raise InputError(f"{file_name or 'name list'}: {error}") from None


def read_names(argument: str | Path, vg150_names: Names = ()) -> Names:
    """Returns the unique names that a command-line option or config key specifies.

    Args:
        argument: The path of a UTF-8 file, or else a list as `parse_names` takes it.
        vg150_names: The result if `argument` is 'vg150'.

    Raises:
        InputError: As `parse_names`, and if there are no names or `argument` looks like a missing file.
    """
    # Unlike pathlib, os.path does not raise when a list is longer than a file name may be.
    path = os.path.expanduser(argument)  # noqa: PTH111
    if vg150_names and argument == "vg150":
        return vg150_names
    if os.path.exists(path) and not os.path.isdir(path):  # noqa: PTH110, PTH112
        try:
            names = parse_names(
                Path(path).read_text(encoding="utf-8-sig"), vg150_names, file_name=str(argument)
            )
        except UnicodeDecodeError as error:
            raise InputError(f"{argument}: not UTF-8 text. Save it as UTF-8.") from error
    elif isinstance(argument, Path) or _looks_like_path(argument):
        raise InputError(
            f"{argument}: no such file. Pass a file with one name per line, or a list like 'a,b'. "
            "For a single name, add a comma after it."
        )
    else:
        names = parse_names(argument, vg150_names)
    if not names:
        raise InputError(f"No names in '{argument}'.")
    return names


def _looks_like_path(argument: str) -> bool:
    """True for 'lists/objects', 'objects.txt' and 'classes'; False for 'tv/monitor' and 'St. Bernard'."""
    if re.search(r"[,;\n]", argument):
        return False
    directory, slash, _ = argument.partition("/")
    has_directory = bool(slash) and (directory in ("", "~") or os.path.isdir(directory))  # noqa: PTH112
    last_word = re.split(r"[_/.-]", argument.lower().rstrip("0123456789"))[-1]
    is_list_file_name = (
        last_word == "list"
        or (last_word.endswith("s") and HEADER_PATTERN.fullmatch(last_word))
        or _FILE_NAME.fullmatch(argument)
    )
    return (
        has_directory
        or "\\" in argument
        or bool(is_list_file_name)
        or argument.lower().endswith(_LIST_SUFFIXES)
    )
