"""When a token's step may become a CUDA graph."""

import dataclasses

import pytest
import torch

from comfy_sear.dispatch import graphs
from comfy_sear.llm.session import graph_obstacle
from support.injected import Rig, kernel

CUDA = torch.device("cuda", 0)


def used_by(name, allocates):
    rig = Rig(kernel(name, 1))
    rig.op = dataclasses.replace(rig.op, candidates=(dataclasses.replace(rig.op.named(name), allocates=allocates),))
    with rig.dispatcher.watching() as used:
        assert rig.call() == name
    return used


@pytest.mark.parametrize("may_allocate", [False, True])
@pytest.mark.parametrize("allocates", [False, True])
def test_what_the_winner_declares_decides_and_not_its_name(allocates, may_allocate, monkeypatch):
    monkeypatch.setattr(graphs, "may_allocate", lambda hooks: may_allocate)
    obstacle = graph_obstacle(CUDA, True, used_by("own.a", allocates))
    assert "allocate (toy on own.a)" in obstacle if allocates and not may_allocate else obstacle is None


def test_a_graph_needs_a_gpu_and_all_the_weights_on_it():
    assert graph_obstacle(CUDA, False, []) == "the model is only partly loaded"
    assert graph_obstacle(torch.device("cpu"), True, []) == "a CUDA graph needs a CUDA GPU, got cpu"
