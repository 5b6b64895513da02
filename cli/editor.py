"""Turns a workflow that ComfyUI's editor saved into the API's format, with the converter in Comfy's own comfy-cli.

comfy-cli's commands report their use. In this version, its converter and all that it imports open no connection and
leave the reporting unloaded. Read them again before naming another version.
"""

import importlib.metadata
import logging
import logging.handlers
import random
import sys
from collections.abc import Mapping
from typing import Any

from .editor_checks import differences
from .overrides import details
from .workflows import EXPORT, BadInput, checked

VERSION = "1.23.0"
NO_WIDGETS = "Could not map widget_values"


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

    log, state = logging.handlers.BufferingHandler(sys.maxsize), random.getstate()
    workflow_to_api.logger.addHandler(log)
    random.seed(0)  # it draws from {red|blue}, and --resume has to meet the same prompt again
    try:
        classes = {name: _without_defaults_for_sockets(each) for name, each in object_info.items()}
        workflow = workflow_to_api.convert_ui_to_api(content, classes)
        unknown = sorted({str(node["class_type"]) for node in workflow.values()} - object_info.keys())
        doubts = [record.getMessage() for record in log.buffer if not unknown and _matters(record, object_info)]
        doubts += [] if unknown else differences(content, workflow, object_info)
    except Exception as error:  # a damaged file can raise anything there
        raise BadInput(f"cannot be converted ({error}): {EXPORT}") from None
    finally:
        random.setstate(state)
        workflow_to_api.logger.removeHandler(log)
    if unknown:
        raise BadInput(f"has nodes that ComfyUI lacks ({', '.join(unknown)}): install their packs, or {EXPORT}")
    if doubts:
        raise BadInput(f"cannot be converted faithfully by comfy-cli ({doubts[0]}): {EXPORT}")
    return checked(workflow)


def _without_defaults_for_sockets(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The editor leaves an empty socket out, while the converter would give it its default."""
    optional = {
        name: [each[0], {"forceInput": True}] if details(each).get("forceInput") else each
        for name, each in schema["input"].get("optional", {}).items()
    }
    return {**schema, "input": {**schema["input"], "optional": optional}}


def _matters(record: logging.LogRecord, object_info: Mapping[str, Any]) -> bool:
    """What a node without widgets has saved is the text that it last showed, unless a pack's script gave it some."""
    if str(record.msg).startswith(NO_WIDGETS) and isinstance(record.args, tuple):
        schema = object_info[str(record.args[0])]
        return schema["python_module"].startswith("custom_nodes") and not schema["output_node"]
    return record.levelno >= logging.WARNING
