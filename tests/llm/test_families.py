"""Miniatures that llama.cpp's converter wrote, against transformers: a prompt's logits, then cached steps."""

import copy
import functools

import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.fused.token.sample import Sampling
from comfy_sear.gguf import GGUFFile
from comfy_sear.llm import prompt
from comfy_sear.llm.engine import Engine
from comfy_sear.ops import experts
from support import DEVICE, GPU, assert_triton_ran, language, ops
from support.converted import RECIPES, miniature, needs_converter
from support.generation import teacher_forced, worst_row

pytestmark = needs_converter
IDS = torch.randint(4, 600, (30,), generator=torch.Generator().manual_seed(0)).tolist()
MIXTURES = ["qwen3-moe", "qwen3.5-moe"]
NAMES = ["ministral", "qwen2.5-vl", "qwen3-vl-4b", "qwen3.5", "gemma3-4b", "gemma4-e2b", "gemma4-12b", "gemma4-31b"]


@pytest.fixture(scope="module")
def made(module_folder):
    return functools.cache(lambda name: miniature(module_folder(name), name))


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    with torch.inference_mode():
        yield


@pytest.mark.parametrize("chunk", [1024, 7])
@pytest.mark.parametrize("name", NAMES + MIXTURES)
def test_matches_transformers_in_float32(name, chunk, made, monkeypatch):
    monkeypatch.setattr(prompt, "CHUNK", chunk)
    got = teacher_forced(Engine(GGUFFile(made(name).path), DEVICE, Settings("strict")), IDS, 26)
    assert worst_row(got, made(name).twin(torch.tensor([IDS])).logits[0, -len(got) :]) < 1e-4
    if GPU:
        assert_triton_ran(ops())


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_load_last_and_only_the_chosen_ones_are_fetched(name, made, monkeypatch):
    engine, fetched = Engine(GGUFFile(made(name).path), DEVICE, Settings("strict")), []
    model, load, run = engine.model, engine.load, experts.run
    load(model.nbytes - sum(matrix.nbytes for matrix in (*model.tables, *model.experts[1:])))
    assert [matrix for matrix in model.matrices if matrix.resident is None] == [*model.experts[1:], *model.tables]
    monkeypatch.setattr(engine, "load", lambda budget: None)
    monkeypatch.setattr(experts, "run", lambda *call: fetched.append(len(call[4])) or run(*call))
    got = teacher_forced(engine, IDS, 26)
    assert worst_row(got, made(name).twin(torch.tensor([IDS])).logits[0]) < 1e-4
    assert set(fetched) == {2 * 32}


def test_no_room_is_asked_for_a_copy_of_a_table_since_only_its_rows_travel(made, monkeypatch):
    engine = Engine(GGUFFile(made("gemma4-e2b").path), DEVICE, Settings("strict"))
    table, needed = engine.model.side_table, engine.bytes_needed(8, 8)
    table.nbytes = 2 << 30  # as in Gemma 4 E4B
    assert engine.bytes_needed(8, 8) == needed
    engine.load(1 << 30)
    monkeypatch.setattr(engine, "load", lambda budget: None)
    monkeypatch.setattr(table, "on", None)
    got = teacher_forced(engine, IDS, 26)
    assert table.resident is None and worst_row(got, made("gemma4-e2b").twin(torch.tensor([IDS])).logits[0]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-e2b"])
def test_a_step_on_the_triton_kernels(name, tmp_path, monkeypatch):
    (kind, config), *tokenizer = copy.deepcopy(RECIPES[name])
    config.get("text_config", config).update(hidden_size=32, linear_key_head_dim=16, linear_value_head_dim=16)
    monkeypatch.setitem(RECIPES, name, ((kind, config), *tokenizer))
    files = miniature(tmp_path, name)
    engine = Engine(GGUFFile(files.path), DEVICE, Settings("strict", "triton"))
    engine.load(float("inf"))
    session = engine.session(2)
    session.start(IDS[:1], Sampling(), 0)
    session.step()
    assert worst_row(session.logits[None], files.twin(torch.tensor([IDS[:1]])).logits[0]) < 1e-4
    assert_triton_ran(ops())


def test_a_token_that_the_file_suppresses_is_never_drawn(tmp_path):
    def first(**metadata):
        engine = Engine(GGUFFile(language.miniature(tmp_path, "llama", metadata=metadata)[0]), DEVICE, Settings())
        return next(engine.generate([5, 6], 1, Sampling(), 0, lambda: None))

    usual = first()
    assert first(**{"tokenizer.ggml.suppress_tokens": [usual, 10**6]}) != usual


def test_ministral_ends_where_its_queries_would_start_to_grow(made):
    assert Engine(GGUFFile(made("ministral").path), DEVICE, Settings()).model.config.context == 16384


def test_the_deepest_gemma_3_scales_its_scores_by_its_width(tmp_path, monkeypatch):
    (_, config), *tokenizer = copy.deepcopy(RECIPES["gemma3-4b"])
    text = config["text_config"] | {"hidden_size": 32, "num_hidden_layers": 62, "query_pre_attn_scalar": 8}
    monkeypatch.setitem(RECIPES, "deep", (("Gemma3ForCausalLM", text), *tokenizer))
    files = miniature(tmp_path, "deep")
    got = teacher_forced(Engine(GGUFFile(files.path), DEVICE, Settings("strict")), IDS[:6], 5)
    assert worst_row(got, files.twin(torch.tensor([IDS[:6]])).logits[0]) < 1e-4
