import functools

import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.gguf import BLOCK_TYPES, dequantize
from comfy_sear.gguf.types import quantizers
from comfy_sear.ops.quantize import OP, run
from support import DEVICE, assert_same, assert_triton_ran, error, ggml, noise, ops, oracle_decode, slow

every_type = pytest.mark.parametrize("name", quantizers.QUANTIZERS)


# Under the interpreter, one type for each path through the kernel.
PATHS = ("Q4_1", "Q4_K", "IQ4_XS")
both_ways = pytest.mark.parametrize(
    ("quantize", "name"),
    [
        slow(way, name, when=way == "triton" and name not in PATHS)
        for way in ("torch", "triton")
        for name in quantizers.QUANTIZERS
    ],
    indirect=["quantize"],
)


@pytest.fixture
def quantize(request):
    kernel = OP.named(request.param).run
    return functools.partial(quantizers.quantize_with, lambda x, *rest: kernel(x.contiguous(), *rest))


@pytest.fixture
def restored(quantize):
    return functools.partial(round_trip, quantize)


def round_trip(quantize, x, name, importance=None):
    return dequantize(quantize(x, name, importance), name, x.shape, torch.float32)


def ggmls(x, name):
    return ggml.dequantize(ggml.quantize(x.cpu(), name), name)


@both_ways
def test_gguf_py_and_ggml_decode_the_bytes_as_sear_does(name, quantize):
    x = noise(24, 512) * noise(24, 1, seed=1).exp() * noise(512, seed=2).mul(0.5).exp()
    raw = quantize(x, name)
    ours = dequantize(raw, name, x.shape, torch.float32).cpu()
    assert raw.dtype == torch.uint8 and raw.device == x.device
    assert_same(ours, oracle_decode(raw, name))
    assert_same(ours, ggml.dequantize(raw, name))
    assert error(ours, x) <= error(ggmls(x, name), x)


@both_ways
def test_zero_blocks_stay_zero_and_constant_ones_nearly_constant(name, restored):
    x = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.37, -7.3, 250.0], device=DEVICE)[:, None].repeat(1, 256)
    x[4, 32:64] = 0
    got = restored(x, name)
    assert not got[:2].any() and ((got - x).abs() <= 1e-3 * x.abs().amax(1, keepdim=True)).all()


@both_ways
@pytest.mark.parametrize("size", [1e4, -1e4, 3e5])
def test_a_huge_outlier_is_kept_and_leaves_the_other_blocks_alone(name, size, restored):
    x = noise(1, 512) / 50
    plain = restored(x, name)
    x[0, 7] = size
    got = restored(x, name)
    # Its 31 neighbours are the difference of two fp16 numbers of its size, each rounded by up to 2 ** -11.
    # The IQ types have no level at zero, and their nearest is 1 of 127.
    each = 1 / 127 if name.startswith("IQ") else 2**-10
    assert error(got, x) < 31**0.5 * each and torch.equal(got[:, 256:], plain[:, 256:])


@both_ways
@pytest.mark.parametrize("size", [1e-4, 1e-6, 1e-30])
def test_weights_whose_scale_is_below_the_normal_fp16_numbers(name, size, restored):
    x = noise(8, 256) * size
    assert error(restored(x, name), x) <= min(error(ggmls(x, name), x), 1)


@every_type
@pytest.mark.parametrize("value, words", [(float("nan"), "nan"), (float("-inf"), "inf"), (1e12, "1e\\+12")])
def test_a_weight_that_the_type_cannot_hold_is_an_error(name, value, words):
    x = noise(2, 256)
    x[1, 200] = value
    with pytest.raises(ValueError, match=f"a weight of {words} does not fit {name}"):
        quantizers.quantize(x, name)


@both_ways
def test_the_bytes_depend_on_the_values_alone(name, monkeypatch, quantize):
    x, importance = noise(2, 3, 768).bfloat16(), noise(768, seed=1).exp()
    expected, before = quantize(x.float(), name, importance), x.clone()
    monkeypatch.setattr(quantizers, "CHUNK_WEIGHTS", {"cpu": 512, "gpu": 512})
    strided = x.transpose(0, 2).contiguous().transpose(0, 2)
    assert torch.equal(quantize(strided, name, importance.cpu().double() * 4), expected) and torch.equal(x, before)
    assert expected.shape == (2, 3, BLOCK_TYPES[name].nbytes(768))
    assert quantizers.quantize(x[:0], name).shape[:2] == (0, 3)


@both_ways
def test_importance_moves_the_error_to_the_other_columns_but_loses_none(name, restored):
    x, importance = noise(32, 256), (torch.arange(256, device=DEVICE) % 8 == 0).float()
    importance[224:] = 0
    plain, weighted, kept = restored(x, name), restored(x, name, importance), importance > 0
    assert error(weighted[:, kept], x[:, kept]) < 0.8 * error(plain[:, kept], x[:, kept])
    assert error(weighted, x) < 3 * error(plain, x)
    assert torch.equal(restored(x, name, importance * 0), plain)


@pytest.mark.parametrize(
    "tensor, name, importance, message",
    [
        (torch.ones(256), "IQ2_XS", None, "cannot quantise to 'IQ2_XS'; the types are Q4_0"),
        (torch.ones(2, 128), "Q4_K", None, r"multiple of 256, got torch.float32 \[2, 128\]"),
        (torch.ones(32, dtype=torch.int8), "Q8_0", None, "rows of floats"),
        (torch.tensor(1.0), "Q8_0", None, "rows of floats"),
        (torch.ones(2, 32), "Q8_0", torch.ones(2), r"shape \[2\], and rows have 32"),
        (torch.ones(32), "Q8_0", -torch.ones(32), "not negative"),
        (torch.ones(32), "Q8_0", torch.full((32,), float("nan")), "finite"),
    ],
)
def test_arguments_that_do_not_fit(tensor, name, importance, message):
    with pytest.raises(ValueError, match=message):
        quantizers.quantize(tensor, name, importance)


@every_type
@pytest.mark.parametrize("weighted", [slow(False), True])
def test_the_kernel_is_chosen_and_loses_as_little_as_torch(name, weighted, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    x, columns = noise(7, 768) * noise(768, seed=2).mul(0.5).exp(), noise(768, seed=1).mul(weighted).exp()
    on_triton = functools.partial(quantizers.quantize_with, functools.partial(run, Settings(backend="triton")))
    errors = [
        ((round_trip(each, x, name, columns) - x).square() * columns).sum() for each in (on_triton, quantizers.quantize)
    ]
    assert_triton_ran(ops())
    assert errors[0] < 1.005 * errors[1]
