"""Keeps each reading of a tokenizer: in this process, in the user's cache, and in a run's checkpoints.

Releases of transformers read some files differently. A checkpoint holds the reading that its run began with, and a
resume keeps to that.
"""

import contextlib
import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from primus.config.places import user_cache
from primus.data.tokenizer.conversion import convert, model_fields, read_directly
from primus.data.tokenizer.files import DEFINITION, OLDER_FILES, Files, content_of, folder_of, has_code
from primus.data.tokenizer.spec import Reading, earlier_fingerprint, earlier_reading
from primus.errors import Refusal
from primus.hardware.libraries import transformers_version
from primus.io.files import write_atomically

READING = "reading.json"
"""The name of the reading in a checkpoint's copy of the tokenizer."""
FOLDER = "tokenizers"
"""Their folder in the user's cache."""
_KEPT_IN_MEMORY = 4


class Stored(NamedTuple):
    reading: Reading
    fingerprint: str
    """Where the ids are the same, this is reader version 2's fingerprint, so that its token caches still serve."""
    of_files: str
    """The hash of the files that were read."""


@dataclass
class OfTheRun:
    """What the run that this process works for adds to a tokenizer's name."""

    trusts_code: bool = False
    held: Stored | None = None


of_the_run = OfTheRun()
_recent: dict[str, Stored] = {}


def read(name: str, files: Files) -> Stored:
    of_files = _hash_of(files)
    if of_the_run.held and of_the_run.held.of_files == of_files:
        return of_the_run.held
    return load(folder_of(files) / READING, files, of_files) or read_anew(name, files, of_files)


def read_anew(name: str, files: Files, of_files: str | None = None) -> Stored:
    """Returns what the installed transformers makes of the files, whatever a run has held."""
    of_files, model = of_files or _hash_of(files), model_fields(name, files)
    trusts_code = of_the_run.trusts_code and has_code(files)
    key = hashlib.sha256(json.dumps([of_files, model, trusts_code, transformers_version()]).encode()).hexdigest()[:32]
    cached = user_cache() / FOLDER / f"{key}.json"
    if not (stored := _recent.get(key) or load(cached, files, of_files)):
        direct = read_directly(name, files, model)
        reading = direct or convert(name, files, model, trusts_code=trusts_code)
        stored = Stored(reading, _fingerprint(name, files, reading), of_files)
        if not direct:
            with contextlib.suppress(OSError):  # the cache only saves time
                cached.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(cached, dump(stored, files))
    if key not in _recent and len(_recent) >= _KEPT_IN_MEMORY:
        del _recent[next(iter(_recent))]
    return _recent.setdefault(key, stored)


def dump(stored: Stored, files: Files) -> bytes:
    """A definition that is `tokenizer.json` itself is left out."""
    is_the_file = DEFINITION in files and content_of(files[DEFINITION]) == stored.reading.definition.encode()
    reading = replace(stored.reading, definition="") if is_the_file else stored.reading
    return json.dumps(stored._asdict() | {"reading": asdict(reading)}).encode()


def load(file: Path, files: Files, of_files: str | None = None) -> Stored | None:
    """Returns None if that file is missing or damaged, or is the reading of other files."""
    try:
        fields = json.loads(file.read_bytes())
        reading = Reading(**fields["reading"])
        if fields["of_files"] != (of_files or _hash_of(files)):
            return None
        reading = (
            reading if reading.definition else replace(reading, definition=files[DEFINITION].read_bytes().decode())
        )
        return Stored(reading, fields["fingerprint"], fields["of_files"])
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _hash_of(files: Files) -> str:
    """Another program may add files to Hugging Face's cache that `tokenizer.json` stands for, so those do not count."""
    unused = OLDER_FILES if DEFINITION in files and not has_code(files) else ()
    deciding = sorted(name for name in files if "chat_template" not in name and name not in unused)
    hashes = [(name, hashlib.sha256(content_of(files[name])).hexdigest()) for name in deciding]
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


def _fingerprint(name: str, files: Files, reading: Reading) -> str:
    with contextlib.suppress(Refusal):
        if reading.encodes_as(earlier_reading(name, files)):
            return earlier_fingerprint(files)
    return hashlib.sha256(f"{earlier_fingerprint(files)} {reading.digest()}".encode()).hexdigest()
