"""One server through a hundred mixed prompts, with cancels, /free and a limit on its VRAM."""

import hashlib
import random
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from comfy_sear.bench import measure
from comfy_sear.headless.scratch_install import WorkflowError
from support import GPU, converted, soak
from support.workflows import ProbedServer, flatten, fusion_states, node

pytestmark = [pytest.mark.slow, converted.needs_converter]
PROMPTS, ROUND = 100, 20
MIB = 1 << 20
SLACK = {"ram": 200 * MIB, "tensors": 16 * MIB, "card": 128 * MIB, "threads": 2}


def digest(server, name, value):
    kind = value["class_type"]
    is_text = kind in ("TextGenerate", "SearGenerateText")
    shown = node("PreviewAny", source=value) if is_text else node("SaveTensor", value=value)
    graph, (end,) = flatten(value if kind == "SearSaveGGUF" else shown)
    output = server.run(graph)[end]
    if is_text:
        return output["text"][0]
    if kind == "SearSaveGGUF":
        (path,) = (server.base / "models/diffusion_models").glob("saved*")
    else:
        path = Path(output["path"][0])
        assert safetensors.torch.load(path.read_bytes())["value"].isfinite().all(), name
    data = path.read_bytes()
    path.unlink()
    return hashlib.sha256(data).hexdigest()


def cancel(server, name, value, after):
    done = threading.Event()

    def interrupt():
        while not done.wait(after):
            server.request("/interrupt", {})

    (thread := threading.Thread(target=interrupt)).start()
    try:
        with pytest.raises(WorkflowError, match="cancel"):
            digest(server, name, value)
    finally:
        done.set()
        thread.join()


def in_use_once_freed(server):
    server.free()
    (used,) = server.run({"0": node("MemoryInUse")})["0"]["used"]
    return used


@pytest.mark.parametrize(
    "gigabytes, manager",
    [(12, []), *(pytest.param(1.5, flags, marks=pytest.mark.gpu) for flags in ([], ["--disable-dynamic-vram"]))],
    ids=["12 GB", "1.5 GB", "1.5 GB, classic"],
)
def test_a_hundred_mixed_prompts(gigabytes, manager, tmp_path):
    """The card must be otherwise idle, since its free memory sets the limit. In 1.5 GB most of the models stream."""
    (long, short), own = soak.jobs(ProbedServer(tmp_path)), random.Random(0)
    limit = ["--reserve-vram", str(torch.cuda.mem_get_info()[0] / measure.GIB - gigabytes - 1)] if GPU else []
    work, digests, levels, cancels = {name: job(False) for name, job in long.items()} | short, {}, [], 0
    with ProbedServer(tmp_path, *manager, *limit) as server:
        digest(server, "flux", work["flux"])  # torch runs a process's first attention with another kernel
        names, last = [], "flux"
        for index in range(1, PROMPTS + 1):
            while not names or names[-1] == last:  # ComfyUI would answer a repeat from its cache
                names = own.sample(list(work), len(work))
            last = name = names.pop()
            if index % 6 == 0 and name in long and name in digests:
                cancel(server, name, long[name](True), own.uniform(0.05, 1.5))
                cancels += 1
            else:
                result = digest(server, name, work[name])
                assert digests.setdefault(name, result) == result, f"prompt {index}, {name}"
            if index % ROUND == 0:
                levels.append(in_use_once_freed(server))
                print(index, levels[-1], flush=True)
            elif index % 7 == 0:
                server.request("/free", {"unload_models": True})
        report = server.request("/sear/report")

    log = server.log.read_text(encoding="utf-8").partition("got prompt")[2]  # before it, ComfyUI may lack extras
    assert cancels and log and "Traceback" not in log and "memory leak" not in log and "retrying with tiled" not in log
    assert "pin_count" not in log  # asking dynamic VRAM for its free memory from inside a layer
    assert fusion_states(report) == {"fused"}
    assert not [v for op in report["ops"] for v in op["candidates"] if v["status"] == "raised"]
    assert len(set(digests.values())) == len(work)
    # By the second round every kernel has been compiled and tuned.
    assert not {what for what, slack in SLACK.items() if levels[-1][what] > levels[1][what] + slack}, levels
    if GPU:
        ours = {op["op"] for op in report["ops"] if op["chosen"].startswith(("triton", "cuda"))}
        assert ours >= {"linear", "int8_linear", "conv3d", "project", "experts"}
