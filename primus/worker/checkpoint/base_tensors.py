"""Checks that a run has a place for every tensor of the model that it starts from, and keeps those it does not load."""

import contextlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from primus.errors import Refusal
from primus.io.files import atomic_folder, flush_to_disk
from primus.plugins import backend_of
from primus.training.tensors import open_weights, write_weights
from primus.weights.base_copy import UNTRAINED
from primus.weights.shards import TRANSFORMERS
from primus.weights.tensor_names import describe_parts
from primus.worker.rank import Rank


def check_starting_tensors(rank: Rank, folder: Path) -> None:
    """Fails a new run that would pass over a tensor in the files of `checkpoint.init_from`."""
    if rank.world.rank == 0:
        backend_of(rank.config).exporter(rank.config).check_pretrained(folder)


def keep_base(rank: Rank) -> dict[str, bytes]:
    """Keeps the base's untrained tensors in the run's folder, and returns the files of each checkpoint's `base/`."""
    config, is_new = rank.config, not rank.folder.saved_steps()
    if rank.world.rank or not config.checkpoint.init_from:
        return {}
    base = backend_of(config).exporter(config).base_to_keep(rank.folder)
    if not base.files:
        return {}
    if is_new and (parts := describe_parts(base.untrained or ())):
        rank.say(f"Not trained, and carried over into an export: {parts}.")
    copy, saves = rank.folder.path / UNTRAINED, config.checkpoint.every or config.checkpoint.keep_every
    # A LoRA keeps no copy, since its export needs the whole base anyway.
    if base.untrained and saves and not config.lora.rank and (is_new or not copy.is_dir()):
        with contextlib.suppress(Refusal):  # training needs none of them, and an export says what is missing
            earlier = (Path(each) for each in (config.branch.parent, config.checkpoint.init_from) if each)
            _copy_tensors(base.find_untrained(config, earlier), base.untrained, copy)
    return base.in_a_checkpoint()


def _copy_tensors(folder: Path, names: Collection[str], to: Path) -> None:
    """Copies the named tensors into the new folder `to`. Another run's copy is hard-linked where that is possible."""
    draft = to.with_name(f".{to.name}")
    shutil.rmtree(to, ignore_errors=True)
    if folder.name == UNTRAINED:
        with contextlib.suppress(OSError), atomic_folder(to, draft=draft):
            shutil.copytree(folder, draft, copy_function=os.link, dirs_exist_ok=True)
        if to.is_dir():
            return
    with atomic_folder(to, draft=draft):
        files = open_weights(folder, TRANSFORMERS)
        write_weights(((name, files[name].get_tensor(name)) for name in names), draft, TRANSFORMERS)
        for file in draft.iterdir():
            file.chmod(draft.stat().st_mode & 0o666)  # the library makes them readable by their owner alone
            flush_to_disk(file)
