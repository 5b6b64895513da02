"""The tile rule, in the code that NVRTC emits for sm_90a. None of it needs a GPU."""

import re

import pytest
import torch

from comfy_sear.fused.conv import conv3d_cuda
from comfy_sear.fused.linear import gemm_cuda
from comfy_sear.fused.runtime import nvrtc
from comfy_sear.fused.wgmma.tiles import SHARED_BYTES, width_for
from support import slow

HALF, WIDTHS = torch.float16, range(16, 257, 16)


def conv_tile(n, inputs=96, taps=(3, 3)):
    return conv3d_cuda.layout_for(HALF, (n, inputs, 3, *taps), (1, n, 4, 480, 832), 132).tile


def doubled_tile(n):
    weight, out = (n + -n % 16, 192, 1, 3, 3), (1, n + -n % 16, 4, 480, 832)
    return conv3d_cuda.layout_for(torch.bfloat16, weight, out, 132, True).tile


def blank(m, n):
    return torch.empty((m, n), dtype=HALF, device="meta")


KERNELS = {
    "conv": ("conv/conv3d.cu", conv_tile, "sync.aligned.m64n{}k16.f32.f16.f16"),
    "doubled": ("conv/conv3d.cu", doubled_tile, "sync.aligned.m64n{}k16.f32.f16.f16"),
    "dense": (
        "linear/gemm.cu",
        lambda n: gemm_cuda.dense_tile(blank(1 << 20, n)),
        "sync.aligned.m64n{}k16.f32.f16.f16",
    ),
    "int8": ("linear/gemm.cu", lambda n: gemm_cuda.int8_tile(blank(1 << 20, n)), "sync.aligned.m64n{}k32.s32.s8.s8"),
    "sparse": (
        "linear/gemm.cu",
        lambda m: gemm_cuda.sparse_tile(blank(m, 4096)),
        "sp.sync.aligned.m64n{}k32.f32.f16.f16",
    ),
}
RULE = {**{width: width for width in WIDTHS}, 384: 192, 512: 256, 88: 96}


@pytest.mark.parametrize("columns", [slow(n, when=n not in (96, 112, 160, 176, 384, 512)) for n in RULE])
@pytest.mark.parametrize("name", KERNELS)
def test_a_tile_is_one_instruction(name, columns):
    source, tile_for, instruction = KERNELS[name]
    ptx = nvrtc.compiled(nvrtc.texts(source, tile_for(columns).header()), "PTX").decode()
    assert set(re.findall(r"wgmma\.mma_async\.(\S+)", ptx)) == {instruction.format(RULE[columns])}
    assert ".target sm_90a" in ptx and ".multicast::cluster" in ptx and ".local" not in ptx


def test_a_wider_tile_takes_its_widest_divisor_unless_that_is_narrow():
    table = {320: 160, 384: 192, 512: 256, 640: 160, 1024: 256, 13824: 256, 272: 144, 8: 16, 3080: 240}
    assert {columns: width_for(columns) for columns in table} == table


@pytest.mark.parametrize("width", WIDTHS)
def test_every_tile_has_a_pipeline_within_the_shared_memory(width):
    convs = [conv_tile(width, inputs, taps) for inputs in (8, 96, 512) for taps in ((1, 1), (3, 3), (1, 3))]
    for tile in (*convs, *(tile_for(width) for _, tile_for, _ in KERNELS.values())):
        assert tile.stages >= 3 and tile.shared_bytes(tile.stages) <= SHARED_BYTES
        # The stage that lets the copy engine overwrite a slot of rows is no earlier than the last that reads it.
        assert (tile.slots(tile.stages) - 1) * tile.taps[0] * tile.taps[1] + 1 >= tile.stages


def test_a_gemm_takes_another_width_where_that_fills_the_last_wave():
    assert [gemm_cuda.width_of(m, n, 132) for m, n in ((4608, 3072), (32760, 13824), (4608, 176))] == [224, 256, 176]


def test_a_binary_is_saved_beside_the_choices_and_a_damaged_one_is_compiled_again(tmp_path, monkeypatch):
    compiles, real = [], nvrtc.compiled
    monkeypatch.setattr(nvrtc, "compiled", lambda files: compiles.append(files) or real(files))
    code = nvrtc.binary("conv/filters.cu", "")
    (path,) = (tmp_path / "choices" / "cuda").iterdir()
    assert code.startswith(b"\x7fELF") and nvrtc.binary("conv/filters.cu", "") == code and len(compiles) == 1
    path.write_bytes(path.read_bytes()[:-9])
    assert nvrtc.binary("conv/filters.cu", "") == code == nvrtc.binary("conv/filters.cu", "") and len(compiles) == 2
    nvrtc.binary("conv/filters.cu", "// another tile")
    assert len(compiles) == 3


def test_a_folder_that_cannot_be_written_only_costs_the_compile(tmp_path):
    (tmp_path / "choices").write_text("a file")
    assert nvrtc.binary("conv/filters.cu", "").startswith(b"\x7fELF")


def test_a_fault_in_the_source_is_reported_with_its_line():
    with pytest.raises(nvrtc.CudaError, match=r"broken.cu\(2\)"):
        nvrtc.compiled({"broken.cu": "\nnonsense;"})
