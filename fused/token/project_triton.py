"""project.py in two launches: the feed, with any rotation and quantising, and then the product."""

from ..linear import gemv_triton
from ..runtime import launcher
from . import ternary_triton
from .feed_triton import feed_, feed_into
from .project import Projection, TokenPlan

_multiply_in_cuda = launcher("token.gemv_cuda", "multiply")


def project_(plan: TokenPlan, call: Projection) -> None:
    out, x, _, type_name, staged, digits, bias, add, weight, _, gate, signs, *_ = call
    k, parts = x.shape[1], call.parts
    if plan.digits:
        order = ternary_triton.TYPES[type_name][1] if plan.ternary else 0
        feed_into(digits, call.feed, plan.digits, order, release=plan.cuda)
        x = digits
    elif not (weight is gate is signs is None):
        feed_(call.feed)
        x = staged
    if plan.cuda:
        _multiply_in_cuda(out, x, k, parts, type_name, bias, add)
        return
    places = [out] if len(parts) == 1 else out.split(list(map(len, parts)), 1)
    for place, raw in zip(places, parts, strict=True):
        if plan.ternary:
            ternary_triton.multiply(place, x, plan.digits, raw, type_name, bias, add, plan.rows)
        else:
            gemv_triton.multiply_token(place, x, k, raw, type_name, bias, add, plan.rows)
