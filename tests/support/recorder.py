"""A stand-in for the allocation recorder of ComfyUIs after 0.33, written from their source, which we cannot run.

That recorder plans a step's memory by the allocations that it sees. One that outlives its block upsets the plan, and
one that fails ends the prompt. Its pause is a switch, which does not count how often it was entered.
"""

import contextlib
import gc

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from support import GPU


def _storages(values):
    tensors = (value for value in tree_leaves(values) if type(value) in (torch.Tensor, torch.nn.Parameter))
    return {storage._cdata: storage for tensor in tensors if (storage := tensor.untyped_storage()).nbytes()}


class Recorder(TorchFunctionMode):
    """It sees each new tensor that a torch function returns. A dispatch mode would make Sear think it is traced."""

    def __init__(self):
        super().__init__()
        self.paused, self.pauses, self.allocations = False, 0, []

    @contextlib.contextmanager
    def pause(self, sync=False):
        self.paused, self.pauses = True, self.pauses + 1
        try:
            yield
        finally:
            self.paused = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        given = _storages((args, kwargs))
        result = function(*args, **kwargs or {})
        if not self.paused and function is not torch.Tensor.set_:  # which only points a tensor at a given storage
            new = (storage for key, storage in _storages(result).items() if key not in given)
            self.allocations += [(function.__name__, StorageWeakRef(storage)) for storage in new]
        return result

    def survivors(self):
        if not GPU:
            gc.collect()  # Triton's interpreter leaves a launch's tensors in reference cycles
        return [name for name, storage in self.allocations if not storage.expired()]
