"""Prints docs/reference/config.md from the schema: `python -m scripts.config_reference > docs/reference/config.md`."""

import ast
import dataclasses
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from primus.config.convert import format_value
from primus.config.schema import Config

HEADING = """# Config reference

This page lists every key. Set a key on the command line, as in `train.steps=100`, or in a file:
[Configuration](configuration.md) says how. A model, a GPU or a recipe replaces some of these defaults, and
`--cfg job` prints the values that a command would use. Where the default is `null`, the meaning says what Primus does
in its place. The page is generated from [the schema](../../primus/config/schema)."""


def documented(section: Any, prefix: str = "") -> Iterator[tuple[str, str, str]]:
    """Yields each key that has a docstring below its field, with its default and that docstring."""
    (definition,) = ast.parse(inspect.getsource(type(section))).body
    assert isinstance(definition, ast.ClassDef)
    for field, following in itertools.pairwise([*definition.body, None]):
        if not (isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name)):
            continue
        name, value = field.target.id, getattr(section, field.target.id)
        if dataclasses.is_dataclass(value):
            yield from documented(value, f"{prefix}{name}.")
        elif isinstance(following, ast.Expr):
            yield prefix + name, format_value(value), " ".join(ast.literal_eval(following.value).split())


def reference() -> str:
    sections: dict[str, list[str]] = {}
    for key, default, meaning in documented(Config()):
        title = key.partition(".")[0] if "." in key else "The job"
        sections.setdefault(title, []).append(f"| `{key}` | `{default}` | {meaning} |")
    head = "| Key | Default | Meaning |\n|---|---|---|\n"
    return "\n\n".join([HEADING, *(f"## {title}\n\n{head}" + "\n".join(rows) for title, rows in sections.items())])


if __name__ == "__main__":
    print(reference())
