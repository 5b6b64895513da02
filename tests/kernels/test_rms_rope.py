import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.backends.eager.rope import apply_rope_split_half1

from comfy_sear.fused import rms_rope, rms_rope_triton
from support import DEVICE, HALVES, error, noise

PATHS = {"torch": rms_rope.rms_rope_, "triton": rms_rope_triton.rms_rope_}


def expected(x, table):
    x, width = F.rms_norm(x.double(), x.shape[-1:], eps=1e-5), 2 * table.shape[3]
    return torch.cat([apply_rope_split_half1(x[..., :width], table.double()), x[..., width:]], dim=-1)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(
    "batch, table_batch, heads, d, pairs", [(2, 1, 3, 64, 24), (2, 2, 35, 64, 32), (1, 1, 2, 128, 8), (1, 1, 1, 10, 3)]
)
def test_in_place_on_views_of_a_fused_qkv(path, dtype, batch, table_batch, heads, d, pairs):
    qkv = noise(batch, 5, heads, 3, d, dtype=dtype) * 30
    # Any matrices, not only rotations: a swapped or transposed entry must show.
    before, table = qkv.clone(), noise(table_batch, 5, 1, pairs, 2, 2, dtype=dtype, seed=1)
    PATHS[path](qkv[..., 0, :], qkv[..., 1, :], table, 1e-5)
    for part in (0, 1):
        assert error(qkv[..., part, :], expected(before[..., part, :], table)) < max(torch.finfo(dtype).eps / 2, 1e-6)
    assert torch.equal(qkv[..., 2, :], before[..., 2, :])


@pytest.mark.gpu
def test_the_far_end_of_more_than_2_31_elements():
    qkv = torch.randn((1, 360_000, 32, 3, 64), dtype=torch.float16, device=DEVICE)
    table = torch.randn((1, 360_000, 1, 24, 2, 2), dtype=torch.float16, device=DEVICE)
    before = qkv[:, -4:].clone()
    rms_rope_triton.rms_rope_(qkv[..., 0, :], qkv[..., 1, :], table, 1e-5)
    assert qkv.numel() > 2**31
    assert error(qkv[:, -4:, :, 1], expected(before[..., 1, :], table[:, -4:])) < 5e-4
