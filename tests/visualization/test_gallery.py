"""Tests the escaping, links and filter of the HTML gallery."""

from html.parser import HTMLParser
from urllib.parse import unquote, urljoin

import pytest
from PIL import Image
from playwright.sync_api import expect

from ovsgg_jax import Node, Relation, SceneGraph
from ovsgg_jax.visualization.gallery import GalleryEntry, stream_gallery_html


class ParsedGallery(HTMLParser):
    """The tags, links and text of the gallery of `entries`."""

    def __init__(self, entries, output_directory):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed("".join(stream_gallery_html(entries, output_directory)))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_gallery_escapes_names(tmp_path):
    def build_gallery(name):
        graph = SceneGraph(str(tmp_path / name), 9, 9, (Node(name, (0, 0, 1, 1)),), (Relation(0, name, 0),))
        return ParsedGallery([GalleryEntry(graph, None)], tmp_path)

    name = '"><b>$x$ &amp; <!-- graphs -->'
    assert build_gallery(name).tags == build_gallery("plain").tags
    assert build_gallery(name).text.count(name) == 4


def test_gallery_links_resolve_to_files(tmp_path):
    output_directory = tmp_path / "output"
    image_paths = [tmp_path / "été #1 100%?.jpg", output_directory / 'note:"a&b".jpg']
    drawing_path = output_directory / "drawings" / "é #.jpg"
    entries = [GalleryEntry(SceneGraph(str(path), 9, 9), drawing_path) for path in image_paths]
    base_url = (output_directory / "graphs.html").as_uri()
    urls = [urljoin(base_url, link) for link in ParsedGallery(entries, output_directory).links]
    assert not any(set(url) & set("#? ") for url in urls)
    assert set(map(unquote, urls)) == {f"file://{path}" for path in (*image_paths, drawing_path)}


@pytest.mark.parametrize("query", ["cup", "nothing"])
def test_gallery_filter_persists_after_back_navigation(browser, tmp_path, query):
    Image.new("RGB", (9, 9)).save(drawing_path := tmp_path / "drawing.jpg")
    graphs = [SceneGraph(None, 9, 9, (Node(name, (0, 0, 1, 1)),)) for name in ("cup", "dog", "nothing")]
    entries = [GalleryEntry(graph, drawing_path, "Nothing was detected") for graph in graphs]
    gallery_path = tmp_path / "graphs.html"
    gallery_path.write_text("".join(stream_gallery_html(entries, tmp_path)), encoding="utf-8")
    with browser.new_page() as page:
        page.goto(gallery_path.as_uri())
        page.get_by_label("Filter").fill(query)
        page.locator("article:visible img").click()
        page.wait_for_url(drawing_path.as_uri())
        page.go_back()
        expect(page.get_by_label("Filter")).to_have_value(query)
        expect(page.locator("output")).to_have_text("1 of 3", timeout=5000)
        expect(page.locator("article:visible")).to_have_count(1)


def test_gallery_filter_respects_direction(browser, tmp_path):
    triplets = {
        "rider.jpg": ("person", "riding", "horse"),
        "reversed.jpg": ("horse", "riding", "person"),
        "two people.jpg": ("person", "next to", "person"),
        "café.jpg": ("coffee cup", "on top of", "table"),
    }
    entries = []
    for image, (subject_name, predicate, object_name) in triplets.items():
        nodes = Node(subject_name, (0, 0, 1, 1)), Node(object_name, (0, 0, 2, 2))
        entries.append(GalleryEntry(SceneGraph(image, 9, 9, nodes, (Relation(0, predicate, 1),)), None))
    expected_titles = {
        "person riding horse": ["rider.jpg"],
        "Horse - riding - person": ["reversed.jpg"],
        "rid hor": ["rider.jpg"],
        "person person": ["two people.jpg"],
        "horse, person": ["rider.jpg", "reversed.jpg"],
        "cup on table, cafe": ["café.jpg"],
        "table on cup": [],
        "": list(triplets),
    }
    with browser.new_page() as page:
        page.set_content("".join(stream_gallery_html(entries, tmp_path)))
        for query, titles in expected_titles.items():
            page.get_by_label("Filter").fill(query)
            assert page.locator("article:not([hidden]) h2").all_text_contents() == titles, query
