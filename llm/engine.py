"""A language model that generates within the memory that its host gives it."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch

from ..dispatch import DISPATCHER, Settings
from ..dispatch.environment import describe_device
from ..dispatch.policy import one_of
from ..fused.token.sample import NOT_FINITE, Sampling
from ..gguf import GGUFFile, ModelFileError
from ..ops.common import TENSOR_CORES
from ..ops.prism import DECODES
from .cache import Cache, cache_bytes
from .images import Image
from .model import Model
from .prompt import working_bytes
from .session import Guide, Session

CAPACITY_STEP = 1024  # so that similar requests share a cache and its graph


def finite(tokens: Iterator[int], path: str, check_cancel: Callable[[], None]) -> Iterator[int]:
    for token in tokens:
        check_cancel()
        if token == NOT_FINITE:
            remedy = "set precision to strict, or use another file of the model"
            raise ModelFileError(path, "gives logits that are not finite, so its weights may be damaged", remedy)
        yield token


class Engine:
    """Keeps its last session, whose graph is worth keeping, until the host wants the memory."""

    def __init__(self, file: GGUFFile, device: torch.device, settings: Settings, decode: str = "auto") -> None:
        settings.check()
        one_of("decode", decode, DECODES)
        self.model, self.device, self._settings, self._decode = Model(file), device, settings, decode
        narrow = settings.precision == "fast" and (describe_device(device).capability or (0, 0)) >= TENSOR_CORES
        self.dtype = torch.bfloat16 if narrow else torch.float32  # of a prompt's activations, and of the cache
        self._session: Session | None = None

    @property
    def spare_bytes(self) -> int:
        """What it holds on the device beside its weights, and gives up first."""
        return 0 if self._session is None else self._session.cache.nbytes

    def load(self, budget: float) -> None:
        if not self.model.fully_loaded:
            self.model.load(self.device, budget)
            if self.model.fully_loaded:
                self._session = None  # which has settled for running without a graph

    def unload(self, nbytes: float = math.inf) -> None:
        if nbytes > 0:
            nbytes -= self.spare_bytes
            self._session = None
            self.model.unload(nbytes)

    def room(self, prompt: int, most: int) -> int:
        """How many tokens can follow a prompt of this length, up to `most`."""
        context = self.model.config.context
        if prompt >= context:
            raise self.too_long(str(prompt))
        return min(most, context - prompt)

    def too_long(self, tokens: str) -> ModelFileError:
        cause = f"has a context of {self.model.config.context} tokens, and the prompt alone has {tokens}"
        return ModelFileError(self.model.file.path, cause, "shorten the prompt")

    def bytes_needed(self, prompt: int, most: int) -> int:
        """Beyond what it holds."""
        length, config = prompt + self.room(prompt, most), self.model.config
        cache = 0 if self._fits(length) else cache_bytes(config, self._capacity(length), self.dtype)
        return cache + working_bytes(self.model, prompt, self.dtype)

    def session(self, length: int) -> Session:
        if self._session is None or not self._fits(length):
            self._session = None  # frees its cache first
            self.model.load(self.device, 0)
            cache = Cache(self.model.config, self._capacity(length), self.dtype, self.device)
            self._session = Session(self.model, cache, self._settings, self._decode)
        return self._session

    def generate(
        self,
        ids: Sequence[int],
        most: int,
        sampling: Sampling,
        seed: int,
        check_cancel: Callable[[], None],
        images: Sequence[Image] = (),
        guide: Guide | None = None,
    ) -> Iterator[int]:
        """Up to `most` tokens. The caller stops at a stop token; asking for more than the context holds is an error."""
        count, path = self.room(len(ids), most), self.model.file.path
        if not ids or not 0 <= min(ids) <= max(ids) < self.model.config.vocabulary:
            cause = "got a token that it does not have" if ids else "cannot continue an empty prompt"
            raise ModelFileError(path, cause, "give it some text, or turn use_default_template on")
        session = self.session(len(ids) + count)
        session.start(ids, sampling, seed, check_cancel, images)
        yield from finite(session.tokens(count, guide), path, check_cancel)
        if count < most:
            cause = f"filled its context of {len(ids) + count} tokens before the text ended"
            raise ModelFileError(path, cause, f"shorten the prompt, or set max_length to {count} to get the cut text")

    def _fits(self, length: int) -> bool:
        session = self._session
        return session is not None and session.cache.capacity >= length and session.clearings == DISPATCHER.clearings

    def _capacity(self, length: int) -> int:
        return min(-(-length // CAPACITY_STEP) * CAPACITY_STEP, self.model.config.context)
