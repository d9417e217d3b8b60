"""Turns captioned images into pseudo labels: filters the images, parses captions and grounds triplets.

If an image's caption file already has its triplets and boxes, `image.grounded` is that graph, and the
detector is skipped.
"""

import dataclasses
import functools
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from ovsgg_jax.datasets.formats.captions import CaptionedImage, read_captions
from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.reader import image_exists
from ovsgg_jax.datasets.writer import UNUSABLE_IMAGES_FILE
from ovsgg_jax.detectors.base import Detector
from ovsgg_jax.errors import InputError, SkippedInputLog, escape_unprintable
from ovsgg_jax.graphs import SceneGraph, Triplet, ValidationLog
from ovsgg_jax.inference.inputs import is_latin
from ovsgg_jax.language.llm_client import LlmClient
from ovsgg_jax.language.parsing import parse_captions
from ovsgg_jax.language.triplet_extraction import extract_triplets
from ovsgg_jax.pseudo_labels.box_assignment import build_pseudo_label
from ovsgg_jax.pseudo_labels.grounding import ParsedImage, ground_captions, load_grounding_detector
from ovsgg_jax.pseudo_labels.held_out import HeldOutImages
from ovsgg_jax.pseudo_labels.output_directory import (
    LABELS_FILE,
    OBJECTS_FILE,
    PREDICATES_FILE,
    SAMPLES_DIRECTORY,
    LabelDirectory,
    Shard,
)
from ovsgg_jax.storage.hashing import get_size_and_mtime, hash_file, hash_values
from ovsgg_jax.storage.relocation import reuse_results_of_moved_files
from ovsgg_jax.storage.result_store import InputItem, ResultStore
from ovsgg_jax.storage.run_record import RunRecord

_LOGGER = logging.getLogger(__name__)
_MAX_LOGGED_ERRORS = 10
_NO_RELATION = "captions with no relation"
_NON_LATIN_SCRIPT = "captions in another script; the parser reads English"


@dataclasses.dataclass(frozen=True)
class PseudoLabelConfig:
    """The options of `ovsgg captions`.

    Attributes:
        sources: Caption files, and directories to search for their images.
        held_out_paths: Graph files or prepared datasets whose test images must not be labeled.
        detector_source: The name or path of the detector.
        min_score: The minimum detection score of a box.
        dtype: The compute dtype of the detector.
        cache_features: Whether to store OWL-ViT's outputs in the feature cache.
        llm_client: Extracts the triplets. If None, the rule-based caption parser does.
        shard: The subset of the images to label.
    """

    sources: Sequence[str]
    held_out_paths: Sequence[str]
    detector_source: str
    min_score: float
    dtype: str
    cache_features: bool
    llm_client: LlmClient | None
    shard: Shard


