"""Sear starts its linear kernels without Triton's front end, and must still tell apart all that it tells apart."""

import json
import types

import pytest
import torch

from comfy_sear.dispatch import Settings, gates
from comfy_sear.dispatch.environment import describe_device
from comfy_sear.fused.quant.decode import decode
from comfy_sear.ops import linear
from support import DEVICE, ROOT, error, noise, run_python
from support.layers import HALF, arguments, run

KEY_AFTER = """
import functools, gc, runpy, sys, threading, torch, triton, weakref
tools = runpy.run_path(sys.argv[1])
launched, threads = tools["compile_instead_of_launching"](86), []
triton.knobs.compilation.listener = lambda **_: threads.append(threading.current_thread())
raw, x = torch.empty(64, 144, dtype=torch.uint8), torch.empty(2, 256).half()
from comfy_sear.ops import linear
named = linear.OP.named
calls = [functools.partial(named(name).run, x, raw, "Q4_K", None, None, None) for name in sys.argv[2:]]
if len(calls) > 1:
    from comfy_sear.fused.transformer.activate_triton import activate_kernel
    broken, held = tools["launch_triton"].Launch(activate_kernel, BLOCK=3, GELU=False), torch.empty(16)
    calls_too = [lambda: 1 / 0, functools.partial(broken, (1, 1), held, held, None, 16, 16, 0, 16)]
    tools["launch_triton"].compile_together([*calls_too, *calls])
    assert triton.runtime._async_compile.active_mode.get() is None
    alive, held, calls_too = weakref.ref(held), None, None
    gc.collect()
    assert alive() is None, "a failed compile keeps its call's tensors"
for call in calls:
    call()
print([kernel.hash for kernel in launched if kernel.name == "gemm_kernel"])
print({thread is threading.main_thread() for thread in threads})
"""


def test_a_kernel_compiled_beside_others_has_the_same_cache_key_and_is_launched_once(tmp_path):
    runs = [
        run_python(tmp_path, "-c", KEY_AFTER, ROOT / "tests/support/compile_for.py", *earlier, "triton.fused_32")
        for earlier in ([], ["triton.decode+cublas"])
    ]
    assert runs[0].returncode == runs[1].returncode == 0, runs[1].stderr[-2000:]
    (alone, in_main_thread), (together, in_others) = (run.stdout.splitlines() for run in runs)
    assert alone == together != "[]" and (in_main_thread, in_others) == ("{True}", "{False}")


@pytest.mark.parametrize("own, lowered", [((9, 0), (8, 9)), ((8, 6), (8, 6))])
def test_the_portable_switch_leaves_only_a_geforce_cards_kernels(own, lowered, monkeypatch):
    sizes = {"shared_memory_per_block_optin": 227 << 10, "L2_cache_size": 1, "total_memory": 1}
    properties = types.SimpleNamespace(name="Card", multi_processor_count=1, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: own)

    def described(portable):
        monkeypatch.setenv("SEAR_PORTABLE", portable)
        card = describe_device.__wrapped__(torch.device("cuda", 0))
        return card, gates.admit(linear.OP, Settings(), arguments("Q4_K", 23, HALF), card).by_name

    (whole, everything), (card, left) = described(""), described("1")
    assert (card.capability, card.shared_memory) == (lowered, 99 << 10) and card.name != whole.name
    assert set(everything) - set(left) == ({"triton.fused_tma_32"} if own == (9, 0) else set())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemv", "fused_32", "gemv_int8"])
def test_calls_that_need_different_variants_get_them(name):
    """Sizes of 1 and multiples of 16, aligned pointers and absent arguments each compile to their own code."""
    for n, shift, with_bias in [(32, 0, True), (32, 1, True), (21, 0, True), (1, 0, True), (32, 0, False)]:
        raw = arguments("Q4_K", 3, HALF, n=n, k=512)[1]
        x = noise(3 * 512 + 1, dtype=HALF)[shift:][: 3 * 512].view(1, 3, 512)
        bias = noise(n + 1, dtype=HALF)[shift:][:n] if with_bias else torch.zeros(n, device=DEVICE)
        y = run(name, (x, raw, "Q4_K", bias if with_bias else None, None, None))
        assert error(y, x[0].double() @ decode(raw, "Q4_K", torch.float64).T + bias) < 2e-2


KEYS = """
import importlib, json, pathlib, sys, triton, comfy_sear.fused
from comfy_sear.fused.runtime.launch_triton import _hash_callees_first
root, kernels = pathlib.Path(comfy_sear.fused.__path__[0]), {}
for path in sorted(root.rglob("*_triton.py")):
    module = importlib.import_module(f"comfy_sear.fused.{path.parent.name}.{path.stem}")
    kernels |= {(path.stem, name): each for name, each in vars(module).items() if name.endswith("_kernel")}
order = list(kernels.values())
if sys.argv[1] == "as keys":
    order = list(dict.fromkeys(reversed(order)))
for kernel in order:
    _hash_callees_first(kernel)
print(json.dumps({".".join(name): kernel.cache_key for name, kernel in kernels.items()}))
"""


def test_a_cache_key_depends_neither_on_the_order_nor_on_the_kernel_having_been_hashed_before(tmp_path):
    """Or it is compiled again after a restart."""
    first, second = (json.loads(run_python(tmp_path, "-c", KEYS, how).stdout) for how in ("plain", "as keys"))
    assert first == second and len(first) > 30
