"""Text generation through the language-model node's object, with TextGenerate's default sampling.

Decode is set against one read of the weights at the speed of a plain copy, and prefill against dense GEMMs alone.
"""

import collections
import functools
import importlib.util
import json
import os
import random
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import DISPATCHER, Settings
from ..dispatch.policy import PRECISIONS
from ..fused.token.sample import Sampling
from ..gguf.models.layers import DeltaNet, Experts
from ..host import generation
from ..host.fusion.notes import notes_of
from ..host.load import text_encoder
from ..host.load.encoders import classes
from ..host.load.language import LanguageClip, Tokens
from ..llm.images import Image
from ..llm.text.conversation import Turn
from ..llm.text.schema import Schemas
from . import ceiling, language_models, measure, weights

SAMPLING: dict[str, Any] = dict(temperature=0.7, top_k=64, top_p=0.95, min_p=0.05, repetition_penalty=1.05, seed=0)
ROUNDS = 5
# So many captions that the text never ends.
SCHEMA = json.dumps({"type": "array", "items": {"type": "string", "maxLength": 200}, "minItems": 500})
LEAST_RATE_WITH_SCHEMA = 0.8


class Lengths(NamedTuple):
    prompt: int = 512
    tokens: int = 128
    cache: int = 4096  # at which the peak is measured
    long: int = 8192
    image_side: int = 32  # in tokens, of a picture of 1024 x 1024


class Case(NamedTuple):
    decode: float  # the least tokens a second wanted
    prefill: float | None = None
    peak_gib: float | None = None
    schema: bool = False
    image: bool = False
    encoder: bool = False  # whether it is also loaded as a text encoder


MODELS = {
    "Bonsai 2 27B": (language_models.bonsai_27b, Case(280, 4000, 7.25)),
    "Qwen3-8B": (language_models.qwen3_8b, Case(440, 10000, schema=True)),
    "Qwen3-VL 8B": (language_models.qwen3_vl_8b, Case(400, image=True, encoder=True)),
    "Gemma 3 12B": (language_models.gemma3_12b, Case(250, encoder=True)),
    "Qwen3-30B-A3B": (language_models.qwen3_30b_a3b, Case(300)),
}


def run(job: measure.Job) -> Iterator[measure.Row]:
    lengths = Lengths(6, 3, 12, 16, 2) if job.miniature else Lengths()
    for name, (make_recipe, case) in MODELS.items():
        recipe = make_recipe(job.miniature)
        path = language_models.write(job.scratch / "language.gguf", recipe, job.device)
        ids = random.Random(0).choices(range(recipe.config.vocabulary), k=lengths.long)
        reference, rounded = (
            _logits(_load(path, Settings(precision, "torch")), ids[: lengths.prompt]) for precision in PRECISIONS
        )
        DISPATCHER.forget()
        measure.release_models()
        trial = _Trial(f"{name}, {recipe.type_name}", job, lengths, ids)
        rows = list(trial.rows(_load(path, Settings("fast")), case, reference, rounded))
        measure.release_models()
        yield from rows
        if case.encoder:
            yield trial.as_text_encoder(path, case, rows[0])
            measure.release_models()
        os.remove(path)


def _load(path: Path, settings: Settings) -> LanguageClip:
    return LanguageClip(str(path), "auto", settings)


def _logits(clip: LanguageClip, ids: list[int]) -> Tensor:
    """After the prompt's last token, which is read by a token step."""
    clip.generate(ids, max_length=2)
    session = clip.engine.session(len(ids))
    session.start(ids, Sampling(), 0)
    session.step()
    return session.logits.clone()


def _dense_ms(clip: LanguageClip, tokens: int) -> float:
    model, total = clip.engine.model, 0.0
    inner = (matrix for matrix in model.matrices if matrix not in (*model.head, model.embedding))
    for (n, k), count in collections.Counter((sum(matrix.heights), matrix.width) for matrix in inner).items():
        x, weight = (torch.randn(rows, k, device=clip.engine.device, dtype=clip.engine.dtype) for rows in (tokens, n))
        with measure.graph_clock(x.device) as clock:
            timer = clock(functools.partial(F.linear, x), [weight])
            total += count * statistics.median(timer() for _ in range(ROUNDS)) / 1e3
    return total


