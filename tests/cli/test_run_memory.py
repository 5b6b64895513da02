"""A batch of 10,000 rows takes no more memory than a short one, in any process. With -s, this prints the figures."""

import contextlib
import functools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.on_ray import cluster, needs_ray
from support.running import act, color, command, installation, jobs, until, visitors, write, write_table
from support.workflows import ProbedServer, node

SHORT, LONG = 500, 10_000
PROMPT = "a copper pan " * 300  # so that the long table has 37 MiB
GROWTH = 20  # MiB


@contextlib.contextmanager
def place(where, tmp_path):
    if where == "ray":
        with cluster(tmp_path, 0) as (run, _):
            yield run
    elif where == "server":
        with ProbedServer(tmp_path / "base") as server:
            yield functools.partial(command, tmp_path, "0.json", "--out=out", "--server", server.url)
    else:
        # As on a machine with RAM to spare, where ComfyUI drops nothing from its cache.
        flags = [*installation(tmp_path / "base"), "--cache-ram", "0.01", "0.01"]
        yield lambda *options: command(tmp_path, "0.json", "--out=out", *options, "--", *flags)


def resident_at_the_last_row(run, count, tmp_path):
    journal = tmp_path / f"last of {count}"
    rows = [[row, f"{row // 100}/pic", f"{row} {PROMPT}", "", ""] for row in range(1, count + 1)]
    rows[-1][-2:] = "stall", journal
    heads = ["blank.color", "save.filename_prefix", "text.value", "last.action", "last.journal"]
    with run("--csv", write_table(tmp_path / "rows.csv", heads, *rows)) as process, ThreadPoolExecutor() as pool:
        printed = pool.submit(process.communicate)
        try:
            until(lambda: visitors(journal) or printed.done(), count)
            comfyui = psutil.Process(visitors(journal)[0])
            processes = {"command": psutil.Process(process.pid), "ComfyUI": comfyui}
            if comfyui.ppid() not in (process.pid, os.getpid()):
                processes["Ray's actor"] = comfyui.parent()
            sizes = {name: each.memory_info().rss / 2**20 for name, each in processes.items()}
        finally:
            (tmp_path / f"{journal.name}.go").touch()
        assert process.wait(120) == 0, printed.result()[1][-2000:]
    done = jobs(tmp_path / "out")
    assert [job["status"] for job in done.values()] == ["finished"] * count
    assert all(int.from_bytes(color(tmp_path / "out" / name), "big") == job["row"] - 1 for name, job in done.items())
    shutil.rmtree(tmp_path / "out")
    return sizes


@pytest.mark.slow
@pytest.mark.parametrize("where", ["own", "server", pytest.param("ray", marks=needs_ray)])
def test_ten_thousand_rows_run_in_flat_memory(where, tmp_path):
    write(
        tmp_path / "0.json",
        blank=node("EmptyImage", width=64, height=64, batch_size=1, color=0),
        save=node("SaveImage", images=["blank", 0], filename_prefix="pic"),
        text=node("PrimitiveString", value=""),
        show=node("PreviewAny", source=["text", 0]),
        last=act("pass", os.devnull),
    )
    with place(where, tmp_path) as run:
        short, long = (resident_at_the_last_row(run, count, tmp_path) for count in (SHORT, LONG))
    for name in short:
        print(f"{where}, {name}: {short[name]:.0f} MiB after {SHORT} rows, {long[name]:.0f} after {LONG}")
    assert [name for name in short if long[name] > short[name] + GROWTH] == []
