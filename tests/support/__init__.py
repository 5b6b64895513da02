"""Helpers shared by the tests."""

import os
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from comfy_sear.dispatch import DISPATCHER
from comfy_sear.gguf import BLOCK_TYPES
from comfy_sear.headless.locate import require_comfyui
from comfy_sear.headless.scratch_install import copy_pack

ROOT = Path(__file__).parent.parent.parent
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
# Triton's interpreter has no bf16 arithmetic, and truncates where a GPU rounds.
HALVES = [torch.float16, torch.bfloat16] if GPU else [torch.float16]


# gguf-py cannot decode these. test_blocks.py holds their torch decoders to vectors from their makers' C code.
BONSAI_TYPES = ["Q1_0", "Q2_0", "PQ2_0", "PTQ1_0"]
GGUF_PY_TYPES = [name for name in BLOCK_TYPES if name not in BONSAI_TYPES]


def slow(*values, when=True):
    """A case that mostly repeats another, for runs that have the time."""
    return pytest.param(*values, marks=[pytest.mark.slow] * when)


def await_real_files():
    """scripts/dev.py makes them while the other tests run, and deletes this file once it has finished."""
    while os.path.exists(os.environ.get("SEAR_REAL_FILES_PENDING", "")):
        time.sleep(0.5)


def assert_same(got, expected):
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def noise(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def error(got, reference):
    got, reference = got.double().cpu(), reference.double().cpu()
    assert got.shape == reference.shape
    return float((got - reference).norm() / reference.norm())


def ops(name=None):
    return [op for op in DISPATCHER.report(DEVICE)["ops"] if name in (None, op["op"])]


def verdicts(op):
    return {verdict["name"]: verdict for verdict in op["candidates"]}


def assert_triton_ran(reported):
    """A fallback passes any comparison, so a test of our kernels must show that they were what ran.

    On Hopper, one of the CUDA kernels may have taken a Triton kernel's place.
    """
    assert reported
    for op in reported:
        assert op["chosen"].startswith(("triton", "cuda.")) and op["calls"] > 0, op
        assert not [v for v in op["candidates"] if v["status"] in ("wrong", "raised")], op


def oracle_decode(raw, type_name):
    """gguf-py's values for uint8 [..., row bytes]."""
    return torch.from_numpy(np.array(gguf.dequantize(raw.cpu().numpy(), gguf.GGMLQuantizationType[type_name])))


def oracle_weights(path):
    """Every tensor of a file in float32, as gguf-py reads and decodes it."""
    return {
        tensor.name: torch.from_numpy(np.array(gguf.dequantize(tensor.data, tensor.tensor_type))).reshape(
            *map(int, reversed(tensor.shape))
        )
        for tensor in gguf.GGUFReader(path).tensors
    }


def write_file(path, tensors, architecture="test", configure=None, **options):
    """A file from gguf-py's writer. A value is an array, or (packed bytes, type name)."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if configure:
        configure(writer)
    for name, value in tensors.items():
        if isinstance(value, tuple):
            writer.add_tensor(name, np.asarray(value[0]), raw_dtype=gguf.GGMLQuantizationType[value[1]])
        else:
            writer.add_tensor(name, np.asarray(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def awkward_blocks(kind, rows, blocks_per_row):
    """Random bytes. Plain fp16 scales are finite, and include zero, subnormal, negative and the largest values."""
    generator = torch.Generator().manual_seed(kind.ggml_id)
    count = rows * blocks_per_row
    if kind.plain_dtype is not None:
        return torch.randn(rows, blocks_per_row, generator=generator).to(kind.plain_dtype).view(torch.uint8)
    raw = torch.randint(256, (count, kind.block_bytes), dtype=torch.uint8, generator=generator)
    for offset in kind.scale_offsets:
        scales = torch.randn(count, generator=generator) * 0.01
        special = torch.tensor([0.0, 6e-8, -3e-6, 65504.0])[:count]
        scales[: len(special)] = special.roll(offset)
        raw[:, offset : offset + 2] = scales.half()[:, None].view(torch.uint8)
    return raw.view(rows, -1)


def run_python(folder, *arguments, under=(), **environment):
    """Run a fresh interpreter in `folder`, with a copy of the pack importable as comfy_sear."""
    copy_pack(folder / "comfy_sear")
    inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    inherited["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), inherited.get("PYTHONPATH")]))
    inherited["COMFYUI_PATH"] = str(require_comfyui())
    command = [*under, sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=inherited | environment, capture_output=True, text=True)


def zero(path, start, size):
    """As a piece that a download has not fetched."""
    with open(path, "r+b") as file:
        file.seek(int(start))
        file.write(bytes(int(size)))
    return path
