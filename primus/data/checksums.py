"""A checksum for each block of a token cache, so that a sample is checked as it is read."""

import hashlib
import uuid
import zlib
from pathlib import Path

import numpy as np

from primus.data.batches import Tokens
from primus.errors import RunFailure

CHECKSUMS = "blocks.crc32"
BLOCK_BYTES = 2**14
_SPOT_CHECKS = 8


def write_checksums(tokens: Path, sha256: str) -> bool:
    """Returns false, and writes nothing, if the file is not the one that was hashed."""
    draft, digest = tokens.with_name(f".{uuid.uuid4().hex}"), hashlib.sha256()
    try:
        with draft.open("wb") as checksums, tokens.open("rb", buffering=2**22) as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
                checksums.write(zlib.crc32(block).to_bytes(4, "little"))
        if digest.hexdigest() == sha256:
            draft.replace(tokens.with_name(CHECKSUMS))
    finally:
        draft.unlink(missing_ok=True)
    return digest.hexdigest() == sha256


class Blocks:
    """Checks views of one cache's mapped tokens."""

    def __init__(self, folder: Path, tokens: Tokens) -> None:
        self._file, self._bytes = folder / CHECKSUMS, tokens.view(np.uint8)
        self._count = -(-len(self._bytes) // BLOCK_BYTES)
        try:
            self._checksums: Tokens | None = np.memmap(self._file, "<u4", mode="r", shape=self._count)
        except (OSError, ValueError):
            self._checksums = None

    @property
    def can_check(self) -> bool:
        return self._checksums is not None

    def seem_whole(self) -> bool:
        """By a few blocks, spread from the first to the last."""
        return self.can_check and all(map(self._is_whole, np.linspace(0, self._count - 1, _SPOT_CHECKS, dtype=int)))

    def checked(self, view: Tokens) -> Tokens:
        start = view.ctypes.data - self._bytes.ctypes.data
        for block in range(start // BLOCK_BYTES, (start + view.nbytes - 1) // BLOCK_BYTES + 1):
            if not self._is_whole(block):
                raise self._damaged(block)
        return view

    def _is_whole(self, block: int) -> bool:
        content = self._bytes[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
        return self._checksums is None or zlib.crc32(content.data) == self._checksums[block]

    def _damaged(self, block: int) -> RunFailure:
        try:
            self._file.unlink(missing_ok=True)  # without them, the next start checks the whole cache
            way_out = "Resume, and the text is tokenised again"
        except OSError:
            way_out = "Remove that folder, or set another data.cache_dir, and resume"
        return RunFailure(
            f"the token cache {self._file.parent} is damaged near byte {block * BLOCK_BYTES:,}. {way_out}."
        )
