"""Seeded random weights at any size, and the files that hold them. Also used by the demo and the tests."""

import contextlib
import functools
import math
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import safetensors.torch
import torch
from torch import Tensor

from ..gguf import BLOCK_TYPES, BlockType, GGUFFile, dequantize
from ..gguf.types.decoders import packed_fields
from ..ops.quantize import quantize

Shapes = Mapping[str, tuple[int, ...]]
CPU = torch.device("cpu")
LOKR_FACTOR = 8
LORAS, RANK = 4, 32  # of the patches that are timed


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def random_dense(name: str, shape: tuple[int, ...], device: torch.device = CPU) -> Tensor:
    """Values that keep activations near 1. Norm scales and biases are random too, so that none can be ignored."""
    noise = torch.randn(shape, generator=_generator(name, device), device=device)
    if name.endswith(".weight") and len(shape) > 1:
        return noise / math.sqrt(math.prod(shape[1:]))
    if name.endswith((".weight", ".scale", ".gamma", "running_var", "std-of-means")):
        return 1 + 0.2 * noise
    return -(noise - 2).exp() if name.endswith("ssm_a") else 0.2 * noise  # a delta net's rate of decay


def _blocks(kind: BlockType, factors: Iterable[float], sizes: Tensor, generator: torch.Generator) -> Tensor:
    """Random bytes, with the scale and any minimum set to their factors times the block's size."""
    blocks = torch.randint(
        256, (len(sizes), kind.block_bytes), dtype=torch.uint8, device=sizes.device, generator=generator
    )
    scales = [(sizes * factor)[:, None] for factor in factors]
    if kind.name == "MXFP4":
        blocks[:, :1] = scales[0].abs().log2().round() + 128
    elif kind.name == "NVFP4":
        blocks[:, :4] = (2 * scales[0].abs()).to(torch.float8_e4m3fn).view(torch.uint8)
    elif kind.name == "IQ1_M":
        blocks[:, 49::2] = blocks[:, 49::2] % 16 + 16 * packed_fields(scales[0].half().view(torch.uint8), 4)
    for offset, scale in zip(kind.scale_offsets, scales, strict=False):
        blocks[:, offset : offset + 2] = scale.half().view(torch.uint8)
    return blocks


@functools.cache
def _unit_factors(kind: BlockType) -> tuple[float, float]:
    """The scale and minimum with which random codes decode to a deviation of 1 around 0."""

    def decoded(*factors: float) -> Tensor:
        return kind.decode(_blocks(kind, factors, torch.ones(1024), _generator("", CPU)))

    minimum = -float(decoded(1, 0).mean() / decoded(0, 1).mean()) if len(kind.scale_offsets) > 1 else 0.0
    deviation = float(decoded(1, minimum).std())
    return 1 / deviation, minimum / deviation


def random_packed(name: str, shape: tuple[int, ...], type_name: str, device: torch.device = CPU) -> Tensor:
    """uint8 [..., row bytes] that decodes to values like `random_dense`'s."""
    kind = BLOCK_TYPES[type_name]
    if kind.plain_dtype is not None:
        return random_dense(name, shape, device).to(kind.plain_dtype).view(torch.uint8)
    generator, count = _generator(name, device), math.prod(shape) // kind.block_size
    inputs = shape[2] if len(shape) == 3 else math.prod(shape[1:])  # three axes are a stack of experts
    sizes = torch.rand(count, generator=generator, device=device) * 2 - 1
    sizes = (sizes + 0.5 * sizes.sign()) / math.sqrt(inputs)  # 0.5 to 1.5, either sign
    return _blocks(kind, _unit_factors(kind), sizes, generator).view(*shape[:-1], -1)


