"""Tests of `python -m ovsgg_jax.tables TABLE`.

The layout scorer predicts relations from class names and boxes, without pixels.
`towers` names the image and text encoders. The name branch is an untrained addition to DPA-SGG's published
model. `ovd`, `ovr` and `ovdr` are OvSGTR's settings with novel objects, novel predicates and both.
The protocols "restricted-base" and "restricted-novel" evaluate only the base or the novel predicates.
"""

import json
import re
import shlex
import subprocess
import sys
from unittest import mock

import pytest

from launch.local import plan, run_together
from ovsgg_jax import cli, tables
from ovsgg_jax.datasets.shapes import shapes_file
from ovsgg_jax.errors import TerminationRequested
from ovsgg_jax.evaluation import Evaluator
from ovsgg_jax.graphs import (
    SPLITS,
    VG150_OBJECTS,
    VG150_PREDICATES,
    Node,
    Relation,
    SceneGraph,
    read_graphs,
    write_graphs,
)
from ovsgg_jax.main import main as run_trainer_main
from ovsgg_jax.methods.ovsgtr.published import PUBLISHED_CHECKPOINTS
from ovsgg_jax.tables import TABLES, dpa, ovsgtr
from ovsgg_jax.training.checkpoints import CheckpointStore
from ovsgg_jax.training.config_flags import load_config
from ovsgg_jax.training.model_evaluation import RESTRICTED_TASK_PROTOCOLS, parse_evaluation_tasks
from ovsgg_jax.training.trainer import get_recipe_class
from tests.datasets.conftest import write_vg150  # noqa: F401
from tests.training.runs import read_metrics


@pytest.fixture
def run_tables(tmp_path, monkeypatch, capsys):
    """A function that runs the command in an empty directory, and returns its stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_in_process(*arguments, status=0):
        capsys.readouterr()
        try:
            assert tables.main(list(map(str, arguments))) == status, capsys.readouterr().err
        except SystemExit as system_exit:
            assert system_exit.code == status
        return "".join(capsys.readouterr())

    return run_in_process


def parse_jobs(listing):
    """Parses the output of --list to one dict of options per line, with the trainer's arguments as `argv`."""
    argument_lists = [shlex.split(line.removeprefix("# done: "))[3:] for line in listing.splitlines()]
    return [
        dict(argument.removeprefix("--").split("=", 1) for argument in argv) | {"argv": argv}
        for argv in argument_lists
    ]


def load_job_config(command):
    return load_config(
        command["config"], [argument for argument in command["argv"] if argument.startswith("--config.")]
    )


def parse_table_rows(output):
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"
    ]
    return rows[2:]


def write_job_metrics(command, tmp_path, report):
    (workdir := tmp_path / command["workdir"]).mkdir(parents=True)
    (workdir / "metrics.json").write_text(json.dumps(report))


@pytest.mark.parametrize("name", TABLES)
def test_table_configs_load_and_produce_all_columns(run_tables, name):
    earlier_workdirs, table = set(), TABLES[name]
    jobs = parse_jobs(run_tables(name, "--list"))
    for command in jobs:
        get_recipe_class(config := load_job_config(command))
        # `start` is the config key of the initial checkpoint.
        assert "runs/tables" not in config.start or config.start in earlier_workdirs
        earlier_workdirs.add(command["workdir"])

    keys = set()
    for index, task in enumerate(parse_evaluation_tasks(config)):
        report = Evaluator(
            ["on"], SPLITS[config.data.split], protocol=RESTRICTED_TASK_PROTOCOLS.get(task, "standard")
        ).result()
        keys |= {f"{task}/{key}" if index else key for key in report}
    assert {key for column in table.columns for key in column.metric_keys} <= keys
    for row in table.rows:
        assert row.run.released_checkpoint in ("", *PUBLISHED_CHECKPOINTS)
        for values, column in zip(row.published.split(), table.columns, strict=bool(row.published)):
            assert values == "-" or len(values.split("/")) == len(column.k_values)


def test_table_4_configs_match_paper(run_tables):
    configs = [
        load_job_config(command) for command in parse_jobs(run_tables("ovsgtr-4", "--list", "--rows=swin-b"))
    ]
    assert [config.name for config in configs] == ["pretrain-swinb", "ovdr-swinb", "ovdr-swinb"]
    assert configs[0].data.train.endswith("data/coco-labels")
    assert [config.loss.distillation for config in configs[1:]] == ["none", "features"]
    assert (configs[2].loss.distill_weight, configs[2].protocol, configs[2].batch_size) == (
        0.1,
        "published",
        16,
    )


