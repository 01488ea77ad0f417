"""Finds the files that `data.path` and `data.eval_path` name."""

from primus.config.schema.data import Data
from primus.data.readers.discovery import IDS_ARE_READ, WHAT_IS_READ, Source, find_source, find_tokens
from primus.data.readers.files import listed_paths
from primus.data.versions import rules_of
from primus.errors import Refusal


def training_sources(data: Data) -> list[Source]:
    """Returns a source for each entry of `data.path`."""
    if not data.path:
        what = IDS_ARE_READ if data.kind == "tokens" else WHAT_IS_READ
        raise Refusal(f"data={data.kind} needs data.path=FILE, FOLDER or GLOB. {what}")
    return [_find(data, "data.path", path) for path in listed_paths(data)]


def eval_source(data: Data) -> Source | None:
    return _find(data, "data.eval_path", data.eval_path) if data.eval_path else None


def _find(data: Data, key: str, path: str) -> Source:
    rules = rules_of(data)
    if data.kind == "tokens":
        return find_tokens(key, path, rules.record_files)
    return find_source(key, path, rules.text_files)
