"""Finds a tokenizer's files, in a folder or on the Hugging Face Hub."""

import json
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from primus.data.readers.files import unreadable
from primus.errors import Refusal
from primus.io.hub import (
    ask_the_hub,
    cache_folder,
    explaining_the_hub,
    is_commit,
    probe,
    refresh,
    sole_downloader,
)
from primus.io.hub_failures import Busy, Unreachable, Unwritable, http_status

Files = dict[str, Path]
"""A tokenizer's files, by the names under which transformers knows them."""

KEY = "data.tokenizer"
BYTES = "bytes"
"""The name of the built-in tokenizer, which has no files."""
DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
MODEL_SETTINGS = "config.json"
"""The model's config. It is not a file of the tokenizer, but its `model_type` can decide the tokenizer's class."""
CHAT_TEMPLATE = "chat_template.jinja"
MORE_TEMPLATES = "additional_chat_templates"
TEMPLATES = (CHAT_TEMPLATE, "chat_template.json", f"{MORE_TEMPLATES}/tool_use.jinja")
TEKKEN = "tekken.json"
VOCABULARIES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model"),
    *("tiktoken.model", "qwen.tiktoken", TEKKEN, "vocab.json", "vocab.txt"),
)
"""The files from which transformers builds a definition where there is none."""
SLOW_TOKENIZER_FILES = (*VOCABULARIES, "merges.txt")
"""The files of what transformers calls a slow tokenizer, for which a definition can stand in."""
_SIDE_FILES = (*TEMPLATES, SPECIAL_TOKENS, ADDED_TOKENS, SETTINGS)
_RETRY_SECONDS = 60
_taken_as_cached: set[tuple[Path, str | None]] = set()
"""The cached tokenizers that this process could not complete from the Hub, and does not ask about again."""


def is_on_the_hub(name: str) -> bool:
    return not (name == BYTES or Path(name).is_absolute() or os.path.exists(name))  # noqa: PTH110


def has_tokenizer(folder: str | Path) -> bool:
    return any(os.path.isfile(Path(folder, name)) for name in (DEFINITION, *VOCABULARIES))  # noqa: PTH113


def find_files(name: str, revision: str | None = None) -> Files:
    """Returns the files of a tokenizer in a folder or on the Hub.

    It downloads only what the cache lacks, so that a tokenizer cannot change under a run.
    """
    files = _from_the_hub(name, revision) if is_on_the_hub(name) else _at_path(name)
    if not _vocabulary(files):
        raise Refusal(
            f"{KEY}={name} has no {DEFINITION}, and no other vocabulary such as tokenizer.model or vocab.json. "
            "Name a model or a folder that has one."
        )
    return files


def needs_network(name: str, revision: str | None = None) -> bool:
    """Returns whether the tokenizer is on the Hub and not yet fully cached."""
    return is_on_the_hub(name) and not _in_cache(name, revision)[1]


def folder_of(files: Files) -> Path:
    """Returns the folder that holds the files. In Hugging Face's cache, the folder's name is the commit."""
    vocabulary = _vocabulary(files)
    assert vocabulary
    return vocabulary.parent


def has_code(files: Files) -> bool:
    """Returns whether the tokenizer comes with custom Python code."""
    return any(name.endswith(".py") for name in files)


def tokenizer_config(files: Files) -> dict[str, Any]:
    """Returns the fields of `tokenizer_config.json`."""
    return fields_of(files.get(SETTINGS))


def fields_of(file: Path | None) -> dict[str, Any]:
    """Returns the fields of a JSON file, or none without a file. It refuses a file that is not a JSON object."""
    try:
        fields = json.loads(content_of(file)) if file else {}
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{file} is not JSON ({error}). Save or download it again.") from None
    if not isinstance(fields, dict):
        raise Refusal(f"{file} holds no fields. Save or download it again.")
    return fields


