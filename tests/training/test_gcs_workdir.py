"""Workdirs, datasets and models on gs://, served by the fake server of `fake_gcs`.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import itertools
import json
import shutil
import subprocess

import pytest

from ovsgg_jax import cli
from ovsgg_jax.datasets.shapes import shapes_file
from ovsgg_jax.graphs import read_graphs, write_graphs
from tests.training.fake_gcs import NETWORK_NAMESPACE_COMMAND, FakeBucket
from tests.training.runs import build_short_run_arguments, read_losses, run_main_subprocess

pytestmark = pytest.mark.slow
LAYOUT_ARGUMENTS = (
    "--config=layout:tiny",
    "--config.steps=6",
    "--config.checkpoint_every=2",
    "--config.log_every=1",
)
WORKDIR_OPTION = "--workdir=gs://bucket/run"


@pytest.fixture
def bucket(tmp_path_factory):
    probe_command = [*NETWORK_NAMESPACE_COMMAND, "true"]
    if not shutil.which("unshare") or subprocess.run(probe_command, capture_output=True).returncode:
        pytest.skip(
            "needs `unshare`, `ip` and network namespaces, so that no client can connect to a real host"
        )
    return FakeBucket(tmp_path_factory.mktemp("bucket"))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Images, a graph file with a byte order mark and CRLF line ends, and a dataset prepared from them."""
    # "shapes" is the synthetic dataset.
    directory, shapes_directory = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("shapes")
    source_file, subset_file = shapes_file(shapes_directory, "validation"), shapes_directory / "subset.jsonl"
    write_graphs(subset_file, itertools.islice(read_graphs(source_file), 24))
    shutil.copytree(shapes_directory / "validation", directory / "validation")
    text = subset_file.read_text().replace('"validation/1', '"../data/validation/1')
    (directory / "graphs.jsonl").write_text(text.replace("\n", "\r\n\r\n"), encoding="utf-8-sig")
    # The first test scene is also the last scene of the prepared dataset.
    (directory / "test.jsonl").write_text("".join(source_file.read_text().splitlines(keepends=True)[23:30]))
    assert cli.main(["prepare", "graphs", f"train={subset_file}", "--out", f"{directory}/prepared"]) == 0
    return directory


def build_program(module, *arguments):
    """Returns Python source that calls the `main` of `module`, and exits if that fails."""
    return f"from ovsgg_jax.{module} import main\nif status := main({list(arguments)!r}): exit(status)\n"


def run_programs_checked(bucket, *programs):
    """Runs `programs` against `bucket`, asserts that they succeed, and returns their stdout."""
    result = bucket.run_programs(*programs)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_remote_run_matches_local_run_and_resumes_past_corrupt_checkpoints(bucket, data_directory, tmp_path):
    bucket.upload_directory(data_directory, "data")
    expected_losses = read_losses(run_main_subprocess(*LAYOUT_ARGUMENTS, f"--workdir={tmp_path / 'run'}"))
    train_program = build_program("main", *LAYOUT_ARGUMENTS, WORKDIR_OPTION)
    assert read_losses(run_programs_checked(bucket, train_program)) == expected_losses
    first_metrics = bucket.get_file("run/metrics.json").read_text()
    assert first_metrics == (tmp_path / "run/metrics.json").read_text()
    assert bucket.get_file("run/best.json").read_text() == (tmp_path / "run/best.json").read_text()
    assert not bucket.list_names("run/checkpoints/steps/2/")

    for name in bucket.list_names("run/checkpoints/steps/6/state/ocdbt.process_0/d/"):
        bucket.get_file(name).write_bytes(b"corrupt")
    bucket.get_file("run/checkpoints/steps/5/state/_METADATA").write_text("{}")  # An interrupted save.
    evaluation_options = "--mode=eval", "--config.data.test=gs://bucket/data/graphs.jsonl"
    evaluate_program = build_program("main", *LAYOUT_ARGUMENTS, WORKDIR_OPTION, *evaluation_options)
    predict_options = "--model=gs://bucket/run", "--no-draw", "--given-objects", f"--out={tmp_path / 'out'}"
    predict_program = build_program(
        "cli", "predict", f"{data_directory}/prepared/train.jsonl", *predict_options
    )
    stdout = run_programs_checked(bucket, train_program + evaluate_program + predict_program)

    assert "it is now in gs://bucket/run/checkpoints/damaged-6-1" in stdout
    assert read_losses(stdout) == expected_losses[4:]
    assert bucket.list_names("run/checkpoints/damaged-6-1/state/")
    assert not bucket.list_names("run/checkpoints/steps/5/")
    event_files = map(bucket.get_file, bucket.list_names("run/events/"))
    assert [b"train/loss" in file.read_bytes() for file in event_files] == [True, True]
    assert bucket.get_file("run/metrics.1.json").read_text() == first_metrics
    assert bucket.get_file("run/metrics.json").read_text() != first_metrics
    assert len(list(read_graphs(tmp_path / "out/graphs.jsonl"))) == 24


