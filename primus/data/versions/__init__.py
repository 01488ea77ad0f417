"""The rules of each `data.reader_version`, by which files become samples.

A run keeps the version that it began with, so that it resumes on the same samples. No other code looks at the number:
it asks `rules_of(data)`. The other modules of this package hold the code that only old versions run.

To change which samples some files give, add a rule and a version here, and make that version the schema's default.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from primus.config.schema.data import Data
from primus.data.conversations.examples import examples_of
from primus.data.conversations.metadata import metadata_names
from primus.data.conversations.values import Example
from primus.data.readers.discovery import FileSelection
from primus.data.versions import answers, documents, holdout, latents, records

if TYPE_CHECKING:
    from primus.data.chat.encoding import Renderer
    from primus.data.chat.holdout import Holdout
    from primus.data.chat.packing import Examples
    from primus.data.chat.tokenizer import ChatTokenizer
    from primus.data.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ReaderRules:
    """Everything in which the reader versions differ. Its functions are named ones, so that it can be pickled."""

    # Any source
    cache_key_suffix: tuple[int, ...]
    """What is appended to the cache key of text, tokens or a clip, to keep it apart from version 1's."""
    enforces_max_left_out: bool
    """Whether data is refused when more than `data.max_left_out` of it cannot be used."""
    pins_dataset_commit: bool
    """Whether a dataset on the Hub is resolved to a commit even when `data.revision` is not given."""

    # Text and token ids
    text_files: FileSelection
    """Which files a path of text stands for."""
    record_files: FileSelection
    """Which files a path of conversations or token ids stands for."""
    checks_first_records: bool
    """Whether a launch reads the first records of a few files, to refuse a bad file early."""
    checks_token_files: bool
    """Whether a damaged Megatron index is refused, and so is a column that masks some token ids out of the loss."""
    adoption_marker: str | None
    """The name of the file with which a release marked a cache of version 1 that it let this version read."""

    # Tokenizers
    uses_tokenizer_class: bool
    """Whether a tokenizer is read as its class in transformers reads it. Otherwise `tokenizer.json` alone counts."""
    adjust_markers: Callable[[Tokenizer], Tokenizer] | None
    """The function that changes which tokens go around each document. With None, the tokenizer decides."""

    # Conversations
    parses_arrow_json: bool
    """Whether a column of Arrow's JSON type is parsed. Otherwise it stays text."""
    examples_of: Callable[..., Iterator[Example]]
    """The function that turns a file's records into conversations."""
    ignored_template_files: tuple[str, ...]
    """The files of a tokenizer in which no chat template is looked for."""
    keeps_template_whitespace: bool
    """Whether a `tool_use` and a default template keep the white space at their ends when they are joined."""
    chat_renderer: Callable[[ChatTokenizer, str], Renderer] | None
    """What renders conversations and finds their answers. With None, `ChatTokenizer` does."""
    chat_holdout: Callable[[Examples], Holdout] | None
    """What chooses the held-out conversations. With None, `HashHoldout` does."""
    chat_cache_key: Callable[[Data, int], object]
    """The function that gives these rules' part of the key of a cache of conversations."""
    chat_table_columns: int
    """How many fields of each `Entry` a cache of conversations stores."""

    # Videos and images
    reads_more_images: bool
    """Whether the rarer image formats are found, and an animated image is read as a video."""
    composites_transparency: bool
    """Whether transparent pixels are shown over white, and greys of more than 8 bits are scaled, not clipped."""
    uses_last_frame_duration: bool
    """Whether a video's last frame lasts as long as the file says. Otherwise it lasts as long as an average frame."""
    tone_maps_hdr: bool
    """Whether HDR video is mapped to the standard range."""
    adopts_latents: Callable[[Path, tuple[int, ...] | None, int], bool] | None
    """The function that says whether a clip's latents are the file that version 1 cached. With None, they never are."""


def _chat_cache_key(data: Data, render_limit: int) -> object:
    variables = json.dumps(data.template_kwargs, sort_keys=True)
    return [data.reader_version, data.reasoning, variables, sorted(metadata_names(data)), render_limit]


VERSION_3 = ReaderRules(
    cache_key_suffix=(2,),  # where its tokens differ from version 2's, so does its tokenizer's fingerprint
    enforces_max_left_out=True,
    pins_dataset_commit=True,
    text_files=FileSelection(),
    record_files=FileSelection(),
    checks_first_records=True,
    checks_token_files=True,
    adoption_marker=None,
    uses_tokenizer_class=True,
    adjust_markers=None,
    parses_arrow_json=True,
    examples_of=examples_of,
    ignored_template_files=(),
    keeps_template_whitespace=True,
    chat_renderer=None,
    chat_holdout=None,
    chat_cache_key=_chat_cache_key,
    chat_table_columns=5,
    reads_more_images=True,
    composites_transparency=True,
    uses_last_frame_duration=True,
    tone_maps_hdr=True,
    adopts_latents=None,
)

VERSION_2 = replace(
    VERSION_3,
    enforces_max_left_out=False,
    pins_dataset_commit=False,
    text_files=documents.FILES_OF_VERSION_2,
    record_files=documents.FILES_OF_VERSION_2,
    checks_token_files=False,
    adoption_marker="also-reader-version-2",
    uses_tokenizer_class=False,
    parses_arrow_json=False,
    examples_of=records.examples_of,
    ignored_template_files=("chat_template.json", "additional_chat_templates/tool_use.jinja"),
    keeps_template_whitespace=False,
    chat_renderer=answers.WholeTextRenderer,
    chat_holdout=holdout.EvenHoldout,
    chat_cache_key=records.cache_key,
    chat_table_columns=2,
    tone_maps_hdr=False,
    adopts_latents=latents.is_same_as_in_version_1,
)

VERSION_1 = replace(
    VERSION_2,
    cache_key_suffix=(),
    text_files=documents.FILES_OF_VERSION_1,
    checks_first_records=False,  # such a run has its tokens already, and today's checks could refuse their files
    adoption_marker=None,
    adjust_markers=documents.always_marking,
    reads_more_images=False,
    composites_transparency=False,
    uses_last_frame_duration=False,
    adopts_latents=None,
)

_BY_NUMBER = {1: VERSION_1, 2: VERSION_2, 3: VERSION_3}
CURRENT = _BY_NUMBER[Data.reader_version]
"""The rules of a new run."""


def rules_of(data: Data) -> ReaderRules:
    return _BY_NUMBER[data.reader_version]
