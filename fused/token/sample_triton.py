"""sample.py in two launches, without sorting.

The first leaves the scores, and the peak of each tile of them. The k highest scores lie in the k highest tiles, so the
second lists those, and finds each threshold by bisection over the list. Without top-k and min-p it lists every tile.
"""

import functools

import triton
import triton.language as tl

from ..runtime.bytes_triton import Several
from ..runtime.launch_triton import Launch, await_inputs, release_next
from . import sample
from .sample import Sample

TILE, LARGEST, NOT_FINITE = tl.constexpr(sample.TILE), tl.constexpr(sample.LARGEST), tl.constexpr(sample.NOT_FINITE)
LOWEST_RANK = tl.constexpr(-(1 << 31))
SCORED_TILES = 16


@triton.jit(do_not_specialize=["V"])
def score_kernel(
    scratch: tl.tensor,
    seen: tl.tensor,
    logits: tl.tensor,
    settings: tl.tensor,
    V: tl.tensor,
    TILES: tl.constexpr,
    OWN: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile with a logit that is not finite gets an infinite peak."""
    tile = tl.program_id(0) * OWN + tl.arange(0, OWN)
    at = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    release_next(CHAINED)
    await_inputs(CHAINED)
    x, repetition = tl.load(logits + at, mask=at < V, other=0), tl.load(settings + 4)
    penalised = tl.where(x <= 0, x * repetition, x / repetition) - tl.load(settings + 5)
    scores = tl.where(tl.load(seen + at, mask=at < V, other=0) != 0, penalised, x) / tl.load(settings)
    scores = tl.where(at < V, tl.minimum(tl.maximum(scores, -LARGEST), LARGEST), -float("inf"))
    tl.store(scratch + at, scores)
    tl.store(scratch + TILES * TILE + tile, tl.max(tl.where(tl.abs(x) < float("inf"), scores, float("inf")), 1))


@triton.jit
def _rank(score: tl.tensor) -> tl.tensor:
    """An integer that orders as the score does."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, LOWEST_RANK - bits, bits)


@triton.jit
def _listed(scores: tl.tensor, listing: tl.tensor, count: tl.tensor, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The ids and scores of the next 64 listed tiles."""
    entry = start + tl.arange(0, 64)[:, None]
    ids = tl.load(listing + entry, mask=entry < count, other=0) * TILE + tl.arange(0, TILE)[None, :]
    return ids, tl.load(scores + ids, mask=entry < count, other=-float("inf"))


@triton.jit
def _weights(scores: tl.tensor, floor: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Of the scores that rank from `floor` up: their probabilities to a factor or, without a `top`, ones."""
    return tl.where(_rank(scores) >= floor, 1.0 if top is None else tl.exp(scores - top), 0.0)


@triton.jit
def _total(first: tl.tensor, rest: "Several", floor: tl.tensor, top: tl.tensor) -> tl.tensor:
    """The first 64 tiles, which are all of them at the default top-k, stay in registers."""
    scores, listing, count = rest
    weights = _weights(first, floor, top)
    for start in range(64, count, 64):
        weights += _weights(_listed(scores, listing, count, start)[1], floor, top)
    return tl.sum(weights)


@triton.jit
def _crossing(first: tl.tensor, rest: "Several", floor: tl.tensor, top: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """The highest rank from which the total passes `limit`."""
    found = tl.full((), LOWEST_RANK, tl.int32)
    for bit in range(31, -1, -1):
        trial = found ^ tl.full((), 1, tl.int32) << bit
        found = tl.where(_total(first, rest, tl.maximum(trial, floor), top) > limit, trial, found)
    return found


@triton.jit(do_not_specialize=["last"])
def draw_kernel(
    token: tl.tensor,
    position: tl.tensor,
    seen: tl.tensor,
    scores: tl.tensor,
    settings: tl.tensor,
    uniforms: tl.tensor,
    last: tl.tensor,
    TILES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    tile, listing = tl.arange(0, TILES), (scores + TILES * (TILE + 1)).to(tl.pointer_type(tl.int32))
    await_inputs(CHAINED)
    top_k, top_p, min_p, place = tl.load(settings + 1), tl.load(settings + 2), tl.load(settings + 3), tl.load(position)
    peaks, uniform = tl.load(scores + TILES * TILE + tile), tl.load(uniforms + tl.minimum(place, last))
    top, ranks = tl.max(peaks), _rank(peaks)
    floor = _rank(tl.where(top_k == 1, top, tl.maximum(top + tl.log(min_p), -LARGEST)))
    if top_k > 1:
        found = tl.full((), LOWEST_RANK, tl.int32)
        for bit in range(31, 7, -1):  # a lower bound is enough
            trial = found ^ tl.full((), 1, tl.int32) << bit
            found = tl.where(tl.sum((ranks >= trial).to(tl.int32)) >= top_k, trial, found)
        floor = tl.maximum(floor, found)
    wanted = (ranks >= floor).to(tl.int32)
    tl.store(listing + tl.cumsum(wanted) - 1, tile, mask=wanted != 0)
    count = tl.sum(wanted)
    tl.debug_barrier()

    first, rest = _listed(scores, listing, count, 0)[1], (scores, listing, count)
    if top_k > 1:
        floor = tl.maximum(floor, _crossing(first, rest, floor, None, top_k - 0.5))
    if top_p < 1:
        crossing = _crossing(first, rest, floor, top, top_p * _total(first, rest, floor, top))
        floor = tl.maximum(floor, tl.minimum(crossing + 1, _rank(top)))

    left = uniform * _total(first, rest, floor, top)
    choice, last = tl.full((), TILES * TILE, tl.int32), tl.full((), 0, tl.int32)
    for start in range(0, count, 64):
        ids, part = _listed(scores, listing, count, start)
        weights = _weights(part, floor, top)
        sums = tl.sum(weights, 1)
        mass = (tl.cumsum(sums) - sums)[:, None] + tl.cumsum(weights, 1)
        choice = tl.minimum(choice, tl.min(tl.where((weights > 0) & (mass > left), ids, TILES * TILE)))
        last = tl.maximum(last, tl.max(tl.where(weights > 0, ids, 0)))
        left -= tl.sum(sums)
    choice = tl.minimum(choice, last)  # rounding may leave the mass short of the target
    tl.debug_barrier()
    tl.store(token, tl.where(top == float("inf"), NOT_FINITE, choice))
    tl.store(seen + choice, 1)
    tl.store(position, place + 1)


@functools.cache
def _sample(tiles: int) -> tuple[Launch, Launch]:
    return Launch(score_kernel, TILES=tiles, OWN=SCORED_TILES), Launch(draw_kernel, TILES=tiles, num_warps=8)


def sample_(call: Sample) -> None:
    token, position, seen, logits, settings, uniforms, scratch = call
    tiles = sample.tiles(len(logits))
    score, draw = _sample(tiles)
    score((tiles // SCORED_TILES, 1), scratch, seen, logits, settings, len(logits))
    draw((1, 1), token, position, seen, scratch, settings, uniforms, len(uniforms) - 1)
