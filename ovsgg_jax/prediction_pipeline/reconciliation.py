"""Updates stored results after their inputs were changed, deleted, renamed or moved.

An orphan is a stored result that matches no current input. A relocation reassigns an orphan to an input with
the same content. A fingerprint is a hash that changes when its input changes.
"""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ovsgg_jax.datasets.reader import image_exists
from ovsgg_jax.prediction_pipeline.inputs import PredictionInputs, is_graph_file
from ovsgg_jax.storage.relocation import apply_relocations, find_orphans, get_image_name, match_orphans
from ovsgg_jax.storage.result_store import InputItem, ResultKey, ResultStore


class ReconciliationSummary(NamedTuple):
    """The number of stored graphs in each category."""

    relocated_count: int = 0  # reused for the same content at another path
    changed_count: int = 0  # removed because their input changed
    deleted_count: int = 0  # removed because their input was deleted
    unreachable_count: int = 0  # retained although their input is missing
    unreachable_example: Path | None = None


def get_current_keys(store: ResultStore, inputs: PredictionInputs) -> set[ResultKey]:
    """Returns the keys that up-to-date results of `inputs` have in `store`."""
    return {
        store.get_key(file, fingerprint)
        for file, fingerprints in inputs.fingerprints.items()
        for fingerprint in fingerprints
    }


def reconcile_results(
    store: ResultStore, inputs: PredictionInputs, needs_images: bool
) -> ReconciliationSummary:
    """Reassigns the results of moved inputs, and removes those of changed or deleted inputs.

    Results of files that still exist but are not among `inputs` are retained.

    Args:
        store: The results of previous runs. It is modified in place.
        inputs: The inputs of the current run.
        needs_images: Whether the model reads the pixels of a graph file's images.
    """
    orphans = find_orphans(store, get_current_keys(store, inputs))
    if not orphans:
        return ReconciliationSummary()
    pending_items = [item for item in inputs.iterate_items(needs_images) if not store.has_item_key(item)]
    # A graph cannot be predicted again while its image is unavailable, so its old result is retained.
    unavailable_names = {
        Path(item.image).name
        for item in pending_items
        if needs_images and item.image and not image_exists(item.image)
    }
    is_deleted = functools.partial(
        store.record.directories.is_deleted,
        input_paths=[Path(path) for path in filter(os.path.isdir, store.record.inputs)],
        searched_directories=inputs.directories.inodes,
    )
    changed_keys, deleted_keys, unreachable_keys, copied_keys = set(), set(), set(), set()
    for key, result in orphans.items():
        file = store.get_input_path(key)
        if file in inputs.fingerprints or is_graph_file(file):
            if get_image_name(result) not in unavailable_names:
                changed_keys.add(key)
        elif is_deleted(file):
            deleted_keys.add(key)
        elif not os.path.exists(file):  # noqa: PTH110  (before Python 3.14, Path.exists raises PermissionError)
            unreachable_keys.add(key)
        elif store.may_have_moved:  # The results may have been copied together with their images.
            copied_keys.add(key)

    obsolete_keys = changed_keys | deleted_keys
    relocatable_keys = obsolete_keys | unreachable_keys | copied_keys
    candidates = [result for key, result in orphans.items() if key in relocatable_keys]
    relocations = match_orphans(store, candidates, pending_items, renamable_keys=obsolete_keys)

    # The remaining files of a moved directory are classified again by their new paths.
    if directory_moves := _find_directory_moves(store, relocations):
        for key in (unreachable_keys | copied_keys) - relocations.keys():
            new_file = _get_moved_path(store.get_input_path(key), directory_moves)
            if new_file is None or new_file.name in unavailable_names:
                continue
            if new_file in inputs.fingerprints or is_deleted(new_file):
                (changed_keys if new_file in inputs.fingerprints else deleted_keys).add(key)
                unreachable_keys.discard(key)
        newly_obsolete_keys = (changed_keys | deleted_keys) - obsolete_keys
        matched_inputs = {(item.file, item.fingerprint) for item in relocations.values()}
        unmatched_items = [
            item for item in pending_items if (item.file, item.fingerprint) not in matched_inputs
        ]
        candidates = [orphans[key] for key in newly_obsolete_keys]
        relocations |= match_orphans(store, candidates, unmatched_items, renamable_keys=newly_obsolete_keys)
        obsolete_keys |= newly_obsolete_keys

    relocated_keys = set(relocations)
    summary = ReconciliationSummary(
        relocated_count=store.count_graphs(relocated_keys),
        changed_count=store.count_graphs(changed_keys - relocated_keys),
        deleted_count=store.count_graphs(deleted_keys - relocated_keys),
        unreachable_count=store.count_graphs(unreachable_keys - relocated_keys),
        unreachable_example=min(map(store.get_input_path, unreachable_keys - relocated_keys), default=None),
    )
    apply_relocations(store, relocations, removed_keys=obsolete_keys)
    return summary


def _find_directory_moves(store: ResultStore, relocations: Mapping[ResultKey, InputItem]) -> dict[Path, Path]:
    """Maps old directories to new ones. Matching files alone do not suffice: they may be a partial copy."""
    parent_pairs = {(store.get_input_path(key).parent, item.file.parent) for key, item in relocations.items()}
    return {
        old: new
        for old_parent, new_parent in parent_pairs
        for old, new in zip(
            (old_parent, *old_parent.parents), (new_parent, *new_parent.parents), strict=False
        )
        if old != new and store.is_moved_directory(old, new)
    }


def _get_moved_path(file: Path, directory_moves: Mapping[Path, Path]) -> Path | None:
    for old in file.parents:
        if old in directory_moves:
            return directory_moves[old] / file.relative_to(old)
    return None
