"""What the rules need to know of a workflow, whether it is in the editor or in an API file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Input:
    # Its value, or one for each copy of the node's subgraph. None stands for what another node computes.
    values: list[Any]
    type: str | None = None  # where that is known
    wired: bool = False  # linked, or promoted to a subgraph's node
    shared: bool = False  # the widget that sets it also sets another node's input


@dataclass(frozen=True)
class Output:
    type: str | None  # where that is known
    readers: list[str]  # node ids


@dataclass(frozen=True)
class Node:
    type: str
    title: str
    inputs: dict[str, Input] = field(default_factory=dict)
    outputs: dict[int, Output] = field(default_factory=dict)


Graph = Mapping[str, Node]


def from_editor(described: Mapping[str, Any]) -> Graph:
    """From what web/convert/describe.js sends."""
    return {
        key: Node(
            str(node["type"]),
            str(node["title"]),
            {name: Input(**fields) for name, fields in node["inputs"].items()},
            {slot: Output(**fields) for slot, fields in enumerate(node["outputs"])},
        )
        for key, node in described.items()
    }


def downstream(graph: Graph, start: Output, kind: str) -> Iterator[Node]:
    """The nodes that a value of this type may reach, also through patches, switches and reroutes."""
    pending, seen = list(start.readers), set()
    while pending:
        if (key := pending.pop()) in graph and key not in seen:
            seen.add(key)
            yield graph[key]
            for output in graph[key].outputs.values():
                pending += output.readers if output.type in (kind, "*", None) else []
