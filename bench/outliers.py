"""Random layers whose inputs have the outliers that have been published for trained diffusion models.

The crest factors are from JoaoZaokk/comfy-quant-bench, and Z-Image's worst channel from unslothai/unsloth's PR 6772.
Nobody publishes what the weights do with such channels, so here they nearly ignore them, which is the hard case.
"""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from .weights import random_dense


class Outliers(NamedTuple):
    channels: int = 0
    gain: float = 1  # of those channels, and the inverse of their weights'
    offset: float = 0  # their constant part. Their weights are then a twentieth of the others
    cancelled: float = 0  # the size of a part of each token that lies in many channels, and that the weights cancel

    def among(self, width: int) -> slice:
        return slice(7, 7 + self.channels * (width // 8), width // 8)

    @property
    def weight_factor(self) -> float:
        return 0.05 if self.offset else 1 / self.gain


FAMILIES = {
    "Qwen-Image": Outliers(1, gain=150),  # a crest factor of 106, at a width of 12288
    "Wan": Outliers(1, gain=15),  # of 37, at 8960
    "Z-Image": Outliers(4, gain=57),
    "HunyuanVideo 1.5": Outliers(4, gain=4, cancelled=1.5),  # mild channels, and yet twice the usual error
    "offsets": Outliers(6, offset=100),
}


def layer(outliers: Outliers, m: int, n: int, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """float32 x [M, K] and W [N, K]."""
    x, weight, at = (
        5 * random_dense("x", (m, k), device),
        random_dense("layer.weight", (n, k), device),
        outliers.among(k),
    )
    if outliers.cancelled:
        directions = torch.linalg.qr(random_dense("directions", (k, 8), device))[0].T
        x += 5 * outliers.cancelled * (k / 8) ** 0.5 * random_dense("parts", (m, 8), device) @ directions
        weight -= weight @ directions.T @ directions
    x[:, at] = x[:, at] * outliers.gain + outliers.offset
    weight[:, at] *= outliers.weight_factor
    return x, weight


def in_flux(name: str, values: Tensor) -> bool:
    """Changes one of Flux's tensors, so that all layers but the attention's last meet outliers. False if it has not."""
    attention, mlp, hidden, joined = (FAMILIES[each] for each in ("offsets", "Z-Image", "Qwen-Image", "Wan"))
    part = re.sub(r"^\w+_blocks\.\d+\.(img_|txt_)?", "", name)
    if part in ("mod.lin.bias", "modulation.lin.bias"):  # a shift, a scale and a gate, for each half of the block
        rows = values.view(6 if part == "mod.lin.bias" else 3, -1)
        rows[0, attention.among(rows.shape[1])] += attention.offset
        rows[4:5, mlp.among(rows.shape[1])] += mlp.gain - 1
    elif part in ("attn.qkv.weight", "linear1.weight"):
        width = values.shape[1]
        values[:, attention.among(width)] *= attention.weight_factor
        values[3 * width :][joined.among(4 * width)] *= joined.gain
    elif part == "mlp.0.weight":
        values[:, mlp.among(values.shape[1])] *= mlp.weight_factor
        values[hidden.among(len(values))] *= hidden.gain
    elif part == "mlp.2.weight":
        values[:, hidden.among(values.shape[1])] *= hidden.weight_factor
    elif part == "linear2.weight":
        values[:, len(values) :][:, joined.among(4 * len(values))] *= joined.weight_factor
    else:
        return False
    return True
