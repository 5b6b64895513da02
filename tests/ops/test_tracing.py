import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from comfy_sear.dispatch import Settings
from comfy_sear.dispatch.entry import NAMESPACE
from support import GPU, assert_triton_ran, ops
from support.examples import DTYPE_OPS, MODULES, assert_its_kernels_ran, example, on_triton

TRITON = Settings(backend="triton")


@pytest.mark.parametrize("name", MODULES)
def test_the_custom_op_passes_opcheck(name, monkeypatch):
    """A new op fails here until it has an example."""
    monkeypatch.setenv("SEAR_TUNE", "off")
    _, args = example(name)
    kernels = GPU or name != "prism"  # checking its kernels takes the interpreter half a minute
    args = args if kernels else args._replace(rotation="torch", linear="torch")
    # opcheck copies each argument on its own, and takes a NaN left in scratch memory for a difference.
    args = [arg.clone().nan_to_num_() if isinstance(arg, torch.Tensor) else arg for arg in args]
    op = getattr(getattr(torch.ops, NAMESPACE), name).default
    results = torch.library.opcheck(
        op, (*args, *on_triton(name, monkeypatch)), test_utils=("test_schema", "test_faketensor")
    )
    if kernels:
        assert_its_kernels_ran(name)
    # The others do not depend on the kernel. Symbolic sizes take ten seconds an op, so CI checks fixed ones.
    others = ("test_autograd_registration", f"test_aot_dispatch_{'dynamic' if GPU else 'static'}")
    results |= torch.library.opcheck(op, (*args, *Settings(backend="torch")), test_utils=others)
    assert list(results.values()) == ["SUCCESS"] * 4


@pytest.mark.parametrize("name", DTYPE_OPS)
def test_compiled_code_selects_at_run_time_without_a_graph_break(name, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    torch.compiler.reset()
    (module, args), (_, again) = example(name), example(name)
    written = [i for i in module.OP.overwrites if args[i] is not None]

    def work(*args):
        out = module.run(TRITON, *args)
        out = [args[i] for i in written] if out is None else out
        return (sum(out) if isinstance(out, list) else out) * 2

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
