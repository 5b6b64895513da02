import os
import random
import runpy
import struct
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.gguf import BLOCK_TYPES, GGUFFile, ModelFileError, dequantize
from comfy_sear.gguf.header import LIMITS, MAX_HEADER_BYTES, LazyArray
from support import GGUF_PY_TYPES, ROOT, awkward_blocks, oracle_weights, write_file
from support.headers import entry, header, text

VOCABULARIES = ROOT / ".dev/llama.cpp/models"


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


@pytest.mark.parametrize("alignment", [8, 32, 64, 4096])
def test_reads_what_gguf_py_wrote(tmp_path, alignment):
    tensors = {name: (random_packed("w", (3, 256), name), name) for name in GGUF_PY_TYPES}
    tensors["five.dims"] = np.arange(48, dtype=np.float32).reshape(2, 3, 1, 2, 4)
    path = write_file(tmp_path / "mödel 模型.GGUF", tensors, configure=lambda w: w.add_custom_alignment(alignment))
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


@pytest.mark.skipif(not VOCABULARIES.exists(), reason="needs llama.cpp's vocabulary files")
def test_a_real_header_equals_gguf_pys():
    path = VOCABULARIES / "ggml-vocab-bert-bge.gguf"
    expected = {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items() if key[:5] != "GGUF."}
    found = {
        key: value.read() if isinstance(value, LazyArray) else value for key, value in GGUFFile(path).metadata.items()
    }
    assert found == expected and len(found["tokenizer.ggml.tokens"]) == 30522


@pytest.mark.skipif(not VOCABULARIES.exists(), reason="needs llama.cpp's vocabulary files")
def test_the_limits_are_well_above_the_largest_real_header():
    file = GGUFFile(VOCABULARIES / "ggml-vocab-gemma-4.gguf")
    strings = sum(file.metadata[f"tokenizer.ggml.{key}"].count for key in ("tokens", "merges"))
    assert 2.5 * strings < LIMITS["strings"] and 4 * file.nbytes < MAX_HEADER_BYTES


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64", "float64"])
def test_tensors_that_are_not_weights_can_be_read(tmp_path, dtype):
    values = np.arange(-3, 3, dtype=dtype).reshape(2, 3)
    file = GGUFFile(write_file(tmp_path / "ids.gguf", {"ids": values}))
    info = file.tensors["ids"]
    assert file.raw("ids").view(info.type.plain_dtype).view(info.shape).numpy().tobytes() == values.tobytes()
    assert dequantize(file.raw("ids"), info.type.name, info.shape, torch.float32).tolist() == values.tolist()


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
    "Git LFS pointer to a 12.7 GB file": b"version https://git-lfs.github.com/spec/v1\nsize 12708281504\n",
    "holds a message, not the model (Entry not found)": b"Entry not found\n",
    "starts with zeros": bytes(4096),
    "is a safetensors file": safetensors.torch.save({"a": torch.ones(1)}),
    "is not a GGUF file": bytes(range(200, 250)),
    "zip archive": b"PK\x03\x04" + bytes(60),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "GGUF version 1": b"GGUF" + struct.pack("<IQQ", 1, 0, 0),
    f"claims {2**60} tensors": header(tensors=2**60),
    f"claims {2**60} metadata keys": header(keys=2**60),
    f"claims {2**60} bytes": header(keys=1) + struct.pack("<Q", 2**60) + bytes(40),
    f"claims {2**40} numbers": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 0, 2**40),
    f"claims {2**40} strings": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**40),
    f"claims {2**40} nested arrays": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 2**40),
    f"past the limit of {MAX_HEADER_BYTES}": header(keys=1) + text(b"k") + struct.pack("<IIQQ", 9, 8, 1, 2**63),
    "claims 513 bytes": header(1) + entry(b"n" * 513),
    "key 'k' appears twice": header(keys=2) + (text(b"k") + struct.pack("<II", 4, 0)) * 2,
    "key '\\x1b[2J\\n\\udcff' appears": header(keys=2) + (text(b"\x1b[2J\n\xff") + struct.pack("<II", 4, 0)) * 2,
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


def test_gguf_pys_big_endian_file_is_refused(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "written.gguf", "test", endianess=gguf.GGUFEndian.BIG)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert "little-endian one" in refusal(tmp_path / "big.gguf", (tmp_path / "written.gguf").read_bytes())


def test_limits_hold_for_the_sum_of_all_arrays(tmp_path):
    def arrays(count):
        size = LIMITS["numbers"] // 2
        keys = (text(b"k%d" % i) + struct.pack("<IIQ", 9, 0, size) + bytes(size) for i in range(count))
        return header(keys=count) + b"".join(keys)

    (tmp_path / "full.gguf").write_bytes(arrays(2))
    assert len(GGUFFile(tmp_path / "full.gguf").metadata) == 2
    assert f"past the limit of {LIMITS['numbers']}" in refusal(tmp_path / "over.gguf", arrays(3))


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file shrink")
def test_a_file_that_shrinks_once_open_is_never_read(sound):
    file = GGUFFile(sound)
    os.truncate(sound, 0)
    for use in (file.check_unchanged, file.check_whole, lambda: file.raw("v"), file.metadata["words"].read):
        with pytest.raises(ModelFileError, match=r"^'model\.gguf' has changed on disk.* load the model again"):
            use()


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be replaced")
def test_a_file_that_is_replaced_by_renaming_stays_whole(sound, tmp_path):
    file = GGUFFile(sound)
    (tmp_path / "part").write_bytes(b"another")
    os.replace(tmp_path / "part", sound)
    assert file.raw("v").view(torch.float32).tolist() == [1] * 8


def test_a_dropped_file_is_closed(sound):
    handle = GGUFFile(sound).homes["v"].handle
    assert handle.closed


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


@pytest.mark.parametrize("make", [len, os.mkdir, getattr(os, "mkfifo", len)], ids=["absent", "folder", "pipe"])
def test_what_is_no_file_is_refused(tmp_path, make):
    make(str(tmp_path / "model.gguf"))
    with pytest.raises(ModelFileError, match="cannot be read"):
        GGUFFile(tmp_path / "model.gguf")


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


@pytest.mark.parametrize("platform", ["win32", "linux"])
def test_only_on_windows_must_comfyui_close_before_a_file_is_replaced(platform, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        remedy = runpy.run_path(str(ROOT / "gguf/errors.py"))["DOWNLOAD_AGAIN"]
    assert remedy.startswith("download it again") and ("close ComfyUI" in remedy) == (platform == "win32")
