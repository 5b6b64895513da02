"""Makes Triton's interpreter faster by not repeating its bookkeeping. Every value is still computed by its own code.

`install()` replaces private functions, so it does nothing on a version of Triton that is not in VERSIONS, or with
SEAR_PLAIN_INTERPRETER=1. Run as a script, this is `python -m MODULE ARGUMENTS` with the faster interpreter.
"""

import dataclasses
import functools
import os
import runpy
import sys

VERSIONS = ("3.8.",)


def patch_the_language_once_per_launch(interpreter, tl):
    """Each nested call patches the modules that its function can see, although they stay patched for the launch."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    @functools.cache
    def visible(function):
        return tuple(value for value in function.__globals__.values() if value is tl or value is tl.core)

    def patch_once(function):
        if visible(function) in patched:
            return None  # only a launch uses the result, and it comes first
        patched.add(visible(function))
        return patch(function)

    def launch_afresh(self, *args, **kwargs):
        try:
            patched.clear()
            return launch(self, *args, **kwargs)
        finally:
            patched.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def skip_unread_overflow_checks(interpreter):
    """Their results go to `device_assert`, which ignores them unless `debug` is set."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def remember_types(interpreter, tl):
    """Types never change, so each block type is made once, and what follows from one is kept on it."""
    numpy_type, make_block, make_tensor = interpreter._get_np_dtype, tl.block_type.__init__, tl.tensor.__init__
    with_element, numpy_types, blocks = tl.block_type.with_element_ty, {}, {}

    def get_numpy_type(kind):
        if kind.name not in numpy_types:
            numpy_types[kind.name] = numpy_type(kind)
        return numpy_types[kind.name]

    def init_block(self, element, shape):
        sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
        if type(shape) not in (list, tl.tuple) or set(map(type, sizes)) != {int}:
            return make_block(self, element, shape)
        key = (element.name, *sizes)
        if key not in blocks:
            make_block(self, element, shape)
            blocks[key] = vars(self)
        self.__dict__ = blocks[key]

    def with_element_ty(self, element):
        known = vars(self).setdefault("_with_element", {})
        if element.name not in known:
            known[element.name] = with_element(self, element)
        return known[element.name]

    def init_tensor(self, handle, kind):
        try:
            self.__dict__ = kind._tensor_fields.copy()
        except AttributeError:
            make_tensor(self, None, kind)
            kind._tensor_fields = vars(self).copy()
        self.handle = handle

    interpreter._get_np_dtype, tl.tensor.__init__ = get_numpy_type, init_tensor
    tl.block_type.__init__, tl.block_type.with_element_ty = init_block, with_element_ty


@functools.cache
def install():
    """Returns whether it changed anything."""
    if os.environ.get("TRITON_INTERPRET") != "1" or os.environ.get("SEAR_PLAIN_INTERPRETER") == "1":
        return False
    try:
        import triton
    except ImportError:
        return False
    if not triton.__version__.startswith(VERSIONS):
        return False
    import triton.language as tl
    from triton.runtime import interpreter

    patch_the_language_once_per_launch(interpreter, tl)
    skip_unread_overflow_checks(interpreter)
    remember_types(interpreter, tl)
    return True


if __name__ == "__main__":
    install()
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
