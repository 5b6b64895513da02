"""Loading is linear in the number of tensors. Calls are counted, since a time would depend on the machine."""

import cProfile
import pstats

import pytest
import torch

from comfy_sear.bench import models, weights
from comfy_sear.host.load import stacks
from comfy_sear.host.packed.layers import Operations
from support import encoders
from support.diffusion import FAMILIES, write_sparse
from support.loaders import load

FLUX = FAMILIES["Flux 1"]
KINDS = {
    "flux": (
        lambda n: models.declared_shapes(FLUX.model, **{**FLUX.sizes, "depth": n, "depth_single_blocks": 2 * n}),
        load,
    ),
    "t5": (lambda n: models.miniature_t5(layers=4 * n), lambda path: encoders.load(path, type="chroma")),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ten_times_the_tensors_take_at_most_twelve_times_the_calls(kind, tmp_path):
    (shapes_of, loader), calls = KINDS[kind], []
    for blocks in (1, 19, 190):  # the first pays for imports
        shapes = shapes_of(blocks)
        types = {name: "Q8_0" if len(shape) == 2 and shape[1] % 32 == 0 else "F32" for name, shape in shapes.items()}
        path, profile = write_sparse(tmp_path / f"{blocks}.gguf", shapes, types), cProfile.Profile()
        profile.runcall(loader, path)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[2] <= 12 * calls[1]


def test_long_stacks_load_whatever_their_blocks_are():
    def build():
        layers = torch.nn.ModuleList(Operations.Linear(2, 2) for _ in range(12))
        blocks = torch.nn.ModuleList(torch.nn.Sequential(Operations.Linear(2, 2)) for _ in range(12))
        return torch.nn.ModuleDict({"layers": layers, "blocks": blocks})

    names = [f"{stem.format(at)}.weight" for stem in ("layers.{}", "blocks.{}.0") for at in range(13)]
    values = {name: weights.random_dense(name, (2, 2)) for name in (*names, "blocks.1.other")}
    ours, plain = build(), build()
    with stacks.sorted_once(ours):
        keys = ours.load_state_dict(values, strict=False)
    assert list(map(set, keys)) == list(map(set, plain.load_state_dict(values, strict=False)))
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
