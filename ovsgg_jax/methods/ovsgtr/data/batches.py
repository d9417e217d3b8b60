"""OvSGTR's training batches. Each is a function of the seed and the step."""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence

import flax.struct
import grain
import numpy as np
import PIL.Image
from jaxtyping import Array, Int

from ovsgg_jax.datasets.graph_table import build_graph_table
from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.datasets.size_buckets import compute_training_buckets, resize_and_pad
from ovsgg_jax.datasets.targets import build_edge_matrix, build_targets, count_max_edges, stack_trees
from ovsgg_jax.errors import InputError
from ovsgg_jax.export.runtime.geometry import ImageSize, select_size_bucket
from ovsgg_jax.graphs import Names, SceneGraph, normalize_name
from ovsgg_jax.methods.ovsgtr.data.augmentation import AugmentationConfig, AugmentedView, sample_view
from ovsgg_jax.methods.ovsgtr.data.sampled_prompts import SampledPromptBuilder
from ovsgg_jax.models.inputs import PaddedImage, Targets
from ovsgg_jax.models.prompts import PromptTokens
from ovsgg_jax.training.batch_iterator import make_batch_iterator

# A window is this many consecutive steps. Its images are sorted by shape, to reduce the padding in a batch.
_STEPS_PER_WINDOW = 32
_PROMPT_RNG_STREAM = 1  # Makes the random numbers of prompts independent of those of augmentation.


@flax.struct.dataclass
class DetectionExample:
    """One training image, or a batch if every array has a leading batch axis.

    Attributes:
        image: The augmented and padded image.
        targets: The ground-truth boxes and their classes.
        edges: For each [subject, object] pair, an index into the prompt's predicates, or PADDING.
        tokens: The image's own prompt, or None if all images share one.
    """

    image: PaddedImage
    targets: Targets
    edges: Int[Array, "boxes boxes"]
    tokens: PromptTokens | None = None


class OvSGTRBatchSource:
    """A thread-safe sequence whose item i is the batch of the zero-based step i.

    Attributes:
        box_capacity: The padded number of boxes, which is only as large as the dataset needs.
        max_edge_count: The largest number of related pairs in any image.
    """

    def __init__(
        self,
        graphs: Sequence[SceneGraph],
        objects: Names,
        predicates: Names,
        augmentation: AugmentationConfig,
        *,
        query_count: int,
        batch_size: int,
        step_count: int,
        seed: int,
        rows: Sequence[int] | None = None,
        on_error: Callable[[InputError], None] | None = None,
        prompt_builder: SampledPromptBuilder | None = None,
    ) -> None:
        """Indexes the graphs. No image is read until a batch is requested.

        Args:
            graphs: The training annotations.
            objects: The object classes of the prompt that all images share.
            predicates: The predicate classes of that prompt.
            augmentation: The augmentations and the image size.
            query_count: The detector's number of queries, which sets the minimum image size.
            batch_size: The global batch size.
            step_count: The number of batches.
            seed: Determines the order of the images, their augmentations and their prompts.
            rows: The rows of each global batch that this process reads. None means all.
            on_error: Receives the error of each unreadable image, which is skipped. None raises it instead.
            prompt_builder: Samples a prompt for each image, in place of `objects` and `predicates`.
        """
        table = build_graph_table(graphs)
        self.box_capacity = min(int(table.count_items("objects").max()), augmentation.max_boxes)
        self.max_edge_count = count_max_edges(table)
        self._shuffled_graphs = grain.MapDataset.source(table).seed(seed).shuffle().repeat()
        self._objects = objects
        self._predicates = predicates
        self._augmentation = augmentation
        self._query_count = query_count
        self._batch_size = batch_size
        self._step_count = step_count
        self._seed = seed
        self._rows = range(batch_size) if rows is None else rows
        self._on_error = on_error
        self._prompt_builder = prompt_builder
        # A flip may produce only annotated classes. The prompt's classes can include novel ones.
        self._annotated_objects = set(map(normalize_name, table.count_names("objects")))
        self._annotated_predicates = set(map(normalize_name, table.count_names("predicates")))
        self._size_buckets = compute_training_buckets(
            augmentation.short_side, augmentation.long_side, query_count
        )
        self._get_window = functools.lru_cache(maxsize=2)(self._sample_window)
        # Without the lock, every thread would sample the same window, in pure Python.
        self._window_lock = threading.Lock()

    def __len__(self) -> int:
        return self._step_count

    def __getitem__(self, step: int) -> DetectionExample:
        window_index, offset = divmod(step, _STEPS_PER_WINDOW)
        with self._window_lock:
            views = self._get_window(window_index)[offset]
        bucket = select_size_bucket(
            np.max([view.size for view in views], axis=0).tolist(), self._size_buckets
        )
        examples = []
        for row in self._rows:
            view, image = self._load_first_readable_image(views[row:] + views[:row])
            examples.append(self._build_example(view, image, bucket, step, row))
        return stack_trees(examples)

    def iterate_from(self, first_step: int, thread_count: int) -> Iterable[DetectionExample]:
        """Returns the batches from `first_step` on, prefetched by `thread_count` threads."""
        return make_batch_iterator(self.__getitem__, range(first_step, self._step_count), thread_count)

    def _sample_window(self, window_index: int) -> list[list[AugmentedView]]:
        """Returns the augmented views of each batch in window `window_index` (see `_STEPS_PER_WINDOW`)."""
        rng, batch_size = np.random.default_rng([self._seed, window_index]), self._batch_size
        window_size = _STEPS_PER_WINDOW * batch_size
        views = [
            sample_view(
                self._shuffled_graphs[index],
                self._augmentation,
                self._annotated_objects,
                self._annotated_predicates,
                rng,
            )
            for index in range(window_index * window_size, (window_index + 1) * window_size)
        ]
        views.sort(key=self._compute_signed_bucket_area)
        batch_order = rng.permutation(_STEPS_PER_WINDOW)
        return [views[index * batch_size : (index + 1) * batch_size] for index in batch_order]

    def _compute_signed_bucket_area(self, view: AugmentedView) -> int:
        """Returns the padded area of `view`, negated for a portrait, so that sorting groups equal shapes."""
        bucket_height, bucket_width = select_size_bucket(view.size, self._size_buckets)
        height, width = view.size
        return int(np.sign(width - height)) * bucket_height * bucket_width

    def _load_first_readable_image(self, views: list[AugmentedView]) -> tuple[AugmentedView, PIL.Image.Image]:
        """Returns the first of `views` with a readable image, or else a blank image without annotations."""
        for view in views:
            try:
                return view, view.transform_image(load_graph_image(view.original))
            except InputError as error:
                if self._on_error is None:
                    raise
                self._on_error(error)
        # `keep(())` removes all objects and relations.
        return view._replace(graph=view.graph.keep(())), PIL.Image.new("RGB", (1, 1))

    def _build_example(
        self, view: AugmentedView, image: PIL.Image.Image, bucket: ImageSize, step: int, row: int
    ) -> DetectionExample:
        objects, predicates, tokens = self._objects, self._predicates, None
        if self._prompt_builder is not None:
            rng = np.random.default_rng([self._seed, step, row, _PROMPT_RNG_STREAM])
            objects, predicates, tokens = self._prompt_builder.sample_prompt(view.graph, rng)
        return DetectionExample(
            resize_and_pad(image, view.size, bucket, self._query_count),
            build_targets(view.graph, objects, self.box_capacity),
            build_edge_matrix(view.graph, predicates, self.box_capacity),  # type: ignore[arg-type]
            tokens,
        )
