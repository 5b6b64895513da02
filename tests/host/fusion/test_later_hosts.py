"""Fused blocks on what ComfyUI has gained since 0.33. Each test adds that behaviour to this one's source."""

import weakref

import comfy.ldm.flux.layers as flux
import comfy.ldm.flux.math as flux_math
import comfy.ldm.modules.attention as host_attention
import comfy.ldm.qwen_image.model as qwen
import comfy.ldm.wan.model as wan
import pytest
import torch

from comfy_sear.host.fusion import dit
from support import error, ops
from support.blocks import build, step
from support.drift import prefixed, replaced, rewrite
from support.vaes import notes

pytestmark = pytest.mark.usefixtures("exact_float32")
CHOOSING = {"Flux": (flux.DoubleStreamBlock, flux.SingleStreamBlock), "Wan": (wan.WanSelfAttention,)}
CHOOSING["Qwen-Image"] = (qwen.Attention,)


class Container:
    def __init__(self, tensor):
        self.held = [tensor]


def later_attention(*args, preferred_attention=None, **kwargs):
    """An override outranks the checkpoint's choice, which gets q, k and v in their containers."""
    chosen = preferred_attention and preferred_attention.function
    if chosen and not kwargs["transformer_options"].get("optimized_attention_override"):
        return chosen(*args, **kwargs)
    tensors = [each.held.pop() if isinstance(each, Container) else each for each in args[:3]]
    options = {key: value for key, value in kwargs.pop("transformer_options").items() if value is not None}
    return host_attention.attention_pytorch(*tensors, *args[3:], **kwargs, transformer_options=options)


def later_flux_attention(q, k, v, pe, mask=None, transformer_options=None, preferred_attention=None):
    if pe is not None:
        q, k = map(Container, flux_math.apply_rope(q.held.pop(), k.held.pop(), pe))
    rest = {"mask": mask, "transformer_options": transformer_options, "preferred_attention": preferred_attention}
    return later_attention(q, k, v, q.held[0].shape[1], skip_reshape=True, **rest)


@pytest.fixture
def choosing(monkeypatch):
    """Blocks have a `comfy_attention`, which they pass on, with q, k and v in containers."""

    def installed(function):
        """Sear calls, and does not mirror, what is in the host's attention.py."""
        made = type(function)(function.__code__.replace(co_filename=host_attention.__file__), function.__globals__)
        made.__defaults__, made.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return made

    for module, name in ((flux, "attention"), (wan, "optimized_attention"), (qwen, "optimized_attention_masked")):
        monkeypatch.setattr(module, name, installed(later_flux_attention if module is flux else later_attention))
        monkeypatch.setattr(module, "AttentionTensorContainer", Container, raising=False)
    choice, boxes = "preferred_attention=self.comfy_attention", "*map(AttentionTensorContainer, (q, k, v))"
    for cls in CHOOSING["Flux"]:
        rewrite(monkeypatch, cls.forward, replaced("attention(q, k, v,", f"attention({boxes}, {choice},"))
    rewrite(
        monkeypatch, wan.WanSelfAttention.forward, replaced("heads=self.num_heads", f"heads=self.num_heads, {choice}")
    )
    rewrite(monkeypatch, qwen.Attention.forward, replaced("skip_reshape=True", f"skip_reshape=True, {choice}"))

    def make(name, function):
        stock = build(name)
        for block in [module for module in stock.model.modules() if type(module) in CHOOSING[name]]:
            block.comfy_attention = torch.nn.Module()
            block.comfy_attention.function = function
        return stock

    return make


@pytest.mark.parametrize("name", CHOOSING)
def test_a_checkpoints_own_attention_runs_and_is_the_only_owner_of_its_inputs(name, choosing):
    kept, options = [], {"optimized_attention_override": None}

    def chosen(*args, **kwargs):
        tensors = [each.held.pop() if isinstance(each, Container) else each for each in args[:3]]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        del kwargs["transformer_options"]
        result = host_attention.attention_pytorch(*tensors, *args[3:], **kwargs).flip(1)
        del tensors
        kept.append(any(storage() is not None for storage in storages))
        return result

    stock = choosing(name, chosen)
    expected, count = step(stock, name, options=options), len(kept)
    assert error(step(dit.fuse(stock), name, options=options), expected) < 1e-5
    assert ops("rms_rope") and not notes("passed through")
    # Flux's single blocks hold one projection for the attention and the MLP, as the host's do.
    assert count and kept[count:] == ([False, False, True, True] if name == "Flux" else [False] * count)


def test_a_stream_that_the_host_takes_in_chunks_is_left_to_it(monkeypatch):
    def chunk_tokens(x, transformer_options, modulation_dims):
        return transformer_options.get("chunk_tokens") and x.shape[1] > 8 and modulation_dims is None

    chunk_tokens.__code__ = chunk_tokens.__code__.replace(co_filename=flux.__file__)
    monkeypatch.setattr(flux, "chunk_tokens", chunk_tokens, raising=False)
    for cls in CHOOSING["Flux"]:
        rewrite(monkeypatch, cls.forward, prefixed("chunked = chunk_tokens({x}, transformer_options, None)"))
    stock = build("Flux")
    ours, options = dit.fuse(stock), {"chunk_tokens": True, "chunked_attention_override": object()}
    step(ours, "Flux", options=options)
    # 6 tokens of the picture go through the double blocks, and with the text 11 through the single ones.
    assert list(notes("passed through")) == [f"diffusion_model.single_blocks.{i}" for i in (0, 1)]
    assert "a part at a time" in notes("passed through")["diffusion_model.single_blocks.0"]
    step(ours, "Flux")
    assert not notes("passed through")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_host_that_rounds_otherwise_in_kernels_of_its_own_stays_fused(dtype, monkeypatch):
    stock_norm = "apply_mod(self.pre_norm(x), 1 + mod.scale, mod.shift, modulation_dims)"
    kitchen = "__import__('comfy_kitchen').adaln(x, mod.scale, mod.shift, self.pre_norm.eps)"
    rewrite(
        monkeypatch,
        flux.SingleStreamBlock.forward,
        replaced(stock_norm, f"({stock_norm} if modulation_dims else {kitchen})"),
    )
    wide = "torch.rms_norm({0}.float(), {0}.shape[-1:], self.{1}_norm.weight.float())"
    for name, norm in (("q", "query"), ("k", "key")):
        rewrite(monkeypatch, flux.QKNorm.forward, replaced(f"self.{norm}_norm({name})", wide.format(name, norm)))
    step(dit.fuse(build("Flux", dtype), backend="torch"), "Flux")
    assert notes("fused") and not notes("passed through")
