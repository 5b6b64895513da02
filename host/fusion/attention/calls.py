"""Between ComfyUI's attention functions and the op: which of them, and which of their calls, Sear understands."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention as host
import comfy.ops
import torch
from torch import Tensor

from ....fused.attention import libraries
from ....fused.attention.arguments import Attention
from ....ops.attention import mask_fits
from ... import compat

Function = Callable[..., Any]
EXACT = "attention_pytorch"
# The host's functions that are plain attention, and whether each rounds to 8 bits or fewer. Sparse ones are not here.
LOSSY = {
    **dict.fromkeys((EXACT, "attention_basic", "attention_sub_quad", "attention_split"), False),
    **dict.fromkeys(("attention_xformers", "attention_flash"), False),
    **dict.fromkeys(("attention_sage", "attention3_sage", "attention_comfy_kitchen_int8"), True),
}
_POSITIONAL = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_KNOWN = {*_POSITIONAL, "scale", "enable_gqa", "low_precision_attention", "transformer_options", "_inside_attn_wrapper"}


def _by_host(function: Function, call: Attention) -> Tensor:
    extra: dict[str, Any] = {"enable_gqa": True} if call.grouped else {}
    if call.scale != call.q.shape[3] ** -0.5:
        extra["scale"] = call.scale
    out: Tensor = function(*libraries.heads_first(call), call.q.shape[2], call.mask, skip_reshape=True, **extra)
    return out.contiguous().view(call.q.shape)


def known_functions() -> dict[Function, str]:
    """As an override is given them, without the host's wrapper. Also makes each a baseline of the op."""
    found = {inspect.unwrap(function): name for name, function in compat.attention_functions(LOSSY).items()}
    own = {function: name for function, name in found.items() if getattr(function, "__globals__", None) is vars(host)}
    libraries.BASELINES.update({name: functools.partial(_by_host, function) for function, name in own.items()})
    return own


def torch_is_patched() -> bool:
    """Some packs replace the function beneath ComfyUI's, to read or change what it attends to."""
    own = getattr(comfy.ops.scaled_dot_product_attention, "__globals__", None) is vars(comfy.ops)
    return not (own and inspect.isbuiltin(torch.nn.functional.scaled_dot_product_attention))


def named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}


def to_op(baseline: str, given: dict[str, Any]) -> Attention | str:
    """Or why this call is left to the host, if that is worth telling the user."""
    for name in given:
        if name not in _KNOWN:
            return f"is called with {name}, which Sear does not know"
    q, k, v, heads, mask = (given.get(name) for name in _POSITIONAL[:5])
    if not (type(q) is type(k) is type(v) is Tensor and q.dtype == k.dtype == v.dtype and isinstance(heads, int)):
        return "is given q, k and v of kinds that Sear does not take"
    split = given.get("skip_reshape")
    if not split and v.dim() == 4:  # SD3's
        v = v.flatten(2)
    if not (q.dim() == k.dim() == (4 if split else 3) and k.shape == v.shape and q.numel() and k.numel()):
        return "is given q, k and v of shapes that Sear does not take"
    if split:
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    elif (d := q.shape[2] // heads) and q.shape[2] % heads == k.shape[2] % d == 0:
        q, k, v = q.unflatten(2, (-1, d)), k.unflatten(2, (-1, d)), v.unflatten(2, (-1, d))
    shared = q.dim() == 4 and (heads % k.shape[2] == 0 if given.get("enable_gqa") else heads == k.shape[2])
    if not (shared and q.shape[2] == heads and q.shape[::3] == k.shape[::3]):
        return "is given q, k and v of shapes that Sear does not take"
    if mask is not None:
        mask = mask[None, None] if mask.dim() == 2 else mask[:, None] if mask.dim() == 3 else mask
        if baseline != EXACT:  # the host's other functions each read masks their own way
            return ""
        if not mask_fits(mask, q, k):
            return "has a kind of mask that Sear does not take"
    scale = given.get("scale")
    return Attention(q, k, v, mask, q.shape[3] ** -0.5 if scale is None else float(scale), baseline)


def may_be_lossy(given: dict[str, Any]) -> bool:
    """Models that are known to suffer say so."""
    return given.get("low_precision_attention") is not False and given.get("attn_precision") != torch.float32


def from_op(out: Tensor, given: dict[str, Any]) -> Tensor:
    return out.transpose(1, 2) if given.get("skip_output_reshape") else out.flatten(2)
