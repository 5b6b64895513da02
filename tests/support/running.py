"""Driving `comfy-sear run`."""

import contextlib
import csv
import json
import os
import shutil
import subprocess
import sys
import time

import psutil
from PIL import Image

from comfy_sear.headless.locate import require_comfyui
from support import ROOT
from support.workflows import RUN_NODES, node

CONTROLS, ESCAPED = "\x1b]0;x\x07\x9b2J\u202e", r"\x1b]0;x\x07\x9b2J\u202e"


def is_text(printed):
    return not set(printed) & set("\x1b\x07\x9b\u202e\r")


def write(path, **nodes):
    path.write_text(json.dumps(nodes), encoding="utf-8")
    return str(path)


def write_table(path, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def jobs(out):
    """Each folder's job.json, by the folder's name."""
    return {path.parent.name: json.loads(path.read_bytes()) for path in sorted(out.glob("[!.]*/job.json"))}


def color(folder):
    (path,) = folder.rglob("*.png")
    return Image.open(path).getpixel((0, 0))


def picture(color=0, prefix="pic"):
    return {
        "blank": node("EmptyImage", width=8, height=8, batch_size=1, color=color),
        "save": node("SaveImage", images=["blank", 0], filename_prefix=prefix),
    }


def act(action, journal, **inputs):
    return node("Act", action=action, journal=str(journal), **inputs)


def two_savers(action, journal):
    """One that finishes, with a preview and a text, and one that acts while it writes its fourth picture."""
    return {
        **picture(7),
        "preview": node("PreviewImage", images=["save", 0]),
        "text": act("pass", f"{journal}.first", after=["preview", 0]),
        "batch": node("SaveThreeOfFour", action=action, journal=str(journal), after=["text", 0]),
    }


FIRST_SAVER = {"pic_00001_.png", "preview", "text.txt"}
BOTH_SAVERS = FIRST_SAVER | {"step.safetensors", "drawing.svg", *(f"batch_0000{n}_.png" for n in (1, 2, 3))}


def results(folder):
    """The names of the nodes' files, once each picture has been read in full."""
    for path in folder.rglob("*.png"):
        Image.open(path).load()
    names = ["preview" if "_temp_" in name else name for name in files(folder)]
    assert len(names) == len(set(names))
    return set(names) - {"outputs.json", "report.json", "comfyui.log", "job.json"}


def listed(*values):
    """A PreviewAny that is called for each value."""
    items = {f"item{index}": node("PrimitiveString", value=value) for index, value in enumerate(values)}
    inputs = {f"inputs.input{index}": [name, 0] for index, name in enumerate(items)}
    trim = node("StringTrim", string=["list", 0], mode="Both")
    return {**items, "list": node("CreateList", **inputs), "trim": trim, "each": node("PreviewAny", source=["trim", 0])}


def shown(folder, node_id):
    paths = [folder / f"{node_id}.txt", *sorted(folder.glob(f"{node_id}-*.txt"))]
    return [path.read_text() for path in paths]


def visitors(journal):
    """The ids of the processes that ran an Act node."""
    return [int(line) for line in journal.read_text().split()] if journal.exists() else []


def files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def installation(base):
    (base / "custom_nodes").mkdir(parents=True)
    shutil.copy(RUN_NODES, base / "custom_nodes")
    return ["--base-directory", str(base), "--disable-api-nodes"]


def until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(**changes):
    plain = {"TRITON_INTERPRET": "0", "SEAR_CACHE_DIR": "", "PYTHONUTF8": "1", "COMFYUI_PATH": str(require_comfyui())}
    return os.environ | plain | changes


@contextlib.contextmanager
def command(cwd, *arguments, **changes):
    words = [sys.executable, str(ROOT), "run", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(words, cwd=cwd, env=environment(**changes), start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def reached(process, journal):
    """The process that runs this Act node, once one does."""
    until(lambda: visitors(journal) or process.poll() is not None)
    assert visitors(journal), process.communicate()
    return psutil.Process(visitors(journal)[0])
