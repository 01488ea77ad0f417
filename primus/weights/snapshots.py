"""Finds a model's files in Hugging Face's cache, checks that they are whole, and downloads them if not.

`snapshot_download` is not used. When the Hub is out of reach or busy, some of its releases fail on a commit that is
wholly cached, and others return a snapshot that holds nothing but a config.
"""

import contextlib
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.files import read_json
from primus.io.hub import (
    TIMEOUT_SECONDS,
    ask_the_hub,
    cache_folder,
    explaining_the_hub,
    is_commit,
    sole_downloader,
)
from primus.io.hub_failures import Unreachable
from primus.plugins import family_of
from primus.weights.model_files import is_model_file
from primus.weights.shards import TRANSFORMERS, stem_of_part

_RELATIVE_IMPORT = re.compile(r"^\s*(?:from|import)\s+\.(\w+)", re.MULTILINE)
_FILES_AT_ONCE = 8
_CLASSES_BUILT = ("AutoConfig", "AutoModelForCausalLM")


@dataclass(frozen=True)
class Files:
    """The files that a run needs of one model, which is in a folder or on the Hub."""

    key: str
    """The setting that names the model."""
    source: str
    revision: str | None
    patterns: tuple[str, ...]
    """The globs of what is downloaded."""
    parts: tuple[str, ...] = ()
    """The subfolders that must each be whole, where "." is the model's folder. With none, the files are its code."""

    def __str__(self) -> str:
        return f"{self.key}={self.source}"

    @property
    def is_on_the_hub(self) -> bool:
        return not Path(self.source).is_absolute()

    def cached(self) -> Path | None:
        """Returns their folder if they are all on this machine. It asks no network."""
        if not self.is_on_the_hub:
            return Path(self.source)
        return snapshot if (snapshot := self._snapshot()) and not self._lacking(snapshot) else None

    def folder(self) -> Path:
        """Returns their folder, and first downloads whatever the cache lacks."""
        if found := self.cached():
            return found
        with sole_downloader(self.key, self.source):
            return self.cached() or self._download()

    def add_model_files(self, snapshot: Path) -> None:
        """Downloads the small files that another program left out of a cached model, if that can be done now."""
        from huggingface_hub import HfApi, hf_hub_download

        def download() -> None:
            for file in HfApi().model_info(self.source, revision=snapshot.name, timeout=TIMEOUT_SECONDS).siblings or ():
                if is_model_file(file.rfilename) and not (snapshot / file.rfilename).is_file():
                    hf_hub_download(self.source, file.rfilename, revision=snapshot.name)

        with contextlib.suppress(Refusal):
            if self._has_model_files:
                ask_the_hub(self.key, self.source, download, waits=False)

    @property
    def _has_model_files(self) -> bool:
        """Returns whether these are a language model's weights, whose processor and other small files an export
        carries."""
        return self.parts == (".",)

    def _snapshot(self) -> Path | None:
        """Returns the cache's folder for the revision, which may not exist, or None for a branch that it never saw."""
        with explaining_the_hub(self.key, self.source):
            model = cache_folder(self.source)
        with contextlib.suppress(OSError):
            ref = model / "refs" / (self.revision or "main")
            return model / "snapshots" / (ref.name if is_commit(self.revision) else ref.read_text().strip())
        return None

    def _lacking(self, snapshot: Path) -> str | None:
        """Returns the name of a file that is needed and is not there."""
        needed = [file for part in self.parts for file in _files_of_part(snapshot / part)] or _code_files(snapshot)
        return next((str(file.relative_to(snapshot)) for file in needed if not file.is_file()), None)

    def _download(self) -> Path:
        begun = self._snapshot()
        try:
            snapshot = ask_the_hub(self.key, self.source, lambda: self._request(begun))
        except Unreachable as refusal:
            if not (begun and begun.is_dir()):
                raise
            raise Unreachable(
                f"{refusal} The cache has only a part of it: {begun} lacks {self._lacking(begun)}."
            ) from None
        if lacking := self._lacking(snapshot):
            raise Refusal(
                f"{self} has no {lacking} on the Hub. Load it with its own library, write it with save_pretrained, "
                "and give that folder."
            )
        return snapshot

    def _request(self, begun: Path | None) -> Path:
        """Downloads the files, at the commit that the cache has begun: the plan was checked against its configs."""
        from huggingface_hub import HfApi, errors, hf_hub_download

        revision = begun.name if begun else self.revision
        try:
            listing = HfApi().model_info(self.source, revision=revision, timeout=TIMEOUT_SECONDS)
        except errors.RevisionNotFoundError:
            if revision == self.revision:
                raise
            return self._request(None)  # the branch's history has been rewritten
        listed = [file.rfilename for file in listing.siblings or ()]
        names = [name for name in listed if self._includes(name)]
        small = [name for name in names if not name.endswith(".safetensors")]
        if small and revision != listing.sha:  # a download by a branch's name has the cache note its commit
            hf_hub_download(self.source, small[0], revision=revision)
        snapshot = cache_folder(self.source) / "snapshots" / str(listing.sha)
        download = partial(hf_hub_download, self.source, revision=listing.sha)
        with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
            list(threads.map(download, small))
            # The tensors come last, so that a snapshot which has them all also has its small files. An index may give
            # its shards any names, as Qwen's FP8 releases do.
            needed = {file for part in self.parts for file in _files_of_part(snapshot / part)}
            tensors = [name for name in listed if name not in small and (name in names or snapshot / name in needed)]
            list(threads.map(download, tensors))
        return snapshot

    def _includes(self, name: str) -> bool:
        return any(fnmatchcase(name, each) for each in self.patterns) or (self._has_model_files and is_model_file(name))


def weight_files(config: Config, key: str, source: str, revision: str | None) -> Files:
    """Returns the files that hold the weights of the config's model, in the folder or the name that is given."""
    family = family_of(config)
    return Files(key, source, revision, family.weight_files, family.weight_folders(config.model))


def _files_of_part(folder: Path) -> Sequence[Path]:
    """Returns the files without which transformers or diffusers cannot load that folder."""
    if folder.name.startswith("tokenizer"):
        vocabularies = [folder / "tokenizer.json", folder / "spiece.model", folder / "vocab.json"]
        return [folder / "tokenizer_config.json", next(filter(Path.is_file, vocabularies), vocabularies[0])]
    stem = stem_of_part(folder.name)
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    # Where there are both, transformers takes the single file and diffusers the index.
    shards = None if stem == TRANSFORMERS and single.is_file() else (read_json(index) or {}).get("weight_map")
    tensors = [folder / str(name) for name in set(shards.values())] if isinstance(shards, dict) else []
    return [folder / "config.json", *(sorted(tensors) or [single])]


def _code_files(snapshot: Path) -> Sequence[Path]:
    """Returns the config, the modules of the classes that it names, and every module that those import."""
    classes = (read_json(snapshot / "config.json") or {}).get("auto_map") or {}
    named = [str(classes[name]) for name in _CLASSES_BUILT if name in classes]
    here = [each for each in named if "--" not in each]  # REPOSITORY--MODULE names the code of another model
    files = [snapshot / f"{each.rpartition('.')[0]}.py" for each in here]
    for file in files:  # the list grows as its files are read
        imported = _RELATIVE_IMPORT.findall(file.read_text(errors="replace")) if file.is_file() else []
        files += sorted({file.with_name(f"{module}.py") for module in imported} - set(files))
    return [snapshot / "config.json", *files]
