import gguf
import pytest
import torch

from comfy_sear.gguf import BLOCK_TYPES, blocks, dequantize
from support import awkward_blocks, oracle_decode

REQUIRED = ["F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"]


def test_the_table_agrees_with_gguf_py():
    assert set(REQUIRED) <= set(BLOCK_TYPES)
    for name, kind in BLOCK_TYPES.items():
        theirs = gguf.GGMLQuantizationType[name]
        assert (kind.ggml_id, kind.block_size, kind.block_bytes) == (theirs.value, *gguf.GGML_QUANT_SIZES[theirs])


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("rows, per_row", [(1, 1), (37, 3)])
def test_equals_gguf_py(name, rows, per_row, monkeypatch):
    monkeypatch.setattr(blocks, "CHUNK_WEIGHTS", 512)
    raw = awkward_blocks(BLOCK_TYPES[name], rows, per_row)
    expected = oracle_decode(raw, name)
    assert torch.equal(dequantize(raw, name, expected.shape, torch.float32), expected)
    assert torch.equal(dequantize(raw.flatten(), name, expected.shape, torch.bfloat16), expected.bfloat16())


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
