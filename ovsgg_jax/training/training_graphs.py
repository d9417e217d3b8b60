"""Selects the graphs that a run trains on, and the graphs that it may then be evaluated on."""

import dataclasses
from collections import Counter

from ml_collections import ConfigDict

from ovsgg_jax.choices import is_published_protocol
from ovsgg_jax.datasets.graph_table import GraphTable
from ovsgg_jax.errors import InputError
from ovsgg_jax.graphs.validation import format_counts
from ovsgg_jax.training.annotation_checksum import CHECKSUM_KEY, compute_annotation_checksum
from ovsgg_jax.training.annotation_filter import filter_training_graphs
from ovsgg_jax.training.config_resolution import DERIVED_VALUES_KEY, RunRecord
from ovsgg_jax.training.dataset_splits import DatasetSplits
from ovsgg_jax.training.leak_removal import remove_leaks
from ovsgg_jax.training.split_files import uses_caption_labels


def select_training_graphs(dataset: DatasetSplits, config: ConfigDict) -> GraphTable:
    """Returns `dataset.train` without novel classes, filtered for `config.protocol`, and prints the counts.

    Raises:
        InputError: If no training image remains.
    """
    graphs, filtered_counts = _filter_graphs(dataset.train, dataset, config)
    log = dataset.validation_log
    invalid_counts = Counter({"invalid records": len(log.errors)})
    summary = format_counts(dataset.leak_counts + log.dropped + invalid_counts + filtered_counts) or "nothing"
    if not graphs:
        raise InputError(f"no training image is left. Excluded: {summary}")
    print(f"Training on {len(graphs):,} images. Excluded: {summary}", flush=True)
    return graphs


def exclude_trained_images(
    dataset: DatasetSplits, config: ConfigDict, run_record: RunRecord | None
) -> DatasetSplits:
    """Removes from the validation and test splits the images that a run has already trained on.

    Leaked images are normally removed from the training split. That is impossible for an existing run, which
    therefore keeps its training data.

    Args:
        dataset: The splits, with leaked images removed from `train`.
        config: The run's config.
        run_record: The record of the existing run, or None for a new run.

    Raises:
        InputError: If the run has trained on every test image.
    """
    if run_record is None or not dataset.leak_counts:
        return dataset

    def matches_record(graphs: GraphTable) -> bool:
        checksum = compute_annotation_checksum(_filter_graphs(graphs, dataset, config)[0], run_record)
        return checksum == run_record[DERIVED_VALUES_KEY][CHECKSUM_KEY]

    # The run either excluded the leaked images from the start, or had other training data.
    if matches_record(dataset.train) or not matches_record(dataset.original_train):
        return dataset

    validation, validation_leaks = remove_leaks([dataset.validation], [dataset.original_train])
    test, test_leaks = remove_leaks([dataset.test], [dataset.original_train])
    print(
        f"The run has trained on {validation_leaks.total():,} of the validation images and "
        f"{test_leaks.total():,} of the test images, so they are excluded from evaluation",
        flush=True,
    )
    if dataset.test and not test:
        raise InputError(
            "the run has trained on every test image. Set --config.data.test to other images, or disable "
            "testing with --config.data.test="
        )
    test_metadata = dataset.test_metadata
    if test_leaks:
        suffix = f", excluding {test_leaks.total():,} that the run trained on"
        test_metadata = {key: f"{description}{suffix}" for key, description in test_metadata.items()}
    return dataclasses.replace(
        dataset,
        train=dataset.original_train,
        validation=validation,
        test=test,
        test_metadata=test_metadata,
        leak_counts=Counter(),
    )


def _filter_graphs(
    graphs: GraphTable, dataset: DatasetSplits, config: ConfigDict
) -> tuple[GraphTable, Counter[str]]:
    # `protocol=published` follows OvSGTR's authors, who filter VG150's annotations but not pseudo labels.
    uses_published_filters = is_published_protocol(config.protocol) and not uses_caption_labels(config.data)
    return filter_training_graphs(graphs, dataset.class_split, uses_published_filters, config.seed)
