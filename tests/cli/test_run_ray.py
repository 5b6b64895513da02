"""`comfy-sear run --ray`, on a real cluster on loopback."""

import json
import os
import signal
import socket
import types
from pathlib import Path

import pytest
from PIL import Image

from comfy_sear.cli.scratch import scratch_in
from support import DEVICE, GPU, slow
from support.on_ray import OFFLINE, cluster, needs_ray
from support.running import (
    BOTH_SAVERS,
    act,
    color,
    command,
    files,
    gone,
    jobs,
    picture,
    reached,
    results,
    two_savers,
    until,
    visitors,
    write,
    write_table,
)
from support.workflows import node

pytestmark = needs_ray


def test_a_worker_is_killed_and_every_output_is_delivered_once(tmp_path):
    actions = ["stall once", "stall", "raise", "pass"]
    journals = [tmp_path / action for action in actions]
    for number, action in enumerate(actions):
        Image.new("RGB", (8, 8), (0, 0, number)).save(tmp_path / f"{number}.png")  # which no worker has
        nodes = picture() | {"blank": node("LoadImage", image=f"{number}.png")}
        write(tmp_path / f"{number}.json", **nodes, last=act(action, tmp_path / action, after=["save", 0]))
    with cluster(tmp_path, 0, 0) as (run, temp), run() as process:
        victim, other = (reached(process, journal) for journal in journals[:2])
        actor, raylet = victim.parents()[:2]
        assert raylet.name().startswith("raylet") and raylet not in other.parents()
        until(lambda: list(tmp_path.glob("out/0/*.png")), 30)
        raylet.kill(), actor.kill()
        until(lambda: gone(victim.pid), 30)
        (tmp_path / "stall.go").touch()
        printed, errors = process.communicate(timeout=300)
        assert process.returncode == 1 and "2.json: node last, Act: the pan is too hot" in errors, errors
        assert "1 of 4 workflows failed" in errors, errors
        assert all(gone(pid) for journal in journals for pid in visitors(journal)) and not list(temp.glob("sear-*"))

    out = tmp_path / "out"
    assert [len(visitors(journal)) for journal in journals] == [2, 1, 1, 1]
    pictures = [(path.parent.name, Image.open(path).getpixel((0, 0))[2]) for path in sorted(out.rglob("*.png"))]
    assert pictures == [(str(number), number) for number in range(4)] and len(list(out.iterdir())) == 4
    assert sorted(Path(line).relative_to("out").as_posix() for line in printed.splitlines()) == sorted(files(out))
    assert json.loads((out / "0/report.json").read_bytes())["device"]["name"] == "cpu"
    assert [job["status"] for job in jobs(out).values()] == ["finished", "finished", "failed", "finished"]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
def test_a_table_is_checked_first_and_resumed_after_sigkill(tmp_path):
    out, heads = tmp_path / "out", ["blank.image", "last.action", "last.journal"]
    nodes = picture() | {"blank": node("LoadImage", image="absent.png"), "last": act("pass", "")}
    write(tmp_path / "0.json", **nodes)
    rows = [[f"{n}.png", action, tmp_path / f"row {n}"] for n, action in enumerate(["pass", "stall once", "pass"])]
    table = write_table(tmp_path / "rows.csv", heads, *rows)
    for number in range(2):
        Image.new("RGB", (8, 8), (0, 0, number)).save(tmp_path / f"{number}.png")
    with cluster(tmp_path, 0) as (run, _):
        with run("--csv", table) as process:
            errors = process.communicate(timeout=300)[1]
        assert process.returncode == 1 and "'2.png' in row 4" in errors and not list(out.iterdir()), errors
        Image.new("RGB", (8, 8), (0, 0, 2)).save(tmp_path / "2.png")
        with run("--csv", table) as process:
            reached(process, rows[1][2])
        with run("--csv", table, "--resume") as process:
            errors = process.communicate(timeout=300)[1]
        assert process.returncode == 0, errors
    assert [len(visitors(row[2])) for row in rows] == [1, 2, 1]
    assert [color(out / name)[2] for name, job in jobs(out).items() if job["status"] == "finished"] == [0, 1, 2]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")
@pytest.mark.parametrize(
    "stop, machines, callers, threads",
    [("SIGKILL", None, None, "2"), slow("SIGHUP", "1", "5", "1"), slow("SIGTERM", None, "5", "5")],
)
def test_a_gpus_share_of_the_cores_and_a_stopped_run(stop, machines, callers, threads, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    write(tmp_path / "0.json", **two_savers("stall", tmp_path / "stall"))
    chosen = {
        name: value and {"OMP_NUM_THREADS": value} for name, value in (("machines", machines), ("callers", callers))
    }
    folder, finished = tmp_path / "out/0", BOTH_SAVERS
    with cluster(tmp_path, "2,4", **chosen) as (run, temp), run() as process:
        comfyui = reached(process, tmp_path / "stall")
        actor = comfyui.ppid()
        assert comfyui.environ()["OMP_NUM_THREADS"] == threads
        if stop == "SIGKILL":
            until(lambda: files(folder) and len(results(folder)) == len(finished), 30)
        process.send_signal(getattr(signal, stop))
        printed = process.communicate(timeout=60)[0]
        until(lambda: gone(comfyui.pid) and gone(actor), 60)

        def cleared_by_the_next_worker():  # Ray may have killed ComfyUI before that had cleared up
            with scratch_in(temp, "sear-run-") as own:
                return list(temp.glob("sear-*")) == [own]

        until(cleared_by_the_next_worker, 30)
    assert results(folder) == finished
    assert stop == "SIGKILL" or (process.returncode == 130 and len(printed.splitlines()) == len(files(folder)))


@pytest.mark.parametrize(
    ("platform", "value", "named"), [("win32", "", True), ("win32", "1", False), ("linux", "", False)]
)
def test_a_failure_to_join_names_the_variable_that_windows_needs(platform, value, named, monkeypatch, capsys):
    from ray._private.ray_constants import ENABLE_RAY_CLUSTERS_ENV_VAR as variable

    from comfy_sear.cli import cluster

    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(cluster, "sys", types.SimpleNamespace(platform=platform))
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert cluster.run(None, f"127.0.0.1:{unheard.getsockname()[1]}", []) == 1
    assert (f"set {variable}=1" in capsys.readouterr().err) == named


def test_an_address_where_nothing_listens_fails_at_once(tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with command(tmp_path, write(tmp_path / "a.json", **picture()), "--ray", address, **OFFLINE) as process:
            errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and f"cannot join the Ray cluster at {address}" in errors


@pytest.mark.slow
def test_each_gpu_gets_one_comfyui_and_a_crash_is_retried(tmp_path):
    count = 1 if GPU else 2  # Ray hands out GPUs that do not exist, too
    write(tmp_path / "0.json", facts=node("Surroundings"), last=act("crash once", tmp_path / "crash"))
    write(tmp_path / "1.json", facts=node("Surroundings"), last=act("stall", tmp_path / "stall"))
    with cluster(tmp_path, count) as (run, _), run() as process:
        reached(process, tmp_path / "stall")
        (tmp_path / "stall.go").touch()
        errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0 and f"on {count} worker" in errors, errors
    facts = [json.loads(path.read_bytes()) for path in tmp_path.glob("out/*/facts.txt")]
    assert [each["device"] for each in facts] == [DEVICE.type] * 2 and len({each["gpus"] for each in facts}) == count
    assert len(set(visitors(tmp_path / "crash"))) == 2
