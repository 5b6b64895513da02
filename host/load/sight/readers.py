"""For each kind of sidecar: its tower, and how a picture becomes control tokens and rows of embeddings."""

import abc
import math
import types
from collections.abc import Iterator
from typing import Any, ClassVar

import comfy.clip_model
import comfy.model_management
import comfy.text_encoders.gemma4
import comfy.text_encoders.llama
import comfy.text_encoders.qwen3vl
import comfy.text_encoders.qwen_vl
import numpy as np
import PIL.Image
import torch
from torch import Tensor

from ....gguf.metadata import Keys
from ....gguf.models.vision import Sidecar
from ....llm.images import Image
from ..encoders.tower_builder import TowerBuilder

QWEN_TOKENS = 4096  # the most for one picture, which is made smaller to fit
GEMMA_4_TOKENS = 280  # to which each picture is scaled


def _as_pil(picture: Tensor) -> PIL.Image.Image:
    return PIL.Image.fromarray((picture * 255).round().byte().numpy())


class Reader(torch.nn.Module, abc.ABC):
    MARKER: ClassVar[str]  # what the model's chat template writes for a picture
    CONTROLS: ClassVar[tuple[str, ...]]  # tokens that the text model must have
    COUNTS_ROWS = False  # whether the text model's RoPE must know a picture's rows and columns
    WORKING_BYTES = 1 << 30

    def __init__(self, builder: TowerBuilder, sidecar: Sidecar) -> None:
        super().__init__()
        self._keys = Keys(sidecar.file, "clip.vision.")
        self._mean, self._deviation = (self._keys.array(f"image_{key}", float, 3) for key in ("mean", "std"))
        if min(self._deviation) <= 0:
            raise self._keys.wrong("image_std", "positive numbers")
        self.build(builder, sidecar)

    @abc.abstractmethod
    def build(self, builder: TowerBuilder, sidecar: Sidecar) -> None: ...

    @abc.abstractmethod
    def parts(self, picture: Tensor, device: torch.device) -> Iterator[str | Image]:
        """`picture` is [height, width, 3], from 0 to 1. The rows that it gives are in RAM."""


