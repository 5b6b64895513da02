"""One kind of call of the network as a CUDA graph, with the buffers that its inputs and results go through."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ....dispatch.graphs import waits_are
from ....dispatch.replay import Counted, Replay
from .inputs import Inputs
from .rehearsal import Rehearsal


class Recording:
    def __init__(self, inputs: Inputs) -> None:
        """Before the rehearsal, in which the network may change its arguments."""
        self._given = [torch.empty_like(tensor) for tensor in inputs.tensors]
        self._arguments = [inputs.on(self._given)]

    def record(
        self,
        run: Callable[..., Any],
        like: Any,
        rehearsal: Rehearsal,
        addresses: Callable[[], Any],
        counted: Iterable[Counted],
    ) -> None:
        """`like` is the rehearsal's result. All that the graph allocates, it frees, so graphs can share memory."""
        result, device = tree_map_only(Tensor, torch.empty_like, like), self._given[0].device

        def work() -> None:
            args, kwargs = self._arguments.pop()  # the network may leave tensors in them
            with waits_are("error", device):  # which a capture survives, unlike the wait
                for buffer, part in zip(tree_leaves(result), tree_leaves(run(*args, **kwargs)), strict=True):
                    buffer.copy_(part)

        self.replay = Replay(device, work, addresses, counted)
        self._result, self._state, self._last = result, rehearsal.state(), torch.cuda.Event()

    def take(self, inputs: Inputs) -> bool:
        """False if the weights have moved."""
        if not self.replay.is_valid():
            return False
        for buffer, tensor in zip(self._given, inputs.tensors, strict=True):
            buffer.copy_(tensor)
        return True

    def result(self) -> Any:
        """For the inputs that were taken last. None if another pack has changed anything."""
        self.replay.launch()
        unchanged = self._state.is_unchanged()  # takes milliseconds, in which the GPU works
        # Or the sampler would queue all its steps at once, and neither its progress bar nor Cancel would be true.
        self._last.synchronize()
        self._last.record()
        return tree_map_only(Tensor, Tensor.clone, self._result) if unchanged else None
