"""The frozen weights below a LoRA. Its checkpoints hold the adapter alone, and name them in `base.json`."""

import contextlib
import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

from primus.config.schema import Config
from primus.errors import Refusal
from primus.runs.checkpoints import FROZEN, MANIFEST, checkpoint_dir, is_intact
from primus.runs.files import read_json
from primus.runs.folder import RunFolder
from primus.weights.adapter import read_adapter
from primus.weights.snapshots import Files, weight_files

_SAMPLES, _SAMPLE_BYTES = 256, 4096


@dataclass(frozen=True)
class Base:
    source: str
    """A Hugging Face name or folder, or a run's folder."""
    revision: str | None
    step: int | None
    """Of a run."""
    fingerprint: str

    @classmethod
    def of(cls, config: Config, source: str, revision: str | None = None, step: int | None = None) -> "Base":
        return cls(source, revision, step, _fingerprint(cls(source, revision, step, "")._place(config), step))

    def __str__(self) -> str:
        return f"{self.source} at step {self.step}" if self.step else self.source

    def as_json(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode()

    def folder(self, config: Config) -> Path:
        """The model's, downloaded if need be, or the checkpoint's. Other weights in its place are refused."""
        place = self._place(config)
        if not place.is_dir():
            raise Refusal(f"The LoRA's base, {self}, is gone. Put it back, or a link to where it is now.")
        if _fingerprint(place, self.step) != self.fingerprint:
            raise Refusal(f"{self} no longer has the weights that the LoRA was trained on. Put those back.")
        return place

    def files(self, config: Config) -> Files:
        """Returns the files of a base that is a model, and not a run."""
        return weight_files(config, "the LoRA's base", self.source, self.revision)

    def _place(self, config: Config) -> Path:
        if self.step:
            return checkpoint_dir(RunFolder(Path(self.source)), self.step)
        return self.files(config).folder()


def base_of(checkpoint: Path) -> Base | None:
    """None for one that holds all its weights."""
    return Base(**(read_json(checkpoint / FROZEN) or {})) if is_intact(checkpoint, FROZEN) else None


def base_of_run(folder: str | None) -> Base | None:
    """That of its newest checkpoint that names one."""
    run = RunFolder(Path(folder or ""))
    steps = run.saved_steps() if folder and run.holds_run() else []
    return next(filter(None, (base_of(checkpoint_dir(run, step)) for step in reversed(steps))), None)


def require_base(config: Config, folder: str | None) -> None:
    """Before a launch, and so without a download."""
    if (base := base_of_run(folder)) and Path(base.source).is_absolute():
        base.folder(config)


def sources_below(config: Config) -> list[str]:
    """What the run's own checkpoints or its starting weights lead on to, for a container to see."""
    sources = [base.source for base in map(base_of_run, (config.run.dir, config.checkpoint.init_from)) if base]
    for source in [*sources, config.checkpoint.init_from or ""]:
        with contextlib.suppress(Refusal):
            while (adapter := read_adapter(source)) and (source := adapter.base) not in sources:
                sources.append(source)
    return sources


def _fingerprint(folder: Path, step: int | None) -> str:
    """Of a checkpoint's checksums; or of places all through a model's files, which is as quick at any size."""
    digest = hashlib.sha256()
    if step:
        files = (read_json(folder / MANIFEST) or {}).get("files", {})
        digest.update(json.dumps(files, sort_keys=True).encode())
    models = ("model*.safetensors", "adapter_model.safetensors", "transformer*/*.safetensors")
    for path in sorted(path for pattern in models for path in folder.glob(pattern)):
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return digest.hexdigest()
