"""The decoder's Triton kernels against float64. Their torch paths are held to transformers in test_decoder.py."""

import pytest
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings
from comfy_sear.fused.quant.decode import decode
from comfy_sear.fused.token.attend import appended, attended
from comfy_sear.fused.token.delta import advanced
from comfy_sear.fused.token.experts import mixed
from comfy_sear.fused.token.feed import fed
from comfy_sear.gguf import BLOCK_TYPES
from comfy_sear.llm.prompt import CHUNK
from comfy_sear.ops import append, attend, delta, experts, feed, look_up, project
from support import DEVICE, HALVES, assert_same, assert_triton_ran, awkward_blocks, error, ops
from support.examples import MAKE

TRITON = Settings(backend="triton")
DTYPES = [torch.float32, HALVES[-1]]
BOUND = {torch.float32: 3e-6, torch.float16: 5e-4, torch.bfloat16: 4e-3}
ON_GPU = pytest.mark.gpu


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "k, options",
    [
        (576, {"run": 576}),
        (576, {"run": 576, "block": 64}),
        (1536, {"gate": True, "block": 512}),
        (1536, {"run": 128, "gate": True, "block": 512, "grouped": (4, 3, 128)}),
        (576, {"gate": True, "gelu": True}),
        (2048, {"block": 1024, "inverse": True}),
        (4096, {"run": 4096, "block": 4096}),
    ],
)
def test_feed(k, options, dtype):
    call = feed.sized(MAKE, 2, k, dtype, **options)
    feed.run(TRITON, *call)
    assert error(call.out, fed(call, torch.float64)) < BOUND[dtype]
    assert_triton_ran(ops())


@pytest.mark.parametrize("settings", [TRITON, Settings(backend="torch")])
def test_feed_adds_a_normed_branch_to_a_float32_stream(settings):
    call = feed.sized(MAKE, 2, 576, run=576, add=True)
    call, before = call._replace(x=call.x.to(HALVES[-1])), call.out.clone()
    feed.run(settings, *call)
    assert error(call.out, before + fed(call, torch.float64)) < BOUND[torch.float32]
    assert [op["chosen"] for op in ops()] == [settings.backend]


def product(call):
    y = fed(call.feed, torch.float64).to(call.x.dtype).double() @ decode(call.raw, call.type_name, torch.float64).T
    return y + (0 if call.bias is None else call.bias) + (call.out if call.add else 0)


@pytest.mark.parametrize(
    "name, type_name, k, options",
    [
        ("triton.ternary", "PTQ1_0", 1152, {"run": 1152, "bias": True}),
        ("triton.ternary", "PQ2_0", 384, {"gate": True, "add": True}),
        ("triton.ternary_int8", "PTQ1_0", 128, {"add": True}),
        ("triton.ternary_int8", "PQ2_0", 2176, {}),
        ("triton.gemv_int8", "Q4_K", 1280, {"run": 1280, "add": True}),
        ("triton.gemv_int8", "Q1_0", 384, {"gate": True, "bias": True}),
        ("triton.gemv_int8", "Q8_0", 96, {"gate": True, "gelu": True}),
        ("triton.gemv", "Q6_K", 256, {"gate": True, "add": True}),
        ("triton.gemv", "F16", 1056, {"run": 1056, "bias": True}),
        ("triton.gemv", "BF16", 576, {}),
        ("triton.gemv", "F32", 64, {"add": True}),
        ("triton.rows", "BF16", 1056, {"run": 1056, "bias": True}),
        ("triton.rows", "F16", 8224, {"run": 8224}),
        ("triton.rows", "F32", 64, {"add": True}),
    ],
)
def test_project(name, type_name, k, options):
    call = project.sized(MAKE, type_name, 11, k, **options)
    padded = torch.cat([call.out, torch.full_like(call.out, 7)], 1)
    expected = product(call)
    project.OP.named(name).run(*call._replace(out=padded[:, :11]))
    # Two digits round x to one part in 32512 of each group's largest value.
    assert error(padded[:, :11], expected) < (1e-4 if name.endswith("int8") else 5e-6)
    assert (padded[:, 11:] == 7).all()


@pytest.mark.parametrize("name, type_name", [("torch", "Q4_K"), ("triton.gemv", "Q6_K"), ("triton.ternary", "PTQ1_0")])
def test_a_matrix_in_parts_gives_the_product_of_the_whole(name, type_name):
    whole = project.sized(MAKE, type_name, 29, 256, run=256, add=True)
    expected, (first, second, third) = product(whole), (part.clone() for part in whole.raw.split([16, 8, 5]))
    project.OP.named(name).run(*whole._replace(raw=first, second=second, third=third))
    assert error(whole.out, expected) < 5e-6


def test_parts_that_the_copy_engine_could_not_tell_apart_are_refused():
    whole = project.sized(MAKE, "Q4_K", 16, 256)
    with pytest.raises(ValueError, match="multiples of 8 rows"):
        project.run(Settings(), *whole._replace(raw=whole.raw[:4], second=whole.raw[4:]))


