import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.backends.eager.rope import apply_rope1, apply_rope_split_half1

from comfy_sear.dispatch import policy
from comfy_sear.dispatch.backends import KITCHEN
from comfy_sear.fused import kitchen
from comfy_sear.fused.transformer import rms_rope, rms_rope_triton
from comfy_sear.fused.transformer.rms_rope import RmsRope
from comfy_sear.ops.rms_rope import OP
from support import DEVICE, HALVES, error, noise

PATHS = {"torch": rms_rope.rms_rope_, "triton": rms_rope_triton.rms_rope_}


def expected(call, x, scale):
    rows = x.double().flatten(2) if call.across_heads else x.double()
    x = F.rms_norm(rows, rows.shape[-1:], None if scale is None else scale.double(), call.eps).view(x.shape)
    if call.table is None:
        return x
    width, rotate = 2 * call.table.shape[3], apply_rope1 if call.interleaved else apply_rope_split_half1
    return torch.cat([rotate(x[..., :width], call.table.double()), x[..., width:]], dim=-1)


# Batch, heads and their size; the table's batch, heads and pairs; and options.
CASES = {
    "H3": ((2, 3, 64), (1, 1, 24), ()),
    "many heads": ((2, 35, 64), (2, 1, 32), ()),
    "mostly unrotated": ((1, 2, 128), (1, 1, 8), ("scaled",)),
    "odd": ((1, 1, 10), (1, 1, 3), ()),
    "Flux": ((2, 24, 128), (1, 1, 64), ("scaled", "interleaved", "float32 table")),
    "interleaved in part": ((1, 3, 40), (1, 1, 12), ("interleaved",)),
    "Wan": ((2, 12, 128), (1, 1, 64), ("scaled", "interleaved", "across", "float32 table")),
    "LTX": ((2, 5, 64), (2, 5, 32), ("scaled", "interleaved", "across", "alone")),
    "LTX 2": ((1, 4, 128), (1, 4, 64), ("scaled", "across", "alone")),
    "Krea 2": ((1, 3, 128), (1, 1, 64), ("scaled", "interleaved", "alone", "float32 scale")),
    "norm alone": ((1, 3, 96), None, ("scaled",)),
}


def make(case, dtype):
    (batch, heads, d), table, options = CASES[case]
    qkv = noise(batch, 5, heads, 3, d, dtype=dtype) * torch.linspace(10, 30, heads).to(DEVICE, dtype)[:, None, None]
    # Any matrices, not only rotations: a swapped or transposed entry must show.
    table = table and noise(table[0], 5, *table[1:], 2, 2, seed=1).to(
        torch.float32 if "float32 table" in options else dtype
    )
    q, k = qkv[..., 0, :], None if "alone" in options else qkv[..., 1, :]
    width = heads * d if "across" in options else d
    scales = [
        noise(width, dtype=torch.float32 if "float32 scale" in options else dtype, seed=i)
        if "scaled" in options and x is not None
        else None
        for i, x in enumerate((q, k), 2)
    ]
    return qkv, RmsRope(q, k, table, *scales, 1e-5, "across" in options, "interleaved" in options)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("case", CASES)
def test_in_place_on_views_of_a_fused_qkv(path, dtype, case):
    qkv, call = make(case, dtype)
    before, wanted = qkv.clone(), [expected(call, *part) for part in call.parts()]
    PATHS[path](call)
    for (x, _), reference in zip(call.parts(), wanted, strict=True):
        assert error(x, reference) < max(torch.finfo(dtype).eps / 2, 1e-6)
    assert torch.equal(qkv[..., len(wanted) :, :], before[..., len(wanted) :, :])


@pytest.mark.parametrize("case", CASES)
def test_the_sampled_reference_is_the_same_function(case):
    _, call = make(case, torch.float32)
    probe = OP.probe(call)
    assert policy.measure(probe.sample(*(expected(call, *part) for part in call.parts())), probe.reference).l2 < 1e-12


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["Wan", "LTX", "LTX 2"])
def test_kitchens_rope_serves_norms_across_heads(case):
    if problem := KITCHEN.problem("apply_rope1"):
        pytest.skip(problem.reason)
    _, call = make(case, torch.bfloat16)
    wanted = expected(call, call.q, call.q_scale)
    kitchen.norm_then_rope_(call)
    assert error(call.q, wanted) < torch.finfo(torch.bfloat16).eps / 2


@pytest.mark.gpu
def test_the_far_end_of_more_than_2_31_elements():
    qkv = torch.randn((1, 360_000, 32, 3, 64), dtype=torch.float16, device=DEVICE)
    table = torch.randn((1, 360_000, 1, 24, 2, 2), dtype=torch.float16, device=DEVICE)
    call = RmsRope(qkv[..., 0, :], qkv[..., 1, :], table)
    reference = expected(call._replace(table=table[:, -4:]), call.k[:, -4:], None)
    rms_rope_triton.rms_rope_(call)
    assert qkv.numel() > 2**31 and error(call.k[:, -4:], reference) < 5e-4
