"""The base class of loaders, and the parts that loaders share."""

from typing import Any


def __getattr__(name: str) -> "Any":  # the former place of these names, until their callers have moved
    import importlib

    for module in (
        [
            "loaders.identity",
            "loaders.prefetch",
            "loaders.consumption",
            "loaders.base",
            "loaders.batching",
            "loaders.indexed",
        ]
        if name[0] != "_"
        and name not in ("base", "examples", "prompts", "hints", "forms", "columns", "normalise", "values")
        else ()
    ):
        if hasattr(
            found := importlib.import_module(f"primus.data.{module}"),
            name := name.replace("stated_prompts", "given_prompts"),
        ):
            return getattr(found, name)
    raise AttributeError(name)
