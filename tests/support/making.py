"""Making GGUF files, and reading them back through gguf-py."""

import gguf
import safetensors.torch
import torch

from comfy_sear import cli
from comfy_sear.bench import weights
from support import oracle_weights

PREFIX = "model.diffusion_model."


def stranger(blocks=2, width=256):
    """The shapes of a family that nobody knows."""
    block = {"mix.wq.weight": (64, width), "mix.wv.weight": (64, width), "grow.weight": (64, width)}
    block |= {"shrink.weight": (32, width), "shrink.bias": (32,), "norm.weight": (width,), "table": (1, 6, width)}
    shapes = {f"tower.{at}.{name}": shape for at in range(blocks) for name, shape in block.items()}
    return shapes | {"entry.0.weight": (64, width), "entry.2.weight": (64, width), "exit.weight": (64, width)}


def dense(shapes, dtype=torch.bfloat16):
    return {name: weights.random_dense(name, shape).to(dtype) for name, shape in shapes.items()}


def save(path, tensors, metadata=None):
    safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, metadata)
    return path


def command(*words):
    return cli.main(["quantize", *map(str, words)])


def quantised(source, *flags, name="out.gguf"):
    assert command(source, source.with_name(name), *(flags or ("--type", "Q8_0"))) == 0
    return source.with_name(name)


def types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def keys(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def values(path):
    """In their original shapes."""
    stated = keys(path)
    return {
        name: value.reshape(stated.get(f"comfy.gguf.orig_shape.{name}", value.shape))
        for name, value in oracle_weights(path).items()
    }