class _Trial:
    def __init__(self, work: str, job: measure.Job, lengths: Lengths, ids: list[int]) -> None:
        self._work, self._job, self._lengths, self._ids = work, job, lengths, ids

    def rows(self, clip: LanguageClip, case: Case, reference: Tensor, rounded: Tensor) -> Iterator[measure.Row]:
        """`reference` and `rounded` are the torch path's logits under strict and under fast."""
        lengths, device, prompt = self._lengths, self._job.device, self._ids[: self._lengths.prompt]

        def fill_the_cache() -> None:
            clip.engine.unload()
            clip.generate(self._ids[: lengths.cache - lengths.tokens], max_length=lengths.tokens, **SAMPLING)

        first_peak = measure.with_peak(fill_the_cache)[1]
        clip.engine.unload()
        peak = measure.with_peak(fill_the_cache)[1]
        error, torch_error = (
            float((y - reference).norm() / reference.norm()) for y in (_logits(clip, prompt), rounded)
        )
        if not error <= measure.MAX_LOSSY_MODEL_ERROR:
            raise measure.WrongResult(f"{self._work}: the logits are {error:.3e} from float32's")
        clip.generate(prompt, max_length=lengths.tokens, **SAMPLING)
        if device.type == "cuda":
            measure.require_fused(self._work, device)

        def row(phase: str, baseline: str, ms: float, baseline_ms: float, tokens: int, **more: Any) -> measure.Row:
            return measure.Row(
                f"{self._work}, {phase}", baseline, ms, baseline_ms, error, torch_error,
                tokens_per_s=tokens / ms * 1e3, ops=measure.ops_used(device), ceiling_ms=baseline_ms, **more,
            )  # fmt: skip

        def decode_row(phase: str, ms: float, context: int, **more: Any) -> measure.Row:
            nbytes = _step_bytes(clip, context + lengths.tokens // 2)
            return row(phase, "a copy", ms, nbytes / ceiling.copy_rate(device), 1, gb_per_s=nbytes / ms / 1e6, **more)

        def reply(tokens: Tokens | list[int]) -> Callable[[int], list[int]]:
            return lambda most: clip.generate(tokens, max_length=most, **SAMPLING)

        if case.image:
            context, each = len(prompt) + lengths.image_side**2, self._times(reply(self._with_image(clip)))[1]
            yield decode_row("decode after an image", each, context, min_tokens_per_s=case.decode)
            return
        first, each = self._times(reply(prompt))
        memory = {"peak_gib": peak, "first_run_peak_gib": first_peak, "max_peak_gib": case.peak_gib}
        yield decode_row("decode", each, len(prompt), min_tokens_per_s=case.decode, **memory)
        yield decode_row(f"decode at {lengths.long}", self._times(reply(self._ids), 1)[1], lengths.long)
        if case.schema and importlib.util.find_spec("llguidance"):
            guided, least = self._times(_guided(clip, prompt))[1], LEAST_RATE_WITH_SCHEMA * 1e3 / each
            yield decode_row("decode with a JSON schema", guided, len(prompt), min_tokens_per_s=least)
        if case.prefill:
            dense, read = _dense_ms(clip, len(prompt)), clip.engine.model.nbytes / first / 1e6
            yield row("prefill", "dense GEMMs", first, dense, len(prompt), min_tokens_per_s=case.prefill, gb_per_s=read)

    def as_text_encoder(self, path: Path, case: Case, like: measure.Row) -> measure.Row:
        """That row through Sear Load Text Encoder, whose trial holds the decoder to ComfyUI's own loop."""
        DISPATCHER.forget()
        with mock.patch.dict(classes.BUNDLED_TOKENS, clear=self._job.miniature):
            clip = text_encoder.load([str(path)], "stable_diffusion", None, False, Settings("fast"))
        network = next(
            each.transformer.model for each in clip.cond_stage_model.modules() if hasattr(each, "transformer")
        )
        image = weights.random_dense("image", (self._lengths.image_side**2, network.config.hidden_size))
        prompt, network.config.stop_tokens = [*[image] * case.image, *self._ids[: self._lengths.prompt]], []
        tokens = [[(token, 1.0) for token in prompt]]
        ms, work = self._times(lambda most: clip.generate(tokens, max_length=most, **SAMPLING))[1], like.work
        note = notes.blocks[generation.PART] if (notes := notes_of(clip.patcher)) else None
        if note is None or note.status != "fused" or (note.reason and self._job.device.type == "cuda"):
            raise measure.WrongResult(f"{work}: as a text encoder, it was not replayed ({note and note.reason})")
        return measure.Row(
            f"{work}, as a text encoder", like.baseline, ms, like.baseline_ms, None, None, tokens_per_s=1e3 / ms,
            gb_per_s=(like.gb_per_s or 0) * like.ours_ms / ms, min_tokens_per_s=case.decode, ceiling_ms=like.ceiling_ms,
            ops=measure.ops_used(self._job.device),
        )  # fmt: skip

    def _with_image(self, clip: LanguageClip) -> Tokens:
        """Random rows stand for a vision tower's, which no later token waits for."""
        side, prompt = self._lengths.image_side, self._ids[: self._lengths.prompt]
        rows = weights.random_dense("image", (side * side, clip.engine.model.config.width))
        return Tokens([0] * len(rows) + prompt, Turn(""), [Image(rows, side)])

    def _times(self, reply: Callable[[int], list[int]], rounds: int = ROUNDS) -> tuple[float, float]:
        """Milliseconds to the first token, and for each of those after it."""
        count = self._lengths.tokens
        runs = [functools.partial(reply, most) for most in (count + 1, 1)]
        if len(runs[0]()) != count + 1:
            raise measure.WrongResult(f"{self._work}: the text ended early")
        whole, first = (statistics.median(measure.elapsed(run) for _ in range(rounds)) for run in runs)
        return first, (whole - first) / count


def _guided(clip: LanguageClip, prompt: list[int]) -> Callable[[int], list[int]]:
    """Straight from the engine, since the node takes a JSON that is cut short for an error."""
    schemas = Schemas(clip.tokenizer, clip.engine.model.config.vocabulary)
    sampling = Sampling(**{name: SAMPLING[name] for name in SAMPLING if name != "seed"})

    @torch.inference_mode()
    def reply(most: int) -> list[int]:
        return list(clip.engine.generate(prompt, most, sampling, 0, lambda: None, guide=schemas.guide(SCHEMA)))

    return reply


def _step_bytes(clip: LanguageClip, context: int) -> int:
    """The weights that a token reads, its keys and values, and the delta nets' state, which it also writes."""
    model, cache = clip.engine.model, clip.engine.session(context).cache
    total = sum(matrix.nbytes for matrix in model.matrices if matrix not in (*model.tables, *model.experts))
    for layer, tensors in zip(model.config.layers, cache.layers, strict=True):
        seen = None if isinstance(layer.mixer, DeltaNet) else min(context, layer.mixer.window or context)
        total += sum(2 * t.nbytes if seen is None else t[:, :seen].nbytes for t in tensors)
    if isinstance(mlp := model.config.layers[0].mlp, Experts):
        total += sum(matrix.nbytes for matrix in model.experts) * mlp.chosen // mlp.count
    return total
