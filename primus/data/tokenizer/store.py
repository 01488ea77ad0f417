"""Keeps tokenizers' specs: in this process, in the user's cache, and in a run's checkpoints.

Releases of transformers read some files differently. So a checkpoint holds the spec that its run began with, and a
resume uses that.
"""

import contextlib
import hashlib
import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import NamedTuple

from primus.config.places import user_cache
from primus.data.tokenizer.conversion import convert, model_fields, read_directly
from primus.data.tokenizer.files import DEFINITION, SLOW_TOKENIZER_FILES, Files, content_of, folder_of, has_code
from primus.data.tokenizer.spec import TokenizerSpec, plain_fingerprint, plain_spec
from primus.errors import Refusal
from primus.hardware.libraries import transformers_version
from primus.io.files import write_atomically

SPEC_FILE = "reading.json"
"""The name of the spec in a checkpoint's copy of the tokenizer."""
FOLDER = "tokenizers"
"""The folder of specs in the user's cache."""
_KEPT_IN_MEMORY = 4


class StoredSpec(NamedTuple):
    spec: TokenizerSpec
    fingerprint: str
    """The tokenizer's part of a cache key. It is `plain_fingerprint` where `plain_spec` gives the same ids."""
    files_hash: str
    """The hash of the files that were read."""


@dataclass
class RunContext:
    """What the run that this process works for says about its tokenizer, besides the name."""

    trusts_code: bool = False
    pinned: StoredSpec | None = None
    """The spec in the run's checkpoint, which is used for as long as the files are the same."""


run_context = RunContext()
_recent: dict[str, StoredSpec] = {}


def read(name: str, files: Files) -> StoredSpec:
    """Returns the spec of some files: the run's pinned one, or one that is stored beside them, or else a new one."""
    files_hash = _hash_of(files)
    if run_context.pinned and run_context.pinned.files_hash == files_hash:
        return run_context.pinned
    return load(folder_of(files) / SPEC_FILE, files, files_hash) or read_anew(name, files, files_hash)


def read_anew(name: str, files: Files, files_hash: str | None = None) -> StoredSpec:
    """Returns what the installed transformers makes of the files, whatever spec a run has pinned."""
    files_hash, model = files_hash or _hash_of(files), model_fields(name, files)
    trusts_code = run_context.trusts_code and has_code(files)
    key = hashlib.sha256(json.dumps([files_hash, model, trusts_code, transformers_version()]).encode()).hexdigest()[:32]
    cached = user_cache() / FOLDER / f"{key}.json"
    if not (stored := _recent.get(key) or load(cached, files, files_hash)):
        direct = read_directly(name, files, model)
        spec = direct or convert(name, files, model, trusts_code=trusts_code)
        stored = StoredSpec(spec, _fingerprint(name, files, spec), files_hash)
        if not direct:
            with contextlib.suppress(OSError):  # the cache only saves time
                cached.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(cached, dump(stored, files))
    if key not in _recent and len(_recent) >= _KEPT_IN_MEMORY:
        del _recent[next(iter(_recent))]
    return _recent.setdefault(key, stored)


def dump(stored: StoredSpec, files: Files) -> bytes:
    """Returns a spec as JSON. A definition that is identical to `tokenizer.json` is left out."""
    is_the_file = DEFINITION in files and content_of(files[DEFINITION]) == stored.spec.definition.encode()
    spec = replace(stored.spec, definition="") if is_the_file else stored.spec
    fields = {"reading": asdict(spec), "fingerprint": stored.fingerprint, "of_files": stored.files_hash}
    return json.dumps(fields).encode()


def load(file: Path, files: Files, files_hash: str | None = None) -> StoredSpec | None:
    """Returns the spec in a file, or None if the file is missing or damaged, or was made from other tokenizer files."""
    try:
        fields = json.loads(file.read_bytes())
        spec = TokenizerSpec(**fields["reading"])
        if fields["of_files"] != (files_hash or _hash_of(files)):
            return None
        spec = spec if spec.definition else replace(spec, definition=files[DEFINITION].read_bytes().decode())
        return StoredSpec(spec, fields["fingerprint"], fields["of_files"])
    except (OSError, ValueError, TypeError, KeyError):
        return None


def _hash_of(files: Files) -> str:
    """Returns a hash of the files that decide the ids.

    Slow tokenizers' files do not count beside `tokenizer.json`, since another program may add them to Hugging Face's
    cache at any time.
    """
    unused = SLOW_TOKENIZER_FILES if DEFINITION in files and not has_code(files) else ()
    deciding = sorted(name for name in files if "chat_template" not in name and name not in unused)
    hashes = [(name, hashlib.sha256(content_of(files[name])).hexdigest()) for name in deciding]
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()


def _fingerprint(name: str, files: Files, spec: TokenizerSpec) -> str:
    with contextlib.suppress(Refusal):
        if spec.encodes_as(plain_spec(name, files)):
            return plain_fingerprint(files)
    return hashlib.sha256(f"{plain_fingerprint(files)} {spec.digest()}".encode()).hexdigest()
