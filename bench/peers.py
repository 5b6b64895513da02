"""What a user could run in place of a GGUF file: ComfyUI's own int8 file, and dense blocks under torch.compile."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.quant_ops
import safetensors.torch
import torch
import torch._dynamo
from comfy_api.torch_helpers import set_torch_compile_wrapper
from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

from ..gguf import GGUFFile
from . import measure, miniatures, weights

ROTATED_GROUP = 256


def write_int8(file: GGUFFile, path: Path, device: torch.device) -> Path:
    """The file's values as ComfyUI stores them: the blocks' matrices rotated, with a scale a row, and the rest bf16."""
    layout = comfy.quant_ops.get_layout_class("TensorWiseINT8Layout")
    description = json.dumps({"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": ROTATED_GROUP})
    tensors = {}
    for name in file.tensors:
        value = weights.decoded(file, device, name).bfloat16()
        if "blocks." in name and value.dim() == 2:
            value, params = layout.quantize(value, per_channel=True, convrot=True, convrot_groupsize=ROTATED_GROUP)
            tensors[f"{name}_scale"] = params.scale.cpu()
            tensors[f"{name.removesuffix('weight')}comfy_quant"] = torch.tensor(list(description.encode())).byte()
        tensors[name] = value.cpu()
    safetensors.torch.save_file(tensors, path)
    return path


@contextlib.contextmanager
def compiled_blocks(stock: Any) -> Iterator[Any]:
    """A clone as TorchCompileModel makes it, but block by block, so that blocks of one kind share their code."""
    model, network = stock.clone(), stock.model.diffusion_model
    stacks = {name: len(child) for name, child in network.named_children() if name.endswith("blocks")}
    keys = [f"diffusion_model.{name}.{index}" for name, count in stacks.items() for index in range(count)]
    backend = "inductor"
    if stock.load_device.type != "cuda":
        backend = "eager"  # which needs no C++ compiler
        model.model_options["transformer_options"]["optimized_attention_override"] = miniatures.torch_attention
    options: Any = {"guard_filter_fn": skip_torch_compile_dict}
    set_torch_compile_wrapper(model, backend, options, dynamic=False, keys=keys)
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    try:
        # Past that limit torch would run the remaining blocks uncompiled.
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            yield model
        if counts["unique_graphs"] == before:
            raise measure.WrongResult("the compiled blocks: torch.compile compiled nothing")
    finally:
        torch.compiler.reset()
