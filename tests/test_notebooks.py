"""Executes each notebook unmodified in an empty directory. "photos" is the prediction notebook.

"shapes" is the synthetic dataset. Scenes are the training texts that `ovsgg augment` generates, and the
protocol "restricted-base" evaluates only the base predicates.
"""

import json
import re
from pathlib import Path
from unittest import mock

import nbclient
import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from PIL import Image, ImageOps

from ovsgg_jax.datasets.photos import sample_photo
from ovsgg_jax.datasets.scenes import read_scenes
from ovsgg_jax.datasets.shapes import shapes_file
from ovsgg_jax.graphs import read_graphs, write_graphs

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


def execute_notebook(name, working_directory):
    """Returns the notebook's text output and its number of output images."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=working_directory, timeout=1200)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    image_count = sum(
        any(mime_type.startswith("image/") for mime_type in output.get("data", ())) for output in outputs
    )
    return "".join(output.get("text", "") for output in outputs), image_count


@pytest.mark.parametrize("name", ["photos", "finetune", "dpa"])
def test_notebook_is_valid_and_has_no_outputs(name):
    nbformat.validate(notebook := nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4))
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert not any(re.search(r"pip install.*ovsgg", cell.source) for cell in notebook.cells)


@pytest.mark.parametrize("name", ["photos", "finetune", "dpa"])
@pytest.mark.parametrize(
    ("installed", "source", "expected"),
    [
        (set(), "..", ".."),
        ({"jax-cuda12-plugin"}, "ovsgg_jax.whl", "ovsgg_jax.whl[cuda]"),
        ({"libtpu"}, "git+file:///checkout", "ovsgg-jax[tpu] @ git+file:///checkout"),
        ({"jax-cuda12-plugin", "libtpu"}, "..", "..[cuda,tpu]"),
    ],
)
def test_install_cell_upgrades_accelerator_plugins(name, installed, source, expected, monkeypatch):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    cell = next(cell.source for cell in notebook.cells if cell.cell_type == "code")
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: {name} & {*installed, "nltk"})
    shell = mock.Mock()
    namespace = {"get_ipython": lambda: shell}
    exec(
        TransformerManager().transform_cell(cell.replace('SOURCE = ".."', f"SOURCE = {source!r}")), namespace
    )
    ((magic, line),) = (call.args for call in shell.run_line_magic.call_args_list)
    assert (magic, line.format(**namespace)) == ("pip", f'install "{expected}"')


@pytest.mark.slow
def test_prediction_notebook_runs_on_sample_image(tmp_path):
    text_output, image_count = execute_notebook("photos", tmp_path)
    assert "cup - on - plate" in text_output
    assert image_count == 2
    (graph,) = read_graphs(tmp_path / "results/graphs.jsonl")
    # `triplet` returns a relation's three names.
    assert ("cup", "on", "saucer") in map(graph.triplet, graph.relations)
    assert Image.open(tmp_path / "results/1.jpg").width > graph.width


@pytest.mark.slow
def test_prediction_notebook_runs_on_user_images(tmp_path):
    (image_directory := tmp_path / "photos").mkdir()
    ImageOps.mirror(Image.open(sample_photo())).save(image_directory / "a café.JPG")
    (image_directory / "broken.jpg").write_text("not an image")
    (image_directory / "notes.txt").write_text("not an image")
    text_output, _ = execute_notebook("photos", tmp_path)
    assert "broken.jpg" in text_output
    assert [Path(graph.image).name for graph in read_graphs(tmp_path / "results/graphs.jsonl")] == [
        "a café.JPG"
    ]


@pytest.mark.slow
def test_finetune_notebook_learns_shapes_dataset(tmp_path):
    text_output, image_count = execute_notebook("finetune", tmp_path)
    assert image_count == 3
    assert re.search(r"\w+ - (left of|right of|above|below) - \w+", text_output)
    report = json.loads((tmp_path / "runs/finetune-shapes/metrics.json").read_text())
    assert report["task"] == "predcls"
    assert report["R@20"] > 0.9  # Chance level is 0.25.


@pytest.mark.slow
def test_finetune_notebook_runs_on_three_user_images(tmp_path):
    graphs = list(read_graphs(shapes_file(tmp_path / "synthetic", "validation")))
    write_graphs(tmp_path / "annotations/train.jsonl", [graph for graph in graphs if graph.relations][:3])
    assert execute_notebook("finetune", tmp_path)[1] == 3
    assert (tmp_path / "runs/finetune-annotations/model/ovsgg.json").exists()
    assert not (tmp_path / "shapes").exists()


@pytest.mark.slow
@pytest.mark.parametrize("dataset_name", ["shapes", "annotations"])
def test_dpa_notebook_trains_both_stages(tmp_path, wordnet, dataset_name):
    if dataset_name == "annotations":
        graphs = list(read_graphs(shapes_file(tmp_path / "synthetic", "validation")))
        for split, subset in {"train": graphs[:6], "validation": graphs[6:8], "test": graphs[8:12]}.items():
            write_graphs(tmp_path / dataset_name / f"{split}.jsonl", subset)
    text_output, image_count = execute_notebook("dpa", tmp_path)
    assert image_count == 2
    output_directory = tmp_path / f"runs/dpa-{dataset_name}"
    labels = {
        triplet.predicate
        for scene in read_scenes(output_directory / "scenes").scenes
        for triplet in scene.triplets
    }
    assert labels == {"above", "left of", "right of"}
    for stage in ("images", "text"):
        recall = json.loads((output_directory / stage / "metrics.json").read_text())["predcls-base/R@20"]
        assert re.search(rf"{stage} +restricted-base +R@20 +{recall:.1%}", text_output)
    assert (
        len(
            {
                (output_directory / stage / "model/params.safetensors").read_bytes()
                for stage in ("images", "text")
            }
        )
        == 2
    )
