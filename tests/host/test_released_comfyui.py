"""Sear's templates and encoder types against the help pages and templates of a far later ComfyUI than can be run."""

import json
import re

import pytest

from comfy_sear.host import compat
from comfy_sear.host.load import text_encoder
from comfy_sear.host.load.encoders import classes, t5
from support import ROOT

RELEASED = ROOT / ".dev/newest-docs"
pytestmark = pytest.mark.skipif(not RELEASED.exists(), reason="`scripts/dev.py test` installs them")
OUR_NODES = [
    node
    for path in sorted((ROOT / "example_workflows/api").glob("*.json"))
    for node in json.loads(path.read_bytes()).values()
]
STOCK_NODES = [node for node in OUR_NODES if not node["class_type"].startswith("Sear")]
QWEN3VL_WIDTHS = {"4": 2560, "8": 4096, "32": 5120}


def page(node_id):
    return (RELEASED / f"comfyui_embedded_docs/docs/{node_id}/en.md").read_text(encoding="utf-8")


def inputs_of(node_id):
    """By name, the other cells of each one's row. Some pages capitalise the names."""
    text = re.split(r"^#+ Output", page(node_id), flags=re.MULTILINE)[0]
    rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|"))
    return {name.lower(): cells for name, *cells in reversed(list(rows))}  # the first table counts


@pytest.fixture(scope="module")
def official():
    """Each encoder file that an official template loads, with its type."""
    pairs = set()

    def collect(item):
        if item.get("type") in ("CLIPLoader", "DualCLIPLoader") and isinstance(item.get("widgets_values"), list):
            count = 1 + item["type"].startswith("Dual")
            pairs.update((file, item["widgets_values"][count]) for file in item["widgets_values"][:count])

    for path in (RELEASED / "comfyui_workflow_templates_json/templates").glob("*.json"):
        if b"CLIPLoader" in (text := path.read_bytes()):
            json.loads(text, object_hook=collect)
    return pairs


@pytest.fixture(scope="module")
def released_types(official):
    rows = " ".join(cell for loader in ("CLIPLoader", "DualCLIPLoader") for cell in inputs_of(loader)["type"])
    return {*re.findall(r'"(\w+)"', rows), *(type_name for _, type_name in official)}


def test_the_templates_give_each_stock_node_the_inputs_that_it_has_and_needs():
    assert len(STOCK_NODES) > 30
    for node in STOCK_NODES:
        listed = inputs_of(node["class_type"])
        given = {name.rpartition(".")[2] for name in node["inputs"]}
        needed = {name for name, cells in listed.items() if "Yes" in cells}
        assert needed <= given <= listed.keys(), node["class_type"]


def test_the_only_deprecated_node_in_the_templates_has_no_successor_in_the_oldest_comfyui():
    deprecated = {node["class_type"] for node in STOCK_NODES if "deprecated" in page(node["class_type"]).lower()}
    assert deprecated == {"TextGenerate"}


def test_every_type_that_sear_names_or_offers_is_released(released_types):
    named = {*classes._QWEN3VL_TYPES, *t5._UMT5_TYPES, *t5._SMALL_TYPES}
    used = {node["inputs"]["type"] for node in OUR_NODES if node["class_type"] == "SearLoadTextEncoder"}
    assert used and named | used | set(text_encoder.types()) <= released_types


def test_each_type_that_needs_qwen3_vl_gets_it_from_a_text_only_file(official, monkeypatch):
    monkeypatch.setattr(compat, "has_qwen_image_2_1", lambda: True)
    listed = re.findall(r"^\| (\w+) \| (qwen3-vl \d+B) \|", page("CLIPLoader"), re.MULTILINE)
    named = [*official, *((encoder, type_name) for type_name, encoder in listed)]
    sizes = {(kind, match[1]) for file, kind in named if (match := re.match(r"qwen3-?vl.(\d+)b", file.lower()))}
    unmet = {kind for kind, size in sizes if not classes.needs_qwen3vl(kind, QWEN3VL_WIDTHS[size])}
    assert len(listed) >= 3 and unmet == {"ideogram4"}  # for which the host has a class on plain Qwen3 too


def test_each_type_with_umt5_or_a_small_t5_is_known_as_such(official):
    def types_of(pattern):
        return {type_name for file, type_name in official if re.match(pattern, file)}

    assert types_of("umt5") and types_of("umt5") <= set(t5._UMT5_TYPES)
    assert types_of("byt5|t5-base") and types_of("byt5|t5-base") <= set(t5._SMALL_TYPES)
    assert types_of("t5xxl").isdisjoint((*t5._UMT5_TYPES, *t5._SMALL_TYPES))
