"""The stock TorchCompileModel node on a GGUF model."""

import copy

import comfy.hooks
import comfy.ldm.flux.math
import comfy.ldm.modules.attention
import pytest
import torch
import torch.nn.functional as F
from comfy_extras.nodes_torch_compile import TorchCompileModel
from torch._dynamo.utils import counters

from comfy_sear.bench import weights
from comfy_sear.dispatch import Settings
from comfy_sear.host.load import diffusion
from comfy_sear.host.packed.compiled import packed_layer
from comfy_sear.host.packed.convolution import PackedConv2d
from comfy_sear.host.packed.layers import Operations
from comfy_sear.host.packed.tensor import pack, repack
from support import DEVICE, GPU, assert_triton_ran, error, noise, ops, oracle_decode
from support.patching import DORA, LAYER, LORA, SHAPES, adapt, run, sample

TYPES = ["Q4_K", "Q6_K", "Q8_0", "IQ4_XS", "F16", "Q5_1", "IQ2_S", "BF16", "Q3_K", "TQ2_0"]


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    # The attention that the host picks for a CPU breaks the graph itself.
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", comfy.ldm.modules.attention.attention_pytorch)
    torch.compiler.reset()
    counters.clear()


@pytest.fixture(scope="module")
def mixed(module_folder):
    """More types than torch allows recompilations."""
    matrices = [name for name, shape in SHAPES.items() if len(shape) == 2 and shape[1] % 256 == 0]
    types = {name: TYPES[i % len(TYPES)] for i, name in enumerate(matrices)}
    return weights.write_gguf(module_folder("mixed") / "mixed.gguf", SHAPES, "Q4_K", other_types=types)


def test_one_graph_serves_mixed_types_and_any_patches_with_tuned_kernels(mixed):
    model = diffusion.load(str(mixed), Settings())
    for layer in list(model.model.sear_packed.layers.values())[::3]:
        layer.bias = None
    (compiled,) = TorchCompileModel.execute(model, "inductor" if GPU else "eager").args  # quick on a CPU
    first = sample(compiled)
    assert {op["key"].split()[0] for op in ops("linear")} >= set(TYPES)
    assert {op["source"] for op in ops()} == {"timed" if GPU else "only candidate"}
    if GPU:
        assert_triton_ran([op for op in ops() if "Q" in op["key"]])
    assert error(first, sample(model)) < 1e-5
    graphs = counters["stats"]["unique_graphs"]

    for loras, hooks in (
        ([weights.random_lora(SHAPES, rank=20)], None),
        ([LORA, DORA], None),
        ([], comfy.hooks.create_hook_lora(LORA, 1.0, 0)),
    ):
        result = sample(adapt(compiled, *loras), hooks=hooks)
        assert error(result, sample(adapt(model, *loras), hooks=hooks)) < 1e-5 < 1e-2 < error(result, first)
    assert torch.equal(sample(compiled), first)
    assert counters["stats"]["unique_graphs"] == graphs == 1 and not counters["graph_break"]


def test_layers_compiled_one_by_one_share_their_code_wherever_their_weights_are(mixed):
    model = diffusion.load(str(mixed), Settings())
    model.partially_load(DEVICE, model.model_size() // 2)
    layers = [layer for layer in model.model.sear_packed.layers.values() if layer.weight.shape == (256, 256)]
    twin = copy.copy(layers[0])
    twin._parameters = {**twin._parameters, "bias": None}
    assert len({layer.weight.params.type_name for layer in layers}) > 3
    call, x = torch.compile(lambda layer, x: layer(x) * 2, backend="eager", fullgraph=True), noise(3, 256)
    assert all(torch.equal(call(layer, x), layer(x) * 2) for layer in (*layers, twin))
    assert counters["stats"]["unique_graphs"] == 1


def test_a_packed_convolution_at_two_sizes(exact_float32):
    layer = Operations.Conv2d(32, 16, 3, stride=2, padding=1, bias=False)
    PackedConv2d.take_over(layer)
    rows = weights.random_packed("w", (18, 256), "Q8_0")
    layer.load_state_dict(
        {"weight": repack(pack(rows, "Q8_0", torch.float32, Settings()), rows, orig_shape=(16, 32, 3, 3))}
    )
    compiled, weight = torch.compile(layer, backend="aot_eager", fullgraph=True), oracle_decode(rows, "Q8_0")
    for x in (noise(1, 32, 9, 8), noise(1, 32, 12, 7)):
        assert error(compiled(x), F.conv2d(x.cpu(), weight.view(16, 32, 3, 3), stride=2, padding=1)) < 1e-5
    assert sum(op["calls"] for op in ops("decode")) == 2


def test_the_layers_op_and_a_packed_embedding(ours, our_clip):
    run(ours)
    layer, x = ours.get_model_object(LAYER), noise(2, 3, 1280)
    torch.library.opcheck(packed_layer, (x, layer._handle, (2, 3, 256), x.dtype))
    our_clip.load_model()
    table, ids = (
        our_clip.patcher.get_model_object("t5xxl.transformer.shared"),
        torch.tensor([[5, 32000]], device=DEVICE),
    )
    assert torch.equal(
        torch.compile(table, backend="eager", fullgraph=True)(ids, torch.float16), table(ids, torch.float16)
    )
