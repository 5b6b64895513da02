"""Whether acceleration is on, in the words with which the sidebar opens."""

from typing import Any

from ...ops.common import TENSOR_CORES


def _verdict(state: str, detail: str, remedy: str | None = None) -> dict[str, Any]:
    title, tone = {"on": ("on", "good"), "partly": ("partly on", "warning"), "off": ("off", "warning")}[state]
    return {"state": state, "tone": tone, "title": f"Acceleration is {title}", "detail": detail, "remedy": remedy}


def of(device: dict[str, Any], backends: dict[str, Any]) -> dict[str, Any]:
    """Triton decides it: the other back ends serve only a few ops."""
    triton, card = backends["triton"], device["name"]
    if device["type"] != "cuda":
        detail = "ComfyUI is not running on a CUDA GPU. Models load and stay small, and nothing is faster."
        return _verdict("off", detail, triton["remedy"])
    if not triton["available"]:
        detail = "Sear's own kernels need Triton. Without it, only attention and comfy-kitchen's ops can gain."
        return _verdict("off", detail, triton["remedy"])
    if triton["reason"]:
        detail = f"Triton {triton['reason']}. Where a kernel fails, plain PyTorch runs."
        return _verdict("partly", detail, triton["remedy"])
    if tuple(device["capability"] or ()) < TENSOR_CORES:
        return _verdict("partly", f"Sear's fastest kernels need an NVIDIA RTX 30 or later. {card} gets the others.")
    return _verdict("on", f"Sear's kernels can run on {card}. After a run, each Sear node says what its model used.")
