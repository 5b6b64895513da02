"""Saves what a workflow makes on a server that is already up, as each node finishes."""

import asyncio
import contextlib
import re
from collections.abc import Mapping
from typing import Any

from ..headless.client import Client, Refused, ServerError, Silent, Workflow
from ..headless.companion.folder import Folder
from ..headless.companion.outputs import listed_files, name_of, texts
from .workflows import is_link

ANSWERS = re.compile(r"[0-9A-Z]+")  # each of which is a result by itself: a count, a grade or a choice


class Downloads:
    def __init__(self, client: Client, workflow: Workflow, folder: Folder) -> None:
        self._client, self._workflow, self._folder = client, workflow, folder
        self._outputs: dict[str, Any] = {}
        self._files: set[tuple[str, str]] = set()
        self._shown: set[str] = set()
        self._classes: dict[str, Any] = {}
        self._task: asyncio.Task[None] | None = None
        self._behind = False

    def executed(self, node_id: str, output: Mapping[str, Any]) -> None:
        """Beside the events, since a server waits for a client that does not read them."""
        self._outputs[node_id], self._behind = output, True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._keep_up())

    async def _keep_up(self) -> None:
        while self._behind:
            self._behind = False
            with contextlib.suppress(ServerError, OSError):  # `finish` meets these again
                await self.save()

    async def finish(self, outputs: Mapping[str, Any]) -> list[str]:
        if self._task is not None:
            await self._task
        self._outputs |= outputs
        return await self.save()

    async def save(self) -> list[str]:
        """Whatever is finished and not saved yet."""
        faults = []
        for node_id, output in list(self._outputs.items()):
            for file in listed_files(output):
                try:
                    await self._download(file)
                except Refused as refusal:
                    faults.append(f"{name_of(file)} was not saved, and may have been deleted on the server: {refusal}")
                except Silent as error:
                    await self._client.request("/prompt")  # if the server is still there, so are the other files
                    faults.append(f"{name_of(file)} was not saved, so take it from the server's folder: {error}")
            if node_id not in self._shown and "text" in output:
                self._folder.write_shown(node_id, await self._texts(node_id, output["text"]))
                self._shown.add(node_id)
        return list(dict.fromkeys(faults))

    async def _download(self, file: Mapping[str, Any]) -> None:
        if (key := (file.get("type", "output"), name_of(file))) not in self._files:
            with self._folder.draft() as draft:
                with draft.open("wb") as target:
                    await self._client.download(file, target)
                self._folder.move_in(name_of(file), draft)
            self._files.add(key)

    async def _texts(self, node_id: str, shown: Any) -> list[str]:
        """ComfyUI takes apart a text that a node did not put in a list, and its answers do not say where it has."""
        items = list(texts(shown))
        if (
            len(items) < 2
            or items != shown
            or {len(item) for item in items} != {1}
            or ANSWERS.fullmatch("".join(items))
        ):
            return items
        self._classes = self._classes or await self._client.request("/object_info")
        return items if _may_get_a_list(node_id, self._workflow, self._classes) else ["".join(items)]


def _may_get_a_list(node_id: str, workflow: Workflow, classes: Mapping[str, Any]) -> bool:
    """A list passes through every node that ComfyUI calls once for each item."""
    pending, seen = [node_id], {node_id}
    while pending:
        if (node := workflow.get(pending.pop())) is None:  # made by another node, as the workflow ran
            return True
        for link in node["inputs"].values():
            if is_link(link) and link[0] in workflow:
                source = classes.get(workflow[link[0]]["class_type"])
                if source is None or dict(enumerate(source["output_is_list"])).get(link[1]):
                    return True
                if not source.get("is_input_list") and link[0] not in seen:
                    seen.add(link[0])
                    pending.append(link[0])
    return False
