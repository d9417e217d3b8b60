"""Input sizes and class vocabularies that the benchmarks and their workloads share."""

from ovsgg_jax.graphs import VG150_OBJECTS

type ImageSize = tuple[int, int]  # (height, width)
type ClassCounts = tuple[int, int]  # (object classes, predicate classes)

DEFAULT_IMAGE_SIZE = (600, 1000)
BOXES_PER_IMAGE = 16  # typical of VG150
STREAMED_BATCH_COUNT = 32  # in one timed call of `predict_many`
_ADJECTIVES = ("", "red ", "old ", "small ", "wet ", "green ", "new ", "large ")


def build_object_classes(class_count: int) -> tuple[str, ...]:
    """Returns `class_count` names: VG150's 150, then up to 1,050 two-word names, like most LVIS classes."""
    return tuple(adjective + name for adjective in _ADJECTIVES for name in VG150_OBJECTS)[:class_count]
