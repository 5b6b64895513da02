"""Hook LoRAs, which belong to a prompt and may change from step to step, against stock on the dequantised twin."""

import comfy.hooks
import comfy.sd
import pytest
import torch
from comfy_extras import nodes_hooks

from comfy_sear.bench import weights
from comfy_sear.host.packed.lora import LayerPatches
from support import error, ops
from support.patching import DORA, LAYER, LORA, SHAPES, T5_LORA, adapt, encode, sample, tensors

EVERY_LAYER = {**weights.random_lora(SHAPES), **tensors(LAYER, diff_b=(256,))}


def scheduled(hooks, *keyframes):
    group = None
    for start, strength in keyframes:
        (group,) = nodes_hooks.CreateHookKeyframe().create_hook_keyframe(strength, start, group)
    return nodes_hooks.SetHookKeyframes().set_hook_keyframes(hooks, group)[0]


def test_keyframes_on_top_of_a_lora_with_other_hooks_on_the_negative_prompt(ours, twin, monkeypatch):
    def hooked(model, *keyframes):
        hooks = scheduled(comfy.hooks.create_hook_lora(EVERY_LAYER, 0.9, 0), *keyframes)
        return sample(adapt(model, LORA), 4, hooks, comfy.hooks.create_hook_lora(LORA, -0.5, 0))

    plain, keyframes = sample(ours), ((0, 1.0), (0.2, 0.0), (0.7, 0.4))
    stack, stacked = LayerPatches.keep_on, []
    monkeypatch.setattr(LayerPatches, "keep_on", lambda self, device: stacked.append(self) or stack(self, device))
    result = hooked(ours, *keyframes)
    # Once for the LoRA, once for the negative prompt, and once for each keyframe that has an effect.
    assert len(stacked) == 2 + 2 * len(ours.model.sear_packed.layers) and not ops("decode")
    assert error(result, hooked(twin, *keyframes)) < 1e-5 < 1e-2 < error(result, hooked(twin, *keyframes[:2]))
    assert not ours.model.sear_packed.hook_cache and torch.equal(sample(ours), plain)


@pytest.mark.parametrize("kind", ["DoRA", "a model as a LoRA"])
def test_hooks_without_a_fast_path(ours, twin, kind):
    def hooked(model):
        if kind == "DoRA":
            return sample(adapt(model, LORA), hooks=comfy.hooks.create_hook_lora(DORA, 0.7, 0))
        target = {f"{LAYER}.weight": weights.random_dense("target.weight", (256, 1280))}
        return sample(adapt(model, LORA), hooks=comfy.hooks.create_hook_model_as_lora(target, None, 0.7, 0))

    before, result = sample(adapt(ours, LORA)), hooked(ours)
    assert error(result, hooked(twin)) < 1e-5 < 1e-2 < error(result, before)
    assert torch.equal(sample(adapt(ours, LORA)), before)


def test_a_text_encoder_with_a_lora_and_scheduled_hooks(our_clip, twin_clip):
    def encoded(clip):
        clip = comfy.sd.load_lora_for_models(None, clip, T5_LORA, 0, 0.3)[1]
        hooks = scheduled(comfy.hooks.create_hook_lora(T5_LORA, 0, 0.8), (0, 0.0), (0.5, 1.0))
        (hooked,) = nodes_hooks.SetClipHooks().apply_hooks(clip, True, False, hooks)
        schedule = hooked.encode_from_tokens_scheduled(hooked.tokenize("a copper pan"), show_pbar=False)
        return [*(text for text, _ in schedule), encode(hooked), encode(clip)]

    plain, results = encode(our_clip), encoded(our_clip)
    assert all(error(*pair) < 1e-5 for pair in zip(results, encoded(twin_clip), strict=True))
    assert torch.equal(results[0], results[-1]) and error(results[0], results[1]) > 0.05 < error(results[0], plain)
    assert all("up to 8 rows" in op["key"] for op in ops("decode")) and torch.equal(encode(our_clip), plain)
