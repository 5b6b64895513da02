"""The patch op, against gguf-py's weights and the formulas written out in float64."""

import pytest
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings
from comfy_sear.fused.quant.decode import decode
from comfy_sear.gguf import BLOCK_TYPES
from comfy_sear.ops import patch
from support import BONSAI_TYPES, DEVICE, HALVES, assert_triton_ran, error, noise, ops, oracle_decode
from support.examples import MAKE

KINDS = ["LoHa", "LoKr", "DoRA"]
GUARD = 3


def expected(call):
    wide = call._replace(
        **{k: v.cpu().double() for k, v in call._asdict().items() if k != "raw" and torch.is_tensor(v)}
    )
    raw, name = call.raw.cpu(), call.type_name
    weight = (decode(raw, name, torch.float32) if name in BONSAI_TYPES else oracle_decode(raw, name)).double()
    change = torch.zeros_like(weight) if call.left is None else wide.left @ wide.right
    if call.second_left is not None:
        change = change * (wide.second_left @ wide.second_right)
    if call.outer is not None:
        change = torch.kron(wide.outer, wide.inner)
    changed = (weight + call.alpha * change) * (1 if call.ratio is None else wide.ratio)
    return torch.lerp(weight, changed, call.strength) + (0 if call.up is None else wide.up @ wide.down)


def assert_rounded_once(call, backend):
    n, k = call.out.shape
    room = MAKE.unwritten(n + 2 * GUARD, k, dtype=call.out.dtype)
    patch.OP.named(backend).kernel(call._replace(out=room[GUARD:-GUARD]))
    reference = expected(call)
    assert error(room[GUARD:-GUARD].cpu(), reference) < 1.02 * error(reference.to(room.dtype), reference) + 3e-7
    assert room[:GUARD].isnan().all() and room[-GUARD:].isnan().all()


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_rounded_once(kind, dtype, backend):
    call = patch.example(MAKE, dtype, kind)
    assert_rounded_once(call, backend)
    assert_rounded_once(call._replace(ratio=None, down=None, up=None, strength=-1.5), backend)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("blocks", [(1, 1), (3, 3), (33, 96), (66, 768)])
def test_blocks_of_a_lokr_need_not_follow_the_tiles(blocks, backend):
    call = patch.example(MAKE, torch.float16, "LoKr", 66, 768)
    inner = noise(66 // blocks[0], 768 // blocks[1], dtype=torch.float16, seed=4)
    assert_rounded_once(call._replace(outer=noise(*blocks), inner=inner), backend)


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q8_0", "Q6_K", "IQ4_XS"])
def test_other_types_and_rows_with_no_change(type_name):
    call = patch.example(MAKE, torch.float16, "LoKr", 6)
    call = call._replace(raw=random_packed("w", (6, 256), type_name, DEVICE), type_name=type_name)
    assert_rounded_once(call, "triton")
    assert_rounded_once(call._replace(ratio=None, outer=None, inner=None), "triton")


def test_the_baseline_works_in_chunks_and_ignores_autocast(monkeypatch):
    monkeypatch.setattr("comfy_sear.fused.quant.patch.CHUNK_WEIGHTS", 9 * 256)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        for kind in KINDS:
            assert_rounded_once(patch.example(MAKE, torch.float32, kind), "torch")


@pytest.mark.parametrize(
    "wrong",
    [{"right": None}, {"ratio": MAKE.noise(3, 1)}, {"outer": MAKE.noise(2, 2), "inner": MAKE.noise(35, 128)}],
    ids=["one factor", "a short ratio", "two changes"],
)
def test_arguments_that_do_not_fit_never_reach_a_kernel(wrong):
    with pytest.raises(ValueError, match=r"needs two|must be"):
        patch.run(Settings(), *patch.example(MAKE)._replace(**wrong))


@pytest.mark.gpu
@pytest.mark.parametrize("type_name", BLOCK_TYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_is_chosen_at_a_real_size(kind, type_name):
    call = patch.example(MAKE, torch.bfloat16, kind, 3072, 3072)
    call = call._replace(raw=random_packed("w", (3072, 3072), type_name, DEVICE), type_name=type_name)
    patch.run(Settings(), *call)
    assert_triton_ran(ops("patch"))
    assert_rounded_once(call, "triton")
