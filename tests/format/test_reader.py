import random
import struct
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.gguf import BLOCK_TYPES, GGUFFile, ModelFileError, dequantize
from support import GGUF_PY_TYPES, awkward_blocks, oracle_weights, write_file


def metadata(writer):
    writer.add_uint8("u8", 200)
    writer.add_int64("i64", -(2**40))
    writer.add_float32("f32", 0.5)
    writer.add_bool("flag", True)
    writer.add_string("text", "żółw 🐢")
    writer.add_array("words", ["a", "", "ccc"])
    writer.add_array("numbers", [1, -2, 3])
    writer.add_array("nested", [[1, 2], [3]])


@pytest.fixture
def sound(tmp_path):
    tensors = {"q": (awkward_blocks(BLOCK_TYPES["Q4_0"], 2, 2), "Q4_0"), "v": np.ones(8, np.float32)}
    return write_file(tmp_path / "model.gguf", tensors, configure=metadata)


def refusal(path, content):
    path.write_bytes(content)
    with pytest.raises(ModelFileError) as caught:
        GGUFFile(path)
    assert str(caught.value).startswith(f"'{path.name}' ") and caught.value.remedy
    return str(caught.value)


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def entry(name=b"t", dims=(32,), type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset)


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_reads_what_gguf_py_wrote(tmp_path, alignment):
    tensors = {name: (random_packed("w", (3, 256), name), name) for name in GGUF_PY_TYPES}
    tensors["five.dims"] = np.arange(48, dtype=np.float32).reshape(2, 3, 1, 2, 4)
    path = write_file(tmp_path / "mödel 模型.gguf", tensors, configure=lambda w: w.add_custom_alignment(alignment))
    file, expected = GGUFFile(path), oracle_weights(path)
    assert list(file.tensors) == list(expected)
    for name, info in file.tensors.items():
        assert torch.equal(dequantize(file.raw(name), info.type.name, info.shape, torch.float32), expected[name])


def test_metadata(sound):
    found = GGUFFile(sound).metadata
    assert [found[key] for key in ("u8", "i64", "f32", "flag", "text")] == [200, -(2**40), 0.5, True, "żółw 🐢"]
    assert [found[key].read() for key in ("words", "numbers", "nested")] == [
        ["a", "", "ccc"],
        [1, -2, 3],
        [[1, 2], [3]],
    ]


