"""What ComfyUI asks of an encoder's `generate`, in the decoder's terms."""

import inspect
import itertools
import random
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor

from ...fused.token.sample import Sampling
from ...llm.images import Image
from ...llm.prompt import Embedded
from ..load import keywords

_PENALTIES = "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty"
_READ = (
    *_PENALTIES, "self", "embeds", "do_sample", "max_length", "seed", "stop_tokens", "initial_tokens",
    "execution_dtype", "initial_input_ids", "position_ids", "deepstack_embeds", "visual_pos_masks", "embeds_info",
)  # fmt: skip


class Request(NamedTuple):
    prompt: Embedded
    most: int
    sampling: Sampling
    seed: int
    stops: Collection[int]
    seen: Collection[int]  # the tokens that the penalties apply to from the start
    dtype: torch.dtype


def read(generate: Callable[..., Any], transformer: Any, *args: Any, **kwargs: Any) -> Request | str:
    """Or why it is not the decoder's to answer."""
    bound = inspect.signature(generate).bind(transformer, *args, **kwargs)
    if unknown := keywords.given(bound.arguments, (*_READ, *keywords.HARMLESS)):
        return f"it is called with {unknown[0]}, which Sear does not know"
    bound.apply_defaults()
    given: dict[str, Any] = dict.fromkeys(_READ) | bound.arguments
    config = transformer.model.config
    embeds, ids, places = given["embeds"], given["initial_input_ids"], given["position_ids"]
    if not isinstance(embeds, Tensor) or embeds.shape[:-2] not in ((), (1,)) or not embeds.numel():
        return "it is not given one prompt"
    rows, sampling = embeds.flatten(0, -2), Sampling()
    if given["do_sample"] and given["temperature"]:
        sampling = Sampling(*(given[name] or 0 for name in _PENALTIES))
    half = comfy.model_management.should_use_bf16(rows.device)
    prompt = Embedded(
        rows,
        [0] * len(rows) if ids is None else ids.flatten().tolist(),
        list(_images(rows, given, getattr(config, "vision_bidirectional", False))),
        None if places is None else places.cpu().expand(3, -1).T,
    )
    return Request(
        prompt,
        given["max_length"],
        sampling,
        random.SystemRandom().getrandbits(64) if given["seed"] is None else given["seed"],
        config.stop_tokens if given["stop_tokens"] is None else given["stop_tokens"],
        given["initial_tokens"] or (),
        given["execution_dtype"] or (torch.bfloat16 if half else torch.float32),
    )


def _images(rows: Tensor, given: dict[str, Any], seen_whole: bool) -> Iterator[Image]:
    """Those that take more than their rows: features for the first layers, or attention both ways."""
    if given["deepstack_embeds"] is not None:
        start = used = 0
        for is_image, run in itertools.groupby(given["visual_pos_masks"].flatten().tolist()):
            count = len(list(run))
            if is_image:
                deep = tuple(each[used : used + count] for each in given["deepstack_embeds"])
                yield Image(rows[start : start + count], deep=deep, start=start)
            start, used = start + count, used + count * is_image
    for info in (given["embeds_info"] or ()) if seen_whole else ():
        if info.get("type") == "image":
            yield Image(rows[info["index"] : info["index"] + info["size"]], start=info["index"])
