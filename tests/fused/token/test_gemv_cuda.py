"""The CUDA kernel for one token."""

import re

import pytest
import torch

from comfy_sear.dispatch import Settings, graphs
from comfy_sear.fused.quant.decode import decode
from comfy_sear.fused.runtime import nvrtc
from comfy_sear.fused.token.feed import fed
from comfy_sear.fused.token.gemv_tiles import STRIPS, divide
from comfy_sear.gguf.types.blocks import BLOCK_TYPES
from comfy_sear.ops import project
from support import DEVICE, awkward_blocks, error, ops
from support.examples import MAKE

NAMES = {"Q4_K": "cuda.gemv_int8", "PTQ1_0": "cuda.ternary_int8"}
BOUND = 1e-4  # two digits round x to one part in 32512 of each group's largest value


def product(call):
    y = fed(call.feed, torch.float64) @ decode(call.raw, call.type_name, torch.float64).T
    return y if call.bias is None else y + call.bias


@pytest.mark.parametrize("type_name", NAMES)
def test_it_compiles_to_int8_tensor_core_code_that_fetches_before_it_waits(type_name):
    tile, _ = divide(type_name, 5120, 6144, 132, parts=3)
    ptx = nvrtc.compiled(nvrtc.texts("token/gemv.cu", tile.header()), "PTX").decode()
    assert set(re.findall(r"mma\.sync\S+", ptx)) == {"mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32"}
    ahead = ptx.partition("griddepcontrol.wait")[0]
    assert "cp.async" in ahead and "ld.global" not in ahead


@pytest.mark.parametrize("type_name", NAMES)
@pytest.mark.parametrize("processors", [78, 114, 132])
def test_every_layer_is_divided_within_a_blocks_threads_and_shared_memory(type_name, processors):
    for n in (1, 17, 1024, 5120, 34816, 262144):
        for k in range(512, 65537, 512):
            tile, rows = divide(type_name, n, k, processors)
            assert 0 < rows <= min(tile.rows, 32 * tile.warps) and tile.across <= k // STRIPS[type_name][0]
            assert 0 < tile.depth <= 32 and tile.shared_bytes <= 227 << 10


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("type_name", NAMES)
@pytest.mark.parametrize(
    "n, k, options",
    [
        (1, 512, {}),
        (4099, 1536, {"gate": True, "bias": True}),
        (5120, 17408, {"gate": True, "add": True}),
        (34817, 5120, {"run": 5120, "add": True, "bias": True}),
        (348_161, 1024, {}),
    ],
)
def test_it_gives_float64s_product_and_writes_nothing_else(type_name, n, k, options):
    call = project.sized(MAKE, type_name, n, k, **options)
    padded = torch.nn.functional.pad(call.out, (64, 64), value=7)
    out = padded[:, 64:-64]
    project.OP.named(NAMES[type_name]).run(*call._replace(out=out))
    update, expected = out.double() - (call.out if call.add else 0), product(call)
    assert error(update, expected) < BOUND and (update - expected).abs().max() < 10 * BOUND * expected.abs().max()
    assert (padded[:, :64] == 7).all() and (padded[:, -64:] == 7).all()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("type_name", NAMES)
@pytest.mark.parametrize("heights", [(4096, 1024, 1021), (8, 8, 1), (12296, 12288)])
def test_a_matrix_in_parts_gives_the_bits_of_the_whole(type_name, heights):
    whole, kernel = project.sized(MAKE, type_name, sum(heights), 1024, run=1024), project.OP.named(NAMES[type_name])
    parts = dict(zip(("raw", "second", "third"), map(torch.clone, whole.raw.split(heights)), strict=False))
    kernel.run(*whole._replace(out=(out := whole.out.clone()), **parts))
    kernel.run(*whole)
    assert torch.equal(out, whole.out)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("type_name", NAMES)
def test_it_takes_any_bytes_and_scales(type_name):
    kind = BLOCK_TYPES[type_name]
    call = project.sized(MAKE, type_name, 40, 1024)
    call = call._replace(raw=awkward_blocks(kind, 40, 1024 // kind.block_size).to(DEVICE))
    project.OP.named(NAMES[type_name]).run(*call)
    sizes = decode(call.raw, type_name, torch.float64).norm(dim=1) * call.x.std()
    assert ((call.out - product(call)).abs() <= BOUND * sizes).all()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("type_name", NAMES)
def test_it_does_not_hide_a_value_that_is_not_finite(type_name):
    call = project.sized(MAKE, type_name, 20, 1024)
    call.out.zero_()
    call.x[0, 700] = torch.nan
    project.OP.named(NAMES[type_name]).run(*call)
    assert not call.out.isfinite().any()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("type_name", NAMES)
def test_layers_that_overlap_in_a_graph_give_the_bits_of_those_that_wait(type_name):
    """Each reads the result of the one before, and overwrites its digits."""
    call, kernel = project.sized(MAKE, type_name, 4096, 4096, run=4096, add=True), project.OP.named(NAMES[type_name])
    call, start = call._replace(x=call.out), call.out.clone()

    def layers(between):
        call.out.copy_(start)
        for _ in range(40):
            kernel.run(*call)
            between()

    layers(torch.cuda.synchronize)
    expected, graph = call.out.clone(), graphs.capture(call.out.device, lambda: layers(lambda: None), None)
    assert expected.isfinite().all() and not torch.equal(expected, start)
    for _ in range(50):
        graph.replay()
        assert torch.equal(call.out, expected)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("type_name", NAMES)
def test_the_dispatcher_runs_it_only_under_fast_and_on_whole_strips(type_name):
    for precision, k in (("fast", 1024), ("strict", 1024), ("fast", 1280)):
        project.run(Settings(precision, "cuda"), *project.sized(MAKE, type_name, 64, k))
    ran = {(op["precision"], op["key"].split(",")[0]) for op in ops() if op["chosen"] == NAMES[type_name]}
    assert ran == {("fast", f"{type_name} 64x{k}") for k in (1024, 1280) if k % STRIPS[type_name][0] == 0}
