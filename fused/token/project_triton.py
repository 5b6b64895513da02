"""project.py in two launches: the feed, with any rotation and quantising, and then the product."""

from ..linear import gemv_triton
from ..runtime import launcher
from . import ternary_triton
from .feed_triton import feed_, feed_into
from .project import Projection, TokenPlan

_multiply_in_cuda = launcher("token.gemv_cuda", "multiply")


def project_(plan: TokenPlan, call: Projection) -> None:
    out, x, raw, type_name, staged, digits, bias, add, weight, _, gate, signs, *_ = call
    order = ternary_triton.TYPES[type_name][1] if plan.ternary else 0
    if plan.cuda:
        feed_into(digits, call.feed, plan.digits, order, release=True)
        _multiply_in_cuda(out, digits, x.shape[1], raw, type_name, bias, add)
        return
    if plan.ternary:
        feed_into(digits, call.feed, plan.digits, order)
        ternary_triton.multiply(out, digits, plan.digits, raw, type_name, bias, add, plan.rows)
        return
    if plan.digits:
        feed_into(digits, call.feed, plan.digits)
        x = digits
    elif not (weight is gate is signs is None):
        feed_(call.feed)
        x = staged
    gemv_triton.multiply_token(out, x, call.x.shape[1], raw, type_name, bias, add, plan.rows)
