"""SearFuseModel on each family of blocks, against the same model without it."""

import comfy.ldm.chroma.model
import comfy.ldm.flux.layers
import comfy.ldm.flux.model
import comfy.ldm.hunyuan3d.model
import comfy.ldm.hunyuan_video.model
import comfy.ldm.lightricks.av_model
import comfy.ldm.lightricks.model
import comfy.ldm.mage_flow.model
import comfy.ldm.modules.attention
import comfy.ldm.qwen_image.model
import comfy.ldm.wan.model
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import pytest
import torch

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.host.fusion import dit, patch
from comfy_sear.host.fusion.dit import families
from comfy_sear.host.fusion.dit.steps import Steps
from comfy_sear.host.load import diffusion
from support import DEVICE, GPU, HALVES, assert_triton_ran, error, noise, ops
from support.vaes import calls, notes

FLUX = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 32, "context_in_dim": 48, "hidden_size": 128, "mlp_ratio": 2.0,
    "num_heads": 2, "depth": 2, "depth_single_blocks": 2, "axes_dim": [16, 24, 24], "theta": 10000, "patch_size": 2,
    "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": [],
}  # fmt: skip
FLUX_2 = {**FLUX, "global_modulation": True, "mlp_silu_act": True, "ops_bias": False, "vec_in_dim": None}
CHROMA = {key: value for key, value in FLUX.items() if key != "guidance_embed"}
CHROMA.update(in_channels=64, out_channels=64, in_dim=64, out_dim=128, hidden_dim=64, n_layers=1)
HUNYUAN = {key: value for key, value in FLUX.items() if key != "txt_ids_dims"}
HUNYUAN.update(patch_size=[1, 2, 2], byt5=False, meanflow=False, use_cond_type_embedding=False)
HUNYUAN.update(vision_in_dim=None, meanflow_sum=False)
QWEN = {"num_layers": 2, "attention_head_dim": 64, "num_attention_heads": 2, "joint_attention_dim": 48}
QWEN.update(axes_dims_rope=(16, 24, 24))
WAN = {"dim": 192, "ffn_dim": 128, "num_heads": 3, "num_layers": 2, "text_dim": 48}
LTX = {"in_channels": 16, "cross_attention_dim": 128, "num_attention_heads": 2, "caption_channels": 48, "num_layers": 2}
LTX_2 = {**LTX, "caption_channels": 24, "attention_head_dim": 64, "audio_num_attention_heads": 2, "rope_type": "split"}
LTX_2.update(audio_cross_attention_dim=64, audio_attention_head_dim=32, apply_gated_attention=True)
LTX_2.update(connector_attention_head_dim=12, connector_num_attention_heads=2, connector_num_layers=0)
AT_ZERO = {"ref_latents_method": "index_timestep_zero"}  # reference images then have a modulation of their own
IMAGE, CLIP = (2, 16, 4, 6), (2, 16, 2, 4, 6)
Flux, Wan, Ltx = comfy.ldm.flux.model.Flux, comfy.ldm.wan.model.WanModel, comfy.ldm.lightricks.model.LTXVModel
Hunyuan, Qwen = comfy.ldm.hunyuan_video.model.HunyuanVideo, comfy.ldm.qwen_image.model.QwenImageTransformer2DModel

# The class, its arguments, the latent's shape, and further inputs. A tuple stands for noise of that shape.
MODELS = {
    "Flux": (Flux, FLUX, IMAGE, {"y": (2, 32)}),
    "Flux 2": (Flux, FLUX_2, IMAGE, {}),
    "Ovis": (Flux, {**FLUX, "yak_mlp": True}, IMAGE, {}),
    "Flux 2 with a reference": (Flux, FLUX_2, (1, 16, 4, 6), {"ref_latents": [(1, 16, 4, 4)], **AT_ZERO}),
    "Chroma": (comfy.ldm.chroma.model.Chroma, CHROMA, IMAGE, {"guidance": (2,)}),
    "Hunyuan Video": (Hunyuan, HUNYUAN, CLIP, {"y": (2, 32)}),
    "Hunyuan Video from an image": (Hunyuan, HUNYUAN, CLIP, {"y": (2, 32), "guiding_frame_index": (1,)}),
    "Qwen-Image": (Qwen, QWEN, (2, 16, 1, 4, 6), {"attention_mask": (2, 5)}),
    "Qwen-Image-Edit": (Qwen, QWEN, (2, 16, 1, 4, 6), {"ref_latents": [(2, 16, 1, 4, 4)], **AT_ZERO}),
    "Wan": (Wan, WAN, CLIP, {}),
    "Wan with a timestep for each frame": (Wan, WAN, CLIP, {"timestep": (2, 2)}),
    "Wan from an image": (Wan, {**WAN, "model_type": "i2v"}, CLIP, {"clip_fea": (2, 3, 1280)}),
    "Mage-Flow": (comfy.ldm.mage_flow.model.MageFlowTransformer2DModel, {**QWEN, "in_channels": 16}, IMAGE, {}),
    "LTX 2, with sound": (comfy.ldm.lightricks.av_model.LTXAVModel, LTX_2, [CLIP, (2, 8, 3, 16)], {}),
    "LTX": (Ltx, LTX, CLIP, {"attention_mask": None}),
    "LTX, split-half": (Ltx, LTX, CLIP, {"attention_mask": None}),
}  # fmt: skip

