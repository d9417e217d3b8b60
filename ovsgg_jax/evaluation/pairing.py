"""Pairs the records of a prediction file with those of a ground-truth file.

An exact match has the same image path or id. An inexact match has only a common path suffix.
"""

import contextlib
import pickle
import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from ovsgg_jax.errors import InputError
from ovsgg_jax.evaluation.image_index import ImageIdentifier, ImageIndex, build_image_identifier
from ovsgg_jax.evaluation.matching import get_scores
from ovsgg_jax.graphs import SceneGraph, ValidationLog, read_graphs
from ovsgg_jax.graphs.image_identity import PathCanonicalizer
from ovsgg_jax.graphs.jsonl import GraphRecord, read_records
from ovsgg_jax.graphs.schema import RecordFields, get_identifiers

_SPOOL_MEMORY_BYTES = 1 << 20
_MatchedPrediction = tuple[ImageIdentifier, GraphRecord, RecordFields | None]
"""The ground-truth identifier, the prediction's record, and that record's fields if already parsed."""


class GraphPairReader:
    """Iterates over (ground truth, prediction) graphs, and records every case that did not pair exactly.

    It keeps in memory only the image identifiers, and the ground-truth records whose prediction has not
    been read yet. A missing or invalid prediction is replaced with an empty graph.

    Args:
        ground_truth_path: A graph file. It is read twice, so it cannot be a pipe.
        predictions_path: A graph file or a pipe.

    Attributes:
        unmatched_images: The ground-truth images that have no prediction.
        unmatched_predictions: The predictions for images that are not in the ground truth. They are skipped.
        first_inexact_pair: The first (ground truth, prediction) that was paired despite different paths.
        ground_truth_log: The records and annotations that validation dropped from the ground truth.
        prediction_log: The same for the predictions.
    """

    def __init__(self, ground_truth_path: Path, predictions_path: Path) -> None:
        if ground_truth_path.exists() and not ground_truth_path.is_file():
            raise InputError(
                f"{ground_truth_path}: the ground truth must be a graph file, not a directory or a pipe."
            )
        self._ground_truth_path, self._predictions_path = ground_truth_path, predictions_path
        self._path_canonicalizer = PathCanonicalizer()
        self._identifiers = [
            self._parse_identifier(index, record)[0]
            for index, record in enumerate(read_records(ground_truth_path))
        ]
        if not self._identifiers:
            raise InputError(f"{ground_truth_path} contains no graphs.")
        self._image_index = ImageIndex(self._identifiers)
        if duplicate := self._image_index.find_duplicate():
            raise InputError(
                f"{ground_truth_path} lists {duplicate} twice. Remove one, or set a unique 'id' in each."
            )
        self.unmatched_images: list[ImageIdentifier] = []
        self.unmatched_predictions: list[ImageIdentifier] = []
        self.first_inexact_pair: tuple[ImageIdentifier, ImageIdentifier] | None = None
        self.ground_truth_log, self.prediction_log = ValidationLog(), ValidationLog()
        self._prediction_count = 0
        self._paired_indices: set[int] = set()

    def __iter__(self) -> Iterator[tuple[SceneGraph, SceneGraph]]:
        unread_records = enumerate(read_records(self._ground_truth_path))
        buffered_records: dict[int, GraphRecord] = {}
        for identifier, prediction_record, fields in self._match_predictions():
            if identifier.record_index in self._paired_indices:
                raise InputError(
                    f"{self._predictions_path} has two predictions for {identifier}. Remove one."
                )
            self._paired_indices.add(identifier.record_index)
            while identifier.record_index not in buffered_records:
                index, record = next(unread_records)
                buffered_records[index] = record
            record = buffered_records.pop(identifier.record_index)
            ground_truth = _parse_graph(record, None, self.ground_truth_log)
            prediction = _parse_graph(prediction_record, fields, self.prediction_log)
            if ground_truth is not None:
                yield ground_truth, self._validate_prediction(prediction_record, ground_truth, prediction)
        for index, record in chain(buffered_records.items(), unread_records):
            if (ground_truth := _parse_graph(record, None, self.ground_truth_log)) is not None:
                self.unmatched_images.append(self._identifiers[index])
                yield ground_truth, ground_truth.keep(())  # `keep(())` removes all objects and relations.
        self._check_any_pair_found()

    def _parse_identifier(
        self, index: int, record: GraphRecord
    ) -> tuple[ImageIdentifier, RecordFields | None]:
        """Returns the identifier and fields of `record`. The fields are None if it cannot be parsed."""
        with contextlib.suppress(InputError):
            identifier_fields = get_identifiers(fields := record.parse_fields())
            return build_image_identifier(
                index, identifier_fields, record.directory, self._path_canonicalizer
            ), fields
        return ImageIdentifier(index), None

    def _match_predictions(self) -> Iterator[_MatchedPrediction]:
        """Yields exact matches first, since they take precedence. Other records are spooled to disk."""
        deferred_identifiers: list[ImageIdentifier] = []
        with tempfile.SpooledTemporaryFile(_SPOOL_MEMORY_BYTES) as spool:
            for index, record in enumerate(read_records(self._predictions_path)):
                self._prediction_count += 1
                identifier, fields = self._parse_identifier(index, record)
                if (match := self._image_index.find_exact_match(identifier)) is not None:
                    yield match, record, fields
                else:
                    deferred_identifiers.append(identifier)
                    pickle.dump((record.text, record.location), spool)
                    directory = record.directory
            matches = self._find_inexact_matches(deferred_identifiers)
            spool.seek(0)
            for identifier in deferred_identifiers:
                text, location = pickle.load(spool)
                record = GraphRecord(text, directory, location)
                if identifier.record_index in matches:
                    yield matches[identifier.record_index], record, None
                elif _parse_graph(record, None, self.prediction_log) is not None:
                    self.unmatched_predictions.append(identifier)

    def _find_inexact_matches(self, queries: list[ImageIdentifier]) -> dict[int, ImageIdentifier]:
        """Returns a map from the record index of a prediction in `queries` to its ground-truth image."""
        if not self._paired_indices and queries and not _have_common_field(queries, self._identifiers):
            if len(queries) != len(self._identifiers):
                self._check_file_formats()
                raise InputError(
                    "The files share no 'image' or 'id', so they are paired in order, but the ground truth "
                    f"has {len(self._identifiers)} graphs and the predictions have {len(queries)}."
                )
            return dict(enumerate(self._identifiers))
        candidates_by_index: dict[int, list[tuple[int, ImageIdentifier]]] = {}
        for query in queries:
            if suffix_match := self._image_index.find_suffix_match(query):
                match, suffix_length = suffix_match
                if match.record_index not in self._paired_indices:
                    candidates_by_index.setdefault(match.record_index, []).append((suffix_length, query))
        matches = {}
        for index, candidates in candidates_by_index.items():
            max_length = max(length for length, _ in candidates)
            # All tied candidates are returned, so that `__iter__` reports them as duplicates.
            for query in (query for length, query in candidates if length == max_length):
                matches[query.record_index] = self._identifiers[index]
                self.first_inexact_pair = self.first_inexact_pair or (self._identifiers[index], query)
        return matches

    def _validate_prediction(
        self, record: GraphRecord, ground_truth: SceneGraph, prediction: SceneGraph | None
    ) -> SceneGraph:
        """Returns `prediction` if it is valid for `ground_truth`, and otherwise an empty graph."""
        try:
            if prediction is not None:
                if (ground_truth.width, ground_truth.height) != (prediction.width, prediction.height):
                    raise InputError(
                        f"the image is {ground_truth.width}x{ground_truth.height} in the ground truth, but "
                        f"{prediction.width}x{prediction.height} in the predictions. "
                        "Both must be in pixels of the same image."
                    )
                get_scores(prediction.relations)
                return prediction
        except InputError as error:
            self.prediction_log.add_error(InputError(f"{record.location}: {error}"))
        return ground_truth.keep(())

    def _check_file_formats(self) -> None:
        """Raises the format error of a file that is not a graph file, since it is the root cause."""
        for path in filter(Path.is_file, (self._ground_truth_path, self._predictions_path)):
            next(read_graphs(path, ValidationLog()), None)

    def _check_any_pair_found(self) -> None:
        for log, record_count in (
            (self.ground_truth_log, len(self._identifiers)),
            (self.prediction_log, self._prediction_count),
        ):
            if log.errors and len(log.errors) == record_count:
                raise InputError(log.errors[0])
        if not self._prediction_count:
            raise InputError(f"{self._predictions_path} contains no graphs.")
        if not self._paired_indices:
            raise InputError(
                f"No image is in both files: the ground truth starts with {self._identifiers[0]}, and the "
                f"predictions with {self.unmatched_predictions[0]}. Use the same image paths in both."
            )


def _parse_graph(record: GraphRecord, fields: RecordFields | None, log: ValidationLog) -> SceneGraph | None:
    """Returns the graph of `record`, or None after adding its validation error to `log`."""
    try:
        return record.to_graph(log, fields)
    except InputError as error:
        log.add_error(error)
        return None


def _have_common_field(identifiers_a: list[ImageIdentifier], identifiers_b: list[ImageIdentifier]) -> bool:
    """Returns whether both lists use `image`, or both use `id`."""
    return any(
        all(
            any(getattr(item, field) is not None for item in identifiers)
            for identifiers in (identifiers_a, identifiers_b)
        )
        for field in ("image", "id")
    )
