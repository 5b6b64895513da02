"""The Linear and Embedding that ComfyUI builds a GGUF model from. Their weights may be packed or dense."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import comfy.model_management
import comfy.ops
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from ...fused.linear import ahead
from ...fused.linear.reference import ALL, Linear, Rows, with_dense
from ...gguf.model_file import ModelFile, computing_from
from ...ops import linear
from .. import compat
from ..int8.run import CURRENT as INT8
from . import at_hand, decoded
from .compiled import handle_for, packed_layer
from .lora import LayerPatches
from .pages import copy_to_own_pages
from .state_dict_view import StateDictWeight
from .tensor import (
    LAYOUT,
    Override,
    PackedWeight,
    Sparsity,
    as_dense,
    expand,
    is_bare,
    is_packed,
    is_sparse,
    multiply,
    repack,
    settings_of,
)

T = TypeVar("T")
# Smaller tables hold positions or types rather than tokens, and host code reads those directly.
MIN_PACKED_TOKENS = 8192


class PackedLayer(torch.nn.Module):
    """Loading, moving and fetching a weight. Allocates nothing until it is loaded."""

    weight: Any
    weight_function: list[Callable[[Tensor], Tensor]]
    bias_function: list[Callable[[Tensor], Tensor]]
    sear_patches: LayerPatches | None = None
    files: Sequence[ModelFile[Any]] = ()  # those of its model
    _pinned: Tensor | None = None
    _handle: Tensor | None = None  # while the weight is packed; with it, `packed_layer` calls `forward_packed`

    def _declare(self, shape: tuple[int, ...], bias: bool, dtype: torch.dtype | None) -> None:
        torch.nn.Module.__init__(self)
        self.register_parameter("weight", None)
        self.register_parameter("bias", None)
        self.declared_shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
        # --fp8_e4m3fn-unet and its relatives ask for a storage type, and a GGUF file has its own.
        self.declared_dtype = dtype or torch.get_default_dtype()
        if self.declared_dtype.itemsize == 1:
            self.declared_dtype = torch.bfloat16

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        super().register_parameter(name, param)
        if name == "weight":
            self._handle = handle_for(self) if is_packed(param) else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedLayer":
        """The copy stays packed, on the same bytes: nothing can write to them."""
        if is_packed(self.weight):
            weight = repack(self.weight, self.weight._qdata, override=copy.deepcopy(self._stored_as.override, memo))
            memo[id(self.weight)], memo[id(self._mapped)] = Parameter(weight, requires_grad=False), self._mapped
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self) | {"_pinned": None}, memo))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._handle = None if self._handle is None else handle_for(self)  # a copy must not run the original

    def _stays_packed(self) -> bool:
        return True

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        unexpected_keys += [prefix + name for name in own if name not in self.declared_shapes]
        for name, shape in self.declared_shapes.items():
            value = own.get(name)
            if value is None:
                missing_keys.append(prefix + name)
            elif tuple(value.shape) != shape:
                error_msgs.append(f"'{prefix}{name}' has shape {list(value.shape)} instead of {list(shape)}.")
            else:
                shared = local_metadata.get("assign_to_params_buffers", False)
                setattr(self, name, Parameter(self._adopt(value, shared), requires_grad=False))

    def _adopt(self, value: Any, shared: bool) -> Tensor:
        if not is_packed(value):
            # Never widened: the cast on each call is exact, and costs no memory.
            narrow = value.dtype.itemsize < self.declared_dtype.itemsize
            return value.to(value.dtype if narrow else self.declared_dtype, copy=not shared)
        if not self._stays_packed():
            return expand(value, self.declared_dtype)
        self._mapped = value._qdata
        self._stored_as = dataclasses.replace(
            value._params, orig_dtype=self.declared_dtype, layer_id=id(self), sparsity=Sparsity()
        )
        return self.stored()

    def follow(self, override: Override) -> None:
        """Every copy that the host makes of the weight, as when it streams it, then refers to this one object."""
        self._stored_as = dataclasses.replace(self._stored_as, override=override)
        self.weight._params = dataclasses.replace(self.weight._params, override=override)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        weight = self.weight
        if not is_packed(weight):
            return super()._apply(fn, recurse)
        target = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        if (target.device, target.dtype) != (weight.device, weight.dtype):
            # Going back to the CPU means going back to the file: no copy, and no RAM.
            returning = target.device.type == "cpu" and weight.device.type != "cpu"
            rows = self._mapped if returning else weight._qdata.to(target.device)
            weight = Parameter(repack(weight, rows, orig_dtype=target.dtype), requires_grad=False)
        self.weight = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self.weight = weight

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self.declared_shapes:
            if is_packed(value := getattr(self, name)):
                patches = self.sear_patches
                destination[prefix + name] = StateDictWeight(value, functools.partial(self.decoded, patches=patches))
            elif value is not None:
                destination[prefix + name] = value if keep_vars else value.data

    def convert_weight(self, weight: Any, **kwargs: Any) -> Tensor:
        """The host calls this before it computes with a weight, as when merging this model into another."""
        return as_dense(weight)

    def stored(self) -> Any:
        """The unpatched weight on the file's bytes, wherever the layer is and whatever has replaced its weight."""
        return PackedWeight(self._mapped, LAYOUT, self._stored_as)

    def decoded(self, device: torch.device, patches: LayerPatches | None) -> Tensor:
        """The whole weight as the host would hold it with these patches merged."""
        weight = self.weight if is_packed(self.weight) and self.weight.device == device else self.stored()
        with computing_from(self.files):
            if patches is None:
                return weight.decoded(device, weight.dtype)
            return patches.merge(weight.decoded(device, torch.float32)).to(weight.dtype)

    def attach(self, patches: LayerPatches | None) -> None:
        self.sear_patches = patches
        self.weight_function = [*([] if patches is None else [patches]), *self._wrappers()]

    def _wrappers(self) -> list[Callable[[Tensor], Tensor]]:
        return [function for function in self.weight_function if not isinstance(function, LayerPatches)]

    def pin(self) -> bool:
        """Stream from a page-locked copy: CUDA cannot lock the read-only mapping, and copies from it block the CPU."""
        host = comfy.model_management
        wanted = self._pinned is None and self.weight.device.type == "cpu" and host.MAX_PINNED_MEMORY > 0
        if wanted and host.ensure_pin_budget(self._mapped.nbytes):
            rows = copy_to_own_pages(self._mapped)
            if host.pin_memory(rows):
                self._pinned = self.weight._qdata = rows
        return self._pinned is not None

    def unpin(self) -> bool:
        rows, self._pinned = self._pinned, None
        if rows is not None:
            comfy.model_management.unpin_memory(rows)
            if is_packed(self.weight) and self.weight.data_ptr() == rows.data_ptr():
                self.weight._qdata = self._mapped
        return rows is not None

    def _fetch(self, device: torch.device, bias_dtype: torch.dtype) -> tuple[Any, Tensor | None, Any]:
        """Bring weight and bias to `device`. Pass the result to `uncast_bias_weight` after the last use."""
        # Given any dtype but the weight's own, or any weight function, the host would expand the weight.
        wrappers = self.weight_function
        if wrappers:
            self.weight_function = []
        try:
            fetched: tuple[Any, Tensor | None, Any] = comfy.ops.cast_bias_weight(
                self, dtype=self.weight.dtype, device=device, bias_dtype=bias_dtype, offloadable=True
            )
        finally:
            if wrappers:
                self.weight_function = wrappers
        return fetched

    def _dense(self, weight: Any, dtype: torch.dtype) -> Tensor:
        """The whole weight with patches and then wrappers applied, in the host's order."""
        patches = self.sear_patches
        if patches is None:
            dense = expand(weight, dtype) if is_packed(weight) else weight.to(dtype, copy=True)
        elif is_packed(weight):
            dense = patches.decode(weight, dtype)
        else:
            dense = patches.merge(weight.to(torch.float32, copy=True)).to(dtype)
        for wrapper in self._wrappers():
            dense = wrapper(dense)
        return dense

    def with_weight(self, input: Tensor, use: Callable[[Tensor, Any, Tensor | None], T]) -> T:
        """`use` also takes the weight and the bias, on the input's device. Only a packed weight lacks its patches."""
        own: dict[str, Any] = self._parameters  # quicker than attributes
        weight, bias, device = own["weight"], own["bias"], input.device
        known = at_hand.CURRENT.get()
        if known and (found := known.get(self)) is not None and found.dtype is input.dtype:
            return use(input, found.weight, found.bias)
        # With nothing to fetch or cast, skip the host's asking: it takes longer than a small layer runs.
        uncast = bias is None or (bias.dtype is input.dtype and not self.bias_function)
        if uncast and (bias is None or bias.device == device) and is_packed(weight) and weight._qdata.device == device:
            return use(input, weight, bias)
        weight, bias, lease = self._fetch(device, input.dtype)
        try:
            if not is_packed(weight):
                return use(input, self._dense(weight, input.dtype), bias)
            if known and uncast and self in known:
                known[self] = at_hand.Fetched(input.dtype, weight, bias)
            return use(input, weight, bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, lease)

    def project(self, input: Tensor) -> Tensor:
        """The linear layer with this packed weight, wherever that is. For an embedding, the tied head."""
        if (run := decoded.CURRENT.get()) is not None and (kept := run.find(self, input)) is not None:
            return F.linear(input, kept.weight, kept.bias)
        return self.with_weight(input, self._product)

    def whole_weight(self, input: Tensor, weight: Any, bias: Tensor | None) -> Rows | None:
        """From what `with_weight` gives, what makes the dense weight that `project` would multiply by, if any."""
        if type(weight) is Tensor:
            return weight.__getitem__
        if self.needs_whole_weight():
            merged = functools.cache(functools.partial(self._dense, weight, input.dtype))
            return lambda rows: merged()[rows]
        if not is_bare(weight):
            return None
        call = self.operands(input, weight, bias)._replace(sparse=is_sparse(weight, input))
        return linear.whole_weight(settings_of(weight._params), call)

    def with_whole_weight(self, input: Tensor, use: Callable[[Rows, Tensor | None], T]) -> T | None:
        """`use` takes that maker and the bias. None if this layer's kernel reads the packed bytes."""
        if (run := decoded.CURRENT.get()) is not None and (kept := run.find(self, input)) is not None:
            return use(kept.weight.__getitem__, kept.bias)

        def fetched(input: Tensor, weight: Any, bias: Tensor | None) -> T | None:
            return None if (make := self.whole_weight(input, weight, bias)) is None else use(make, bias)

        return self.with_weight(input, fetched)

    def project_into(self, out: Tensor, input: Tensor) -> None:
        """Both are contiguous rows."""

        def write(rows: Rows, bias: Tensor | None) -> Tensor:
            weight = rows(ALL).t()
            return torch.mm(input, weight, out=out) if bias is None else torch.addmm(bias, input, weight, out=out)

        # With fewer tokens, the op decodes ahead.
        if len(input) <= ahead.ROWS[-1] or self.with_whole_weight(input, write) is None:
            out.copy_(self.project(input))

    def fetched_copy(self, x: Tensor, dense: bool) -> at_hand.Fetched | None:
        """Out of the host's buffers, which its next layer reuses. A weight with plain LoRAs stays packed."""
        if not is_packed(self.weight):
            return None
        weight, bias, lease = self._fetch(x.device, x.dtype)
        try:
            own = None if bias is None else bias.clone()
            if (
                self.needs_whole_weight()
                or not is_packed(weight)
                or (dense and self.sear_patches is None and not is_sparse(weight, x))
            ):
                return at_hand.Fetched(x.dtype, self._dense(weight, x.dtype), own)
            resident = self.weight._qdata.device == x.device
            return at_hand.Fetched(x.dtype, weight if resident else repack(weight, weight._qdata.clone()), own)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, lease)

    def needs_whole_weight(self) -> bool:
        patches = self.sear_patches
        return bool(self.weight_function and self._wrappers()) or (patches is not None and not patches.low_rank)

    def _product(self, input: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        patches = self.sear_patches
        if type(weight) is Tensor:
            return F.linear(input, weight, bias)
        # Most layers have neither, and the call would show in a step that waits for the CPU.
        if (patches is not None or self.weight_function) and self.needs_whole_weight():
            return F.linear(input, self._dense(weight, input.dtype), bias)
        if patches is None:
            return multiply(input, weight, bias)
        return multiply(input, weight, bias, *patches.factors(input.device, input.dtype))

    def operands(self, input: Tensor, weight: Any, bias: Tensor | None) -> Linear:
        """From what `with_weight` gives, the linear op's arguments for the whole of this layer's work."""
        if type(weight) is Tensor:
            return with_dense(input, weight, bias)
        if self.needs_whole_weight() or not is_bare(weight):
            return with_dense(input, self._dense(weight, input.dtype), bias)
        factors = () if self.sear_patches is None else self.sear_patches.factors(input.device, input.dtype)
        return Linear(input, weight._qdata, weight._params.type_name, bias, *factors)


class Operations(comfy.ops.manual_cast):
    class Linear(compat.OwnForward, PackedLayer, comfy.ops.manual_cast.Linear):
        def __init__(
            self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
        ) -> None:
            self._declare((out_features, in_features), bias, dtype)
            self.in_features, self.out_features = in_features, out_features

        def forward_packed(self, input: Tensor, dtype: torch.dtype) -> Tensor:
            y = None if (run := INT8.get()) is None else run.product(self, input)
            return self.project(input) if y is None else y

        def forward_comfy_cast_weights(self, input: Tensor) -> Tensor:
            if self._handle is None:
                return super().forward_comfy_cast_weights(input)
            if torch.compiler.is_compiling():
                return packed_layer(input, self._handle, (*input.shape[:-1], self.out_features), input.dtype)
            return self.project(input) if INT8.get() is None else self.forward_packed(input, input.dtype)

    class Embedding(PackedLayer, comfy.ops.manual_cast.Embedding):
        def __init__(
            self,
            num_embeddings: int,
            embedding_dim: int,
            padding_idx: int | None = None,
            device: Any = None,
            dtype: Any = None,
        ) -> None:
            self._declare((num_embeddings, embedding_dim), False, dtype)
            self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
            self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False

        def _stays_packed(self) -> bool:
            return bool(self.num_embeddings >= MIN_PACKED_TOKENS)

        def forward_comfy_cast_weights(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
            if self._handle is None:
                return super().forward_comfy_cast_weights(input, out_dtype=out_dtype)
            dtype = out_dtype or self.weight.dtype
            if torch.compiler.is_compiling():
                return packed_layer(input, self._handle, (*input.shape, self.embedding_dim), dtype)
            return self.forward_packed(input, dtype)

        def forward_packed(self, input: Tensor, dtype: torch.dtype) -> Tensor:
            weight, bias, lease = self._fetch(input.device, dtype)
            try:
                if not is_packed(weight) or self.needs_whole_weight():
                    return F.embedding(input, self._dense(weight, dtype))
                rows = expand(weight, dtype, input.flatten())
                if self.sear_patches is not None:
                    down, up = self.sear_patches.factors(input.device, dtype)
                    rows.addmm_(up[input.flatten()], down)
                return rows.view(*input.shape, self.embedding_dim)
            finally:
                comfy.ops.uncast_bias_weight(self, weight, bias, lease)

        def host_rows(self, input: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
            """A later host calls this on a table that it has offloaded. Its own decodes all the rows."""
            if self._handle is None:
                return super().host_rows(input, out_dtype=out_dtype)
            if self.weight_function:
                return self.forward_packed(input, out_dtype or self.weight.dtype)
            rows = expand(self.stored(), out_dtype or self.weight.dtype, input.flatten().cpu())
            return rows.to(input.device).view(*input.shape, self.embedding_dim)
