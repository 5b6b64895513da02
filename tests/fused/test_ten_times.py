"""Kernels at ten times their usual size, checked at the far end. The others have such a test in their own file."""

import pytest
import torch

from comfy_sear.dispatch import policy
from comfy_sear.fused.attention.arguments import Attention
from comfy_sear.fused.linear.int8_balance import balanced, neutral
from comfy_sear.fused.linear.int8_balance_triton import balance_
from comfy_sear.fused.linear.int8_inputs import Activated, AddNorm
from comfy_sear.fused.linear.int8_triton import quantize_input, read_noise
from comfy_sear.fused.quant.decode import decode
from comfy_sear.fused.token.feed import fed
from comfy_sear.fused.transformer.gated_add import GatedAdd
from comfy_sear.ops import attention, gated_add, patch, project, quantize
from support import DEVICE, error, int8, wgmma
from support.attention import exact
from support.examples import MAKE

pytestmark = pytest.mark.gpu
HALF = torch.float16
CLIP = 1, 420_000, 5120  # more than 2^31 values


def normal(*shape, dtype=HALF):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    "name, tokens, heads, d",
    [
        pytest.param("triton.flash", 40_961, 10, 64, marks=pytest.mark.hopper),
        ("triton.softmax+cublas", 163_841, 1, 512),
    ],
)
def test_exact_attention(name, tokens, heads, d):
    call = Attention(*normal(3, 1, tokens, heads, d), None, d**-0.5)
    end = call._replace(q=call.q[:, -16:])
    ours, torchs = attention.OP.named(name).kernel(call)[:, -16:], attention.OP.baseline.kernel(end)
    assert policy.violation(*(policy.measure(y, exact(end)) for y in (ours, torchs)), None) is None


def test_gated_add():
    stream, gate = normal(*CLIP), normal(1, 1, CLIP[2])
    expected = stream[:, -2:].double() * (1 + gate.double())
    gated_add.OP.named("triton").kernel(GatedAdd(stream, None, stream, gate))
    assert error(stream[:, -2:], expected) < 5e-4


@pytest.mark.parametrize(
    "given", [lambda x: Activated(x, x, "silu"), lambda x: AddNorm(x)], ids=["activated", "normed"]
)
def test_the_input_of_an_int8_layer_and_its_readings(given):
    x, balance = normal(*CLIP), neutral(CLIP[2], DEVICE)
    (codes, _), (end, _) = quantize_input(given(x), balance), quantize_input(given(x[:, -16:]), balance)
    assert torch.equal(codes.values[-16:], end.values) and torch.equal(codes.terms[:2, -16:], end.terms[:2])
    ours, emulated = torch.zeros(2, 1 << 12, device=DEVICE)
    read_noise(ours, x[0], codes), int8.read_noise(emulated, x[0], codes)
    torch.testing.assert_close(ours, emulated, rtol=1e-4, atol=0)


def test_the_balance():
    rows, squares = normal(128, 153_600, dtype=torch.float32) + 1, normal(153_600, dtype=torch.float32).exp()
    balance_(table := neutral(len(squares), DEVICE).clone(), rows, squares)
    torch.testing.assert_close(table, balanced(rows, squares))


@pytest.mark.hopper
@pytest.mark.parametrize("m, n", [(46_081, 1288), (461, 122_888)], ids=["tokens", "rows"])
def test_a_sparse_layer(m, n):
    wgmma.sparse(m, HALF, n, 3072)


@pytest.mark.hopper
def test_swiglu():
    wgmma.swiglu(1288, HALF, 71_881, 2048)


@pytest.mark.parametrize("kind", ["LoHa", "LoKr", "DoRA"])
def test_a_patch(kind):
    call = patch.example(MAKE, HALF, kind, 122_880, 3072)
    torchs = call._replace(out=torch.empty_like(call.out, dtype=torch.float32))
    patch.OP.named("triton").kernel(call), patch.OP.baseline.kernel(torchs)
    assert error(call.out[-64:], torchs.out[-64:]) < 3e-4


def test_quantising():
    values, columns, kernel = normal(122_881, 3072), torch.ones(3072, device=DEVICE), quantize.OP.named("triton").kernel
    whole, end = (kernel(quantize.Quantize(rows, columns, "Q4_K")) for rows in (values, values[-4:]))
    assert torch.equal(whole[-4:], end) and error(decode(end, "Q4_K", torch.float32), values[-4:]) < 0.08


def test_a_routers_rows():
    call = project.sized(MAKE, "BF16", project.MOST_PLAIN_ROWS, 51_200, run=51_200)
    project.OP.named("triton.rows").kernel(call)
    assert error(call.out, fed(call.feed, torch.float64) @ decode(call.raw, "BF16", torch.float64).T) < 1e-5
