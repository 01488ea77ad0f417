"""Keeps enough of a run's base model that an export can replace that model, even once it is gone.

Each checkpoint's `base/` has the model's small files and a list of its tensors. The tensors that the run does not load,
such as a vision tower's, are kept once, in the run's `untrained/`. A quantised model is recorded as its dequantised
twin, since that is what an export replaces.
"""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from primus.config.schema import Config
from primus.errors import Refusal
from primus.runs import migrate
from primus.runs.checkpoints import BASE, checkpoint_dir, in_use, is_intact, listed_files
from primus.runs.folder import RunFolder
from primus.weights.adapter import underlying_model
from primus.weights.architectures import Settings
from primus.weights.model_files import read_model_files
from primus.weights.quantisation import without_quantisation
from primus.weights.quantised_tensors import plain_tensors
from primus.weights.snapshots import Files, weight_files
from primus.weights.tensor_names import describe_parts

MODEL_SETTINGS, GENERATION_SETTINGS = "config.json", "generation_config.json"
UNTRAINED = "untrained"
DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}
"""The floating types that a model is trained in, by safetensors' names for them."""
_RECORD = "tensors.json"


@dataclass(frozen=True)
class BaseCopy:
    """The small files and the list of tensors of the model that a run descends from."""

    files: dict[str, bytes] = field(default_factory=dict)
    """The content of each config, processor, tokenizer, template and code file."""
    source: str | None = None
    """The name or folder of the published model. A run that descends from random weights has none."""
    revision: str | None = None
    tensors: dict[str, tuple[str, list[int]]] = field(default_factory=dict)
    """The type and the shape of each of the model's tensors. It is empty if the model was gone before a run read it."""
    untrained: dict[str, str] | None = None
    """The SHA-256 of each tensor that the run does not load. It is None if the run did not record them."""

    @classmethod
    def of_model(cls, config: Config, source: str, revision: str | None) -> "BaseCopy":
        """Returns the copy of a named model, or of an adapter's base.

        It is empty if the model is not on this machine.
        """
        with contextlib.suppress(Refusal, OSError):
            source, revision = underlying_model(source) or (source, revision)
            folder = weight_files(config, "checkpoint.init_from", source, revision).cached()
            if folder and MODEL_SETTINGS in (files := read_model_files(folder)):
                tensors = {name: (each.dtype, each.shape) for name, each in plain_tensors(folder).items()}
                return cls(files | {MODEL_SETTINGS: _dequantised(files[MODEL_SETTINGS])}, source, revision, tensors)
        return cls()

    @classmethod
    def of_run(cls, config: Config, folder: RunFolder) -> "BaseCopy | None":
        """Returns the newest intact copy in the run's checkpoints, or None if they have none."""
        for checkpoint in (checkpoint_dir(folder, step) for step in reversed(folder.saved_steps())):
            with in_use(checkpoint):
                names = [name for name in listed_files(checkpoint) or () if name.startswith(f"{BASE}/")]
                if names and all(is_intact(checkpoint, name) for name in names):
                    files = {name.removeprefix(f"{BASE}/"): (checkpoint / name).read_bytes() for name in names}
                    return cls(files, **migrate.upgrade_base_tensors(json.loads(files.pop(_RECORD, b"{}")), config))
        return None

    @property
    def is_complete(self) -> bool:
        """Returns False for a copy that was made while its model was out of reach."""
        return bool(self.tensors) or not self.source

    def in_a_checkpoint(self) -> dict[str, bytes]:
        """Returns the content of the copy's files, by their paths in a checkpoint."""
        record = {name: value for name, value in vars(self).items() if name != "files"}
        files = {_RECORD: json.dumps(record).encode()} | self.files
        return {f"{BASE}/{name}": content for name, content in files.items()}

    @property
    def settings(self) -> dict[str, Settings]:
        """Returns the model's config and generation config by file name, without any that is not valid JSON."""
        found = {}
        for name in self.files.keys() & {MODEL_SETTINGS, GENERATION_SETTINGS}:
            with contextlib.suppress(ValueError, TypeError):
                found[name] = dict(json.loads(self.files[name]))
        return found

    @property
    def dtype(self) -> str:
        """Returns the type that most of the model's matrices have."""
        kinds = Counter(DTYPES[kind] for kind, shape in self.tensors.values() if kind in DTYPES and len(shape) > 1)
        return max(kinds, key=kinds.__getitem__, default="float32")

    def published_files(self, config: Config) -> Files:
        return weight_files(config, "the run's base", self.source or "", self.revision)

    def find_untrained(self, config: Config, runs: Iterable[Path]) -> Path:
        """Returns a folder that has the untrained tensors unchanged: a copy in one of `runs`, or else the model's."""
        for folder in (run / UNTRAINED for run in runs):
            if self._is_in(folder):
                return folder
        with contextlib.suppress(Refusal):
            if self._is_in(folder := self.published_files(config).folder()):
                return folder
        raise Refusal(
            f"An export carries over {describe_parts(self.untrained or ())} from {self.source}. The run's copy in "
            f"{UNTRAINED}/ is gone or damaged, and so is that model's, or it has changed. Put either back."
        )

    def _is_in(self, folder: Path) -> bool:
        with contextlib.suppress(Refusal, OSError):
            stored, wanted = plain_tensors(folder), self.untrained or {}
            return bool(stored) and all(name in stored and stored[name].sha256() == wanted[name] for name in wanted)
        return False


def _dequantised(content: bytes) -> bytes:
    """Returns a `config.json` without its quantisation. Any other keeps its bytes."""
    with contextlib.suppress(ValueError, AttributeError):
        if (plain := without_quantisation(settings := json.loads(content))) != settings:
            return json.dumps(plain, indent=2).encode()
    return content
