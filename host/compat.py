"""Every probe of what this ComfyUI has. Versions are named for the reader alone: forks and nightlies mix features."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import comfy.memory_management
import comfy.model_management
import comfy.model_prefetch
import comfy_aimdo.model_vbar
import torch
from torch import Tensor

_thread = threading.local()
PINNED_BYTES = ContextVar("sear_pinned", default=0)  # that `pages_pinned` keeps dynamic VRAM from evicting
_PAGING_GAP = 4096  # more than dynamic VRAM leaves between two layers, and less than a layer
# Qwen2.5's class generates, but its config has none (0.30 to 0.33 at least).
_STOP_TOKENS = {"qwen2": [151643, 151645]}


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """Pauses the allocation recorder ("Comfy compiler", after 0.33), for which one failed allocation ends the prompt.

    The host's pause does not count how often it was entered, so only the outermost of ours uses it.
    """
    pause = getattr(comfy.model_prefetch, "pause_malloc_graph", None)
    if pause is None or getattr(_thread, "paused", False):
        yield
        return
    _thread.paused = True
    try:
        with pause(sync=True):
            yield
    finally:
        _thread.paused = False


def attention_choice(block: Any) -> dict[str, Any]:
    """The keyword for the attention that a checkpoint has chosen for this block (after 0.33)."""
    choice = getattr(block, "comfy_attention", None)
    return {} if choice is None else {"preferred_attention": choice}


def handed_over(host: ModuleType, *tensors: Tensor) -> list[Any]:
    """q, k and v as the blocks of `host` pass them. From 0.33, some let the attention free each once it is done."""
    container = getattr(host, "AttentionTensorContainer", None)
    return [tensor if container is None else container(tensor) for tensor in tensors]


def ltx2_normalises_video_once(host: ModuleType) -> bool:
    """Then a block's sound attends to the video from before the video attended to it. From 0.33, to that after."""
    return "vx_norm3" in inspect.unwrap(host.BasicAVTransformerBlock.forward).__code__.co_varnames


def attention_functions(names: Iterable[str]) -> dict[str, Callable[..., Any]]:
    """Those of them that exist."""
    host = sys.modules["comfy.ldm.modules.attention"]
    return {name: getattr(host, name) for name in names if hasattr(host, name)}


def chooses_attention(model: torch.nn.Module) -> bool:
    """Whether the checkpoint has chosen one for any block (after 0.33)."""
    choices = (module._modules.get("comfy_attention") for module in model.modules())
    return any(getattr(choice, "function", None) is not None for choice in choices)


def attention_frees_inputs() -> bool:
    """Whether the host's attention drops q, k and v once it has quantised them (from 0.33). An override cannot."""
    function = sys.modules["comfy.ldm.modules.attention"].optimized_attention
    return getattr(function, "container_function", None) is not None


def with_containers_of(theirs: Callable[..., Any], override: Any) -> Any:
    """An override that takes over q, k and v has a second function for that (from 0.33), which must stay in use."""
    if hasattr(theirs, "container_function"):
        override.container_function = theirs.container_function
    return override


def runs_in_chunks(host: ModuleType, x: Tensor, options: dict[str, Any], ranges: Any) -> bool:
    """Whether Flux's blocks take this stream a part at a time to save memory (after 0.33)."""
    return hasattr(host, "chunk_tokens") and bool(host.chunk_tokens(x, options, ranges))


def fills_output(model: Any) -> bool:
    """Whether a VAE takes its pixels, and gives them, a chunk at a time: LTX's, and from 0.33 H3's."""
    return bool(getattr(model, "comfy_has_chunked_io", False))


def take_model_state(keywords: dict[str, Any]) -> Any:
    """Takes out the conversation that Generate Text passes (after 0.33). The input has had two names."""
    states = [keywords.pop(name, None) for name in ("model_state", "state")]
    return next((state for state in states if state is not None), None)


