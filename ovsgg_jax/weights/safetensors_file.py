"""Memory-maps a safetensors file. The library's NumPy reader copies every tensor."""

import json
import struct
from pathlib import Path

import numpy as np
import safetensors

from ovsgg_jax.weights.conversion import StateDict

_HEADER_SIZE_FORMAT = struct.Struct("<Q")


def memory_map_tensors(path: Path) -> StateDict:
    """Returns the tensors in `path`: read-only views of those in float32, and copies of the others.

    Raises:
        safetensors.SafetensorError: If the file is corrupt.
    """
    with safetensors.safe_open(path, "numpy") as file:  # It validates the header against the file's size.
        content = np.asarray(np.memmap(path, np.uint8, "r"))
        header_end = _HEADER_SIZE_FORMAT.size + _HEADER_SIZE_FORMAT.unpack_from(content.data)[0]
        header = json.loads(content[_HEADER_SIZE_FORMAT.size : header_end].tobytes())

        def get_tensor(key: str) -> np.ndarray:
            if header[key]["dtype"] != "F32":
                return file.get_tensor(key)
            start, end = header[key]["data_offsets"]
            return content[header_end + start : header_end + end].view("<f4").reshape(header[key]["shape"])

        return {key: get_tensor(key) for key in file.offset_keys()}
