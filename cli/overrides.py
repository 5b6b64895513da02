"""Changes a workflow's inputs, for `--set`, `--sweep` and the cells of `--csv`.

A file shows which nodes there are, and roughly what each value is, so most mistakes are caught before anything starts.
Only the server knows an input's declared type and the optional inputs that the file leaves out.
"""

import difflib
import json
import math
import re
import string
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .workflows import BadInput

DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3"
TYPE_OF_VALUE = {str: "STRING", bool: "BOOLEAN", int: "FLOAT", float: "FLOAT"}  # the editor exports 8.0 as 8
EXPECTED = {
    "INT": "a whole number, in plain digits",
    "FLOAT": "a number, such as 1234.5, with no unit and no mark between thousands",
    "BOOLEAN": "true or false",
}
SWITCH = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}
WHOLE = re.compile(r"\.00?$")  # three zeros may be thousands
DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")  # which 1,234 may not be
GROUPED = re.compile(r"\d{1,3}(([,.])\d{3}(\2\d{3})+|([\s']\d{3})+)")  # in thousands, beyond doubt
ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+")  # as a spreadsheet saves a long seed
LINK = re.compile(r'\[\s*"?([^\s",]+)"?\s*,\s*(\d{1,9})\s*\]')  # a shell takes the quotes out of ["12",0]
OWN_CHOICES = {"CustomCombo"}  # only the editor knows their lists
SLIP = 0.85  # "sed" is this like "seed", while "top_p" and "top_k" are less alike
MOST_NAMES = 40


@dataclass(frozen=True)
class Override:
    source: str  # for messages, such as "--set 3.seed=7"
    name: str  # NODE.INPUT, with the id or title that the user chose
    node: str
    input: str
    value: str
    is_cell: bool = False

    def refusal(self, cause: str) -> BadInput:
        return BadInput(f"cannot take {self.source}: {cause}")


def node_names(workflow: Mapping[str, Any]) -> dict[str, list[str]]:
    """The ids that each title or id stands for."""
    names: dict[str, list[str]] = {}
    for node_id, node in workflow.items():
        if title := node["_meta"].get("title"):
            names.setdefault(str(title), []).append(node_id)
    return names | {node_id: [node_id] for node_id in workflow}


def locate(workflow: Mapping[str, Any], argument: str, source: str) -> Override:
    """`argument` is NODE.INPUT=VALUE."""
    names = node_names(workflow)
    # Ids, titles and inputs may all hold dots, and a title an equals sign, so each name is tried as the prefix.
    readings = []
    for name in sorted(names, key=len, reverse=True):
        input_name, equals, value = argument.removeprefix(f"{name}.").partition("=")
        if argument.startswith(f"{name}.") and input_name and equals:
            readings.append((name, input_name, value))
    if not readings:
        target, equals, _ = argument.partition("=")
        if not equals or "." not in target.strip("."):
            raise BadInput(f"cannot take {source}: write it as NODE.INPUT=VALUE, such as 3.seed=42")
        name = target.rpartition(".")[0]
        raise BadInput(f"cannot take {source}: no node has the id or title {name!r}. {_hint(name, names)}")
    present = (each for each in readings if any(each[1] in workflow[node]["inputs"] for node in names[each[0]]))
    name, input_name, value = next(present, readings[0])
    override = Override(source, f"{name}.{input_name}", names[name][0], input_name, value)
    if len(names[name]) > 1:
        raise override.refusal(f"nodes {' and '.join(names[name])} share the title {name!r}, so use an id")
    inputs = workflow[override.node]["inputs"]
    if input_name not in inputs and (meant := [each for each in inputs if _is_slip(input_name, each)]):
        raise override.refusal(f"node {override.node} has no input {input_name!r}. Did you mean {meant[0]!r}?")
    return override


def refuse_repeats(overrides: Iterable[Override]) -> None:
    first: dict[tuple[str, str], Override] = {}
    for override in overrides:
        if (earlier := first.setdefault((override.node, override.input), override)) is not override:
            raise override.refusal(f"{earlier.source} sets the same input, so leave one of them out")


def changed(workflow: Mapping[str, Any], changes: Iterable[Sequence[Any]]) -> dict[str, Any]:
    """A change is (node, input, value). The nodes that have none are shared with `workflow`."""
    result = dict(workflow)
    for node_id, name, value in changes:
        result[node_id] = result[node_id] | {"inputs": result[node_id]["inputs"] | {name: value}}
    return result


def apply(
    workflow: Mapping[str, Any], overrides: Iterable[Override], object_info: Mapping[str, Any], strict: bool = False
) -> dict[str, Any]:
    """`strict` also holds each new value to its input's range or list, as ComfyUI will when its turn comes."""
    result = dict(workflow)
    # A dynamic combo's choice decides which inputs there are below it.
    for override in sorted(overrides, key=lambda override: override.input.count(".")):
        node = result[override.node]
        known = {name: [TYPE_OF_VALUE.get(type(value))] for name, value in node["inputs"].items()}
        if node["class_type"] in object_info:
            known |= declarations(node, object_info)
        else:  # the server will replace this node, or reject it by name
            known.setdefault(override.input, [None])
        if override.input not in known:
            raise override.refusal(
                f"node {override.node} has no input {override.input!r}. {_hint(override.input, known)}"
            )
        declaration = known[override.input]
        unlisted = node["class_type"] in OWN_CHOICES or names_a_file(node, declaration)
        is_name = unlisted and options_of(declaration) is not None
        value = override.value if is_name else _convert(override, declaration, workflow)
        if strict and not unlisted and value != node["inputs"].get(override.input):
            _check_limits(override, value, declaration)
        result = changed(result, [(override.node, override.input, value)])
    return result


