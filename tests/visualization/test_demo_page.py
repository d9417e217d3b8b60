"""Tests the page of `ovsgg demo` in headless Chromium.

The models "first" and "second" are fakes from `fake_demo`. The class names "duplicates", "crowd", "empty" and
"invalid ..." select their special outputs.
"""

import json

import pytest
from PIL import Image
from playwright.sync_api import expect

from ovsgg_jax.datasets.images import open_image
from ovsgg_jax.datasets.photos import sample_photo
from ovsgg_jax.graphs import read_graphs
from tests.visualization.demo_runner import (
    download_graph,
    get_table_cells,
    open_demo_page,
    upload_file,
    write_edge_case_images,
)
from tests.visualization.fake_demo import compute_image_checksum


@pytest.fixture
def page(browser, demo_server):
    with open_demo_page(browser, demo_server) as page:
        yield page


@pytest.fixture(scope="module")
def shared_page(browser, demo_server):
    """A page for tests that set both vocabularies themselves. Each page load takes seconds."""
    with open_demo_page(browser, demo_server) as page:
        yield page


def submit_vocabulary(page, objects, predicates):
    page.get_by_label("Objects").fill(objects)
    page.get_by_label("Predicates").fill(predicates)
    page.get_by_label("Predicates").press("Enter")


def test_demo_applies_vocabulary_model_and_threshold_to_download(page, demo_server, tmp_path):
    sample_checksum = compute_image_checksum(open_image(sample_photo()))
    expect(get_table_cells(page)).to_have_text(
        ["cup", "on", "first", "0.600", sample_checksum, "on", "first", "0.300"]
    )
    assert "/private" not in page.content()
    assert page.locator("#result img").first.evaluate("image => image.naturalWidth") == 880

    name = '<b id="x">${1+1} {{y}} 100%#é'
    page.get_by_label("Objects").fill(f" ,{name}, hat")
    page.get_by_label("Predicates").fill(__file__)  # A path must be used as a name, and not be read.
    page.get_by_label("Model").first.click()
    page.get_by_role("option", name="second").click()
    expect(get_table_cells(page).nth(2)).to_have_text("second")
    page.get_by_role("checkbox").check()
    expect(get_table_cells(page)).to_have_text(
        [name, __file__, "second", "0.600", sample_checksum, __file__, "second", "0.100"]
    )

    prediction_count = demo_server.log_path.read_text().count("predicted")
    page.get_by_role("slider").fill("0.6")
    expect(page.locator("#result")).to_contain_text("hides 1 of 2")
    assert json.loads(download_graph(page, tmp_path).read_bytes()) == {
        "image": "coffee.png",
        "width": 600,
        "height": 400,
        "objects": [
            {"name": name, "box": [0, 0, 9, 9], "score": 0.9},
            {"name": "second", "box": [1, 1, 9, 9], "score": 0.65},
        ],
        "relations": [{"subject": 0, "predicate": __file__, "object": 1, "score": 0.6}],
    }
    page.get_by_role("slider").fill("0")
    expect(get_table_cells(page)).to_have_count(8)
    assert demo_server.log_path.read_text().count("predicted") == prediction_count


def test_demo_threshold_keeps_object_numbers(shared_page):
    submit_vocabulary(shared_page, "duplicates", "")
    best_row = ["person #2", "on", "person #3", "0.600"]
    expect(get_table_cells(shared_page)).to_have_text([*best_row, "person #1", "on", "person #2", "0.300"])
    shared_page.get_by_role("slider").fill("0.5")
    expect(get_table_cells(shared_page)).to_have_text(best_row)


def test_demo_parses_name_lists(shared_page):
    shared_page.get_by_label("Predicates").fill("")
    shared_page.get_by_label("Objects").fill("person; horse; hat")
    shared_page.get_by_label("Objects").press("Enter")
    expect(get_table_cells(shared_page).first).to_have_text("person")


def test_demo_explains_empty_graph(shared_page):
    submit_vocabulary(shared_page, "", "empty")
    expected = "scores 0.2. Try more common English class names, or select the checkbox"
    expect(shared_page.locator("#result")).to_contain_text(expected)


def test_demo_states_relation_limit(shared_page):
    shared_page.get_by_role("slider").fill("0")
    submit_vocabulary(shared_page, "crowd", "")
    expect(shared_page.locator("#result")).to_contain_text("stops at the 20 highest-scoring relations")
    expect(get_table_cells(shared_page)).to_have_count(20 * 4)
    submit_vocabulary(shared_page, "", "")
    expect(shared_page.locator("#result")).not_to_contain_text("stops at")


