"""From a file to a ComfyUI model: the steps that every loader shares."""

import contextlib
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import comfy.memory_management
import comfy.model_management
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...dispatch import Settings
from ...gguf import BLOCK_TYPES, BlockType, GGUFFile, ModelFileError, TensorInfo, dequantize
from ...gguf.errors import OTHER_CONVERSION
from ...gguf.header import LazyArray
from ...gguf.leftovers import ATTENTION_CHOICE
from ...gguf.mapped import size_text
from ...gguf.models import identity
from .. import compat, guard
from ..packed.layers import PackedLayer
from ..packed.patcher import PackedPatcher
from ..packed.shared_state import PackedModel
from ..packed.tensor import Scale, expand, is_packed, pack, repack
from .stored_shapes import Shape

# Dynamic VRAM loads modules up to this size whole, through code that expects plain tensors.
SMALL_BYTES = 16 << 10
MISFIT = "does not fit the model that ComfyUI takes it for"
UPDATE_OR_OTHER = f"update ComfyUI, or {OTHER_CONVERSION}"
_CUTS = (Tensor.view, Tensor.reshape, Tensor.__getitem__, Tensor.chunk, Tensor.split, Tensor.narrow)
_BLANKS = (torch.empty, torch.zeros, torch.ones)
log = logging.getLogger("sear")


def refuse_rotated(file: GGUFFile) -> None:
    identity.refuse_rotated(file.path, file.metadata)


def log_decoded(path: str, tensors: Sequence[Tensor]) -> None:
    if tensors:
        message = "Sear: %s has quantised tensors that cannot stay packed: %d, which take %s decoded."
        log.info(message, os.path.basename(path), len(tensors), size_text(sum(tensor.nbytes for tensor in tensors)))


