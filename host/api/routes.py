"""The HTTP routes under /sear. docs/api.md describes them."""

import asyncio
from typing import Any

from aiohttp import web

from ... import __version__
from ...dispatch import DISPATCHER
from .. import bridge, compat
from . import errors, static, verdict

SCHEMA = 1


def status() -> dict[str, Any]:
    report = DISPATCHER.report(bridge.device())
    state = {"device": report["device"], "backends": report["backends"], "choices": DISPATCHER.saved(bridge.device())}
    return {
        "schema": SCHEMA,
        "version": __version__,
        "verdict": verdict.of(report["device"], report["backends"]),
        **state,
    }


def _refusal(code: int, message: str) -> web.Response:
    return web.json_response({"schema": SCHEMA, "error": message}, status=code)


# Each works in a thread, since the folder of choices can be on a slow network drive.


async def get_status(_: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(status))


async def get_report(_: web.Request) -> web.Response:
    return web.json_response(await asyncio.to_thread(bridge.report))


async def clear_choices(_: web.Request) -> web.Response:
    if compat.running_server().prompt_queue.get_tasks_remaining():
        return _refusal(409, "A prompt is running on these kernels. Wait for the queue to empty, or cancel it.")
    try:
        removed = await asyncio.to_thread(DISPATCHER.clear, bridge.device())
    except OSError as error:
        remedy = "Make its folder writable, or set SEAR_CACHE_DIR to another one and restart ComfyUI."
        return _refusal(500, f"The saved choice {error.filename} cannot be deleted ({error.strerror}). {remedy}")
    compat.running_server().send_sync("sear.forgotten", {"forgotten": DISPATCHER.clearings})
    return web.json_response({"schema": SCHEMA, "removed": removed})


async def explain_error(request: web.Request) -> web.Response:
    try:
        error = await request.json()
        node, kind, message = (str(error[name]) for name in ("node_type", "exception_type", "exception_message"))
        explained = errors.explain(node, kind, message, [str(line) for line in error["traceback"]])
    except (ValueError, KeyError, TypeError):
        return _refusal(400, "The body must be the data of one of ComfyUI's execution_error events.")
    return web.json_response({"schema": SCHEMA, "explained": explained})


def register() -> None:
    if (server := compat.running_server()) is not None:
        server.routes.get("/sear/status")(get_status)
        server.routes.get("/sear/report")(get_report)
        server.routes.post("/sear/cache/clear")(clear_choices)
        server.routes.post("/sear/explain")(explain_error)
        static.register(server.routes)