def test_opening_decodes_no_array_and_copies_no_weights(tmp_path):
    words = [f"token{i}" for i in range(50_000)]
    path = write_file(
        tmp_path / "big.gguf", {"w": np.ones(1 << 20, np.float32)}, configure=lambda w: w.add_array("tokens", words)
    )
    tracemalloc.start()
    file = GGUFFile(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert file.metadata["tokens"].read() == words
    raw = file.raw("w")
    with path.open("r+b") as handle:
        handle.seek(file.tensors["w"].offset)
        handle.write(b"\x07")
    assert raw[0] == 7


def test_the_original_shape_overrides_the_stored_one(tmp_path):
    def shaped(name, shape):
        tensors = {"w": np.ones((3, 256), np.float32)}
        return write_file(tmp_path / name, tensors, configure=lambda w: w.add_array("comfy.gguf.orig_shape.w", shape))

    assert GGUFFile(shaped("a.gguf", [4, 12, 4, 4])).tensors["w"].shape == (4, 12, 4, 4)
    with pytest.raises(ModelFileError, match="original shape of tensor 'w'"):
        GGUFFile(shaped("b.gguf", [4, 13, 4, 4]))


def test_a_download_cut_anywhere_is_called_incomplete(sound, tmp_path):
    whole = sound.read_bytes()
    for size in range(1, len(whole)):
        assert "is incomplete" in refusal(tmp_path / f"cut{size}.gguf", whole[:size])
    assert f"it has {len(whole) - 1} of {len(whole)} bytes" in refusal(tmp_path / "cut.gguf", whole[:-1])


FAULTS = {
    "is empty": b"",
    "is a web page": b"\n<!DOCTYPE html><html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is a safetensors file": safetensors.torch.save({"a": torch.ones(1)}),
    "is not a GGUF file": bytes(range(200, 250)),
    "zip archive": b"PK\x03\x04" + bytes(60),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "GGUF version 1": b"GGUF" + struct.pack("<IQQ", 1, 0, 0),
    f"claims {2**60} tensors": header(tensors=2**60),
    f"claims {2**60} metadata keys": header(keys=2**60),
    f"claims {2**60} bytes": header(keys=1) + struct.pack("<Q", 2**60) + bytes(40),
    f"claims {2**40} array items": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 0, 2**40),
    "nest more than": header(keys=1) + text(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 50,
    "unknown value type 77": header(keys=1) + text(b"k") + struct.pack("<I", 77) + bytes(8),
    "general.alignment": header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
    "claims 99 dimensions": header(1) + text(b"t") + struct.pack("<I", 99) + bytes(40),
    f"claims shape [{2**40}]": header(1) + entry(dims=(2**40,)),
    "claims shape [33] in Q8_0": header(1) + entry(dims=(33,), type_id=8),
    "as Q8_K (type 15)": header(1) + entry(type_id=15),
    "tensor 't' as type 150": header(1) + entry(type_id=150),
    "appears twice": header(2) + entry() + entry(offset=128),
    "is not aligned": header(1) + entry(offset=4),
    "overlap": header(2) + entry() + entry(b"u", offset=32) + bytes(512),
    "is incomplete": header(1) + entry(offset=2**62) + bytes(512),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_file_is_named_with_its_cause(tmp_path, cause):
    assert cause in refusal(tmp_path / "bad.gguf", FAULTS[cause])


def type_42(sizes, cut=0):
    """A file of 4096-weight tensors with that id, each given this many bytes."""
    offsets = [sum(-(-size // 32) * 32 for size in sizes[:i]) for i in range(len(sizes))]
    table = header(len(sizes)) + b"".join(entry(b"t%d" % i, (256, 16), 42, at) for i, at in enumerate(offsets))
    return table + bytes(-len(table) % 32 + offsets[-1] + sizes[-1] - cut)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("size, layout", [(4096 // 64 * 18, "Q2_0"), (4096 // 128 * 34, "PQ2_0")])
def test_the_two_layouts_of_q2_0_are_told_apart_by_size(tmp_path, count, size, layout):
    (tmp_path / "q.gguf").write_bytes(type_42([size] * count))
    assert {info.type.name for info in GGUFFile(tmp_path / "q.gguf").tensors.values()} == {layout}
    assert "is incomplete" in refusal(tmp_path / "cut.gguf", type_42([size] * 3, cut=500))


@pytest.mark.parametrize("sizes", [[1152, 1088, 1152], [1500, 1500]], ids=["mixed", "neither"])
def test_q2_0_is_refused_rather_than_guessed(tmp_path, sizes):
    assert "two layouts" in refusal(tmp_path / "q.gguf", type_42(sizes))


def test_a_missing_file(tmp_path):
    with pytest.raises(ModelFileError, match="cannot be read"):
        GGUFFile(tmp_path / "absent.gguf")


def test_a_damaged_byte_gives_our_error_or_a_readable_file(sound, tmp_path):
    whole, dice, outcomes = sound.read_bytes(), random.Random(1), set()
    for at in range(len(whole)):
        path = tmp_path / f"damaged{at}.gguf"
        path.write_bytes(whole[:at] + bytes([whole[at] ^ dice.randrange(1, 256)]) + whole[at + 1 :])
        try:
            file = GGUFFile(path)
        except ModelFileError:
            outcomes.add("refused")
            continue
        for name, info in file.tensors.items():
            dequantize(file.raw(name), info.type.name, info.shape, torch.float32)
        outcomes.add("read")
    assert outcomes == {"refused", "read"}
