"""The decoder against transformers: a prompt's logits, then cached steps."""

import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile
from comfy_sear.llm import prompt
from comfy_sear.llm.engine import Engine
from support import DEVICE, GPU, assert_triton_ran, ops
from support.generation import teacher_forced, worst_row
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


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen2, tied", "qwen3, rotated", "qwen35, rotated"])
def test_fast_is_close_to_transformers(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setattr(prompt, "CHUNK", 10)
    architecture, options = MODELS[name]
    path, twin = miniature(tmp_path, architecture, **options)
    with torch.inference_mode():
        got = teacher_forced(Engine(GGUFFile(path), DEVICE, Settings("fast")), IDS, 18)
        expected = twin(torch.tensor([IDS])).logits[0, 10:]
        stock = twin.to(DEVICE, torch.bfloat16)(torch.tensor([IDS], device=DEVICE)).logits[0, 10:]
        assert worst_row(got, expected) <= worst_row(stock, expected)  # transformers' own error in bf16
    assert_triton_ran(ops())
