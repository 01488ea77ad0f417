"""Refuses a URL where a path on this machine is meant. Taken as a path, `s3://bucket` would be a folder named `s3:`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from primus.errors import Refusal

_SCHEME = re.compile(r"(?:\w+::)*([A-Za-z][A-Za-z0-9+.-]+):/(/)?")
_PATHS = (
    *("model", "model.hf.source", "model.video.encoders", "checkpoint.init_from", "branch.parent", "run.dir"),
    *("data.cache_dir", "data.tokenizer", "data.chat_template", "generate.prompts", "generate.image"),
    *("collectives.tests_dir", "launcher.python", "container.archive", "container.mounts"),
)
_OF_DATA = ("data.path", "data.eval_path")
_READ_FILES = ("text", "tokens", "hub", "chat", "preference", "video")
"""The data sources that read `data.path` from a file system. A plug-in's source may take URLs."""
_CACHE_VARIABLE = re.compile(r"(hw\.)?env\.(HF_(HOME|\w+_CACHE)|XDG_CACHE_HOME|TMPDIR|\w+_CACHE_DIR)")


def refuse_urls(flat: Mapping[str, Any]) -> None:
    paths = (*_PATHS, *(_OF_DATA if flat.get("data.kind") in _READ_FILES else ()))
    for key in [key for key in flat if key in paths or _CACHE_VARIABLE.fullmatch(key)]:
        for each in flat[key] if isinstance(flat[key], list | tuple) else [flat[key]]:
            if problem := url_problem(str(each)):
                raise Refusal(f"{key}: {problem}.")


def url_problem(path: str | os.PathLike[str]) -> str | None:
    """Returns the cause and the way out if the path is a URL, or None.

    The text does not quote the URL, which may hold a secret. In a `Path`, `://` has already become `:/`.
    """
    found = _SCHEME.match(os.fspath(path))
    if not found or (isinstance(path, str) and not found[2]):
        return None
    if found[1] == "file":
        return "a file:// URL is not supported. Give the path itself"
    if found[1] == "hf":
        return "an hf:// URL is not supported. Give a folder, or a name on the Hugging Face Hub such as owner/name"
    kind = "a web address" if found[1] in ("http", "https", "ftp") else "object storage"
    return (
        f"{found[1]}:// is {kind}, which is not supported. "
        "Give a path on a file system, and copy to or from it with another tool"
    )


def local_path(path: str | os.PathLike[str]) -> Path:
    if problem := url_problem(path):
        raise Refusal(f"A path was expected, and {problem}.")
    return Path(path)
