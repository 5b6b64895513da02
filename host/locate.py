"""Finds a ComfyUI installation, and imports it into a process that is not ComfyUI's own."""

import os
import sys
from pathlib import Path

PACK = Path(__file__).absolute().parent.parent
TEST_HOST = PACK / ".dev" / "ComfyUI"


def is_comfyui(folder: Path) -> bool:
    return (folder / "main.py").is_file() and (folder / "comfy" / "sd.py").is_file()


def find_comfyui() -> Path | None:
    """COMFYUI_PATH, then the ComfyUI that the pack sits in, then the test host that scripts/dev.py fetches."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not is_comfyui(Path(named)):
            raise FileNotFoundError(f"COMFYUI_PATH is {named}, which is no ComfyUI: name the folder with its main.py")
        return Path(named).absolute()
    return next((folder for folder in (PACK.parent.parent, TEST_HOST) if is_comfyui(folder)), None)


def require_comfyui() -> Path:
    folder = find_comfyui()
    if folder is None:
        raise FileNotFoundError("ComfyUI was not found: set COMFYUI_PATH to the folder with its main.py")
    return folder


def import_comfyui(base_directory: Path) -> None:
    """Make `comfy` importable, without dynamic VRAM, and with its user and model folders under `base_directory`."""
    import torch

    sys.path.insert(0, str(require_comfyui()))
    from comfy.cli_args import args

    args.base_directory = str(base_directory)
    args.cpu = not torch.cuda.is_available()
    args.cuda_malloc = False  # only main.py can switch torch's allocator

    from . import bridge

    bridge.connect()