# Flux's blocks without RoPE, and a subclass of Wan's block.
SHAPES = {"in_channels": 16, "context_in_dim": 48, "hidden_size": 128, "num_heads": 2, "depth": 1}
VACE = {"vace_context": (2, 1, 8, 2, 4, 6), "vace_strength": [0.5]}
PARTLY_FUSED = {
    "Hunyuan3D": (comfy.ldm.hunyuan3d.model.Hunyuan3Dv2, {**SHAPES, "depth_single_blocks": 1}, (2, 16, 7), {}),
    "VACE": (comfy.ldm.wan.model.VaceWanModel, {**WAN, "vace_layers": 1, "vace_in_dim": 8}, CLIP, VACE),
}


def build(name, dtype=torch.float32):
    cls, arguments, _, _ = (MODELS | PARTLY_FUSED)[name]
    holder = torch.nn.Module()
    model = holder.diffusion_model = cls(**arguments, dtype=dtype, operations=comfy.ops.disable_weight_init)
    for key, weight in model.named_parameters():
        weight.data.copy_(weights.random_dense(key, weight.shape).bfloat16())
    if name == "LTX, split-half":
        model.split_positional_embedding = True
    return comfy.model_patcher.ModelPatcher(holder, DEVICE, DEVICE)


def torch_attention(_, *args, **kwargs):
    """The host's choice for a CPU cannot be compiled."""
    return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)


def step(patcher, name, patches=None, **more):
    model, (_, _, latent, inputs) = patcher.model.diffusion_model, (MODELS | PARTLY_FUSED)[name]
    dtype = model.dtype

    def made(value):
        if isinstance(value, list):
            return [made(item) for item in value]
        return noise(*value, seed=sum(value)).bfloat16().to(dtype) if isinstance(value, tuple) else value

    batch = (latent[0] if isinstance(latent, list) else latent)[0]
    inputs = {
        "timestep": torch.tensor([0.5, 0.25], device=DEVICE)[:batch],
        **{key: made(value) for key, value in inputs.items()},
    }
    # As the sampler does it.
    comfy.model_management.load_models_gpu([patcher])
    patcher.pre_run()
    options = {"patches": patches or {}, "optimized_attention_override": torch_attention}
    result = model(
        made(latent), inputs.pop("timestep"), made((batch, 5, 48)), transformer_options=options, **inputs, **more
    )
    return torch.cat([part.flatten() for part in result]) if isinstance(result, list) else result


def test_every_adapter_has_a_model_here():
    modules = [module for name in MODELS for module in build(name).model.modules()]
    assert all(
        any(isinstance(m, kind) for m in modules) for adapter in patch.adapters(families) for kind in adapter.BLOCKS
    )


@pytest.mark.parametrize("name", MODELS)
def test_matches_stock_and_leaves_it_as_it_was(name):
    stock = build(name)
    expected, ours = step(stock, name), dit.fuse(stock)
    for _ in range(2):
        assert error(step(ours, name), expected) < 1e-5
        count = calls()
        assert torch.equal(step(stock, name), expected) and calls() == count
    assert not [op for op in ops("rms_rope") if ", 0 rotated" in op["key"]]
    assert ops("rms_rope") and notes("fused") and not notes("passed through") and not stock.object_patches


