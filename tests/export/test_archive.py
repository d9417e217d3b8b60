"""Exported archives, compared with the predictor in processes that have only jax.

The layout scorer predicts relations from class names and boxes, without pixels.
"""

import dataclasses
import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image

import ovsgg_jax
from ovsgg_jax import cli
from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.photos import sample_photo
from ovsgg_jax.export.lowering import ExportStage
from ovsgg_jax.graphs.jsonl import format_graph_line
from ovsgg_jax.methods.layout.model import PRETRAINED_DIRECTORY, load_pretrained_layout
from ovsgg_jax.methods.layout.network import get_layout_shapes
from ovsgg_jax.registry import PACKAGED_MODEL_DIRECTORIES
from ovsgg_jax.weights.dual_encoder_random import RANDOM_CLIP, RANDOM_OWLVIT
from ovsgg_jax.weights.folder import save_model
from tests.random_models import (
    OBJECTS,
    PREDICATES,
    build_dpa_model,
    build_edge_head_model,
    build_layout_model,
    sample_params,
)
from tests.tiny_model import build_random_model

ROOT = Path(__file__).parents[2]
PREDICT_ALL_CODE = """
import importlib.util, json, runpy, numpy as np
assert not any(map(importlib.util.find_spec, ["ovsgg_jax", "flax", "flatbuffers", "PIL", "jaxtyping"]))
predict = runpy.run_path("scenes.zip")["predict"]
print(json.dumps([predict(image) for image in np.load("images.npz").values()]))
"""


def read_code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def build_images(sizes=((40, 60), (1, 1), (200, 90))):
    return [np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8) for size in sizes]


def run_export(*arguments):
    return cli.main(["export", *map(str, arguments)])


def assert_same_graphs(records, expected_graphs):
    assert any(record["relations"] for record in records)
    for record, expected_graph in zip(records, expected_graphs, strict=True):
        expected_record = json.loads(format_graph_line(expected_graph, Path()))
        assert jax.tree.structure(record) == jax.tree.structure(expected_record)
        leaves = zip(jax.tree.leaves_with_path(record), jax.tree.leaves(expected_record), strict=True)
        for (path, actual), expected in leaves:
            tolerance = 1e-5 * (max(record["width"], record["height"]) if "box" in str(path) else 1)
            is_float = type(expected) is float
            assert actual == (pytest.approx(expected, abs=tolerance) if is_float else expected), path


