"""From a GGUF file to a ComfyUI model: the steps that every loader shares."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import comfy.memory_management
import comfy.model_management
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..dispatch import Settings
from ..gguf import GGUFFile, ModelFileError, TensorInfo, dequantize
from ..gguf.errors import DOWNLOAD_AGAIN
from .ops import PackedLayer
from .packed import expand, is_packed, pack
from .patcher import PackedModel, adopt

# Dynamic VRAM loads modules up to this size whole, through code that expects plain tensors.
SMALL_BYTES = 16 << 10
log = logging.getLogger("sear")


def open_model(path: str, rotated: bool = False) -> GGUFFile:
    """Open a file, refusing those that would compute the wrong thing. `rotated`: the caller applies any rotation."""
    file = GGUFFile(path)
    if not rotated:
        refuse_rotated(file)
    for warning in file.warnings():
        log.warning("Sear: %s", warning)
    return file


def refuse_rotated(file: GGUFFile) -> None:
    if any(key.startswith("prism.hadamard.") for key in file.metadata):
        cause = "holds rotated weights, which Sear runs only in language models"
        raise ModelFileError(file.path, cause, "use an unrotated file")


def read_weights(file: GGUFFile, names: Mapping[str, str], settings: Settings) -> dict[str, Tensor]:
    """A state dict of the tensors in `names` (stored name to key). Large ones remain views of the file."""
    lock = threading.Lock()
    return {key: _tensor(file, file.tensors[name], settings, lock) for name, key in names.items()}


def _tensor(file: GGUFFile, info: TensorInfo, settings: Settings, lock: threading.Lock) -> Tensor:
    raw, kind, shape = file.raw(info.name), info.type, info.shape
    if info.nbytes > SMALL_BYTES:
        # With these tags, dynamic VRAM reads from the disk straight into its own buffers.
        storage: Any = raw.untyped_storage()
        storage._comfy_tensor_file_slice = comfy.memory_management.TensorFileSlice(
            file.handle_of(info.name), lock, info.offset, info.nbytes
        )
        storage._sear_file = file  # keeps that handle open
        if len(shape) == 2 and info.name.endswith(".weight") and shape[1] % max(kind.block_size, 32) == 0:
            # The host picks its compute dtype from the weights', and takes float16 as a request for it.
            packed: Tensor = pack(raw.view(shape[0], -1), kind.name, kind.plain_dtype or torch.bfloat16, settings)
            return packed
        if kind.plain_dtype is not None:
            return raw.view(kind.plain_dtype).view(shape)
    return dequantize(raw, kind.name, shape, torch.float32)


class _ExpandOnCopy(TorchFunctionMode):
    """Which weights belong to our layers shows only as the model loads. Any other module gets decoded values."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.copy_ and is_packed(args[1]) and not is_packed(args[0]):
            args = (args[0], expand(args[1], torch.float32), *args[2:])
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def building_from(path: str) -> Iterator[None]:
    """Surrounds the host's building and filling of a model, and names the file if that fails."""
    try:
        with _ExpandOnCopy():
            yield
    except Exception as error:
        if comfy.model_management.is_oom(error):
            raise
        detail = " ".join(str(error).split())[:300]
        cause = f"does not fit the model that ComfyUI takes it for ({type(error).__name__}: {detail})"
        raise ModelFileError(path, cause, "update ComfyUI, or use another conversion of the model") from error


def refuse_missing(path: str, missing: Sequence[str]) -> None:
    """The host would only log these, and then run on zeros or uninitialised memory."""
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ModelFileError(path, f"lacks the tensor '{missing[0]}'{others}", DOWNLOAD_AGAIN)


def refuse_missing_tensors(path: str, model: torch.nn.Module) -> None:
    layers = (layer for layer in model.modules() if isinstance(layer, PackedLayer))
    refuse_missing(path, sorted({key for layer in layers for key in layer.load_missed}))


def settle(path: str, patcher: Any, files: Sequence[GGUFFile] = ()) -> None:
    """Finish a model loaded from `files`: only our layers keep packed weights, and the patcher learns which."""
    layers = {}
    for prefix, module in patcher.model.named_modules():
        if isinstance(module, PackedLayer):
            for name, shape in module.declared_shapes.items():
                if getattr(module, name) is None:  # optional in its file, as CLIP-L's projection is
                    setattr(module, name, torch.nn.Parameter(torch.zeros(shape), requires_grad=False))
            if is_packed(module.weight):
                layers[f"{prefix}.weight"] = module
            continue
        # Under dynamic VRAM the host assigns tensors instead of copying them.
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if is_packed(tensor):
                dense = expand(tensor, getattr(module, f"{name}_comfy_model_dtype", None) or torch.float32)
                setattr(module, name, torch.nn.Parameter(dense, False) if name in module._parameters else dense)
    patcher.model.sear_packed = PackedModel(path, layers, files)
    patcher.size = 0  # measured again on demand
    adopt(patcher)
