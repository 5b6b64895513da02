"""A block's twin for the trial: the same classes and settings, on the CPU, with made-up weights and no patches.

So a trial takes no VRAM, tunes nothing, calls no other pack's hook, and rounds the same for every checkpoint.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..refusals import is_patch
from ..replacement import is_linear

# ComfyUI's memory manager and LoRAs leave these on a layer, and private attributes, of which only settings are kept.
_DROPPED = ("comfy_cast_weights", "weight_function", "bias_function")


class Noise:
    """Repeatable, and apart from the user's seed."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32).to(self._dtype)

    def stream(self, *shape: int) -> Tensor:
        """Small beside a block's update, which its rounding would otherwise hide. A norm's epsilon shows, too."""
        return self(*shape) / 16

    def rotations(self, *shape: int) -> Tensor:
        """A RoPE table of [*shape, 2, 2]."""
        angles = self(*shape).float()
        return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))

    def indices(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._generator, device="cpu")


class _SparseLinear(Module):
    """Each output mixes two inputs, where a dense matrix of a real layer's size would take seconds to make."""

    comfy_force_forward, bias = True, None

    def __init__(self, inputs: int, outputs: int, noise: Noise) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.weight = noise(1).expand(self.out_features, self.in_features)  # for code that asks for its size or type
        self._columns, self._gains = noise.indices(self.in_features, 2, self.out_features), noise(3, self.out_features)

    def forward(self, x: Tensor) -> Tensor:
        first, second, bias = self._gains.float()
        wide = x.float()
        return ((wide[..., self._columns[0]] * first + wide[..., self._columns[1]] * second + bias / 4) / 2).to(x.dtype)


class _SparseConvolution(_SparseLinear):
    """Each output also mixes in its neighbour."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((x + x.roll(1, -1)).movedim(1, -1)).movedim(-1, 1)


def is_setting(value: Any) -> bool:
    return all(map(is_setting, value)) if isinstance(value, tuple) else isinstance(value, (int, float, str, type(None)))


def twin(module: Module, noise: Noise, centre: float) -> Module:
    if is_linear(module):
        return _SparseLinear(vars(module)["in_features"], vars(module)["out_features"], noise)
    if isinstance(module, torch.nn.Conv2d):
        return _SparseConvolution(module.in_channels, module.out_channels, noise)
    copy = object.__new__(type(module))
    Module.__init__(copy)
    for name, value in vars(module).items():
        if name in _DROPPED or (name.startswith("_") and not is_setting(value)):
            continue
        if not callable(value):
            vars(copy)[name] = value.cpu() if isinstance(value, Tensor) else value
        elif not hasattr(type(module), name):  # or else the class's own method shows through
            vars(copy)[name] = None if is_patch(module, name, value) else value
    for name, weight in module._parameters.items():
        made = None if weight is None else torch.nn.Parameter(centre + noise(*weight.shape) / 4, requires_grad=False)
        copy._parameters[name] = made
    copy._buffers.update({name: None if buffer is None else buffer.cpu() for name, buffer in module._buffers.items()})
    copy._modules.update(
        {name: None if child is None else twin(child, noise, centre) for name, child in module._modules.items()}
    )
    return copy
