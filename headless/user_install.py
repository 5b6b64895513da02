"""A ComfyUI of our own on the user's installation: it reads their folders, and writes to a scratch one."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from .locate import PACK, find_base
from .process import Process

COMPANION = "sear-run"
WHITELIST = "--whitelist-custom-nodes"
NOT_WITH_CPU = {"--gpu-only", "--highvram", "--lowvram", "--novram"}  # ComfyUI's parser refuses these beside --cpu


class PrivateComfyUI(Process):
    """It delivers its files to folders in `out`. `scratch` is deleted if the process that owns this one is killed."""

    def __init__(self, out: Path, scratch: Path, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        self._output, self.temp = scratch / "output", scratch / "temp"
        source, companion = PACK / "headless" / "companion", scratch / "nodes" / COMPANION
        companion.mkdir(parents=True, exist_ok=True)
        for file in source.glob("*.py"):
            shutil.copyfile(file, companion / file.name)
        paths = scratch / "paths.yaml"
        paths.write_text(json.dumps({"sear": {"custom_nodes": "nodes"}}), encoding="utf-8")
        flags = [
            *(("--base-directory", str(base)) if (base := find_base()) else ()),
            # ComfyUI empties its temp folder as it starts, and the user's own may be running.
            *("--temp-directory", str(scratch)),
            *("--max-upload-size", "1e9"),  # in MB: only the command sends it files
            *_with_companion(_for_this_machine(flags)),
            *("--extra-model-paths-config", str(paths)),
        ]
        own = {"PACK": PACK, "OUT": out.absolute(), "SCRATCH": scratch, "OWNER": os.getpid()}
        environment = {**environment, **{f"SEAR_RUN_{name}": str(value) for name, value in own.items()}}
        super().__init__(flags, environment, scratch / "comfyui.log")

    def start(self) -> None:
        shutil.rmtree(self._output, ignore_errors=True)  # what a crash left half written
        self._output.mkdir(exist_ok=True)
        super().start()


def _for_this_machine(flags: Sequence[str]) -> list[str]:
    if "--cpu" not in flags and (any(flag.startswith("--directml") for flag in flags) or _has_gpu()):
        return list(flags)
    return [*(flag for flag in flags if flag not in NOT_WITH_CPU), "--cpu"]


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available() or torch.xpu.is_available() or torch.backends.mps.is_available()


def _with_companion(flags: list[str]) -> list[str]:
    """The companion has to load under --disable-all-custom-nodes too, and a second whitelist replaces the first."""
    words = [word for flag in flags for word in (flag.split("=", 1) if flag.startswith(f"{WHITELIST}=") else [flag])]
    listed = [extended for word in words for extended in ((word, COMPANION) if word == WHITELIST else (word,))]
    return listed if WHITELIST in listed else [*listed, WHITELIST, COMPANION]
