"""SearFuseModel on each family of blocks, against the same model without it."""

import pkgutil

import comfy.model_management
import comfy.model_patcher
import pytest
import torch

from comfy_sear.bench import measure, models, weights
from comfy_sear.bench.miniatures import MODELS
from comfy_sear.bench.sampling import Sampler
from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.dispatch.backends import CUDA
from comfy_sear.host.fusion import adapters, dit
from comfy_sear.host.fusion.dit import families, trial
from comfy_sear.host.load import diffusion
from support import DEVICE, GPU, HALVES, assert_triton_ran, error, noise, ops
from support.blocks import build, step
from support.vaes import calls, notes

FAMILIES = ["Flux", "Qwen-Image-Edit", "Wan", "Z-Image", "Krea 2 with a reference", "MiniMax H3"]
ON_THE_INTERPRETER = [*FAMILIES, "Hunyuan Video", "LTX 2.3", "SDXL"]


def test_every_adapter_imports_and_has_a_model_here():
    (known, faults), modules = adapters.load(families), [m for name in MODELS for m in build(name).model.modules()]
    assert not faults and len(known) >= len(list(pkgutil.iter_modules(families.__path__)))
    assert {adapter.block for adapter in known} <= set(map(type, modules))


@pytest.mark.usefixtures("exact_float32")
@pytest.mark.parametrize("name", MODELS)
def test_matches_stock_and_leaves_it_as_it_was(name):
    stock = build(name)
    expected, ours = step(stock, name), dit.fuse(stock)
    for _ in range(2):
        assert error(step(ours, name), expected) < 1e-5
        count = calls()
        assert torch.equal(step(stock, name), expected) and calls() == count
    assert not [op for op in ops("rms_rope") if ", 0 rotated" in op["key"]] or name.startswith(("Krea", "Mini"))
    assert (
        ops("norm_pad" if name == "SDXL" else "rms_rope")
        and notes("fused")
        and not notes("passed through")
        and not stock.object_patches
    )


def test_a_model_that_uses_known_blocks_in_its_own_way():
    stock = build(name := "Hunyuan3D")
    assert error(step(dit.fuse(stock), name), step(stock, name)) < 1e-5
    assert ops("rms_rope") and ops("add_norm") and not notes("passed through")


def test_a_vace_block_that_is_called_without_its_options_runs_as_comfyuis():
    """As the packs do that replace the model's forward with an older one."""
    stock = build(name := "Wan VACE")
    expected, model = step(stock, name), stock.model.diffusion_model
    vace = model.vace_blocks[1]

    def older(block, args, kwargs):
        return args, {key: value for key, value in kwargs.items() if key != "transformer_options"}

    vace.register_forward_pre_hook(older, with_kwargs=True)
    assert error(step(dit.fuse(stock), name), expected) < 1e-5
    assert notes("passed through") == {"diffusion_model.vace_blocks.1": "is called without transformer_options"}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", MODELS if GPU else ON_THE_INTERPRETER)
def test_the_triton_kernels_stay_within_strict(name, dtype, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    reference, stock = step(build(name), name), build(name, dtype)
    assert error(step(dit.fuse(stock, backend="triton"), name), reference) <= 1.1 * error(step(stock, name), reference)
    assert_triton_ran(ops())
    assert not notes("passed through")


@pytest.mark.parametrize("name", [*FAMILIES, "LTX"])
@pytest.mark.parametrize("off, on", [("rope", "add_norm"), ("elementwise", "rms_rope")])
def test_each_switch_stops_its_own_kernels(name, off, on):
    stock = build(name)
    assert error(step(dit.fuse(stock, **{off: False}), name), step(stock, name)) < 1e-5
    live = {op["op"] for op in ops() if op["backend"] != "torch"} - {"activate", "gated_add"}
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
    "name, patches",
    [("Flux", joint_patches), ("Qwen-Image", joint_patches), ("Krea 2", joint_patches), ("Wan", wan_patches)],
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


def test_an_unknown_model_passes_through():
    other = comfy.model_patcher.ModelPatcher(torch.nn.Linear(2, 2), DEVICE, DEVICE)
    assert dit.fuse(other).is_clone(other) and notes("passed through")[""] == "has no block that Sear fuses"


@pytest.mark.parametrize("name", [*FAMILIES, "LTX"])
def test_fused_blocks_compile_without_a_graph_break(name, monkeypatch):
    if not GPU:  # with one, this asks the driver
        state = type(CUDA).state
        monkeypatch.setattr(type(CUDA), "state", lambda *args: torch._dynamo.graph_break() or state(*args))
    stock = build(name)
    expected, ours, seen = step(stock, name), dit.fuse(stock), []
    model = stock.model.diffusion_model
    block = next(
        blocks
        for key in ("single_blocks", "blocks", "transformer_blocks", "layers")
        if (blocks := getattr(model, key, None))
    )[0]
    torch.compiler.reset()
    block.compile(backend=lambda graph, inputs: seen.append(graph.code) or graph, fullgraph=True)
    assert error(step(ours, name), expected) < 1e-5 and "rms_rope" in seen[0]
    step(ours, name)
    assert len(seen) == 1


@pytest.mark.parametrize("given, used", [("inherit", "fast"), ("strict", "strict")])
def test_precision_follows_a_gguf_models_loader_unless_it_is_set(given, used, tmp_path):
    shapes = models.flux(miniature=True)
    model = diffusion.load(str(weights.write_gguf(tmp_path / "flux.gguf", shapes, "Q8_0")), Settings("fast"))
    Sampler((1, 16, 8, 8), shapes["txt_in.weight"][1]).sample(dit.fuse(model, precision=given))
    assert {op["precision"] for op in ops("add_norm")} == {used}
    assert {note["file"] for note in DISPATCHER.report(DEVICE)["blocks"]} == {"flux.gguf"}


@pytest.mark.gpu
def test_the_trials_take_no_vram(monkeypatch):
    monkeypatch.setattr(trial, "_outcomes", {})
    ours = dit.fuse(build("Flux", torch.bfloat16))
    comfy.model_management.load_models_gpu([ours])
    assert measure.with_peak(ours.pre_run)[1] == 0 and len(trial._outcomes) == 2 and not notes("passed through")


def test_h3_with_a_modulation_for_each_token_runs_comfyuis_block():
    """A later ComfyUI gives a masked video one."""
    stock, given = build("MiniMax H3"), []
    ours, block = dit.fuse(stock), stock.model.diffusion_model.blocks[0]

    def by_token(_, args):
        given[:] = [(start, stop, torch.arange(stop - start, device=DEVICE) % 3) for start, stop, _ in args[2]]
        return *args[:2], given, *args[3:]

    block.register_forward_pre_hook(by_token)
    assert error(step(ours, "MiniMax H3"), step(stock, "MiniMax H3")) < 1e-5 and given
    assert list(notes("passed through")) == ["diffusion_model.blocks.0"]
