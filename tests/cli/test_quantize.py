"""`comfy-sear quantize`: its flags, what it prints, and what it leaves on the disk."""

import errno
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from comfy_sear.gguf.making import encoder, mixes, output
from comfy_sear.ops import quantize as op
from support import ROOT, error
from support.making import command, dense, quantised, save, stranger, types, values
from support.running import CONTROLS, ESCAPED, is_text

TENSORS = dense(stranger())


@pytest.fixture
def source(tmp_path):
    (tmp_path / "models").mkdir()
    return save(tmp_path / "models/in.safetensors", TENSORS)


def beside(source):
    return {path.name for path in source.parent.iterdir()} - {source.name}


def started(source, *words, **options):
    words = [sys.executable, ROOT, "quantize", source, source.with_name("out.gguf"), *words]
    return subprocess.Popen(words, cwd=source.parent.parent, stderr=subprocess.PIPE, text=True, **options)


@pytest.mark.parametrize("name", mixes.names())
def test_every_type_and_mix_gives_the_error_that_its_bits_allow(source, name):
    tensors = TENSORS | dense({"tower.0.widen.weight": (288, 256)})
    path = quantised(save(source, tensors), "--type", name.lower())
    kinds, got = types(path), values(path)
    assert kinds["tower.0.widen.weight"] == mixes.MIXES[name].base
    for key in (key for key in kinds if kinds[key] != "F32"):
        code_bits = int(re.search(r"\d+", kinds[key])[0])  # the rest of a type's bits are its scales'
        assert error(got[key], tensors[key]) < 1.5 * 2**-code_bits


def test_it_ends_with_the_size_and_the_largest_errors(source, capsys):
    spiky = TENSORS["tower.1.grow.weight"].index_fill(1, torch.arange(0, 256, 32), 0.5)
    tensors = {key.replace("tower", f"tower{CONTROLS}"): value for key, value in TENSORS.items()}
    tensors[name := f"tower{CONTROLS}.1.grow.weight"] = spiky
    path = quantised(save(source, tensors), "--type", "Q4_0")
    printed = capsys.readouterr().out
    assert is_text(printed) and printed.startswith(f"out.gguf: {path.stat().st_size / 1e3:.1f} kB")
    errors = {key: error(value, tensors[key]) for key, value in values(path).items()}
    worst = sorted(errors, key=errors.get, reverse=True)[:5]
    assert worst[0] == name and re.findall(r"([\d.]+)%  Q4_0 +(.*)", printed) == [
        (f"{100 * errors[key]:.2f}", key.replace(CONTROLS, ESCAPED)) for key in worst
    ]


@pytest.mark.parametrize(("size", "most"), [("175kB", 175_000), ("0.2 MiB", 209_715), ("230000", 230_000)])
def test_fit_fills_the_size_and_never_passes_it(source, size, most):
    # The largest step between two types of one of its tensors is from Q8_0 to BF16.
    assert most - 64 * 256 < quantised(source, "--fit", size).stat().st_size <= most


def test_fit_gives_bits_to_a_tensor_that_is_hard_to_quantise(source):
    easy = TENSORS["tower.0.grow.weight"].sign()  # which two bits hold
    kinds = types(quantised(save(source, TENSORS | {"tower.0.grow.weight": easy}), "--fit", "185kB"))
    assert kinds["tower.0.grow.weight"] == "Q2_K" and mixes.bits(kinds["tower.1.grow.weight"]) >= 4.25


def test_one_huge_row_does_not_make_a_tensor_look_easy(source):
    spiky = TENSORS["tower.0.grow.weight"].clone()
    spiky[0, 0] = 1000
    kinds = types(quantised(save(source, TENSORS | {"tower.0.grow.weight": spiky}), "--fit", "185kB"))
    assert mixes.bits(kinds["tower.0.grow.weight"]) >= 4.25


def test_a_size_too_small_is_refused_with_the_least_that_works(source, capsys):
    assert command(source, source.with_name("out.gguf"), "--fit", "0") == 1 and not beside(source)
    least = int(
        re.search(r"cannot be made smaller than .* \(([\d,]+) bytes", capsys.readouterr().err)[1].replace(",", "")
    )
    assert quantised(source, "--fit", least).stat().st_size == least
    assert set(types(quantised(source, "--fit", "1GB", name="large.gguf")).values()) == {"BF16", "F32"}


@pytest.mark.parametrize("flags", [[], ["--fit", "big"], ["--fit", "1GB", "--type", "Q8_0"]])
def test_it_needs_one_type_or_one_size(source, flags):
    with pytest.raises(SystemExit, match="2"):
        command(source, source.with_name("out.gguf"), *flags)


