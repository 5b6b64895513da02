"""The benchmark. Each suite is a module whose `run(job)` yields rows, having checked each result before timing it."""

from dataclasses import dataclass
from pathlib import Path

SUITES = (
    "steps", "defaults", "flux", "streamed", "dit", "vae", "encoder", "language", "linear", "prefill", "kernels",
    "attention", "lookup", "startup", "quantize",
)  # fmt: skip
STEP_MODELS = (
    "flux", "flux-int8", "flux-compiled", "flux-checks", "flux-misses", "flux-patches", "flux-loras", "flux-outliers",
    "qwen", "z-image", "krea2", "sdxl", "wan", "wan-checks", "wan720-chunks", "h3", "h3-checks", "h3-chunks", "ltx2",
)  # fmt: skip
VAE_FAMILIES = ("sd", "wan2.1", "wan2.2", "hunyuan", "ltx", "h3", "flux2", "hunyuan1.5")


@dataclass(frozen=True)
class Sweep:
    """What the prefill suite covers, then the vae suite, and then the steps suite."""

    types: tuple[str, ...] = ("Q4_K", "Q5_K", "Q6_K", "Q8_0")
    shapes: tuple[tuple[int, int], ...] = ((9216, 2560), (2560, 9216), (8192, 2560), (4096, 2560), (2560, 4096))
    tokens: tuple[int, ...] = (23, 64, 128, 300, 512)
    samples: int = 5
    families: tuple[str, ...] = VAE_FAMILIES
    file: Path | None = None  # a VAE to measure in place of those
    size: tuple[int, int, int] | None = None  # frames, height and width, in place of each family's own
    models: tuple[str, ...] = STEP_MODELS
