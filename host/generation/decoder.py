"""Sear's decoder on one text encoder: whether it may run, its trial, and a text from it."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from torch import Tensor

from ...dispatch import Settings
from ...dispatch.tuning.selection import summary
from ...fused.token.sample import Sampling
from ...gguf import GGUFFile, ModelFileError
from ...gguf.models.layers import Attention
from ...llm.cache import Cache, cache_bytes
from ...llm.engine import finite
from ...llm.prompt import Embedded, working_bytes
from ...llm.session import Guide, Session
from ...llm.text.ending import Ending
from ...llm.text.schema import Schemas
from ...llm.text.tokenizer import Tokenizer
from ..fusion import refusals, source
from .request import Request
from .weights import EncoderModel

TRIAL_TOKENS = 6
# Of the logits, in float32. Under `fast`, the encoder's own layers may round to 16 bits.
TOLERANCES = {"strict": 2e-3, "fast": 3e-2}


class Decoder:
    def __init__(
        self, transformer: Any, host_class: Any, file: GGUFFile, keys: Mapping[str, str], settings: Settings
    ) -> None:
        self._owner, self._host_class, self._settings = weakref.ref(transformer), host_class, settings
        self._trials: dict[source.Source, str | None] = {}
        modules, config = dict(transformer.named_modules()), transformer.model.config
        layers = {name: modules.get(key.removesuffix(".weight")) for name, key in keys.items()}
        try:
            self._model, self._lack = EncoderModel(file, layers), None
        except ModelFileError:
            self._lack = "Sear Load Language Model would not take this file"
            return
        self._model.suppress(getattr(config, "suppress_tokens", ()))
        whole = getattr(config, "vision_bidirectional", False)  # as the host has it, in every layer or in none
        specs = (
            dataclasses.replace(each, mixer=dataclasses.replace(each.mixer, whole_images=whole))
            if isinstance(each.mixer, Attention)
            else each
            for each in self._model.config.layers
        )
        self._model.replace_layers(tuple(specs))

    @property
    def _transformer(self) -> Any:
        return self._owner()

    def _source(self) -> source.Source:
        network = self._transformer.model
        return source.read(self._host_class, "generate", frozenset(map(type, network.modules())))

    def obstacle(self, patcher: Any) -> str | None:
        if self._lack:
            return self._lack
        transformer, table = self._transformer, self._transformer.model.embed_tokens
        own = vars(transformer)
        if (
            any(refusals.is_patch(transformer, name, own.get(name)) for name in ("sample_token", "init_kv_cache"))
            or own.get("logits") is not transformer.sear_logits
            or len(table._forward_pre_hooks) > transformer.sear_table_hooks
            or any(refusals.is_touched(each, pre_hooks=each is not table) for each in transformer.model.modules())
            or self._source().replaced
        ):
            return refusals.PATCHED
        prefix = next(f"{name}." for name, module in patcher.model.named_modules() if module is transformer.model)
        hooked = patcher.get_combined_hook_patches(patcher.forced_hooks)
        for key in (*patcher.patches, *patcher.weight_wrapper_patches, *hooked):
            path, _, name = key.rpartition(".")
            if key.startswith(prefix) and not (
                name == "weight" and self._model.takes_patches_of(patcher.model.get_submodule(path))
            ):
                return f"{key.removeprefix(prefix)} has a patch that is no plain LoRA on a large layer"
        return None

    def refusal(self, patcher: Any, asked: Request) -> str | None:
        if len(asked.prompt.rows) + asked.most > self._model.config.context:
            return "the prompt and max_length are longer than the model's context"
        if asked.dtype not in (torch.float32, torch.bfloat16):
            return f"it is asked for {asked.dtype}"
        if (code := self._source()) not in self._trials:
            try:
                self._trials[code] = self._trial(patcher, asked.prompt)
            except Exception as error:
                host = comfy.model_management
                if host.is_oom(error) or isinstance(error, host.InterruptProcessingException | ModelFileError):
                    raise
                self._trials[code] = f"Sear's decoder could not be tried ({summary(error)})"
        return self._trials[code]

    def _trial(self, patcher: Any, prompt: Embedded) -> str | None:
        """The logits after a short prompt and after one more token, beside those of the host's loop."""
        transformer, ids = self._transformer, [min(at, self._model.config.vocabulary - 1) for at in range(TRIAL_TOKENS)]
        on_card = torch.tensor([ids], device=prompt.rows.device)
        short = Embedded(transformer.model.embed_tokens(on_card, out_dtype=torch.float32)[0], ids)
        ours: list[tuple[int, Tensor]] = []
        asked = Request(short, 2, Sampling(), 0, (), (), torch.float32)
        with self._started(patcher, asked, self._settings._replace(precision="strict")) as session:
            ours += ((token, session.logits.clone()) for token in self._tokens(session, asked))
        errors: list[float] = []

        def compared(logits: Tensor, *_: Any, **__: Any) -> Tensor:
            (token, own), expected = ours[len(errors)], logits.flatten()
            allowed = expected > -1e29
            error = (own - expected)[allowed].norm() / expected[allowed].norm() if own.shape == expected.shape else 1
            errors.append(float(error))
            return on_card.new_full((1, 1), token)

        more = {"initial_input_ids": on_card} if self._model.side_table else {}
        vars(transformer)["sample_token"] = compared
        try:
            self._host_class.generate(
                transformer, short.rows[None], False, 2, stop_tokens=[], execution_dtype=torch.float32, **more
            )
        finally:
            del vars(transformer)["sample_token"]
        agree = len(errors) == len(ours) and all(error <= TOLERANCES[self._settings.precision] for error in errors)
        return None if agree else "ComfyUI computes something else for this model than Sear's decoder"

    @contextlib.contextmanager
    def _started(self, patcher: Any, asked: Request, settings: Settings) -> Iterator[Session]:
        """The session lasts for one text, since the weights may move after it."""
        model, host, length = self._model, comfy.model_management, len(asked.prompt.rows)
        passing = working_bytes(model, length, asked.dtype)
        lasting = cache_bytes(model.config, length + asked.most, asked.dtype) + model.own_bytes + model.lora_bytes
        host.load_models_gpu([patcher], memory_required=passing + lasting)
        cache = Cache(model.config, length + asked.most, asked.dtype, patcher.load_device)
        with torch.inference_mode(), model.on_the_card(patcher, self._transformer.model, passing):
            session, cancel = Session(model, cache, settings, "auto"), host.throw_exception_if_processing_interrupted
            try:
                session.start_embedded(asked.prompt, asked.sampling, asked.seed, asked.seen, cancel)
                yield session
            finally:
                session.close()

    def _tokens(self, session: Session, asked: Request, guide: Guide | None = None) -> Iterator[int]:
        cancel = comfy.model_management.throw_exception_if_processing_interrupted
        return finite(session.following(asked.most, guide), self._model.file.path, cancel)

    @functools.cached_property
    def _schemas(self) -> tuple[Tokenizer, Schemas]:
        return (tokenizer := Tokenizer(self._model.file)), Schemas(tokenizer, self._model.config.vocabulary)

    def ending_for(self, schema: str) -> Ending:
        """By the file's tokenizer, since some of ComfyUI's tidy the text that they decode."""
        tokenizer, schemas = self._schemas
        return Ending(tokenizer.decode, guide=schemas.guide(schema))

    def generate(self, patcher: Any, asked: Request, ending: Ending | None) -> tuple[list[int], str | None]:
        """The tokens, with the one that stopped them, and why they were not replayed as a CUDA graph."""
        progress, generated, guide = comfy.utils.ProgressBar(asked.most), [], ending.guide if ending else None
        with self._started(patcher, asked, self._settings) as session:
            for token in self._tokens(session, asked, guide):
                generated.append(token)
                progress.update(1)
                if (token in asked.stops and not guide) or (ending and ending.is_reached(generated)):
                    break
            return generated, session.obstacle
