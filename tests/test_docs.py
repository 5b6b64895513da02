"""The README, the manual, the internals and the help pages: their links resolve, and they agree with the code."""

import re
from urllib.parse import unquote, urlsplit

import pytest

from comfy_sear.dispatch import BACKENDS
from comfy_sear.gguf import BLOCK_TYPES
from support import ROOT

DOCS, HELP = sorted(ROOT.glob("docs/**/*.md")), sorted(ROOT.glob("web/docs/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS, *HELP]
LAYERS = sorted(path.parent.name for path in ROOT.glob("*/__init__.py"))
FOLDERS = [*LAYERS, "scripts", "tests", "web"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """(the link as written, its file, its anchor)"""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if not (parts := urlsplit(link)).scheme:
            yield link, page.parent / unquote(parts.path) if parts.path else page, parts.fragment


def broken_links(page):
    return [link for link, file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))]


@each_page
def test_links_resolve(page):
    assert broken_links(page) == []


def test_a_missing_file_and_a_missing_heading_are_found(tmp_path):
    page = tmp_path / "a.md"
    text = "# The `run` command\n```\n# code\n```\n[a](a.md#the-run-command) [b](b.md) [c](#code) [d](https://x.test/d)"
    page.write_text(text, encoding="utf-8")
    assert broken_links(page) == ["b.md", "#code"]


def test_the_readme_leads_to_every_page():
    assert set(DOCS) - {file for _, file, _ in links(ROOT / "README.md")} == set()


def named(pattern, files):
    found = {name for file in files for name in re.findall(pattern, file.read_text(encoding="utf-8"))}
    assert found
    return found


def sources():
    return [file for folder in FOLDERS for kind in ("py", "js") for file in (ROOT / folder).rglob(f"*.{kind}")]


def test_the_pages_that_messages_and_docstrings_name_exist():
    pages = named(r"(?<![\w/])docs/[a-z/]+\.md", sources())
    assert [name for name in pages if not (ROOT / name).exists()] == []


def test_the_files_and_variables_that_pages_name_exist():
    paths = named(rf"`((?:{'|'.join(FOLDERS)})/[\w/.]*)`", PAGES)
    assert [name for name in paths if not (ROOT / name).exists()] == []
    assert named(r"SEAR_\w+", DOCS) - named(r"SEAR_\w+", sources()) == set()


def test_the_layout_names_every_package():
    packages = {
        file.parent.relative_to(ROOT).as_posix() for name in LAYERS for file in (ROOT / name).rglob("__init__.py")
    }
    layout = (ROOT / "docs/internals/architecture.md").read_text(encoding="utf-8")
    assert [package for package in packages if f"`{package}/" not in layout] == []


def test_the_help_pages_agree_on_backend():
    (paragraph,) = named(r"(?m)^- `backend`:.*(?:\n  .*)*", HELP)
    assert set(re.findall(r"`(\w+)`", paragraph)) == {"backend", *BACKENDS}


def test_the_manual_lists_every_type():
    types = prose(ROOT / "docs/models.md").partition("## Types")[2]
    assert set(re.findall(r"\b[A-Z]+\d\w*", types)) == set(BLOCK_TYPES)


def test_the_sizes_to_choose_by_follow_from_the_blocks():
    head, _, *rows = re.search(r"(?m)^\| Type \| Bits.*(\n\|.*)+", prose(ROOT / "docs/choosing.md"))[0].splitlines()
    weights = [int(billions) * 1e9 for billions in re.findall(r"(\d+)B", head)]
    for name, *figures in (row.strip("| ").split(" | ") for row in rows):
        each = BLOCK_TYPES[name].block_bytes / BLOCK_TYPES[name].block_size
        assert figures == [f"{value:.1f}" for value in (8 * each, *(count * each / 2**30 for count in weights))]
