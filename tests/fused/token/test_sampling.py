"""The sampler against ComfyUI's own."""

import pytest
import torch
from comfy.text_encoders.llama import BaseGenerate

from comfy_sear.fused.token.sample import NOT_FINITE, Sampling
from comfy_sear.ops import sample
from support import GPU, noise
from support.examples import MAKE

SIZE = 248320 if GPU else 9001
SETTINGS = {
    "default": Sampling(0.7, 64, 0.95, 0.05, 1.05),
    "top-k alone": Sampling(2.0, 5),
    "more than 64 tiles": Sampling(2.0, 100, 0.9),
    "top-p alone": Sampling(0.5, 0, 0.6),
    "top-p of 0": Sampling(1.0, 40, 0.0),
    "min-p alone": Sampling(1.0, 0, 1.0, 0.2),
    "penalties": Sampling(1.0, 8, 1.0, 0.0, 1.3, 1.5),
    "no filter": Sampling(0.4, 0),
}
CANDIDATES = pytest.mark.parametrize("name", ["torch", "triton"])


def stock_probabilities(logits, sampling, seen, monkeypatch):
    """What the stock sampler hands to torch.multinomial, by token id."""
    found = {}

    def multinomial(probabilities, **_):
        found["probabilities"] = probabilities[0]
        return torch.arange(probabilities.shape[1])[None]

    monkeypatch.setattr(torch, "multinomial", multinomial)
    *filters, presence = sampling
    ids = BaseGenerate().sample_token(logits[None].double().cpu(), *filters, seen, None, presence_penalty=presence)
    return torch.zeros(len(logits), dtype=torch.float64).index_copy(0, ids[0], found["probabilities"])


@CANDIDATES
@pytest.mark.parametrize("case", SETTINGS)
def test_a_uniform_number_picks_from_the_stock_distribution(name, case, monkeypatch):
    logits = 2 * noise(SIZE, seed=len(case)) - (9 if case == "penalties" else 0)
    seen = logits.topk(6).indices[::2].tolist()
    probabilities = stock_probabilities(logits, SETTINGS[case], seen, monkeypatch)
    ends, kept = probabilities.cumsum(0), probabilities.nonzero()[:, 0]
    # Near both ends of a token's interval, where a token wrongly kept or dropped would shift the answer.
    likely = kept[probabilities[kept] > 2e-3]
    for token, share in ((likely[0], 0.02), (likely[len(likely) // 2], 0.98), (likely[-1], 0.02)):
        call = sample.example(MAKE, logits, SETTINGS[case], [ends[token] - share * probabilities[token]], seen)
        sample.OP.named(name).run(*call)
        assert (int(call.token), int(call.position)) == (token, 1)
        assert set(call.seen.nonzero()[:, 0].tolist()) == {*seen, int(token)}


@CANDIDATES
def test_repeated_calls_as_in_timing_read_no_number_past_the_last(name):
    call = sample.example(MAKE, noise(300), Sampling(1.0, 0), [0.9, 0.1, 0.9, 0.9])
    call, tokens = call._replace(uniforms=call.uniforms[:2]), []
    for _ in range(4):
        sample.OP.named(name).run(*call)
        tokens.append(int(call.token))
    assert tokens[0] != tokens[1] == tokens[2] == tokens[3]


@CANDIDATES
@pytest.mark.parametrize("uniform", [0.0, 1.0])
def test_the_ends_of_the_range_give_kept_tokens(name, uniform):
    logits = noise(300)
    call = sample.example(MAKE, logits, Sampling(1.0, 3), [uniform])
    sample.OP.named(name).run(*call)
    assert int(call.token) == sorted(logits.topk(3).indices.tolist())[-int(uniform)]


@CANDIDATES
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1e-2, 1000, 0.5), Sampling(1.0, 0, repetition_penalty=0.0)])
def test_the_best_token_wins_at_extreme_settings(name, sampling):
    logits = noise(70)
    call = sample.example(MAKE, logits, sampling, seen=[int(logits.argmax())])
    sample.OP.named(name).run(*call)
    assert int(call.token) == logits.argmax()


@CANDIDATES
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_are_flagged(name, value):
    call = sample.example(MAKE, noise(200), SETTINGS["top-k alone"])
    call.logits[77] = value
    sample.OP.named(name).run(*call)
    assert int(call.token) == NOT_FINITE
