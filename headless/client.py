"""Talks to a running ComfyUI: queues a workflow, follows it, and fetches what it made."""

import asyncio
import base64
import contextlib
import hashlib
import io
import json
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import aiohttp
from yarl import URL

Workflow = Mapping[str, Any]
Listener = Callable[[str, dict[str, Any]], None]

# A node that holds the GIL keeps the server from answering, so only a long silence means that it is gone.
TIMEOUT = aiohttp.ClientTimeout(sock_connect=30, sock_read=300)
POLL_SECONDS = 1
CANCEL_SECONDS = 5
REJECTED = "the workflow was rejected"


class ServerError(RuntimeError):
    """A fault of the server or the connection, which the same workflow may not meet again."""


class Silent(ServerError):
    """Nothing answered."""


class Refused(ServerError):
    def __init__(self, message: str, status: int, body: bytes) -> None:
        super().__init__(message)
        self.status, self.body = status, body


class WorkflowError(RuntimeError):
    """`node` is the class of the first node at fault, if there is one, and `message` what ComfyUI said of it."""

    def __init__(self, text: str, node: str | None = None, message: str = "") -> None:
        super().__init__(text)
        self.node, self.message = node, message


@dataclass(frozen=True)
class Result:
    outputs: dict[str, Any]  # by node id; a workflow that failed has those of the nodes that finished
    error: WorkflowError | None = None
    prompt_id: str | None = None  # if it is in the server's history


def label(workflow: Workflow, node_id: str) -> str:
    node = workflow.get(node_id)
    if node is None:  # made by another node, as the workflow ran
        return f"node {node_id}"
    title = node.get("_meta", {}).get("title")
    return f"node {node_id}" + (f' "{title}"' if title else "") + f", {node['class_type']}"


