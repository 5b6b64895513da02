"""Preallocated downloads, and the zeros that real models have."""

import random

import numpy as np
import pytest
import safetensors.numpy

from comfy_sear.bench.weights import random_packed
from comfy_sear.cli import main
from comfy_sear.gguf import GGUFFile
from comfy_sear.gguf.inspection import inspect
from comfy_sear.gguf.mapped import MappedFile
from support import write_file, zero
from support.headers import write_shards

MIB = 1 << 20


def matrix(rows=1200, width=1000):
    return np.random.default_rng(rows).standard_normal((rows, width)).astype(np.float16)


def model():
    tensors = {}
    for block in range(4):
        tensors[f"{block}.a.weight"], tensors[f"{block}.a.bias"] = matrix(), np.zeros(1200, np.float32)
        tensors[f"{block}.b.weight"] = matrix(900, 1536)
    return tensors


def write(path, tensors):
    if path.suffix == ".gguf":
        return write_file(path, tensors)
    safetensors.numpy.save_file(tensors, path)
    return path


def cause(path):
    fault = inspect(str(path))["fault"]
    return fault and fault["cause"]


@pytest.fixture(params=["model.gguf", "model.safetensors"])
def path(request, tmp_path):
    return tmp_path / request.param


def test_a_lost_piece_is_found_wherever_it_lies(path):
    whole, places = write(path, model()).read_bytes(), random.Random(0)
    assert cause(path) is None
    for start in [MIB, 2 * MIB - 1, *(places.randrange(1 << 14, len(whole) - MIB) for _ in range(40))]:
        assert "as an unfinished download does" in cause(zero(path, start, MIB)), start
        with path.open("r+b") as file:
            file.seek(start)
            file.write(whole[start : start + MIB])


@pytest.mark.parametrize("torn", ["start", "end"])
def test_one_torn_row_is_enough(torn, tmp_path):
    path = write_file(tmp_path / "m.gguf", {"w.weight": (random_packed("w", (4000, 1024), "Q4_K"), "Q4_K")})
    start, size = GGUFFile(path).tensors["w.weight"].offset + 576 * 100, 576 * 2000
    assert cause(zero(path, start, size)) is None
    zero(path, start - 100 if torn == "start" else start + size, 100)
    assert cause(path).startswith("has a stretch of zeros in the tensor 'w.weight'")


@pytest.mark.parametrize("share", [0.3, 0.02])
def test_a_zero_tail_fails_the_command(share, path, capsys):
    size = write(path, model() | {"z.weight": matrix(10), "z.bias": matrix(1)[0]}).stat().st_size
    assert main(["inspect", str(path)]) == 0
    zero(path, size - int(share * size), int(share * size))
    assert main(["inspect", str(path)]) == 1
    assert f"'{path.name}' ends in zeros, as an unfinished download does: let the" in capsys.readouterr().out


def test_a_tail_of_whole_layers_and_a_shard_that_is_all_zeros(tmp_path):
    first, second = write_shards(tmp_path / "m.gguf", model(), 6)
    start = min(info.offset for info in GGUFFile(first).tensors.values())
    zero(first, start, first.stat().st_size - start)
    assert inspect(str(second))["fault"]["file"] == first.name


def test_the_zeros_of_real_models_are_no_hole(path):
    padded, table, ragged = matrix(2000), matrix(3000), matrix(8)
    padded[1200:] = padded[:, 750:] = 0  # widened, with the new rows and columns at zero
    table[500:1500] = table[2200:] = 0  # tokens that were never trained
    ragged[0, :3] = ragged[-1, -3:] = 0
    last_layer = {"z.weight": np.zeros((1000, 1000), np.float16), "z.bias": np.zeros(1000, np.float16)}
    tensors = {"a.weight": padded, "b.weight": ragged, "c.weight": 0 * np.abs(matrix()), "d.weight": ragged.copy()}
    assert cause(write(path, tensors | {"e.weight": table, "f.weight": matrix()} | last_layer)) is None


def test_inspecting_reads_about_a_page_in_each_mib(path, monkeypatch):
    size, read, sizes = write(path, model()).stat().st_size, MappedFile.read, []
    monkeypatch.setattr(MappedFile, "read", lambda file, at, count: sizes.append(count) or read(file, at, count))
    assert cause(path) is None
    assert size // MIB <= sum(sizes) / 4096 <= size // MIB + 12  # and around the biases, which are zeros
