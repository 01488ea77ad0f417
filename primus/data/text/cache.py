"""A source's folder in the token cache, and how the parts that were tokenised by themselves come together in it.

A small source's are copied into one `tokens.bin`. A large one's stay where they are, and its index lists them.
"""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from primus.config.schema.training import Data
from primus.data.cache.shards import CachedShard
from primus.data.cache.store import (
    FORMAT_VERSION,
    IN_PARTS,
    MADE_OF,
    PARTS,
    Index,
    build_once,
    folder_named,
    is_present,
    joined_hash,
    keep_for_a_run,
    read_index,
    whole_index,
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
_AT_ONCE = 2**22


@looked_up_once
def cache_folder(data: Data, source: Source) -> Path:
    """Returns the source's folder in the token cache. Any change to what decides its tokens leads to another folder."""
    settings, stamps = _settings(data), list(map(stamp, source.files))
    if marker := rules_of(data).adoption_marker:
        adopted = folder_named(data, [*settings, *stamps])
        if (adopted / marker).exists() and whole_index(adopted):
            return adopted
    return _folder(data, settings, stamps)


def parts_of(data: Data, source: Source, folder: Path) -> list[Part]:
    groups, settings, parts = grouped(list(map(stamp, source.files))), _settings(data), []
    for group in groups:
        own = _folder(data, settings, group)
        files, size = tuple(Path(each.path) for each in group), sum(each.size for each in group)
        place = own.parent / PARTS / own.name if groups[1:] else folder
        parts.append(Part(Source(source.key, source.path, files, ()), place, size, is_whole=not groups[1:]))
    return parts


def missing_parts(data: Data, source: Source) -> list[Part]:
    """A folder that only lacks its checksums is not among them: `assemble` reads it through, and mends it."""
    index = read_index(folder := cache_folder(data, source))
    if index and (index.format_version != IN_PARTS or whole_index(folder)):
        return []
    parts = parts_of(data, source, folder)
    keep_for_a_run(each.folder for each in parts)  # those that an earlier run used are now work in progress
    return [each for each in parts if not read_index(each.folder)]


def assemble(data: Data, source: Source) -> tuple[Path, Index]:
    """Mends or makes any part that is not there, in this process."""
    folder, writer = cache_folder(data, source), PartWriter(data)
    if index := whole_index(folder):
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
    if index.format_version != IN_PARTS:
        return [CachedShard(folder, index.dtype, index.tokens)]
    return [CachedShard(folder.parent / PARTS / name, index.dtype, tokens) for name, tokens in index.details[PARTS]]


@looked_up_once
def sha256_as_one(folder: Path) -> str:
    """Of a source in parts, as if they were one file. It reads them all, once."""
    saved, digest = folder / "sha256", hashlib.sha256()
    if saved.is_file() and len(known := saved.read_text()) == 2 * digest.digest_size:
        return known
    index = read_index(folder)
    assert index
    for tokens in _runs(shards_of(folder, index)):
        digest.update(tokens.tobytes())
    with contextlib.suppress(OSError):
        saved.write_text(digest.hexdigest())
    return digest.hexdigest()


def _settings(data: Data) -> list[object]:
    return [FORMAT_VERSION, "ids" if data.kind == "tokens" else tokenizer_fingerprint(data), data.field]


def _folder(data: Data, settings: list[object], stamps: Sequence[Stamp]) -> Path:
    return folder_named(data, [*settings, *stamps, *rules_of(data).cache_key_suffix])


def _join(source: Source, parts: Sequence[Part], writer: PartWriter, draft: Path) -> Index:
    tally, filled = Tally(), []
    for part in parts:
        index = (is_present(part.folder) and read_index(part.folder)) or writer.build(part, lambda _: None)
        tally.add(Tally(**index.details["tally"]))
        filled += [(part, index)] if index.tokens else []
    if not filled:
        raise source.holds_no_text()
    # A text that opens with the end token needs none added before it, in another file as in its own.
    opened = [index.details["ends"]["opens_with_eos"] for _, index in filled[1:]]
    shards = [
        CachedShard(part.folder, index.dtype, index.tokens - bool(is_opened and index.details["ends"]["adds_eos"]))
        for (part, index), is_opened in zip(filled, [*opened, False], strict=True)
    ]
    first, count = filled[0][1], sum(each.tokens for each in shards)
    whole = replace(first, tokens=count, documents=sum(index.documents for _, index in filled))
    whole = replace(whole, source=source.path, notes=tally.notes(source), details=tally.of_ids())
    if count * np.dtype(first.dtype).itemsize <= JOINED_BYTES:
        for part, _ in filled:  # for its spot check
            writer.build(part, lambda _: None)
        whole = replace(whole, details=whole.details | {MADE_OF: [part.folder.name for part in parts]})
        return replace(whole, sha256=write_tokens(draft, _runs(shards), first.dtype)[1])
    sha256 = joined_hash(index.sha256 for _, index in filled)
    listed = {PARTS: [(each.folder.name, each.tokens) for each in shards]}
    return replace(whole, format_version=IN_PARTS, sha256=sha256, details=whole.details | listed)


def _runs(shards: Sequence[CachedShard]) -> Iterator[Tokens]:
    for shard in shards:
        read = shard.open()
        yield from (read(at, min(at + _AT_ONCE, shard.tokens)) for at in range(0, shard.tokens, _AT_ONCE))
