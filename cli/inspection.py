"""`comfy-sear inspect`: the inspector's report, as JSON or for reading."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from .common import Commands, user_path


def add_parser(commands: Commands) -> None:
    inspect = commands.add_parser("inspect", help="say what a model file is and which node takes it; 1 on a fault")
    inspect.add_argument(
        "file", metavar="FILE", type=user_path, help="a GGUF or safetensors file, or any shard of a set"
    )
    inspect.add_argument("--json", action="store_true", help="print the report as JSON")
    inspect.set_defaults(command=_inspect)


def _inspect(options: argparse.Namespace) -> int:
    from ..fused.runtime import card
    from ..gguf.inspection import inspect
    from ..gguf.models.placing import folder_of

    report = inspect(str(options.file), folder_of(options.file.absolute()), card.memory())
    print(json.dumps(report, indent=2) if options.json else "\n".join(f"{k:<10}{v}" for k, v in _rows(report)))
    return 1 if report["fault"] else 0


def _rows(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from ..gguf.errors import sentence
    from ..gguf.mapped import size_text

    yield "File", report["file"]
    if report["format"]:
        sizes = f"{size_text(report['bytes'])}, {report['tensors']:,} tensors, {report['parameters']:,} parameters"
        yield "Format", f"{report['format']}, {sizes}"
    yield from _labelled("Shards", report["shards"])
    if report["label"]:
        yield "Label", report["label"]
    for content in report["contents"]:
        yield "Holds", content["kind"].replace("_", " ") + (f" ({content['family']})" if content["family"] else "")
        nodes = [f"{node['node']}, input {node['input']}, from models/{node['folder']}" for node in content["loaders"]]
        yield from _labelled("Node", nodes or ["none"])
    types = [f"{row['type']:<8}{row['tensors']:>6,} tensors{size_text(row['bytes']):>11}" for row in report["types"]]
    yield from _labelled("Types", types)
    if vram := report["vram"]:
        yield "VRAM", _vram(**vram)
    if rotation := report["rotation"]:
        embedding = " and the embedding" if rotation["embedding"] else ""
        yield "Rotation", f"Hadamard in blocks of {rotation['block']}, on {rotation['matrices']} matrices{embedding}"
    yield from (("Warning", warning) for warning in report["warnings"])
    fault = report["fault"]
    yield "Fault", sentence(fault["file"], fault["cause"], fault["remedy"]) if fault else "none found"


def _vram(weights: int, card: int | None, fits: bool | None) -> str:
    need = f"{weights / 2**30:.2f} GiB for the weights"
    if card is None:
        return need
    verdict = "fit, with room for a picture" if fits else "do not fit beside a picture, so part of them is streamed"
    return f"{need}. In this card's {card / 2**30:.1f} GiB they {verdict}"


def _labelled(label: str, lines: list[str]) -> Iterator[tuple[str, str]]:
    return (("" if index else label, line) for index, line in enumerate(lines))
