"""Tests `ovsgg evaluate --report` on graphs whose metrics are easy to compute manually.

The protocols "restricted-base" and "restricted-novel" evaluate only the base or the novel predicates.
"""

import base64
import io
import json
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from ovsgg_jax.cli import main
from ovsgg_jax.graphs import Node, Relation, write_graphs
from tests.evaluation.graph_builders import HAT, HORSE, MAN, RIDING, WEARING, build_graph

ON, HAS = Relation(0, "on", 1), Relation(0, "has", 2)
GROUND_TRUTH = [
    build_graph(RIDING, WEARING, image="all.png"),
    build_graph(RIDING, WEARING, HAS, image="third.png"),
    build_graph(RIDING, RIDING, WEARING, image="none.png"),
    build_graph(WEARING, image="no-hat.png"),
]
PREDICTIONS = [
    build_graph(WEARING, RIDING, image="all.png"),
    build_graph(ON, HAS, WEARING, image="third.png"),  # The graph constraint drops its "wearing".
    build_graph(replace(ON, predicate="ON"), image="none.png"),
    build_graph(WEARING, image="no-hat.png", objects=(MAN, HORSE, replace(HAT, name="cap"))),
]


class ParsedReport(HTMLParser):
    """The report's tags, URLs and text, and its table rows and h3 titles by the most recent element id."""

    def __init__(self, path="report.html"):
        super().__init__()
        self.tags, self.urls, self.rows, self.titles, self.text = [], [], {}, {}, ""
        self._section_id = self._cells = None
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href") and value[0] != "#"]
        self._section_id = dict(attributes).get("id", self._section_id)
        if tag == "tr":
            self.rows.setdefault(self._section_id, []).append([])
        if tag in ("td", "th", "h3"):
            self._cells = (
                self.titles.setdefault(self._section_id, [])
                if tag == "h3"
                else self.rows[self._section_id][-1]
            )
            self._cells.append("")

    def handle_endtag(self, tag):
        if tag in ("td", "th", "h3"):
            self._cells = None

    def handle_data(self, data):
        self.text += data
        if self._cells is not None:
            self._cells[-1] += data


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_report(*options, ground_truth=GROUND_TRUTH, predictions=PREDICTIONS, report_path="report.html"):
        write_graphs("ground_truth", ground_truth)
        write_graphs("predictions", predictions)
        file_options = "--truth=ground_truth", "--predictions=predictions", f"--report={report_path}"
        return main(["evaluate", *file_options, *options])

    return run_report


def test_report_shows_expected_metrics_and_error_analysis(run_report):
    assert run_report("--novel-predicates=Riding,feeding", "--predicates=has,riding,wearing,feeding") == 0
    page = ParsedReport()
    assert "Protocol: standard. Split: custom. Images with relations: 4." in page.text
    assert ["R", *["33.33"] * 3] in page.rows["metrics"]  # (1 + 1/3 + 0 + 0) / 4
    assert ["mR", *["39.58"] * 3] in page.rows["metrics"]  # (1 + 1/3 + 1/4 + 0) / 4
    assert ["novel relation mR", *["16.67"] * 3] in page.rows["metrics"]
    assert [row[:5] for row in page.rows["predicates"][1:]] == [
        ["wearing", "base", "4", "25.00", "25.00"],
        ["riding", "novel", "3", "33.33", "33.33"],
        ["has", "base", "1", "100.00", "100.00"],
    ]
    assert "feeding (novel)" in page.text
    assert page.rows["confusions"][1:] == [["riding", "on", "3", "75.00"]]
    assert [row[1] for row in page.rows["match-types"][1:]] == ["3", "3", "1", "1", "1"]
    name = Path.cwd().name
    assert page.titles["best"] == [f"{name}/all.png 2 of 2 matched", f"{name}/third.png 1 of 3 matched"]
    assert page.titles["worst"] == [f"{name}/none.png 0 of 3 matched", f"{name}/no-hat.png 0 of 1 matched"]
    assert page.rows["best"][-3:] == [
        ["man - riding - horse", "wrong predicate: on", "1"],
        ["man - wearing - hat", "another ground-truth predicate of the pair: has", "2"],
        ["man - has - hat", "matched", "2"],
    ]


