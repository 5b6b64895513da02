"""Generation over one cache: the prompt, then a step for each token, replayed as a CUDA graph where that is safe."""

import collections
import enum
import os
import random
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..dispatch import DISPATCHER, Settings, graphs
from ..dispatch.records import BlockNote, Choice
from ..dispatch.replay import Replay
from ..fused.token.sample import LARGEST, NOT_FINITE, Sample, Sampling, scratch_size
from ..ops import sample
from .cache import Cache
from .images import Image
from .model import Model
from .prompt import Embedded, PromptDecoder
from .step import TokenDecoder


class _Phase(enum.Enum):
    SELECTING = enum.auto()  # no step has run, so the kernels are not known
    REPLAYING = enum.auto()
    EAGER = enum.auto()  # for good


def graph_obstacle(device: torch.device, fully_loaded: bool, used: Sequence[Choice]) -> str | None:
    """Why no CUDA graph can hold a step that runs on these choices."""
    if device.type != "cuda":
        return f"a CUDA graph needs a CUDA GPU, got {device.type}"
    if not fully_loaded:
        return "the model is only partly loaded"
    allocating = sorted({f"{choice.op} on {choice.chosen}" for choice in used if choice.allocates})
    if allocating and not graphs.may_allocate(DISPATCHER.hooks):
        return (
            f"its kernels allocate ({', '.join(allocating)}), which a CUDA graph cannot do well under dynamic VRAM or "
            "cudaMallocAsync"
        )
    return None


class Guide(Protocol):
    """Says which tokens may come next."""

    def allowed(self) -> Tensor:
        """int32, a bit for each token, the lowest first."""

    def take(self, token: int) -> None: ...


