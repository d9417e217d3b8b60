"""Fine-tuning runs of the visual scorer, and prediction with their models.

The layout scorer predicts relations from class names and boxes. The visual scorer adds image features.
Actions are the predicates that have a binary classifier, such as "holding". The untuned model is the visual
scorer without a fine-tuned head.
"""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

import ovsgg_jax
from ovsgg_jax import cli
from ovsgg_jax.graphs import Relation, read_graphs, write_graphs
from ovsgg_jax.main import main
from ovsgg_jax.methods.finetune.action_agreement import measure_action_agreement
from ovsgg_jax.methods.finetune.batches import FineTuneBatch
from ovsgg_jax.methods.finetune.initialization import build_initial_params, load_initial_model
from ovsgg_jax.methods.visual import image_features
from ovsgg_jax.weights.folder import save_model
from ovsgg_jax.weights.hub import resolve_model
from tests.methods.visual.test_recipe import list_triplets, predict_top_triplets, write_color_graphs
from tests.training.runs import (
    build_arguments,
    disable_encoder_downloads,
    have_equal_weights,
    interrupt_after_checkpoint,
    read_metrics,
    run_main,
)

# All three new names are inflections of one verb, so only the image distinguishes them.
RENAMED_PREDICATES = {"overheating": "holds", "cooled by": "held by", "holding": "holding"}


class Run(NamedTuple):
    workdir: Path
    stdout: str


def build_run_arguments(data_directory, workdir, *overrides, config="finetune:tiny"):
    data_overrides = [
        f"data.{name}={data_directory}/{name}.jsonl" for name in ("train", "validation", "test")
    ]
    return build_arguments(config, workdir, *data_overrides, "steps=100", "batch_size=4", *overrides)


def predict_scores(model_source, graph, predicates):
    """Returns the score of each triplet between the two objects of `graph`."""
    options = {"predicates": predicates, "min_score": 0, "predicates_per_pair": len(predicates)}
    (prediction,) = ovsgg_jax.load(model_source).predict_many([graph], given="objects", **options)
    return {(edge.subject, edge.predicate, edge.object): edge.score for edge in prediction.relations}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("colors")
    for split_name, graph_count in {"train": 18, "validation": 3, "test": 6}.items():
        graphs = [
            dataclasses.replace(
                graph, relations=(Relation(0, RENAMED_PREDICATES[graph.relations[0].predicate], 1),)
            )
            for graph in write_color_graphs(directory, split_name, graph_count)
        ]
        write_graphs(directory / f"{split_name}.jsonl", graphs)
    return directory


@pytest.fixture(scope="module")
def held_out_graphs(data_directory):
    return list(read_graphs(data_directory / "test.jsonl"))


@pytest.fixture(scope="module")
def tiny_run(data_directory):
    """A run of the tiny preset, with downloads disabled."""
    workdir = data_directory / "run"
    with disable_encoder_downloads():
        return Run(workdir, run_main(*build_run_arguments(data_directory, workdir)))


def test_finetuning_keeps_predicates_with_one_canonical_form_distinct(tiny_run, held_out_graphs):
    assert predict_top_triplets(tiny_run.workdir, held_out_graphs) == list_triplets(held_out_graphs)


def test_finetuning_reports_untuned_recall(tiny_run):
    metrics = read_metrics(tiny_run.workdir)
    assert metrics["untuned/R@20"] < metrics["R@20"] == 1
    rows = {words[0]: words[1] for words in map(str.split, tiny_run.stdout.splitlines()) if len(words) > 1}
    assert (rows["Untuned"], rows["Fine-tuned"]) == (f"{100 * metrics['untuned/R@20']:.2f}", "100.00")
    assert "untuned model: validation R@50" in tiny_run.stdout
    assert json.loads((tiny_run.workdir / "best.json").read_text())["R@50"] == 1


def test_model_directory_stores_finetuned_predicates_and_frozen_model(tiny_run):
    metadata = json.loads((tiny_run.workdir / "model/ovsgg.json").read_text())
    assert (metadata["kind"], set(metadata["finetuned_predicates"])) == (
        "visual",
        set(RENAMED_PREDICATES.values()),
    )
    assert have_equal_weights(
        resolve_model(tiny_run.workdir).get_untuned_model().params, load_initial_model("").params
    )
    assert not resolve_model("visual").is_fine_tuned


def test_match_classifiers_prefers_exact_name_then_frequency_then_voice():
    predicates = "near", "riding", "close to", "Held by"
    model = dataclasses.replace(load_initial_model(""), finetuned_predicates=predicates)
    expected = {
        "Close_to": (3, False),
        "nearby": (1, False),
        "rides": (2, False),
        "ridden by": (2, True),
        "held by": (4, False),
        "holds": (4, True),
        "under": (0, False),
    }
    assert model.match_classifiers(list(expected)) == list(expected.values())


def test_action_agreement_is_dice_coefficient(tiny_run):
    """The action has probability 0.5 on both pairs. The predicates' positive pairs have weights 1 and 7."""
    model = resolve_model(tiny_run.workdir)
    kernel = np.zeros_like(model.params["branch"]["action_head"]["kernel"])
    branch = model.params["branch"] | {"action_head": {"kernel": kernel, "bias": np.float32([3])}}
    params = model.params | {"branch": branch, "finetuned_action_weights": np.ones((2, 1), np.float32)}
    batch = FineTuneBatch(
        name_embeddings=np.ones((2, 2, model.config.layout.name_width), np.float32),
        boxes_xyxy=np.tile(np.float32([0, 0, 1, 1]), (2, 2, 1)),
        aspect_ratios=np.ones(2, np.float32),
        features=np.ones((2, 5, model.config.image_dim), np.float32),
        labels=np.array([[True, True], [False, True]]),
        weights=np.float32([1, 6]),
    )
    expected = [2 * 0.5 / (3.5 + 1), 2 * 3.5 / (3.5 + 7)]
    assert measure_action_agreement(model.config, params, [batch]) == pytest.approx(expected)


