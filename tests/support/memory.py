"""Counts a step's memory on any device, as if each of torch's functions and Sear's kernels held only its results.

A packed layer also holds its decoded weight.
"""

import weakref
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from comfy_sear.dispatch import DISPATCHER
from comfy_sear.ops import linear


def _storages(tree):
    tensors = (leaf for leaf in tree_leaves(tree) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
    return {(storage := tensor.untyped_storage())._cdata: storage for tensor in tensors}


class Peak(TorchFunctionMode):
    """`nbytes` is the most that was held at once, of what was made inside. `ops` are those of Sear's that ran."""

    def __init__(self):
        super().__init__()
        self.nbytes, self.ops, self._held = 0, set(), {}

    def _count(self, result, given):
        old = _storages(given)
        for key, storage in _storages(result).items():
            if key not in old and key not in self._held:
                self._held[key] = storage.nbytes()
                weakref.finalize(storage, self._held.pop, key)
        self.nbytes = max(self.nbytes, sum(self._held.values()))
        return result

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return self._count(function(*args, **kwargs or {}), (args, kwargs))

    def around(self, executor, *args, **kwargs):
        """A wrapper for a model's call."""
        call, decode = DISPATCHER.call, linear.decode

        def kernel(op, settings, arguments):
            self.ops.add(op.name)
            _scratch = decoded(arguments.raw, arguments.type_name, arguments.x.dtype) if op is linear.OP else None
            with torch._C.DisableTorchFunction():
                return self._count(call(op, settings, arguments), tuple(arguments))

        def decoded(*arguments):
            with torch._C.DisableTorchFunction():
                return self._count(decode(*arguments), arguments)

        with mock.patch.object(DISPATCHER, "call", kernel), mock.patch.object(linear, "decode", decoded), self:
            return executor(*args, **kwargs)
