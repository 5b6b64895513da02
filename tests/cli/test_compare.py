"""`comfy-sear compare`, from the command line to a ComfyUI that it starts."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from comfy_sear.bench import models, weights
from comfy_sear.cli import main
from support import GPU, ROOT, oracle_weights
from support.running import CONTROLS, act, environment, installation, is_text, picture, visitors, write
from support.workflows import PROBE_NODES, flatten, node, sampler


@pytest.fixture
def compare(tmp_path):
    flags = installation(tmp_path / "base")
    for extra in PROBE_NODES:
        shutil.copy(extra, tmp_path / "base/custom_nodes")

    def compare(*arguments, status=0):
        words = [sys.executable, str(ROOT), "compare", *arguments, "--", *flags]
        done = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True, encoding="utf-8")
        assert done.returncode == status, done.stderr
        folder = tmp_path / "sear-output/compare"
        assert list(folder.parent.iterdir()) == [folder]
        return done, folder, json.loads((folder / "compare.json").read_bytes())

    return compare


def pixels(folder):
    (path,) = folder.glob("*.png")
    return np.asarray(Image.open(path))


def holds(sheet, part):
    corners = np.argwhere((sheet == part[0, 0]).all(axis=-1))
    return any(np.array_equal(sheet[y : y + part.shape[0], x : x + part.shape[1]], part) for y, x in corners)


def test_a_stock_workflow_runs_with_sear_off_at_strict_and_at_fast(compare, tmp_path):
    (folder := tmp_path / "base/models/diffusion_models").mkdir(parents=True)
    source = weights.write_gguf(tmp_path / "flux.gguf", models.flux(miniature=True), "Q8_0")
    safetensors.torch.save_file(oracle_weights(source), folder / "flux.safetensors")
    model = node("UNETLoader", unet_name="flux.safetensors", weight_dtype="default")
    empty = node("EmptySD3LatentImage", width=64, height=64, batch_size=1)
    latent = sampler(model, models.MINIATURE_TEXT_WIDTH, empty, steps=3)
    image = node("VAEDecode", samples=latent, vae=node("MiniatureVAE", family="sd"))
    savers = (
        node("SaveImage", images=image, filename_prefix="a"),
        node("SaveLatent", samples=latent, filename_prefix="b"),
    )
    done, out, result = compare(write(tmp_path / "flux.json", **flatten(*savers)[0]))

    off, strict, fast = result["runs"]
    assert [run["label"] for run in result["runs"]] == ["Sear off", "strict", "fast"]
    assert {path.name for path in out.iterdir()} == {"1", "2", "3", "compare.json", "compare.png"}
    for run in result["runs"]:
        assert 0 < 2 * run["seconds_per_step"] < run["seconds"] and (run["peak_vram"] is not None) == GPU
        report = json.loads((out / run["folder"] / "report.json").read_bytes())
        assert [(each["work"], each["cached"]) for each in report["prompt"]["nodes"]] == [
            ("sample", False),
            ("decode", False),
        ]
        assert {op["precision"] for op in report["ops"]} == (set() if run is off else {run["label"]})
        assert "Requested to load" not in (out / run["folder"] / "comfyui.log").read_text(encoding="utf-8")
        assert f"{run['seconds_per_step']:.3g} s" in done.stdout
    assert not off["lines"] and not off["outputs"]
    for run in (strict, fast):
        assert "2 of 2 blocks fused" in run["lines"][0] and run["lines"][0] in done.stdout
        assert [each["kind"] for each in run["outputs"]] == ["picture", "latent"]
        assert all(each["verdict"] == "identical" or each["psnr"] > 30 for each in run["outputs"])
    assert holds(pixels(out), pixels(out / "3"))


def test_values_are_compared_with_the_first_that_ran_and_a_failure_stops_no_other(compare, tmp_path):
    journal = tmp_path / "journal"
    nodes = picture() | {"act": act("pass", journal, after=["save", 0])}
    workflow = write(tmp_path / f"pan{CONTROLS}.json", **nodes)
    colors = [f"--set=blank.color={value}" for value in (0x102030, 0x102038)]
    failing = write(tmp_path / "bad.json", **nodes | {"act": act("raise", tmp_path / "other")})
    done, out, result = compare(failing, workflow, *colors, "--set=blank.width=16", status=1)

    assert result["reference"] == 2 and [bool(run["errors"]) for run in result["runs"]] == [True, True, False, False]
    assert "the pan is too hot" in done.stderr and "too hot" in (out / "1-warm-up/comfyui.log").read_text("utf-8")
    first, second = pixels(out / "3"), pixels(out / "4")
    assert first.shape == (8, 16, 3) and tuple(second[0, 0]) == (0x10, 0x20, 0x38)
    expected = peak_signal_noise_ratio(first, second)
    found = {each["kind"]: each for each in result["runs"][3]["outputs"]}
    assert found["picture"]["psnr"] == pytest.approx(expected) and found["text"]["verdict"] == "identical"
    assert f"{expected:.1f} dB" in done.stdout and is_text(done.stdout + done.stderr)
    assert holds(pixels(out), first) and holds(pixels(out), second)
    a, b, c, d = visitors(journal)
    assert a == b != c == d


@pytest.mark.slow
def test_finished_runs_are_kept_if_comfyui_does_not_start_again(compare, tmp_path):
    journal = tmp_path / "journal"
    dies = f"import os\nif os.path.exists({str(journal)!r}):\n    os._exit(7)\nNODE_CLASS_MAPPINGS = {{}}\n"
    (tmp_path / "base/custom_nodes/fragile.py").write_text(dies)
    workflow = write(tmp_path / "pan.json", **picture(), act=act("pass", journal, after=["save", 0]))
    _, _, result = compare(workflow, "--set=blank.color=1", "--set=blank.color=2", status=1)
    first, second = result["runs"]
    assert first["seconds"] is not None and not first["errors"] and "did not start" in second["errors"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lost.json"], "lost.json cannot be read"),
        (["a.json", "--set=blank.color=1", "--set=blank.color=red"], "color takes a number"),
        (["a.json", "--", "--cache-none"], "leave out --cache-none"),
        (["a.json", "--", "--listen"], "this ComfyUI is private"),
    ],
)
def test_bad_input_is_named_before_anything_starts(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.json", **picture())
    assert main(["compare", *arguments]) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "sear-output").exists()