def state_contents(state: Any) -> tuple[Any, Any]:
    """A model state's metadata and tensors (after 0.33). Some versions have the latter only in a file."""
    return getattr(state, "metadata", None), getattr(state, "tensors", None)


class OwnForward:
    """For a linear layer that the host must call. After 0.33 it may else multiply by the weight, and lose a LoRA."""

    comfy_force_forward = True
    _full_precision_mm = True  # which `CombinedLinear` reads from each member that has a quantised weight


def may_read_directly() -> bool:
    """Without an offload stream, dynamic VRAM's read stops at its buffer, and the GPU runs on what that held (0.30)."""
    return not (comfy.memory_management.aimdo_enabled and comfy.model_management.NUM_STREAMS == 0)


def has_cuda_graphs(device: torch.device) -> bool:
    """From 0.33, a flag turns them off. Without an offload stream, nothing shows that a weight was streamed."""
    allowed = not getattr(comfy.model_management.args, "disable_cuda_graphs", False) and may_read_directly()
    return allowed and device.type == "cuda" and torch.version.hip is None


def reserved_bytes() -> float:
    """What the user's flags keep free on the card. Only some versions have the second."""
    host = comfy.model_management
    return float(host.extra_reserved_memory() + getattr(host.args, "vram_headroom", 0) * 2**30)


def paged(modules: Iterable[Any]) -> list[Any]:
    """Those that have a place in dynamic VRAM, in the order of their addresses."""
    return sorted((module for module in modules if hasattr(module, "_v")), key=lambda module: module._v[1])


def paged_bytes(modules: Sequence[Any], last: Any) -> int:
    """Of modules in `paged`'s order, up to and including this one."""
    return int(sum(last._v[1:]) - modules[0]._v[1])


def paged_within(modules: Sequence[Any], nbytes: float) -> list[Any]:
    """Of modules in `paged`'s order, those in so many bytes at the start. Dynamic VRAM evicts from the end."""
    return [module for module in modules if paged_bytes(modules, module) <= nbytes]


def was_paged_in(module: Any) -> bool:
    """On its last call. It may have been evicted since."""
    return getattr(module, "_v_signature", None) is not None


def is_streamed(layer: Any, device: torch.device, first_call: bool) -> bool:
    """Dynamic VRAM loads a layer as it is first called, so until then that is not known."""
    if layer.weight.device == device:
        return False
    return not (first_call or was_paged_in(layer)) if hasattr(layer, "_v") else True


@contextlib.contextmanager
def pages_pinned(modules: Sequence[Any]) -> Iterator[Any]:
    """Of modules in `paged`'s order. Gives a value that changes when any page is replaced, or None if one is gone."""
    ranges: list[list[Any]] = []
    for space, start, size in (module._v for module in modules):
        if ranges and ranges[-1][0] is space and start - sum(ranges[-1][1:]) < _PAGING_GAP:
            ranges[-1][2] = start + size - ranges[-1][1]
        else:
            ranges.append([space, start, size])
    with contextlib.ExitStack() as stack:
        pages: list[tuple[Any, ...]] = []
        for place in ranges:
            if (signature := comfy_aimdo.model_vbar.vbar_fault(place)) is None:
                break
            stack.callback(comfy_aimdo.model_vbar.vbar_unpin, place)
            pages.append((*place[1:], bytes(signature)))
        stack.callback(PINNED_BYTES.reset, PINNED_BYTES.set(sum(size for _, size, _ in pages)))
        yield pages if len(pages) == len(ranges) else None


def name_source(tensors: Mapping[str, Tensor], path: str) -> None:
    """After 0.33, dynamic VRAM streams a model from a fast disk, without pinning it, if its tensors name their file."""
    annotate = getattr(sys.modules.get("comfy.storage"), "annotate_state_dict", None)
    if annotate is not None and may_read_directly():
        annotate(tensors, path)


def has_ltx_2_5() -> bool:
    """From 0.32, LTX's encoder may be a Gemma 4."""
    return hasattr(sys.modules.get("comfy.text_encoders.lt"), "ltxav_gemma4_tokenizer")