def test_demo_reports_invalid_threshold(shared_page, demo_server):
    threshold_input = shared_page.get_by_role("spinbutton")
    threshold_input.fill("5")
    expect(shared_page.get_by_text("The score threshold must be from 0 to 1, not 5.")).to_be_visible()
    threshold_input.fill("")
    expect(shared_page.locator("#result h2")).to_be_visible()
    assert "Traceback" not in demo_server.log_path.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 1280])
def test_demo_shows_result_of_upload_in_viewport(page, tmp_path, width):
    page.set_viewport_size({"width": width, "height": 700})
    Image.new("RGB", (40, 30), "green").save(image_path := tmp_path / "upload.png")
    upload_file(page, image_path)
    expect(page.locator("#result .boxes")).to_be_in_viewport(ratio=0.5)
    assert (page.evaluate("scrollY") > 0) == (width == 390)
    assert page.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.slow
def test_demo_restores_session_after_lost_connection(page, demo_server, tmp_path):
    Image.new("RGB", (40, 30), "green").save(image_path := tmp_path / "upload.png")
    page.get_by_label("Objects").fill("hat")
    page.get_by_role("checkbox").check()
    upload_file(page, image_path)
    page.get_by_role("slider").fill("0.5")
    expect(page.locator("#result")).to_contain_text("hides 1 of 2")

    page.context.set_offline(True)
    page.get_by_role("button", name="Predict").click()
    expect(page.get_by_text("Connection to the server was lost")).to_be_visible()
    with page.expect_event("load", timeout=120_000):  # Gradio reloads the page when it reconnects.
        page.context.set_offline(False)
    expect(page.locator("#result h2")).to_have_text("upload.png")
    expect(page.get_by_label("Objects")).to_have_value("hat")
    expect(page.get_by_role("slider")).to_have_value("0.5")
    expect(page.get_by_role("checkbox")).to_be_checked()
    page.get_by_role("slider").fill("0")
    submit_vocabulary(page, "dog", "")
    checksum = compute_image_checksum(open_image(image_path))
    expect(get_table_cells(page)).to_have_text(
        ["dog", "on", "first", "0.600", checksum, "on", "first", "0.100"]
    )

    other_tab = page.context.new_page()
    other_tab.goto(demo_server.url)
    submit_vocabulary(other_tab, "cat", "")
    expect(get_table_cells(other_tab).first).to_have_text("cat")
    expect(other_tab.locator("#result h2")).to_have_text("coffee.png")

    page.evaluate("sessionStorage.setItem('ovsgg-session', 'evicted')")
    page.reload()
    expect(page.get_by_text("session has expired")).to_be_visible()


def test_demo_predicts_uploaded_image(shared_page, tmp_path):
    Image.new("RGB", (40, 30), "green").save(image_path := tmp_path / "upload.png")
    shared_page.get_by_role("slider").fill("0")
    submit_vocabulary(shared_page, "", "")
    upload_file(shared_page, image_path)
    expect(get_table_cells(shared_page).nth(4)).to_have_text(compute_image_checksum(open_image(image_path)))


@pytest.mark.slow
def test_demo_decodes_uploads_unmodified_and_shows_errors(page, demo_server, tmp_path):
    for image_path in write_edge_case_images(tmp_path):
        upload_file(page, image_path)
        expect(get_table_cells(page).nth(4)).to_have_text(compute_image_checksum(open_image(image_path)))
    assert next(read_graphs(download_graph(page, tmp_path))).image == str(image_path)

    (text_path := tmp_path / "<i>notes.jpg").write_text("not an image")
    upload_file(page, text_path)
    expect(page.locator("#result")).to_have_text("<i>notes.jpg: not an image in a known format")
    page.get_by_label("Predicates").fill("invalid <i>this")
    page.get_by_role("button", name="Predict").click()
    expect(page.locator("#result")).to_have_text("invalid <i>this is too long")
    submit_vocabulary(page, "", "")
    expect(page.locator("#result h2")).to_have_text(image_path.name)

    with (oversized_path := tmp_path / "oversized.jpg").open("wb") as file:
        file.truncate((50 << 20) + 1)
    page.set_input_files("input[type=file]", oversized_path)
    expect(page.locator("body")).to_contain_text("exceed the maximum allowed size of 50")
    upload_file(page, sample_photo())
    assert not [path for path in demo_server.temp_directory.rglob("*") if path.is_file()]
