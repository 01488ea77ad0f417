"""Finds the safetensors files that hold a folder's model, and checks that they are all there and whole."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from primus.errors import Refusal
from primus.io.files import read_json

TRANSFORMERS, DIFFUSERS = "model", "diffusion_pytorch_model"
"""The stems of the weights files of transformers and of diffusers."""
_LFS_POINTER = b"version https://git-lfs"
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.safetensors")
_CHUNK_BYTES = 2**22


class Stored(NamedTuple):
    """A tensor's place in its file. It is read as bytes, since safetensors gives BF16 values only to torch."""

    dtype: str
    """The type as safetensors names it, such as `BF16`."""
    shape: list[int]
    file: Path
    start: int
    stop: int

    def chunks(self, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
        with self.file.open("rb") as opened:
            for start in range(self.start, self.stop, size):
                yield os.pread(opened.fileno(), min(size, self.stop - start), start)

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest()


def stem_of_part(part: str) -> str:
    """Returns how the weights files begin in the subfolder of a diffusers pipeline that has that name."""
    return DIFFUSERS if part.startswith(("transformer", "vae")) else TRANSFORMERS


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """Returns each tensor of a `transformers` folder by its name. Only headers are read."""
    files = tensor_files(folder, TRANSFORMERS)
    headers = {file: _header(file) for file in set(files.values())}
    return {name: headers[files[name]][name] for name in sorted(files)}


def _header(file: Path) -> dict[str, Stored]:
    with file.open("rb") as opened:
        entries = json.loads(opened.read(int.from_bytes(opened.read(8), "little")))
        first = opened.tell()
    entries.pop("__metadata__", None)
    return {
        name: Stored(each["dtype"], each["shape"], file, *(first + offset for offset in each["data_offsets"]))
        for name, each in entries.items()
    }


def tensor_files(folder: Path, stem: str) -> dict[str, Path]:
    """Returns the file of each tensor, as the model's library would choose it. Only headers are read."""
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    # Where there are both, transformers takes the single file and diffusers the index.
    if os.path.lexists(single) and (stem == TRANSFORMERS or not index.exists()):
        return dict.fromkeys(_tensor_names(single), single)
    return _indexed(index) if index.exists() else _unindexed(folder)


def _indexed(index: Path) -> dict[str, Path]:
    weight_map = (read_json(index) or {}).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise Refusal(f"Cannot read {index} as a list of tensors and their files. Copy or download it again.")
    files = {name: index.parent / str(file) for name, file in weight_map.items()}
    held = {file: _tensor_names(file) for file in sorted(set(files.values()))}
    for name, file in files.items():
        if name not in held[file]:
            raise Refusal(f"{file} has no {name}, though {index.name} says so. Download them again, together.")
    return files


def _unindexed(folder: Path) -> dict[str, Path]:
    """Returns the file of each tensor in a folder without an index, and refuses a missing shard or a duplicate."""
    found = {file for file in folder.glob("*.safetensors") if not file.name.startswith(".")}
    for shard in filter(None, [_SHARD.fullmatch(file.name) for file in found]):
        numbers = range(1, int(shard["count"]) + 1) if int(shard["number"]) else ()
        found |= {folder / f"{shard['stem']}-{number:05}-of-{shard['count']}.safetensors" for number in numbers}
    files: dict[str, Path] = {}
    for file in sorted(found):
        for name in _tensor_names(file):
            if files.setdefault(name, file) != file:
                raise Refusal(f"Both {files[name]} and {file.name} hold {name}, and no index says which. Remove one.")
    return files


def _tensor_names(file: Path) -> set[str]:
    from safetensors import SafetensorError, safe_open

    if not file.is_file():
        raise Refusal(f"{file} is missing, and holds part of the model. Copy or download it.")
    try:
        with file.open("rb") as opened:
            if opened.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise Refusal(f"{file} is a Git LFS pointer, and not the weights. Run `git lfs pull` in its folder.")
        with safe_open(file, "numpy") as header:
            return set(header.keys())
    except (SafetensorError, OSError) as error:
        raise Refusal(f"{file} is cut short or unreadable ({error}). Copy or download it again.") from None