@pytest.mark.parametrize("type_name", ["PTQ1_0", "PQ2_0"])
def test_the_ternary_kernel_takes_any_bytes_and_scales(type_name):
    call = project.sized(MAKE, type_name, 8, 384)._replace(raw=awkward_blocks(BLOCK_TYPES[type_name], 8, 3).to(DEVICE))
    project.run(TRITON, *call)
    torch.testing.assert_close(call.out.double(), product(call), rtol=1e-4, atol=1e-6)
    assert_triton_ran(ops())


@pytest.mark.parametrize("name, type_name", [("triton.ternary_int8", "PTQ1_0"), ("triton.gemv_int8", "Q4_K")])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_quantising_does_not_hide_a_value_that_is_not_finite(name, type_name, value):
    call = project.sized(MAKE, type_name, 4, 256)
    call.out.zero_()
    call.x[0, 200] = value
    project.OP.named(name).run(*call)
    assert not call.out.isfinite().any()


@pytest.mark.parametrize("type_name", ["PTQ1_0", "Q6_K", "IQ4_XS", "BF16"])
def test_look_up(type_name):
    raw, ids = random_packed("w", (37, 2304), type_name, DEVICE), torch.tensor([36, 0, 19, -1], dtype=torch.int32)
    out = MAKE.unwritten(4, 2304)
    look_up.run(TRITON, out, ids.to(DEVICE), raw, type_name)
    assert_same(out, decode(raw.cpu(), type_name, torch.float32)[[36, 0, 19, 0]])
    assert_triton_ran(ops())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "size, pairs, options", [(64, 32, {"norm": False, "interleaved": True}), (256, 32, {}), (80, 40, {})]
)
def test_append(size, pairs, options, dtype):
    call = append.example(MAKE, 3, 4, 2, size, pairs, dtype, **options)
    before = call.keys.clone(), call.values.clone()
    append.run(TRITON, *call)
    q, *new = appended(call, torch.float64)
    assert error(call.queries, q) < BOUND[dtype]
    for cache, old, rows in zip(call[1:3], before, new, strict=True):
        assert torch.equal(cache[:, :-3], old[:, :-3]) and error(cache[:, -3:].transpose(0, 1), rows) < BOUND[dtype]
    assert_triton_ran(ops())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "heads, kv_heads, size, length",
    [(6, 2, 64, 1), (2, 2, 80, 70), (6, 1, 256, 1100), pytest.param(32, 8, 128, 70001, marks=ON_GPU)],
)
def test_attend(heads, kv_heads, size, length, dtype):
    call = attend.example(MAKE, heads, kv_heads, size, length, dtype, gate=size > 64)
    expected = attended(call, torch.float64)
    attend.run(TRITON, *call)
    assert error(call.out, expected) < BOUND[dtype]
    assert_triton_ran(ops())


@pytest.mark.parametrize("length, window", [(5, 8), (8, 8), (9, 8), (700, 600)])
def test_attention_in_a_window_reads_nothing_before_it(length, window):
    call = attend.example(MAKE, 4, 2, 64, length, window=window)
    seen = [cache[:, max(length - window, 0) : length].clone() for cache in (call.keys, call.values)]
    plain = call._replace(keys=seen[0], values=seen[1], position=MAKE.integer(min(length, window) - 1), window=0)
    expected = attended(plain, torch.float64)
    assert error(attended(call, torch.float64), expected) < 1e-12
    call.keys[:, : max(length - window, 0)] = call.values[:, : max(length - window, 0)] = torch.nan
    attend.OP.named("triton").run(*call)
    assert error(call.out, expected) < BOUND[torch.float32]


def test_append_for_a_layer_without_keys_of_its_own():
    call = append.example(MAKE, 3, 4, 2)
    expected = appended(call, torch.float64)[0]
    append.run(
        TRITON,
        *call._replace(keys=None, values=None, k=None, v=None, k_scale=None),
    )
    assert error(call.queries, expected) < BOUND[torch.float32]
    assert_triton_ran(ops())


@pytest.mark.parametrize(
    "name, types, count, chosen, width, inner",
    [
        ("triton.gemv", ("Q4_K", "Q6_K", "Q8_0"), 5, 3, 256, 32),
        ("triton.gemv", ("F16", "F32", "BF16"), 2, 2, 96, 64),
        ("triton.gemv_int8", ("Q4_0", "Q8_0", "Q5_0"), 37, 1, 64, 96),
        ("triton.gemv_int8", ("Q4_0", "Q8_0", "IQ4_NL"), 4, 3, 64, 32),
        *(
            pytest.param(name, ("Q4_K", "Q4_K", "Q6_K"), count, 8, 2048, 768, marks=ON_GPU)
            for name in ("triton.gemv", "triton.gemv_int8")
            for count in (128, 1280)
        ),
    ],
)
def test_experts(name, types, count, chosen, width, inner):
    call = experts.example(MAKE, types, count, chosen, width, inner)
    call.scores[0, -1] = call.scores.max() + 0.5  # so that the far end is read
    before, expected = call.out.double(), mixed(call, torch.float64)
    experts.OP.named(name).run(*call)
    assert error(call.out - before, expected) < (2e-4 if "int8" in name else 1e-5)