@pytest.mark.parametrize("width", [390, pytest.param(1280, marks=pytest.mark.slow)])
def test_report_links_sorts_and_enlarges_within_viewport(run_report, browser, width):
    run_report("--novel-predicates=riding")
    with browser.new_page(viewport={"width": width, "height": 700}) as page:
        page.goto(Path("report.html").absolute().as_uri())
        for heading, expected_names in [
            (
                "R@50",
                ["wearing", "riding", "has"],
            ),  # 25.00, 33.33 and 100.00, which sort differently as text.
            ("R@50", ["has", "riding", "wearing"]),
            ("Images", ["has", "riding", "wearing"]),
            ("Subset", ["has", "wearing", "riding"]),
        ]:
            page.locator("th button", has_text=heading).click()
            assert page.locator("#predicates .name").all_text_contents() == expected_names
        is_clipped = "elements => elements.some(element => element.scrollWidth > element.clientWidth)"
        assert not page.locator("html, section, article").evaluate_all(is_clipped)

        page.locator("nav a", has_text="Worst").click()
        expect(page.locator("#worst h3").first).to_be_in_viewport()
        (drawing := page.locator("#worst img").first).click()
        enlarged_drawing = page.locator("dialog img")
        assert enlarged_drawing.get_attribute("src") == drawing.get_attribute("src")
        assert enlarged_drawing.bounding_box()["width"] > 1.2 * drawing.bounding_box()["width"]
        page.get_by_role("button", name="Close").click()
        expect(enlarged_drawing).to_be_hidden()


def test_report_applies_restricted_protocol(run_report):
    run_report("--novel-predicates=riding", "--protocol=restricted-novel")
    page = ParsedReport()
    assert "Protocol: restricted-novel" in page.text
    assert "confusions" not in page.rows  # The protocol removes "on".
    assert [row[1] for row in page.rows["match-types"][1:]] == ["1", "3"]


def test_report_ignores_matches_beyond_top_50(run_report):
    objects = (MAN, HORSE, *(Node("cat", (index, 0, index + 1, 1)) for index in range(50)))
    distractors = [Relation(0, "on", 2 + index) for index in range(50)]
    predictions = [build_graph(*distractors[:count], RIDING, objects=objects) for count in (49, 50)]
    run_report(ground_truth=[build_graph(RIDING)] * 2, predictions=predictions)
    assert ParsedReport().rows["predicates"][1][:5] == ["riding", "2", "0.00", "50.00", "100.00"]
    assert [row[1] for row in ParsedReport().rows["match-types"][1:]] == ["1", "1"]
    assert ParsedReport().rows["best"][1] == ["man - riding - horse", "matched", "50"]


def test_report_embeds_images_and_notes_missing_ones(run_report):
    Image.new("RGB", (50, 10), "magenta").save("all.png")
    relocated_graphs = [replace(graph, image=f"/elsewhere/{graph.image}") for graph in GROUND_TRUTH[:2]]
    assert run_report(ground_truth=relocated_graphs, predictions=PREDICTIONS[:1]) == 1
    page = ParsedReport()
    assert all(url.startswith("data:image/jpeg;base64,") for url in page.urls)
    panels = [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in page.urls[::2]]
    assert [panel.getpixel((260, 200))[1] < 9 for panel in panels] == [False, False, True, True]
    assert page.text.count("The image is missing") == 2
    assert "Images with no prediction: 1, such as /elsewhere/third.png" in page.text


def test_report_escapes_names(run_report):
    def build_page(name):
        objects = (replace(MAN, name=name), HORSE)
        graph = build_graph(Relation(0, name, 1), image=name, objects=objects)
        prediction = replace(graph, relations=(Relation(0, f"not {name}", 1),))
        run_report(
            f"--novel-predicates={json.dumps([name, name + '2'])}",
            ground_truth=[graph],
            predictions=[prediction],
        )
        return ParsedReport()

    name = '"><b>{{ 1 }} &amp; <!-- é/images/R'
    assert build_page("plain/a/b").tags == (page := build_page(name)).tags
    assert page.rows["confusions"][1][:2] == [name, f"not {name}"]
    assert [row[0] for row in page.rows["predicates"][1:]] == [name]


@pytest.mark.parametrize(
    "existing_path", ["ground_truth", "predictions", "all.png", "link", "notes.html", "."]
)
def test_report_overwrites_only_earlier_report(run_report, capsys, existing_path):
    Image.new("RGB", (50, 10)).save("all.png")
    Path("link").symlink_to("ground_truth")
    Path("notes.html").write_text("<!doctype html>\n<p>Notes</p>")
    assert run_report(ground_truth=GROUND_TRUTH[:1]) == run_report(ground_truth=GROUND_TRUTH[:1]) == 0
    expected_error = "is a directory" if existing_path == "." else "is not an earlier report"
    expected_contents = {path: path.read_bytes() for path in Path().iterdir()}
    assert run_report(ground_truth=GROUND_TRUTH[:1], report_path=existing_path) == 2
    assert expected_error in capsys.readouterr().err
    assert expected_contents == {path: path.read_bytes() for path in Path().iterdir()}
