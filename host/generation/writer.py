"""Sear Generate Text on a text encoder. It goes through the CLIP's own `generate`, as ComfyUI's node does."""

import dataclasses
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from ...fused.token.sample import Sampling
from ...gguf import ModelFileError
from ...llm.text.ending import Ending
from ..fusion.notes import file_of
from ..load.keywords import is_parameter

_ON_THE_DECODER = "load a GGUF file of it with Sear Load Language Model, or leave json_schema empty"


@dataclasses.dataclass
class Writing:
    """What the node asks beyond `generate`'s arguments."""

    ending: Ending  # which the decoder gives a guide for the schema
    schema: str
    path: str

    def refuse_schema(self, reason: str) -> None:
        """Before ComfyUI's loop runs, which cannot follow one."""
        if self.schema:
            raise ModelFileError(self.path, f"cannot follow a JSON schema, because {reason}", _ON_THE_DECODER)


CURRENT: ContextVar[Writing | None] = ContextVar("sear_writing", default=None)


class Writer:
    """Has the two methods of `LanguageClip` that the node calls."""

    def __init__(self, clip: Any) -> None:
        self._clip, self._path = clip, file_of(clip.patcher) or "This CLIP"
        owners = (module for module in clip.cond_stage_model.modules() if hasattr(module, "transformer"))
        self._writers = [owner.transformer for owner in owners if hasattr(owner.transformer, "generate")]
        if not self._writers:
            raise ModelFileError(self._path, "only encodes prompts", "use a language model, such as Qwen or Gemma")

    def tokenize(self, text: str, system_prompt: str, image: Tensor | None) -> Any:
        options: dict[str, Any] = {"image": None if image is None else image[None], "skip_template": False}
        if system_prompt and is_parameter(type(self._clip.tokenizer), "system_prompt"):
            options["system_prompt"] = system_prompt
        elif system_prompt:
            text = f"{system_prompt}\n{text}"
        return self._clip.tokenize(text, min_length=1, thinking=False, **options)

    def write(
        self, tokens: Any, max_length: int, sampling: Sampling, seed: int, stops: Sequence[str], schema: str
    ) -> str:
        writing = Writing(Ending(self._clip.decode, stops), schema, self._path)
        if not all(hasattr(writer, "sear_logits") for writer in self._writers):
            writing.refuse_schema("it is not a GGUF file from Sear Load Text Encoder")
        token = CURRENT.set(writing)
        try:
            sampled = sampling != Sampling()
            reply = self._clip.generate(tokens, sampled, max_length, seed=seed, **sampling._asdict())
        finally:
            CURRENT.reset(token)
        if writing.ending.guide is None:
            writing.refuse_schema("another pack wrote its text")
        return writing.ending.text(reply, self._path)
