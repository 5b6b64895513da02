"""Runs workflows one after another on one ComfyUI, and saves what each makes."""

import asyncio
import contextlib
import math
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..headless.client import Client, Listener, Refused, Result, ServerError, Silent, Workflow
from ..headless.companion.folder import Folder, files_in
from ..headless.process import COLOUR
from ..headless.user_install import PrivateComfyUI
from .downloads import Downloads
from .inputs import Upload
from .overrides import changed
from .records import RECORD

EXIT_SECONDS = 2  # a process closes its sockets a moment before it has ended
PARTING_SECONDS = 5  # for the downloads that an interrupt finds under way
KEPT_UPLOADS = 32  # files that a later job can use without sending them again
KEPT_PROMPTS = 100  # in the history, where a long batch would fill the memory and push out other people's
WRONG_ADDRESS = "give --server the address of ComfyUI's page"


def _remedy(error: ServerError) -> str:
    status = error.status if isinstance(error, Refused) else 0
    if isinstance(error, Silent) or status >= 500:  # as a proxy answers for a server that is down
        return "start ComfyUI there, or leave out --server to have one started"
    return "give --server a login, as in http://user:password@host" if status == 401 else WRONG_ADDRESS


class Runner:
    """On a server that is already up."""

    UPLOAD_FOLDER = "input"

    def __init__(self, client: Client) -> None:
        self._client = client
        self._uploaded: dict[str, str] = {}  # ComfyUI's name for each, the latest last
        self._prompts: deque[str] = deque()

    def start(self) -> None:
        try:
            answer = asyncio.run(self._client.request("/prompt"))
        except ServerError as error:
            raise ServerError(f"{error}: {_remedy(error)}") from None
        if not isinstance(answer, dict) or "exec_info" not in answer:
            raise ServerError(f"{self._client.name} is not a ComfyUI: {WRONG_ADDRESS}")

    def stop(self) -> None:
        pass

    def object_info(self) -> dict[str, Any]:
        return dict(asyncio.run(self._client.request("/object_info")))

    def upload_limit(self) -> float:
        return float(asyncio.run(self._client.request("/features")).get("max_upload_size", math.inf))

    def input_digest(self, name: str) -> str | None:
        try:
            return asyncio.run(self._client.input_digest(name))
        except ServerError:
            asyncio.run(self._client.request("/prompt"))
            return f"unknown-{uuid.uuid4()}"  # ComfyUI loads names that it will not serve, such as a..png

    def _with_uploads(self, workflow: Workflow, uploads: Sequence[Upload]) -> Workflow:
        for name in list(self._uploaded)[:-KEPT_UPLOADS]:
            self._discard(name)
        for upload in uploads:
            self._uploaded[upload.name] = self._uploaded.pop(upload.name, "") or asyncio.run(
                self._client.upload(upload.name, upload.content, self.UPLOAD_FOLDER)
            )
        return changed(workflow, [(upload.node, upload.input, self._uploaded[upload.name]) for upload in uploads])

    def _discard(self, name: str) -> None:
        del self._uploaded[name]

    def run(self, workflow: Workflow, uploads: Sequence[Upload], folder: Folder, listener: Listener) -> list[str]:
        """What was wrong with the workflow. A server that fails raises ServerError."""
        workflow = self._with_uploads(workflow, uploads)
        downloads = Downloads(self._client, workflow, folder)

        def hear(event: str, data: dict[str, Any]) -> None:
            if event == "executed" and data.get("output"):
                downloads.executed(data["node"], data["output"])
            listener(event, data)

        async def run() -> list[str]:
            result = await self._client.run(workflow, hear)
            return await self._conclude(result, await downloads.finish(result.outputs), folder)

        try:
            return asyncio.run(run())
        except KeyboardInterrupt:
            with contextlib.suppress(ServerError, OSError, asyncio.TimeoutError):
                asyncio.run(asyncio.wait_for(downloads.save(), PARTING_SECONDS))
            raise

    async def _conclude(self, result: Result, faults: list[str], folder: Folder) -> list[str]:
        faults = [str(result.error), *faults] if result.error else faults
        if result.outputs:
            folder.write_json("outputs.json", result.outputs)
        try:
            folder.write_json("report.json", await self._client.request("/sear/report"))
        except Refused as refusal:
            if refusal.status != 404:  # a server without Sear has no report
                faults.append(f"the report was not saved: {refusal}")
        if result.prompt_id:
            self._prompts.append(result.prompt_id)
        if len(self._prompts) > KEPT_PROMPTS:
            with contextlib.suppress(ServerError):  # the job is done all the same
                await self._client.request("/history", {"delete": [self._prompts.popleft()]})
        return faults


class PrivateRunner(Runner):
    """On a ComfyUI of its own, which is started again if a workflow brings it down."""

    UPLOAD_FOLDER = "temp"  # the input folder is the user's

    def __init__(self, out: Path, scratch: Path, flags: Sequence[str], environment: Mapping[str, str]) -> None:
        self._comfyui = PrivateComfyUI(out, scratch, flags, environment)
        super().__init__(self._comfyui.client)
        self._log_saved = 0

    def start(self) -> None:
        if not self._comfyui.is_running():
            self._log_saved, self._uploaded = 0, {}
            self._comfyui.start()
            asyncio.run(self._comfyui.ready())

    def stop(self) -> None:
        self._comfyui.stop()

    def _discard(self, name: str) -> None:
        super()._discard(name)
        with contextlib.suppress(OSError):
            (self._comfyui.temp / name).unlink()
            (self._comfyui.temp / name).parent.rmdir()

    def run(self, workflow: Workflow, uploads: Sequence[Upload], folder: Folder, listener: Listener) -> list[str]:
        self.start()
        try:
            return asyncio.run(self._run(self._with_uploads(workflow, uploads), folder, listener))
        except ServerError:
            if (status := self._comfyui.exit_status(EXIT_SECONDS)) is not None:
                raise ServerError(f"ComfyUI died with status {status}. {self._comfyui.log_end()}") from None
            raise
        except KeyboardInterrupt:
            self.stop()
            raise
        finally:
            self._save_the_rest(folder)

    async def _run(self, workflow: Workflow, folder: Folder, listener: Listener) -> list[str]:
        """The companion, in ComfyUI's process, puts the nodes' files and texts into the folder."""
        root = folder.make()
        try:
            await self._client.request("/sear-run/begin", {"folder": root.name})
        except Refused:
            raise ServerError(f"ComfyUI did not load the node that saves results. {self._comfyui.log_end()}") from None
        result = await self._client.run(workflow, listener)
        ending = {"outputs": result.outputs, "failed": result.error is not None}
        answer = await self._client.request("/sear-run/end", ending)
        folder.files = [root / name for name in answer["saved"]]
        return await self._conclude(result, answer["faults"], folder)

    def _save_the_rest(self, folder: Folder) -> None:
        if not folder.saved:  # after a crash or Ctrl-C, ComfyUI has not said what it delivered
            root = folder.make()
            folder.files = [path for path in files_in(root) if path != root / RECORD]
        with self._comfyui.log.open("rb") as log:
            log.seek(self._log_saved)
            folder.write_note("comfyui.log", COLOUR.sub(b"", log.read()))
            self._log_saved = log.tell()