def declarations(node: Mapping[str, Any], object_info: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_declared(object_info.get(node["class_type"], {}).get("input", {}), node["inputs"]))


def names_a_file(node: Mapping[str, Any], declaration: Sequence[Any]) -> bool:
    """One in ComfyUI's input folder. The editor offers to upload all of these but latents."""
    offered = any(details(declaration).get(f"{kind}_upload") for kind in ("image", "audio", "video", "file"))
    return offered or node["class_type"] == "LoadLatent"


def _declared(groups: Mapping[str, Any], values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, declaration in (groups.get("required", {}) | groups.get("optional", {})).items():
        yield prefix + name, declaration
        if declaration[0] == DYNAMIC_COMBO:
            for option in declaration[1]["options"]:
                if option["key"] == values.get(prefix + name):
                    yield from _declared(option["inputs"], values, f"{prefix}{name}.")


def _convert(override: Override, declaration: Sequence[Any], node_ids: Collection[str]) -> Any:
    kind, text = declaration[0], override.value
    if kind == "STRING":
        return text
    if kind == DYNAMIC_COMBO:  # ComfyUI does not check these itself
        keys = [option["key"] for option in declaration[1]["options"]]
        if (key := _choice(text, keys)) not in keys:
            raise override.refusal(f"{override.input} has no choice {text!r}. {_hint(text, [*map(str, keys)])}")
        return key
    if (options := options_of(declaration)) is not None:
        return _choice(text, options)
    if kind in ("INT", "FLOAT") and GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    if kind == "INT" and ROUNDED.fullmatch(text):
        raise override.refusal("a spreadsheet has rounded it, so format the column as text and enter it again")
    if kind not in EXPECTED and (link := LINK.fullmatch(text)):
        if link[1] in node_ids:
            return [link[1], int(link[2])]
        if kind is not None:  # or it may yet prove to take text
            raise override.refusal(f"no node has the id {link[1]!r}. {_hint(link[1], node_ids)}")
    try:
        if kind == "BOOLEAN":
            return SWITCH[text.lower()]
        if kind == "INT":
            return int(WHOLE.sub("", text))
        if kind == "FLOAT":
            if not math.isfinite(number := float(text.replace(",", ".") if DECIMAL_COMMA.fullmatch(text) else text)):
                raise ValueError(text)
            return int(text) if text.lstrip("-").isdecimal() else number  # a seed has more bits than a float
        return json.loads(text)
    except (KeyError, ValueError):
        if kind in EXPECTED:
            raise override.refusal(f"{override.input} takes {EXPECTED[kind]}") from None
        return text


def _choice(text: str, options: Sequence[Any]) -> Any:
    """Spreadsheets add capitals, Windows turns slashes round, and macOS stores a file's accents apart."""

    def plain(value: Any) -> str:
        return unicodedata.normalize("NFC", str(value)).casefold().replace("\\", "/")

    found = [each for each in options if str(each) == text] or [each for each in options if plain(each) == plain(text)]
    return found[0] if len(set(map(str, found))) == 1 else text


def details(declaration: Sequence[Any]) -> dict[str, Any]:
    return declaration[1] if len(declaration) > 1 and isinstance(declaration[1], dict) else {}


def options_of(declaration: Sequence[Any]) -> list[Any] | None:
    kind = declaration[0]
    return kind if isinstance(kind, list) else details(declaration).get("options", []) if kind == "COMBO" else None


def _check_limits(override: Override, value: Any, declaration: Sequence[Any]) -> None:
    limits, options = details(declaration), options_of(declaration)
    if declaration[0] in ("INT", "FLOAT"):
        if value < limits.get("min", value):
            raise override.refusal(f"{override.input} is at least {limits['min']}")
        if value > limits.get("max", value):
            raise override.refusal(f"{override.input} is at most {limits['max']}")
    elif options is not None and value not in options and not (limits.get("remote") or limits.get("multiselect")):
        raise override.refusal(f"{override.input} has no choice {value!r}. {_hint(value, [*map(str, options)])}")


def _is_slip(given: str, name: str) -> bool:
    """clip_name2 beside clip_name1 is no slip."""
    (given_parent, _, given), (parent, _, name) = given.lower().rpartition("."), name.lower().rpartition(".")
    numbered = given != name and given.rstrip(string.digits) == name.rstrip(string.digits)
    return given_parent == parent and not numbered and difflib.SequenceMatcher(None, given, name).ratio() >= SLIP


def _hint(given: str, names: Collection[str]) -> str:
    if near := difflib.get_close_matches(given, list(names)):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"There are: {', '.join(list(names)[:MOST_NAMES]) or 'none'}{'...' if len(names) > MOST_NAMES else '.'}"
