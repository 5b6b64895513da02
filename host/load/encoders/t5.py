"""T5 and UMT5 encoders of any size."""

from collections.abc import Sequence
from typing import Any

import comfy.text_encoders.t5
import torch
from torch import Tensor

from ....dispatch import Settings
from ....gguf import GGUFFile, ModelFileError
from ....gguf.models import t5
from ....gguf.models.encoder_names import bare_names
from .. import common
from . import tokenizers
from .part import RIGHT_TYPE, Part, as_built, guard_rows, markers

_UMT5_TYPES = ("wan", "ace")
# Types whose T5 is not the XXL one. The host takes any small T5 for theirs.
_SMALL_TYPES = ("stable_audio", "ace", "hunyuan_image", "hunyuan_video_15")
# The host knows the large ones by the height of these tensors.
_GATED, _UNGATED = (f"encoder.block.23.layer.1.DenseReluDense.{name}.weight" for name in ("wi_1", "wi"))
_XXL, _PILE_XL = 10240, 5120
_BUNDLED_TOKENS = 32100


def t5_names(file: GGUFFile) -> dict[str, str]:
    """Stored name to key. Empty if this is no T5."""
    stored = {key: name for name, key in bare_names(file.tensors).items()}
    return {stored[name]: key for name, key in t5.encoder_names(list(stored)).items()}


class T5Part(Part):
    noun = "a T5 encoder"

    def __init__(self, file: GGUFFile, type_name: str, settings: Settings) -> None:
        super().__init__(file, type_name, settings)
        self.names = t5_names(file)
        self.shapes = {key: file.tensors[name].shape for name, key in self.names.items()}
        self.config = t5.encoder_config(file.path, self.shapes, file.metadata)

    def shown(self) -> dict[str, Tensor]:
        path, shapes = self.file.path, self.shapes
        shown = {key: shape for key, shape in shapes.items() if key.startswith(("encoder.block.0.", "encoder.final"))}
        multilingual = self.config["model_type"] == "umt5"
        if self.type_name in _UMT5_TYPES:
            if not multilingual and self.config["num_layers"] > 1:
                raise ModelFileError(path, f"is a T5 encoder, and type {self.type_name} needs UMT5", RIGHT_TYPE)
            tokenizer = tokenizers.needed(self.file, "umt5")
            return markers(shown if self.type_name == "ace" else shown | {_GATED: [_XXL]}) | tokenizer
        if multilingual:  # as is AuraFlow's Pile-T5, whose tokenizer the host has
            if shapes.get(_GATED, [0])[0] != _PILE_XL:
                cause = f"is a UMT5 encoder, which type {self.type_name} does not use"
                raise ModelFileError(path, cause, "choose the type wan, or ace for ACE-Step")
            shown[_GATED] = shapes[_GATED]
        elif _UNGATED in shapes:
            shown[_UNGATED] = shapes[_UNGATED]
        elif self.type_name not in _SMALL_TYPES:
            shown[_GATED] = (_XXL,)
        return markers(shown)

    def refit(self, wrapper: Any, weights: dict[str, Any]) -> None:
        transformer = wrapper.transformer
        if not isinstance(transformer, comfy.text_encoders.t5.T5):
            self.refuse_type()
        sized: Any = as_built(type(transformer)(self.config, torch.float32, torch.device("cpu"), wrapper.operations))
        transformer.encoder, transformer.shared = sized.encoder, sized.shared
        transformer.num_layers = sized.num_layers
        weights.clear()
        weights.update(common.read_weights(self.file, self.names, self.settings))

    def finish(self, wrapper: Any, missing: Sequence[str], unused: Sequence[str]) -> None:
        common.refuse_missing(self.file.path, missing)
        if self.config["vocab_size"] < _BUNDLED_TOKENS:  # such as ByT5, under another type than its own
            guard_rows(wrapper.transformer.shared, self.file.path, RIGHT_TYPE)
