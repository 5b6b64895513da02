"""Flux's double- and single-stream blocks, which Flux 2, Chroma and Hunyuan Video also use."""

from functools import partial
from typing import Any

import comfy.ldm.flux.layers as stock
import comfy.ldm.flux.math
import torch
from torch import Tensor

from ...refusals import Replacement
from ..steps import Steps, unsupported_norm

BLOCKS = (stock.DoubleStreamBlock, stock.SingleStreamBlock)
HELPERS = ((stock, "attention"), (stock, "apply_mod"), (comfy.ldm.flux.math, "apply_rope"))
FP16_MAX = torch.finfo(torch.float16).max


def replacement(path: str, block: Any, steps: Steps) -> Replacement | None:
    if not (steps.rope or steps.elementwise):
        return None
    make, fused = partial(Replacement, path, unsupported=_unsupported, helpers=HELPERS), _Blocks(steps)
    if isinstance(block, stock.SingleStreamBlock):
        return make(stock.SingleStreamBlock, fused.single, ("pre_norm", "norm", "mlp_act"))
    norms = tuple(f"{stream}_{name}" for stream in ("img", "txt") for name in ("norm1", "norm2", "attn.norm"))
    return make(stock.DoubleStreamBlock, fused.double, norms)


def _unsupported(module: Any) -> str | None:
    if isinstance(module, stock.SingleStreamBlock):
        act = module.mlp_act
        gelu = isinstance(act, torch.nn.GELU) and act.approximate == "tanh"
        if not (isinstance(act, torch.nn.SiLU) if module.yak_mlp else gelu or isinstance(act, stock.SiLUActivation)):
            return f"has the activation {act}"
    if isinstance(module, torch.nn.LayerNorm) and module.elementwise_affine:
        return "has weights"
    return unsupported_norm(module)


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num_(0.0, FP16_MAX, -FP16_MAX) if x.dtype == torch.float16 else x


def _add_(x: Tensor, branch: Tensor, gate: Tensor, ranges: Any) -> Tensor:
    return x.addcmul_(branch, gate) if ranges is None else x.add_(stock.apply_mod(branch, gate, None, ranges))


class _Blocks:
    """`ranges` are the host's `modulation_dims`, with which parts of a stream have modulations of their own."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def _modulated(
        self, norm: Any, x: Tensor, mod: Any, ranges: Any, branch: Tensor | None = None, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if ranges is None:
            return self._steps.modulated(norm, x, mod.scale, mod.shift, branch, gate)
        branch = None if branch is None else stock.apply_mod(branch, gate, None, ranges)
        normed, x = self._steps.modulated(norm, x, branch=branch)
        return stock.apply_mod(normed, 1 + mod.scale, mod.shift, ranges), x

    def _attend(self, qkv: Tensor, streams: list[tuple[Any, int]], pe: Any, mask: Any, options: Any) -> Any:
        """qkv is [B, S, 3, heads, D]. `streams` has each one's QKNorm and length, in order."""
        patches, extra, (q, k, v) = options.get("patches", {}), options.copy(), qkv.unbind(2)
        # A patch expects q and k before their rotation.
        table = None if pe is None or "attn1_patch" in patches else pe.transpose(1, 2)
        rotate, start = self._steps.rotates(table, q.shape), 0
        for norm, length in streams:
            part, start = slice(start, start + length), start + length
            rows = table[:, part] if rotate and table is not None else None
            self._steps.normalise_(q[:, part], k[:, part], (norm.query_norm, norm.key_norm), rows)
        if len(streams) == 2:
            extra["img_slice"] = [streams[0][1], start]

        given: dict[str, Any] = {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)}
        given.update(pe=None if rotate else pe, attn_mask=mask)
        for patch in patches.get("attn1_patch", ()):
            q, k, v, pe, mask = given.values()
            changed = patch(q, k, v, pe=pe, attn_mask=mask, extra_options=extra)
            given = {name: changed.get(name, value) for name, value in given.items()}
        q, k, v, pe, mask = given.values()
        attended = stock.attention(q, k, v, pe=pe, mask=mask, transformer_options=options)
        for patch in patches.get("attn1_output_patch", ()):
            attended = patch(attended, extra)
        return attended

    def double(
        self,
        block: Any,
        img: Tensor,
        txt: Tensor,
        vec: Any,
        pe: Tensor | None,
        attn_mask: Any = None,
        modulation_dims_img: Any = None,
        modulation_dims_txt: Any = None,
        transformer_options: Any = None,
    ) -> tuple[Tensor, Tensor]:
        img_mods, txt_mods = (block.img_mod(vec), block.txt_mod(vec)) if block.modulation else vec
        qkv = torch.cat(
            [
                block.txt_attn.qkv(self._modulated(block.txt_norm1, txt, txt_mods[0], modulation_dims_txt)[0]),
                block.img_attn.qkv(self._modulated(block.img_norm1, img, img_mods[0], modulation_dims_img)[0]),
            ],
            dim=1,
        ).unflatten(2, (3, block.num_heads, -1))
        streams = [(block.txt_attn.norm, txt.shape[1]), (block.img_attn.norm, img.shape[1])]
        attended = self._attend(qkv, streams, pe, attn_mask, transformer_options or {})
        del qkv

        def finish(x: Tensor, branch: Tensor, norm: Any, mlp: Any, mods: Any, ranges: Any) -> Tensor:
            branch, x = self._modulated(norm, x, mods[1], ranges, branch, mods[0].gate)
            return _add_(x, mlp(branch), mods[1].gate, ranges)

        of_txt, of_img = attended[:, : txt.shape[1]], attended[:, txt.shape[1] :]
        img = finish(img, block.img_attn.proj(of_img), block.img_norm2, block.img_mlp, img_mods, modulation_dims_img)
        txt = finish(txt, block.txt_attn.proj(of_txt), block.txt_norm2, block.txt_mlp, txt_mods, modulation_dims_txt)
        return img, _finite(txt)

    def single(
        self,
        block: Any,
        x: Tensor,
        vec: Any,
        pe: Tensor | None,
        attn_mask: Any = None,
        modulation_dims: Any = None,
        transformer_options: Any = None,
    ) -> Tensor:
        mod, width = block.modulation(vec)[0] if block.modulation else vec, block.hidden_size
        projected = block.linear1(self._modulated(block.pre_norm, x, mod, modulation_dims)[0])
        qkv, hidden = projected[..., : 3 * width].unflatten(2, (3, block.num_heads, -1)), projected[..., 3 * width :]
        attended = self._attend(qkv, [(block.norm, x.shape[1])], pe, attn_mask, transformer_options or {})

        joined = hidden.new_empty((*x.shape[:2], width + block.mlp_hidden_dim))
        joined[..., :width] = attended
        if isinstance(block.mlp_act, torch.nn.GELU):
            self._steps.activate_(joined[..., width:], hidden, None, "gelu_tanh")
        else:
            gate, value = hidden.chunk(2, dim=2)[:: -1 if block.yak_mlp else 1]
            self._steps.activate_(joined[..., width:], gate, value, "silu")
        return _finite(_add_(x, block.linear2(joined), mod.gate, modulation_dims))
