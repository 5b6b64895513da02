"""What an op and its candidates declare must be what they do."""

from collections.abc import Sequence
from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from comfy_sear.dispatch import schema
from comfy_sear.fused.runtime.arguments import Role, Scratch, Written
from support.examples import MODULES, example


class Everything(NamedTuple):
    x: Tensor
    out: Written
    bias: Tensor | None
    room: Scratch
    other: Written | None
    kind: str
    dtype: torch.dtype
    pad: Sequence[int]
    heads: tuple[int, int, int]
    eps: float = 0.0
    add: bool = False

    def empty(self) -> list[Tensor]:
        return [self.x]


def test_the_schema_the_writes_and_the_scratch_follow_from_the_named_tuple():
    assert schema.torch_schema(Everything, Everything.empty) == (
        "(Tensor x, Tensor(a!) out, Tensor? bias, Tensor(b!) room, Tensor(c!)? other, str kind, ScalarType dtype, "
        "int[] pad, int[] heads, float eps, bool add, str precision, str backend) -> Tensor[]"
    )
    assert schema.torch_schema(Everything, None).endswith("-> ()")
    assert [schema.positions(Everything, role) for role in (Role.WRITTEN, Role.SCRATCH)] == [(1, 4), (3,)]


@pytest.mark.parametrize("hint", [dict, int | str, tuple[int, str]])
def test_a_field_that_no_schema_can_hold_is_refused(hint):
    with pytest.raises(TypeError, match="cannot take"):
        schema.torch_schema(NamedTuple("Odd", [("x", hint)]), None)


@pytest.mark.parametrize("name", MODULES)
def test_an_op_changes_what_it_marks_as_written_and_nothing_unmarked(name):
    module, call = example(name)
    call = call._make(arg.clone() if isinstance(arg, Tensor) else arg for arg in call)
    before = {i: arg.clone().nan_to_num_(7) for i, arg in enumerate(call) if isinstance(arg, Tensor)}
    module.OP.baseline.kernel(call)
    changed = {i for i, old in before.items() if not torch.equal(call[i].nan_to_num(7), old)}
    assert changed - set(module.OP.scratch) == set(module.OP.overwrites)
