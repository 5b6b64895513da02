"""Websocket events about the running prompt, for the client that queued it. docs/api.md lists their fields."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from .. import compat

TEXT_INTERVAL = 0.05  # seconds; an event a token would cost a fast model its speed
_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to


def send_to_client(event: str, **fields: Any) -> None:
    server = compat.running_server()
    # A prompt may be queued without a client, and then ComfyUI would send its text to all of them.
    if server is not None and server.client_id is not None:
        server.send_sync(event, fields, server.client_id)


def send(event: str, **fields: Any) -> None:
    """About the running node."""
    if compat.running_server() is not None and (context := get_executing_context()) is not None:
        shown = get_progress_state().dynprompt.get_display_node_id(context.node_id)
        send_to_client(event, prompt_id=context.prompt_id, node=context.node_id, display_node=shown, **fields)


def show_text(text: str) -> None:
    """In ComfyUI's own box on the running node."""
    server, context = compat.running_server(), get_executing_context()
    if server is not None and server.client_id is not None and context is not None:
        server.send_progress_text(text, context.node_id, server.client_id)


def show_tuning(op: str, key: str, step: str, done: int, total: int) -> None:
    send("sear.tuning", op=op, key=key, step=step, done=done, total=total)


class TextStream:
    """Sends generated text in pieces that join to the whole, decoding only the newest tokens for each."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode, self._first, self._due = decode, True, 0.0
        # A token's text can depend on those before it, as a leading space does, so the last piece's are kept.
        self._sent: list[int] = []
        self._waiting: list[int] = []

    def add(self, token: int) -> None:
        self._waiting.append(token)
        if time.monotonic() >= self._due:
            self._flush(last=False)

    def close(self) -> None:
        self._flush(last=True)

    def _flush(self, last: bool) -> None:
        piece = self._decode(self._sent + self._waiting)[len(self._decode(self._sent)) :]
        if piece and (last or not piece.endswith(_UNFINISHED)):
            send("sear.text", first=self._first, text=piece)
            self._sent, self._waiting, self._first = self._waiting, [], False
            self._due = time.monotonic() + TEXT_INTERVAL
