"""Megatron's `.bin` and `.idx`, for tests that cannot wait to import its own builder."""

import struct
from pathlib import Path

import numpy as np

CODES = {"uint16": 8, "int32": 4, "int64": 5, "float32": 7}


def write_indexed(prefix, documents, dtype="uint16"):
    """Writes Megatron's `.bin` and `.idx` files. A document is a list of sequences, each a list of ids."""
    sequences = [each for document in documents for each in document]
    lengths = np.array([len(each) for each in sequences], np.int32)
    offsets = (np.cumsum(lengths, dtype=np.int64) - lengths) * np.dtype(dtype).itemsize
    firsts = np.cumsum([0, *map(len, documents)], dtype=np.int64)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(sequences), len(firsts))
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    Path(f"{prefix}.bin").write_bytes(np.array([each for own in sequences for each in own], dtype).tobytes())
    return prefix
