"""A GGUF language model as the CLIP that ComfyUI's TextGenerate drives, under ComfyUI's memory manager."""

import random
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch

from ...dispatch import Settings
from ...fused.token.sample import Sampling
from ...gguf import ModelFileError
from ...gguf.model_file import reading
from ...gguf.models import identity
from ...llm.engine import Engine
from ...llm.text.chat import ChatTemplate
from ...llm.text.tokenizer import Tokenizer
from ..api import events
from . import opening


class SearLanguageModel(torch.nn.Module):
    """What the host's lists and logs take for the model. It has no parameters: the engine owns the weights."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.engine = engine


class EnginePatcher(comfy.model_patcher.ModelPatcher):
    """Never dynamic: a graph needs its weights to stay where they are. Arguments beyond ours are the host's own."""

    def model_size(self) -> int:
        return int(self.model.engine.model.nbytes + self.model.engine.spare_bytes)

    def loaded_size(self) -> int:
        return int(self.model.engine.model.resident_bytes + self.model.engine.spare_bytes)

    def partially_load(self, device_to: Any, extra_memory: float = 0, *args: Any, **kwargs: Any) -> int:
        if extra_memory < 0:
            self.partially_unload(self.offload_device, -extra_memory)
            return 0
        before = self.loaded_size()
        try:
            self.model.engine.load(extra_memory)
        except BaseException:
            self.detach()  # the host has not listed it yet, so it could never free what was loaded
            raise
        self.model.device = device_to
        return self.loaded_size() - before

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, *args: Any, **kwargs: Any) -> int:
        before = self.loaded_size()
        self.model.engine.unload(memory_to_free)
        return before - self.loaded_size()

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True, *args: Any, **kwargs: Any) -> None:
        if unpatch_weights:
            self.model.engine.unload()
            self.model.device = self.offload_device


class NotAnEncoder(ModelFileError, AttributeError):
    """Also an AttributeError, for the host code that looks at every node's output with `hasattr`."""


class LanguageClip:
    """Methods accept unknown keywords, which later versions of TextGenerate add."""

    def __init__(self, path: str, decode: str, settings: Settings) -> None:
        self.path, file = path, opening.open_model(path)
        identity.refuse_other_kind(path, file.tensors, identity.LANGUAGE_MODEL)
        with reading([file]):
            # Even with --lowvram: streaming packed weights to the GPU is far quicker than decoding them on the CPU.
            self.engine = Engine(file, comfy.model_management.get_torch_device(), settings, decode)
            self.tokenizer, self._template = Tokenizer(file), ChatTemplate(file)
        self.patcher = EnginePatcher(SearLanguageModel(self.engine), self.engine.device, torch.device("cpu"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "path":
            raise AttributeError(name)
        cause = f"was loaded to generate text, and cannot encode prompts or take LoRAs (a node asked for '{name}')"
        raise NotAnEncoder(self.path, cause, "connect it only to Generate Text, or load it with Sear Load Text Encoder")

    def tokenize(
        self,
        text: str,
        *_: Any,
        skip_template: bool = False,
        thinking: bool = False,
        system_prompt: str | None = None,
        **others: Any,
    ) -> list[int]:
        for medium in ("image", "video", "audio"):
            if others.get(medium) is not None:
                cause = f"runs as a text-only model, and got {medium} input"
                raise ModelFileError(self.path, cause, f"disconnect the node's {medium} input")
        chat = self._template
        text = chat.as_written(text, system_prompt) if skip_template else chat.render(text, thinking, system_prompt)
        if self.tokenizer.far_exceeds(text, self.engine.model.config.context):
            raise self.engine.too_long("more")
        return self.tokenizer.encode(text)

    def generate(
        self,
        tokens: Sequence[int],
        do_sample: bool = True,
        max_length: int = 256,
        temperature: float = 1.0,
        top_k: int = 50,
        top_p: float = 0.95,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        presence_penalty: float | None = 0.0,
        **_: Any,
    ) -> list[int]:
        """As the stock models do, greedy decoding ignores the penalties, and the result includes its stop token."""
        sampling = Sampling()
        if do_sample and temperature > 0:
            sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty or 0.0)
        seed = random.SystemRandom().getrandbits(64) if seed is None else seed
        host, file = comfy.model_management, self.engine.model.file
        with reading([file]):
            host.load_models_gpu([self.patcher], memory_required=self.engine.bytes_needed(len(tokens), max_length))
        progress, stream, generated = comfy.utils.ProgressBar(max_length), events.TextStream(self.decode), []
        with reading([file]), torch.inference_mode(), host.cuda_device_context(self.engine.device):
            cancel = host.throw_exception_if_processing_interrupted
            for token in self.engine.generate(tokens, max_length, sampling, seed, cancel):
                file.check_whole()  # before anyone sees the token
                generated.append(token)
                progress.update(1)
                stream.add(token)
                if token in self.tokenizer.stop_tokens:
                    break
        stream.close()
        return generated

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens)
