"""The rotation against its makers' vectors, and the fused decode candidates against the baseline."""

import hashlib
import json

import numpy as np
import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.fused.token.feed import Feed
from comfy_sear.ops import feed, prism, project
from support import DEVICE, GPU, HALVES, ROOT, assert_same, assert_triton_ran, ops, verdicts
from support.examples import MAKE

VECTORS = ROOT.parent / "shared/vectors/prism.json"
BACKEND = "auto" if GPU else "triton"


def vectors():
    if not VECTORS.exists():
        pytest.skip("the third-party vectors are not beside the checkout")
    return json.loads(VECTORS.read_text())


def from_hex(text, dtype):
    return torch.from_numpy(np.frombuffer(bytes.fromhex(text), dtype).copy())[None]


def rotated(case, name, dtype=torch.float32, inverse=False):
    x, signs = from_hex(case["x_f16_hex"], "<f2"), torch.tensor([1.0 if s == "+" else -1.0 for s in case["signs"]])
    out, grouped = MAKE.unwritten(*x.shape, dtype=dtype), tuple(case["grouped_shape"])
    call = Feed(out, x.to(DEVICE), signs=signs.to(DEVICE), block=case["block_size"], grouped=grouped, inverse=inverse)
    feed.OP.named(name).run(*call)
    return out.cpu()


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_the_rotation_gives_ggmls_bits(name):
    cases = vectors()["hadamard"]
    assert {case["block_size"] for case in cases} == {512, 1024, 4096}
    for case in cases:
        forward = rotated(case, name)
        if "forward_f32_hex" in case:
            assert_same(forward, from_hex(case["forward_f32_hex"], "<f4"))
        else:
            assert hashlib.sha256(forward.numpy().tobytes()).hexdigest() == case["forward_sha256_of_f32"]
        if "inverse_f32_hex" in case:
            assert_same(rotated(case, name, inverse=True), from_hex(case["inverse_f32_hex"], "<f4"))


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_value_heads_are_regrouped_as_ggml_does(name):
    for case in vectors()["grouped_permutation"]:
        shape = tuple(case["grouped_shape"])
        x = torch.arange(np.prod(shape), dtype=torch.float32, device=DEVICE)[None]
        call = Feed(MAKE.unwritten(*x.shape), x, signs=torch.ones_like(x[0]), block=1, grouped=shape)
        feed.OP.named(name).run(*call)
        assert (call.out[0, :: shape[2]] / shape[2]).tolist() == case["source_head"]


def test_a_whole_decode_gives_the_reference_product(monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    case = vectors()["decode"]
    source = vectors()["hadamard"][case["hadamard_case"]]
    call = project.sized(MAKE, "PTQ1_0", case["rows"], source["width"], block=source["block_size"])
    call.x.copy_(from_hex(source["x_f16_hex"], "<f2"))
    call.signs.copy_(torch.tensor([1.0 if s == "+" else -1.0 for s in source["signs"]]))
    call.raw.copy_(from_hex(case["weight_hex"], "u1").view(call.raw.shape))
    settings = Settings("strict", "triton")
    prism.run(settings, *call, *prism.baseline_path(settings, call, "tile1"))
    assert call.out[0].tolist() == pytest.approx(case["y_float"], abs=2e-6)
    assert_triton_ran(ops())


GROUPED = {"run": 128, "gate": True, "block": 512, "grouped": (4, 3, 128), "add": True}
FULL_SIZE = [
    ("PTQ1_0", 34816, 5120, "fast", torch.float32, {"run": 5120, "block": 1024}),
    ("PTQ1_0", 5120, 17408, "fast", torch.float32, {"gate": True, "block": 1024, "add": True}),
    ("PTQ1_0", 5120, 6144, "strict", torch.float32, {**GROUPED, "block": 1024, "grouped": (16, 3, 128)}),
    ("PQ2_0", 4099, 12288, "fast", torch.bfloat16, {"block": 4096, "bias": True}),
]


@pytest.mark.parametrize(
    "type_name, n, k, precision, dtype, options",
    [
        ("PTQ1_0", 5, 1536, "fast", torch.float32, GROUPED),
        ("PQ2_0", 3, 512, "strict", HALVES[-1], {"run": 512, "block": 512, "bias": True}),
        ("Q2_0", 5, 512, "fast", torch.float32, {"gate": True, "block": 512}),
        *(pytest.param(*case, marks=pytest.mark.gpu) for case in FULL_SIZE),
    ],
)
def test_every_fused_candidate_gives_the_baseline_bits(type_name, n, k, precision, dtype, options, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    call, settings = project.sized(MAKE, type_name, n, k, dtype, **options), Settings(precision, BACKEND)
    path = prism.baseline_path(settings, call, "auto")
    prism.run(settings, *call, *path)
    tried = {name: verdict["status"] for name, verdict in verdicts(ops("prism")[0]).items()}
    equal = {name for name, status in tried.items() if status in ("passed", "chosen")}
    assert equal == {"unfused", *(f"triton.tile{rows}" for rows in (1, 2, 4))}, tried
    assert_triton_ran(ops())


@pytest.mark.parametrize("type_name", ["PTQ1_0", "Q2_0"])
def test_a_fused_candidate_launches_fewer_kernels(type_name, monkeypatch):
    from comfy_sear.fused.runtime.launch_triton import Launch

    call, launches = project.sized(MAKE, type_name, 4, 512, block=512), []
    monkeypatch.setattr(Launch, "__call__", lambda self, *_: launches.append(self))
    path = prism.Path("triton", "triton.ternary_int8" if type_name == "PTQ1_0" else "triton.gemv_int8")
    counts = {}
    for candidate in (prism.OP.baseline, *prism.OP.candidates):
        launches.clear()
        candidate.run(*call, *path)
        counts[candidate.name] = len(launches)
    assert counts == {"unfused": 3, "triton.tile1": 2, "triton.tile2": 2, "triton.tile4": 2}


@pytest.mark.gpu
def test_selection_frees_its_graphs_and_buffers():
    call, settings = project.sized(MAKE, *FULL_SIZE[0][:3], **FULL_SIZE[0][5]), Settings("fast")
    path = prism.baseline_path(settings, call, "auto")
    before = torch.cuda.memory_allocated()
    prism.run(settings, *call, *path)
    assert ops("prism")[0]["source"] == "timed" and torch.cuda.memory_allocated() <= before
