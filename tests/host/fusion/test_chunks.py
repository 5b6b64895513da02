"""Long clips in chunks: ComfyUI's result, each weight decoded once, less memory, and nothing shown to other packs."""

import functools

import comfy.model_management
import pytest
import torch

from comfy_sear.bench import models, weights
from comfy_sear.bench.sampling import Sampler
from comfy_sear.dispatch import Settings
from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.dit import chunks, linears
from comfy_sear.host.fusion.dit.steps import Steps
from comfy_sear.host.load import diffusion
from support import diffusion as families
from support import error, ops
from support.blocks import build, decoding_whole_weights, step, with_epilogues
from support.patching import adapt
from support.vaes import notes

pytestmark = pytest.mark.usefixtures("exact_float32")
CLIPS = ["Wan", "Wan with a timestep for each frame", "Wan from an image", "Wan VACE", "MiniMax H3"]


@pytest.fixture
def attended(monkeypatch):
    """Makes every clip long, and lists the calls that attend a group of heads at a time, but for the trial's."""
    monkeypatch.setattr(dit, "Steps", functools.partial(Steps, chunk_tokens=2))
    seen, attend_ = [], chunks.attend_

    def counted(host, attention, q, *args, **keywords):
        seen.extend([q.shape] * (q.shape[1] > 7))
        attend_(host, attention, q, *args, **keywords)

    monkeypatch.setattr(chunks, "attend_", counted)
    return seen


def plain_step(patcher, name, **more):
    return step(patcher, name, options={"optimized_attention_override": None}, **more)


@pytest.mark.parametrize("name", CLIPS)
def test_it_gives_comfyuis_result(name, attended):
    stock = build(name)
    assert error(plain_step(dit.fuse(stock), name), plain_step(stock, name)) < 1e-5
    assert len(attended) == (4 if "VACE" in name else 2) and not notes("passed through")


@pytest.mark.parametrize("tokens", [32769, 37838, 75600, 300_000])
@pytest.mark.parametrize("processors", [28, 132, 170])
def test_the_spans_cover_the_clip_in_whole_waves(tokens, processors, monkeypatch):
    monkeypatch.setattr(chunks, "multiprocessors", lambda _: processors)
    spans = chunks.spans(Steps(Settings(), True, True), torch.empty(tokens, 0))
    assert [span.start for span in spans] == [0, *(span.stop for span in spans[:-1])] and spans[-1].stop == tokens
    assert 4 <= len(spans) <= 8 and spans[0].stop % (64 * processors) == 0
    assert spans[0].stop <= max(tokens / 4 + 1, 8192, 64 * processors)


@pytest.mark.parametrize("kind", ["hook", "forward", "patch", "override"])
def test_another_packs_code_sees_the_whole_clip(kind, attended):
    stock, seen = build("Wan"), []
    layer = stock.model.diffusion_model.blocks[0].ffn[0]
    patches, options = {}, {"optimized_attention_override": None}
    if kind == "hook":
        layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    elif kind == "forward":
        layer.forward = lambda x: seen.append(x.shape[1]) or type(layer).forward(layer, x)
    elif kind == "patch":
        patches = {"attn2_patch": [lambda given: seen.append(given["x"].shape[1]) or given["x"]]}
    else:
        options["optimized_attention_override"] = lambda run, q, *a, **k: seen.append(q.shape[1]) or run(q, *a, **k)
    step(dit.fuse(stock), "Wan", patches, options)
    assert set(seen) == {12} and len(attended) == (kind in ("hook", "forward"))


def packed(name, folder):
    family = families.FAMILIES[name]
    path = weights.write_gguf(folder / "model.gguf", family.shapes, "Q8_0")
    return family, path, dit.fuse_loaded(diffusion.load(str(path), Settings()))


def patched(kind, family, *patchers):
    shapes = {key: shape for key, shape in family.shapes.items() if key.startswith("blocks.")}
    file = weights.random_lora(shapes) if kind == "LoRA" else weights.random_adapter(kind, shapes, 4)
    return [adapt(patcher, file) for patcher in patchers]


