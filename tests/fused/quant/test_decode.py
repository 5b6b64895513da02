import pytest
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings
from comfy_sear.fused.linear import reference as linear_module
from comfy_sear.fused.quant import decode_triton
from comfy_sear.fused.quant.decode import decode
from comfy_sear.gguf import BLOCK_TYPES
from comfy_sear.ops import linear
from support import (
    BONSAI_TYPES,
    DEVICE,
    HALVES,
    assert_same,
    assert_triton_ran,
    awkward_blocks,
    error,
    noise,
    ops,
    oracle_decode,
)


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_equals_the_reference(name, dtype):
    kind = BLOCK_TYPES[name]
    for rows, k in ((1, 256), (13, 768)):  # less than a tile, and a ragged last one
        raw = awkward_blocks(kind, rows, k // kind.block_size)
        expected = decode(raw, name, torch.float32) if name in BONSAI_TYPES else oracle_decode(raw, name)
        assert_same(decode_triton.decode(raw.to(DEVICE), name, dtype), expected.to(dtype))
        assert_same(decode(raw.to(DEVICE), name, dtype), expected.to(dtype))


def test_triton_writes_nothing_past_the_end():
    kind, tile = BLOCK_TYPES["Q8_0"], decode_triton.TILE_UNITS
    raw, size = awkward_blocks(kind, 1, tile // 2 + 3).to(DEVICE), tile * 16 + 96
    out = torch.full((2 * tile * 16,), -7.0, device=DEVICE)
    reading = {"raw": raw, "table": None, "CHAINED": False, **decode_triton.reading("Q8_0")}
    decode_triton.decode_kernel[(2,)](out, size // 16, TILE=tile, TILE_BYTES=kind.nbytes(tile * 16), **reading)
    assert torch.equal(out[:size].cpu(), oracle_decode(raw, "Q8_0")[0]) and (out[size:] == -7).all()


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("with_extras", [False, True])
def test_linear_through_the_dispatcher(dtype, with_extras, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "" if with_extras and dtype == torch.float32 else "off")
    raw = random_packed("w", (40, 512), "Q4_K", DEVICE)
    x = noise(3, 2, 1024, dtype=dtype).transpose(0, 1)[..., ::2]
    extras = [noise(*shape, dtype=dtype, seed=1) / 8 if with_extras else None for shape in ((40,), (8, 512), (40, 8))]
    y = linear.run(Settings(backend="triton"), x, raw, "Q4_K", *extras)

    expected = x.double() @ oracle_decode(raw, "Q4_K").to(DEVICE).double().T
    if with_extras:
        bias, down, up = (extra.double() for extra in extras)
        expected += bias + x.double() @ down.T @ up.T
    assert y.dtype == dtype and y.is_contiguous()
    assert error(y, expected) < max(torch.finfo(dtype).eps, 1e-6)
    assert_triton_ran(ops())


def test_a_huge_matrix_is_decoded_in_row_chunks(monkeypatch):
    monkeypatch.setattr(linear_module, "SCRATCH_BYTES", 130 * 256 * 4)
    raw, x, bias, sizes = random_packed("w", (300, 256), "Q6_K", DEVICE), noise(5, 256), noise(300), []

    def watched(rows, *args):
        sizes.append(len(rows))
        return decode_triton.decode(rows, *args)

    y = linear_module.linear(watched, linear_module.Linear(x, raw, "Q6_K", bias))
    assert sizes == [128, 128, 44]
    assert error(y, x @ oracle_decode(raw, "Q6_K").to(DEVICE).T + bias) < 1e-6


@pytest.mark.gpu
def test_the_far_end_of_more_than_2_31_weights():
    raw = random_packed("w", (64, 8192), "Q8_0", DEVICE).repeat(4100, 1)
    raw[-1] = random_packed("last", (1, 8192), "Q8_0", DEVICE)[0]
    out = decode_triton.decode(raw, "Q8_0", torch.bfloat16)
    assert out.numel() > 2**31
    assert torch.equal(out[-70:], decode(raw[-70:], "Q8_0", torch.bfloat16))
