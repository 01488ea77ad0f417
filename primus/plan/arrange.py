"""The part of settling that is arithmetic alone, so that the planner can try many variations of a run."""

import dataclasses
from typing import Any, TypeVar

from primus.backends import describe_backend
from primus.config.compose import Request
from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.plan.layout import resolve_batch, resolve_layout

T = TypeVar("T")


def changed(value: T, changes: dict[str, Any]) -> T:
    """As `convert.updated`, without its checks: for values of the planner's own, a hundred times faster."""
    for key, new in changes.items():
        name, _, rest = key.partition(".")
        inner = changed(getattr(value, name), {rest: new}) if rest else new
        value = dataclasses.replace(value, **{name: inner})  # type: ignore[type-var]
    return value


def arrange(request: Request, changes: dict[str, Any]) -> RunConfig | None:
    """The request with some keys changed and its layout and batch settled, or None if it would be refused."""
    config = changed(request.config, changes)
    try:
        layout = resolve_layout(config)
        train = resolve_batch(config.train, layout.dp, request.given, layout.pp)
        config = dataclasses.replace(config, parallelism=layout, train=train)
        describe_backend(config).check(config)
    except Refusal:
        return None
    return config