def test_tables_share_workdirs_for_equal_overrides(run_tables):
    def list_training_workdirs(*arguments):
        return {
            job["workdir"] for job in parse_jobs(run_tables(*arguments, "--list")) if job["mode"] == "train"
        }

    table_3_workdirs = list_training_workdirs("ovsgtr-3", "--rows=Swin-T")
    assert len(table_3_workdirs) == 3
    assert table_3_workdirs < list_training_workdirs("ovsgtr-6")
    assert table_3_workdirs == list_training_workdirs(
        "ovsgtr-3", "--rows=Swin-T", "--config.microbatches=4", "--data=./data/vg150/"
    )
    assert not table_3_workdirs & list_training_workdirs("ovsgtr-3", "--config.seed=1")
    assert not table_3_workdirs & list_training_workdirs(
        "ovsgtr-3", "--coco=other"
    )  # A student's workdir depends on its teacher's.
    assert (
        list_training_workdirs("dpa-1") == list_training_workdirs("dpa-2") == list_training_workdirs("dpa-3")
    )


def test_dpa_tables_disable_name_branch_and_keep_workdirs_of_first_release(run_tables):
    jobs = parse_jobs(run_tables("dpa-1", "--list", "--data=/d", "--scenes=/s", "--workdir=/w"))
    assert [job["workdir"] for job in jobs] == ["/w/dpa-clip-images-0bf567e1", "/w/dpa-clip-text-453c2e21"]
    assert not any(load_job_config(job).model.name_branch for job in jobs)


def test_standard_protocol_pretrains_without_validation_data(run_tables):
    pretraining, student, *_ = parse_jobs(run_tables("ovsgtr-3", "--list", "--config.protocol=standard"))
    assert pretraining["config.data.validation"] == ""
    assert student["config.data.validation"].endswith("validation.jsonl")


def test_released_and_use_options_replace_training_runs(run_tables, tmp_path):
    jobs = parse_jobs(run_tables("ovsgtr-4", "--list", "--released"))
    assert [(job["mode"], job["config.start"]) for job in jobs] == [
        ("eval", "ovsgtr-ovdr-swint"),
        ("eval", "ovsgtr-ovdr-swinb"),
    ]
    assert parse_table_rows(run_tables("ovsgtr-4", "--show", "--released"))[0][1] == "no released checkpoint"
    jobs = parse_jobs(run_tables("ovsgtr-3", "--list", "--rows=Swin-B", "--use=pretrain-swinb=mine"))
    assert [(job["mode"], job["config.start"]) for job in jobs] == [("train", str(tmp_path / "mine"))] * 2


def test_output_labels_sources_and_warns_if_not_comparable(run_tables, tmp_path):
    metadata = {"task": "sgdet", "protocol": "published", "split": "ovr", "images": 14700}
    recalls = {"R@50": 0.1, "R@100": 0.2, "novel_relation/R@50": 0.03, "novel_relation/R@100": 0.04}
    report = metadata | recalls | {"novel_relation/mR@50": 0.005, "novel_relation/mR@100": None}
    swin_t_job, swin_b_job = parse_jobs(run_tables("ovsgtr-3", "--list", "--released"))
    write_job_metrics(swin_t_job, tmp_path, report | {"data": ovsgtr.PAPER.split_descriptions["test"]})
    assert run_tables("ovsgtr-3", "--list", "--released").count("# done") == 1
    output = run_tables("ovsgtr-3", "--show", "--released")
    assert parse_table_rows(output)[2:4] == [
        ["Swin-T", "evaluation of ovsgtr-ovr-swint", "10.00/20.00", "3.00/4.00", "0.50/undefined"],
        ["", "published", "20.46/23.86", "13.45/16.19", "-"],
    ]
    assert "sgdet, protocol published, split ovr, on 14,700 images of VG150 test" in output
    assert "NOT COMPARABLE" not in output
    write_job_metrics(swin_b_job, tmp_path, report)
    assert "NOT COMPARABLE with the published results: the paper evaluates on VG150" in run_tables(
        "ovsgtr-3", "--released"
    )
    assert "the config was changed by epochs=1" in run_tables("ovsgtr-3", "--show", "--config.epochs=1")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("ovsgtr-7", "choose from ovsgtr-1"),
        ("--data x ovsgtr-1", "--data requires a TABLE"),
        ("ovsgtr-1 --seeds 3", "--seeds cannot be used with a TABLE"),
        ("ovsgtr-1 --config.epoch=1", "epoch"),
        ("ovsgtr-1 --config.epochs", "needs a value"),
        ("ovsgtr-1 --lsit", "unknown argument '--lsit'"),
        ("ovsgtr-1 --config.data.test=x", "sets data.test itself"),
        ("ovsgtr-1 --rows Swin-L", "Swin-T; Swin-B"),
        ("ovsgtr-1 --use closed=x", "it has closed-swinb, closed-swint"),
        ("ovsgtr-1 --tiny --data x", "generates its own data"),
        ("dpa-1 --released", "released no checkpoint"),
        ("ovsgtr-5", "(?s)--coco: .*--data: .*--flickr30k: .*--regions: .*--sbu: "),
        ("statistics", "data_prep.vg150"),
    ],
)
def test_command_rejects_invalid_arguments(run_tables, tmp_path, command_line, message):
    assert re.search(message, run_tables(*command_line.split(), status=2))
    assert not any(tmp_path.iterdir())


