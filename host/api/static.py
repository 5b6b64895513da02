"""Serves the web extension, help pages and templates from folders whose names defeat ComfyUI's own routes.

ComfyUI puts the pack's folder name in their URLs. aiohttp's static routes never match one that needs quoting, such as
"sear (1)", and the front end cuts the name at its first dot when it asks for a help page.
"""

import functools
import urllib.parse
from pathlib import Path

from aiohttp import web

from ... import PACK


async def _send(file: Path, _: web.Request) -> web.FileResponse:
    return web.FileResponse(file)


def _serve(routes: web.RouteTableDef, prefix: str, folder: Path) -> None:
    if "{" in prefix or "}" in prefix:  # aiohttp would read a pattern, and might refuse to start
        return
    for file in filter(Path.is_file, folder.rglob("*")):
        routes.get(f"{prefix}/{file.relative_to(folder).as_posix()}")(functools.partial(_send, file))


def register(routes: web.RouteTableDef) -> None:
    import nodes  # ComfyUI's, which a script without a server need not load

    ours = (PACK / "web").resolve()
    names = [name for name, folder in nodes.EXTENSION_WEB_DIRS.items() if Path(folder).resolve() == ours]
    for name in names:
        if urllib.parse.quote(name) != name:
            _serve(routes, f"/extensions/{name}", PACK / "web")
            _serve(routes, f"/workflow_templates/{name}", PACK / "example_workflows")  # ComfyUI adds /api
        if "." in name:
            _serve(routes, f"/extensions/{name.partition('.')[0]}/docs", PACK / "web" / "docs")
