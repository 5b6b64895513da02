"""A custom node that `comfy-sear run` adds, last of all, to the ComfyUI that it starts.

It is copied out of the pack, so it imports none of it. The command shares `folder` and `outputs`, which therefore, like
this file, import nothing of ComfyUI's as they load.
"""

import os
from typing import Any


async def comfy_entrypoint() -> Any:
    import nodes
    from comfy_api.latest import ComfyExtension

    class Companion(ComfyExtension):
        async def get_node_list(self) -> list[type]:
            return []

    # Sear may be in custom_nodes under any name, or in another folder that extra_model_paths.yaml lists, or nowhere:
    # only by now is it known whether anything has loaded it.
    if "SearKernelReport" not in nodes.NODE_CLASS_MAPPINGS:
        await nodes.load_custom_node(os.environ["SEAR_RUN_PACK"])
    from .hooks import Hooks

    Hooks().install()
    return Companion()
