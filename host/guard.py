"""Lets no result out of a model whose files have changed under it, or have a hole.

A loaded model reads its weights from the mapped files for as long as it lives. They hang on it as `sear_files`.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import comfy.model_patcher
import torch
from comfy.patcher_extension import WrappersMP

from ..gguf import ModelFileError
from ..gguf.model_file import ModelFile, computing_from, reading
from . import conditioning, names

Files = Sequence[ModelFile[Any]]
_KEY = "sear_files"


class GuardedPatcher(comfy.model_patcher.ModelPatcher):
    """A mixin for the host's patchers. Arguments are forwarded whole, since the host's signatures grow."""

    _mixin: type["GuardedPatcher"]

    @classmethod
    def adopt(cls, patcher: Any) -> Any:
        """Add the mixin to whichever patcher class the host chose."""
        if not isinstance(patcher, cls):
            classes: tuple[type, type] = cls, type(patcher)
            patcher.__class__ = _mixed(*classes)
        return patcher

    def clone(self, *args: Any, **kwargs: Any) -> Any:
        return self._mixin.adopt(super().clone(*args, **kwargs))  # disable_dynamic returns the host's bare class

    def checked(self, convert: Callable[..., Any]) -> Callable[..., Any]:
        """A weight's convert function, for a merge. The host calls it just after it has copied that weight."""
        return functools.partial(_call, self.model.sear_files, convert)

    def partially_load(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with reading(self.model.sear_files):
                return super().partially_load(*args, **kwargs)
        except ModelFileError:
            self.detach()  # the host has taken it off its list, so it could never free it
            raise

    def patch_weight_to_device(self, *args: Any, **kwargs: Any) -> Any:
        # Saving fetches each weight so, as it writes the file.
        with reading(self.model.sear_files if kwargs.get("return_weight") else ()):
            return super().patch_weight_to_device(*args, **kwargs)

    def get_key_patches(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        found: dict[str, Any] = super().get_key_patches(*args, **kwargs)
        for patches in found.values():
            patches[0] = patches[0][0], self.checked(patches[0][1])
        return found

    def model_state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        with computing_from(self.model.sear_files):
            saved = super().model_state_dict_for_saving(*args, **kwargs)
            return {key: value.clone() if _is_mapped(value) else value for key, value in saved.items()}


@functools.cache
def _mixed(mixin: type, host_class: type) -> type:
    return type(f"Sear{host_class.__name__}", (mixin, host_class), {"_mixin": mixin})


def _is_mapped(value: Any) -> bool:
    return type(value) is torch.Tensor and hasattr(value.untyped_storage(), "sear_file")


def _call(files: Files, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with computing_from(files):
        return function(*args, **kwargs)


def watch(patcher: Any, files: Files) -> None:
    patcher.model.sear_files = tuple(files)
    classes = type(GuardedPatcher.adopt(patcher)).__mro__
    host_class = next(each for each in classes if not issubclass(each, GuardedPatcher))
    if files:
        mixins = classes[: classes.index(host_class)]
        members = (member for mixin in mixins for member in vars(mixin).items())
        names.require(files[0].path, host_class, [name for name, value in members if inspect.isfunction(value)])


def watch_sampling(patcher: Any) -> None:
    """The whole run, which loads the model and prepares the prompt with it, and each call, so that it stops early."""
    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, _KEY, _sample)
    patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, _KEY, _apply_model)


def _sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
    guider = executor.class_obj
    model = guider.model_patcher.model
    with computing_from(model.sear_files), conditioning.explained(model.sear_files[0].path, model, guider.conds):
        return executor(*args, **kwargs)


def _apply_model(executor: Any, *args: Any, **kwargs: Any) -> Any:
    # Some packs run a second model with the first one's options.
    return _call(getattr(executor.class_obj, "sear_files", ()), executor, *args, **kwargs)


def watch_encoding(path: str, encoder: Any) -> None:
    """The host has no wrappers for text encoders, and a CLIP's clones share only this model with it."""
    host_class: Any = type(encoder)

    def encode_token_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = _call(self.sear_files, host_class.encode_token_weights, self, *args, **kwargs)
        conditioning.remember(result[0], self)
        return result

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(self.sear_files, host_class.generate, self, *args, **kwargs)

    extend(path, encoder, encode_token_weights, *([generate] if hasattr(encoder, "generate") else []))


def extend(path: str, owner: Any, *methods: Callable[..., Any]) -> None:
    """Gives one object of the host's a subclass with these methods, under the name that the host logs."""
    host_class = type(owner)
    members = {method.__name__: method for method in methods}
    names.require(path, host_class, members)
    owner.__class__ = type(host_class.__name__, (host_class,), {**members, "__module__": host_class.__module__})
