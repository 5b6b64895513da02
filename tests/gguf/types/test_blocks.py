import json

import gguf
import pytest
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.gguf import BLOCK_TYPES, dequantize
from comfy_sear.gguf.types import blocks
from support import BONSAI_TYPES, GGUF_PY_TYPES, ROOT, assert_same, awkward_blocks, oracle_decode

PRISM_VECTORS = ROOT.parent / "shared" / "vectors" / "prism.json"


def test_every_weight_type_of_gguf_py_is_there_with_its_sizes():
    not_weights = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}
    for theirs in gguf.GGMLQuantizationType:
        if theirs.name not in not_weights and theirs.value <= 42:
            kind = BLOCK_TYPES[theirs.name]
            assert (kind.ggml_id, kind.block_size, kind.block_bytes) == (theirs.value, *gguf.GGML_QUANT_SIZES[theirs])


@pytest.mark.parametrize("name", BONSAI_TYPES)
def test_equals_the_bonsai_reference_vectors(name):
    if not PRISM_VECTORS.exists():
        pytest.skip("the vectors are third-party data, read from beside the checkout")
    vectors, kind = json.loads(PRISM_VECTORS.read_text())["blocks"][name], BLOCK_TYPES[name]
    assert (kind.ggml_id, kind.block_size, kind.block_bytes) == tuple(
        vectors[key] for key in ("type_id", "block_size", "bytes_per_block")
    )
    assert vectors["cases"]
    for case in vectors["cases"]:
        raw, expected = (
            torch.tensor(list(bytes.fromhex(case["hex"])), dtype=torch.uint8),
            torch.tensor(case["expected"]).float(),
        )
        assert_same(dequantize(raw, name, expected.shape, torch.float32), expected)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_the_benchmarks_random_weights_have_a_layers_size(name):
    values = dequantize(random_packed("w.weight", (64, 1024), name), name, (64, 1024), torch.float32)
    assert 0.9 < values.std() * 32 < 1.25 and abs(values.mean()) < 0.05 * values.std()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", GGUF_PY_TYPES)
@pytest.mark.parametrize("rows, per_row", [(1, 1), (700, 3)])
def test_equals_gguf_py(name, rows, per_row, monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_WEIGHTS", 1 << 14)
    raw = awkward_blocks(BLOCK_TYPES[name], rows, per_row)
    expected = oracle_decode(raw, name)
    assert_same(dequantize(raw, name, expected.shape, torch.float32), expected)
    assert_same(dequantize(raw.flatten(), name, expected.shape, torch.bfloat16), expected.bfloat16())


def test_the_result_never_shares_memory_with_the_input():
    values = torch.ones(2, 4)
    dequantize(values.view(torch.uint8), "F32", (2, 4), torch.float32).zero_()
    assert values.all()


@pytest.mark.parametrize(
    "raw, name, shape, message",
    [
        (torch.zeros(18, dtype=torch.uint8), "Q9", (32,), "unknown GGUF type"),
        (torch.zeros(18), "Q4_0", (32,), "must be uint8"),
        (torch.zeros(17, dtype=torch.uint8), "Q4_0", (32,), "17 bytes do not hold"),
        (torch.zeros(18, dtype=torch.uint8), "Q4_0", (33,), "18 bytes do not hold"),
    ],
)
def test_arguments_that_do_not_fit(raw, name, shape, message):
    with pytest.raises(ValueError, match=message):
        dequantize(raw, name, shape, torch.float32)
