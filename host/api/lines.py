"""Words the line that each Sear node shows after a run."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...dispatch.records import BlockNote, Choice
from ...ops.attention import OP as ATTENTION
from .records import Origin, Record, Use

_TONES = ("good", "info", "warning")
_LIBRARIES = {
    "triton": "Triton",
    "cuda": "Sear's CUDA kernels",
    "cublas": "cuBLAS",
    "sage": "SageAttention",
    "kitchen": "comfy-kitchen",
    "cudnn": "cuDNN",
    "sdpa.flash": "PyTorch's flash kernel",
    "sdpa.efficient": "PyTorch's efficient kernel",
    "flash": "FlashAttention",
}
MOSTLY = 0.9  # dynamic VRAM never loads a layer that is not called, so a model is seldom there to the last byte


class Line(NamedTuple):
    text: str
    tone: str = "good"


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.{0 if count >= 10 << 20 else 1}f} MiB"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _libraries(ops: Sequence[Choice]) -> list[str]:
    """Those whose kernels ran in place of the baseline."""
    names = [op.chosen for op in ops if op.chosen != op.candidates[0].name]
    return sorted({_LIBRARIES.get(name) or _LIBRARIES.get(name.partition(".")[0], name) for name in names})


def _fusion(origin: Origin, blocks: Sequence[BlockNote], ran: bool) -> Iterator[Line]:
    noun = "blocks" if origin.kind == "diffusion_model" else "parts"
    whole = next((note for note in blocks if not note.block), None)
    refused = [note for note in blocks if note.status in ("passed through", "native")]
    if whole is not None:
        yield Line(f"{whole.model} {whole.reason}", "info")
    elif not blocks:
        yield Line("not fused: backend is torch" if origin.backend == "torch" else "not fused", "info")
    else:
        fused = sum(note.status == "fused" for note in blocks)
        count = f"{fused} of {len(blocks)} {noun} {'fused' if ran else 'to fuse'}"
        if refused:
            lost = any(note.status == "passed through" for note in refused)
            yield Line(f"{count} ({refused[0].block}: {refused[0].reason})", "warning" if lost else "info")
        else:
            yield Line(count)
    if origin.switched_off:
        yield Line(f"{_listed(origin.switched_off)} switched off", "info")


def _attention(note: BlockNote, ops: Sequence[Choice]) -> Iterator[Line]:
    exact = _libraries([op for op in ops if not ATTENTION.named(op.chosen).lossy])
    if note.status == "switched off":
        return
    if note.status != "fused":
        yield Line(f"attention {note.reason}", "info" if note.status == "native" else "warning")
    elif note.reason:
        yield Line(f"attention {note.reason}" + f", otherwise on {_listed(exact)}" * bool(exact))
    elif ops:
        yield Line(f"attention on {_listed(exact)}" if exact else "attention as in ComfyUI")


def _decoder(note: BlockNote) -> Line:
    if note.status != "fused":
        return Line(f"on ComfyUI's token loop ({note.reason})", "info")
    return (
        Line(f"on Sear's decoder with no CUDA graph ({note.reason})", "info")
        if note.reason
        else Line("on Sear's decoder")
    )


def _parts(origin: Origin, use: Use | None, record: Record | None) -> Iterator[Line]:
    blocks, ops = (use.blocks, list(use.ops.values())) if use else (origin.blocks, [])
    others = [op for op in ops if op.op != ATTENTION.name]
    if origin.kind in ("diffusion_model", "vae"):
        yield from _fusion(
            origin,
            [note for note in blocks if note.block not in ("attention", "int8 layers", "step graph")],
            use is not None,
        )
    if record and record.work == "generate" and record.seconds_per_step:
        yield Line(f"{1 / record.seconds_per_step:,.1f} tokens a second")
    for note in blocks if use else ():
        if note.block == "attention":
            yield from _attention(note, [op for op in ops if op.op == ATTENTION.name])
        elif note.block == "int8 layers":
            yield Line(note.reason)
        elif note.block == "decoder" and record and record.work == "generate":
            yield _decoder(note)
        elif note.block in ("token graph", "step graph"):
            fused = Line(f"{note.reason} as a CUDA graph" if note.reason else "one CUDA graph a token")
            yield fused if note.status == "fused" else Line(f"no CUDA graph ({note.reason})", "info")
    if others and not _libraries(others):
        yield Line(
            f"plain PyTorch only{_why_plain(others)}",
            "warning" if any(op.backend != "torch" for op in others) else "info",
        )
    elif use and origin.kind == "text_encoder":
        yield Line(f"layers on {_listed(_libraries(others))}") if others else Line("ComfyUI's own layers", "info")
    if use and use.resident is not None and use.resident < MOSTLY * origin.bytes:
        yield Line(f"{_size(use.resident)} of {_size(origin.bytes)} in VRAM", "info")
    else:
        yield Line(_size(origin.bytes))


def _why_plain(ops: Sequence[Choice]) -> str:
    """What most often kept Sear's own kernels out. Some are refused on any card, so those tried come first."""
    ours = [each for op in ops if op.backend != "torch" for each in op.candidates if each.name.startswith("triton")]
    tried = [each for each in ours if each.status != "refused"]
    return f" (Triton {statistics.mode(each.reason for each in tried or ours)})" if ours else ""


def _joined(parts: Sequence[Line]) -> Line:
    text = ", ".join(part.text for part in parts)
    return Line(text[0].upper() + text[1:], max((part.tone for part in parts), key=_TONES.index))


def of_use(origin: Origin, use: Use, record: Record) -> Line:
    return _joined(list(_parts(origin, use, record)))


def of_nodes(records: Mapping[str, Record]) -> dict[str, Line]:
    """For each node that has returned a model. Where several nodes used it, the one that went worst counts."""
    uses = [(origin, use, record) for record in records.values() for origin, use in record.uses.items()]
    found = {}
    for node_id, made in ((node_id, record.made) for node_id, record in records.items() if record.made):
        if own := [of_use(*each) for each in uses if each[0].signature == made.signature]:
            found[node_id] = max(reversed(own), key=lambda line: _TONES.index(line.tone))
        elif any(source.signature == made.signature for origin, *_ in uses for source in origin.sources):
            found[node_id] = Line(f"{_size(made.bytes)}, run with a later Sear node's settings")
        elif made.kind == "vae" and any(not note.block for note in made.blocks):  # which may be the node's input
            found[node_id] = _joined(list(_parts(made, None, None)))
        else:
            found[node_id] = _joined([*_parts(made, None, None), Line("not run yet", "info")])
    return found
