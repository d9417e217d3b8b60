"""A small-scale version of Table 2 of the DPA-SGG paper, with OWL-ViT on real images.

DPA-SGG learns prompt prefixes for frozen image and text encoders, first on images and then on text scenes,
which are short texts with their triplets. For each dataset, this script samples the splits, selects text
scenes from captions, and runs the ablation study of `ovsgg_jax.tables`. Finished runs in --out are reused.

Other arguments are passed to the study: --config.KEY=VALUE configures DPA-SGG, and --layout.KEY=VALUE the
layout scorer, which predicts relations from class names and boxes.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.study_data import (
    SOURCE_DIRECTORY_HELP,
    add_study_arguments,
    write_low_resolution_owlvit,
    write_study_splits,
)
from ovsgg_jax import cli, tables
from ovsgg_jax.errors import run_command

_PROGRAM_NAME = "benchmarks.dpa"
_SCENE_COUNT = 500
# Only the last checkpoint of each stage is validated, so all table rows of a seed use the same prefixes.
_STUDY_FLAGS = (
    "--config=dpa:owlvit",
    "--config.steps=40",
    "--config.text.steps=10",
    "--config.validate_every=1000",
    "--layout.steps=1000",
)


def main() -> int:
    """Runs the study on each dataset of the command line, and returns the exit status."""
    parser = argparse.ArgumentParser(prog=f"python -m {_PROGRAM_NAME}", description=__doc__)
    parser.add_argument("source_directories", type=Path, nargs="+", metavar="DIR", help=SOURCE_DIRECTORY_HELP)
    parser.add_argument("--texts", required=True, metavar="FILE", help="captions for `ovsgg augment --texts`")
    add_study_arguments(parser, default_output_directory="runs/dpa-photos")
    arguments, extra_flags = parser.parse_known_args()
    return run_command(
        lambda: max(_run_study(path, arguments, extra_flags) for path in arguments.source_directories),
        _PROGRAM_NAME,
    )


def _run_study(source_directory: Path, arguments: argparse.Namespace, extra_flags: list[str]) -> int:
    output_directory = arguments.out.resolve()
    directory = output_directory / source_directory.resolve().name
    splits = write_study_splits(source_directory, directory)
    encoder = write_low_resolution_owlvit(output_directory)
    novel_predicates, scenes_directory = ",".join(splits.novel_predicates), directory / "scenes"
    print(f"\n{directory.name}. Novel predicates: {novel_predicates}", flush=True)
    # `--towers` and `model.towers` name the frozen image and text encoders.
    if not scenes_directory.exists():
        options = f"--texts={arguments.texts}", f"--budget={_SCENE_COUNT}", f"--towers={encoder}"
        command = [
            "augment",
            str(splits.train),
            f"--novel-predicates={novel_predicates}",
            f"--out={scenes_directory}",
        ]
        if status := cli.main([*command, *options]):
            return status
    overrides = {
        "model.towers": encoder,
        "data.train": splits.train,
        "data.validation": splits.validation,
        "data.test": getattr(splits, arguments.evaluation_split),
        "data.novel_predicates": novel_predicates,
        "data.augmentation": scenes_directory,
    }
    flags = [f"--config.{key}={value}" for key, value in overrides.items()] + extra_flags
    return tables.main(
        [*_STUDY_FLAGS, f"--seeds={arguments.seeds}", f"--workdir={directory / 'dpa'}", *flags]
    )


if __name__ == "__main__":
    sys.exit(main())
