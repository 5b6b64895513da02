"""Qwen3-8B in Q4_K through CLIPTextEncode, which feeds 512 tokens in float32, against the stock dense encoder."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import comfy.sd
import nodes
import torch

from ..dispatch import DISPATCHER, Settings
from ..dispatch.tuning.timing import compare
from ..gguf import GGUFFile
from ..host.load import common, text_encoder
from . import ceiling, measure, models, weights

MAX_RATIO = {"strict": 1.15, "fast": 0.5}
# The host knows the model by its width, and reads layers 9, 18 and 27.
MINIATURE = {
    "num_hidden_layers": 28,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "vocab_size": 64,
}
PROMPT = "a copper pan on a blue flame, " * 40


def run(job: measure.Job) -> Iterator[measure.Row]:
    sizes = {**(MINIATURE if job.miniature else {}), "lm_head": False}
    options = {"qwen3_8b_model_config": sizes}
    file = GGUFFile(weights.write_gguf(job.scratch / "qwen3.gguf", models.qwen3(sizes), "Q4_K", "qwen3", job.device))

    def ours(settings: Settings) -> Any:
        packed = common.read_weights(file, {name: name for name in file.tensors}, settings)
        return text_encoder.build(file.path, [packed], "flux2", options)

    def encode(clip: Any) -> torch.Tensor:
        if job.miniature:  # a few tokens, which the small vocabulary has
            return torch.as_tensor(clip.encode_from_tokens({"qwen3_8b": [[(token, 1.0) for token in range(8)]]}))
        return torch.as_tensor(nodes.CLIPTextEncode().encode(clip, PROMPT)[0][0][0])

    home = measure.roomy(job.device, 32 * measure.GIB)
    with home:
        dense = comfy.sd.load_text_encoder_state_dicts(
            [weights.blanks(weights.shapes_of(file), torch.bfloat16, job.device)],
            clip_type=comfy.sd.CLIPType.FLUX2,
            model_options={**options, "initial_device": home, "offload_device": home},
        )
    weights.fill(dense.cond_stage_model.qwen3_8b.transformer, file, job.device)
    # Stock's error is that of its bf16 weights. The reference decodes them exactly, in torch.
    stock, reference = encode(dense), encode(ours(Settings(backend="torch")))
    products, theirs = ceiling.counted(lambda: encode(dense))[1], None
    if job.incumbent is not None:
        clip = job.incumbent.text_encoder(file.path, comfy.sd.CLIPType.FLUX2, options)
        measure.check_incumbent("Qwen3-8B", encode(clip), reference)
        theirs = statistics.median(measure.elapsed(functools.partial(encode, clip)) for _ in range(3))
    for precision, max_ratio in MAX_RATIO.items():
        DISPATCHER.forget()
        clip, work = ours(Settings(precision)), f"Qwen3-8B, 512 tokens, Q4_K, {precision}"
        errors = measure.checked_errors(work, encode(clip), stock, reference, precision)
        runs = {"ours": functools.partial(encode, clip), "dense": functools.partial(encode, dense)}
        peak, dense_peak = (measure.with_peak(run)[1] for run in runs.values())
        timers = {name: functools.partial(measure.elapsed, run) for name, run in runs.items()}
        times = compare(timers, 1 if job.miniature else 5)
        yield measure.Row(
            work, "dense bf16", times["ours"], times["dense"], *errors, peak, dense_peak,
            max_ratio=max_ratio, incumbent_ms=theirs, ops=measure.ops_used(job.device),
            ceiling_ms=products.least_ms(job.device, torch.float32, precision),
        )  # fmt: skip
