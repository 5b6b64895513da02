"""A node for the demo and the tests only: ComfyUI's VAE loader cannot build an H3 VAE of any size but the real one."""

import importlib
from typing import Any, ClassVar

import nodes


class MiniatureH3VAE:
    RETURN_TYPES: ClassVar = ("VAE",)
    FUNCTION = "build"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {}}

    def build(self) -> tuple[Any]:
        # ComfyUI names the pack after its path.
        pack = nodes.NODE_CLASS_MAPPINGS["SearFuseVAE"].__module__.rsplit(".", 2)[0]
        vaes = importlib.import_module(f"{pack}.bench.vaes")
        return (vaes.build(vaes.FAMILIES["h3"], miniature=True),)


NODE_CLASS_MAPPINGS = {"MiniatureH3VAE": MiniatureH3VAE}
