"""Keeps a LoRA on a quantised weight from being rounded away.

Such a weight's values lie on its type's grid. A small change, quantised to the same grid or one that holds it, falls
back to where it began. On any other grid it survives, as it does on a dense weight.
"""

from .encoder import Encoder, sample
from .mixes import bits, takes
from .model import Weight

LEAST_KEPT = 0.9
_WIDER = ("Q3_K", "Q4_K", "Q5_K", "Q5_1", "Q6_K", "Q8_0")


def type_that_keeps(encoder: Encoder, weight: Weight, wanted: str) -> str:
    """`wanted`, or the next larger type in which a sample of the rows keeps the change."""
    if weight.unpatched is None or not bits(weight.stored) <= bits(wanted) < 16:
        return wanted
    rows = sample(weight)
    before, after = (read(rows).to(encoder.device).float() for read in (weight.unpatched, weight.read))
    change = after - before
    for name in (wanted, *(name for name in _WIDER if bits(name) > bits(wanted) and takes(weight, name))):
        kept = ((encoder.encode(weight, name, after)[1] - before) * change).sum()
        if kept >= LEAST_KEPT * change.square().sum():
            return name
    return "BF16"
