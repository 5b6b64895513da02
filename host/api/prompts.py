"""Follows each prompt that has a Sear node, through one of ComfyUI's progress handlers.

A node that ComfyUI has cached does not run, so its record is that of the run which made its result. Like ComfyUI's
cache, the records go by a node's inputs and not by its id, which other workflows have too.
"""

import collections
import contextlib
import hashlib
import json
import logging
import time
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import nodes
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import ProgressHandler, add_progress_handler, get_progress_state
from comfy_execution.utils import get_executing_context

from .. import compat
from . import events, lines, meters
from .records import Record, Work

KEPT_RECORDS = 2000  # beside those of the latest prompt
log = logging.getLogger("sear")
_earlier: collections.OrderedDict[str, Record] = collections.OrderedDict()
latest: "Prompt | None" = None


class Prompt:
    def __init__(self, prompt_id: str, graph: Any) -> None:
        self.id, self.graph = prompt_id, graph
        # By node id: those that have started, and those whose cached results they rest on.
        self.records: dict[str, Record] = {}
        self._device = comfy.model_management.get_torch_device()
        self._running: dict[str, tuple[float, meters.Steps]] = {}
        self._signatures: dict[str, str] = {}
        self._reached: set[str] = set()
        self._shown: list[dict[str, Any]] = []

    def is_cached(self, node_id: str) -> bool:
        return self.records[node_id].prompt_id != self.id

    def signature(self, node_id: str) -> str:
        if node_id not in self._signatures:
            self._signatures[node_id] = ""  # nothing has validated a node that no output needs, so it may be in a loop
            node, sources = self.graph.get_node(node_id), self._sources(node_id)
            inputs = {
                name: [self.signature(sources[name]), value[1]] if name in sources else value
                for name, value in sorted(node.get("inputs", {}).items())
            }
            text = json.dumps([node["class_type"], inputs], skipkeys=True, default=lambda value: type(value).__name__)
            self._signatures[node_id] = hashlib.sha256(text.encode()).hexdigest()
        return self._signatures[node_id]

    def upstream(self, node_id: str) -> set[str]:
        found, pending = set[str](), [node_id]
        while pending:
            new = set(self._sources(pending.pop()).values()) - found
            found |= new
            pending += new
        return found

    def start(self, node_id: str) -> None:
        self.records.pop(node_id, None)  # a node with lazy inputs starts again once it has them
        self._reach_from(node_id, self.id)
        self.records[node_id] = Record(self.id)
        self._running[node_id] = time.perf_counter(), meters.Steps(self._device)

    def record(self, node_id: str) -> Record:
        """Of a running node, which may be the one that has started the following."""
        if node_id not in self._running:
            self.start(node_id)
        return self.records[node_id]

    def step(self, node_id: str, value: float, total: float) -> None:
        if node_id in self._running:
            self._running[node_id][1].reach(value, total)
            self.read_vram(self.records[node_id])

    def read_vram(self, record: Record) -> None:
        if (used := meters.vram_in_use(self._device)) is not None:
            record.peak_vram = max(record.peak_vram or 0, used)

    def finish(self, node_id: str) -> None:
        if node_id in self._running:
            record, (start, steps) = self.records[node_id], self._running.pop(node_id)
            record.steps, record.seconds_per_step = steps.count(), steps.seconds_each()
            record.work, record.seconds = self._work(node_id, record), time.perf_counter() - start
            self.read_vram(record)
            self._keep(node_id, record)
        else:
            self._reach(node_id)
        self.show_lines()

    def show_lines(self) -> None:
        shown = [{**self.place(node_id), **line._asdict()} for node_id, line in lines.of_nodes(self.records).items()]
        if shown != self._shown:
            self._shown = shown
            events.send_to_client("sear.lines", prompt_id=self.id, lines=shown)

    def place(self, node_id: str) -> dict[str, str]:
        shown = self.graph.get_display_node_id(node_id)
        node = self.graph.get_node(shown)
        kind, meta = node["class_type"], node.get("_meta")
        title = (isinstance(meta, dict) and meta.get("title")) or nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind, kind)
        return {"node": node_id, "display_node": shown, "class_type": kind, "title": str(title)}

    def _class(self, node_id: str) -> Any:
        return nodes.NODE_CLASS_MAPPINGS.get(self.graph.get_node(node_id)["class_type"])

    def _sources(self, node_id: str) -> dict[str, str]:
        inputs = self.graph.get_node(node_id).get("inputs", {})
        return {name: value[0] for name, value in inputs.items() if is_link(value) and self.graph.has_node(value[0])}

    def _keep(self, node_id: str, record: Record) -> None:
        self.records[node_id] = _earlier[self.signature(node_id)] = record
        _earlier.move_to_end(self.signature(node_id))
        while len(_earlier) > KEPT_RECORDS + len(self.graph.original_prompt):
            _earlier.popitem(last=False)

    def _reach(self, node_id: str) -> None:
        """A node whose result is used, and which has not run."""
        if node_id not in self._reached and node_id not in self.records:
            self._reached.add(node_id)
            record = _earlier.get(self.signature(node_id))
            self._reach_from(node_id, record.prompt_id if record else None)
            if record is not None:
                self._keep(node_id, record)
                self._reach_makers(record)

    def _reach_from(self, node_id: str, prompt_id: str | None) -> None:
        """A switch needs only some of its inputs. The host does not say which, but those that ran with it are sure."""
        lazy = compat.has_lazy_inputs(self._class(node_id))
        for source in self._sources(node_id).values():
            if not lazy or ((made := _earlier.get(self.signature(source))) and made.prompt_id == prompt_id):
                self._reach(source)

    def _reach_makers(self, record: Record) -> None:
        """The Sear nodes whose models it used, also behind a switch."""
        origins = {each.signature: each for origin in record.uses for each in (*origin.sources, origin)}
        wanted = origins and origins.keys() - {self.signature(node_id) for node_id in self.records}
        for node_id in self.graph.original_prompt if wanted else ():
            if (signature := self.signature(node_id)) in wanted:
                # ComfyUI may keep a model for longer than its node's record lasts.
                self._keep(node_id, _earlier.get(signature) or Record("", made=origins[signature]))

    def used(self, record: Record) -> None:
        """A running node is done with a model."""
        self.read_vram(record)
        self._reach_makers(record)
        self.show_lines()

    def _work(self, node_id: str, record: Record) -> Work:
        """By its inputs and outputs, so that other packs' samplers and decoders count too."""
        inputs, outputs = self._sources(node_id), getattr(self._class(node_id), "RETURN_TYPES", ())
        if record.steps and "LATENT" in outputs and inputs.keys() & {"model", "guider"}:
            return "sample"
        if "samples" in inputs and any(name.endswith("vae") for name in inputs) and "LATENT" not in outputs:
            return "decode"
        return "generate" if record.steps and "clip" in inputs and "STRING" in outputs else "other"


