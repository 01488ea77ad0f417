"""Identifies weights that a run relies on but does not hold: the frozen ones below a LoRA, or DPO's reference."""

import contextlib
import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from primus.config.schema import Config
from primus.errors import Refusal
from primus.io.digests import Digest, digest_of, is_unchanged
from primus.io.files import read_json
from primus.runs import migrate
from primus.runs.checkpoints import FROZEN, MANIFEST, checkpoint_dir, is_intact
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.weights.adapter import ADAPTER_SETTINGS, ADAPTER_WEIGHTS, read_adapter
from primus.weights.shards import DIFFUSERS, TRANSFORMERS, tensor_files
from primus.weights.snapshots import Files, weight_files

LORA_BASE, REFERENCE = "The LoRA's base", "DPO's reference"


@dataclass(frozen=True)
class Base:
    """The name of some weights, with hashes that show whether they have changed."""

    source: str
    """A Hugging Face name or folder, or a run's folder."""
    revision: str | None
    step: int | None
    """The step, if `source` is a run."""
    fingerprint: str
    """A hash of a checkpoint's checksums.

    For a model it is empty, or holds `migrate.sampled_fingerprint` if there are no digests.
    """
    digests: dict[str, Digest] = field(default_factory=dict, hash=False)
    """The digest of each of a model's files, by its name."""

    @classmethod
    def of(cls, config: Config, source: str, revision: str | None = None, step: int | None = None) -> "Base":
        """Hashes the weights at `source`. It reads all of a model's files, so one rank should do it for the others."""
        place = cls(source, revision, step, "")._place(config)
        if step:
            return cls(source, revision, step, _manifest_hash(place))
        return cls(source, revision, step, "", {name: digest_of(file) for name, file in _tensor_files(place).items()})

    @classmethod
    def read(cls, file: Path) -> "Base | None":
        if not (stored := read_json(file)):
            return None
        stored = migrate.upgrade_base(stored)
        digests = {name: Digest(*each) for name, each in stored.pop("digests").items()}
        return cls(**stored, digests=digests)

    def __str__(self) -> str:
        return f"{self.source} at step {self.step}" if self.step else self.source

    def as_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode()

    def folder(self, config: Config, role: str = LORA_BASE) -> Path:
        """Returns the folder of the model or the checkpoint, after any download.

        It refuses weights that have changed.
        """
        place = self._place(config)
        if not place.is_dir():
            raise Refusal(f"{role}, {self}, is gone. Put it back, or a link to where it is now.")
        if not self._is_in(place):
            raise Refusal(f"{role}, {self}, no longer has the weights that the run began with. Put those back.")
        return place

    def _is_in(self, place: Path) -> bool:
        if self.step:
            return _manifest_hash(place) == self.fingerprint
        if not self.digests:
            return migrate.sampled_fingerprint(place) == self.fingerprint
        files = _tensor_files(place)
        return files.keys() == self.digests.keys() and all(is_unchanged(files[at], self.digests[at]) for at in files)

    def files(self, config: Config) -> Files:
        """Returns the files of a base that is a model, and not a run."""
        return weight_files(config, "the LoRA's base", self.source, self.revision)

    def _place(self, config: Config) -> Path:
        if self.step:
            return checkpoint_dir(RunFolder(Path(self.source)), self.step)
        return self.files(config).folder()


def base_of(checkpoint: Path) -> Base | None:
    """Returns the frozen base of a LoRA's checkpoint, or None if the checkpoint holds all its weights."""
    return Base.read(checkpoint / FROZEN) if is_intact(checkpoint, FROZEN) else None


def base_of_run(folder: str | None) -> Base | None:
    """Returns the frozen base of the run's newest checkpoint that names one, or None."""
    run = RunFolder(Path(folder or ""))
    steps = run.saved_steps() if folder and run.holds_run() else []
    return next(filter(None, (base_of(checkpoint_dir(run, step)) for step in reversed(steps))), None)


def require_base(config: Config, base: Base | None, role: str = LORA_BASE) -> None:
    """Refuses a base on this machine that is gone or has changed. A base on the Hub is checked after its download."""
    if base and (base.step or base.files(config).cached()):
        base.folder(config, role)


def are_copies(config: Config, first: str, second: str) -> bool:
    """Returns whether two folders are copies of one run, or hold the same weights."""
    runs = [RunFolder(Path(each)) for each in (first, second)]
    with contextlib.suppress(Refusal, OSError):
        if all(run.holds_run() for run in runs):
            return read_result(runs[0]).run_id == read_result(runs[1]).run_id
        if all(run.path.is_absolute() and not run.holds_run() for run in runs):
            ours, theirs = ([each.content for each in Base.of(config, at).digests.values()] for at in (first, second))
            return bool(ours) and ours == theirs
    return False


def sources_below(config: Config) -> list[str]:
    """Returns the bases that the run's checkpoints and starting weights refer to, which a container must see."""
    sources = [base.source for base in map(base_of_run, (config.run.dir, config.checkpoint.init_from)) if base]
    for source in [*sources, config.checkpoint.init_from or ""]:
        with contextlib.suppress(Refusal):
            while (adapter := read_adapter(source)) and (source := adapter.base) not in sources:
                sources.append(source)
    return sources


def _tensor_files(folder: Path) -> dict[str, Path]:
    """Returns the files that hold a model's weights, by name. For an adapter, its base's files are included."""
    if adapter := read_adapter(folder):
        below = {f"base/{name}": file for name, file in _tensor_files(adapter.base_folder()).items()}
        return {ADAPTER_WEIGHTS: folder / ADAPTER_WEIGHTS, ADAPTER_SETTINGS: folder / ADAPTER_SETTINGS} | below
    parts = [tensor_files(part, DIFFUSERS) for part in folder.glob("transformer*/")]
    files = {file for part in parts or [tensor_files(folder, TRANSFORMERS)] for file in part.values()}
    return {str(file.relative_to(folder)): file for file in sorted(files)}


def _manifest_hash(checkpoint: Path) -> str:
    files = (read_json(checkpoint / MANIFEST) or {}).get("files", {})
    return hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()
