"""Flux's double- and single-stream blocks, which Flux 2, Chroma and Hunyuan Video also use.

`ranges` are the host's `modulation_dims`, with which parts of a stream have modulations of their own.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import comfy.ldm.flux.layers as stock
import comfy.ldm.flux.model
import torch
from torch import Tensor

from .....fused.linear.int8_inputs import Activated, Onto
from .... import compat
from ...replacement import Arguments
from .. import linears
from ..adapter import BlockAdapter
from ..schedule import Modulations, modulation
from ..steps import Normed, Steps, copy_, finite_, unsupported_norm
from ..twin import Noise

MLPS: linears.Mlps = {(torch.nn.GELU,): "gelu_tanh", (stock.SiLUActivation, torch.nn.SiLU): "swiglu"}


def _add_in_ranges_(x: Tensor, branch: Tensor, gate: Tensor, ranges: Any) -> Tensor:
    return x.add_(stock.apply_mod(branch, gate, None, ranges))


def _normed(
    steps: Steps, norm: Any, x: Tensor, mod: Any, ranges: Any, branch: Tensor | None = None, gate: Tensor | None = None
) -> Normed:
    if ranges is None:
        return steps.normed(norm, x, mod.scale, mod.shift, branch, gate)
    branch = None if branch is None else stock.apply_mod(branch, gate, None, ranges)
    normed, x = steps.modulated(norm, x, branch=branch)
    return Normed(steps, stock.apply_mod(normed, 1 + mod.scale, mod.shift, ranges), x)


def _attend(
    steps: Steps, block: Any, held: list[Tensor], streams: list[tuple[Any, int]], pe: Any, mask: Any, options: Any
) -> Any:
    """`held` gives up the only reference to a [B, S, 3 * width]. `streams` has each one's QKNorm and length."""
    patches, extra = options.get("patches", {}), options.copy()
    q, k, v = held.pop().unflatten(2, (3, block.num_heads, -1)).unbind(2)
    # A patch expects q and k before their rotation.
    table = None if pe is None or "attn1_patch" in patches else pe.transpose(1, 2)
    rotate, start = steps.rotates(table, q.shape), 0
    for norm, length in streams:
        part, start = slice(start, start + length), start + length
        rows = table[:, part] if rotate and table is not None else None
        steps.normalise_(q[:, part], k[:, part], (norm.query_norm, norm.key_norm), rows)
    if len(streams) == 2:
        extra["img_slice"] = [streams[0][1], start]

    q, k, v, pe = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None if rotate else pe
    for patch in patches.get("attn1_patch", ()):
        given = {"q": q, "k": k, "v": v, "pe": pe, "attn_mask": mask}
        given |= patch(q, k, v, pe=pe, attn_mask=mask, extra_options=extra)
        q, k, v, pe, mask = (given[name] for name in ("q", "k", "v", "pe", "attn_mask"))
    q, k, v = compat.handed_over(stock, q, k, v)
    attended = stock.attention(q, k, v, pe=pe, mask=mask, transformer_options=options, **compat.attention_choice(block))
    for patch in patches.get("attn1_output_patch", ()):
        attended = patch(attended, extra)
    return attended


def double(
    steps: Steps,
    block: Any,
    img: Tensor,
    txt: Tensor,
    vec: Any,
    pe: Tensor | None,
    attn_mask: Any,
    modulation_dims_img: Any,
    modulation_dims_txt: Any,
    transformer_options: Any,
) -> tuple[Tensor, Tensor]:
    img_mods, txt_mods = (modulation(block.img_mod, vec), modulation(block.txt_mod, vec)) if block.modulation else vec
    held = linears.joined(
        ([block.txt_attn.qkv], _normed(steps, block.txt_norm1, txt, txt_mods[0], modulation_dims_txt)),
        ([block.img_attn.qkv], _normed(steps, block.img_norm1, img, img_mods[0], modulation_dims_img)),
    )
    streams = [(block.txt_attn.norm, txt.shape[1]), (block.img_attn.norm, img.shape[1])]
    attended = _attend(steps, block, held, streams, pe, attn_mask, transformer_options)

    def finish(x: Tensor, branch: Tensor, norm: Any, mlp: Any, mods: Any, ranges: Any) -> Tensor:
        normed = _normed(steps, norm, x, mods[1], ranges, branch, mods[0].gate)
        del branch
        if ranges is None:
            return cast(Tensor, linears.mlp(steps, mlp, MLPS, normed, mods[1].gate, normed))
        added = linears.mlp(steps, mlp, MLPS, normed)
        return _add_in_ranges_(normed.stream, added, mods[1].gate, ranges)

    of_txt, of_img = attended[:, : txt.shape[1]], attended[:, txt.shape[1] :]
    img = finish(img, block.img_attn.proj(of_img), block.img_norm2, block.img_mlp, img_mods, modulation_dims_img)
    txt = finish(txt, block.txt_attn.proj(of_txt), block.txt_norm2, block.txt_mlp, txt_mods, modulation_dims_txt)
    return img, finite_(txt)


