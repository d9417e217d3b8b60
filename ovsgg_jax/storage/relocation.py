"""Reuses stored results whose input files were renamed or moved.

An orphan is a stored result whose key matches no input of the current run. A relocation reassigns an orphan
to a current input. A fingerprint is a value that changes with an input, such as a hash of its size and mtime.
"""

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ovsgg_jax.storage.hashing import get_file_fingerprint, hash_file
from ovsgg_jax.storage.result_store import InputItem, ResultKey, ResultStore, StoredResult


def reuse_results_of_moved_files(store: ResultStore, items: Sequence[InputItem]) -> None:
    """Reassigns orphans in `store` to the `items` with the same file name and content. Removes nothing."""
    orphans = find_orphans(store, set(map(store.get_item_key, items)))
    pending_items = [item for item in items if not store.has_item_key(item)]
    relocations = match_orphans(store, orphans.values(), pending_items, renamable_keys=set())
    apply_relocations(store, relocations, removed_keys=set())


def find_orphans(store: ResultStore, current_keys: set[ResultKey]) -> dict[ResultKey, StoredResult]:
    """Returns one result for each key in `store` that is not in `current_keys`."""
    orphan_keys = store.get_stored_keys() - current_keys
    if not orphan_keys:
        return {}
    return {result.key: result for result in store if result.key in orphan_keys}


def match_orphans(
    store: ResultStore,
    orphans: Iterable[StoredResult],
    pending_items: Iterable[InputItem],
    renamable_keys: set[ResultKey],
) -> dict[ResultKey, InputItem]:
    """Matches orphans one-to-one with inputs that have the same content and image file name.

    Args:
        store: Contains the orphans.
        orphans: The results that may be reassigned.
        pending_items: The inputs that have no result.
        renamable_keys: The orphans that may also match an input with another file name.

    Returns:
        The new input of each matched orphan.
    """
    # A name of None matches any file name.
    keys_by_content: defaultdict[tuple[str | None, str | None], list[ResultKey]] = defaultdict(list)
    keys_by_fingerprint: defaultdict[tuple[str, str], list[ResultKey]] = defaultdict(list)
    for result in orphans:
        key, name = result.key, get_image_name(result)
        if content_hash := result.content_hash or _hash_unchanged_input(store, key):
            keys_by_content[None if key in renamable_keys else name, content_hash].append(key)
        else:
            keys_by_fingerprint[name, key.fingerprint].append(key)

    orphan_names = {name for name, _ in keys_by_content}
    relocations = {}
    for item in pending_items:
        name = Path(item.image or "").name
        content_hash = item.hash_content() if name in orphan_names or None in orphan_names else None
        candidates = (
            keys_by_content[name, content_hash]
            or keys_by_content[None, content_hash]
            or keys_by_fingerprint[name, item.fingerprint]
        )
        if candidates:
            best_key = max(candidates, key=lambda key: _count_common_suffix(Path(key.file), item.file))
            candidates.remove(best_key)
            relocations[best_key] = item
    return relocations


def apply_relocations(
    store: ResultStore, relocations: Mapping[ResultKey, InputItem], removed_keys: set[ResultKey]
) -> None:
    """Applies `relocations` to `store`, and deletes the results in `removed_keys` that are not relocated."""

    def update_result(result: StoredResult) -> StoredResult | None:
        if (item := relocations.get(result.key)) is None:
            return None if result.key in removed_keys else result
        graph = dataclasses.replace(result.graph, image=item.image)
        return result._replace(graph=graph, key=store.get_item_key(item))

    if relocations or removed_keys:
        store.rewrite_results(update_result)


def get_image_name(result: StoredResult) -> str:
    """Returns the file name of the image of `result`, or "" if it has none."""
    return Path(result.graph.image or "").name


def _hash_unchanged_input(store: ResultStore, key: ResultKey) -> str | None:
    """Recovers the content hash, which release 0.1.0 did not store, if the input file is unchanged."""
    file = store.get_input_path(key)
    return hash_file(file) if get_file_fingerprint(file) == key.fingerprint else None


def _count_common_suffix(path_a: Path, path_b: Path) -> int:
    """Returns the number of trailing path components that are equal."""
    matches = map(operator.eq, reversed(path_a.parts), reversed(path_b.parts))
    return sum(itertools.takewhile(bool, matches))
