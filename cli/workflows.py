"""Reads the workflows that the command line names: in the API's format or the editor's, from JSON or a PNG."""

import glob
import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

EXPORT = "open it in ComfyUI and choose File > Export (API)"
PNG = b"\x89PNG\r\n\x1a\n"


class BadInput(ValueError):
    pass


def expand(arguments: Sequence[str]) -> Iterator[Path]:
    """Windows shells leave ~ and wildcards to the program."""
    for argument in map(os.path.expanduser, arguments):
        # Brackets are common in names, and mean nothing to those shells.
        matches = [] if os.path.exists(argument) else glob.glob(argument.replace("[", "[[]"), recursive=True)
        yield from map(Path, sorted(matches) or [argument])


def read(path: Path) -> dict[str, Any]:
    return workflow_in(json_in(path))


def json_in(path: Path) -> Any:
    try:
        raw = path.read_bytes()
        return json.loads(_embedded(raw) if raw.startswith(PNG) else raw)
    except OSError as error:
        raise BadInput(f"cannot be read ({error.strerror}): name a workflow's .json or .png file") from None
    except json.JSONDecodeError as error:
        place = f"{error.msg}, at line {error.lineno}, column {error.colno}" if error.doc.strip() else "it is empty"
        raise BadInput(f"is not valid JSON ({place}): mend it, or {EXPORT}") from None
    except UnicodeDecodeError:
        raise BadInput(f"is neither a PNG nor UTF-8 or UTF-16 text: save it as UTF-8, or {EXPORT}") from None


def workflow_in(content: Any) -> dict[str, Any]:
    """`content` itself, unless that is the body of a request."""
    if isinstance(content, dict) and isinstance(inner := content.get("prompt"), dict) and not _is_node(inner):
        content = inner
    return content if is_from_editor(content) else checked(content)


def is_from_editor(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("nodes"), list)


def checked(content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or not any(map(_is_node, content.values())):
        raise BadInput(f"holds no nodes: to make an API workflow, {EXPORT}")
    for node_id, node in content.items():
        if not _is_node(node):
            raise BadInput(f"has no class_type for node {node_id}: install any node that is missing, then {EXPORT}")
        for field in ("inputs", "_meta"):
            if not isinstance(node.setdefault(field, {}), dict):
                raise BadInput(f"has no JSON object as the {field} of node {node_id}: mend it, or {EXPORT}")
        node.pop("is_changed", None)  # a picture has it, and ComfyUI would trust it in place of looking at the file
    return content


def leading_to_outputs(workflow: Mapping[str, Any], object_info: Mapping[str, Any]) -> list[str]:
    """The ids of the only nodes that ComfyUI runs. A class that it lacks may stand for an output node."""
    used = [key for key, node in workflow.items() if object_info.get(node["class_type"], {}).get("output_node", True)]
    for node_id in used:
        for value in workflow[node_id]["inputs"].values():
            if is_link(value) and value[0] in workflow and value[0] not in used:
                used.append(value[0])
    return used


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def _embedded(png: bytes) -> str | bytes:
    """What ComfyUI ran to make the picture, or failing that, what its editor showed."""
    try:
        from PIL.PngImagePlugin import PngImageFile

        with PngImageFile(io.BytesIO(png)) as image:
            texts: dict[str, str | bytes] = dict(image.text)
            for kind, data, *_ in image.private_chunks:
                if kind == b"comf":  # of an animated one
                    key, _, text = data.partition(b"\0")
                    texts[key.decode("latin-1")] = text
    except ImportError:
        raise BadInput("is a picture, which takes Pillow to read: pip install pillow") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise BadInput(f"is a damaged PNG ({error}): copy or download it again") from None
    if embedded := texts.get("prompt") or texts.get("workflow"):
        return embedded
    cause = "editing, sharing sites and --disable-metadata remove it"
    raise BadInput(f"is a picture without a workflow ({cause}): name the file as ComfyUI saved it, or the .json")


def _is_node(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("class_type"), str)
