"""When a token's step may become a CUDA graph."""

import dataclasses
import types

import pytest
import torch

from comfy_sear.dispatch import Settings, graphs
from comfy_sear.fused.token.sample import Sampling
from comfy_sear.gguf import GGUFFile
from comfy_sear.llm import session
from comfy_sear.llm.engine import Engine
from comfy_sear.llm.session import graph_obstacle
from support.injected import Rig, kernel
from support.language import miniature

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


def test_a_graph_is_captured_again_if_reading_the_prompt_has_released_another(tmp_path, monkeypatch):
    """Tuning for a prompt of a new length does, and torch then frees the cuBLAS workspace that the graphs share."""
    captured, launched = [], []

    def capture(device, work, warm_up):
        captured.append(releases := graphs.releases)
        return types.SimpleNamespace(replay=lambda: (launched.append(releases == graphs.releases), work()))

    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(session, "graph_obstacle", lambda *_: None)
    path, _ = miniature(tmp_path, "qwen3", width=256, ffn=256, heads=2, layers=1)
    engine = Engine(GGUFFile(path), torch.device("cpu"), Settings(backend="torch"))
    engine.load(float("inf"))

    def text(while_reading=lambda: None):
        running = engine.session(6)
        running.start([5, 6, 7], Sampling(), 0, while_reading)
        return list(running.tokens(3))

    assert text() == text() and len(captured) == 1
    assert text(graphs._released) == text() and len(captured) == 2 and launched == [True] * 11
