"""ComfyUI-GGUF's nodes, on Sear's loaders, so that workflows made with that pack run without it.

They are V1 classes because other packs take them from NODE_CLASS_MAPPINGS, subclass them and call their methods.
"""

from typing import Any

import nodes

from ..dispatch import Settings
from ..host import compat, folders, stamps
from ..host.fusion import dit
from ..host.load import diffusion, text_encoder
from .inputs import Files

_MODELS, _ENCODERS = "diffusion_models", "text_encoders"
_IGNORED = "Has no effect in Sear."


class _Alias:
    TITLE: str
    CATEGORY = "bootleg"
    DEPRECATED = True


class UnetLoaderGGUF(_Alias):
    TITLE = "Unet Loader (GGUF)"
    DESCRIPTION = "Runs Sear Load Diffusion Model with its defaults, for workflows made with ComfyUI-GGUF."
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("For a sampler or a LoRA loader.",)
    FUNCTION = "load_unet"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = Files(filter(folders.is_gguf, folders.names(_MODELS)))
        return {"required": {"unet_name": (files, {"tooltip": "A GGUF file in models/diffusion_models."})}}

    @classmethod
    def IS_CHANGED(cls, unet_name: str | None = None, **_: Any) -> Any:
        return stamps.of_input(_MODELS, unet_name)

    def load_unet(
        self,
        unet_name: str,
        dequant_dtype: str | None = None,
        patch_dtype: str | None = None,
        patch_on_device: bool | None = None,
    ) -> tuple[Any]:
        return (dit.fuse_loaded(diffusion.load(stamps.loading(_MODELS, unet_name), Settings())),)


class UnetLoaderGGUFAdvanced(UnetLoaderGGUF):
    TITLE = "Unet Loader (GGUF/Advanced)"
    DESCRIPTION = f"{UnetLoaderGGUF.DESCRIPTION} The dtype and device options have no effect."

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        inputs = super().INPUT_TYPES()
        dtypes = ["default", "target", "float32", "float16", "bfloat16"]
        for name in ("dequant_dtype", "patch_dtype"):
            inputs["required"][name] = (dtypes, {"default": "default", "tooltip": _IGNORED})
        inputs["required"]["patch_on_device"] = ("BOOLEAN", {"default": False, "tooltip": _IGNORED})
        return inputs


class _EncoderAlias(_Alias):
    DESCRIPTION = "Runs Sear Load Text Encoder with its defaults, for workflows made with ComfyUI-GGUF."
    RETURN_TYPES = ("CLIP",)
    OUTPUT_TOOLTIPS = ("For CLIP Text Encode or a LoRA loader.",)
    FUNCTION = "load_clip"
    _files: tuple[str, ...]
    _types_from: str | None = None  # the stock node whose `type` input this one has

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        file = Files(folders.names(_ENCODERS)), {"tooltip": "A GGUF or safetensors file in models/text_encoders."}
        inputs: dict[str, Any] = dict.fromkeys(cls._files, file)
        if cls._types_from:
            types = getattr(nodes, cls._types_from).INPUT_TYPES()["required"]["type"][0]
            inputs["type"] = types, {"tooltip": "The diffusion model that the text is for."}
        return {"required": inputs}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> Any:
        return [stamps.of_input(_ENCODERS, inputs.get(name)) for name in cls._files]


def _load_clip(type_name: str, *names: str) -> tuple[Any]:
    paths = [stamps.loading(_ENCODERS, name) for name in names]
    return (text_encoder.load(paths, type_name, None, False, Settings()),)


class CLIPLoaderGGUF(_EncoderAlias):
    TITLE = "CLIPLoader (GGUF)"
    _files, _types_from = ("clip_name",), "CLIPLoader"

    def load_clip(self, clip_name: str, type: str = "stable_diffusion") -> tuple[Any]:
        return _load_clip(type, clip_name)


class DualCLIPLoaderGGUF(_EncoderAlias):
    TITLE = "DualCLIPLoader (GGUF)"
    _files, _types_from = ("clip_name1", "clip_name2"), "DualCLIPLoader"

    def load_clip(self, clip_name1: str, clip_name2: str, type: str) -> tuple[Any]:
        return _load_clip(type, clip_name1, clip_name2)


class TripleCLIPLoaderGGUF(_EncoderAlias):
    TITLE = "TripleCLIPLoader (GGUF)"
    _files = ("clip_name1", "clip_name2", "clip_name3")

    def load_clip(self, clip_name1: str, clip_name2: str, clip_name3: str, type: str = "sd3") -> tuple[Any]:
        return _load_clip(type, clip_name1, clip_name2, clip_name3)


class QuadrupleCLIPLoaderGGUF(_EncoderAlias):
    TITLE = "QuadrupleCLIPLoader (GGUF)"
    _files = ("clip_name1", "clip_name2", "clip_name3", "clip_name4")

    def load_clip(
        self, clip_name1: str, clip_name2: str, clip_name3: str, clip_name4: str, type: str = "stable_diffusion"
    ) -> tuple[Any]:
        return _load_clip(type, clip_name1, clip_name2, clip_name3, clip_name4)


ALIASES: tuple[Any, ...] = (
    UnetLoaderGGUF,
    UnetLoaderGGUFAdvanced,
    CLIPLoaderGGUF,
    DualCLIPLoaderGGUF,
    TripleCLIPLoaderGGUF,
    QuadrupleCLIPLoaderGGUF,
)


def names_for(output: str) -> list[str]:
    """The titles and ids of those with this output. The node search hides them, as they are deprecated."""
    return [name for alias in ALIASES if output in alias.RETURN_TYPES for name in (alias.TITLE, alias.__name__)]


def register() -> None:
    """Take only ids that are free. A pack that loads later overwrites them, so it keeps its ids in either order."""
    folders.publish_gguf_keys()
    pack = compat.loading_pack()  # under a pip install, not the package's own folder
    for alias in ALIASES:
        if nodes.NODE_CLASS_MAPPINGS.setdefault(alias.__name__, alias) is alias:
            nodes.NODE_DISPLAY_NAME_MAPPINGS[alias.__name__] = alias.TITLE
            alias.RELATIVE_PYTHON_MODULE = f"custom_nodes.{pack}"
