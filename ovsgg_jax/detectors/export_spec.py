"""A prediction pipeline with a fixed vocabulary and options, as functions that an export can trace.

Each function is a `Partial` over its weights, which are therefore the leaves of a pytree.
"""

from typing import NamedTuple

from jax.tree_util import Partial

from ovsgg_jax.export.runtime.preprocessing import Preprocessing


class CropStages(NamedTuple):
    """The stages of a relation scorer that encodes a crop of each box. The cropping itself runs in NumPy.

    Attributes:
        crop_size: The side of the square crops in pixels.
        embed_crop: Maps one crop's pixels to its embedding.
        rank_pairs: Maps the detections, the embeddings of the image and of each detection, and the aspect
            ratio to the detections and ranked pairs.
    """

    crop_size: int
    embed_crop: Partial
    rank_pairs: Partial


class ExportSpec(NamedTuple):
    """The preprocessing and the functions that `export.lowering` converts to serialized programs.

    Attributes:
        preprocessing: How the export runtime turns an image into arrays.
        run: Maps those arrays to the detections and ranked pairs or, with `crop_stages`, to the detections.
        crop_stages: The stages that follow `run`, if the scorer encodes crops.
        scorer_image_size: If set, `run` also takes the image, resized to a square with this side.
    """

    preprocessing: Preprocessing
    run: Partial
    crop_stages: CropStages | None = None
    scorer_image_size: int | None = None
