"""Jinja for templates from model files: transformers' dialect, in bounded time and memory.

Jinja's sandbox keeps a template away from Python, but lets it compute without limit. Here the value of every expression
is measured and paid for from one budget. Filters and methods come from lists, and those whose result can be far larger
than their arguments are checked before they run.
"""

import functools
import json
import re
import string
import time
from collections.abc import Callable, ItemsView, Iterable, KeysView, Mapping, ValuesView
from datetime import datetime
from types import GeneratorType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.compiler import CodeGenerator
from jinja2.ext import Extension, loopcontrols
from jinja2.lexer import Token, TokenStream
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError, safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

# Sizes are in characters. The longest template among llama.cpp's examples has 17,000, and 2,500 words and symbols.
MAX_SOURCE = 1 << 16
# These bound the stages of compiling that cannot be interrupted. One of them copies every name at every branch.
MAX_SYMBOLS, MAX_NAMES = 10_000, 500
MAX_VALUE, VALUE_PER_INPUT = 1 << 20, 8
BUDGET, BUDGET_PER_INPUT = 1 << 24, 256
STEP = 128  # what an expression or a turn of a loop costs besides its value
ITEM = 16  # what an item of a list adds to its size
MAX_SECONDS = 2.0  # of processor time
MAX_BITS = 128
MAX_COMPARISONS = 1 << 30

_FILTERS = (
    *("abs", "capitalize", "count", "d", "default", "dictsort", "first", "float", "indent", "int", "items", "join"),
    *("last", "length", "list", "lower", "map", "max", "min", "reject", "rejectattr", "replace", "reverse", "safe"),
    *("select", "selectattr", "sort", "string", "title", "trim", "unique", "upper"),
)
_METHODS = (
    *("capitalize", "changed", "copy", "count", "cycle", "endswith", "find", "get", "index", "isalnum", "isalpha"),
    *("isdigit", "isspace", "items", "join", "keys", "lower", "lstrip", "partition", "removeprefix", "removesuffix"),
    *("replace", "rfind", "rpartition", "rsplit", "rstrip", "split", "splitlines", "startswith", "strip", "title"),
    *("upper", "values"),
)


class Template:
    """Compiling it and all its renderings share one budget, so it serves one prompt."""

    def __init__(self, source: str, input_size: int) -> None:
        """`input_size` is the length of the user's own text, with which the limits grow."""
        if len(source) > MAX_SOURCE:
            raise SecurityError(f"it is longer than {MAX_SOURCE} characters")
        self._budget = _Budget(input_size)
        environment = _Environment(self._budget)
        tree = _Metering().visit(environment.parse(source)).set_environment(environment)
        self._compiled = environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        text = self._compiled.render(variables)
        self._budget.allow(len(text))
        return text


class _Budget:
    def __init__(self, input_size: int) -> None:
        self.largest = MAX_VALUE + VALUE_PER_INPUT * input_size
        self.left = BUDGET + BUDGET_PER_INPUT * input_size
        self.deadline = time.thread_time() + MAX_SECONDS

    def allow(self, size: int) -> None:
        if size > self.largest:
            raise SecurityError("it builds too large a value")

    def size(self, value: Any) -> int:
        """About the length of the value as text, so an item counts as often as it appears."""
        size, pending = 0, [value]
        while pending:
            value = pending.pop()
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | tuple | set | dict | KeysView | ValuesView | ItemsView):
                size += ITEM * len(value)
                pending.extend(value.items() if isinstance(value, dict) else value)
            elif isinstance(value, int) and value.bit_length() > MAX_BITS:
                raise SecurityError("it builds too large a number")
            else:
                size += len(repr(value))
            self.allow(size)
        return size

    def pay(self, value: Any) -> Any:
        self.left -= STEP + self.size(value)
        self.check()
        return value

    def check(self, spare_seconds: float = 0.0) -> None:
        if self.left < 0 or time.thread_time() + spare_seconds > self.deadline:
            raise SecurityError("it does too much work")