class _Step:
    """Work that is the same for every token. Its first run selects the kernels, before any capture."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self._model, self._device = model, device
        self.graph: Replay | None = None
        self.obstacle: str | None = None
        self._phase, self._allocates = _Phase.SELECTING, True
        self.new_text = True  # its graph is checked at the text's first launch, since reading the prompt can spoil it

    def run(self, work: Callable[[], None]) -> None:
        if self._phase is _Phase.SELECTING:
            with DISPATCHER.watching() as used:
                work()
            self._allocates = any(choice.allocates for choice in used)
            self.obstacle = obstacle = graph_obstacle(self._device, self._model.fully_loaded, used)
            self._phase = _Phase.EAGER if obstacle else _Phase.REPLAYING
            if obstacle:
                self._note(obstacle)
        elif self._phase is _Phase.EAGER:
            work()
        else:
            if self.new_text and self.graph is not None and not self.graph.is_valid():
                self.graph = None
            self.new_text = False
            if self.graph is None:
                self.graph = Replay(self._device, work, self._model.addresses, allocates=self._allocates)
                self._note(None)
            self.graph.launch()
            self.graph.count()

    def _note(self, obstacle: str | None) -> None:
        name = os.path.basename(self._model.file.path)
        DISPATCHER.note(BlockNote(name, "token graph", "passed through" if obstacle else "fused", obstacle or ""))


class Session:
    """Valid only while the model's weights stay where they are, and the kernel choices stand."""

    def __init__(self, model: Model, cache: Cache, settings: Settings, decode: str) -> None:
        self.cache, self.prompt = cache, PromptDecoder(model, cache, settings)
        self._settings, self._device = settings, cache.position.device
        self._decoder = TokenDecoder(model, cache, settings, decode)
        buffer, size = self._decoder.buffer, model.config.vocabulary
        self._sample = Sample(
            buffer("token", 1, dtype=torch.int32), cache.position, buffer("seen", size, dtype=torch.uint8),
            torch.empty(0), buffer("settings", len(Sampling())), buffer("uniforms", cache.capacity),
            buffer("scores", scratch_size(size)),
        )  # fmt: skip
        self._shifts = buffer("shifts", 32, dtype=torch.int32).copy_(torch.arange(32))
        self.clearings = DISPATCHER.clearings
        self._whole, self._up_to_logits = _Step(model, self._device), _Step(model, self._device)

    @property
    def token(self) -> Tensor:
        """What the next step reads, and replaces by the token that follows it."""
        return self._sample.token

    @property
    def logits(self) -> Tensor:
        """The last step's."""
        return self._sample.logits

    @property
    def obstacle(self) -> str | None:
        """To a CUDA graph, once a step has run."""
        return self._whole.obstacle or self._up_to_logits.obstacle

    def start(
        self,
        ids: Sequence[int],
        sampling: Sampling,
        seed: int,
        check_cancel: Callable[[], None] = lambda: None,
        images: Sequence[Image] = (),
    ) -> None:
        """Read a prompt, all but its last token, which is the first step's."""
        self._prepare(len(ids), sampling, seed)
        self.token.fill_(ids[-1])
        self.prompt.read(ids[:-1], images, check_cancel)

    def start_embedded(
        self, prompt: Embedded, sampling: Sampling, seed: int, seen: Collection[int], check_cancel: Callable[[], None]
    ) -> None:
        """Read all of it, up to the logits from which `following` chooses the first token."""
        self._prepare(len(prompt.rows), sampling, seed)
        self._sample.seen[[token for token in seen if token < len(self._sample.seen)]] = 1
        last = self.prompt.read_embedded(prompt, check_cancel)[-1:].clone()
        self._sample = self._sample._replace(logits=self._decoder.logits(last)[0])
        self.cache.position -= 1  # as after a step on the last token

    def following(self, count: int, guide: Guide | None = None) -> Iterator[int]:
        if count > 0:
            yield self._chosen(guide)
            yield from self.tokens(count - 1, guide)

    def close(self) -> None:
        """Before the weights may move: a step may have been started that nobody has waited for."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._whole.graph = self._up_to_logits.graph = None

    def _prepare(self, length: int, sampling: Sampling, seed: int) -> None:
        own = random.Random(seed)  # takes all 64 bits of a seed, and gives every device the same numbers
        uniforms = [own.random() for _ in range(self.cache.capacity - length + 1)]
        self._sample.uniforms[length - 1 :] = torch.tensor(uniforms)
        self._sample.settings.copy_(torch.tensor(sampling, dtype=torch.float32))
        self._sample.seen.zero_()
        self._whole.new_text = self._up_to_logits.new_text = True

    def step(self) -> None:
        self._whole.run(self._run)

    def tokens(self, count: int, guide: Guide | None = None) -> Iterator[int]:
        return self._free_tokens(count) if guide is None else self._guided_tokens(count, guide)

    def _free_tokens(self, count: int) -> Iterator[int]:
        """The GPU works one step ahead of the caller, so it never waits for Python."""
        if self._device.type != "cuda":
            for _ in range(count):
                self.step()
                yield int(self.token)
            return
        slots = torch.empty((2, 1), dtype=torch.int32, pin_memory=True)
        pending: collections.deque[tuple[Tensor, torch.cuda.Event]] = collections.deque()
        for index in range(count):
            self.step()
            slots[index % 2].copy_(self.token, non_blocking=True)
            pending.append((slots[index % 2], torch.cuda.current_stream().record_event()))
            while len(pending) > (self._whole.graph is not None and index + 1 < count):
                slot, copied = pending.popleft()
                copied.synchronize()
                yield int(slot)

    def _guided_tokens(self, count: int, guide: Guide) -> Iterator[int]:
        """The guide works out which tokens it allows while the GPU works out their logits."""
        for _ in range(count):
            self._up_to_logits.run(self._forward)
            yield self._chosen(guide)

    def _chosen(self, guide: Guide | None) -> int:
        if guide is not None:
            bits = guide.allowed().to(self._device)[:, None] >> self._shifts & 1
            # A logit that is not finite stays so, for the sampler to report.
            self.logits.add_(1 - bits.flatten()[: len(self.logits)], alpha=-LARGEST)
        sample.run(self._settings, *self._sample)
        if (token := int(self.token)) != NOT_FINITE and guide is not None:
            guide.take(token)
        return token

    def _forward(self) -> None:
        stream = self._decoder.forward(self._decoder.embed(self.token), self.token)
        self._sample = self._sample._replace(logits=self._decoder.logits(stream)[0])

    def _run(self) -> None:
        self._forward()
        sample.run(self._settings, *self._sample)
