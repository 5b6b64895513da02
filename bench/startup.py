"""What compiling and tuning add to a server's first Flux image and first Bonsai text, and what is left after a restart.

Each figure is a prompt's time less that of the same prompt after /free, which loads the models again but finds every
kernel ready. A prompt with Sear's kernels off goes first, since stock ComfyUI also pays for starting CUDA's libraries.
"""

import functools
import json
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch

from ..dispatch import PRECISIONS
from ..headless.client import Workflow
from ..headless.scratch_install import Server
from . import language_models, measure, models, vaes, weights
from .streamed import NODES

MAX_ADDED_AFTER_RESTART_S = 3.0


class Case(NamedTuple):
    work: str
    workflow: Callable[[str, int], Workflow]  # takes the back end and a size
    sizes: tuple[int, ...]  # the first is timed, and the rest share its buckets
    max_added_s: float


def _node(class_type: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": class_type, "inputs": inputs}


def _ending(result: str) -> Workflow:
    return {
        "digest": _node("SearBenchDigest", value=[result, 0]),
        "report": _node("SearKernelReport", after=[result, 0]),
    }


def _flux(precision: str, job: measure.Job, folder: Path) -> Case:
    shapes = models.flux(job.miniature)
    for name in ("diffusion_models", "vae"):
        (folder / name).mkdir(parents=True)
    weights.write_gguf(folder / "diffusion_models/flux.gguf", shapes, "Q4_K", "flux", job.device)
    safetensors.torch.save_file(vaes.weights(vaes.FAMILIES["sd"], False), folder / "vae/flux.safetensors")

    def workflow(backend: str, height: int) -> Workflow:
        sampling = {"seed": 0, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
        sampling["steps"] = 20 if precision == "fast" and backend != "torch" else 4  # or few layers would be in int8
        text = {"positive": ["text", 0], "negative": ["text", 0]}
        return {
            "model": _node("SearLoadDiffusionModel", unet_name="flux.gguf", precision=precision, backend=backend),
            "vae": _node("SearLoadVAE", vae_name="flux.safetensors", backend=backend),
            "text": _node("SearBenchConditioning", width=shapes["txt_in.weight"][1], tokens=512),
            "blank": _node("EmptySD3LatentImage", width=side, height=height, batch_size=1),
            "latent": _node("KSampler", model=["model", 0], latent_image=["blank", 0], **text, **sampling),
            "image": _node("VAEDecode", samples=["latent", 0], vae=["vae", 0]),
            **_ending("image"),
        }

    side = 128 if job.miniature else 1024
    name, most = ("Flux.1 image and VAE", 30) if precision == "strict" else ("Flux.1 image and VAE, fast", 45)
    return Case(name, workflow, (side, side - 16), most)


def _bonsai(job: measure.Job, folder: Path) -> Case:
    (folder / "LLM").mkdir(parents=True)
    language_models.write(folder / "LLM/bonsai.gguf", language_models.bonsai_27b(job.miniature), job.device)

    def workflow(backend: str, length: int) -> Workflow:
        options = {"max_length": 2 if backend == "torch" else 16, "sampling_mode": "off", "use_default_template": False}
        return {
            "model": _node("SearLoadLanguageModel", model_name="bonsai.gguf", backend=backend),
            "text": _node("TextGenerate", clip=["model", 0], prompt="x" * length, **options),
            **_ending("text"),
        }

    return Case("Bonsai 2 27B text", workflow, (200, 193, 257, 130), 45)


def _timed(server: Server, workflow: Workflow) -> tuple[float, str, list[dict[str, Any]]]:
    """Milliseconds from unloaded models, the result's digest, and the choices that were made for it."""
    server.free()
    start = time.perf_counter()
    outputs = server.run(workflow)
    ms = (time.perf_counter() - start) * 1e3
    ops = json.loads(outputs["report"]["text"][0])["ops"]
    return ms, outputs["digest"]["text"][0], [op for op in ops if op["backend"] != "torch"]


def _rows(base: Path, case: Case) -> Iterator[measure.Row]:
    compiled = base / "triton"
    caches = {"TRITON_CACHE_DIR": str(compiled), "SEAR_CACHE_DIR": str(base / "choices")}
    digests = set()
    for when, limit in (("first run", case.max_added_s), ("after a restart", MAX_ADDED_AFTER_RESTART_S)):
        work = f"{case.work}, {when}"
        with Server(base, extra_nodes=[NODES], environment=caches) as server:
            server.run(case.workflow("torch", case.sizes[0]))
            (first_ms, first, ops), (later_ms, later, _) = (
                _timed(server, case.workflow("auto", case.sizes[0])) for _ in range(2)
            )
            digests |= {first, later}
            if len(digests) > 1:
                raise measure.WrongResult(f"{work}: one seed gave different bytes")
            kernels = set(compiled.glob("*/*.cubin"))
            for size in case.sizes[1:] if when == "first run" else ():
                server.run(case.workflow("auto", size))
                if more := {path.stem for path in set(compiled.glob("*/*.cubin")) - kernels}:
                    raise measure.WrongResult(f"{work}: size {size} compiled {', '.join(sorted(more))} again")
        yield measure.Row(
            work, "every kernel ready", first_ms, later_ms, None, None, ops=ops, cases=[{"kernels": len(kernels)}],
            max_added_s=limit,
        )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    if job.device.type != "cuda":
        print("Nothing is compiled or tuned without a GPU, so the startup suite is left out.")
        return
    makers: list[Callable[[measure.Job, Path], Case]] = [functools.partial(_flux, each) for each in PRECISIONS]
    for make in (*makers, _bonsai):
        base = job.scratch / "startup"
        case = make(job, base / "models")
        measure.release_models()
        yield from _rows(base, case)
        shutil.rmtree(base)