class Client:
    def __init__(self, url: str) -> None:
        address = URL(url).with_query(None).with_fragment(None)  # the editor's page has a fragment
        self.name = str(address.with_user(None)).rstrip("/")  # without a password
        # In UTF-8, as a browser sends it. From the address, aiohttp would send Latin-1.
        login = f"{address.user or ''}:{address.password or ''}".encode()
        self._headers = {} if login == b":" else {"Authorization": f"Basic {base64.b64encode(login).decode()}"}

    async def request(self, route: str, body: Any = None) -> Any:
        """The JSON answer to a GET, or to a POST if there is a body."""
        async with self._response(route, body) as response:
            content = await response.read()
        try:
            return json.loads(content or "null")
        except ValueError:
            raise ServerError(f"{self.name} answered {route} with something other than JSON") from None

    async def download(self, file: Mapping[str, Any], target: BinaryIO) -> None:
        query = {key: file[key] for key in ("filename", "subfolder", "type") if file.get(key)}
        async with self._response("/view", query=query) as response:
            async for chunk in response.content.iter_any():
                target.write(chunk)

    async def upload(self, name: str, content: bytes, kind: str) -> str:
        """Into the "input" or "temp" folder, where it replaces nothing. Returns the name for a node's input."""
        subfolder, _, filename = name.rpartition("/")
        form = aiohttp.FormData({"subfolder": subfolder, "type": kind}, quote_fields=False)
        form.add_field("image", io.BytesIO(content), filename=filename)
        stored = (await self.request("/upload/image", form))["name"]
        return f"{subfolder}/{stored}" + ("" if kind == "input" else f" [{kind}]")

    async def input_digest(self, name: str) -> str | None:
        """The SHA-256 of the file that a node's input names, if the server has it."""
        subfolder, _, filename = name.replace("\\", "/").rpartition("/")
        query, digest = {"filename": filename, "subfolder": subfolder, "type": "input"}, hashlib.sha256()
        try:
            async with self._response("/view", query=query) as response:
                async for chunk in response.content.iter_any():
                    digest.update(chunk)
        except Refused as refusal:
            if refusal.status in (403, 404):  # outside its folder, or absent
                return None
            raise
        return digest.hexdigest()

    async def run(self, workflow: Workflow, listener: Listener = lambda event, data: None) -> Result:
        """Queue the workflow and wait for it. If the caller is cancelled, so is this prompt, and no other."""
        prompt_id = str(uuid.uuid4())  # ours, so that it can be cancelled before the server has answered
        # ComfyUI 0.30 cannot replace a node that has no _meta.
        prompt = {node_id: {"_meta": {}, **node} for node_id, node in workflow.items()}
        body = {"prompt": prompt, "prompt_id": prompt_id, "client_id": prompt_id}
        address = f"{self.name}/ws?clientId={prompt_id}"
        async with self._session() as session, session.ws_connect(address, max_msg_size=0) as socket:
            try:
                accepted = await self.request("/prompt", body)
                entry = await self._follow(socket, prompt_id, listener)
            except Refused as refusal:
                if refusal.status != 400 or b'"node_errors"' not in refusal.body:
                    raise
                return Result({}, _invalid(REJECTED, workflow, json.loads(refusal.body)))
            except (asyncio.CancelledError, KeyboardInterrupt):
                with contextlib.suppress(ServerError, asyncio.TimeoutError):
                    await asyncio.wait_for(self.request(f"/api/jobs/{prompt_id}/cancel", {}), CANCEL_SECONDS)
                raise
        if entry is None:
            return Result({}, WorkflowError("cancelled: it was removed from the server's queue"))
        skipped = _invalid("some outputs were left out", workflow, accepted) if accepted["node_errors"] else None
        return Result(entry["outputs"], _stopped(workflow, entry["status"]["messages"]) or skipped, prompt_id)

    async def _follow(self, socket: aiohttp.ClientWebSocketResponse, prompt_id: str, listener: Listener) -> Any:
        """The prompt's entry in the history, or None if it left the queue without running."""
        while True:
            await _relay(socket, prompt_id, listener)
            try:
                if (await self.request(f"/api/jobs/{prompt_id}"))["status"] in ("pending", "in_progress"):
                    continue
            except Refused as refusal:
                if refusal.status not in (404, 500):  # removed, or ended with outputs that this route cannot sum up
                    raise
            return (await self.request(f"/history/{prompt_id}")).get(prompt_id)

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator[aiohttp.ClientSession]:
        try:
            async with aiohttp.ClientSession(timeout=TIMEOUT, headers=self._headers) as session:
                yield session
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise Silent(f"no answer from {self.name} ({_cause(error)})") from error

    @contextlib.asynccontextmanager
    async def _response(
        self, route: str, body: Any = None, query: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        method, address = "GET" if body is None else "POST", self.name + route
        sent = {"data" if isinstance(body, aiohttp.FormData) else "json": body, "params": query}
        async with self._session() as session, session.request(method, address, **sent) as response:
            if not response.ok:
                message = f"{self.name} answered {route} with {response.status} {response.reason}"
                raise Refused(message, response.status, await response.read())
            yield response


def _cause(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, ConnectionRefusedError):
        return "nothing listens there"
    return error.message if isinstance(error, aiohttp.ClientResponseError) else str(error) or "timed out"


async def _relay(socket: aiohttp.ClientWebSocketResponse, prompt_id: str, listener: Listener) -> None:
    """Pass on the prompt's events until its last, or until it has sent none for a while."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + POLL_SECONDS
    with contextlib.suppress(asyncio.TimeoutError):
        while (left := deadline - clock()) > 0:
            if socket.closed:  # a proxy may drop it while the prompt goes on
                await asyncio.sleep(left)
            elif (message := await socket.receive(left)).type == aiohttp.WSMsgType.TEXT:
                event = message.json()
                if isinstance(data := event.get("data"), dict) and data.get("prompt_id") == prompt_id:
                    if event["type"] == "executing" and data["node"] is None:
                        return
                    listener(event["type"], data)
                    deadline = clock() + POLL_SECONDS


def _stopped(workflow: Workflow, messages: list[Any]) -> WorkflowError | None:
    for event, details in messages:
        if event in ("execution_error", "execution_interrupted"):
            message = details.get("exception_message", "cancelled").strip() or details["exception_type"]
            return WorkflowError(f"{label(workflow, details['node_id'])}: {message}", details["node_type"], message)
    return None


def _invalid(outcome: str, workflow: Workflow, answer: Mapping[str, Any]) -> WorkflowError:
    faults = list(dict.fromkeys(_validation_faults(answer)))
    lines = [message if node is None else f"{label(workflow, node)}: {message}" for node, message in faults]
    (node, message), gap = faults[0], "\n  " if len(lines) > 1 else " "
    return WorkflowError(f"{outcome}:{gap}{gap.join(lines)}", workflow.get(node or "", {}).get("class_type"), message)


def _validation_faults(answer: Mapping[str, Any]) -> Iterator[tuple[str | None, str]]:
    for node_id, node in answer["node_errors"].items():
        for error in node["errors"]:
            # ComfyUI repeats a node's own refusal under each input that it checked, at fault or not.
            refusal = error["type"] == "custom_validation_failed" and error["details"].partition(" - ")[2]
            yield node_id, refusal or ": ".join(filter(None, (error["message"], error["details"])))
    if not answer["node_errors"]:
        error = answer["error"]
        missing = error["type"] == "missing_node_type"  # for which ComfyUI's own words give the title as the class
        message = "ComfyUI has no such node: install its pack, or see why that did not load" if missing else None
        yield error["extra_info"].get("node_id"), message or error["message"]
