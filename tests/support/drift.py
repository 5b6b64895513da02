"""A later ComfyUI, made from this one's source: each function here edits the text of one of its functions."""

import ast
import inspect
import itertools
import linecache
import sys
import textwrap
from pathlib import Path

from comfy_sear.host.fusion import refusals
from comfy_sear.host.fusion.dit import blocks

_versions = itertools.count()
# Differs along the last two axes, so that no norm undoes it. A call of the tests' own would be another pack's code.
NUDGE = """(lambda v, t=__import__('torch'):
    v * (1 + {} * t.arange(v.shape[-2:].numel(), device=v.device).view(v.shape[-2:]).mul(2.4).sin()).to(v.dtype)
    if t.is_tensor(v) and v.is_floating_point() else v)"""


def text_of(function):
    return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))


def rewrite(monkeypatch, function, edit):
    """Puts the edited function wherever ComfyUI has this one, as code from a file of ComfyUI's."""
    owner, _, name = function.__qualname__.rpartition(".")
    text = edit(text_of(function)).replace("super()", f"super({owner}, self)") + "\n"
    file = str(Path(function.__code__.co_filename).with_name(f"later_{next(_versions)}.py"))
    monkeypatch.setitem(linecache.cache, file, (len(text), None, text.splitlines(keepends=True), file))
    made = {}
    exec(compile(text, file, "exec"), function.__globals__, made)
    made[name].__qualname__ = function.__qualname__
    modules = [module for key, module in sys.modules.items() if key.startswith("comfy.ldm")]
    for place in [function.__globals__[owner]] if owner else [m for m in modules if vars(m).get(name) is function]:
        monkeypatch.setattr(place, name, made[name])
    return made[name]


def replaced(old, new):
    def edit(text):
        assert old in text
        return text.replace(old, new)

    return edit


def _statements(tree):
    kinds = (ast.Assign, ast.AugAssign, ast.Return)
    found = [node for node in ast.walk(tree) if isinstance(node, kinds) and node.value is not None]
    return sorted(found, key=lambda node: node.lineno)


def nudges(function, size=0.03, last=False):
    """For each assignment and return, or only the last, an edit that changes its value a little if it is a tensor."""

    def nudged(index):
        def edit(text):
            tree = ast.parse(text)
            statement = _statements(tree)[index]
            statement.value = ast.Call(ast.parse(NUDGE.format(size), mode="eval").body, [statement.value], [])
            return ast.unparse(tree)

        return edit

    return [nudged(index) for index in range(len(_statements(ast.parse(text_of(function)))))][-1 if last else 0 :]


def prefixed(code="pass", parameter=None):
    """Runs `code` first, where `{x}` is the first argument. `parameter` is added with a default of None."""

    def edit(text):
        tree = ast.parse(text)
        (function,) = tree.body
        first = function.args.args[:2][-1]
        lines = code.format(x=first.arg)
        if first.annotation and ast.unparse(first.annotation).startswith("Tuple"):  # LTX 2's video and sound
            lines = f"_video, _sound = {first.arg}\n{code.format(x='_video')}\n{first.arg} = _video, _sound"
        if function.args.kwarg and "transformer_options" not in [each.arg for each in function.args.args]:
            lines = lines.replace("transformer_options", f"{function.args.kwarg.arg}['transformer_options']")
        function.body[:0] = ast.parse(lines).body
        if parameter:
            function.args.args.append(ast.arg(parameter))
            function.args.defaults.append(ast.Constant(None))
        return ast.unparse(tree)

    return edit


def replacements(patcher):
    """One for each class and method, with its block."""
    found, patches = {}, patcher.object_patches
    listed = patches[blocks.KEY].replacements if blocks.KEY in patches else [p.replacement for p in patches.values()]
    for replacement in listed:
        block = patcher.model.get_submodule(replacement.path)
        found.setdefault((replacement.expected, replacement.method), (block, replacement))
    return list(found.values())


def mirrored(block, replacement):
    """The host's functions whose work the replacement does."""
    source = refusals.survey(block, replacement).mirrored
    functions = {value for _, _, value in source.bindings if inspect.isfunction(value)}
    named = {f"{each.__module__.removeprefix('comfy.ldm.')}.{each.__qualname__}": each for each in functions}
    return [named[name] for name in sorted(source.digests) if name in named]


def as_if_restarted(patcher):
    """The host's unpatching leaves each class's method bound on the instance, where a later edit would not reach it."""
    patcher.unpatch_model(unpatch_weights=False)
    for module in patcher.model.modules():
        for name in [name for name, value in vars(module).items() if getattr(value, "__self__", None) is module]:
            delattr(module, name)