def test_command_validates_all_inputs_before_first_run(run_tables, tmp_path):
    graphs = list(read_graphs(shapes_file(tmp_path, "validation")))
    for split_name in ("train", "validation", "test"):
        write_graphs(f"mine/{split_name}.jsonl", graphs[:9])
    (tmp_path / "unfinished").mkdir()
    flags = "--config.model.towers=random-clip", "--config.data.novel_predicates=below"
    output = run_tables("dpa-1", "--data=mine", "--scenes=unfinished", *flags, status=2)
    assert re.search(r"(?s)dpa-clip-text-.*unfinished is not a complete dataset", output)
    assert "dpa-clip-images" not in output
    assert not (tmp_path / "runs").exists()


def test_statistics_counts_prepared_vg150(run_tables, tmp_path, write_vg150):  # noqa: F811
    assert (
        cli.main(["prepare", "vg150", str(write_vg150()), "--out=data/vg150", "--validation-images=1"]) == 0
    )
    nodes = Node("cat", (0, 0, 1, 1)), Node("mat", (0, 0, 2, 2))
    write_graphs("coco.jsonl", [SceneGraph("a.jpg", 2, 2, nodes, (Relation(0, "on", 1),))] * 3)
    # Skip the parameter counts, since tracing the models is slow.
    with mock.patch("ovsgg_jax.tables.statistics._PUBLISHED_PARAMETER_COUNTS", {}):
        output = run_tables("statistics", "--coco=coco.jsonl")
    rows = {label: values for label, *values in parse_table_rows(output)}
    assert rows["Test images"] == ["1", "14,700"]
    assert rows["Training images, ovdr"] == ["2", "36,425"]
    assert rows["coco: images/nouns/predicates"] == ["3/2/1", "~117k/~44k/~2.5k"]
    assert "not the published image counts" in output


@pytest.mark.slow
def test_statistics_parameter_counts_match_paper(run_tables):
    nodes = tuple(Node(name, (0, 0, 5, 5)) for name in VG150_OBJECTS)
    edges = tuple(Relation(index, name, index + 1) for index, name in enumerate(VG150_PREDICATES))
    for split_name in ("train", "validation", "test"):
        write_graphs(f"data/vg150/{split_name}.jsonl", [SceneGraph("a.jpg", 9, 9, nodes, edges)])
    rows = [
        values
        for label, *values in parse_table_rows(run_tables("statistics"))
        if label.startswith("Parameters")
    ]
    assert len(rows) == 2
    for values in rows:
        actual, expected = (list(map(float, re.findall(r"[\d.]+", text))) for text in values)
        assert actual == pytest.approx(expected, abs=1)  # The paper rounds to millions.


@pytest.mark.parametrize(("paper", "changes"), [(ovsgtr.PAPER, {}), (dpa.PAPER, {"split_GLIPunseen": None})])
def test_paper_split_descriptions_match_prepare_output(tmp_path, write_vg150, paper, changes):  # noqa: F811
    source, output_directory = write_vg150(**changes), tmp_path / "out"
    assert (
        cli.main(["prepare", "vg150", str(source), f"--out={output_directory}", "--validation-images=1"]) == 0
    )
    splits = json.loads((output_directory / "metadata.json").read_text())["parts"]
    for split_name, description in paper.split_descriptions.items():
        assert (
            splits[split_name]["description"].replace(" (not the published image counts)", "") == description
        )


def test_launcher_accepts_tables_program():
    command = [sys.executable, "-m", "launch.local", "--processes=1", "--dry-run", "--", "tables", "ovsgtr-4"]
    assert "-m ovsgg_jax.tables ovsgtr-4 --coordinator" in subprocess.check_output(command, text=True)