class Qwen(Reader):
    CONTROLS = ("<|vision_start|>", "<|vision_end|>")
    MARKER = "<|image_pad|>".join(CONTROLS)
    COUNTS_ROWS, WORKING_BYTES = True, 2 << 30

    def build(self, builder: TowerBuilder, sidecar: Sidecar) -> None:
        host = comfy.text_encoders
        if sidecar.family == "qwen2":
            self.visual: Any = builder.qwen2(host.qwen_vl.Qwen2VLVisionTransformer, sidecar.width)
        else:
            self.visual = builder.qwen3(host.qwen3vl.Qwen3VLVisionModel, sidecar.width)

    def parts(self, picture: Tensor, device: torch.device) -> Iterator[str | Image]:
        patch = self.visual.patch_size
        patches, grid = comfy.text_encoders.qwen_vl.process_qwen2vl_images(
            picture[None], max_pixels=QWEN_TOKENS * (2 * patch) ** 2, patch_size=patch, image_mean=self._mean,
            image_std=self._deviation,
        )  # fmt: skip
        seen = self.visual(patches.to(device), grid)
        rows, deep = seen if isinstance(seen, tuple) else (seen, ())
        yield self.CONTROLS[0]
        yield Image(rows.cpu(), int(grid[0, 2]) // 2, tuple(each.cpu() for each in deep))
        yield self.CONTROLS[1]


class _Siglip(Reader):
    POOLING = 4  # the side of the square of patches that make a token, unless the file says

    def build(self, builder: TowerBuilder, sidecar: Sidecar) -> None:
        self._config = builder.siglip_config()
        covered, patch = self._config["image_size"], self._config["patch_size"]
        self._size, self._side = builder.stated("vision.image_size", covered, most=4096), covered // patch
        if self._size // patch != self._side:  # the patches may leave a margin, as those of 14 do in 384
            raise self._keys.wrong("image_size", f"room for {self._side} patches of {patch}")
        self._pooling = builder.stated("vision.projector.scale_factor", self.POOLING)
        if self._side % self._pooling:
            raise self._keys.wrong("projector.scale_factor", f"a divisor of its {self._side} patches")
        self.vision_model = comfy.clip_model.CLIPVision(self._config, operations=builder.operations, **builder.placing)
        for module in self.vision_model.modules():
            if isinstance(module, torch.nn.LayerNorm):  # which the host builds with torch's default
                module.eps = self._keys.number("attention.layer_norm_epsilon", 1e-6, most=1)

    def _seen(self, picture: Tensor, device: torch.device) -> Tensor:
        """[1, patches, channels]"""
        pixels = comfy.clip_model.clip_preprocess(picture[None], self._size, self._mean, self._deviation, crop=False)
        seen: Tensor = self.vision_model(pixels.to(device))[0]
        return seen


class Gemma3(_Siglip):
    CONTROLS = ("<start_of_image>", "<end_of_image>")
    MARKER = CONTROLS[0]

    def build(self, builder: TowerBuilder, sidecar: Sidecar) -> None:
        super().build(builder, sidecar)
        config = types.SimpleNamespace(
            vision_config=self._config, hidden_size=sidecar.width, rms_norm_eps=1e-6, rms_norm_add=True,
            mm_tokens_per_image=(self._side // self._pooling) ** 2,
        )  # fmt: skip
        kind = comfy.text_encoders.llama.Gemma3MultiModalProjector
        self.multi_modal_projector = kind(config, operations=builder.operations, **builder.placing)

    def parts(self, picture: Tensor, device: torch.device) -> Iterator[str | Image]:
        yield f"\n\n{self.CONTROLS[0]}"
        yield Image(self.multi_modal_projector(self._seen(picture, device))[0].cpu())
        yield f"{self.CONTROLS[1]}\n\n"


class Gemma4(Reader):
    """Its towers take pixels from 0 to 1. The 12B has no more than an embedding of patches."""

    CONTROLS, MARKER = ("<|image>", "<image|>"), "<|image|>"

    def build(self, builder: TowerBuilder, sidecar: Sidecar) -> None:
        host, self._unified = comfy.text_encoders.gemma4, sidecar.kind == "gemma4uv"
        if self._unified:
            tower = builder.gemma4_unified(host.Gemma4UnifiedVisionEmbedder, host.GEMMA4_UNIFIED_VISION_CONFIG)
        else:
            tower = builder.gemma4(host.Gemma4VisionEncoder, host.GEMMA4_VISION_CONFIG)
        self.vision_model: Any = tower
        sizes = builder.shapes.size("multi_modal_projector.embedding_projection.weight", 1), sidecar.width
        self.multi_modal_projector = host.Gemma4RMSNormProjector(*sizes, ops=builder.operations, **builder.placing)

    def parts(self, picture: Tensor, device: torch.device) -> Iterator[str | Image]:
        tower, image = self.vision_model, _as_pil(picture)
        side, scale = tower.patch_size * tower.pooling_kernel_size, GEMMA_4_TOKENS / (image.width * image.height)
        across, down = (min(max(int(math.sqrt(scale * size**2)), 1), GEMMA_4_TOKENS) for size in image.size)
        image = image.resize((across * side, down * side), PIL.Image.Resampling.BICUBIC)
        pixels = torch.from_numpy(np.array(image)).to(device).permute(2, 0, 1)[None] / 255
        seen = tower(*tower.patchify(pixels)) if self._unified else tower(pixels)
        yield self.CONTROLS[0]
        yield Image(self.multi_modal_projector(seen)[0].cpu())
        yield self.CONTROLS[1]


class SmolVlm(_Siglip):
    """It reads an enlarged picture tile by tile, and then the whole."""

    CONTROLS = ("<fake_token_around_image>", "<global-img>")
    MARKER = "<image>"

    def build(self, builder: TowerBuilder, sidecar: Sidecar) -> None:
        super().build(builder, sidecar)
        self._longest = builder.stated("vision.preproc_image_size", self._size, most=4096)
        channels = self._config["hidden_size"] * self._pooling**2
        self.connector = builder.operations.Linear(channels, sidecar.width, False, **builder.placing)

    def parts(self, picture: Tensor, device: torch.device) -> Iterator[str | Image]:
        (around, whole), size = self.CONTROLS, self._size
        image = self._enlarged(_as_pil(picture))
        if image.size != (size, size):
            for row in range(image.height // size):
                for column in range(image.width // size):
                    yield f"{around}<row_{row + 1}_col_{column + 1}>"
                    yield self._rows(
                        image.crop((column * size, row * size, (column + 1) * size, (row + 1) * size)), device
                    )
                yield "\n"
            yield "\n"
        yield around + whole
        yield self._rows(image.resize((size, size), PIL.Image.Resampling.LANCZOS), device)
        yield around

    def _enlarged(self, image: PIL.Image.Image) -> PIL.Image.Image:
        """In the two steps that it was trained with: to the longest side, and on to whole tiles."""
        for long_step, short_step in ((1, 2), (self._size, self._size)):
            wide, ratio = image.width >= image.height, image.width / image.height
            long = math.ceil(self._longest / long_step) * long_step
            short = max(math.ceil(int(long / ratio if wide else long * ratio) / short_step), 1) * short_step
            image = image.resize((long, short) if wide else (short, long), PIL.Image.Resampling.LANCZOS)
        return image

    def _rows(self, tile: PIL.Image.Image, device: torch.device) -> Image:
        comfy.model_management.throw_exception_if_processing_interrupted()
        count, seen = self._side // self._pooling, self._seen(torch.from_numpy(np.array(tile)) / 255, device)
        squares = seen.view(count, self._pooling, count, -1).transpose(1, 2).reshape(count * count, -1)
        return Image(self.connector(squares).cpu())


class Llava(_Siglip):
    """Its converter has cut the tower off after the block that the projector reads."""

    CONTROLS, MARKER, POOLING = (), "<image>", 1

    def build(self, builder: TowerBuilder, sidecar: Sidecar) -> None:
        super().build(builder, sidecar)
        if "vision_model.post_layernorm.weight" not in builder.shapes:
            self.vision_model.post_layernorm = torch.nn.Identity()
        inner = builder.shapes.size("projector.0.weight")
        sizes = (self._config["hidden_size"], inner), (inner, sidecar.width)
        first, second = (builder.operations.Linear(*each, **builder.placing) for each in sizes)
        self.projector = torch.nn.Sequential(first, torch.nn.GELU(), second)

    def parts(self, picture: Tensor, device: torch.device) -> Iterator[str | Image]:
        yield Image(self.projector(self._seen(picture, device))[0].cpu())


READERS: dict[str, type[Reader]] = {
    "qwen2.5vl_merger": Qwen,
    "qwen3vl_merger": Qwen,
    "gemma3": Gemma3,
    "gemma4v": Gemma4,
    "gemma4uv": Gemma4,
    "idefics3": SmolVlm,
    "mlp": Llava,
}