def test_initial_params_continue_finetuned_classifiers(tiny_run):
    model = resolve_model(tiny_run.workdir)
    params = build_initial_params(model, ["docking with", "held by"])
    old_kernel, new_kernel = (
        tree["finetuned_head"]["branch"]["action_head"]["kernel"] for tree in (model.params, params)
    )
    assert not new_kernel[:, 0].any()
    np.testing.assert_array_equal(
        new_kernel[:, 1], old_kernel[:, model.finetuned_predicates.index("held by")]
    )
    # Each row encodes a predicate for the layout scorer. The last column is 1 for the passive voice.
    assert params["finetuned_layout_rows"][:, -1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=", "data.train: no data; set it to a graph file"),
        ("model.dropout=1.0", "model.dropout is 1.0, and must be less than 1"),
        ("loss.pairs_per_image=0", "loss.pairs_per_image is 0, and must be at least 1"),
        ("model.detector=./missing", "model.detector: "),
        ("start=layout", "start: layout is a layout scorer; use a visual scorer"),
    ],
)
def test_finetuning_rejects_invalid_config(override, message, data_directory, tmp_path, capsys):
    assert main(build_run_arguments(data_directory, tmp_path, override)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_absent_predicates_keep_untuned_scores(tiny_run, held_out_graphs, tmp_path):
    save_model(load_initial_model(""), tmp_path / "untuned")
    for graph in (held_out_graphs[0], dataclasses.replace(held_out_graphs[0], image=None)):
        expected = predict_scores(tmp_path / "untuned", graph, ["on"])
        actual = predict_scores(tiny_run.workdir, graph, ["holds", "on"])
        assert len(expected) == 2 and len(actual) == 4
        assert {triplet: actual[triplet] for triplet in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_resumed_run_matches_uninterrupted_run_with_cached_tokens(tiny_run, data_directory, tmp_path):
    arguments = build_run_arguments(data_directory, tmp_path, "checkpoint_every=50")
    with interrupt_after_checkpoint():
        assert main(arguments) == 130
    assert "Resuming from step 50" in run_main(*arguments)
    assert have_equal_weights(resolve_model(tmp_path).params, resolve_model(tiny_run.workdir).params)
    with mock.patch.object(image_features, "_run_dinov2", None):
        run_main(*arguments)


@pytest.mark.slow
def test_finetuning_skips_unreadable_image(data_directory, held_out_graphs, tmp_path, capsys):
    directory = shutil.copytree(data_directory, tmp_path / "data", ignore=shutil.ignore_patterns("run"))
    graphs = list(read_graphs(data_directory / "train.jsonl"))
    (directory / "corrupt.png").write_text("corrupt")
    graphs[0] = dataclasses.replace(graphs[0], image=str(directory / "corrupt.png"))
    write_graphs(directory / "train.jsonl", graphs)
    assert main(build_run_arguments(directory, tmp_path / "run")) == 1
    assert "corrupt.png: not an image" in capsys.readouterr().err
    assert predict_top_triplets(tmp_path / "run", held_out_graphs) == list_triplets(held_out_graphs)


@pytest.mark.slow
def test_three_images_suffice_from_pre_annotation_to_export(real_data, tmp_path, monkeypatch):
    """Runs the commands of docs/guides/finetuning.md, from the packaged weights."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for image in sorted((real_data / "coco_captions/val2017").glob("*.jpg"))[:3]:
        shutil.copy(image, "images")

    def run_cli(command):
        assert cli.main(command.split()) == 0

    vocabulary_flags = "--objects person,table,chair --predicates near,on"
    filter_flags = "--min-score 0 --top-k 4 --distinct"  # `--distinct` suppresses duplicate detections.
    run_cli(f"predict images {vocabulary_flags} {filter_flags} --no-draw --out predicted")
    run_cli(
        "convert-graphs predicted/graphs.jsonl --from graphs --to label-studio "
        f"{vocabulary_flags} --out tasks.json"
    )
    # An annotator accepts each prediction, with a predicate that the packaged weights cannot score.
    tasks = Path("tasks.json").read_text().replace('"predictions"', '"annotations"')
    Path("export.json").write_text(tasks.replace('"near"', '"inheriting"').replace('"on"', '"inheriting"'))
    run_cli("convert-graphs export.json --from label-studio --out graphs.jsonl")
    for split_name, graph in zip(("train", "validation", "test"), read_graphs("graphs.jsonl"), strict=True):
        # A prediction has many low-score boxes, and training samples only 256 unrelated pairs of an image.
        related_indices = set(range(len(graph.objects))) - set(graph.get_unrelated_indices())
        # `keep` selects objects by index.
        write_graphs(f"{split_name}.jsonl", [graph.keep(sorted(related_indices))])

    run_main(*build_run_arguments(tmp_path, "run", config="finetune"))
    assert {"R@50", "untuned/R@50", "sgdet/R@50", "sgdet/untuned/R@50"} <= read_metrics(Path("run")).keys()
    graphs = list(read_graphs("train.jsonl"))
    (prediction,) = ovsgg_jax.load("run").predict_many(graphs, given="objects", min_score=0.5)
    assert set(list_triplets([prediction])) == set(list_triplets(graphs))
    assert resolve_model("run").finetuned_predicates == ("inheriting",)
    run_cli("export --model run --out model.zip")
