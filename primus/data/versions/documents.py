"""Finds files and marks documents as reader versions 1 and 2 did. What it does must not change."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from primus.data.readers.discovery import FileSelection

if TYPE_CHECKING:
    from primus.data.tokenizer import Tokenizer


def _always(path: str) -> bool:
    return True


def _unless_a_folder(path: str) -> bool:
    return not Path(path).is_dir()


FILES_OF_VERSION_1 = FileSelection(ignored_formats=(".arrow",), takes_all_splits=_always)
FILES_OF_VERSION_2 = FileSelection(takes_all_splits=_unless_a_folder)


def always_marking(tokenizer: Tokenizer) -> Tokenizer:
    """Returns the tokenizer as version 1 used it.

    Every document got the end token, and the `bos` token if one was named, even where its text already had them.
    """
    return replace(tokenizer, prefix=() if tokenizer.bos_id is None else [tokenizer.bos_id], eos_text=None)