def format_recalls(report, metric, k_values):
    return "/".join(f"{100 * report[f'{metric}@{k}']:.2f}" for k in k_values)


@pytest.mark.slow
def test_ovsgtr_2_prints_run_metrics(run_tables, tmp_path):
    output = run_tables("ovsgtr-2", "--tiny")
    assert "not comparable to the paper" in output
    assert "authors'" not in output and "60.58" not in output
    (command,) = parse_jobs(run_tables("ovsgtr-2", "--tiny", "--list"))
    report = read_metrics(tmp_path / command["workdir"])
    assert report["predcls/R@50"] > 0
    keys = "predcls/R", "R", "predcls/novel_object/R", "predcls/novel_object/mR", "novel_object/R"
    assert parse_table_rows(output)[0][:7] == [
        "Swin-T",
        "reproduced",
        *(format_recalls(report, key, (50, 100)) for key in keys),
    ]

    second_output = run_tables("ovsgtr-2", "--tiny", "--rows=Swin-T", f"--use=ovd-swint={command['workdir']}")
    assert parse_table_rows(second_output)[0][2:] == parse_table_rows(output)[0][2:]
    assert "Training on" not in second_output


@pytest.mark.slow
def test_ovsgtr_6_pretrains_and_evaluates_on_validation_split(run_tables, tmp_path):
    output = run_tables("ovsgtr-6", "--tiny", "--rows=0.1")
    # The authors' overlap filter applies to annotations, but not to pseudo labels.
    assert ["do not overlap" in line for line in re.findall("Training on .*", output)] == [False, True]
    teacher, student, _ = parse_jobs(run_tables("ovsgtr-6", "--tiny", "--rows=0.1", "--list"))
    assert (
        json.loads((tmp_path / student["workdir"] / "config.json").read_text())["start"] == teacher["workdir"]
    )
    graphs = read_graphs(tmp_path / "runs/tables-tiny/shapes/validation.jsonl")
    assert f"split custom, on {sum(bool(graph.relations) for graph in graphs)} images" in output
    assert [row[1] for row in parse_table_rows(run_tables("ovsgtr-3", "--tiny", "--show"))[:2]] == [
        "not run yet",
        "reproduced",
    ]


@pytest.mark.slow
def test_dpa_3_resumes_matches_study_and_detects_changed_data(run_tables, tmp_path):
    save = CheckpointStore.save

    def save_and_stop(self, step, state):
        save(self, step, state)
        raise TerminationRequested

    table = "dpa-3", "--tiny", "--config.text.steps=4"
    first_job, *_ = parse_jobs(run_tables(*table, "--list"))
    assert run_trainer_main(first_job["argv"]) == 0
    with mock.patch.object(CheckpointStore, "save", save_and_stop):
        assert "7, of which 1 are done" in run_tables(*table, "--config.checkpoint_every=2", status=143)
    output = run_tables(*table)
    assert "Resuming from step 2" in output

    # The study computes the same rows independently, in one pass over the images.
    shared_flags = [
        argument
        for argument in first_job["argv"]
        if argument.startswith("--config") and "augmentation" not in argument
    ]
    scenes = tmp_path / "runs/tables-tiny/shapes/scenes"
    run_tables(
        *shared_flags,
        f"--config.data.augmentation={scenes}",
        "--layout=layout:tiny",
        "--layout.steps=2",
        "--workdir=study",
    )
    study = json.loads((tmp_path / "study/tables.json").read_text())
    actual = {label: recall for label, _, recall, *_ in parse_table_rows(output)}
    assert actual == {
        label: format_recalls(study[label][0]["restricted-base"], "R", (20, 50, 100)) for label in actual
    }
    assert len(actual) == 5 and len(set(actual.values())) > 1

    test_path = scenes.with_name("test.jsonl")
    write_graphs(test_path, list(read_graphs(test_path))[1:])
    assert "checksum mismatch for" in run_tables(*table, status=2)


@pytest.mark.slow
def test_two_process_run_prints_one_table(tmp_path):
    arguments = ["dpa-2", "--tiny", "--config.text.steps=2", f"--workdir={tmp_path}"]
    with (tmp_path / "log").open("w") as log:
        program = sys.executable, "-m", "ovsgg_jax.tables"
        # `plan` builds one command for each process, and `run_together` runs them concurrently.
        assert run_together(plan(arguments, 2, program=program), timeout=900, output=log) == 0
    rows = parse_table_rows((tmp_path / "log").read_text())
    assert [row[:2] for row in rows] == [
        ["Local", "reproduced"],
        ["+ global", "reproduced"],
        ["+ augmentation", "reproduced"],
    ]