@pytest.mark.parametrize("name, left", [("Hunyuan3D", []), ("VACE", ["diffusion_model.vace_blocks.0"])])
def test_a_model_that_uses_known_blocks_in_its_own_way(name, left):
    stock = build(name)
    assert error(step(dit.fuse(stock), name), step(stock, name)) < 1e-5
    assert ops("rms_rope") and ops("add_norm") and list(notes("passed through")) == left


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", MODELS if GPU else ["Flux", "Hunyuan Video", "Qwen-Image", "Wan", "LTX, split-half"])
def test_the_triton_kernels_stay_within_strict(name, dtype, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    reference, stock = step(build(name), name), build(name, dtype)
    assert error(step(dit.fuse(stock, backend="triton"), name), reference) <= 1.1 * error(step(stock, name), reference)
    assert_triton_ran(ops())
    assert not notes("passed through")


@pytest.mark.parametrize("name", ["Flux", "Qwen-Image", "Wan", "LTX"])
@pytest.mark.parametrize("off, on", [("rope", "add_norm"), ("elementwise", "rms_rope")])
def test_each_switch_stops_its_own_kernels(name, off, on):
    stock = build(name)
    assert error(step(dit.fuse(stock, **{off: False}), name), step(stock, name)) < 1e-5
    live = {op["op"] for op in ops() if op["backend"] != "torch"} - {"activate"}
    assert live == (set() if (name, off) == ("LTX", "rope") else {on})


def joint_patches():
    def before(q, k, v, pe, attn_mask, extra_options):
        start = extra_options.get("img_slice", [0])[0]
        return {"q": q.roll(1, -1) + start, "v": v * 2}  # does not commute with the rotation

    return {"attn1_patch": [before], "attn1_output_patch": [lambda attended, options: attended.flip(1)]}


def wan_patches():
    return {
        "attn1_patch": [lambda given: given["x"] + (given["q"] - given["k"]).flatten(2)],
        "attn2_patch": [lambda given: given["x"].flip(1)],
    }


@pytest.mark.parametrize(
    "name, patches", [("Flux", joint_patches), ("Qwen-Image", joint_patches), ("Wan", wan_patches)]
)
def test_attention_patches_see_what_they_see_in_stock(name, patches):
    stock = build(name)
    expected = step(stock, name, patches())
    assert error(step(dit.fuse(stock), name, patches()), expected) < 1e-5 and ops()
    assert error(expected, step(stock, name)) > 0.01


@pytest.mark.parametrize("name", ["Flux", "Qwen-Image"])
def test_a_controlnets_residuals_are_added(name):
    stock = build(name)
    control = {side: [noise(2, 6, 128, seed=i) for i in (1, 2)] for side in ("input", "output")}
    expected = step(stock, name, control=control)
    assert error(step(dit.fuse(stock), name, control=control), expected) < 1e-5
    assert error(expected, step(stock, name)) > 0.01


def test_a_block_that_a_later_node_patches_passes_through():
    stock, path = build("Flux"), "diffusion_model.single_blocks.1"
    ours, norm = dit.fuse(stock), stock.model.get_submodule(f"{path}.norm")
    later, theirs = ours.clone(), stock.clone()
    for patcher in (later, theirs):
        patcher.add_object_patch(f"{path}.norm.forward", lambda q, k, v: type(norm).forward(norm, k, q, v))
    assert error(step(later, "Flux"), step(theirs, "Flux")) < 1e-5
    assert notes("passed through") == {path: f"another pack has patched {path}.norm"}
    assert error(step(ours, "Flux"), step(stock, "Flux")) < 1e-5 and not notes("passed through")


def test_a_changed_signature_and_an_unknown_model_pass_through(monkeypatch):
    monkeypatch.setattr(comfy.ldm.flux.layers.SingleStreamBlock, "forward", lambda self, x, chunks=None: x)
    dit.fuse(build("Flux"))
    assert "takes (x, chunks) in this ComfyUI" in notes("passed through")["diffusion_model.single_blocks.0"]
    other = comfy.model_patcher.ModelPatcher(torch.nn.Linear(2, 2), DEVICE, DEVICE)
    assert dit.fuse(other) is other and notes("passed through")[""] == "has no block that Sear fuses"


@pytest.mark.parametrize("name", ["Flux", "Qwen-Image", "Wan", "LTX"])
def test_fused_blocks_compile_without_a_graph_break(name):
    stock = build(name)
    expected, ours, seen = step(stock, name), dit.fuse(stock), []
    model = stock.model.diffusion_model
    block = next(
        blocks for key in ("single_blocks", "blocks", "transformer_blocks") if (blocks := getattr(model, key, None))
    )[0]
    torch.compiler.reset()
    block.compile(backend=lambda graph, inputs: seen.append(graph.code) or graph, fullgraph=True)
    assert error(step(ours, name), expected) < 1e-5 and "rms_rope" in seen[0]


@pytest.mark.parametrize("given, used", [("inherit", "fast"), ("strict", "strict")])
def test_precision_follows_a_gguf_models_loader_unless_it_is_set(given, used, tmp_path, monkeypatch):
    path = weights.write_gguf(tmp_path / "flux.gguf", models.flux(miniature=True), "Q8_0")
    monkeypatch.setattr(dit, "Steps", lambda settings, *switches: made.append(settings) or Steps(settings, *switches))
    made = []
    dit.fuse(diffusion.load(str(path), Settings("fast")), precision=given)
    assert made == [Settings(used)]
