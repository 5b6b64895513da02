"""The route from which the editor gets the plan of Convert to Sear."""

import asyncio
from dataclasses import asdict
from typing import Any

import folder_paths
from aiohttp import web

from ...convert import graph, rules
from ...gguf import shards
from .. import compat, folders

SCHEMA = 1


def _files() -> rules.Files:
    """ComfyUI-GGUF's keys may name folders that Sear's loaders do not read."""
    return {
        key: shards.listed_once(folder_paths.get_filename_list(key)) if key.endswith("_gguf") else folders.names(key)
        for key in ("diffusion_models", "text_encoders", "vae", "checkpoints", "unet_gguf", "clip_gguf")
    }


def _plan(described: Any) -> dict[str, Any]:
    return {"schema": SCHEMA, **asdict(rules.plan(graph.from_editor(described), _files()))}


async def post_convert(request: web.Request) -> web.Response:
    try:
        described = (await request.json())["nodes"]
        return web.json_response(await asyncio.to_thread(_plan, described))  # the folders may be on a network drive
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        message = f"The request does not describe a workflow ({type(error).__name__}: {error}). Reload the page."
        return web.json_response({"schema": SCHEMA, "error": message}, status=400)


def register() -> None:
    if (server := compat.running_server()) is not None:
        server.routes.post("/sear/convert")(post_convert)
