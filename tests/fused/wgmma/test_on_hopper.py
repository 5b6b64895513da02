"""The CUDA kernels against float64, at every width that is one instruction."""

import functools
import threading

import pytest
import torch

from comfy_sear.dispatch import graphs
from comfy_sear.fused.linear import gemm_cuda
from comfy_sear.fused.linear.dense import Dense
from comfy_sear.fused.runtime import nvrtc
from comfy_sear.fused.runtime.launch_triton import compile_together
from comfy_sear.fused.wgmma import launch
from support import DEVICE, error, wgmma

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


def expected(x, weight):
    return torch.nn.functional.gelu(x.double() @ weight.double().T, approximate="tanh")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("width", range(16, 257, 16))
@pytest.mark.parametrize("name", wgmma.KERNELS)
def test_each_width_on_ragged_sizes_between_guards(name, width):
    dtype = torch.bfloat16 if width % 48 else torch.float16
    for columns in (width, width - 8):
        wgmma.KERNELS[name](columns, dtype)


@pytest.mark.parametrize(
    "name, columns, more",
    [
        ("dense", 3080, {"m": 4613, "k": 1096}),
        ("swiglu", 3080, {"m": 4613, "k": 1096}),
        ("int8", 3080, {"m": 4613, "k": 1536}),
        ("sparse", 4613, {"n": 3080, "k": 1088}),
        ("conv", 96, {"c": 96, "size": (2, 133, 210)}),
        ("conv", 128, {"c": 128, "size": (2, 130, 258)}),
        ("conv", 384, {"c": 192, "size": (2, 62, 106)}),
        ("conv", 512, {"c": 128, "size": (2, 66, 66)}),
        ("conv", 320, {"c": 160, "size": (2, 10, 1202)}),
        ("conv", 160, {"c": 32, "size": (2, 1202, 10)}),
        ("doubled", 512, {"c": 128, "size": (1, 66, 66)}),
        ("doubled", 96, {"c": 192, "size": (2, 133, 110)}),
        ("doubled", 272, {"c": 64}),
    ],
)
def test_each_block_takes_several_tiles(name, columns, more):
    wgmma.KERNELS[name](columns, torch.bfloat16, **more)


def test_a_cuda_graph_replays_it_and_another_thread_can_start_it():
    x, weight, out = (wgmma.normal(96, 96, dtype=torch.float16) for _ in range(3))
    graph = graphs.capture(DEVICE, lambda: gemm_cuda.dense(Dense(out, x, weight)))
    gemm_cuda.dense(Dense(torch.empty_like(out), weight, x))
    x.neg_()
    graph.replay()
    assert error(out, expected(x, weight)) < 2.5e-4
    thread = threading.Thread(target=gemm_cuda.dense, args=[Dense(out, weight, weight)])
    thread.start()
    thread.join()
    assert error(out, expected(weight, weight)) < 2.5e-4


def test_a_kernel_that_is_compiled_ahead_is_launched_only_afterwards(monkeypatch):
    threads, binary = [], nvrtc.binary
    monkeypatch.setattr(nvrtc, "binary", lambda *args: threads.append(threading.current_thread()) or binary(*args))
    launch._kernel.cache_clear()
    x, weight = wgmma.normal(2, 96, 96, dtype=torch.float16)
    call = functools.partial(gemm_cuda.dense, Dense(out := torch.zeros_like(x), x, weight))
    compile_together([call, call])
    assert not out.any()
    call()
    assert error(out, expected(x, weight)) < 2.5e-4 and len(threads) == 1 and threading.main_thread() not in threads


def test_the_far_end_of_more_than_2_31_elements():
    x, weight = wgmma.normal(180_003, 64, dtype=torch.float16), wgmma.normal(12288, 64, dtype=torch.float16)
    gemm_cuda.dense(Dense(out := x.new_empty((len(x), len(weight))), x, weight))
    assert out.numel() > 2**31 and error(out[-200:], expected(x[-200:], weight)) < 2.5e-4
