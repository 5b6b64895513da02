"""Generate Text on a text encoder, by Sear's decoder. ComfyUI still makes the prompt's embeddings, with its images.

Which loop runs depends on the model, its patches and the request, and never on free memory, so a seed gives one text.
"""

import os
import weakref
from collections.abc import Mapping
from typing import Any

import comfy.model_management

from ...dispatch import Settings
from ...gguf import GGUFFile
from .. import guard
from ..fusion.notes import fresh_notes, notes_of
from ..fusion.replacement import Refusal
from . import request, writer
from .decoder import Decoder

PART = "decoder"


def install(transformer: Any, file: GGUFFile, keys: Mapping[str, str], settings: Settings) -> None:
    """`keys` gives each tensor's name in `transformer`, by that in the file."""
    host_class = type(transformer)
    decoders: weakref.WeakKeyDictionary[Any, Decoder] = weakref.WeakKeyDictionary()  # a deep copy has its own layers

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = (patcher for patcher in comfy.model_management.loaded_models() if patcher is not None)
        patcher = next((each for each in loaded if self in getattr(each.model, "modules", tuple)()), None)
        if patcher is None:  # another pack has called it, outside ComfyUI's care for memory
            return host_class.generate(self, *args, **kwargs)
        if self not in decoders:
            decoders[self] = Decoder(self, host_class, file, keys, settings)
        decoder, notes = decoders[self], notes_of(patcher) or fresh_notes(patcher, os.path.basename(file.path))
        asked = decoder.obstacle(patcher) or request.read(host_class.generate, self, *args, **kwargs)
        writing = writer.CURRENT.get()
        if reason := asked if isinstance(asked, str) else decoder.refusal(patcher, asked):
            notes.add(PART, Refusal(reason, "native"))
            if writing:
                writing.refuse_schema(reason)
            return host_class.generate(self, *args, **kwargs)
        assert not isinstance(asked, str)
        if writing and writing.schema:
            writing.ending = decoder.ending_for(writing.schema)
        tokens, slowed = decoder.generate(patcher, asked, writing.ending if writing else None)
        notes.add(PART, None, slowed or "")
        return tokens

    if hasattr(host_class, "generate"):
        transformer.sear_logits = vars(transformer).get("logits")
        transformer.sear_table_hooks = len(transformer.model.embed_tokens._forward_pre_hooks)
        guard.extend(file.path, transformer, generate)
