"""Takes back what a command wrote, if the command is refused before anything starts."""

import contextlib
import itertools
from pathlib import Path
from typing import IO, Self

from primus.errors import Refusal
from primus.io.files import write_atomically
from primus.runs.folder import RunFolder


class Undo:
    """A context that restores files and folders if its block raises a `Refusal`.

    It removes only the files that it was told of and folders that are empty, so it cannot destroy any work.
    """

    def __init__(self) -> None:
        self._files: dict[Path, bytes | None] = {}
        self._folders: list[Path] = []
        self._held = contextlib.ExitStack()

    def make_folder(self, path: Path) -> None:
        self.note_new_folders(path)
        path.mkdir(parents=True, exist_ok=True)

    def note_new_folders(self, path: Path) -> None:
        """Notes the folders of `path` that do not exist yet. Call it before making them."""
        self._folders += itertools.takewhile(lambda each: not each.exists(), (path, *path.parents))

    def note_new_file(self, path: Path) -> None:
        """Notes a file and its folders as new. Call it before making them."""
        self.note_new_folders(path.parent)
        self._files.setdefault(path, None)

    def note_made(self, folder: Path) -> None:
        """Notes a folder that has just been made."""
        self._folders.append(folder)

    def remember(self, *files: Path) -> None:
        """Saves the files' content. Call it with the folder's lock held, before changing them."""
        for file in files:
            self._files.setdefault(file, file.read_bytes() if file.exists() else None)

    def lock(self, folder: RunFolder) -> IO[bytes]:
        is_new, lock = not folder.lock_file.exists(), folder.lock()
        if is_new:
            self._files[folder.lock_file] = None
        return lock

    def release_last(self, lock: IO[bytes]) -> None:
        """Holds a lock until the context has ended, and has restored anything that it must."""
        self._held.enter_context(lock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with self._held:
            if kind and issubclass(kind, Refusal):
                self._take_back()

    def _take_back(self) -> None:
        for file, content in reversed(self._files.items()):
            with contextlib.suppress(OSError):
                if content is None:
                    file.unlink()
                elif not file.exists() or file.read_bytes() != content:
                    write_atomically(file, content)
        for folder in sorted(self._folders, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
