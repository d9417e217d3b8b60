"""`Mask`, an object's segmentation mask in COCO's run-length encoding (RLE)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from pydantic import NonNegativeInt, PositiveInt

from ovsgg_jax.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from jaxtyping import Bool
    from numpy.typing import ArrayLike


@dataclass(frozen=True, slots=True)
class Mask:
    """A binary mask of the whole image. `dataclasses.asdict` converts it to a COCO `segmentation`.

    Attributes:
        size: (height, width) in pixels.
        counts: The lengths of alternating runs of background and foreground, in column-major order: either
            integers or COCO's compressed string.
    """

    size: tuple[PositiveInt, PositiveInt]
    counts: str | tuple[NonNegativeInt, ...]

    @classmethod
    def from_array(cls, pixels: "ArrayLike") -> Self:
        """Encodes `pixels`, of shape (height, width). Nonzero values are foreground."""
        import numpy as np
        from faster_coco_eval import mask as coco_mask

        encoded = coco_mask.encode(np.asfortranarray(np.asarray(pixels, bool), np.uint8))
        height, width = encoded["size"]
        return cls((height, width), encoded["counts"].decode())

    def to_array(self) -> "Bool[np.ndarray, 'height width']":
        """Decodes the mask.

        Raises:
            InputError: If `counts` is malformed, or does not sum to the number of pixels in `size`.
        """
        from faster_coco_eval import mask as coco_mask

        encoded = {"size": list(self.size), "counts": self.counts}
        try:
            if not isinstance(self.counts, str):
                encoded = coco_mask.frPyObjects(encoded | {"counts": list(self.counts)}, *self.size)
            return coco_mask.decode(encoded).astype(bool)
        except (ValueError, RuntimeError) as error:
            raise InputError(f"mask: {error}") from None
