"""The report's `prompt`: what the latest prompt with a Sear node took, and what its models ran on."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, get_args

from ...dispatch import DISPATCHER
from ...dispatch.records import BlockNote, Choice
from . import lines, prompts
from .prompts import Prompt
from .records import ModelKind, Origin, Record, Use


def _node(prompt: Prompt, node_id: str, record: Record, makers: dict[str, str]) -> dict[str, Any]:
    return {
        **prompt.place(node_id),
        "work": record.work,
        "cached": prompt.is_cached(node_id),
        "seconds": record.seconds,
        "steps": record.steps if record.work == "sample" else None,
        "seconds_per_step": record.seconds_per_step if record.work in ("sample", "generate") else None,
        "peak_vram": record.peak_vram,
        "tuned": any(use.tuned for use in list(record.uses.values())),
        "models": [makers[origin.signature] for origin in list(record.uses) if origin.signature in makers],
    }


def _model(origin: Origin, uses: Sequence[Use]) -> dict[str, Any]:
    ops: dict[Hashable, Choice] = {}
    blocks: dict[str, BlockNote] = {}
    for use in uses:
        for slot, choice in list(use.ops.items()):
            ops[slot] = dataclasses.replace(choice, calls=choice.calls + (ops[slot].calls if slot in ops else 0))
        blocks |= {note.block: note for note in use.blocks if note.status != "fused" or note.block not in blocks}
    return {
        "kind": origin.kind,
        "family": origin.family,
        "file": origin.file,
        "bytes": origin.bytes,
        "forgotten": any(use.ops and use.clearings != DISPATCHER.clearings for use in uses),
        "blocks": [dataclasses.asdict(note) for note in (blocks.values() if uses else origin.blocks)],
        "ops": [choice.reported() for choice in ops.values()],
    }


def of_latest() -> dict[str, Any] | None:
    """A route asks while the prompt goes on, so this works on copies."""
    if (prompt := prompts.latest) is None:
        return None
    records = {
        node_id: dataclasses.replace(record, uses=dict(record.uses)) for node_id, record in list(prompt.records.items())
    }
    made = {node_id: record.made for node_id, record in records.items() if record.made}
    makers = {origin.signature: node_id for node_id, origin in made.items()}
    uses = [(origin, use) for record in records.values() for origin, use in record.uses.items()]
    passed_on = {source.signature for origin, _ in uses for source in origin.sources}
    passed_on -= {origin.signature for origin, _ in uses}
    said, models = lines.of_nodes(records), []
    for signature, node_id in sorted(makers.items(), key=lambda maker: get_args(ModelKind).index(made[maker[1]].kind)):
        if signature not in passed_on:
            own = [use for origin, use in uses if origin.signature == signature]
            line = {"line": said[node_id].text, "tone": said[node_id].tone}
            models.append({**prompt.place(node_id), **line, **_model(made[node_id], own)})
    listed = {node_id: record for node_id, record in records.items() if record.work != "other" or record.uses}
    return {
        "id": prompt.id,
        "peak_vram": max(filter(None, (record.peak_vram for record in listed.values())), default=None),
        "nodes": [_node(prompt, node_id, record, makers) for node_id, record in listed.items()],
        "models": models,
    }
