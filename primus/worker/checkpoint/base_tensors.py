"""Checks that a run has a place for every tensor of the model that it starts from, and keeps those it does not load."""

import contextlib
import os
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from primus.config.schema import RunConfig
from primus.errors import Refusal
from primus.io.files import flush_to_disk, read_json
from primus.plugins import backend_of, family_of
from primus.training.tensors import open_weights, write_weights
from primus.weights.adapter import model_below
from primus.weights.base_copy import MODEL_SETTINGS, UNTRAINED, BaseCopy
from primus.weights.description import base_copy
from primus.weights.shards import TRANSFORMERS, stored_tensors
from primus.weights.tensor_names import Reading, describe_parts, own_reading, refuse_strays, refuse_unequal_ties
from primus.worker.rank import Rank


def reading_of(config: RunConfig, names: Collection[str]) -> Reading:
    """Returns what the run's backend loads of files with those tensors."""
    backend = backend_of(config).exporter(config)
    return backend.reading(config, names) if hasattr(backend, "reading") else own_reading(config.model, names)


def check_starting_tensors(rank: Rank, folder: Path) -> None:
    """Fails a new run that would pass over a tensor in the files of `checkpoint.init_from`."""
    if rank.world.rank == 0 and family_of(rank.config).modality == "language":
        check_tensors_of(rank.config, model_below(folder))


def check_tensors_of(config: RunConfig, folder: Path) -> None:
    source, stored = config.checkpoint.init_from or "", stored_tensors(folder)
    reading = reading_of(config, stored)
    refuse_strays(source, stored, reading, read_json(folder / MODEL_SETTINGS) or {})
    refuse_unequal_ties(source, stored, reading)


def keep_base(rank: Rank) -> dict[str, bytes]:
    """Keeps the base's untrained tensors in the run's folder, and returns the files of each checkpoint's `base/`."""
    config, is_new = rank.config, not rank.folder.saved_steps()
    if rank.world.rank or family_of(config).modality != "language" or not config.checkpoint.init_from:
        return {}
    base = base_copy(config, rank.folder)
    if not base.files:
        return {}
    if base.tensors and base.untrained is None:
        base = _with_untrained(config, base)
    if is_new and (parts := describe_parts(base.untrained or ())):
        rank.say(f"Not trained, and carried over into an export: {parts}.")
    own, saves = rank.folder.path / UNTRAINED, config.checkpoint.every or config.checkpoint.keep_every
    if base.untrained and saves and not config.lora.rank and (is_new or not own.is_dir()):  # a LoRA needs all its base
        with contextlib.suppress(Refusal):  # training needs none of them, and an export says what is missing
            earlier = (Path(each) for each in (config.branch.parent, config.checkpoint.init_from) if each)
            _copy(base.find_untrained(config, earlier), base.untrained, own)
    return base.in_a_checkpoint()


def _with_untrained(config: RunConfig, base: BaseCopy) -> BaseCopy:
    loaded, stored = reading_of(config, base.tensors).loaded, stored_tensors(base.published_files(config).folder())
    return replace(base, untrained={name: each.sha256() for name, each in stored.items() if name not in loaded})


def _copy(folder: Path, names: Collection[str], to: Path) -> None:
    """Another run's copy is shared where the file system allows. `to` appears only once it is whole."""
    draft = to.with_name(f".{to.name}")
    for each in (draft, to):
        shutil.rmtree(each, ignore_errors=True)
    if folder.name == UNTRAINED:
        with contextlib.suppress(OSError):
            shutil.copytree(folder, draft, copy_function=os.link).rename(to)
            return
        shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    files = open_weights(folder, TRANSFORMERS)
    write_weights(((name, files[name].get_tensor(name)) for name in names), draft, TRANSFORMERS)
    for file in draft.iterdir():
        file.chmod(draft.stat().st_mode & 0o666)  # the library makes them readable by their owner alone
        flush_to_disk(file)
    draft.rename(to)
