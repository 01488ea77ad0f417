"""Runs a chat template as `transformers` does, within limits on its time and on the size of what it builds."""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.filters import do_format
from jinja2.sandbox import ImmutableSandboxedEnvironment

from primus.errors import Refusal

_SECONDS, _SECONDS_PER_CHAR, _SECONDS_PER_PAIR_OF_TURNS = 1.0, 1e-5, 2e-5
"""The time that one rendering may take.

It grows with the square of the turns, as some published templates' time does.
"""
_CHARS, _CHARS_PER_CHAR, _BITS = 2**22, 20, 2**16
_STEPS_PER_LOOK = 256
_DICT_ATTRIBUTES = frozenset(dir(dict))
_is_safe: dict[tuple[type, str], bool] = {}


class RunawayTemplate(Refusal):
    """The refusal of a template that takes far more time or memory than its input could need."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The chat template {cause}. Correct it, or name another with data.chat_template.")


class Program:
    """A template, compiled so that each of its loops and assignments is checked against the limits."""

    def __init__(self, text: str) -> None:
        tree = _environment().parse(text)
        self.reads = frozenset(each.name for each in tree.find_all(nodes.Name) if each.ctx == "load")
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _through("timed", loop.iter)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _through("measured", assignment.node)
        tree.set_environment(_environment())
        self._compiled = _environment().from_string(tree)

    def run(self, variables: Mapping[str, Any]) -> str:
        token = _budget.set(_Budget(variables))
        try:
            return self._compiled.render(variables)
        finally:
            _budget.reset(token)


class _Budget:
    """The time and the size that one rendering may take.

    The input is measured only once a rendering proves to be large.
    """

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._variables, self._steps, self._began = variables, 0, time.thread_time()

    @functools.cached_property
    def _input_chars(self) -> int:
        return len(repr(self._variables))

    def step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_LOOK == 0 and (extra := time.thread_time() - self._began - _SECONDS) > 0:
            turns = len(self._variables["messages"])
            if extra > self._input_chars * _SECONDS_PER_CHAR + turns**2 * _SECONDS_PER_PAIR_OF_TURNS:
                raise RunawayTemplate(f"loops: it had not rendered {turns:,} turns after {extra + _SECONDS:.0f} s")

    def require_room(self, size: int) -> None:
        if size > _CHARS and size > _CHARS + _CHARS_PER_CHAR * self._input_chars:
            raise RunawayTemplate("builds a text or a list far longer than the conversation")


_budget: ContextVar[_Budget] = ContextVar("budget")


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    """Wraps an expression in one of the sandbox's filters."""
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    step = _budget.get().step
    for item in items:
        step()
        yield item


def _measured(value: Any) -> Any:
    """Returns a value, after refusing it if it is too large."""
    if isinstance(value, str | list | tuple) and len(value) > _CHARS:
        _budget.get().require_room(len(value))
    elif isinstance(value, int) and value.bit_length() > _BITS:
        raise RunawayTemplate("computes a number with thousands of digits")
    return value


def _require_small(arguments: Iterable[Any]) -> None:
    """Refuses a large argument.

    A number counts as a size, since it may be the width of a text that is about to be built.
    """
    for each in map(_measured, arguments):
        if isinstance(each, int):
            _budget.get().require_room(each)


def _require_narrow(pattern: Any, arguments: Iterable[Any]) -> None:
    """Refuses a pattern for `%` or `format` with a huge width, whether in the pattern itself or among its arguments."""
    if isinstance(pattern, str):
        _require_small(int(digits) for digits in re.findall(r"[1-9]\d{6,17}", pattern))
        if re.search(r"\*|:[^{}]{0,20}\{", pattern):
            _require_small(arguments)


def _format(pattern: Any, *arguments: Any, **named: Any) -> str:
    _require_narrow(str(pattern), arguments)
    return do_format(pattern, *arguments, **named)


def _with_small_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*arguments: Any, **named: Any) -> Any:
        _require_small([*arguments, *named.values()])
        return function(*arguments, **named)

    return checked


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Looks up `message.role` as Jinja does, but twice as fast, without first failing to find an attribute."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Caches Jinja's verdict, which depends only on the type and takes a dozen checks."""
        if (key := (type(obj), attr)) not in _is_safe:
            _is_safe[key] = super().is_safe_attribute(obj, attr, value)
        return _is_safe[key]

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _budget.get().step()
        if getattr(function, "__name__", "") in ("center", "ljust", "rjust", "zfill", "generate_lorem_ipsum"):
            _require_small([*arguments, *named.values()])
        if getattr(function, "__name__", "") in ("format", "format_map"):
            pattern = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            _require_narrow(pattern, [*arguments, *named.values()])
        return super().call(context, function, *map(_measured, arguments), **named)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _require_narrow(left, right if isinstance(right, tuple) else [right])
            return left % right
        numbers = [each for each in (left, right) if isinstance(each, int)]
        if operator == "**" and len(numbers) == 2 and left.bit_length() * right > _BITS:
            raise RunawayTemplate("computes a number with thousands of digits")
        for items in (each for each in (left, right) if isinstance(each, str | list | tuple) and numbers):
            _budget.get().require_room(len(items) * numbers[0])
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        budget, kept, size = _budget.get(), [], 0
        for piece in pieces:
            kept.append(piece)
            if (size := size + len(piece)) > _CHARS:
                budget.require_room(size)
        return "".join(kept)


class _GenerationMarkers(Extension):
    """The tag `{% generation %}`, which leaves its text as it is.

    Primus finds the answers in a template without its help.
    """

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def _environment() -> jinja2.Environment:
    extensions: list[Any] = [_GenerationMarkers, "jinja2.ext.loopcontrols"]
    # Jinja's optimiser is off, since it would compute constants while compiling, outside the limits.
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's filter escapes HTML
    environment.filters |= {"timed": _timed, "measured": _measured, "format": _format}
    for name in ("center", "indent", "batch", "slice"):
        environment.filters[name] = _with_small_arguments(environment.filters[name])
    return environment