@contextlib.contextmanager
def harmless() -> Iterator[None]:
    """The host's executor does not survive an error in a handler, and no figure is worth a prompt."""
    try:
        yield
    except Exception:
        log.warning("Sear could not follow this prompt, so its report is incomplete.", exc_info=True)


class _Handler(ProgressHandler):
    def __init__(self, prompt: Prompt) -> None:
        super().__init__(__name__)
        self.prompt = prompt

    def start_handler(self, node_id: str, *_: Any, **__: Any) -> None:
        with harmless():
            self.prompt.start(node_id)

    def update_handler(self, node_id: str, value: float, max_value: float, *_: Any, **__: Any) -> None:
        with harmless():
            self.prompt.step(node_id, value, max_value)

    def finish_handler(self, node_id: str, *_: Any, **__: Any) -> None:
        with harmless():
            self.prompt.finish(node_id)


def follow() -> tuple[Prompt, str] | None:
    """The running prompt, followed from now on, and the id of the node that is asking. None outside a prompt."""
    global latest
    context, registry = get_executing_context(), get_progress_state()
    if context is None or context.prompt_id != registry.prompt_id:
        return None
    if __name__ not in registry.handlers:  # the host makes a new registry for each prompt
        latest = Prompt(registry.prompt_id, registry.dynprompt)
        add_progress_handler(_Handler(latest))
    return registry.handlers[__name__].prompt, context.node_id