@pytest.mark.parametrize("score", [1.0, torch.nan, -torch.inf])
def test_equal_scores_choose_the_first_experts_and_no_score_reads_past_the_last(score):
    call = experts.example(MAKE, ("Q8_0",) * 3, 5, 2, 32, 32)
    call.scores.fill_(score)
    before, expected = call.out.double(), mixed(call, torch.float64)
    experts.OP.named("triton.gemv").run(*call)
    assert set(call.scratch[:2].view(torch.int32).tolist()) <= set(range(5))
    assert error(call.out - before, expected) < 1e-5 if score == 1 else call.out.isnan().all()


def test_attention_reads_only_the_tokens_present():
    call = attend.example(MAKE, 2, 1, 64, 40, spare=3000)
    small = call._replace(out=call.out.clone(), keys=call.keys[:, :40].clone(), values=call.values[:, :40].clone())
    call.keys[:, 40:] = call.values[:, 40:] = torch.nan
    for each in (call, small):
        attend.OP.named("triton").run(*each)
    assert torch.equal(call.out, small.out)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("m, size", [(1, 16), (2, 8), (9, 8), pytest.param(1024, 128, marks=ON_GPU)])
def test_delta(m, size, dtype):
    call = delta.example(MAKE, m, 2, 6, size, dtype)
    out, state, history = advanced(call, torch.float64)
    delta.run(TRITON, *call)
    assert error(call.out, out) < BOUND[dtype] and error(call.state, state) < 3e-6
    assert torch.equal(call.history, history.float())
    assert_triton_ran(ops())


@ON_GPU
def test_a_table_past_2_gib_is_read_to_its_end():
    call = project.sized(MAKE, "F16", 248320, 5120)
    project.run(TRITON, *call)
    assert error(call.out[:, -64:], product(call._replace(raw=call.raw[-64:]))) < 5e-6
    out = MAKE.unwritten(1, 5120)
    look_up.run(TRITON, out, torch.tensor([248319], dtype=torch.int32, device=DEVICE), call.raw, "F16")
    assert torch.equal(out, call.raw[-1:].view(torch.float16).float())
    assert_triton_ran(ops())


@ON_GPU
def test_the_far_end_of_a_prompt_ten_times_as_long_as_a_chunk():
    m = 10 * CHUNK + 1
    call = feed.sized(MAKE, m, 17408, torch.bfloat16, run=17408, gate=True, block=1024)
    feed.run(TRITON, *call)
    last = call._replace(out=call.out[-2:], x=call.x[-2:], gate=call.gate[-2:])
    assert error(last.out, fed(last, torch.float64)) < BOUND[torch.bfloat16]

    call = delta.example(MAKE, m, 2, 6, 128)
    out, state, _ = advanced(call, torch.float64)
    delta.run(TRITON, *call)
    assert error(call.out[-2:], out[-2:]) < BOUND[torch.float32] and error(call.state, state) < 3e-6
    assert_triton_ran(ops())


@ON_GPU
def test_the_far_end_of_a_cache_of_more_than_2_31_values():
    call = append.example(MAKE, 3, 4, 2, 256, 32, torch.bfloat16)
    _, keys, values = appended(call, torch.float64)
    capacity = 4_400_000
    cache = torch.zeros((2, 2, capacity, 256), dtype=torch.bfloat16, device=DEVICE)
    table = call.table.new_zeros((capacity, *call.table.shape[1:]))
    table[-40:] = call.table
    append.run(TRITON, *call._replace(keys=cache[0], values=cache[1], position=MAKE.integer(capacity - 3), table=table))
    assert cache[0].numel() > 2**31 and not cache[:, :, :-3].any()
    assert error(cache[:, :, -3:], torch.stack([keys, values]).transpose(1, 2)) < BOUND[torch.bfloat16]

    call = attend.example(MAKE, 4, 2, 256, 40, torch.bfloat16)
    cache[:, :, :45] = torch.stack([call.keys, call.values])
    attend.run(TRITON, *call._replace(keys=cache[0], values=cache[1]))
    assert error(call.out, attended(call, torch.float64)) < BOUND[torch.bfloat16]
    assert_triton_ran(ops())


@ON_GPU
@pytest.mark.parametrize("name", ["triton.ternary", "triton.ternary_int8"])
def test_the_far_end_of_a_ternary_layer_ten_times_as_tall_as_the_27bs(name):
    call = project.sized(MAKE, "PTQ1_0", 348_161, 5120)
    project.OP.named(name).run(*call)
    expected = product(call._replace(raw=call.raw[-64:]))
    assert error(call.out[:, -64:], expected) < (1e-4 if project.PLANS[name].digits == 2 else 5e-6)