class PseudoLabelPipeline:
    """One run of `ovsgg captions` with `config`, which writes to or resumes `output_directory`."""

    def __init__(self, config: PseudoLabelConfig, output_directory: Path) -> None:
        self._config = config
        self._output = LabelDirectory(output_directory, config.shard)
        # The keys of these counters are the lines of the printed summary.
        self._read_counts = Counter[str]()
        self._skipped_counts = Counter[str]()
        self._skipped_inputs = SkippedInputLog(is_deferred=True)
        self._unusable_reply_count = 0

    def run_labeling(self) -> int:
        """Labels the shard's images. Returns 1 if an input or an LLM reply was unusable, or else 0."""
        config = self._config
        all_images = self._read_sources()
        held_out = HeldOutImages(config.held_out_paths)
        images = self._filter_images(all_images[config.shard.get_slice(len(all_images))], held_out)
        parsed_images = self._parse_images(images)

        settings: dict[str, Any] = {"min-score": config.min_score, "dtype": config.dtype}
        if not all(image.grounded for image in all_images):
            settings["detector"] = self._detector.checksum
        llm_name = config.llm_client and config.llm_client.config.model
        captions = [(Path(image.image).name, image.captions, image.grounded) for image in all_images]
        run_hash = hash_values(settings, llm_name, held_out.file_names, captions)
        with ResultStore(self._output.shard_directory, RunRecord.create(settings)) as store:
            labels = self._label_images(parsed_images, store)
            self._print_summary()
            self._report_skipped_inputs()
            self._write_labels(labels, run_hash)
        return 1 if self._skipped_inputs.count or self._unusable_reply_count else 0

    @functools.cached_property
    def _detector(self) -> Detector:
        config = self._config
        return load_grounding_detector(config.detector_source, config.dtype, config.cache_features)

    def _read_sources(self) -> list[CaptionedImage]:
        validation_log = ValidationLog()
        images, dropped_counts = read_captions(self._config.sources, validation_log)
        # Dropped records are in no shard. Only shard 1 counts them, so that the shards' counts add up.
        if self._config.shard.number == 1:
            self._skipped_counts += dropped_counts
            for message in validation_log.errors:
                self._skip_input(message, "invalid records")
        return images

    def _filter_images(
        self, images: Sequence[CaptionedImage], held_out: HeldOutImages
    ) -> list[CaptionedImage]:
        """Returns the images that exist and are not held out."""
        self._read_counts.update(images=len(images), captions=sum(len(image.captions) for image in images))
        usable_images, missing_errors = [], []
        for image, match in zip(
            images, held_out.match_images([image.image for image in images]), strict=True
        ):
            if match:
                self._skipped_counts[f"test images, {match}"] += 1
            elif image_exists(image.image):
                usable_images.append(image)
            else:
                missing_errors.append(f"{image.image}: no such image")
                self._skip_input(missing_errors[-1], "missing images")
        if missing_errors and not usable_images and self._config.shard.shard_count == 1:
            raise InputError(f"{missing_errors[0]}, nor any of the others. Add their directory as a SOURCE")
        return usable_images

    def _parse_images(self, images: Sequence[CaptionedImage]) -> list[ParsedImage]:
        """Returns the images that have a triplet to ground or are already grounded."""
        caption_triplets = self._parse_triplets([caption for image in images for caption in image.captions])
        is_supported_name = functools.cache(self._is_supported_name)
        parsed_images = []
        for image in images:
            triplet_lists = itertools.islice(caption_triplets, len(image.captions))
            triplets = list(itertools.chain.from_iterable(triplet_lists))
            supported_triplets = tuple(
                triplet for triplet in triplets if all(map(is_supported_name, triplet))
            )
            self._read_counts["triplets"] += len(image.grounded.relations if image.grounded else triplets)
            unsupported_count = len(triplets) - len(supported_triplets)
            self._skipped_counts["triplets with a name that the detector cannot tokenize"] += (
                unsupported_count
            )
            if supported_triplets or image.grounded:
                parsed_images.append(ParsedImage(image, supported_triplets))
            else:
                self._skipped_counts["images with no relation in their captions"] += 1
        return parsed_images

    def _parse_triplets(self, captions: list[str]) -> Iterator[list[Triplet]]:
        """Yields the triplets of each caption, except those whose subject and object have the same name."""
        client = self._config.llm_client
        if client:
            url, reply_cache = client.config.url, client.config.replies
            message = f"At most {len(captions):,} requests to {url}, minus those cached in {reply_cache}"
            print(escape_unprintable(message), flush=True)
        results = (
            extract_triplets(client, captions) if client else parse_captions(captions) if captions else ()
        )
        progress = tqdm(results, "parsing", len(captions), leave=False, unit="caption", disable=None)
        for caption, triplets in zip(captions, progress, strict=True):
            self._unusable_reply_count += triplets is None
            category = _NO_RELATION if client or is_latin(caption) else _NON_LATIN_SCRIPT
            self._skipped_counts[category] += triplets == []
            yield [triplet for triplet in triplets or () if triplet[0] != triplet[2]]

    def _is_supported_name(self, name: str) -> bool:
        detector = self._detector  # Outside the `try`, because an error in loading it must end the run.
        try:
            detector.check_class_name(name)
        except InputError:
            return False
        return is_latin(name)

    def _label_images(self, images: Sequence[ParsedImage], store: ResultStore) -> list[SceneGraph]:
        """Grounds the images that have no result in `store`, and returns all graphs that have a relation."""
        items = list(map(_build_input_item, images))
        reuse_results_of_moved_files(store, items)
        pending_items = [
            (item, image) for item, image in zip(items, images, strict=True) if item not in store
        ]
        self._read_counts["images already processed"] += len(items) - len(pending_items)
        pending_items.sort(key=lambda pair: pair[1].source.grounded is None)  # the order of `_ground_images`
        results = self._ground_images([image for _, image in pending_items])
        progress = tqdm(results, "grounding", len(pending_items), unit="image", disable=None)
        for (item, _), result in zip(pending_items, progress, strict=True):
            if isinstance(result, InputError):
                self._skip_input(result, "unusable images")
            else:
                store.append_result(item, result, item.hash_content())

        stored_graphs = {result.key.fingerprint: result.graph for result in store}
        graphs = [stored_graphs[item.fingerprint] for item in items if item.fingerprint in stored_graphs]
        labels = [graph for graph in graphs if graph.relations]
        self._skipped_counts["images in which no triplet could be grounded"] += len(graphs) - len(labels)
        return labels

    def _ground_images(self, images: Sequence[ParsedImage]) -> Iterator[SceneGraph | InputError]:
        """Yields the results of the images from grounded caption files, then those that need the detector."""
        min_score = self._config.min_score
        for source in (image.source for image in images):
            if graph := source.grounded:
                confident_indices = (
                    index for index, node in enumerate(graph.objects) if (node.score or 0) >= min_score
                )
                try:
                    # `keep` selects objects by index.
                    yield build_pseudo_label(
                        source, open_image(source.image).size, graph.keep(confident_indices)
                    )
                except InputError as error:
                    yield error
        if ungrounded := [image for image in images if not image.source.grounded]:
            yield from ground_captions(ungrounded, self._detector, min_score)

    def _skip_input(self, error: InputError | str, category: str) -> None:
        self._skipped_inputs.record(error)
        self._skipped_counts[category] += 1

    def _print_summary(self) -> None:
        self._skipped_counts["captions with no usable reply"] += self._unusable_reply_count
        for title, counts in (("Read", +self._read_counts), ("Skipped", +self._skipped_counts)):
            print(title if counts else f"{title} nothing")
            for category, count in counts.items():
                print(f"{count:>12,} {category}")
        if not self._config.held_out_paths:
            print("No test set was specified, so the labels may include test images; see --leave-out")
        if client := self._config.llm_client:
            print(f"Requests: {client.stats}")

    def _report_skipped_inputs(self) -> None:
        messages, file = self._skipped_inputs.messages, self._output.shard_directory / UNUSABLE_IMAGES_FILE
        file.write_text("".join(f"{message}\n" for message in messages), encoding="utf-8")
        self._skipped_inputs.log_first_messages(_MAX_LOGGED_ERRORS)
        if len(messages) > _MAX_LOGGED_ERRORS:
            _LOGGER.warning("All %s skipped inputs are listed in %s", f"{len(messages):,}", file)

    def _write_labels(self, labels: list[SceneGraph], run_hash: str) -> None:
        output = self._output
        if pending_shards := output.write_shard_labels(labels, run_hash):
            numbers = ", ".join(map(str, pending_shards))
            message = f"This --part is complete. {output.labels_file} is written when these finish: {numbers}"
            print(escape_unprintable(message))
            return
        image_count, objects, predicates = output.merge_shards(run_hash)
        print(
            escape_unprintable(
                f"Wrote {output.path}, with visualizations in its subdirectory {SAMPLES_DIRECTORY}"
            )
        )
        print(f"{image_count:>12,} images in {LABELS_FILE}")
        print(f"{objects.total():>12,} boxes, of {len(objects):,} classes in {OBJECTS_FILE}")
        print(f"{predicates.total():>12,} relations, of {len(predicates):,} classes in {PREDICATES_FILE}")


def _build_input_item(image: ParsedImage) -> InputItem:
    """Returns the identity of `image` in the result store: hashes of its file, captions and triplets."""
    file = Path(image.source.image)

    def hash_content() -> str | None:
        file_hash = hash_file(file)
        without_directory = image._replace(source=image.source._replace(image=file.name))
        return file_hash and hash_values(without_directory, file_hash)

    return InputItem(
        file, hash_values(image, get_size_and_mtime(file)), None, image.source.image, hash_content
    )
