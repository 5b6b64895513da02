"""The decoder against transformers: a prompt's logits, then cached steps."""

import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.fused.sample import Sampling
from comfy_sear.gguf import GGUFFile
from comfy_sear.llm import prompt
from comfy_sear.llm.engine import Engine
from support import DEVICE, GPU, assert_triton_ran, error, ops
from support.language import miniature

IDS = torch.randint(512, (24,), generator=torch.Generator().manual_seed(0)).tolist()
MODELS = {
    "llama": ("llama", {}),
    "qwen2, tied": ("qwen2", {"tied": True, "type_name": "Q8_0"}),
    "qwen3": ("qwen3", {}),
    "qwen35": ("qwen35", {}),
    "qwen3, rotated": ("qwen3", {"rotated": 512, "type_name": "PTQ1_0"}),
    "qwen35, rotated": ("qwen35", {"rotated": 512, "type_name": "PTQ1_0"}),
    "qwen35, version 2": ("qwen35", {"rotated": 256, "type_name": "PQ2_0", "tied": True}),
    "qwen35, rotated in tiled order": ("qwen35", {"rotated": 512, "type_name": "PTQ1_0", "grouped": False}),
    "qwen35, partly rotated": ("qwen35", {"rotated": 512, "type_name": "PTQ1_0", "unlisted": ("ssm_out", "attn_k")}),
}


def teacher_forced(engine, ids, read):
    """The logits after each token: of the first `read` as a prompt, and of the rest step by step."""
    engine.load(float("inf"))
    session = engine.session(len(ids))
    rows = [session.prompt.logits(session.prompt.read(ids[:read])).float()]
    session.start(ids[: read + 1], Sampling(), 0)
    for token in ids[read:]:
        session.token.fill_(token)
        session.step()
        rows.append(session.logits[None].clone())
    return torch.cat(rows)


def worst_row(got, expected):
    return max(error(a, b) for a, b in zip(got, expected, strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_matches_transformers_in_float32(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    architecture, options = MODELS[name]
    path, twin = miniature(tmp_path, architecture, **options)
    with torch.inference_mode():
        got = teacher_forced(Engine(GGUFFile(path), DEVICE, Settings("strict")), IDS, 18)
        assert worst_row(got, twin(torch.tensor([IDS])).logits[0]) < 1e-4
    if GPU:
        assert_triton_ran(ops())


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35"])
def test_a_prompt_is_read_in_chunks(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setattr(prompt, "CHUNK", 7)
    path, twin = miniature(tmp_path, architecture)
    with torch.inference_mode():
        got = teacher_forced(Engine(GGUFFile(path), DEVICE, Settings("strict")), IDS, 23)
        assert worst_row(got, twin(torch.tensor([IDS])).logits[0, 21:]) < 1e-4