class _Metering(NodeTransformer):
    """Passes every expression through the `pay` filter, and adds one to each loop."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = self.generic_visit(node)
        if isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(self.visit(nodes.Const(None)), lineno=node.lineno))
        # Calls and arithmetic pay in the environment's hooks; slices and assignment targets are not values.
        exempt = isinstance(node, nodes.Call | nodes.BinExpr | nodes.Slice | nodes.NSRef)
        if not isinstance(node, nodes.Expr) or exempt or getattr(node, "ctx", "load") != "load":
            return node
        return nodes.Filter(node, "pay", [], [], None, None, lineno=node.lineno)


class _Counting(Extension):
    """Stops the parser at the first symbol too many."""

    def filter_stream(self, stream: TokenStream) -> Iterable[Token]:
        names = set()
        for count, token in enumerate(stream):
            if token.type == "name":
                names.add(token.value)
            if count >= MAX_SYMBOLS or len(names) > MAX_NAMES:
                raise SecurityError(f"it has more than {MAX_SYMBOLS} words and symbols, or {MAX_NAMES} different names")
            yield token


class _TimedGenerator(CodeGenerator):
    """Jinja walks a block once for each block around it, so a short template can take long to compile."""

    environment: "_Environment"

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        self.environment.budget.check(MAX_SECONDS / 2)  # the other half is for Python's compiler, and for rendering
        return super().visit(node, *args, **kwargs)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance variable

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(Namespace):
    """The one mutable value. It never prints its contents, which can grow after it has been measured."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)
    code_generator_class = _TimedGenerator

    def __init__(self, budget: _Budget) -> None:
        extensions = [loopcontrols, _Generation, _Counting]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        self.budget = budget
        self.globals = {"range": safe_range, "dict": dict, "namespace": _Namespace}
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        self._stock = self.filters
        filters: dict[str, Any] = {name: self._stock[name] for name in _FILTERS}
        filters |= {"indent": self._indent, "join": self._join, "replace": self._replace, "trim": self._trim}
        filters["tojson"] = self._tojson
        tests: dict[str, Any] = dict(self.tests)
        tests |= {name: _numeric(tests[name]) for name in ("divisibleby", "even", "odd")}
        self.tests = {name: self._metered(test) for name, test in tests.items()}
        self.filters = {name: self._metered(function) for name, function in filters.items()}
        # Taking the context keeps Jinja from evaluating constants while it compiles.
        self.filters["pay"] = pass_context(lambda _, value: budget.pay(value))

    def _metered(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Filters such as `map` and `select` call other filters and tests with no expression in between."""

        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            self.budget.pay(([arg for arg in args if not isinstance(arg, Context)], kwargs))
            result = function(*args, **kwargs)
            if isinstance(result, GeneratorType):
                return iter(self.budget.pay(list(result)))
            return self.budget.pay(result)

        return metered

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        listed = not callable(value) or attr in _METHODS or isinstance(obj, Namespace)
        return listed and not isinstance(obj, type) and super().is_safe_attribute(obj, attr, value)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self.budget.pay(super().getitem(obj, argument))  # a filter's `attribute` is a path of any length

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, str):
            if function.__name__ == "join":
                return self.budget.pay(self._join(args[0], owner))
            if function.__name__ == "replace":
                return self.budget.pay(self._replace(owner, *args))
            _check_search(owner, args[0] if args else kwargs.get("sep"))
        return self.budget.pay(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for repeated, times in ((left, right), (right, left)):
                if isinstance(repeated, str | list | tuple) and isinstance(times, int):
                    self.budget.allow(self.budget.size(repeated) * times)
        elif operator == "**" and right > MAX_BITS:
            raise SecurityError("it builds too large a number")
        elif operator == "%" and isinstance(left, str) and re.search(r"%[^sd%]", left):
            raise SecurityError("it formats with more than %s and %d")
        return self.budget.pay(super().call_binop(context, operator, left, right))

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        function = super().wrap_str_format(value)
        if function is None:
            return None

        def checked(*args: Any, **kwargs: Any) -> str:
            fields = list(string.Formatter().parse(value.__self__))
            if any(specification for _, _, specification, _ in fields):
                raise SecurityError("it formats with a width or a precision")
            self.budget.allow(len(fields) * self.budget.size((args, kwargs)))
            return function(*args, **kwargs)

        return checked

    def _indent(self, text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
        self.budget.allow((len(text.splitlines()) + 1) * (len(width) if isinstance(width, str) else width))
        return self._stock["indent"](text, width, first, blank)

    def _join(self, items: Iterable[Any], d: Any = "", attribute: str | int | None = None) -> str:
        items = list(items) if attribute is None else [self.getitem(item, attribute) for item in items]
        self.budget.allow(self.budget.size(items) + len(items) * len(str(d)))
        return str(d).join(map(str, items))

    def _replace(self, text: Any, old: Any, new: Any, count: int | None = None) -> str:
        text, old, new = str(text), str(old), str(new)
        _check_search(text, old)
        self.budget.allow(text.count(old) * len(new))
        return text.replace(old, new, -1 if count is None else count)

    def _trim(self, text: Any, chars: str | None = None) -> str:
        _check_search(str(text), chars)
        return self._stock["trim"](text, chars)

    def _tojson(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """Unlike Jinja's own, this leaves HTML and non-ASCII text alone."""
        if indent not in (None, "\t", *range(17)) or self.budget.size(separators) > 4 * ITEM:
            raise SecurityError("it builds too large a value")
        encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
        return "".join(map(self.budget.pay, encoder.iterencode(value)))


def _check_search(text: str, sought: Any) -> None:
    """Searching backwards and stripping can compare every character of one string with every one of the other."""
    if isinstance(sought, str) and len(text) * len(sought) > MAX_COMPARISONS:
        raise SecurityError("it does too much work")


def _numeric(test: Callable[..., bool]) -> Callable[..., bool]:
    """These tests use `%`, which would format a string."""
    return lambda value, *args: test(+value, *args)


def _raise_exception(message: Any) -> NoReturn:
    raise TemplateError(str(message))


def _strftime_now(pattern: str) -> str:
    if len(pattern) > 256:
        raise SecurityError("it builds too large a value")
    return datetime.now().strftime(pattern)
