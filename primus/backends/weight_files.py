"""Opens and writes weights as safetensors files, and holds one file's worth at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from primus.runs.files import write_json
from primus.weights.shards import tensor_files

FILE_BYTES = 4 * 2**30


def write_weights(named: Iterable[tuple[str, Tensor]], to: Path, stem: str, file_bytes: int = FILE_BYTES) -> None:
    """One file, or several and their index, named as Hugging Face's libraries look for them."""
    contents: list[list[str]] = []
    total = 0
    for tensors in _in_files(named, file_bytes):
        save_file(tensors, to / str(len(contents)), metadata={"format": "pt"})
        contents.append(list(tensors))
        total += sum(tensor.nbytes for tensor in tensors.values())
    if len(contents) == 1:
        (to / "0").rename(to / f"{stem}.safetensors")
        return
    file_of: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = (to / str(number)).rename(to / f"{stem}-{number + 1:05}-of-{len(contents):05}.safetensors")
        file_of |= dict.fromkeys(names, file.name)
    write_json(to / f"{stem}.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": file_of})


def _in_files(named: Iterable[tuple[str, Tensor]], file_bytes: int) -> Iterator[dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    size = 0
    for name, tensor in named:
        if tensors and size + tensor.nbytes > file_bytes:
            yield tensors
            tensors.clear()
            size = 0
        tensors[name] = tensor
        size += tensor.nbytes
    yield tensors


def open_weights(folder: Path, stem: str) -> dict[str, Any]:
    """For each tensor's name, the open file that holds it."""
    files = tensor_files(folder, stem)
    opened = {file: safe_open(file, "pt") for file in set(files.values())}
    return {name: opened[file] for name, file in files.items()}
