"""Images for a language model: its vision sidecar, under ComfyUI's memory manager."""

import functools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor

from ....dispatch import Settings
from ....gguf import GGUFFile, ModelFileError
from ....gguf.model_file import computing_from, reading
from ....gguf.models.layers import DecoderConfig
from ....gguf.models.vision import SOUND_PARTS, Sidecar
from ....llm.images import Image
from ....llm.text.tokenizer import Tokenizer
from ...packed.layers import Operations
from .. import common
from ..encoders import towers
from ..encoders.sizes import Shapes
from ..encoders.tower_builder import TowerBuilder
from .readers import READERS

# For each architecture that reads images, the family that its sidecars name.
FAMILIES = {
    **{family: family for family in ("llama", "gemma3", "gemma4", "qwen3vl", "qwen35")},
    **{"qwen2vl": "qwen2", "qwen3vlmoe": "qwen3vl", "qwen35moe": "qwen35", "gemma4_unified": "gemma4"},
}
_OWN_SIDECAR = "choose the mmproj file that was published with the model"


class Sight:
    """`mmproj` is a path. Without one, it takes a sidecar that fits from the model's folder."""

    def __init__(
        self, model: GGUFFile, config: DecoderConfig, tokenizer: Tokenizer, mmproj: str | None, settings: Settings
    ) -> None:
        self._path, self._tokenizer = model.path, tokenizer
        sidecar = _find(model.path, config) if mmproj is None else _open(mmproj, model.path, config)
        self._file, kind = sidecar.file, READERS[sidecar.kind]
        if absent := [token for token in kind.CONTROLS if not tokenizer.is_whole(token)]:
            cause = f"needs the token {absent[0]}, which '{os.path.basename(model.path)}' does not have"
            raise ModelFileError(self._file.path, cause, _OWN_SIDECAR)
        if kind.COUNTS_ROWS and not config.attention.rope.axes:
            raise ModelFileError(model.path, "does not say how it places an image's rows", "use another conversion")
        with reading([self._file]):
            with common.building_from(self._file.path):
                weights = towers.sidecar_weights(sidecar, settings)
            weights = {key: value for key, value in weights.items() if not key.startswith(SOUND_PARTS)}
            shapes = Shapes(self._file.path, {key: value.shape for key, value in weights.items()}, sidecar.stored_name)
            builder = TowerBuilder(shapes, sidecar, Operations)
            self._reader = towers.loaded(lambda: kind(builder, sidecar), shapes, weights)
        self.marker, device = kind.MARKER, comfy.model_management.get_torch_device()
        self.patcher = comfy.model_patcher.ModelPatcher(self._reader, device, torch.device("cpu"))
        common.settle(self.patcher, [self._file])

    def encode(self, transcript: str, pictures: Sequence[Tensor]) -> tuple[list[int], list[Image]]:
        """The prompt's tokens, with a picture [height, width, channels] in the place of each marker."""
        text, *rest = transcript.split(self.marker)
        if len(rest) != len(pictures):
            cause = f"got {len(pictures)} image(s), and a prompt with {len(rest)} place(s) for one"
            raise ModelFileError(
                self._path, cause, f"write {self.marker} once for each, or with the template not at all"
            )
        ids: list[int] = []
        images: list[Image] = []
        for picture, after in zip(pictures, rest, strict=True):
            for part in (*self._parts(picture), after):
                if isinstance(part, str):
                    text += part
                else:
                    ids, text = ids + self._tokenizer.encode(text, first=not ids), ""
                    images.append(part.at(len(ids)))
                    ids += [0] * len(part.rows)
        if not text:  # the last token is read by the first step, which takes only ids
            raise ModelFileError(self._path, "got a prompt that ends in an image", "write some text after it")
        return ids + self._tokenizer.encode(text, first=False), images

    def _parts(self, picture: Tensor) -> list[str | Image]:
        host, device = comfy.model_management, self.patcher.load_device
        host.load_models_gpu([self.patcher], memory_required=self._reader.WORKING_BYTES)
        colours = picture[..., :3] if picture.shape[2] >= 3 else picture[..., :1].expand(-1, -1, 3)
        with computing_from([self._file]), torch.inference_mode(), host.cuda_device_context(device):
            return list(self._reader.parts(colours.float().cpu().clamp(0, 1), device))


def pictures_in(value: Any) -> Iterator[Tensor]:
    """Each picture of a batch, or of a list or dictionary of batches."""
    if isinstance(value, Tensor):
        yield from value.reshape(-1, *value.shape[-3:])
    elif value is not None:
        for each in value.values() if isinstance(value, dict) else value:
            yield from pictures_in(each)


def _find(path: str, config: DecoderConfig) -> Sidecar:
    found = towers.find_sidecar(path, FAMILIES[config.architecture], config.width)
    if not isinstance(found, Sidecar):
        raise ModelFileError(path, f"cannot read images, because {found[0]}", found[1])
    if not READERS[found.kind].CONTROLS:  # so nothing shows that it was trained with this model
        cause = (
            f"cannot read images, because '{os.path.basename(found.file.path)}' beside it fits any Llama of its size"
        )
        raise ModelFileError(path, cause, "choose that file in the mmproj input, if it was published with this model")
    return found


def _open(path: str, model: str, config: DecoderConfig) -> Sidecar:
    refusal, name = functools.partial(ModelFileError, path), os.path.basename(model)
    if config.architecture not in FAMILIES:
        cause = f"is set as mmproj, but Sear reads no images with '{name}', a {config.architecture} model"
        raise refusal(cause, "set mmproj to none")
    sidecar = towers.open_sidecar(path)
    if (sidecar.family, sidecar.width) != (FAMILIES[config.architecture], config.width):
        own = f"'{name}' is a {config.architecture} model of width {config.width}"
        raise refusal(f"is the sidecar of a {sidecar.family} model of width {sidecar.width}, and {own}", _OWN_SIDECAR)
    return sidecar
