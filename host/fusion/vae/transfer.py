"""Moves pixels to and from the GPU through small pinned buffers.

ComfyUI scales, converts and copies a whole clip several times in pageable memory, which can take as long as a fused
VAE runs. The values here are the same, bit for bit, and the host's own encode and decode stay in charge.
"""

import copy
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import comfy.cli_args
import torch
from torch import Tensor

from ... import compat
from ..refusals import is_patch
from ..replacement import Refusal, StandIn
from ..run import current_run
from ..source import is_foreign
from .shuffles import join

PIECE, IN_FLIGHT = 1 << 23, 2  # elements, and pieces
Process = Callable[[Tensor], Tensor]


def _pieces(layout: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching parts of two tensors, cut along the first one's outermost axes."""
    if layout.numel() <= PIECE:
        yield layout, other
        return
    axis = max(range(layout.dim()), key=lambda axis: (layout.shape[axis] > 1, layout.stride(axis)))
    step = max(1, PIECE * layout.shape[axis] // layout.numel())
    for parts in zip(layout.split(step, axis), other.split(step, axis), strict=True):
        yield from _pieces(*parts)


def _staging(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Torch keeps pinned buffers for the next piece."""
    pinned = device.type == "cuda" and not comfy.cli_args.args.disable_pinned_memory
    return torch.empty_like(like, dtype=dtype, device="cpu", pin_memory=pinned)


class _Download:
    """A piece on its way. The CPU's part of the copy comes later, while the GPU works on the next frames."""

    def __init__(self, place: Tensor, piece: Tensor, process: Process | None) -> None:
        if process is not None:  # in place, as the host has it
            process(piece := piece.to(place.dtype, copy=True, memory_format=torch.contiguous_format))
        piece = piece.contiguous()
        self._place, self._staged = place, _staging(piece, piece.dtype, piece.device)
        self._staged.copy_(piece, non_blocking=piece.is_cuda)
        self._arrived = torch.cuda.current_stream(piece.device).record_event() if piece.is_cuda else None

    def finish(self) -> None:
        if self._arrived is not None:
            self._arrived.synchronize()
        self._place.copy_(self._staged)


def _upload(vae: Any, pixels: Tensor) -> Tensor:
    # A model that takes its input in chunks keeps a long clip out of VRAM that way.
    chunked = compat.fills_output(vae.first_stage_model)
    too_large = chunked and 8 * pixels.numel() * vae.vae_dtype.itemsize > vae.patcher.get_free_memory(vae.device)
    if too_large or pixels.device.type != "cpu":
        processed: Tensor = vae.process_input(pixels)
        return processed
    result = torch.empty_like(pixels, dtype=vae.vae_dtype, device=vae.device)
    for piece, place in _pieces(pixels, result):
        place.copy_(vae.process_input(_staging(piece, piece.dtype, vae.device).copy_(piece).to(vae.device)))
    return result


@functools.lru_cache(maxsize=8)
def _elementwise(process: Process) -> bool:
    """Whether pixels can go through it a piece at a time."""
    if is_foreign(process):
        return False
    pixels = torch.linspace(0, 1, 72, device="cpu").view(1, 3, 2, 3, 4)
    try:
        apart = torch.cat([process(value.clone().view(1, 1, 1, 1, 1)).flatten() for value in pixels.flatten()])
        whole = process(pixels.clone())
    except Exception:
        return False
    return whole.shape == pixels.shape and torch.equal(whole.flatten(), apart)


def encode(host_encode: Callable[..., Any], vae: Any, *args: Any, **kwargs: Any) -> Any:
    view = copy.copy(vae)
    if _elementwise(vae.process_input):
        view.process_input = functools.partial(_upload, vae)
    return host_encode(view, *args, **kwargs)


class _Misfit(Exception):
    """Another pack has changed the size of the decoder's output."""

    pixels: Tensor | None = None  # that output, if it was made whole


def fill(destination: Tensor, chunks: Iterable[Tensor], process: Process | None = None) -> Tensor:
    """Downloads consecutive runs of frames."""
    done, pending = 0, deque[_Download]()
    for chunk in chunks:
        frames = destination[:, :, done : done + chunk.shape[2]]
        if frames.shape != chunk.shape:
            raise _Misfit
        done += chunk.shape[2]
        if frames.device.type != "cpu":
            frames.copy_(chunk)
            continue
        frames.zero_()  # takes the page faults while the GPU is still at work
        for place, piece in _pieces(frames, chunk):
            pending.append(_Download(place, piece, process))
            if len(pending) > IN_FLIGHT:
                pending.popleft().finish()
        del chunk, piece
    for download in pending:
        download.finish()
    if done != destination.shape[2]:
        raise _Misfit
    return destination


def collect(chunks: Iterable[Tensor]) -> Tensor:
    """What a model's `decode` returns for these frames. They skip VRAM if the host's output is there to take them."""
    run = current_run()
    output, run.output = run.output, None
    return join(*chunks) if output is None else output(chunks)


def _size_is_known(vae: Any, latent: torch.Size) -> bool:
    if vae.latent_dim == 2:
        return True
    in_time = isinstance(vae.upscale_ratio, tuple) and isinstance(vae.downscale_ratio, tuple) and len(latent) == 5
    return in_time and bool(vae.downscale_ratio[0](vae.upscale_ratio[0](latent[2])) == latent[2])


def _output_shape(vae: Any, latent: torch.Size) -> tuple[int, ...]:
    channels = getattr(vae, "conv_out_channels", vae.output_channels)
    frames = [vae.upscale_ratio[0](latent[2])] if len(latent) == 5 else []
    return (latent[0], channels, *frames, *(size * vae.spacial_compression_decode() for size in latent[-2:]))


def _start(part: Tensor) -> int:
    return part.untyped_storage().data_ptr()


class _Filler:
    """Of the host's output buffer. Where it can, pixels get their final range before they leave the GPU."""

    def __init__(self, vae: Any) -> None:
        self._model, self._process = vae.first_stage_model, vae.process_output
        self._processed: Tensor | None = None  # a part of the buffer, whose pixels need no more

    def decode(self, z: Tensor, output_buffer: Tensor | None = None, **options: Any) -> Any:
        if output_buffer is None:  # the tiled retry
            self._processed = None
            return self._model.decode(z, **options)
        watched = is_patch(self._model, "decode", vars(self._model).get("decode"))  # which must see the raw pixels
        early = output_buffer.device.type == "cpu" and not watched and _elementwise(self._process)
        run, output = current_run(), functools.partial(fill, output_buffer, process=self._process if early else None)
        run.output = output
        try:
            pixels = self._model.decode(z, **options)
        finally:
            run.output = None
        try:
            if pixels is not output_buffer:
                output([pixels])
        except _Misfit as misfit:
            misfit.pixels = pixels
            raise
        self._processed = output_buffer if early else None
        return output_buffer

    def process_output(self, pixels: Tensor) -> Any:
        done = self._processed is not None and _start(self._processed) == _start(pixels)
        return pixels if done else self._process(pixels)


def _decode_after(model: Any, made: list[Tensor], z: Tensor, **options: Any) -> Any:
    """The first batch is made already, and the patch that changed its size is not to see it twice."""
    first = made.pop() if made else None
    return first if first is not None and len(first) == len(z) else model.decode(z, **options)


class _Output(Tensor):
    """The host's buffer or a part of it, for a model that copies its frames there itself."""

    def copy_(self, other: Tensor, non_blocking: bool = False) -> "_Output":
        if other.is_cuda and other.dim() == 5 and other.shape == self.shape:
            fill(self.as_subclass(Tensor), [other])
        else:
            super().copy_(other, non_blocking)
        return self


def _decode_through(model: Any, z: Tensor, output_buffer: Tensor | None = None, **options: Any) -> Any:
    if output_buffer is None:
        return model.decode(z, **options)
    model.decode(z, output_buffer=output_buffer.as_subclass(_Output), **options)
    return output_buffer


def decode(host_decode: Callable[..., Any], vae: Any, samples_in: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Presents the model as one that fills the host's output buffer itself, if the output's size is known ahead."""
    model = vae.first_stage_model
    view = copy.copy(vae)
    if compat.fills_output(model):
        view.first_stage_model = StandIn(model, decode=functools.partial(_decode_through, model))
        return host_decode(view, samples_in, *args, **kwargs)
    if not _size_is_known(vae, samples_in.shape):
        return host_decode(vae, samples_in, *args, **kwargs)
    filler = _Filler(vae)
    view.process_output = filler.process_output
    view.first_stage_model = StandIn(
        model,
        comfy_has_chunked_io=True,
        decode_output_shape=functools.partial(_output_shape, vae),
        decode=filler.decode,
    )
    try:
        return host_decode(view, samples_in, *args, **kwargs)
    except _Misfit as misfit:
        made = [] if misfit.pixels is None else [misfit.pixels]
    vae.sear_notes.add("download", Refusal("has another size than ComfyUI states for this VAE"))
    view.first_stage_model = StandIn(model, decode=functools.partial(_decode_after, model, made))
    return host_decode(view, samples_in, *args, **kwargs)
