"""Finds where comfy-cli's converter has silently made something else of a workflow than the editor would."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .overrides import declarations, details
from .workflows import leading_to_outputs

MUTED_OR_BYPASSED = (2, 4)
SUBGRAPH_INPUTS = -10  # the id of the box that they come from
WIDGETS = "widgets_values"
VALUES = {"INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"}
ANYTHING = {"*", "COMFY_MATCHTYPE_V3"}

Json = Mapping[str, Any]


def differences(content: Json, workflow: Json, object_info: Json) -> Iterator[str]:
    used = set(leading_to_outputs(workflow, object_info))
    subgraphs = {each["id"]: each for each in (content.get("definitions") or {}).get("subgraphs", ())}
    graphs = dict(_graphs(content, subgraphs, ""))
    saved = [value for graph in graphs.values() for node in graph["nodes"] for value in node.get(WIDGETS) or ()]
    for prefix, graph in graphs.items():
        promoted = _links_from_widgets(graph) if prefix else set()
        for node in graph["nodes"]:
            node_id = f"{prefix}{node['id']}"
            if node["type"] == "LoadImageOutput" and node.get("mode") not in MUTED_OR_BYPASSED:
                yield f"it leaves out node {node_id}, LoadImageOutput"
            if node_id not in used:
                continue
            inputs, declared = workflow[node_id]["inputs"], declarations(workflow[node_id], object_info)
            if _lost_its_values(node, inputs):
                yield f"it drops the values of node {node_id}, {node['type']}"
            for socket in node.get("inputs") or ():
                name, link = socket["name"], socket.get("link")
                value, declaration = inputs.get(name), declared.get(name, ["*"])
                if link in promoted and name not in inputs:  # it fills only those that are widgets too
                    yield f"it does not pass the subgraph's value on to {node_id}.{name}"
                is_prompt = isinstance(value, str) and details(declaration).get("dynamicPrompts")
                if link in promoted and is_prompt and value not in saved:
                    yield f"it takes part of {node_id}.{name} for a wildcard or a comment"
                if link is not None and "widget" not in socket and not _fits(value, declaration, workflow, object_info):
                    yield f"it gives {node_id}.{name} a bypassed node's input of another type"


def _graphs(graph: Json, subgraphs: Json, prefix: str) -> Iterator[tuple[str, Json]]:
    yield prefix, graph
    for node in graph["nodes"]:
        if node["type"] in subgraphs and node.get("mode") not in MUTED_OR_BYPASSED:
            yield from _graphs(subgraphs[node["type"]], subgraphs, f"{prefix}{node['id']}:")


def _lost_its_values(node: Json, inputs: Json) -> bool:
    """Once one of them is an object, such as a curve, the converter keeps only those of LoRA stacks."""
    saved = node.get(WIDGETS)
    if not isinstance(saved, list) or not any(isinstance(each, dict) for each in saved):
        return False
    lost = [each for each in saved if each not in ({}, "", None, *inputs.values()) and not _is_lora(each)]
    return len(lost) > sum("widget" in each and each.get("link") is not None for each in node.get("inputs") or ())


def _is_lora(value: Any) -> bool:
    return isinstance(value, dict) and "lora" in value


def _fits(value: Any, declaration: Sequence[Any], workflow: Json, object_info: Json) -> bool:
    """Where a bypassed node has no input of its output's type, the converter takes any."""
    takes = set(declaration[0].split(",")) if isinstance(declaration[0], str) else {"COMBO"}
    if value is None or takes & (ANYTHING | VALUES):
        return True
    if not isinstance(value, list):
        return False
    gives = object_info[workflow[value[0]]["class_type"]]["output"][value[1]]
    return bool(set(str(gives).split(",")) & (takes | ANYTHING))


def _links_from_widgets(subgraph: Json) -> set[Any]:
    """Those that carry a value which the subgraph's node shows as a widget."""
    slots = {link["id"]: link["origin_slot"] for link in subgraph["links"] if link["origin_id"] == SUBGRAPH_INPUTS}
    sockets = [each for node in subgraph["nodes"] for each in node.get("inputs") or ()]
    widgets = {slots[each["link"]] for each in sockets if "widget" in each and each.get("link") in slots}
    return {link for link, slot in slots.items() if slot in widgets}
