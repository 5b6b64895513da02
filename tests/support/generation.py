"""Driving the language model, in process and through POST /prompt."""

import json

import torch

from comfy_sear.fused.token.sample import Sampling
from support import error
from support.workflows import flatten, node

DEFAULT_SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05}


def teacher_forced(engine, ids, read, images=()):
    """The logits after each token: of the first `read` as a prompt, and of the rest step by step."""
    engine.load(float("inf"))
    session = engine.session(len(ids))
    rows = [session.prompt.logits(session.prompt.read(ids[:read], images)).float()]
    if read < len(ids):
        session.start(ids[: read + 1], Sampling(), 0, images=images)
    for token in ids[read:]:
        session.token.fill_(token)
        session.step()
        rows.append(session.logits[None].clone())
    return torch.cat(rows)


def worst_row(got, expected):
    return max(error(a, b) for a, b in zip(got, expected, strict=True))


def text_node(clip, prompt, max_length, seed=None, **inputs):
    """Greedy without a seed."""
    sampling = {} if seed is None else {**DEFAULT_SAMPLING, "seed": seed}
    inputs |= {f"sampling_mode.{name}": value for name, value in sampling.items()}
    mode = "on" if sampling else "off"
    return node("TextGenerate", clip=clip, prompt=prompt, max_length=max_length, sampling_mode=mode, **inputs)


def generate(server, text):
    """The text, and the kernel report taken after it."""
    graph, (shown, report) = flatten(node("PreviewAny", source=text), node("SearKernelReport", after=text))
    outputs = server.run(graph)
    return outputs[shown]["text"][0], json.loads(outputs[report]["text"][0])


def token_graph(report, name):
    return next(block for block in report["blocks"] if (block["model"], block["block"]) == (name, "token graph"))
