"""Finds where comfy-cli's converter has silently made something else of a workflow than the editor would."""

from collections.abc import Iterator, Mapping
from typing import Any

from .workflows import leading_to_outputs

MUTED_OR_BYPASSED = (2, 4)
SUBGRAPH_INPUTS = -10  # the id of the box that they come from
VALUES = {"INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"}
ANYTHING = {"*", "COMFY_MATCHTYPE_V3"}

Json = Mapping[str, Any]


def differences(content: Json, workflow: Json, object_info: Json) -> Iterator[str]:
    used = set(leading_to_outputs(workflow, object_info))
    subgraphs = {each["id"]: each for each in (content.get("definitions") or {}).get("subgraphs", ())}
    for prefix, graph in _graphs(content, subgraphs, ""):
        nodes = {f"{prefix}{node['id']}": node for node in graph["nodes"] if node.get("mode") not in MUTED_OR_BYPASSED}
        for node_id, node in nodes.items():
            if node["type"] == "LoadImageOutput":
                yield f"it leaves out node {node_id}, LoadImageOutput"
            if node_id in used and _lost_its_values(node, workflow[node_id]["inputs"]):
                yield f"it drops the values of node {node_id}, {node['type']}"
            for socket in node.get("inputs") or () if node_id in used else ():
                if _is_miswired(socket, workflow[node_id]["inputs"].get(socket["name"]), workflow, object_info):
                    yield f"it gives {node_id}.{socket['name']} a bypassed node's input of another type"
        if prefix:
            for name in _unfed(graph, {node_id: nodes[node_id] for node_id in nodes if node_id in used}, workflow):
                yield f"it does not pass the subgraph's value on to {name}"


def _graphs(graph: Json, subgraphs: Json, prefix: str) -> Iterator[tuple[str, Json]]:
    yield prefix, graph
    for node in graph["nodes"]:
        if node["type"] in subgraphs and node.get("mode") not in MUTED_OR_BYPASSED:
            yield from _graphs(subgraphs[node["type"]], subgraphs, f"{prefix}{node['id']}:")


def _lost_its_values(node: Json, inputs: Json) -> bool:
    """Once one of them is an object, such as a curve, the converter keeps only those of LoRA stacks."""
    saved = node.get("widgets_values")
    if not isinstance(saved, list) or not any(isinstance(each, dict) for each in saved):
        return False
    lost = [each for each in saved if each not in ({}, "", None, *inputs.values()) and not _is_lora(each)]
    return len(lost) > sum("widget" in each and each.get("link") is not None for each in node.get("inputs") or ())


def _is_lora(value: Any) -> bool:
    return isinstance(value, dict) and "lora" in value


def _is_miswired(socket: Json, value: Any, workflow: Json, object_info: Json) -> bool:
    """Where a bypassed node has no input of its output's type, the converter takes any."""
    takes = set(str(socket.get("type")).split(","))
    if value is None or socket.get("link") is None or "widget" in socket or takes & (ANYTHING | VALUES):
        return False
    if not isinstance(value, list):
        return True
    gives = set(str(object_info[workflow[value[0]]["class_type"]]["output"][value[1]]).split(","))
    return not gives & (takes | ANYTHING)


def _unfed(subgraph: Json, nodes: Json, workflow: Json) -> Iterator[str]:
    """Of the inputs that one of a subgraph's widgets feeds, the converter fills only those that are widgets too."""
    slots = {link["id"]: link["origin_slot"] for link in subgraph["links"] if link["origin_id"] == SUBGRAPH_INPUTS}
    sockets = [each for node in subgraph["nodes"] for each in node.get("inputs") or ()]
    widgets = {slots[each["link"]] for each in sockets if "widget" in each and each.get("link") in slots}
    for node_id, node in nodes.items():
        for socket in node.get("inputs") or ():
            if slots.get(socket.get("link")) in widgets and socket["name"] not in workflow[node_id]["inputs"]:
                yield f"{node_id}.{socket['name']}"
