"""Writes an export: a zip archive of serialized programs, weights, the vocabulary and the runtime code.

Python can execute a zip archive, so using one does not require this package.
"""

import contextlib
import importlib.metadata
import json
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import flatbuffers
import jax
import numpy as np
from tqdm import tqdm

from ovsgg_jax.errors import InputError
from ovsgg_jax.export import runtime
from ovsgg_jax.export.lowering import PLATFORMS, ExportStage, build_stages
from ovsgg_jax.export.runtime.loader import FORMAT, FORMAT_VERSION, MANIFEST_FILE
from ovsgg_jax.export.runtime.preprocessing import serialize_preprocessing
from ovsgg_jax.inference.postprocessing import OutputOptions
from ovsgg_jax.inference.predictor import Predictor
from ovsgg_jax.storage.files import check_output_path, open_file_atomically
from ovsgg_jax.weights.notices import collect_model_cards, read_license_files

_MAX_WEIGHT_BYTES = 2 * 10**9  # A larger archive needs Zip64, which Python cannot execute before 3.13.
_RUNTIME_PACKAGE = f"ovsgg_export_v{FORMAT_VERSION}"
_MAIN_MODULE = f'''"""A scene graph model that needs only jax:

    predict = runpy.run_path(THIS_FILE)["predict"]
    graph = predict(pixels)  # RGB, as uint8 of shape (height, width, 3)

The code in this file is under the Apache License 2.0. The weights keep their own license.
See LICENSE, NOTICE and any MODEL_CARD.txt in this archive, and include them when you redistribute it.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.exit(__doc__)
archive = Path(__file__).parent.resolve()
sys.path.append(library := str(archive / "lib"))  # Last, so that an installed flatbuffers is preferred.
try:
    from {_RUNTIME_PACKAGE}.loader import ExportedModel

    predict = ExportedModel(archive)
finally:
    sys.path.remove(library)
'''


def check_archive_path(path: str | Path) -> Path:
    """Returns `path` with `~` expanded. Raises InputError unless it is new or an earlier export."""
    return check_output_path(
        path, is_directory=False, is_replaceable=_is_export, description="an exported model"
    )


def export_model(
    predictor: Predictor,
    path: Path,
    objects: Iterable[str] | None,
    predicates: Iterable[str] | None,
    options: OutputOptions,
) -> dict[str, Any]:
    """Writes an export atomically, and returns its manifest.

    Args:
        predictor: The model to export.
        path: The output file. It may replace only an earlier export.
        objects: The object classes, or None for the model's own.
        predicates: The predicates, or None for the model's own.
        options: Which relations the export outputs.

    Raises:
        InputError: If `path` exists and is not an export, or the model or the vocabulary cannot be exported.
    """
    path = check_archive_path(path)
    objects, predicates = predictor.resolve_vocabulary(objects, predicates)
    spec, thresholds = predictor.build_export_spec(objects, predicates, options)
    stages = build_stages(spec, len(predicates), options, thresholds)
    weights = [array for stage in stages.values() for array in stage.weights]
    if (byte_count := sum(array.nbytes for array in weights)) > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"the weights take {byte_count / 1e9:.1f} GB, and the limit for an export is "
            f"{_MAX_WEIGHT_BYTES / 1e9:.0f} GB"
        )

    with open_file_atomically(path.resolve()) as file, zipfile.ZipFile(file, "w") as archive:
        # The code comes first, at the same offsets in every export, because zipimport caches an archive's
        # index and would misread a replaced file.
        _write_runtime(archive)
        for name, content in (read_license_files() | collect_model_cards(weights)).items():
            archive.writestr(_build_zip_info(name), content)
        manifest = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "jax": jax.__version__,
            "platforms": PLATFORMS,
            "objects": objects,
            "predicates": predicates,
            "top_k": options.top_k,
            "min_score": options.min_score,
            "predicates_per_pair": options.predicates_per_pair,
            "distinct": options.distinct,  # whether duplicate detections are dropped
            # "views" and "crop_side" are the stored names of the preprocessing and the crop size.
            "views": serialize_preprocessing(spec.preprocessing),
            "crop_side": spec.crop_stages and spec.crop_stages.crop_size,
            "scorer_image_size": spec.scorer_image_size,
            "weights": {name: _write_weights(archive, name, stage) for name, stage in stages.items()},
            "programs": predictor.precision.apply_to(_write_programs)(archive, stages),
        }
        archive.writestr(_build_zip_info(MANIFEST_FILE), json.dumps(manifest, indent=1))
        check_archive_path(path)  # Another file may have appeared during the slow lowering.
    return manifest


def _is_export(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read(MANIFEST_FILE))["format"] == FORMAT
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, RuntimeError):
        return False


def _write_runtime(archive: zipfile.ZipFile) -> None:
    archive.writestr(_build_zip_info("__main__.py"), _MAIN_MODULE)
    # jax needs flatbuffers to read its own format, but does not install it. It is small and pure Python.
    for name, package in ((_RUNTIME_PACKAGE, runtime), ("flatbuffers", flatbuffers)):
        for source_path in sorted(Path(package.__path__[0]).glob("*.py")):
            archive.writestr(_build_zip_info(f"lib/{name}/{source_path.name}"), source_path.read_bytes())
    for file in importlib.metadata.files("flatbuffers") or ():
        if file.name == "LICENSE":
            archive.writestr(_build_zip_info("lib/flatbuffers/LICENSE"), file.read_binary())


def _write_weights(archive: zipfile.ZipFile, stage_name: str, stage: ExportStage) -> list[str]:
    """Writes one .npy member for each array, and returns their names."""
    member_names = [f"weights/{stage_name}/{index}.npy" for index in range(len(stage.weights))]
    for member_name, array in zip(member_names, map(np.asarray, stage.weights), strict=True):
        if not np.isfinite(array).all():
            raise InputError("the model's weights are not finite; they are corrupt or training diverged")
        with archive.open(_build_zip_info(member_name), "w") as member:
            np.lib.format.write_array(member, array, allow_pickle=False)
    return member_names


def _write_programs(archive: zipfile.ZipFile, stages: dict[str, ExportStage]) -> dict[str, dict[str, str]]:
    """Lowers each stage with `jax.export`, writes the programs, and returns the manifest's entry for each."""
    entries = {
        program_name: {"file": f"programs/{program_name}.jax", "weights": stage_name}
        for stage_name, stage in stages.items()
        for program_name in stage.signatures
    }
    with _omit_source_paths():
        for name, entry in tqdm(entries.items(), "Lowering", unit="program", leave=False, disable=None):
            program = stages[entry["weights"]].lower_program(name)
            archive.writestr(_build_zip_info(entry["file"]), program.serialize())
    return entries


def _build_zip_info(name: str) -> zipfile.ZipInfo:
    """Returns the header of the member `name`.

    It has no compression, since weights barely compress, and a fixed date, so that exports are reproducible.
    """
    info = zipfile.ZipInfo(name)
    info.external_attr = 0o644 << 16
    return info


@contextlib.contextmanager
def _omit_source_paths() -> Iterator[None]:
    """Omits the source locations of operations from lowered programs, since they reveal the user's paths."""
    option_name = "jax_traceback_in_locations_limit"
    previous_value = jax.config.values[option_name]
    jax.config.update(option_name, 0)
    try:
        yield
    finally:
        jax.config.update(option_name, previous_value)