def own_names(names: Collection[str], prefixes: Sequence[str]) -> dict[str, str]:
    """Stored name to key, under the first of `prefixes` that the file has. A checkpoint's other models are left out."""
    prefix = next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in names)), "")
    return {name: name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def scalar_metadata(file: GGUFFile) -> dict[str, Any]:
    """What the host takes from a safetensors header, `config` above all."""
    return {key: value for key, value in file.metadata.items() if not isinstance(value, LazyArray)}


def read_weights(
    file: GGUFFile,
    names: Mapping[str, str],
    settings: Settings,
    shapes: Mapping[str, Shape] | None = None,
    any_width: bool = False,
) -> dict[str, Tensor]:
    """A state dict of the tensors in `names` (stored name to key). Large ones remain views of the file.

    `shapes`, by key, is for a model that a `ShapeCheck` watches: they replace the stored shapes, and every large
    quantised weight stays packed, also a convolution's. With `any_width`, so does an unquantised matrix whose rows no
    kernel reads, which costs nothing in a model that casts its weights on every call.
    """
    weights: dict[str, Tensor] = {}
    mapped: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, key in names.items():
        info = file.tensors[name]
        kind, shape = info.type, info.shape if shapes is None else shapes[key]
        if info.nbytes <= SMALL_BYTES:
            weights[key] = decoded(file, name, torch.float32).view(shape)
            continue
        raw, scale = _tagged(file, info), file.scales.get(name)
        if kind.plain_dtype is None:
            packs = in_rows(shape, kind) or (shapes is not None and len(shape) > 1)
        else:
            packs = (in_rows(shape, kind) or (any_width and len(shape) == 2)) and kind.name in BLOCK_TYPES
        if packs and name.endswith(".weight"):
            # The host picks its compute dtype from the weights', and takes float16 as a request for it.
            dtype = kind.plain_dtype or torch.bfloat16
            weights[key] = pack_as(raw, kind, shape, dtype, settings, None if scale is None else Scale(scale))
        elif kind.plain_dtype is not None and scale is None:
            weights[key] = raw.view(kind.plain_dtype).view(shape)
        else:
            weights[key] = decoded(file, name, torch.float32).view(shape)
            continue
        mapped[file.homes[name].path][key] = weights[key]
    for path, tensors in mapped.items():
        compat.name_source(tensors, path)
    return weights


def decoded(file: GGUFFile, name: str, dtype: torch.dtype | None = None) -> Tensor:
    """A tensor's values in memory of their own: as stored, or in float32, unless `dtype` says. Integers stay so."""
    if name.endswith(ATTENTION_CHOICE):
        return stored_bytes(file, name, "choice of attention")
    info = file.tensors[name]
    stored = info.type.plain_dtype
    if name in file.scales:
        values = dequantize(file.raw(name), info.type.name, info.shape, torch.float32)
        return values.mul_(file.scales[name].view(-1, *[1] * (values.dim() - 1))).to(dtype or torch.float32)
    if stored is None:
        return dequantize(file.raw(name), info.type.name, info.shape, dtype or torch.float32)
    values = file.raw(name).view(stored) if info.nbytes else torch.empty(0, dtype=stored)
    return values.view(info.shape).to(dtype if dtype and stored.is_floating_point else stored, copy=True)


def stored_bytes(file: GGUFFile, name: str, noun: str) -> Tensor:
    """GGUF has no unsigned bytes, so converters store signed ones, or a float for each."""
    info = file.tensors[name]
    if info.type.plain_dtype is not None and info.nbytes:
        values = file.raw(name).view(info.type.plain_dtype)
        signed = values.to(torch.int16)
        if torch.equal(signed.to(values.dtype), values) and signed.min() >= -128 and signed.max() <= 255:
            return signed.to(torch.uint8)
    raise ModelFileError(file.path, f"has a damaged {noun} in the tensor '{name}'", OTHER_CONVERSION)


def _tagged(file: GGUFFile, info: TensorInfo) -> Tensor:
    """With these tags, dynamic VRAM reads from the disk straight into its own buffers."""
    raw, home = file.raw(info.name), file.homes[info.name]
    storage: Any = raw.untyped_storage()
    storage.sear_file = file  # keeps the handle open
    if compat.may_read_directly():
        place = comfy.memory_management.TensorFileSlice(home.handle, home.lock, info.offset, info.nbytes)
        storage._comfy_tensor_file_slice = place
    return raw


def in_rows(shape: Shape, kind: BlockType) -> bool:
    """Whether this is a matrix whose rows the linear kernels can read."""
    return len(shape) == 2 and shape[1] % max(kind.block_size, 32) == 0


def pack_as(
    raw: Tensor, kind: BlockType, shape: Shape, dtype: torch.dtype, settings: Settings, scale: Scale | None = None
) -> Any:
    """A packed weight of any shape. Where blocks span its rows, it can only be decoded whole."""
    width = shape[1] if in_rows(shape, kind) else math.gcd(math.prod(shape), 256)
    rows = raw.view(-1, kind.nbytes(width))
    weight = pack(rows, kind.name, dtype, settings)
    return (
        weight
        if weight.shape == shape and scale is None
        else repack(weight, rows, orig_shape=tuple(shape), scale=scale)
    )


class _Building(TorchFunctionMode):
    """Host code that cuts a weight up gets decoded values, which the packed class would first round to its dtype.

    A tensor that the host only reserves is marked `sear_blank`, which tells such a buffer from one that it computes.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CUTS and is_packed(args[0]):
            args = (expand(args[0], torch.float32), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func in _BLANKS:
            result.sear_blank = True
        elif args and getattr(args[0], "sear_blank", False):
            if func is Tensor.to:
                result.sear_blank = True
            elif func in (Tensor.__setitem__, Tensor.copy_):
                args[0].sear_blank = False
        return result


@contextlib.contextmanager
def naming(path: str, cause: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, (ModelFileError, MemoryError)) or comfy.model_management.is_oom(error):
            raise
        detail = " ".join(str(error).split())[:300]
        raise ModelFileError(path, f"{cause} ({type(error).__name__}: {detail})", remedy) from error


@contextlib.contextmanager
def building_from(path: str) -> Iterator[None]:
    """Surrounds the host's building and filling of a model, and names the file if that fails."""
    with naming(path, MISFIT, UPDATE_OR_OTHER), _Building():
        try:
            yield
        except KeyError as error:  # from its detection, which reads tensors by name
            refuse_missing(path, [key for key in error.args if isinstance(key, str) and "." in key])
            raise


def refuse_missing(path: str, missing: Sequence[str]) -> None:
    """The host would only log these, and then run on zeros or uninitialised memory."""
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        remedy = f"{OTHER_CONVERSION}, or update ComfyUI if the model is new"
        raise ModelFileError(path, f"lacks the tensor '{missing[0]}'{others}", remedy)


def settle(patcher: Any, files: guard.Files = ()) -> None:
    """Finish a model loaded from `files`: only our layers keep packed weights, and the patcher learns which."""
    layers = {}
    for prefix, module in patcher.model.named_modules():
        if isinstance(module, PackedLayer):
            for name, shape in module.declared_shapes.items():
                if getattr(module, name) is None:  # optional in its file, as CLIP-L's projection is
                    setattr(module, name, torch.nn.Parameter(torch.zeros(shape), requires_grad=False))
            if is_packed(module.weight):
                layers[f"{prefix}.weight"], module.files = module, tuple(files)
            continue
        # Under dynamic VRAM the host assigns tensors instead of copying them.
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if is_packed(tensor):
                dense = expand(tensor, compat.built_dtype(module, name) or torch.float32)
                setattr(module, name, torch.nn.Parameter(dense, False) if name in module._parameters else dense)
    patcher.model.sear_packed = PackedModel(layers)
    patcher.size = 0  # measured again on demand
    guard.watch(PackedPatcher.adopt(patcher), files)
