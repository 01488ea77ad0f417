"""Finds the files or datasets of conversations that `data.path` names, and reads the start of one."""

import glob
import itertools
from contextlib import closing
from pathlib import Path

from primus.config.schema.data import Data
from primus.data.conversations.values import Example
from primus.data.readers.discovery import WHAT_IS_READ, Source, find_source
from primus.data.readers.files import listed_paths
from primus.data.text.checks import PIECES_SAMPLED
from primus.data.versions import rules_of
from primus.errors import Refusal


def chat_sources(data: Data) -> list[Source]:
    """Returns a source for each entry of `data.path`. That of a dataset on the Hub has no files."""
    if not data.path:
        raise Refusal(f"data={data.name} needs data.path=FILE, FOLDER, GLOB or a dataset's name. {WHAT_IS_READ}")
    selection = rules_of(data).record_files
    return [
        find_source("data.path", path, selection) if _is_local(path) else Source("data.path", path, (), ())
        for path in listed_paths(data)
    ]


def first_examples(data: Data, source: Source, train_on: str) -> list[Example]:
    from primus.data.chat.encoding import Tally, read_examples  # with numpy and Jinja

    with closing(read_examples(data, source, Tally(), pairs=train_on == "completion")) as examples:
        return list(itertools.islice(examples, PIECES_SAMPLED))


def _is_local(path: str) -> bool:
    return Path(path).is_absolute() or glob.escape(path) != path
