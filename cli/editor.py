"""Turns a workflow that ComfyUI's editor saved into the API's format, with the converter in Comfy's own comfy-cli.

comfy-cli's commands report their use. In this version, its converter and all that it imports open no connection and
leave the reporting unloaded. Read them again before naming another version.
"""

import importlib.metadata
import logging
import logging.handlers
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from .workflows import EXPORT, BadInput, checked

VERSION = "1.23.0"
MUTED_OR_BYPASSED = (2, 4)


def require_converter() -> None:
    try:
        installed = importlib.metadata.version("comfy-cli")
    except importlib.metadata.PackageNotFoundError:
        installed = None
    if installed != VERSION:
        need = f"comfy-cli {VERSION}" + (f", not {installed}" if installed else "")
        raise BadInput(f"is in the editor's format, which needs {need}: pip install comfy-cli=={VERSION}, or {EXPORT}")


def convert(content: dict[str, Any], object_info: Mapping[str, Any]) -> dict[str, Any]:
    """Where the converter would skip a node or guess at its values, this refuses."""
    try:
        from comfy_cli import workflow_to_api
    except (ImportError, OSError) as error:  # it makes its folder of settings
        raise BadInput(f"needs comfy-cli, which does not load ({error}): install it again, or {EXPORT}") from None

    doubts, state = logging.handlers.BufferingHandler(sys.maxsize), random.getstate()
    workflow_to_api.logger.addHandler(doubts)
    random.seed(0)  # it draws from {red|blue}, and --resume has to meet the same prompt again
    try:
        workflow = workflow_to_api.convert_ui_to_api(content, dict(object_info))
        skipped = [node["id"] for node in _active(content) if node.get("type") == "LoadImageOutput"]
    except Exception as error:  # a damaged file can raise anything there
        raise BadInput(f"cannot be converted ({error}): {EXPORT}") from None
    finally:
        random.setstate(state)
        workflow_to_api.logger.removeHandler(doubts)
    if unknown := sorted({str(node["class_type"]) for node in workflow.values()} - object_info.keys()):
        raise BadInput(f"has nodes that ComfyUI lacks ({', '.join(unknown)}): install their packs, or {EXPORT}")
    causes = [record.getMessage() for record in doubts.buffer if record.levelno >= logging.WARNING]
    if causes := [*causes, *(f"comfy-cli leaves out node {node_id}, LoadImageOutput" for node_id in skipped)]:
        raise BadInput(f"cannot be converted faithfully ({causes[0]}): {EXPORT}")
    return checked(workflow)


def _active(content: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for graph in (content, *(content.get("definitions") or {}).get("subgraphs", ())):
        yield from (node for node in graph["nodes"] if node.get("mode") not in MUTED_OR_BYPASSED)