def test_two_processes_share_remote_workdir(bucket, data_directory):
    bucket.upload_directory(data_directory, "data")
    splits = "--config.data.train=gs://bucket/data/prepared", "--config.data.test=gs://bucket/data/test.jsonl"
    cluster_options = "--coordinator=127.0.0.1:7000", "--processes=2"  # Any port is free in the namespace.
    for step_count in (4, 6):
        arguments = (
            *LAYOUT_ARGUMENTS,
            WORKDIR_OPTION,
            *splits,
            *cluster_options,
            f"--config.steps={step_count}",
        )
        programs = (build_program("main", *arguments, f"--process-id={process_id}") for process_id in (0, 1))
        stdout = run_programs_checked(bucket, *programs)
    assert "Resuming from step 4" in stdout
    assert "Training on 23 images" in stdout
    assert json.loads(bucket.get_file("run/best.json").read_text())["step"] == 6


def test_remote_images_load_from_shards_and_from_graph_file_paths(bucket, data_directory):
    bucket.upload_directory(data_directory, "data")
    bucket.get_file("data/validation/3.png").unlink()
    program = f"""
import pytest
from ovsgg_jax import InputError
from ovsgg_jax.datasets.graph_index import read_graph_table
from ovsgg_jax.datasets.images import load_graph_image
from ovsgg_jax.datasets.reader import read_split
from ovsgg_jax.graphs import ValidationLog
from ovsgg_jax.training.split_files import check_images_exist

def read_pixels(graphs):
    return [load_graph_image(graph).tobytes() for graph in graphs]

expected = read_pixels(read_split("{data_directory}/prepared", "train"))
assert read_pixels(read_split("gs://bucket/data/prepared", "train")) == expected
assert read_pixels(read_graph_table("gs://bucket/data/prepared", "train", ValidationLog())) == expected
graphs = list(read_split("gs://bucket/data/graphs.jsonl", "train"))
table = read_graph_table("gs://bucket/data/graphs.jsonl", "train", ValidationLog())
assert table[3].image == graphs[3].image
assert read_pixels(graphs[4:]) == expected[4:]
with pytest.raises(InputError, match="1 images are missing, such as gs://bucket/data/validation/3.png"):
    check_images_exist(graphs)
with pytest.raises(InputError, match="3.png: No such file"):
    load_graph_image(graphs[3])
"""
    run_programs_checked(bucket, program)


def test_invalid_remote_paths_are_reported_without_traceback(bucket):
    program = f"""
import sys
from ovsgg_jax import cli, main

for workdir in ("gs://misspelled/run", "gs://private/run"):
    assert main.main([*{LAYOUT_ARGUMENTS}, "--workdir=" + workdir]) == 2
assert main.main([*{LAYOUT_ARGUMENTS}, "{WORKDIR_OPTION}", "--config.data.train=gs://bucket/none"]) == 2
assert cli.main(["convert", "gs://bucket/none", "--out=unused"]) == 2
sys.modules["gcsfs"] = None
assert main.main([*{LAYOUT_ARGUMENTS}, "--workdir=gs://other/run"]) == 2
"""
    result = bucket.run_programs(program)
    assert result.returncode == 0, result.stderr
    for expected_message in (
        "there is no bucket gs://misspelled",
        "cannot access gs://private",
        "no file gs://bucket/none",
        "gs://bucket/none does not exist",
        "pip install 'gcsfs>=",
    ):
        assert expected_message in result.stderr
    assert "Traceback" not in result.stderr
    assert not bucket.list_names()


def test_ovsgtr_trains_with_remote_data_weights_and_workdir(bucket, data_directory, tiny_workdir):
    bucket.upload_directory(data_directory, "data")
    bucket.upload_directory(tiny_workdir / "pretraining/model", "start/model")
    overrides = (
        # `start` is the config key of the initial checkpoint.
        "start=gs://bucket/start",
        "data.train=gs://bucket/data/prepared",
        "data.test=gs://bucket/data/test.jsonl",
    )
    arguments = build_short_run_arguments(tiny_workdir, "gs://bucket/run", *overrides)
    stdout = run_programs_checked(bucket, build_program("main", *arguments))
    assert len(read_losses(stdout)) == 6
    assert "Wrote gs://bucket/run/metrics.json" in stdout


def test_profile_is_uploaded_to_remote_workdir(bucket):
    options = "--config.profile=3", "--config.data.test="
    run_programs_checked(bucket, build_program("main", *LAYOUT_ARGUMENTS, WORKDIR_OPTION, *options))
    assert any(name.endswith(".xplane.pb") for name in bucket.list_names("run/profile/plugins/profile/"))
