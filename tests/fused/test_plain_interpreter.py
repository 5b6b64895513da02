"""The other tests run on an interpreter that support/fast_interpreter.py has patched, which could hide a fault."""

import json
import re

import pytest

from support import ROOT, run_python

EACH_KERNEL = """
import dataclasses, json, sys
sys.path.insert(0, sys.argv[1])
import torch
from comfy_sear.dispatch import DISPATCHER, Settings, gates
from comfy_sear.fused.attention import wide_triton
from comfy_sear.fused.linear import int8_triton, sparse_triton
from comfy_sear.fused.linear.int8_balance import balanced, neutral
from comfy_sear.fused.linear.int8_balance_triton import balance_
from comfy_sear.fused.linear.int8_inputs import AddNorm
from comfy_sear.fused.runtime.launch_triton import Launch
from comfy_sear.ops import attention, conv3d, linear, project
from support import fast_interpreter, int8, ops
from support.examples import MAKE, MODULES, example
from support.layers import arguments

assert not fast_interpreter.install()
launch, launched = Launch.__call__, set()

def noting(self, *args):
    launched.add(f"{self._kernel.fn.__module__.rpartition('.')[2]}.{self._kernel.fn.__name__}")
    launch(self, *args)

def check(op, call, name=None):
    DISPATCHER.forget()
    candidates = (gates.at_any_size(op.named(name)),) if name else op.candidates
    DISPATCHER.call(dataclasses.replace(op, candidates=candidates), Settings("fast", "triton"), call)
    (choice,) = ops(op.name)
    assert choice["chosen"].startswith("triton"), choice
    assert not [each for each in choice["candidates"] if each["status"] in ("wrong", "raised")], choice

Launch.__call__ = noting
for name in MODULES.keys() - {"linear", "conv3d", "prism", "attention", "dense"}:
    check(MODULES[name].OP, example(name)[1])
for name in ("triton.fp8", "triton.fp16"):
    check(attention.OP, attention.example(MAKE).cut(slice(1)), name)
check(attention.OP, attention.Attention(*MAKE.noise(3, 1, 70, 1, 64, dtype=torch.float16), None, 0.125), "triton.flash")
check(project.OP, project.sized(MAKE, "PTQ1_0", 4, 128))
check(project.OP, project.sized(MAKE, "BF16", 4, 128, run=128), "triton.rows")
x, weight = (MAKE.noise(*shape, dtype=torch.float16) for shape in ((1, 32, 1, 4, 5), (16, 32, 1, 3, 3)))
check(conv3d.OP, conv3d.Conv(x, weight), "triton.gather_k32")
call = conv3d.Conv(x.float(), weight.float(), doubled=True)
out, expected = (conv3d.OP.named(name).kernel(call) for name in ("triton.doubled", "torch"))
assert (out - expected).norm() < 2.2e-4 * expected.norm()
for name, k in {"gemv_int8": 256, "fused_32": 2048, "merge+cublas": 128}.items():
    check(linear.OP, arguments("Q8_0", 3, torch.float16, n=8, k=k, rank=8), f"triton.{name}")
x, row = MAKE.noise(1, 2, 256), MAKE.noise(1, 1, 256)
given, balance, readings = AddNorm(x, x, row, row, row), neutral(256, x.device), torch.zeros(2, 2)
codes, expected = (each.quantize_input(given, balance)[0] for each in (int8_triton, int8))
assert (codes.values.int() - expected.values).abs().max() <= 1
for own, each in zip(readings, (int8_triton, int8)):
    each.read_noise(own, x[0], codes)
torch.testing.assert_close(*readings)
balance_(table := balance.clone(), x[0], squares := row.flatten().square())
torch.testing.assert_close(table, balanced(x[0], squares))
q, k, v = MAKE.noise(3, 1, 5, 1, 32, dtype=torch.float16)
call = attention.Attention(q, k, v, None, 0.2)
torch.testing.assert_close(wide_triton.attention(call), attention.OP.baseline.kernel(call), atol=3e-3, rtol=0)
pairs = MAKE.noise(16, 16, 2, dtype=torch.float16)
pruned = torch.nn.functional.pad(pairs, (1, 1)).flatten(1)
assert torch.equal(sparse_triton.compress(pruned.view(torch.uint8), "F16", torch.float16)[0], pairs.flatten(1))
print(json.dumps(list(launched)))
"""


@pytest.mark.cpu
def test_every_kernel_passes_its_ops_check_on_tritons_own_interpreter(tmp_path):
    switches = {"TRITON_INTERPRET": "1", "SEAR_PLAIN_INTERPRETER": "1", "SEAR_TUNE": "off"}
    done = run_python(tmp_path, "-c", EACH_KERNEL, ROOT / "tests", **switches)
    assert done.returncode == 0, done.stderr[-3000:]
    assert set(json.loads(done.stdout)) == {
        f"{path.stem}.{name}"
        for path in (ROOT / "fused").rglob("*_triton.py")
        for name in re.findall(r"^def (\w+_kernel)\(", path.read_text(encoding="utf-8"), re.MULTILINE)
    }