def has_qwen_image_2_1() -> bool:
    """From 0.37. It shares its type with the first Qwen-Image, and reads Qwen3-VL 8B."""
    return "comfy.text_encoders.qwen_image21" in sys.modules


def clip_type(name: str) -> Any:
    """As in Load CLIP, whose list has types that the enum lacks (all versions)."""
    import comfy.sd

    return getattr(comfy.sd.CLIPType, name.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)


def supply_stop_tokens(config: Any, family: str) -> None:
    if family in _STOP_TOKENS and not hasattr(config, "stop_tokens"):
        config.stop_tokens = _STOP_TOKENS[family]


def embedding_scale(layer: Any) -> float:
    """Gemma's embedding keeps its factor only in a closure (all versions)."""
    scale: float = inspect.getclosurevars(type(layer).forward).nonlocals["scale"]
    return scale


@contextlib.contextmanager
def mistral_mended(build: Callable[[Tensor], Any]) -> Iterator[None]:
    """0.30 reads Mistral's tokenizer through a class whose arguments transformers 5 has changed. `build` stands in."""
    import comfy.text_encoders.flux

    host = comfy.text_encoders.flux
    original: Any = getattr(host, "load_mistral_tokenizer", None)

    def either(data: Tensor) -> Any:
        return {"tokenizer_object": build(data), "legacy": False} if _is_broken(original) else original(data)

    with contextlib.ExitStack() as stack:
        if original is not None:
            host.load_mistral_tokenizer = either
            stack.callback(setattr, host, "load_mistral_tokenizer", original)
        yield


def _is_broken(read: Callable[[Tensor], Any]) -> bool:
    """Tried without tokens, because the host parses them all before it fails."""
    empty = b'{"config": {"default_vocab_size": 0}, "vocab": [], "special_tokens": []}'
    try:
        read(torch.frombuffer(bytearray(empty), dtype=torch.uint8))
    except Exception as error:
        return isinstance(error, (TypeError, ImportError))
    return False


# In all versions, the host sets these only on some objects, or only for a while.


def built_dtype(module: Any, name: str) -> torch.dtype | None:
    """That of a parameter before dynamic VRAM assigned the file's tensor to it."""
    return getattr(module, f"{name}_comfy_model_dtype", None)


def is_resident(layer: Any) -> bool:
    return getattr(layer, "comfy_patched_weights", False)


def cast_dtype(patcher: Any) -> torch.dtype | None:
    """What a model computes in, where that is not its weights' dtype."""
    dtype: torch.dtype | None = getattr(patcher.model, "manual_cast_dtype", None)
    return patcher.object_patches.get("manual_cast_dtype", dtype)


def assigns_weights(encoder: Any) -> bool:
    """Instead of copying them, as under dynamic VRAM."""
    return getattr(encoder, "can_assign_sd", False)


def casts_weights(module: Any) -> bool:
    """Whether this is one of the host's layers, which can."""
    return hasattr(module, "comfy_cast_weights")


def awaited_shape(module: Any) -> tuple[int, ...] | None:
    """Of the matrix of a lazy or quantised linear layer, which has no weight until it is loaded."""
    if not (casts_weights(module) and hasattr(module, "in_features")):
        return None
    return getattr(module, "_orig_shape", (module.out_features, module.in_features))


def is_training() -> bool:
    """Whether the run is Train LoRA's."""
    return getattr(comfy.model_management, "in_training", False)


def has_lazy_inputs(node: Any) -> bool:
    """Whether a node's class may leave some inputs uncomputed. Every V3 node inherits a method that asks for all."""
    method = getattr(node, "check_lazy_status", None)
    return method is not None and not getattr(method, "__module__", "").startswith("comfy_api.")


def running_server() -> Any:
    """None in a script that only imports ComfyUI."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def loading_pack() -> str:
    """The folder in custom_nodes that the host is loading. It tells a pack nothing, but has just listed it."""
    import nodes

    return str(next(reversed(nodes.LOADED_MODULE_DIRS)))
