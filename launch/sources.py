"""Assembles the source tree that TPU hosts install, from a checkout or from the installed package."""

import hashlib
import importlib.metadata
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .commands import Command

PYTHON_VERSION = "3.14"
# The paths that an installation needs. Data, workdirs and other files in a checkout are not copied.
SOURCE_PATHS = (
    *("pyproject.toml", "setup.py", "README.md", "LICENSE", "NOTICE"),
    *("ovsgg_jax", "configs", "data_prep", "launch"),
)
LAUNCH_DIRECTORY = Path(__file__).resolve().parent
_LICENSE_FILES = ("LICENSE", "NOTICE")
_HOST_EXTRAS = ("cloud", "convert", "tpu")
_REQUIREMENT = re.compile(r'(?P<specifier>.+?)(?:(?:;| and) extra == "(?P<extra>[^"]+)")?')
_PYPROJECT_TEMPLATE = """\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "ovsgg-jax"
version = "{version}"
license-files = {license_files}
dependencies = {dependencies}

[project.optional-dependencies]
{extras}

[tool.setuptools.packages.find]
include = ["ovsgg_jax*"]
"""


@dataclass(frozen=True)
class SourceTree:
    """A directory that pip can install.

    Attributes:
        copied_paths: The local file or directory to copy, by its relative path in the tree.
        generated_files: The text of each other file, by its name.
    """

    copied_paths: Mapping[str, Path]
    generated_files: Mapping[str, str] = field(default_factory=dict)

    def build_copy_commands(self, directory: Path) -> list[Command]:
        """Returns the commands that create the tree in the new `directory`."""
        parents = sorted({str((directory / name).parent) for name in self.copied_paths})
        commands = [Command(["mkdir", "-p", *parents])]
        for name, path in self.copied_paths.items():
            commands.append(Command(["cp", "-RL", str(path), str(directory / name)]))
        for name, text in self.generated_files.items():
            commands.append(Command(["sh", "-c", 'cat >"$0"', str(directory / name)], stdin=text))
        return commands

    def compute_hash(self) -> str:
        """Returns 16 hexadecimal digits that depend on the name and the content of each file in the tree."""
        hasher = hashlib.sha256(json.dumps(dict(self.generated_files)).encode())
        for name, root in self.copied_paths.items():
            for path in (root, *sorted(root.rglob("*"))):
                relative_path = name / path.relative_to(root)
                if path.is_file() and "__pycache__" not in relative_path.parts:
                    content_hash = hashlib.sha256(path.read_bytes()).digest()
                    hasher.update(os.fsencode(relative_path) + b"\0" + content_hash)
        return hasher.hexdigest()[:16]


def find_source_tree(config_argument: str) -> SourceTree:
    """Returns the sources of the code that is running.

    Args:
        config_argument: The trainer's `--config`, or "". If it is a file in ./configs, the tree includes it.

    Raises:
        ValueError: If `config_argument` is another relative path, which the hosts would not have.
    """
    config_path = Path(config_argument.partition(":")[0])
    is_local_config = not config_path.is_absolute() and config_path.is_file()
    if is_local_config and (config_path.parts[0] != "configs" or ".." in config_path.parts):
        raise ValueError(f"--config={config_path} is not copied to the hosts: move the file into ./configs")

    root = LAUNCH_DIRECTORY.parent  # The checkout, or the installed ovsgg_jax package.
    if (root / "setup.py").exists():
        copied_paths, generated_files = {name: root / name for name in SOURCE_PATHS}, {}
    else:
        distribution = importlib.metadata.distribution("ovsgg-jax")
        copied_paths = {"ovsgg_jax": root} | {
            file.name: Path(file.locate())
            for file in distribution.files or ()
            if file.parent.name == "licenses"
        }
        generated_files = {"pyproject.toml": _format_pyproject(distribution)}
    if is_local_config and config_path.resolve() != root / config_path:
        copied_paths[config_path.as_posix()] = config_path.resolve()
    return SourceTree(copied_paths, generated_files)


def _format_pyproject(distribution: importlib.metadata.Distribution) -> str:
    """Returns a pyproject.toml with the requirements of `distribution`. A JSON list is also a TOML array."""
    matches = [*filter(None, map(_REQUIREMENT.fullmatch, distribution.requires or ()))]

    def format_requirements(extra: str | None) -> str:
        return json.dumps([match["specifier"] for match in matches if match["extra"] == extra])

    return _PYPROJECT_TEMPLATE.format(
        version=distribution.version,
        license_files=json.dumps(_LICENSE_FILES),
        dependencies=format_requirements(None),
        extras="\n".join(f"{extra} = {format_requirements(extra)}" for extra in _HOST_EXTRAS),
    )
