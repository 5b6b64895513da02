"""Whole chunks that a prompt shares with the one before are not read again, and the logits are a cold run's."""

import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.fused.token.sample import Sampling
from comfy_sear.gguf import GGUFFile
from comfy_sear.llm import prompt
from comfy_sear.llm.engine import Engine
from comfy_sear.llm.images import Image
from support import DEVICE, noise
from support.language import miniature

IDS = list(range(100, 130))
CAT, DOG = ([Image(noise(6, 256, seed=seed).cpu(), 3).at(14)] for seed in (1, 2))
OTHER_END, OTHER_MIDDLE = [*IDS[:26], 7, 8, 9], [*IDS[:10], 7, *IDS[11:]]


@pytest.fixture(params=["qwen3", "qwen35"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setattr(prompt, "CHUNK", 8)
    sizes = {"width": 256, "ffn": 256, "heads": 2, "layers": 2, "interval": 2, "value_heads": 4, "state_size": 16}
    return miniature(tmp_path, request.param, **sizes)[0]


def logits(engine, ids, images=(), check_cancel=lambda: None, budget=float("inf")):
    engine.load(budget)
    session = engine.session(40)
    session.start(ids, Sampling(), 0, check_cancel, images)
    for _ in range(3):
        session.step()
    return session.logits.clone()


def cold(path):
    return Engine(GGUFFile(path), DEVICE, Settings("strict"))


# With the number of chunks that are read, by attention alone and with delta nets, which go back to one place only.
PROMPTS = [
    (IDS, (), 4, 4),
    (IDS, (), 1, 1),
    (OTHER_END, (), 1, 1),
    (OTHER_MIDDLE, (), 3, 4),
    (IDS[:9], (), 0, 1),
    (IDS, CAT, 3, 3),
    (IDS, CAT, 1, 3),
    (IDS, DOG, 3, 3),
    (IDS, (), 3, 3),
    (IDS[:1], (), 0, 0),
]


def test_only_what_differs_is_read(path):
    warm, counts = cold(path), []
    for ids, images, *_ in PROMPTS:
        layers = []
        got = logits(warm, ids, images, lambda layers=layers: layers.append(None))
        assert torch.equal(got, logits(cold(path), ids, images))
        counts.append(len(layers) // 2)
    assert counts == [case[3 if "qwen35" in path.name else 2] for case in PROMPTS]


def test_a_partly_loaded_model_keeps_its_chunks_until_all_of_it_is_loaded(path):
    warm, layers = cold(path), []
    for budget, chunks in ((warm.model.nbytes / 2, 4), (0.1, 1), (warm.model.nbytes / 4, 1), (float("inf"), 4)):
        got = logits(warm, IDS, (), lambda: layers.append(None), budget)
        assert torch.equal(got, logits(cold(path), IDS)) and len(layers) == 2 * chunks
        layers.clear()


@pytest.mark.parametrize("layers", [1, 2, 3, 5])
def test_a_cancelled_prompt_leaves_nothing_wrong(path, layers):
    warm, left = cold(path), iter(range(layers - 1))
    expected = logits(warm, IDS)
    with pytest.raises(StopIteration):
        logits(warm, OTHER_MIDDLE, (), lambda: next(left))
    assert torch.equal(logits(warm, OTHER_MIDDLE), logits(cold(path), OTHER_MIDDLE))
    assert torch.equal(logits(warm, IDS), expected)
