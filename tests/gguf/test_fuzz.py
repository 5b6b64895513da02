"""Whatever a file holds, it parses or raises ModelFileError, and the inspector gives a printable report."""

import contextlib
import itertools
import json
import os
import struct
import tempfile
import unicodedata
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, configuration, given, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers

from comfy_sear.gguf import GGUFFile, ModelFileError, dequantize
from comfy_sear.gguf.header import SCALAR_CODES, LazyArray
from comfy_sear.gguf.inspection import inspect
from comfy_sear.gguf.types.blocks import STORED_TYPES
from support import language
from support.headers import entry, header, text

SCRATCH = tempfile.TemporaryDirectory(prefix="sear-fuzz-", ignore_cleanup_errors=True)
configuration.set_hypothesis_home_dir(SCRATCH.name)
SERIAL = itertools.count()


@pytest.fixture(autouse=True)
def same_examples_in_any_process(monkeypatch):
    """Hypothesis would also draw the constants of every module that happens to be imported, ComfyUI's included."""
    monkeypatch.setattr(providers, "_get_local_constants", providers.Constants)


def seeded(examples):
    checks = list(HealthCheck)  # those on speed would fail on a busy machine
    return settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=checks)


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def outcome(content, suffix, read):
    """`read`: also every array and tensor."""
    path = Path(SCRATCH.name, f"{next(SERIAL)}{suffix}")
    path.write_bytes(content)
    report = inspect(str(path))
    json.dumps(report, allow_nan=False, ensure_ascii=False).encode()
    assert all(c.isprintable() or unicodedata.category(c) == "Zs" for c in set("".join(strings_in(report))))
    if read:
        with contextlib.nullcontext() if report["format"] else pytest.raises(ModelFileError):
            file = GGUFFile(path)
            for value in file.metadata.values():
                assert not isinstance(value, LazyArray) or len(value.read()) == value.count
            for name, info in file.tensors.items():
                assert dequantize(file.raw(name), info.type.name, info.shape, torch.float32).shape == info.shape
    return "refused" if not report["format"] else "faulty" if report["fault"] else "sound"


EDGES = [0, 1, 2, 3, 4, 8, 9, 31, 32, 64, 255, 256, 2**15, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]
edges = st.sampled_from(EDGES)
small = st.sampled_from([0, 1, 2, 3, 4, 8, 32, 256])
KEYS = ["general.alignment", "general.architecture", "split.count", "split.no", "split.tensors.count"]
KEYS += [
    "comfy.gguf.orig_shape.t",
    "prism.hadamard.version",
    "t5.block_count",
    "llama.block_count",
    "clip.projector_type",
]
NAMES = ["t", "token_embd.weight", "enc.blk.0.attn_k.weight", "head.modulation", "x.lora_a", "v.patch_embd.weight"]
NAMES += ["blk.0.attn_norm.weight"]


def names(known):
    return st.sampled_from(known).map(str.encode) | st.binary(max_size=4)


@st.composite
def values(draw, kind=None, depth=0):
    """A value of any type; with its type's number unless that is given."""
    own = kind if kind is not None else draw(st.sampled_from([*SCALAR_CODES, 8, 8, 9, 9, 9]))
    if own == 8:
        body = text(draw(names(["llama", "t5", "qwen35"])))
    elif own == 9:
        item, count = draw(st.sampled_from([*SCALAR_CODES, 8, 8, *[9, 9] * (depth < 3)])), draw(st.integers(0, 3))
        body = struct.pack("<IQ", item, count) + b"".join(draw(values(item, depth + 1)) for _ in range(count))
    else:
        body = struct.pack("<Q", draw(small | edges))[: struct.calcsize(SCALAR_CODES[own])]
    return body if kind is not None else struct.pack("<I", own) + body


@st.composite
def files(draw):
    """Well formed, though the keys that the reader acts on may hold anything."""
    keys = draw(st.dictionaries(names(KEYS), values(), max_size=3))
    table, end = b"", 0
    for name in (listed := draw(st.lists(names(NAMES), max_size=3, unique=True))):
        kind = draw(st.sampled_from(list(STORED_TYPES.values())))
        rows = draw(st.lists(st.integers(0, 3), max_size=4))
        table += entry(name, (kind.block_size, *rows), kind.ggml_id, end)
        end += -(-kind.block_bytes * torch.Size(rows).numel() // 32) * 32
    start = header(len(listed), len(keys)) + b"".join(text(key) + value for key, value in keys.items()) + table
    return start + b"\x01" * (-len(start) % 32 + end), len(start)


@st.composite
def damaged(draw, sources):
    """`sources` gives a file and the length of its header."""
    content, length = draw(sources)
    for _ in range(draw(st.integers(0, 2))):
        at = length - 1 - draw(st.integers(0, length - 1))
        patch = draw(st.binary(min_size=1, max_size=2) | edges.map(lambda edge: struct.pack("<Q", edge)))
        content = content[:at] + patch + content[at + draw(st.sampled_from([len(patch), len(patch), 0])) :]
    return content[: draw(st.sampled_from([None, None, None, -1, length - 1, length // 2]))]


def fuzz(examples, strategy, suffix=".gguf", read=True):
    examples *= int(os.environ.get("SEAR_FUZZ_FACTOR", 1))
    seen = Counter()

    @seeded(examples)
    @given(strategy)
    def run(content):
        seen[outcome(content, suffix, read)] += 1

    run()
    return seen


def test_generated_gguf_files():
    seen = fuzz(300, damaged(files()))
    assert min(seen[key] for key in ("refused", "faulty", "sound")) >= 10, seen


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_rotated_language_model_with_any_value_in_any_key(tmp_path, architecture):
    """The inspector then runs the loaders' checks of the metadata."""
    path, _ = language.miniature(tmp_path, architecture, rotated=64, type_name="Q1_0")
    content, file = path.read_bytes(), GGUFFile(path)
    keys = [key for key, value in file.metadata.items() if type(value) in (int, float) and "tokenizer" not in key]

    def with_value(key, value):
        at = content.index(text(key.encode())) + 8 + len(key)
        return content[:at] + value + content[at + 8 :]

    four_bytes = st.tuples(st.sampled_from([4, 5, 6]), small | edges.map(lambda edge: edge % 2**32))
    strategy = st.builds(with_value, st.sampled_from(keys), four_bytes.map(lambda pair: struct.pack("<II", *pair)))
    seen = fuzz(40, strategy, read=False)
    assert seen["faulty"] >= 10 and not seen["refused"], seen


def test_generated_safetensors_files():
    junk = st.recursive(
        st.none() | st.floats() | edges | st.just(-1) | st.sampled_from(["", "F4", "\x1b"]), st.lists, max_leaves=4
    )
    sound = {"dtype": "F16", "shape": [2, 2], "data_offsets": [0, 8]}
    tensor = st.dictionaries(st.sampled_from(list(sound)), junk, max_size=1).map(sound.__or__)
    entries = st.dictionaries(st.sampled_from([*NAMES, "__metadata__", "\ud800"]), tensor | junk, max_size=2)
    headers = st.sampled_from([{}, {"t": sound}]) | entries
    sources = headers.map(lambda value: text(json.dumps(value).encode())).map(lambda h: (h + b"\x01" * 8, len(h)))
    seen = fuzz(150, damaged(sources), ".safetensors", read=False)
    assert min(seen[key] for key in ("refused", "faulty", "sound")) >= 3, seen
