"""`comfy-sear install`: makes a Sear that pip installed visible to ComfyUI."""

import argparse
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path

from .common import Commands, fail, say


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("install", help="make ComfyUI load this pip-installed Sear")
    parser.add_argument("comfyui", type=Path, metavar="COMFYUI_DIR", help="the folder that holds custom_nodes")
    parser.add_argument("--force", action="store_true", help="even if ComfyUI seems to run on another Python")
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    from ..headless import locate
    from ..host import stub

    try:
        base = locate.base_in(options.comfyui)
    except FileNotFoundError as error:
        return fail(str(error))
    custom_nodes = base / "custom_nodes"
    if copies := stub.drop_ins(custom_nodes):
        return fail(f"ComfyUI already loads Sear from {copies[0]}. Remove that folder to use pip's copy instead.")
    if not list(importlib.metadata.distributions(name="comfy-sear")):
        return fail(
            f"pip has not installed Sear in {sys.executable}. Do that, or move {locate.PACK} to {custom_nodes}."
        )
    if not options.force and (doubt := wrong_python(base)):
        return fail(f"{doubt}. Install Sear with the Python that starts ComfyUI; if that is this one, add --force.")
    (folder, *_) = stub.stubs(custom_nodes) or [custom_nodes / stub.NAME]
    if os.path.lexists(folder) and not stub.is_stub(folder):
        return fail(f"{folder} exists, and this command did not make it. Move it away, then try again.")
    try:
        stub.write(folder)
    except OSError as error:
        return fail(f"cannot write {folder} ({error.strerror}). Run this as a user who may write to {custom_nodes}.")
    say(f"Wrote {folder}. Restart ComfyUI to load Sear; to undo this, delete that folder.")
    return 0


def wrong_python(base: Path) -> str | None:
    """Why the running Python seems not to be this ComfyUI's."""
    from ..headless.locate import other_python

    if other := other_python(base):
        return f"ComfyUI has a Python of its own, {other}, and this is {sys.executable}"
    if absent := [name for name in ("torch", "torchsde") if importlib.util.find_spec(name) is None]:
        return f"ComfyUI needs {' and '.join(absent)}, which {sys.executable} lacks"
    return None
