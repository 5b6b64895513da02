"""first_run.py vae|int8: which kernels a first run compiles ahead, which later, and whether its result is right.

Needs no GPU. Kernels are compiled for a GeForce card and never run, so each fails its check and torch's path is chosen.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import compile_for
import torch
import triton

from comfy_sear.dispatch import DISPATCHER, Settings, precompile
from comfy_sear.dispatch.environment import Device
from comfy_sear.dispatch.tuning.selection import Selection
from comfy_sear.headless.locate import import_comfyui


def vae(_):
    from comfy_sear.bench import vaes
    from comfy_sear.host.fusion.vae import Fusion, fuse

    stock, latent = vaes.build(vaes.FAMILIES["sd"], True, torch.bfloat16), torch.randn(1, 16, 4, 6)
    return lambda: fuse(stock, Fusion(Settings())).decode(latent), stock.decode(latent)


def int8(folder):
    from comfy_sear.bench import models, weights
    from comfy_sear.bench.sampling import Sampler
    from comfy_sear.host.fusion import dit
    from comfy_sear.host.load import diffusion
    from comfy_sear.ops import int8_linear, linear

    int8_linear.LEAST_TOKENS, int8_linear.LEAST_PRODUCTS = 4, 0
    vars(linear.OP)["candidates"] = ()
    shapes = models.flux(True)
    path, sampler = (
        weights.write_gguf(folder / "f.gguf", shapes, "Q8_0"),
        Sampler((1, 16, 8, 8), shapes["txt_in.weight"][1]),
    )

    def predict(*settings):
        return sampler.predict(dit.fuse_loaded(diffusion.load(str(path), Settings(*settings))))

    return lambda: predict("fast"), predict("strict", "torch")


def main(make, folder):
    import_comfyui(folder)
    linear, (work, expected) = torch.nn.functional.linear, make(folder)
    compile_for.compile_instead_of_launching(86)
    torch.nn.functional.linear = linear
    DISPATCHER._describe_device = lambda _: Device("cuda", "card", (8, 6), 99 << 10)
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN
    precompile.DEVICES, Selection._time = ("cpu",), lambda *_: {}
    compiled, phase, during = {"ahead": [], "later": []}, ["later"], precompile.during
    triton.knobs.compilation.listener = lambda src, **_: compiled[phase[-1]].append(src.name)

    def watched(*args):
        choices = len(DISPATCHER.choices())
        with contextlib.ExitStack() as stack:
            phase.append("ahead")
            stack.callback(phase.pop)
            during(*args)
        assert len(DISPATCHER.choices()) == choices

    with mock.patch.object(precompile, "during", watched), torch.inference_mode():
        result = work()
    print(json.dumps({**compiled, "error": float((result - expected).norm() / expected.norm())}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        main({"vae": vae, "int8": int8}[sys.argv[1]], Path(temporary))