@pytest.fixture(scope="module")
def jax_only_python(tmp_path_factory):
    """A function that runs code in a directory, with no packages but jax and its dependencies."""
    site_directory = tmp_path_factory.mktemp("site")
    for name in ("jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum"):
        (site_directory / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    environment = os.environ | {"PYTHONPATH": str(site_directory), "PYTHONUTF8": "1"}

    def run_code(code, directory):
        command = [sys.executable, "-S", "-c", code]
        return subprocess.check_output(command, cwd=directory, env=environment, encoding="utf-8")

    return run_code


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """Contains a layout model in model/, and its export in scenes.zip."""
    directory = tmp_path_factory.mktemp("export")
    save_model(build_layout_model(), directory / "model")
    vocabulary = "--objects", ",".join(OBJECTS), "--predicates", ",".join(PREDICATES)
    assert run_export("--model", directory / "model", *vocabulary, "--out", directory / "scenes.zip") == 0
    return directory


def test_documented_usage_matches_predictor(export_directory, jax_only_python):
    usage_code, _ = read_code_blocks("guides/export.md")
    images = build_images()
    np.savez(export_directory / "images.npz", *images)
    np.save(export_directory / "image.npy", images[0])
    records, *lines = jax_only_python(PREDICT_ALL_CODE + usage_code, export_directory).splitlines()
    expected = list(ovsgg_jax.load(export_directory / "model").predict_many(images))
    assert_same_graphs(json.loads(records), expected)
    # `triplet` returns a relation's three names.
    assert [line.rpartition(" ")[0] for line in lines] == [
        " ".join(expected[0].triplet(relation)) for relation in expected[0].relations
    ]


@pytest.mark.slow
def test_program_runs_without_loader(export_directory, monkeypatch):
    _, pillow_code = read_code_blocks("guides/export.md")
    (direct_call_code,) = read_code_blocks("reference/export-format.md")
    monkeypatch.chdir(export_directory)
    open_image(sample_photo()).save("image.jpg")
    namespace = {"predict": runpy.run_path("scenes.zip")["predict"]}
    exec(pillow_code + direct_call_code, namespace)
    outputs, relations = namespace["outputs"], namespace["graph"]["relations"]
    assert outputs["triplet_count"] == len(relations) > 0
    expected_scores = [relation["score"] for relation in relations]
    np.testing.assert_allclose(outputs["triplet_scores"][: len(relations)], expected_scores, rtol=1e-5)


def test_archive_has_manifest_licenses_and_no_source_paths(export_directory):
    with zipfile.ZipFile(export_directory / "scenes.zip") as archive:
        manifest = json.loads(archive.read("manifest.json"))
        # "squares" is the program for OWL-ViT, whose inputs are square images.
        program = jax.export.deserialize(bytearray(archive.read("programs/squares.jax")))
        assert b"Apache" in archive.read("lib/flatbuffers/LICENSE")
        assert all(archive.read(name) == (ROOT / name).read_bytes() for name in ("LICENSE", "NOTICE"))
        assert "MODEL_CARD.txt" not in archive.namelist()  # These weights are not the packaged ones.
    assert (tuple(manifest["objects"]), manifest["version"]) == (OBJECTS, 2)
    preprocessing = manifest["views"]  # "divides_panoramas" is the stored name of `tile_panoramas`.
    assert preprocessing.keys() == {"kind", "side", "divides_panoramas"}
    assert program.platforms == ("cpu", "cuda", "tpu")
    assert str(ROOT).encode() not in (export_directory / "scenes.zip").read_bytes()


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_export_includes_model_card_of_packaged_weights(tmp_path, dtype):
    """Adds the packaged layout scorer to a DPA-SGG model, with a small text encoder instead of OWL-ViT."""
    packaged_model = load_pretrained_layout()
    text_embed_dim = build_layout_model().config.text_embed_dim
    config = dataclasses.replace(packaged_model.config, text_embed_dim=text_embed_dim)
    random_params = sample_params(get_layout_shapes(config))
    projections = {key: random_params[key] for key in ("object_texts", "predicate_texts")}
    layout_model = dataclasses.replace(
        packaged_model, config=config, params=packaged_model.params | projections, text_encoder=RANDOM_OWLVIT
    )
    save_model(build_dpa_model().with_layout(layout_model), tmp_path / "model")
    assert run_export("--model", tmp_path / "model", "--dtype", dtype, "--out", tmp_path / "scenes.zip") == 0
    with zipfile.ZipFile(tmp_path / "scenes.zip") as archive:
        assert archive.read("MODEL_CARD.txt") == (PRETRAINED_DIRECTORY / "MODEL_CARD.txt").read_bytes()


def test_exported_model_rejects_all_but_upright_rgb_images(export_directory):
    predict = runpy.run_path(str(export_directory / "scenes.zip"))["predict"]
    rotated_image = Image.new("RGB", (8, 8))
    rotated_image.getexif()[ExifTags.Base.Orientation] = 6
    arrays = np.zeros((8, 8, 3)), *(np.zeros(shape, np.uint8) for shape in [(8, 8), (3, 8, 8), (0, 8, 3)])
    for image in ("image.jpg", None, *arrays, Image.new("HSV", (8, 8)), rotated_image):
        with pytest.raises(ValueError, match="image"):
            predict(image)


def test_export_never_replaces_other_files(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("user data")
    with zipfile.ZipFile(tmp_path / "extension.zip", "w") as archive:
        archive.writestr("manifest.json", "[]")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    messages = dict.fromkeys(contents, "not an exported model") | {tmp_path: "is a directory"}
    for output_path, message in messages.items():
        assert run_export("--model", "never read", "--out", output_path) == 2
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_failed_export_preserves_earlier_archive(export_directory, tmp_path, monkeypatch, capsys):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ExportStage, "lower_program", raise_interrupt)
    output_path, content = tmp_path / "out/scenes.zip", (export_directory / "scenes.zip").read_bytes()
    output_path.parent.mkdir()
    output_path.write_bytes(content)
    arguments = "--model", export_directory / "model", "--out", output_path
    assert run_export(*arguments) == 130
    assert run_export(*arguments, "--objects", "long " * 99) == 2
    assert "too long" in capsys.readouterr().err
    assert (list(output_path.parent.iterdir()), output_path.read_bytes()) == ([output_path], content)


def test_export_explains_unsupported_dpa_options(tmp_path, capsys):
    save_model(build_dpa_model(), tmp_path / "model")
    large_vocabulary = [
        f"--{kind}={','.join(map(str, range(count)))}"
        for kind, count in [("objects", 3000), ("predicates", 2000)]
    ]
    cases = [(["--detector", RANDOM_OWLVIT], "omit --detector"), (large_vocabulary, "use shorter lists")]
    for options, message in cases:
        assert run_export("--model", tmp_path / "model", *options, "--out", tmp_path / "scenes.zip") == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "scenes.zip").exists()


