"""project.py in two launches: the feed, with any rotation and quantising, and then the product."""

from ..linear import gemv_triton
from . import ternary_triton
from .feed_triton import feed_, feed_into
from .project import Projection, TokenPlan


def project_(plan: TokenPlan, call: Projection) -> None:
    out, x, raw, type_name, staged, digits, bias, add, weight, _, gate, signs, *_ = call
    if plan.ternary:
        feed_into(digits, call.feed, plan.digits, ternary_triton.TYPES[type_name][1])
        ternary_triton.multiply(out, digits, plan.digits, raw, type_name, bias, add, plan.rows)
        return
    if plan.digits:
        feed_into(digits, call.feed, plan.digits)
        x = digits
    elif not (weight is gate is signs is None):
        feed_(call.feed)
        x = staged
    gemv_triton.multiply_token(out, x, call.x.shape[1], raw, type_name, bias, add, plan.rows)
