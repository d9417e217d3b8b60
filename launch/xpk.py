"""Build a Docker image of this package and train with it on a TPU slice of a GKE cluster, using XPK."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from .commands import Command, LauncherArgumentParser
from .sources import LAUNCH_DIRECTORY, find_source_tree


def build_commands(options: argparse.Namespace, temporary_directory: Path) -> list[Command]:
    """Builds the commands that push the image, unless `options.image` is set, and create the workload.

    The image's build context is created in `temporary_directory`.
    """
    commands = []
    image = options.image
    if not image:
        sources, context = find_source_tree(options.config), temporary_directory / "source"
        # The tag must change with the code, because a node does not pull a tag that it has cached.
        image = f"{options.repository}:{sources.compute_hash()}"
        build_flags = [
            "--platform=linux/amd64",
            f"--file={LAUNCH_DIRECTORY / 'Dockerfile'}",
            f"--tag={image}",
        ]
        commands += sources.build_copy_commands(context)
        commands.append(Command(["docker", "build", *build_flags, str(context)]))
        commands.append(Command(["docker", "push", image]))
    # XPK sends SIGTERM to the subshell that runs this command, so Python must replace the subshell.
    trainer_command = ["exec", "python", *options.program, *options.program_arguments, "--distributed"]
    create_workload = [
        *("xpk", "workload", "create"),
        f"--cluster={options.cluster}",
        f"--workload={options.workload}",
        f"--tpu-type={options.tpu_type}",
        f"--docker-image={image}",
        f"--max-restarts={options.max_restarts}",
        f"--termination-grace-period-seconds={options.grace}",
        *options.tool_arguments,
        f"--command={' '.join(map(_quote_argument, trainer_command))}",
    ]
    return [*commands, Command(create_workload)]


def _quote_argument(argument: str) -> str:
    """Quotes `argument` for bash, as one ASCII line that contains neither `$(` nor `$$`.

    XPK inserts the command into YAML unescaped, and Kubernetes expands those two sequences even in quotes.
    """
    if argument.isascii() and argument.isprintable() and "$" not in argument:
        return shlex.quote(argument)
    escaped = re.sub(rb"[^\w ./:=,-]", lambda match: b"\\x%02x" % ord(match[0]), os.fsencode(argument))
    return f"$'{escaped.decode()}'"


def _parse_resource_name(text: str) -> str:
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,38}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} must be up to 40 lowercase letters, digits and inner hyphens, starting with a letter"
        )
    return text


def _build_parser() -> LauncherArgumentParser:
    parser = LauncherArgumentParser("xpk", __doc__, tool="xpk workload create")
    parser.add_argument(
        "--cluster",
        type=_parse_resource_name,
        required=True,
        metavar="NAME",
        help="a cluster created by `xpk cluster create`",
    )
    parser.add_argument(
        "--workload", type=_parse_resource_name, required=True, metavar="NAME", help="an unused workload name"
    )
    parser.add_argument("--tpu-type", required=True, metavar="TYPE", help="TPU type, such as v6e-64")
    image_source = parser.add_mutually_exclusive_group(required=True)
    image_source.add_argument(
        "--repository",
        metavar="NAME",
        help="Docker repository to push to, such as REGION-docker.pkg.dev/PROJECT/REPO/ovsgg",
    )
    image_source.add_argument("--image", metavar="NAME:TAG", help="use this Docker image and skip the build")
    parser.add_grace_argument()
    parser.add_argument(
        "--max-restarts",
        type=int,
        default=50,
        metavar="N",
        help="maximum number of restarts after preemption (default: 50)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the launcher with the arguments `argv` (default: `sys.argv[1:]`), and returns the exit status."""
    parser = _build_parser()
    options = parser.parse_options(argv)
    parser.validate_program_arguments(options, remote=True)
    if options.repository and ":" in options.repository.rpartition("/")[2]:
        parser.error(
            f"--repository={options.repository} must have no tag: the tag is a hash of the source files. "
            "Use --image for an existing image"
        )
    return parser.build_and_run_commands(build_commands, options)


if __name__ == "__main__":
    sys.exit(main())
