import weakref

import pytest
import torch

from comfy_sear.dispatch import signatures
from comfy_sear.dispatch.signatures import Signatures
from support import DEVICE


def zeros(*shape, **options):
    return torch.zeros(shape, device=DEVICE, **options)


@pytest.fixture(params=["_in_torch", "_in_python"])
def known(request, monkeypatch):
    monkeypatch.setattr(signatures, "_quickest", getattr(signatures, request.param))
    return Signatures()


def test_this_torch_has_the_quick_guard_and_a_lax_one_would_be_refused():
    assert signatures._quickest is signatures._in_torch
    assert not signatures._tells_apart(lambda x: lambda other: other.shape == x.shape)
    assert not signatures._tells_apart(lambda x: x.no_such_guard)


def test_each_difference_in_any_tensor_is_another_signature(known):
    def variants():
        return [
            zeros(4, 4), zeros(2, 8), zeros(1, 4, 4), zeros(4, 4).t(), zeros(4, 8)[:, :4], zeros(17)[1:].view(4, 4),
            zeros(4, 4, dtype=torch.int32), zeros(4, 4, requires_grad=True), zeros(4, 4).to("meta"), None,
        ]  # fmt: skip

    for index, x in enumerate(variants()):
        assert known.find((), (zeros(3), "a", x)) is None
        known.add((), (zeros(3), "a", x), index)
    assert [known.find((), (zeros(3), "a", x)) for x in variants()] == list(range(10))
    assert known.find((), (zeros(3), "b", None)) is None and known.find((1,), (zeros(3), "a", None)) is None


def test_a_call_with_one_tensor_twice_is_found_again(known):
    x, y = zeros(4), zeros(4)
    known.add((), (x, x), "twice")
    assert known.find((), (y, y)) == "twice" and known.find((), (y, y.view(2, 2))) is None


def test_no_tensor_is_kept(known):
    x = zeros(4)
    known.add((), (x,), "kept")
    watched, x = weakref.ref(x), None
    assert watched() is None and known.find((), (zeros(4),)) == "kept"


def test_a_full_table_starts_afresh(known, monkeypatch):
    monkeypatch.setattr(signatures, "MAX_SIGNATURES", 2)
    for size in (1, 2, 3):
        known.add((), (zeros(size),), size)
    assert [known.find((), (zeros(size),)) for size in (1, 2, 3)] == [None, None, 3]
