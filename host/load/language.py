"""A GGUF language model as the CLIP that ComfyUI's TextGenerate drives, under ComfyUI's memory manager."""

import functools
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
from ...llm.images import Image
from ...llm.text.chat import ChatTemplate
from ...llm.text.conversation import Conversation, Turn
from ...llm.text.ending import Ending
from ...llm.text.schema import Schemas
from ...llm.text.tokenizer import Tokenizer
from .. import compat
from ..api import events
from . import keywords, model_state, opening, sight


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


class Tokens(dict[str, list[list[tuple[int, float]]]]):
    """As the host's tokenizers give them, since nodes read them: one row of (token, weight) pairs under a name."""

    def __init__(self, ids: Sequence[int], turn: Turn, images: Sequence[Image] = ()) -> None:
        super().__init__(language_model=[[(token, 1.0) for token in ids]])
        self.images = images
        self.turn = turn  # `generate` alone learns of earlier turns, and must then apply the template again


class LanguageClip:
    """Later versions of TextGenerate add keywords. An unknown one may only be empty or off."""

    def __init__(self, path: str, decode: str, settings: Settings, mmproj: str | None = None) -> None:
        self.path, file = path, opening.open_model(path)
        identity.refuse_other_kind(path, file.tensors, identity.LANGUAGE_MODEL)
        with reading([file]):
            # Even with --lowvram: streaming packed weights to the GPU is far quicker than decoding them on the CPU.
            self.engine = Engine(file, comfy.model_management.get_torch_device(), settings, decode)
            self.tokenizer, self._template = Tokenizer(file), ChatTemplate(file)
        self.patcher = EnginePatcher(SearLanguageModel(self.engine), self.engine.device, torch.device("cpu"))
        self._sees = self.engine.model.config.architecture in sight.FAMILIES
        # A sidecar that was not asked for is looked for only once there is an image.
        self._sight = functools.cache(
            functools.partial(sight.Sight, file, self.engine.model.config, self.tokenizer, mmproj, settings)
        )
        self._schemas = functools.cache(functools.partial(Schemas, self.tokenizer, self.engine.model.config.vocabulary))
        if mmproj is not None:
            self._sight()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "path":
            raise AttributeError(name)
        cause = f"was loaded to generate text, and cannot encode prompts or take LoRAs (a node asked for '{name}')"
        raise NotAnEncoder(self.path, cause, "connect it only to Generate Text, or load it with Sear Load Text Encoder")

    def tokenize(
        self,
        text: str,
        return_word_ids: bool = False,
        skip_template: bool = False,
        thinking: bool = False,
        system_prompt: str | None = None,
        **others: Any,
    ) -> Tokens:
        pictures = list(sight.pictures_in([others.pop(name, None) for name in ("image", "images") if self._sees]))
        self._refuse(others | {"return_word_ids": return_word_ids})
        turn = Turn(text, not skip_template, thinking, system_prompt)
        if not pictures:
            return Tokens(self._encode(Conversation().asking(self._template, turn)), turn)
        if (marker := self._sight().marker) not in text:
            turn = turn._replace(images=(marker,) * len(pictures))
        ids, images = self._sight().encode(self._fitting(Conversation().asking(self._template, turn)), pictures)
        return Tokens(ids, turn, images)

    def _refuse(self, others: dict[str, Any]) -> None:
        for name in keywords.given(others, keywords.HARMLESS):
            if keywords.is_medium(name):
                reads = "reads only text and images" if self._sees else "runs as a text-only model"
                cause = f"{reads}, and got {name} input"
                raise ModelFileError(self.path, cause, f"disconnect the node's {name} input")
            keywords.refuse(self.path, name)

    def _encode(self, conversation: Conversation) -> list[int]:
        return self.tokenizer.encode(self._fitting(conversation))

    def _fitting(self, conversation: Conversation) -> str:
        if self.tokenizer.far_exceeds(conversation.transcript, self.engine.model.config.context):
            raise self.engine.too_long("more")
        return conversation.transcript

    def generate(
        self,
        tokens: dict[str, Any] | Sequence[int],
        do_sample: bool = True,
        max_length: int = 256,
        temperature: float = 1.0,
        top_k: int = 50,
        top_p: float = 0.95,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        presence_penalty: float | None = 0.0,
        **others: Any,
    ) -> list[int]:
        """As the stock models do, greedy decoding ignores the penalties, and the result includes its stop token."""
        state = compat.take_model_state(others)
        self._refuse(others)
        ids = self._ids(tokens)
        sampling = Sampling()
        if do_sample and temperature > 0:
            sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, presence_penalty or 0.0)
        seed = random.SystemRandom().getrandbits(64) if seed is None else seed
        images = tokens.images if isinstance(tokens, Tokens) else ()
        if state is None:
            return self._generate(ids, max_length, sampling, seed, images)
        if images:
            cause = "got an image, which a conversation's state cannot keep"
            raise ModelFileError(self.path, cause, "disconnect the image or the model state")
        earlier = model_state.read(self.path, state)
        turn = tokens.turn if isinstance(tokens, Tokens) else Turn(self.decode(ids, False))
        asked = earlier.asking(self._template, turn)
        ids = self._encode(asked) if earlier.transcript else ids
        reply = self._generate(ids, max_length, sampling, seed)
        model_state.write(state, asked.answered(self.decode(ids + reply, False), self.decode(reply)))
        return reply

    def write(
        self,
        tokens: Tokens,
        max_length: int,
        sampling: Sampling,
        seed: int,
        stops: Sequence[str] = (),
        schema: str = "",
    ) -> str:
        """The text up to the first of `stops`, or one that satisfies a JSON schema."""
        ending = Ending(self.decode, stops, self._schemas().guide(schema) if schema else None)
        return ending.text(
            self._generate(self._ids(tokens), max_length, sampling, seed, tokens.images, ending), self.path
        )

    def _ids(self, tokens: dict[str, Any] | Sequence[int]) -> list[int]:
        if not isinstance(tokens, dict):
            return list(tokens)
        rows = [row for rows in tokens.values() for row in rows]
        if len(rows) != 1 or not all(isinstance(token, int) and weight == 1 for token, weight, *_ in rows[0]):
            cause = "got tokens that are not one prompt of plain text"
            raise ModelFileError(self.path, cause, "connect it only to Generate Text")
        return [token for token, *_ in rows[0]]

    def _load(self, prompt: int, most: int) -> None:
        """To make room, the host may take the very cache that the request has counted on."""
        asked = 0
        while (needed := self.engine.bytes_needed(prompt, most)) > asked:
            comfy.model_management.load_models_gpu([self.patcher], memory_required=needed)
            asked = needed

    def _generate(
        self, tokens: list[int], max_length: int, sampling: Sampling, seed: int, images: Sequence[Image] = (),
        ending: Ending | None = None,
    ) -> list[int]:  # fmt: skip
        host, file, ending = comfy.model_management, self.engine.model.file, ending or Ending(self.decode)
        with reading([file]):
            self._load(len(tokens), max_length)
        progress, stream, generated = comfy.utils.ProgressBar(max_length), events.TextStream(self.decode), []
        with reading([file]), torch.inference_mode(), host.cuda_device_context(self.engine.device):
            cancel = host.throw_exception_if_processing_interrupted
            for token in self.engine.generate(tokens, max_length, sampling, seed, cancel, images, ending.guide):
                file.check_whole()  # before anyone sees the token
                generated.append(token)
                progress.update(1)
                stream.add(token)
                if token in self.tokenizer.stop_tokens or ending.is_reached(generated):
                    break
        stream.close()
        return generated

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens)
