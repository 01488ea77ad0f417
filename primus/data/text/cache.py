"""Finds a source's folder in the token cache, and assembles it from parts that were tokenised separately.

The parts of a small source are copied into one `tokens.bin`. Those of a large source stay where they are, and its index
lists them.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from primus.config.schema.data import Data
from primus.data.cache.shards import CachedShard
from primus.data.cache.store import (
    FORMAT_VERSION,
    IN_PARTS,
    MADE_OF,
    PARTS,
    Index,
    build_once,
    folder_named,
    intact_index,
    is_present,
    joined_hash,
    keep_for_a_run,
    read_index,
    write_tokens,
)
from primus.data.readers.discovery import Source
from primus.data.readers.files import stamp
from primus.data.readers.lookups import looked_up_once
from primus.data.readers.token_ids import Tokens
from primus.data.text.parts import Part, PartWriter, Tally, grouped
from primus.data.tokenizer import tokenizer_fingerprint
from primus.data.versions import rules_of
from primus.io.files import Stamp

JOINED_BYTES = 2**30
"""The most bytes of tokens that are copied into one file."""
_AT_ONCE = 2**22


@looked_up_once
def cache_folder(data: Data, source: Source) -> Path:
    """Returns the source's folder in the token cache. Any change to what decides its tokens leads to another folder."""
    settings, stamps = _settings(data), list(map(stamp, source.files))
    if marker := rules_of(data).adoption_marker:  # a stored run goes on with a cache that its release adopted
        adopted = folder_named(data, [*settings, *stamps])
        if (adopted / marker).exists() and intact_index(adopted):
            return adopted
    return _folder(data, settings, stamps)


def parts_of(data: Data, source: Source, folder: Path) -> list[Part]:
    """Divides a source into parts. A source that is a single part is tokenised straight into `folder`."""
    groups, settings, parts = grouped(list(map(stamp, source.files))), _settings(data), []
    for group in groups:
        alone = _folder(data, settings, group)
        files, size = tuple(Path(each.path) for each in group), sum(each.size for each in group)
        place = alone.parent / PARTS / alone.name if groups[1:] else folder
        parts.append(Part(Source(source.key, source.path, files, ()), place, size, is_whole=not groups[1:]))
    return parts


def missing_parts(data: Data, source: Source) -> list[Part]:
    """Returns the parts of a source that are still to be tokenised.

    A folder that only lacks its checksums is not among them, since `assemble` hashes it and writes them.
    """
    index = read_index(folder := cache_folder(data, source))
    if index and (index.format_version != IN_PARTS or intact_index(folder)):
        return []
    parts = parts_of(data, source, folder)
    keep_for_a_run(each.folder for each in parts)  # pruning must now spare the parts that an earlier run used
    return [each for each in parts if not read_index(each.folder)]


def assemble(data: Data, source: Source) -> tuple[Path, Index]:
    """Returns the source's folder and its index. Any part that is missing or damaged is tokenised in this process."""
    folder, writer = cache_folder(data, source), PartWriter(data)
    if index := intact_index(folder):
        return folder, index
    parts = parts_of(data, source, folder)

    def write(draft: Path) -> Index:
        index = (
            writer.write(parts[0], draft, lambda _: None) if parts[0].is_whole else _join(source, parts, writer, draft)
        )
        if folder != _folder(data, _settings(data), list(map(stamp, source.files))):
            raise source.changed_meanwhile()
        return index

    return folder, build_once(folder, write)


def shards_of(folder: Path, index: Index) -> list[CachedShard]:
    """Returns the files that hold a folder's tokens, in order."""
    if index.format_version != IN_PARTS:
        return [CachedShard(folder, index.dtype, index.tokens)]
    return [CachedShard(folder.parent / PARTS / name, index.dtype, tokens) for name, tokens in index.details[PARTS]]


@looked_up_once
def concatenated_sha256(folder: Path) -> str:
    """Returns the hash that a source in parts would have as one file. It is saved, so the parts are read once."""
    saved, digest = folder / "sha256", hashlib.sha256()
    if saved.is_file() and len(known := saved.read_text()) == 2 * digest.digest_size:
        return known
    index = read_index(folder)
    assert index
    for tokens in _chunks_of(shards_of(folder, index)):
        digest.update(tokens.tobytes())
    with contextlib.suppress(OSError):
        saved.write_text(digest.hexdigest())
    return digest.hexdigest()


def _settings(data: Data) -> list[object]:
    """Returns what decides the tokens besides the files and the reader version."""
    return [FORMAT_VERSION, "ids" if data.kind == "tokens" else tokenizer_fingerprint(data), data.field]


def _folder(data: Data, settings: list[object], stamps: Sequence[Stamp]) -> Path:
    return folder_named(data, [*settings, *stamps, *rules_of(data).cache_key_suffix])


def _join(source: Source, parts: Sequence[Part], writer: PartWriter, draft: Path) -> Index:
    """Returns the index of a source of several parts, and copies their tokens into `draft` if the source is small."""
    tally, filled = Tally(), []
    for part in parts:
        index = (is_present(part.folder) and read_index(part.folder)) or writer.build(part, lambda _: None)
        tally.add(Tally(**index.details["tally"]))
        filled += [(part, index)] if index.tokens else []
    if not filled:
        raise source.holds_no_text()
    # No end token is added before a text that opens with one. So the end token that was added to a part is dropped
    # if the next part opens with one.
    opened = [index.details["ends"]["opens_with_eos"] for _, index in filled[1:]]
    shards = [
        CachedShard(part.folder, index.dtype, index.tokens - bool(is_opened and index.details["ends"]["adds_eos"]))
        for (part, index), is_opened in zip(filled, [*opened, False], strict=True)
    ]
    first, count = filled[0][1], sum(each.tokens for each in shards)
    joined = replace(first, tokens=count, documents=sum(index.documents for _, index in filled))
    joined = replace(joined, source=source.path, notes=tally.notes(source), details=tally.index_details())
    if count * np.dtype(first.dtype).itemsize <= JOINED_BYTES:
        for part, _ in filled:  # this spot-checks each part, and rebuilds a damaged one
            writer.build(part, lambda _: None)
        joined = replace(joined, details=joined.details | {MADE_OF: [part.folder.name for part in parts]})
        return replace(joined, sha256=write_tokens(draft, _chunks_of(shards), first.dtype)[1])
    sha256 = joined_hash(index.sha256 for _, index in filled)
    listed = {PARTS: [(each.folder.name, each.tokens) for each in shards]}
    return replace(joined, format_version=IN_PARTS, sha256=sha256, details=joined.details | listed)


def _chunks_of(shards: Sequence[CachedShard]) -> Iterator[Tokens]:
    for shard in shards:
        read = shard.open()
        yield from (read(at, min(at + _AT_ONCE, shard.tokens)) for at in range(0, shard.tokens, _AT_ONCE))
