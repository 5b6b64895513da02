"""Sear's diffusion nodes and the stock loader, called in this process, and what their models then run."""

import contextlib

import folder_paths
import nodes

from comfy_sear.dispatch import DISPATCHER
from comfy_sear.nodes.fuse import SearFuseModel
from comfy_sear.nodes.loaders import SearLoadDiffusionModel

BLOCK_OPS = {"rms_rope", "add_norm", "activate", "gated_add"}
FUSED_OPS = {*BLOCK_OPS, "attention"}


@contextlib.contextmanager
def listed(path):
    """Gives the name under which the loaders find this file."""
    before = folder_paths.folder_names_and_paths["diffusion_models"]
    folder_paths.folder_names_and_paths["diffusion_models"] = [str(path.parent)], before[1]
    try:
        yield path.name
    finally:
        folder_paths.folder_names_and_paths["diffusion_models"] = before


def load(path, **inputs):
    with listed(path) as name:
        return SearLoadDiffusionModel.execute(name, **inputs)[0]


def load_stock(path, weight_dtype="default"):
    with listed(path) as name:
        return nodes.UNETLoader().load_unet(name, weight_dtype)[0]


def fuse(model, **inputs):
    return SearFuseModel.execute(model, **inputs)[0]


def watched(work, *args, **kwargs):
    """The work's result, and for each op that it called, the (precision, backend) pairs of those calls."""
    with DISPATCHER.watching() as choices:
        result = work(*args, **kwargs)
    ran = {}
    for choice in choices:
        ran.setdefault(choice.op, set()).add((choice.precision, choice.backend))
    return result, ran
