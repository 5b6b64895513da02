"""Sear: GGUF models and fused VAEs for ComfyUI, on kernels checked and timed on your own GPU."""

from pathlib import Path
from typing import Any

__version__ = "0.2.0"
PACK = Path(__file__).absolute().parent
WEB_DIRECTORY = "./web"


def comfy_entrypoint() -> Any:
    # Imported here so that the package also works where ComfyUI is absent.
    try:
        from .nodes import SearExtension
    except Exception:
        import logging

        # ComfyUI reduces a failing entry point to one line.
        logging.exception("Sear could not load. Run `pip install -r requirements.txt` in its folder.")
        raise
    return SearExtension()