def content_of(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise unreadable(file, error) from None


def newest_commit(name: str, revision: str | None) -> str:
    """Returns the commit that the revision names now, with its files cached. Without the Hub, the cache decides."""
    if cached := _vocabulary(_in_cache(name, revision)[0]):
        refresh(KEY, name, cached.name, revision)
    commit = folder_of(find_files(name, revision)).name
    # Another program may have cached only some of the files that decide the ids.
    if any(_cache_entry(name, file, commit) is None for file in (*_SIDE_FILES, MODEL_SETTINGS)):
        with suppress(Unreachable, Busy, Unwritable):
            ask_the_hub(KEY, name, partial(_download, name, commit), waits=False)
    return commit


def cached_commits(name: str) -> dict[str, Files]:
    """Returns the tokenizer of each commit that Hugging Face's cache has one for."""
    snapshots = sorted(cache_folder(name).glob("snapshots/*"))
    return {each.name: in_folder(each) for each in snapshots if has_tokenizer(each)}


def in_folder(folder: Path) -> Files:
    """Returns the tokenizer files that a folder has."""
    names = [*_SIDE_FILES, *SLOW_TOKENIZER_FILES, DEFINITION]
    names += [f"{MORE_TEMPLATES}/{file.name}" for file in sorted(folder.glob(f"{MORE_TEMPLATES}/*.jinja"))]
    files = {name: folder / name for name in names if (folder / name).is_file()}
    return files | _custom_code(files, lambda name: folder / name if (folder / name).is_file() else None)


def _custom_code(files: Files, find: Callable[[str], Path | None]) -> Files:
    """Returns the Python files that the settings name as the tokenizer's class, and those that they import."""
    classes = tokenizer_config(files).get("auto_map") or ()
    classes = classes.get("AutoTokenizer") or () if isinstance(classes, dict) else classes
    waiting, code = re.findall(r"['\"](\w+)\.\w+['\"]", str(classes)), Files()
    while waiting:
        if (name := f"{waiting.pop()}.py") not in code and (file := find(name)):
            code[name] = file
            waiting += re.findall(r"(?m)^\s*from\s+\.(\w+)\s+import", content_of(file).decode(errors="replace"))
    return code


def _vocabulary(files: Files) -> Path | None:
    return next((files[name] for name in (DEFINITION, *VOCABULARIES) if name in files), None)


def _at_path(name: str) -> Files:
    """Returns the files of a local tokenizer.

    If the path is a file, it is the vocabulary, and the settings beside it apply.
    """
    if os.path.isdir(path := Path(name)):  # noqa: PTH112 (Path's raises for a name that is too long)
        return in_folder(path)
    if not os.path.exists(path):  # noqa: PTH110
        raise Refusal(f"{KEY}={name} does not exist. Give bytes, a folder or a Hugging Face name.")
    files = in_folder(path.parent)
    if path.name not in VOCABULARIES and path.suffix not in (".model", ".tiktoken"):
        return files | {DEFINITION: path}
    others = {file: place for file, place in files.items() if file not in (DEFINITION, *VOCABULARIES)}
    return others | {path.name if path.name in VOCABULARIES else VOCABULARIES[0]: path}


def _from_the_hub(name: str, revision: str | None) -> Files:
    """Returns a tokenizer's cached files, after downloading those that are missing if the Hub can be reached."""
    files, whole = _in_cache(name, revision)
    if whole:
        return files
    failure = cache_folder(name).parent / ".locks" / cache_folder(name).name / "primus.unreachable"
    try:
        with sole_downloader(KEY, name):
            files, whole = _in_cache(name, revision)
            # If the Hub has just failed, the cached files will do, so that the ranks do not each wait for a timeout.
            if whole or (files and failure.exists() and time.time() - failure.stat().st_mtime < _RETRY_SECONDS):
                return files
            try:
                return ask_the_hub(KEY, name, partial(_download, name, revision))
            except Unreachable:
                _touch([failure] if files else [])
                raise
    except (Unreachable, Unwritable):
        if not files:
            raise
        _taken_as_cached.add((folder_of(files), revision))
        return files


def _cache_entry(name: str, file: str, revision: str | None) -> object:
    """Returns a cached file's path, or a marker that the Hub has no such file, or None if it was never asked for."""
    from huggingface_hub import try_to_load_from_cache

    with explaining_the_hub(KEY, name):
        return try_to_load_from_cache(name, file, revision=revision)


def _in_cache(name: str, revision: str | None) -> tuple[Files, bool]:
    """Returns the files that the cache has, and whether they can be used without asking the Hub."""
    is_whole = None not in (_cache_entry(name, DEFINITION, revision), _cache_entry(name, SETTINGS, revision))
    paths = (_cache_entry(name, file, revision) for file in (DEFINITION, *VOCABULARIES))
    if found := next((path for path in paths if isinstance(path, str)), None):
        files = in_folder(Path(found).parent)
    else:
        files, is_whole = {} if revision else _files_of_another_commit(name), False
    return files, is_whole or (bool(files) and (folder_of(files), revision) in _taken_as_cached)


def _files_of_another_commit(name: str) -> Files:
    """Returns the files of a commit that was cached without its branch, unless the cached commits disagree."""
    copies = list(cached_commits(name).values())
    return copies[0] if len({frozenset(file.resolve() for file in each.values()) for each in copies}) == 1 else {}


def _download(name: str, revision: str | None) -> Files:
    """Downloads a tokenizer's files.

    The definition comes last, so that no other process takes some of the files for all.
    """
    from huggingface_hub import errors

    has_definition, get = True, partial(_download_one, name, revision)
    try:
        probe(name, DEFINITION, revision)
    except errors.EntryNotFoundError:
        has_definition = False
    files = {file: path for file in (MODEL_SETTINGS, *_SIDE_FILES) if (path := get(file))}
    for file in (*(SLOW_TOKENIZER_FILES if _custom_code(files, get) or not has_definition else ()), DEFINITION):
        files |= {file: path} if (path := get(file)) else {}
    if not _vocabulary(files):
        return {}
    # The library marks an absent file after the Hub's own answer, but not after a mirror's, which names no commit.
    snapshot, asked = folder_of(files), (MODEL_SETTINGS, *_SIDE_FILES, DEFINITION)
    _touch([snapshot.parents[1] / ".no_exist" / snapshot.name / file for file in asked if file not in files])
    return in_folder(snapshot)


def _download_one(name: str, revision: str | None, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    if is_commit(revision) and (known := _cache_entry(name, file, revision)):
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.EntryNotFoundError as error:
        if http_status(error) != 404:
            raise
    return None


def _touch(marks: list[Path]) -> None:
    with suppress(OSError):
        for mark in marks:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
