import importlib
import pkgutil

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from comfy_sear import ops as all_ops
from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings
from comfy_sear.dispatch.entry import NAMESPACE
from comfy_sear.ops import prism
from support import DEVICE, GPU, assert_triton_ran, noise, ops
from support.calls import NAMES, example
from support.token_calls import (
    append_call,
    attend_call,
    delta_call,
    feed_call,
    projection,
    sample_call,
    unwritten,
    whole,
)

TRITON = Settings(backend="triton")


def token_example(name):
    if name == "look_up":
        return unwritten(1, 256), whole(3), random_packed("w", (5, 256), "Q4_K", DEVICE), "Q4_K"
    if name == "prism":
        call = projection("PTQ1_0", 8, 128, block=64, add=True)
        return *call, *(prism.Path("triton", "triton.ternary") if GPU else prism.Path("torch", "torch"))
    return {
        "append": lambda: append_call(2, 2, 1, 32, 16, capacity=6),
        "attend": lambda: attend_call(2, 1, 32, 5),
        "delta": lambda: delta_call(2, 1, 2, 32),
        "feed": lambda: feed_call(2, 128, run=128, gate=True, block=64),
        "project": lambda: projection("Q4_K", 8, 256, bias=True, add=True, run=256),
        "sample": lambda: sample_call(noise(300)),
    }[name]()


def op_modules():
    found = pkgutil.iter_modules(all_ops.__path__, f"{all_ops.__name__}.")
    return [module for info in found if hasattr(module := importlib.import_module(info.name), "OP")]


@pytest.mark.parametrize("name", [module.OP.name for module in op_modules()])
def test_the_custom_op_passes_opcheck(name, monkeypatch):
    """A new op fails here until it has an example."""
    monkeypatch.setenv("SEAR_TUNE", "off")
    args = example(name)[1] if name in NAMES else token_example(name)
    # opcheck copies each argument on its own, and takes a NaN left in scratch memory for a difference.
    args = [arg.clone().nan_to_num_() if isinstance(arg, torch.Tensor) else arg for arg in args]
    op = getattr(getattr(torch.ops, NAMESPACE), name).default
    results = torch.library.opcheck(op, (*args, *TRITON), test_utils=("test_schema", "test_faketensor"))
    if GPU or name != "prism":  # checking its kernels takes the interpreter half a minute
        assert_triton_ran(ops())
    # The others do not depend on the kernel. Symbolic sizes take ten seconds an op, so CI checks fixed ones.
    others = ("test_autograd_registration", f"test_aot_dispatch_{'dynamic' if GPU else 'static'}")
    results |= torch.library.opcheck(op, (*args, *Settings(backend="torch")), test_utils=others)
    assert list(results.values()) == ["SUCCESS"] * 4


@pytest.mark.parametrize("name", NAMES)
def test_compiled_code_selects_at_run_time_without_a_graph_break(name, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    torch.compiler.reset()
    (module, args), (_, again) = example(name), example(name)

    def work(*args):
        out = module.run(TRITON, *args)
        return (args[0] + args[1] if out is None else sum(out) if isinstance(out, list) else out) * 2

    compiled = torch.compile(work, backend="aot_eager", fullgraph=True)(*args)
    assert_triton_ran(ops())
    assert torch.equal(compiled, work(*again))


def test_fake_tensors_reach_no_kernel():
    module, args = example("conv3d")
    with FakeTensorMode() as mode:
        out = module.run(TRITON, *[mode.from_tensor(arg) if isinstance(arg, torch.Tensor) else arg for arg in args])
    assert out.shape == args[3].shape and out.stride() == args[3].stride() and not ops()


def test_tracing_records_the_op_and_tunes_nothing(tmp_path):
    module, (raw, *rest) = example("decode")
    graph = make_fx(lambda raw: module.run(TRITON, raw, *rest))(raw)
    assert f"{NAMESPACE}.decode" in graph.code
    assert [op["source"] for op in ops()] == ["undecided"] and not (tmp_path / "choices").exists()
    graph(raw)
    assert_triton_ran(ops())


def test_gradients_flow_through_the_torch_path():
    module, (x, *rest) = example("linear", torch.float32)
    module.run(TRITON, x.requires_grad_(), *rest).sum().backward()
    assert x.grad.any() and ops()[0]["chosen"] == "torch"


@pytest.mark.gpu
def test_a_real_capture_uses_the_torch_path_or_the_known_kernel():
    module, args = example("norm_pad")
    module.OP.baseline.run(*args)
    for expected in ("torch", "triton"):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = module.run(TRITON, *args)
        assert ops()[0]["chosen"] == expected
        graph.replay()
        eager = module.run(TRITON, *args)
    assert torch.equal(captured, eager)
