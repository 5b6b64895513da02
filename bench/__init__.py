"""The benchmark. Each suite is a module whose `run(job)` yields rows, having checked each result before timing it."""

from dataclasses import dataclass

SUITES = ("flux", "h3", "encoder", "linear", "prefill", "kernels")


@dataclass(frozen=True)
class Sweep:
    """What the prefill suite covers."""

    types: tuple[str, ...] = ("Q4_K", "Q5_K", "Q6_K", "Q8_0")
    shapes: tuple[tuple[int, int], ...] = ((9216, 2560), (2560, 9216), (8192, 2560), (4096, 2560), (2560, 4096))
    tokens: tuple[int, ...] = (23, 64, 128, 300, 512)
    samples: int = 5
