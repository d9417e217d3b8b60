"""Fake cluster and cloud tools, on a PATH that contains none of the real ones."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
# Trainer arguments with characters that a shell, Slurm or Kubernetes could interpret.
SPECIAL_ARGUMENTS = [
    "--config=ovdr:tiny",
    "--workdir=gs://bucket/two  spaces",
    '--config.data.novel_objects=it\'s,"quoted",back\\slash',
    "--config.a=$(echo expanded) `echo expanded` $HOME $(HOME) $$ ~ * ; & # {x} %j",
    "--config.b=line\nEND\n#SBATCH --nodes=9\n\tcafé",
    "",
]
EXPECTED_DISTRIBUTED_ARGUMENTS = ["-m", "ovsgg_jax.main", *SPECIAL_ARGUMENTS, "--distributed"]
_SYSTEM_PROGRAMS = "bash sh cat chmod cp flock gzip hostname ln mkdir nohup rm setsid sleep tail tar touch"
_FAKE_TRAINER = """
import json, os, signal, subprocess, sys, time
from pathlib import Path

directory = Path(os.environ["CLUSTER_ROOT"])
rank = sys.argv[-1] if "--process-id" in sys.argv else "0"
trainer_mode = os.environ.get("FAKE_TRAINER_MODES", "0 0").split()[int(rank)]

def save_checkpoint(*_):
    time.sleep(0.2)
    (directory / f"checkpoint{rank}").touch()
    sys.exit(143)

signal.signal(signal.SIGTERM, signal.SIG_IGN if trainer_mode == "hang" else save_checkpoint)
pids = [os.getpid()]
if "START_DATA_WORKER" in os.environ:
    pids.append(subprocess.Popen(["sleep", "30"]).pid)
record = {"arguments": sys.argv[1:], "pids": pids, "env": dict(os.environ)}
(directory / f"temporary{rank}").write_text(json.dumps(record))
(directory / f"temporary{rank}").rename(directory / f"trainer{rank}")
for _ in range(1500):
    if trainer_mode.isdigit():
        sys.exit(int(trainer_mode))
    if (directory / "stop").exists():
        break
    time.sleep(0.02)
"""


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.02)


class FakeCluster:
    """A directory of fake programs, in which `python` is a fake trainer.

    The variable FAKE_TRAINER_MODES has one entry per process: an exit status, `train` (save a checkpoint and
    exit on SIGTERM) or `hang` (ignore SIGTERM).
    """

    def __init__(self, directory: Path):
        self.directory = directory
        self.bin_directory = directory / "bin"
        self.bin_directory.mkdir(parents=True)
        self.env = {
            "PATH": str(self.bin_directory),
            "HOME": str(directory),
            "CLUSTER_ROOT": str(directory),
            "LC_ALL": "C.UTF-8",
            "TMPDIR": str(directory),
        }
        # -S checks that a launcher in a checkout needs only the standard library.
        self._interpreter_flags, self._package, self._working_directory = ["-S"], "launch", REPOSITORY_ROOT
        for name in _SYSTEM_PROGRAMS.split():
            if path := shutil.which(name):
                (self.bin_directory / name).symlink_to(path)
        self.add_program("python", f'exec {shlex.join([sys.executable, "-IS", "-c", _FAKE_TRAINER])} "$@"')

    def use_installed_package(self, site_directory):
        """Makes the launchers run from the package in `site_directory`, outside the checkout."""
        self.env["PYTHONPATH"] = str(site_directory)
        self._interpreter_flags, self._package, self._working_directory = (
            [],
            "ovsgg_jax.launch",
            self.directory,
        )

    def add_program(self, name, script=""):
        """Adds the program `name`, which records its arguments and then runs the bash `script`."""
        record_call = f"printf '%s\\0' \"$@\" '<end>' >>\"$CLUSTER_ROOT/{name}.calls\""
        path = self.bin_directory / name
        path.write_text(f"#!/usr/bin/env bash\n{record_call}\n{script}\n")
        path.chmod(0o755)

    def get_calls(self, name):
        """Returns the argument list of each call of the program `name`."""
        path = self.directory / f"{name}.calls"
        text = path.read_text() if path.exists() else ""
        return [call.split("\0")[:-1] for call in text.split("<end>\0")[:-1]]

    def wait_for_trainer(self, rank=0):
        """Waits until the trainer `rank` has started, and returns its arguments, PIDs and environment."""
        path = self.directory / f"trainer{rank}"
        wait_until(path.exists)
        return json.loads(path.read_text())

    def has_checkpoint(self, rank=0):
        return (self.directory / f"checkpoint{rank}").exists()

    def stop_trainers(self):
        (self.directory / "stop").touch()

    def start_launcher(self, launcher, *arguments, **env):
        command = [sys.executable, *self._interpreter_flags, "-m", f"{self._package}.{launcher}", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(
            command, cwd=self._working_directory, env=self.env | env, start_new_session=True, **pipes
        )

    def run_launcher(self, launcher, *arguments, **env):
        process = self.start_launcher(launcher, *arguments, **env)
        stdout, stderr = process.communicate(timeout=30)
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def launch_job(self, launcher, *arguments, via_dry_run=False):
        """Runs `launcher` and asserts success. With `via_dry_run`, bash runs the output of `--dry-run`."""
        if not via_dry_run:
            result = self.run_launcher(launcher, *arguments)
            assert result.returncode == 0, result.stderr
            return
        script = self.run_launcher(launcher, "--dry-run", *arguments).stdout
        assert not list(self.directory.glob("*.calls"))
        subprocess.run(["bash", "-ec", script], cwd=self.directory, env=self.env, check=True, timeout=30)
