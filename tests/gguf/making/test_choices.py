"""Which type each weight gets: by its place, by a mix, and to fit a size."""

import itertools
import random

import pytest
import torch

from comfy_sear.bench import models
from comfy_sear.gguf.making import fit, mixes
from comfy_sear.gguf.making.meter import Meter, Status
from comfy_sear.gguf.making.model import Weight
from comfy_sear.gguf.making.places import places
from support.diffusion import FAMILIES
from support.making import stranger


def chosen(shapes, name="Q4_K", stored="BF16"):
    weights = [Weight(key, shape, stored, None) for key, shape in shapes.items()]
    placed = places(weights)
    return {weight.name: mixes.type_in(mixes.MIXES[name], weight, placed[weight.name]) for weight in weights}


def test_a_stranger_keeps_its_ends_wide_and_its_vectors_and_parameters_in_float32():
    types = chosen(stranger())
    assert {name for name in types if types[name] == "BF16"} == {"entry.0.weight", "entry.2.weight", "exit.weight"}
    assert {name.split(".", 2)[2] for name in types if types[name] == "F32"} == {"shrink.bias", "norm.weight", "table"}
    assert list(types.values()).count("Q4_K") == 8


# What ComfyUI-GGUF's patch to llama.cpp spares by name.
SPARED = {
    "Flux 1": ("txt_in.", "img_in.", "time_in.", "vector_in.", "guidance_in.", "final_layer."),
    "Hunyuan Video": ("txt_in.", "img_in.", "time_in.", "vector_in.", "guidance_in.", "final_layer."),
    "SD3": ("final_layer.", "context_embedder.", "t_embedder.", "y_embedder.", "x_embedder.", "pos_embed"),
    "SDXL": ("time_embed.", "label_emb.", "input_blocks.0.0.", "out.2."),
    "LTX-Video": ("adaln_single.", "caption_projection.", "patchify_proj.", "proj_out.", "scale_shift_table"),
    "Wan from two frames": ("patch_embedding.", "text_embedding.", "time_", "img_emb.", "head."),
    "Z-Image": ("t_embedder.", "x_embedder.", "final_layer.", "cap_embedder.", "context_refiner.", "noise_refiner."),
}


@pytest.mark.parametrize("name", SPARED)
def test_what_others_spare_by_name_is_wide_or_in_a_refiner_has_eight_bits(name):
    types = chosen(FAMILIES[name].shapes)
    for start in SPARED[name]:
        found = {types[key] for key in types if key.startswith(start) and "refiner" not in key}
        refiner = {types[key] for key in types if key.startswith(start) and "refiner" in key}
        assert found | refiner and found <= {"BF16", "F32"} and refiner <= {"Q8_0", "BF16", "F32"}, start


def test_at_full_size_nearly_all_of_flux_is_quantised():
    shapes = models.flux(miniature=False)
    types = chosen(shapes, "Q4_K_S")
    size = sum(Weight(name, shapes[name], "BF16", None).nbytes(kind) for name, kind in types.items())
    assert 6.75e9 < size < 6.9e9  # the published file has 6.81 GB


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("tower.0.experts.gate.weight", (64, 2048), "F32"),
        ("tower.0.mlp.gate.weight", (1024, 256), "Q4_K"),
        ("tower.0.relative_attention_bias.weight", (256, 256), "BF16"),
        ("tower.0.frames.weight", (64, 64, 3, 1, 1), "F32"),
        ("tower.0.narrow.weight", (64, 320), "Q5_0"),
        ("tower.0.ragged.weight", (64, 300), "BF16"),
        ("tower.0.conv.weight", (64, 320, 3, 3), "Q4_K"),
        ("captions.3.linear.weight", (256, 256), "BF16"),
        ("shared.weight", (32128, 512), "Q8_0"),
        ("lm_head.weight", (32128, 512), "Q8_0"),
    ],
)
def test_odd_weights(name, shape, expected):
    assert chosen(stranger() | {name: shape})[name] == expected


def test_q4_k_m_gives_more_bits_to_the_layers_that_llama_cpp_does():
    layer = {"attn_k": (256, 768), "attn_v": (256, 768), "ffn_up": (1536, 768), "ffn_down": (768, 1536)}
    types = chosen({f"blk.{at}.{name}.weight": shape for at in range(30) for name, shape in layer.items()}, "Q4_K_M")
    # From llama-quantize's file of SmolLM2, which has 30 layers.
    more = (0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29)
    expected = {f"blk.{at}.{name}.weight" for at in more for name in ("attn_v", "ffn_down")}
    assert {name for name in types if types[name] != "Q4_K"} == expected and set(types.values()) == {"Q4_K", "Q6_K"}


def test_mixes_are_listed_from_the_largest_file_to_the_smallest():
    shapes = models.flux(miniature=False)
    sizes = [
        sum(Weight(key, shapes[key], "BF16", None).nbytes(kind) for key, kind in chosen(shapes, name).items())
        for name in mixes.names()
        if "_K_" in name
    ]
    assert len(sizes) == 7 and sizes == sorted(set(sizes), reverse=True)


@pytest.mark.parametrize("seed", range(5))
def test_spending_comes_close_to_the_best_of_all_choices_and_never_overspends(seed):
    rng, ladder = random.Random(seed), ("Q3_K", "Q4_K", "Q5_K", "Q6_K")
    weights = {name: Weight(name, (rng.choice([32, 64, 96]), 256), "BF16", None) for name in "abcdefg"}
    costs = {
        name: {kind: size * 4 ** -mixes.bits(kind) for kind in ladder}
        for name, size in zip(weights, torch.logspace(0, 1.5, 7).tolist(), strict=True)
    }

    def total(choice, of):
        return sum(of(name, kind) for name, kind in zip(weights, choice, strict=True))

    def size(choice):
        return total(choice, lambda name, kind: fit.padded(weights[name], kind))

    def cost(choice):
        return total(choice, lambda name, kind: costs[name][kind])

    most = size(["Q4_K"] * 7)
    ours = list(fit.spend(most - size(["Q3_K"] * 7), weights, costs).values())
    best = min(cost(choice) for choice in itertools.product(ladder, repeat=7) if size(choice) <= most)
    assert size(ours) <= most and cost(ours) < min(1.15 * best, cost(["Q4_K"] * 7))


def test_the_time_left_follows_from_the_effort_done_in_all_stages(monkeypatch):
    clock, seen = iter([0, 0, 5, 5, 14, 14, 4005]), []  # the first effort also starts the GPU
    monkeypatch.setattr("time.monotonic", lambda: next(clock, 4005))
    meter = Meter(seen.append)
    meter.start("Measuring", 1000)
    meter.advance(10)
    meter.advance(90)
    meter.start("Quantising", 1900)
    meter.advance(400)
    assert list(map(str, seen)) == [
        "Measuring: 0%",
        "Measuring: 1%",
        "Measuring: 10%, about 90 s left",
        "Quantising: 5%, about 3 min left",
        "Quantising: 25%, about 3.4 h left",
    ]
    assert str(Status("Quantising", 1, 0)) == "Quantising: 100%"
