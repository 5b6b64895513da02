"""`comfy-sear run` on a ComfyUI that it starts. The demo's test covers one in which Sear is not installed."""

import json
import os
import signal

import psutil
import pytest
from PIL import Image

from comfy_sear.cli.runner import KEPT_UPLOADS
from comfy_sear.headless.scratch_install import copy_pack
from support import DEVICE
from support.running import (
    act,
    color,
    command,
    files,
    gone,
    installation,
    jobs,
    picture,
    reached,
    until,
    visitors,
    write,
    write_table,
)
from support.workflows import node


@pytest.mark.skipif(os.name == "nt", reason="Windows sends Ctrl-C to a whole console")
@pytest.mark.parametrize("moment", ["restarting", pytest.param("running", marks=pytest.mark.slow)])
def test_a_batch_on_the_users_installation_survives_a_crash_and_ends_with_ctrl_c(moment, tmp_path):
    base, out = tmp_path / "my Cömfy", tmp_path / "résultats 1.0"
    flags = installation(base)
    pack = copy_pack(tmp_path / "shared/nodes/any name")
    (tmp_path / "paths.yaml").write_text("shared:\n  base_path: shared\n  loras: loras\n  custom_nodes: nodes\n")
    loras = [base / "models/loras/a.pt", base / "output/loras/b.pt", tmp_path / "shared/loras/c.pt"]
    for path in (*loras, base / "temp/preview.png", base / "input/in.png"):
        path.parent.mkdir(parents=True)
        path.touch()
    Image.new("RGB", (8, 8), (1, 2, 3)).save(base / "input/in.png")
    before = files(base)

    crash, stall = tmp_path / "crash", tmp_path / "stall"
    first = {"blank": node("LoadImage", image="in.png"), "save": picture(prefix="wait...")["save"]}
    write(tmp_path / "1.json", **first, facts=node("Surroundings"), unlisted=node("SaveUnlisted"))
    write(tmp_path / "2.json", **first)
    write(tmp_path / "3.json", **picture(3), last=act("crash", crash, after=["save", 0]))
    write(tmp_path / "4.json", **picture(4), last=act("stall", stall, after=["save", 0]))
    flags += ["--lowvram", "--extra-model-paths-config", "paths.yaml"]
    with command(tmp_path, "?.json", "--out", out.name, "--", *flags) as process:
        crashed, parent = until(lambda: visitors(crash) or process.poll()), psutil.Process(process.pid)
        (comfyui,) = until(lambda: [child for child in parent.children() if child.pid not in crashed])
        until(lambda: comfyui.cpu_times().user > 0.1)
        if moment == "running":
            assert reached(process, stall) == comfyui
        process.send_signal(signal.SIGINT)
        printed, errors = process.communicate(timeout=60)
        assert process.returncode == 130 and gone(comfyui.pid) and "Traceback" not in errors
    assert "3.json: ComfyUI died with status 9" in errors

    finished = {"wait..._00001_.png", "outputs.json", "report.json", "comfyui.log", "job.json"}
    assert files(out / "1") == finished | {"facts.txt", "checkpoints/unlisted.bin"} and files(out / "2") == finished
    cut_short = [3, 4] if moment == "running" else [3]
    assert all(files(out / str(number)) == {"pic_00001_.png", "comfyui.log", "job.json"} for number in cut_short)
    colors = [Image.open(path).getpixel((0, 0)) for path in sorted(out.rglob("*.png"))]
    assert colors == [(1, 2, 3), (1, 2, 3), *((0, 0, number) for number in cut_short)]
    assert len(printed.splitlines()) == len(files(out)) and len(list(out.iterdir())) == len(colors)

    log = (out / "1/comfyui.log").read_bytes()
    assert b"got prompt" in log and b"\x1b" not in log

    facts = json.loads((out / "1/facts.txt").read_bytes())
    assert facts["packs"] == [str(pack)] and facts["choices"][0].startswith(str(base / "user"))
    assert facts["loras"] == [path.name for path in loras] and facts["device"] == DEVICE.type
    assert {name for name in files(base) if "__pycache__" not in name} == before


def test_local_files_reach_it_without_entering_the_users_folders(tmp_path):
    base, out, journal, count = tmp_path / "base", tmp_path / "sear-output", tmp_path / "last", KEPT_UPLOADS + 4
    flags, rows = installation(base), [[f"{number}.png", "pass", os.devnull] for number in (*range(count), 0)]
    for number in range(count):
        Image.new("RGB", (8, 8), (0, 0, number)).save(tmp_path / f"{number}.png")
    rows[-1][1:] = "stall", journal
    table = write_table(tmp_path / "rows.csv", ["blank.image", "last.action", "last.journal"], *rows)
    nodes = picture() | {"blank": node("LoadImage", image="absent.png"), "last": act("pass", journal)}
    with command(tmp_path, write(tmp_path / "a.json", **nodes), "--csv", table, "--", *flags) as process:
        reached(process, journal)
        assert len(list(out.glob(".running-*/temp/sear/*"))) <= KEPT_UPLOADS + 1
        (tmp_path / "last.go").touch()
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 0, errors
    assert [color(out / name)[2] for name in jobs(out)] == [*range(count), 0] and not list(base.rglob("*.png"))


def test_a_killed_run_leaves_no_comfyui(tmp_path):
    flags = [*installation(tmp_path / "base"), "--cpu", "--disable-all-custom-nodes", "--whitelist-custom-nodes=other"]
    with command(tmp_path, write(tmp_path / "a.json", **picture()), "--", *flags) as process:
        (comfyui,) = until(psutil.Process(process.pid).children, 60)
    try:
        until(lambda: gone(comfyui.pid), 60)
    finally:
        if not gone(comfyui.pid):
            comfyui.kill()
    assert not list((tmp_path / "sear-output").iterdir())


def test_a_comfyui_that_cannot_start_is_quoted(tmp_path):
    with command(tmp_path, write(tmp_path / "a.json", **picture()), "--", "--cpu", "--no-such-flag") as process:
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "did not start" in errors and "unrecognized arguments: --no-such-flag" in errors