@pytest.mark.parametrize(
    ("out", "kind", "words"),
    [
        ("out.gguf", "Q9", "there is no type 'Q9'. Choose from BF16, F16, Q8_0"),
        ("out.safetensors", "Q8_0", "a name that ends in .gguf"),
        ("absent/out.gguf", "Q8_0", "'out.gguf' cannot be written"),
        (f"{'n' * 300}.gguf", "Q8_0", "cannot be written"),
    ],
)
def test_a_wrong_type_or_output_is_refused_before_any_work(source, capsys, monkeypatch, out, kind, words):
    monkeypatch.setattr(op, "quantize", None)
    assert command(source, source.parent / out, "--type", kind) == 1
    assert words in capsys.readouterr().err and not beside(source)


def test_no_file_is_replaced(source, capsys):
    path = quantised(source)
    before = path.read_bytes()
    for given in (source, path):
        assert command(given, path, "--type", "Q4_0") == 1
        assert "'out.gguf' exists already" in capsys.readouterr().err
    assert path.read_bytes() == before and beside(source) == {"out.gguf"}


def meanwhile(monkeypatch, action):
    """Once the file is being written."""
    real = op.quantize
    monkeypatch.setattr(op, "quantize", lambda *args: (action(), real(*args))[1])


@pytest.mark.parametrize("links", [True, False])
def test_nor_is_one_that_appears_meanwhile_and_the_work_is_kept(source, capsys, monkeypatch, links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links here")

    expected, path = quantised(source, name="first.gguf").read_bytes(), source.with_name("out.gguf")
    if not links:
        monkeypatch.setattr(os, "link", refuse)
    meanwhile(monkeypatch, lambda: path.write_bytes(b"theirs"))
    assert command(source, path, "--type", "Q8_0") == 1 and "out-2.gguf" in capsys.readouterr().err
    assert path.read_bytes() == b"theirs" and source.with_name("out-2.gguf").read_bytes() == expected
    assert beside(source) == {"first.gguf", "out.gguf", "out-2.gguf"}


def test_an_input_that_changes_meanwhile_gives_no_file(source, capsys, monkeypatch):
    meanwhile(monkeypatch, lambda: os.utime(source, (0, 0)))
    assert command(source, source.with_name("out.gguf"), "--type", "Q8_0") == 1
    assert "has changed on disk" in capsys.readouterr().err and not beside(source)


@pytest.mark.parametrize("flags", [("--type", "Q8_0"), ("--fit", "200kB")])
def test_room_on_the_disk_is_checked_first(source, capsys, monkeypatch, flags):
    usage = shutil.disk_usage(source)._replace(free=150_000)
    monkeypatch.setattr(output.shutil, "disk_usage", lambda path: usage)
    monkeypatch.setattr(op, "quantize", None)
    assert command(source, source.with_name("out.gguf"), *flags) == 1
    assert "its disk has 150.0 kB free: make room" in capsys.readouterr().err and not beside(source)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_disk_that_fills_leaves_nothing(source, capsys):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        status = command(source, source.with_name("out.gguf"), "--type", "Q8_0")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "cannot be written (File too large)" in capsys.readouterr().err and not beside(source)


def test_the_bytes_depend_on_neither_the_threads_nor_the_slabs(source, monkeypatch):
    save(source, dense(stranger(width=1024)))
    with started(source, "--fit", "750kB", env=os.environ | {"OMP_NUM_THREADS": "3"}) as process:
        assert process.wait() == 0
    monkeypatch.setattr(encoder, "SLAB_WEIGHTS", {"cpu": 5000, "gpu": 5000})
    monkeypatch.setattr("comfy_sear.cli.quantize.WORKERS", {"cpu": 3, "cuda": 0})
    again = quantised(source, "--fit", "750kB", name="again.gguf")
    assert again.read_bytes() == source.with_name("out.gguf").read_bytes()


@pytest.mark.cpu
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of mapped pages")
def test_it_estimates_the_time_takes_less_memory_than_a_tensor_and_leaves_nothing_when_stopped(source):
    tensors = dict(TENSORS)
    tensors["tower.0.grow.weight"] = TENSORS["tower.0.grow.weight"].repeat(128, 64)  # 537 MB in float32
    with started(save(source, tensors), "--type", "Q4_K") as process:
        watched, held = psutil.Process(process.pid), []
        while not beside(source) and process.poll() is None:
            time.sleep(0.01)
        for _ in range(30):
            held.append((memory := watched.memory_info()).rss - memory.shared)
            time.sleep(0.1)
        line = next(line for line in process.stderr if "%" in line)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 130 and not beside(source)
    assert re.fullmatch(r"Quantising: \d+%, about \d+ (s|min) left\n", line)
    assert max(held) < 4 * tensors["tower.0.grow.weight"].numel()