@pytest.mark.usefixtures("float32_models")
@pytest.mark.parametrize("name", ["Wan", "MiniMax H3"])
@pytest.mark.parametrize("patch", [None, "LoRA", "LoKr"])
def test_packed_layers_with_patches(name, patch, tmp_path, attended):
    family, path, ours = packed(name, tmp_path)
    stock = families.twin(path, family)
    if patch:
        ours, stock = patched(patch, family, ours, stock)
    assert error(families.sample(ours, family), families.sample(stock, family)) < 1e-4 and len(attended) == 2


@pytest.fixture
def split(monkeypatch, attended):
    """The widths of the parts that H3 has projected by themselves, but for the trial's."""
    with_epilogues(monkeypatch, 2)
    decoding_whole_weights(monkeypatch)
    widths, columns = [], linears.columns

    def counted(steps, *args):
        parts = columns(steps, *args)
        widths.extend(part.shape[2] for part in parts or () if not steps.trial)
        return parts

    monkeypatch.setattr(linears, "columns", counted)
    return widths


@pytest.mark.usefixtures("float32_models")
@pytest.mark.parametrize("patch", [None, "LoKr", "LoRA"])
@pytest.mark.parametrize("kind", ["dense", "packed"])
def test_h3_projects_a_group_of_heads_at_a_time(kind, patch, tmp_path, split, attended):
    family = families.FAMILIES["MiniMax H3"].resized(num_attention_heads=6)
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0")
    stock = families.twin(path, family)
    ours = dit.fuse(families.twin(path, family) if kind == "dense" else families.load(path))
    if patch:
        ours, stock = patched(patch, family, ours, stock)
    assert error(families.sample(ours, family, steps=1), families.sample(stock, family, steps=1)) < 1e-4
    # A LoRA's side branch needs the whole layer.
    by_tokens = (kind, patch) == ("packed", "LoRA")
    assert split == ([] if by_tokens else [128, 128, 128, 256, 256, 256] * 2) and len(attended) == by_tokens


def test_each_weight_is_decoded_once_in_a_step(tmp_path, attended):
    family, _, ours = packed("Wan", tmp_path)
    families.sample(ours, family, steps=1)
    assert len(attended) == 1 and sum(op["calls"] for op in ops("decode")) == 10
    assert not [op for op in ops("linear") if "256x256" in op["key"] and op["calls"] > 2]  # those of the embedders


@pytest.mark.parametrize("name", ["Wan", "MiniMax H3"])
def test_comfyui_is_told_the_lower_need_only_where_it_holds(name, tmp_path, monkeypatch, attended):
    family, _, ours = packed(name, tmp_path)
    needs, load = [], comfy.model_management.load_models_gpu
    monkeypatch.setattr(
        comfy.model_management,
        "load_models_gpu",
        lambda *args, **kwargs: needs.append(kwargs.get("minimum_memory_required")) or load(*args, **kwargs),
    )

    def need(model):
        needs.clear()
        families.sample(model, family, steps=1)
        return needs[0]

    patched, factor = ours.clone(), ours.model.memory_usage_factor
    patched.model_options["transformer_options"]["optimized_attention_override"] = lambda run, *a, **k: run(*a, **k)
    whole = need(dit.fuse(ours, rope=False))
    assert need(ours) == pytest.approx(0.6 * whole) and need(patched) == whole and len(attended) == 1
    assert ours.model.memory_usage_factor == factor


@pytest.mark.gpu
def test_a_long_clip_takes_about_half_the_memory(tmp_path):
    shapes = models.declared_shapes(comfy.ldm.wan.model.WanModel, dim=1536, ffn_dim=4096, num_heads=12, num_layers=2)
    stock = diffusion.load(str(weights.write_gguf(tmp_path / "wan.gguf", shapes, "Q8_0")), Settings())
    sampler = Sampler((1, 16, 21, 90, 160), 4096, 1)
    comfy.model_management.load_models_gpu([stock])
    theirs, ours = (sampler.run(model) for model in (stock, dit.fuse_loaded(stock)))
    assert ours.peak_gib < 0.6 * theirs.peak_gib and error(ours.prediction, theirs.prediction) < 5e-3
