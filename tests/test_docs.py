"""The links and repository paths in the documentation and in source comments refer to existing files."""

import json
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[1]
README = ROOT / "README.md"
PACKAGE = ROOT / "ovsgg_jax"
PAGES = sorted((ROOT / "docs").rglob("*.md"))
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
DOCUMENTS = [README, ROOT / "CHANGELOG.md", *PAGES, *NOTEBOOKS]
SOURCE_DIRECTORIES = (".ci", "benchmarks", "configs", "data_prep", "launch", "ovsgg_jax", "tests")
SOURCE_SUFFIXES = ("", ".html", ".py", ".txt")

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.DOTALL | re.MULTILINE)
CODE_SPAN = re.compile(r"`([^`]+)`")
LINK_TARGET = re.compile(r"\]\(([^)\s]+)\)")
HEADING = re.compile(r"^#+ +(.+)$", re.MULTILINE)
PAGE_REFERENCE = re.compile(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?")
PATH = re.compile(r"[\w.-]+(?:/[\w.-]*)+")


def format_path(path):
    return path.relative_to(ROOT).as_posix()


def read_markdown(path):
    """Returns the Markdown of the page or notebook at `path`, without its code blocks."""
    text = path.read_text(encoding="utf-8")
    if path.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    return CODE_BLOCK.sub("", text)


def read_link_targets(path):
    return LINK_TARGET.findall(CODE_SPAN.sub("", read_markdown(path)))


def read_anchors(path):
    """Returns the anchors that GitHub generates for the headings of the document at `path`."""
    slug_counts = Counter(
        re.sub(r"[^\w -]", "", LINK_TARGET.sub("", heading).strip().lower()).replace(" ", "-")
        for heading in HEADING.findall(read_markdown(path))
    )
    return {
        f"{slug}-{index}" if index else slug for slug, count in slug_counts.items() for index in range(count)
    }


def is_broken_link(document, target):
    """Returns whether `target` is a relative link from `document` to a missing file or heading."""
    url = urlsplit(target)
    if url.scheme:
        return False
    path = document.parent / unquote(url.path) if url.path else document
    return not path.exists() or bool(url.fragment and unquote(url.fragment) not in read_anchors(path))


def is_missing_path(word):
    """Returns whether `word` is a repository path that does not exist.

    A Python file may be relative to the package. NAME is a placeholder. Other paths, such as those of
    outputs, are repository paths only if they start with a source directory or with docs/.
    """
    if not PATH.fullmatch(word) or "NAME" in word:
        return False
    is_repository_path = word.endswith(".py") or word.partition("/")[0] in (
        "docs",
        "notebooks",
        *SOURCE_DIRECTORIES,
    )
    return is_repository_path and not (ROOT / word).exists() and not (PACKAGE / word).exists()


@pytest.mark.parametrize("document", DOCUMENTS, ids=format_path)
def test_relative_links_resolve(document):
    assert [target for target in read_link_targets(document) if is_broken_link(document, target)] == []


@pytest.mark.parametrize("document", [README, *PAGES, *NOTEBOOKS], ids=format_path)
def test_repository_paths_exist(document):
    words = " ".join(CODE_SPAN.findall(read_markdown(document))).split()
    assert list(filter(is_missing_path, words)) == []


def test_readme_lists_every_page():
    manual_section = read_markdown(README).partition("\n## Manual\n")[2]
    assert PAGES
    assert set(map(format_path, PAGES)) - set(LINK_TARGET.findall(manual_section)) == set()


def test_page_references_in_source_resolve():
    paths = [ROOT / "NOTICE", ROOT / "install.sh", ROOT / "pyproject.toml", *NOTEBOOKS]
    for directory in SOURCE_DIRECTORIES:
        paths += (path for path in (ROOT / directory).rglob("*") if path.suffix in SOURCE_SUFFIXES)
    references = [
        (format_path(path), target)
        for path in paths
        if path.is_file()
        for target in PAGE_REFERENCE.findall(path.read_text(encoding="utf-8", errors="replace"))
    ]
    assert references
    assert [(path, target) for path, target in references if is_broken_link(README, target)] == []


def test_link_check_detects_missing_files_and_anchors(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# `ovsgg` R@50\n\n## Limits\n\n## Limits\n\n```sh\n# comment\n```\n")
    for target in ("page.md", "#ovsgg-r50", "page.md#limits-1"):
        assert not is_broken_link(page, target)
    for target in ("other.md", "#comment", "page.md#limits-2"):
        assert is_broken_link(page, target)


def test_path_check_detects_only_missing_repository_paths():
    words = ["tests/absent", "inference/absent.py", "inference/method.py", "configs/NAME.py", "runs/mine"]
    assert list(filter(is_missing_path, words)) == ["tests/absent", "inference/absent.py"]
