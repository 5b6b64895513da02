"""Ties the delivery of files to ComfyUI's execution, and to the routes by which `run` begins and ends a workflow."""

import os
from pathlib import Path
from typing import Any

import execution
from aiohttp import web
from server import PromptServer

from . import writes
from .delivery import Delivery
from .folder import Folder

KEPT_PROMPTS = 100


class Hooks:
    def __init__(self) -> None:
        self._out, self._scratch = Path(os.environ["SEAR_RUN_OUT"]), Path(os.environ["SEAR_RUN_SCRATCH"])
        self.delivery: Delivery | None = None
        self._caches: Any = None

    def install(self) -> None:
        """The routes come first, since they alone deliver every file, if only when its workflow has ended."""
        PromptServer.instance.routes.post("/sear-run/begin")(self._begin)
        PromptServer.instance.routes.post("/sear-run/end")(self._end)
        writes.watch(lambda: self.delivery)
        self._watch_events()
        self._watch_calls()
        self._watch_caches()
        _keep_strings_whole()

    async def _begin(self, request: web.Request) -> web.Response:
        folder = Folder(self._out, "", self._scratch)
        folder.path = self._out / Path((await request.json())["folder"]).name
        self.delivery = Delivery(folder, self._scratch)
        return web.json_response({})

    async def _end(self, request: web.Request) -> web.Response:
        body = await request.json()
        delivery, self.delivery = self.delivery, None
        if delivery is None:
            raise web.HTTPConflict
        answer = delivery.end(body["outputs"], body["failed"])
        if self._caches is not None:
            # Their files are the user's now, to move or to edit, so a later workflow has to write its own.
            cache = self._caches.outputs
            _forget(cache, {id(cache.get_local(node_id)) for node_id in delivery.writers} | _stale(cache))
        return web.json_response(answer)

    def _watch_events(self) -> None:
        send = PromptServer.instance.send_sync

        def send_sync(event: Any, data: Any, *args: Any, **kwargs: Any) -> None:
            if event == "executed" and self.delivery and data.get("output") and "prompt_id" in data:
                self.delivery.executed(data["node"], data["output"])
            send(event, data, *args, **kwargs)

        PromptServer.instance.send_sync = send_sync

    def _watch_calls(self) -> None:
        running: set[object] = set()
        hooks = self

        class Call(execution.CurrentNodeContext):
            """A node is called once for each item of a list, and calls of async nodes overlap."""

            def __enter__(self) -> Any:
                running.add(self)
                return super().__enter__()

            def __exit__(self, kind: Any, *details: Any) -> Any:
                running.discard(self)
                if hooks.delivery and kind is not None:
                    hooks.delivery.spoil()
                elif hooks.delivery and not running:
                    hooks.delivery.sweep()
                return super().__exit__(kind, *details)

        execution.CurrentNodeContext = Call

    def _watch_caches(self) -> None:
        make = execution.CacheSet.__init__

        def remember(caches: Any, *args: Any, **kwargs: Any) -> None:
            make(caches, *args, **kwargs)
            self._caches = caches

        execution.CacheSet.__init__ = remember


def _stale(cache: Any) -> set[int]:
    """While there is RAM to spare, ComfyUI's default cache keeps the results of every job of a batch."""
    if not hasattr(cache, "timestamps"):  # the other caches have a limit
        return set()
    oldest = cache.generation - KEPT_PROMPTS
    return {id(entry) for key, entry in cache.cache.items() if cache.used_generation.get(key, oldest) < oldest}


def _forget(cache: Any, entries: set[int]) -> None:
    if hasattr(cache, "cache"):  # unlike that of --cache-none
        cache.cache = {key: entry for key, entry in cache.cache.items() if id(entry) not in entries}
        # ComfyUI drops these only with an entry that it evicts, and each key holds the inputs of all earlier nodes.
        for notes in (getattr(cache, name, {}) for name in ("used_generation", "timestamps", "children")):
            for key in notes.keys() - cache.cache.keys():
                del notes[key]
        for subcache in cache.subcaches.values():
            _forget(subcache, entries)


def _keep_strings_whole() -> None:
    """ComfyUI takes apart a text that a node did not put in a list, and then it looks like a list of characters."""
    merge = execution.get_output_from_returns

    def merge_whole(returned: list[Any], *args: Any, **kwargs: Any) -> Any:
        for value in returned:
            shown = value.get("ui") if isinstance(value, dict) else getattr(value, "ui", None)
            if isinstance(shown, dict) and isinstance(shown.get("text"), str):
                shown["text"] = [shown["text"]]
        return merge(returned, *args, **kwargs)

    execution.get_output_from_returns = merge_whole
