"""ComfyUI-GGUF, loaded from a checkout so that the suites can time it beside Sear."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

NAME = "ComfyUI-GGUF"


class Unusable(Exception):
    """The path does not hold a ComfyUI-GGUF that loads."""


class Incumbent:
    def __init__(self, folder: Path) -> None:
        remedy = f"give --incumbent the folder of a {NAME} checkout that works with this ComfyUI"
        if missing := [name for name in ("__init__.py", "nodes.py", "ops.py") if not (folder / name).is_file()]:
            raise Unusable(f"{folder} has no {missing[0]}: {remedy}")
        spec: Any = importlib.util.spec_from_file_location("sear_incumbent", folder / "__init__.py")
        pack = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(pack)
            self._unet_loader, self._pack = pack.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"], pack
        except Exception as error:  # another project's import can raise anything
            raise Unusable(f"{folder} does not load as {NAME} ({type(error).__name__}: {error}): {remedy}") from error

    def diffusion_model(self, path: Path) -> Any:
        import folder_paths

        folder_paths.add_model_folder_path("diffusion_models", str(path.parent))
        return self._unet_loader().load_unet(path.name)[0]

    def text_encoder(self, path: str, clip_type: Any, options: dict[str, Any]) -> Any:
        """From a file that has the host's tensor names, which its own loader nodes would map again."""
        import comfy.sd

        weights = self._pack.loader.gguf_sd_loader(path, is_text_model=True)
        clip = comfy.sd.load_text_encoder_state_dicts(
            [weights], clip_type=clip_type, model_options={**options, "custom_operations": self._pack.ops.GGMLOps}
        )
        clip.patcher = self._pack.nodes.GGUFModelPatcher.clone(clip.patcher)
        return clip

    def linear(self, raw: Tensor, type_name: str, k: int) -> Callable[[Tensor], Tensor] | None:
        """None for the types that it does not know."""
        if type_name not in gguf.GGMLQuantizationType.__members__:
            return None
        layer: torch.nn.Module = self._pack.ops.GGMLOps.Linear(k, len(raw), bias=False)
        kind, shape = gguf.GGMLQuantizationType[type_name], torch.Size((len(raw), k))
        weight = self._pack.ops.GGMLTensor(raw, tensor_type=kind, tensor_shape=shape)
        layer.weight = torch.nn.Parameter(weight, requires_grad=False)
        return layer
