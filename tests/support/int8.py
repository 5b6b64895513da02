"""The int8 layers at any size. Without a GPU, a torch emulation can stand in for kernels that would be interpreted."""

import dataclasses

import torch

from comfy_sear.dispatch.op import Needs
from comfy_sear.fused.linear import int8_inputs, int8_reference
from comfy_sear.fused.linear.int8_balance import balanced, neutral
from comfy_sear.fused.linear.reference import Codes
from comfy_sear.fused.quant.decode import decode
from comfy_sear.ops import int8_linear
from support import GPU

GROUP = "comfy_sear.host.int8.group"  # by name, since the rest of this needs no ComfyUI


def merged(call):
    weight = decode(call.raw, call.type_name, torch.float32)
    if call.down is not None and weight.shape[1] % 128:  # which is decoded first, and so rounded twice
        weight = weight.to(call.up.dtype).float()
    return weight if call.down is None else (weight + call.up.float() @ call.down.float()).to(call.up.dtype).float()


def balance(table, rows, column_squares):
    table.copy_(balanced(rows, column_squares))


def _store(codes, rows, along):
    rows = int8_reference.rotate(rows)
    steps = rows.abs().amax(1).clamp_min(1e-30) / 127
    codes.values.zero_()[:, : rows.shape[1]] = (rows / steps[:, None]).round().nan_to_num()
    codes.terms[0], codes.terms[1] = steps, along


def quantize_weight(codes, balance, call):
    rows = merged(call) * balance[0]
    _store(codes, rows, rows @ balance[2].float())
    codes.terms[2] = 0 if call.bias is None else call.bias


def quantize_input(given, balance):
    rows, *total = int8_inputs.made(given)
    rows, direction = rows.flatten(0, 1).float() * balance[1], balance[2].float()
    codes, along = Codes.empty(*rows.shape, rows.device), rows @ direction
    _store(codes, rows - along[:, None] * direction, along)
    return codes, total[0] if total else None


def product(x, weight):
    """In float64."""
    (x_step, x_along, _), (step, along, bias) = x.terms.double(), weight.terms.double()
    return x.values.double() @ weight.values.double().T * x_step[:, None] * step + x_along[:, None] * along + bias


def multiply(plan, out, x, weight, residual=None, gate=None):
    y = product(x, weight)
    if residual is not None:
        x.terms[2] = y[:, :128].norm(dim=1)
    out.copy_(y if residual is None else residual + y * gate)


def read_noise(readings, y, x):
    every = (len(y) // len(readings) - 1) | 1 if len(y) >= len(readings) else 1
    at = torch.arange(len(readings), device=y.device) * every % len(y)
    ratios = (x.terms[0, at] / (y[at].float().norm(dim=1) + 1e-20)).nan_to_num(torch.inf, torch.inf)
    torch.maximum(readings, ratios, out=readings)


def _whole(call):
    balance, weight = neutral(k := call.x.shape[-1], call.x.device), Codes.empty(len(call.raw), k, call.x.device)
    quantize_weight(weight, balance, call)
    codes = quantize_input(int8_inputs.Activated(call.x.reshape(1, -1, k), None, call.function), balance)[0]
    return product(codes, weight).to(call.x.dtype).view(*call.x.shape[:-1], -1)


def everywhere(monkeypatch, emulate=not GPU):
    """Every layer of a block then takes int8, from four tokens on."""
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setattr(int8_linear, "LEAST_TOKENS", 4)
    monkeypatch.setattr(int8_linear, "LEAST_PRODUCTS", 0)
    if emulate:
        needs = Needs(gpu=False, epilogues=("bias", "lora"))
        stand_in = dataclasses.replace(int8_linear.OP.named("triton.gather"), kernel=_whole, needs=needs)
        monkeypatch.setitem(vars(int8_linear.OP), "candidates", (stand_in,))
        for stage in (balance, quantize_weight, quantize_input, read_noise):
            monkeypatch.setattr(f"{GROUP}._{stage.__name__}", stage)
        monkeypatch.setattr(f"{GROUP}._multiply", multiply)
