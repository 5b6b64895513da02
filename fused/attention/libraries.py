"""Attention by other people's kernels, behind the op's arguments."""

import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from .arguments import Attention, in_rounds

Kernel = Callable[[Attention], Tensor]
_CUDA = torch.backends.cuda
_SWITCHES = {
    SDPBackend.CUDNN_ATTENTION: (_CUDA.cudnn_sdp_enabled, _CUDA.enable_cudnn_sdp),
    SDPBackend.FLASH_ATTENTION: (_CUDA.flash_sdp_enabled, _CUDA.enable_flash_sdp),
    SDPBackend.EFFICIENT_ATTENTION: (_CUDA.mem_efficient_sdp_enabled, _CUDA.enable_mem_efficient_sdp),
    SDPBackend.MATH: (_CUDA.math_sdp_enabled, _CUDA.enable_math_sdp),
}


def heads_first(call: Attention) -> tuple[Tensor, Tensor, Tensor]:
    return call.q.transpose(1, 2), call.k.transpose(1, 2), call.v.transpose(1, 2)


def by_torch(call: Attention) -> Tensor:
    out = F.scaled_dot_product_attention(*heads_first(call), call.mask, scale=call.scale, enable_gqa=call.grouped)
    return out.transpose(1, 2).contiguous()


def by_torch_with(backends: list[SDPBackend], call: Attention) -> Tensor:
    """As under torch's `sdpa_kernel`, which takes the CPU half as long again as the call."""
    before = [is_on() for is_on, _ in _SWITCHES.values()]
    try:
        for backend, (_, switch) in _SWITCHES.items():
            switch(backend in backends)
        return by_torch(call)
    finally:
        for (_, switch), on in zip(_SWITCHES.values(), before, strict=True):
            switch(on)


def torch_accepts(call: Attention) -> dict[SDPBackend, bool]:
    checks = {
        SDPBackend.CUDNN_ATTENTION: _CUDA.can_use_cudnn_attention,
        SDPBackend.FLASH_ATTENTION: _CUDA.can_use_flash_attention,
        SDPBackend.EFFICIENT_ATTENTION: _CUDA.can_use_efficient_attention,
    }
    params = _CUDA.SDPAParams(*heads_first(call), call.mask, 0.0, False, call.grouped)
    return {backend: call.q.is_cuda and check(params) for backend, check in checks.items()}


# The host adds its own functions, by their names.
BASELINES: dict[str, Kernel] = {"torch": by_torch}


def baseline(call: Attention) -> Tensor:
    return BASELINES[call.baseline](call)


def flash_attention(call: Attention) -> Tensor:
    out: Tensor = importlib.import_module("flash_attn").flash_attn_func(*call[:3], softmax_scale=call.scale)
    return out.contiguous()


def kitchen_int8(call: Attention) -> Tensor:
    attend = importlib.import_module("comfy_kitchen").int8_attention

    def some(out: Tensor, part: Attention) -> None:
        out.copy_(attend(*heads_first(part), scale=part.scale, attn_mask=part.mask).transpose(1, 2))

    return in_rounds(some, call, 4)


def sage_attention(call: Attention) -> Tensor:
    attend = importlib.import_module("sageattention").sageattn

    def some(out: Tensor, part: Attention) -> None:
        # Version 1 centres k in place.
        out.copy_(attend(part.q, part.k.clone(), part.v, tensor_layout="NHD", sm_scale=part.scale))

    return in_rounds(some, call, 4)