def single(
    steps: Steps,
    block: Any,
    x: Tensor,
    vec: Any,
    pe: Tensor | None,
    attn_mask: Any,
    modulation_dims: Any,
    transformer_options: Any,
) -> Tensor:
    mod, width = modulation(block.modulation, vec)[0] if block.modulation else vec, block.hidden_size
    normed = _normed(steps, block.pre_norm, x, mod, modulation_dims)
    if isinstance(block.mlp_act, torch.nn.GELU):
        qkv, given = linears.before_gelu(steps, block.linear1, normed, 3 * width, width)
    else:
        (qkv,) = linears.project([block.linear1], normed)
        gate, value = qkv[..., 3 * width :].chunk(2, dim=2)[:: -1 if block.yak_mlp else 1]
        qkv, given = qkv[..., : 3 * width], Activated(gate, value, "silu")
        del gate, value
    attended = _attend(steps, block, [qkv], [(block.norm, x.shape[1])], pe, attn_mask, transformer_options)
    del qkv
    if given.function:
        given = given._replace(before=attended)
    else:
        copy_(given.x[..., :width], attended)
    held, onto = [given], Onto(x, mod.gate, x) if modulation_dims is None else None
    del attended, given
    y = linears.after_activation(steps, block.linear2, held.pop(), onto)
    return finite_(_add_in_ranges_(x, y, mod.gate, modulation_dims) if onto is None else y)


def _unsupported(module: Any) -> str | None:
    if isinstance(module, stock.SingleStreamBlock):
        act = module.mlp_act
        gelu = isinstance(act, torch.nn.GELU) and act.approximate == "tanh"
        if not (isinstance(act, torch.nn.SiLU) if module.yak_mlp else gelu or isinstance(act, stock.SiLUActivation)):
            return f"has the activation {act}"
    return unsupported_norm(module)


def _chunked(stream: str, ranges: str, block: Any, arguments: Arguments) -> str | None:
    chunks = compat.runs_in_chunks(stock, arguments[stream], arguments["transformer_options"], arguments[ranges])
    return "is given so many tokens that ComfyUI takes them a part at a time, to save memory" if chunks else None


def _examples(block: Any, noise: Noise) -> Iterator[Arguments]:
    width, joint = block.hidden_size, isinstance(block, stock.DoubleStreamBlock)
    streams = {"img": 4, "txt": 3} if joint else {"x": 7}
    ranges = ("modulation_dims_img", "modulation_dims_txt") if joint else ("modulation_dims",)

    def vec(*parts: int) -> Any:
        if block.modulation:
            return noise(2, *parts, width)
        mods = [stock.ModulationOut(*noise(3, 2, *parts or (1,), width) / 2) for _ in range(4)]
        return (mods[:2], mods[2:]) if joint else mods[0]

    pe = noise.rotations(2, 1, 7, width // block.num_heads // 2)
    inputs = {name: noise.stream(2, tokens, width) for name, tokens in streams.items()}
    yield {**inputs, "vec": vec(), "pe": pe, "attn_mask": None, **dict.fromkeys(ranges)}
    yield {"pe": None}
    yield {"attn_mask": noise(2, 7, 7)}
    yield {"vec": vec(2), **{name: [(0, 2, 0), (2, None, 1)] for name in ranges}}


def _before_attention(q: Tensor, k: Tensor, v: Tensor, pe: Any, attn_mask: Any, extra_options: Any) -> Arguments:
    """Does not commute with the rotation."""
    return {"q": q.roll(1, -1), "k": k.flip(2), "v": v + sum(extra_options.get("img_slice", ())), "pe": pe.flip(2)}


def _vector(model: Any, arguments: Arguments, timestep: Tensor, like: Tensor) -> Tensor:
    vec: Tensor = model.time_in(stock.timestep_embedding(timestep, 256).to(like.dtype))
    if model.params.guidance_embed and arguments["guidance"] is not None:
        vec = vec + model.guidance_in(stock.timestep_embedding(arguments["guidance"], 256).to(like.dtype))
    return vec if model.vector_in is None else vec + model.vector_in(arguments["y"][:, : model.params.vec_in_dim])


_adapter = partial(
    BlockAdapter,
    wanted=lambda steps: steps.rope or steps.elementwise,
    examples=_examples,
    passed_on=("attn_mask",),
    patches={"attn1_patch": _before_attention, "attn1_output_patch": lambda attended, options: attended.flip(1)},
    options=("img_slice", "chunk_tokens", "chunked_attention_override"),  # the last only acts on chunks
    unsupported=_unsupported,
    modulations=Modulations(comfy.ldm.flux.model.Flux, ("img_mod", "txt_mod", "modulation"), _vector),
)
_STREAMS = ("img", "txt")
ADAPTERS = (
    _adapter(
        stock.DoubleStreamBlock,
        double,
        bypassed=tuple(f"{stream}_{name}" for stream in _STREAMS for name in ("norm1", "norm2", "attn.norm")),
        called=(
            *(f"{s}_{name}" for s in _STREAMS for name in ("mod", "attn.qkv", "attn.proj", "mlp")),
            "comfy_attention",
        ),
        streams=_STREAMS,
        declines=partial(_chunked, "img", "modulation_dims_img"),
    ),
    _adapter(
        stock.SingleStreamBlock,
        single,
        bypassed=("pre_norm", "norm", "mlp_act"),
        called=("modulation", "linear1", "linear2", "comfy_attention"),
        streams=("x",),
        declines=partial(_chunked, "x", "modulation_dims"),
    ),
)