@pytest.mark.slow
def test_replaced_archive_loads_in_same_process(export_directory, tmp_path):
    output_path, image = tmp_path / "scenes.zip", build_images()[0]
    output_path.write_bytes((export_directory / "scenes.zip").read_bytes())
    predict_original = runpy.run_path(str(output_path))["predict"]
    assert (
        run_export("--model", export_directory / "model", "--objects", "cat,hat", "--out", output_path) == 0
    )
    predict_replacement = runpy.run_path(str(output_path))["predict"]
    assert {node["name"] for node in predict_replacement(image)["objects"]} <= {"cat", "hat"}
    assert predict_original(image)["objects"][0]["name"] in OBJECTS


# A model builder, the options of `ovsgg_jax.load`, and those of `predict_many`.
METHOD_CASES = {
    "layout": (build_layout_model, {}, {"top_k": 250, "min_score": 0, "predicates_per_pair": 2}),
    "bfloat16": (build_layout_model, {"dtype": "bfloat16"}, {}),
    "finetuned": (build_edge_head_model, {}, {}),
    "ovsgtr": (lambda: dataclasses.replace(build_random_model(), long_side=80), {}, {}),
    "dpa-owlvit": (build_dpa_model, {}, {}),
    "dpa-clip": (lambda: build_dpa_model(RANDOM_CLIP), {"detector": RANDOM_OWLVIT}, {"min_score": 0.1}),
    "dpa-clip-dino": (
        lambda: build_dpa_model(RANDOM_CLIP),
        {"detector": "dino"},
        {"top_k": 5, "min_score": 0},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build_model", "load_options", "output_options"), METHOD_CASES.values(), ids=METHOD_CASES
)
def test_export_matches_predictor_for_every_method(
    build_model, load_options, output_options, jax_only_python, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    save_model(build_model(), Path("model"))
    save_model(dataclasses.replace(build_random_model(), long_side=64), Path("dino"))
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in (load_options | output_options).items()]
    assert run_export("--model", "model", *flags, "--out", "scenes.zip") == 0
    images = build_images([(70, 70), (301, 97), (90, 90)])  # The second is a panorama.
    np.savez("images.npz", *images)
    expected = ovsgg_jax.load("model", **load_options).predict_many(images, **output_options)
    assert_same_graphs(json.loads(jax_only_python(PREDICT_ALL_CODE, tmp_path)), expected)


@pytest.mark.slow
def test_default_model_export_runs_in_new_environment_with_only_jax(real_data, tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    subprocess.run([*pip, "install", "--no-compile", f"jax=={jax.__version__}"], check=True)
    assert run_export("--out", tmp_path / "scenes.zip") == 0
    model_cards = zipfile.ZipFile(tmp_path / "scenes.zip").read("MODEL_CARD.txt")
    assert all(
        (path / "MODEL_CARD.txt").read_bytes() in model_cards for path in PACKAGED_MODEL_DIRECTORIES.values()
    )
    paths = sorted((real_data / "vrd/sg_train_images").iterdir())[:3]
    images = [np.asarray(open_image(path)) for path in paths]
    images.append(np.concatenate([images[0][:, ::-1], images[0], images[0][::-1]], axis=1))  # a panorama
    np.savez(tmp_path / "images.npz", *images)
    records = json.loads(subprocess.check_output([python, "-I", "-c", PREDICT_ALL_CODE], cwd=tmp_path))
    assert_same_graphs(records, ovsgg_jax.load().predict_many(images))
