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
"""Some published templates look through all the turns at each turn."""
_CHARS, _CHARS_PER_CHAR, _BITS = 2**22, 20, 2**16
_STEPS_PER_LOOK = 256
_OF_A_DICT = frozenset(dir(dict))
_verdicts: dict[tuple[type, str], bool] = {}


class Runaway(Refusal):
    """A template goes far beyond what its input could need."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The chat template {cause}. Correct it, or name another with data.chat_template.")


class Program:
    """A compiled template."""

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
        token = _allowance.set(_Allowance(variables))
        try:
            return self._compiled.render(variables)
        finally:
            _allowance.reset(token)


class _Allowance:
    """What one rendering may take. Its input is measured only once the rendering is found to be a large one."""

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
                raise Runaway(f"loops: it had not rendered {turns:,} turns after {extra + _SECONDS:.0f} s")

    def require_room(self, size: int) -> None:
        if size > _CHARS and size > _CHARS + _CHARS_PER_CHAR * self._input_chars:
            raise Runaway("builds a text or a list far longer than the conversation")


_allowance: ContextVar[_Allowance] = ContextVar("allowance")


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    step = _allowance.get().step
    for item in items:
        step()
        yield item


def _measured(value: Any) -> Any:
    if isinstance(value, str | list | tuple) and len(value) > _CHARS:
        _allowance.get().require_room(len(value))
    elif isinstance(value, int) and value.bit_length() > _BITS:
        raise Runaway("computes a number with thousands of digits")
    return value


def _require_small(arguments: Iterable[Any]) -> None:
    """A number may be the width of a text that is about to be built."""
    for each in map(_measured, arguments):
        if isinstance(each, int):
            _allowance.get().require_room(each)


def _require_narrow(pattern: Any, arguments: Iterable[Any]) -> None:
    """A pattern for `%` or `format` has its widths in it, or takes them from its arguments."""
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
        """Does what Jinja does for `message.role`, without first failing to find an attribute: twice as fast."""
        if type(obj) is dict and attribute not in _OF_A_DICT:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's verdict depends only on the type, and takes a dozen checks."""
        if (key := (type(obj), attr)) not in _verdicts:
            _verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return _verdicts[key]

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _allowance.get().step()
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
            raise Runaway("computes a number with thousands of digits")
        for items in (each for each in (left, right) if isinstance(each, str | list | tuple) and numbers):
            _allowance.get().require_room(len(items) * numbers[0])
        return super().call_binop(context, operator, left, right)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        allowance, kept, size = _allowance.get(), [], 0
        for piece in pieces:
            kept.append(piece)
            if (size := size + len(piece)) > _CHARS:
                allowance.require_room(size)
        return "".join(kept)


class _GenerationMarkers(Extension):
    """`{% generation %}` leaves its text as it is. Primus finds the assistant's turns in any template."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.cache
def _environment() -> jinja2.Environment:
    extensions: list[Any] = [_GenerationMarkers, "jinja2.ext.loopcontrols"]
    # Unoptimised, so that nothing is computed as it compiles, outside the limits.
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    environment.filters |= {"timed": _timed, "measured": _measured, "format": _format}
    for name in ("center", "indent", "batch", "slice"):
        environment.filters[name] = _with_small_arguments(environment.filters[name])
    return environment