def write_gguf(
    path: Path,
    shapes: Shapes,
    type_name: str,
    architecture: str | None = "sear-random",
    device: torch.device = CPU,
    metadata: Mapping[str, Any] | None = None,
    other_types: Mapping[str, str] | None = None,
    zero_centred: Collection[str] = (),
    edit: Callable[[str, Tensor], bool] | None = None,
) -> Path:
    """Matrices whose rows fit the type's blocks get `type_name`; as in real files, the rest are F32.

    `zero_centred` names the F32 scales of norms that add 1 to them. `edit` may change a tensor's values in place, and
    says whether it has.
    """
    block = max(BLOCK_TYPES[type_name].block_size, 32)
    types = {name: type_name if len(shape) == 2 and shape[1] % block == 0 else "F32" for name, shape in shapes.items()}
    types |= other_types or {}
    writer = gguf.GGUFWriter(path, architecture or "")
    if architecture is None:  # as stable-diffusion.cpp writes them
        writer.kv_data[0].clear()
    for key, value in (metadata or {}).items():
        count = type(value) is int and value >= 0  # which llama.cpp reads only as unsigned
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if count else gguf.GGUFValueType.get_type(value))
    for name, shape in shapes.items():
        kind = BLOCK_TYPES[types[name]]
        writer.add_tensor_info(name, shape, None, kind.nbytes(math.prod(shape)), kind.ggml_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in shapes.items():
        raw = random_packed(name, shape, types[name], device)
        if edit and edit(name, values := dequantize(raw, types[name], shape, torch.float32)):
            raw = values.view(torch.uint8) if types[name] == "F32" else quantize(values, types[name])
        writer.write_tensor_data((raw.view(torch.float32) - 1 if name in zero_centred else raw).cpu().numpy())
    writer.close()
    return path


@contextlib.contextmanager
def temporary(path: Path) -> Iterator[Path]:
    """For a model's file, which must make room for the next."""
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):  # Windows keeps a file for as long as it is mapped
            path.unlink()


def shapes_of(file: GGUFFile) -> Shapes:
    return {name: info.shape for name, info in file.tensors.items()}


def blanks(shapes: Shapes, dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """A state dict that takes no memory: for building a dense model, which is then filled."""
    return {name: torch.zeros((), dtype=dtype, device=device).expand(shape) for name, shape in shapes.items()}


def decoded(file: GGUFFile, device: torch.device, name: str) -> Tensor:
    info = file.tensors[name]
    return dequantize(file.raw(name).to(device), info.type.name, info.shape, torch.float32)


def fill(model: torch.nn.Module, file: GGUFFile, device: torch.device) -> None:
    own = model.state_dict()
    for name in file.tensors:
        own[name].copy_(decoded(file, device, name))


def random_lora(
    shapes: Shapes, prefix: str = "diffusion_model.", rank: int = 8, seed: str = "", device: torch.device = CPU
) -> dict[str, Tensor]:
    """Changes every matrix by about 15% of its norm."""
    lora = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and name.endswith(".weight"):
            stem = prefix + name.removesuffix(".weight")
            for key, size in (
                (f"{stem}.lora_up.weight", (shape[0], rank)),
                (f"{stem}.lora_down.weight", (rank, shape[1])),
            ):
                lora[key] = random_dense(seed + key, size, device).half().cpu()
            lora[f"{stem}.alpha"] = torch.tensor(0.15 * rank)
    return lora


def random_loras(shapes: Shapes, device: torch.device) -> list[dict[str, Tensor]]:
    return [random_lora(shapes, rank=RANK, seed=str(i), device=device) for i in range(LORAS)]


def random_adapter(kind: str, shapes: Shapes, rank: int, device: torch.device = CPU) -> dict[str, Tensor]:
    """A LoKr, LoHa or DoRA on every matrix, which changes each by a few percent or more."""
    file = random_lora(shapes, rank=rank, seed=kind, device=device)
    for stem in [key.removesuffix(".alpha") for key in file if key.endswith(".alpha")]:
        up, down = file[f"{stem}.lora_up.weight"], file[f"{stem}.lora_down.weight"]
        n, k = len(up), down.shape[1]
        if kind == "DoRA":  # the rows of a random weight have a norm near 1
            file[f"{stem}.dora_scale"] = 1 + 0.05 * random_dense(f"{stem}.weight", (n, 1), device).half().cpu()
            continue
        a, b = math.gcd(n, LOKR_FACTOR), math.gcd(k, LOKR_FACTOR)
        del file[f"{stem}.lora_up.weight"], file[f"{stem}.lora_down.weight"]
        if kind == "LoKr":
            parts = {"lokr_w1": 0.15 * random_dense(f"{stem}.1.weight", (a, b), device)}
            parts["lokr_w2"] = random_dense(f"{stem}.2.weight", (n // a, k // b), device)
        else:
            parts = {"hada_w1_a": up, "hada_w1_b": down, "hada_w2_a": up.flip(0), "hada_w2_b": down.flip(1) * k**0.5}
        file |= {f"{stem}.{name}": part.half().cpu() for name, part in parts.items()}
    return file


def write_lora(path: Path, shapes: Shapes, rank: int = 8) -> Path:
    safetensors.torch.save_file(random_lora(shapes, rank=rank), path)
    return path
