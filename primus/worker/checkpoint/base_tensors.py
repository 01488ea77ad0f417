"""Checks that a run has a place for every tensor of the model that it starts from, and keeps those it does not load."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from primus.errors import Refusal
from primus.io.files import atomic_folder, flush_to_disk
from primus.plugins import backend_of
from primus.runs.checkpoints import checkpoint_dir
from primus.runs.folder import RunFolder
from primus.training.tensors import open_weights, write_weights
from primus.weights.base_copy import DTYPES, MODEL_SETTINGS, UNTRAINED, BaseCopy
from primus.weights.description import starting_step
from primus.weights.quantised_tensors import Quantised, plain_tensors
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
    if base.untrained is not None and saves and not config.lora.rank:
        base = _with_saved_towers(rank, base, copy)
    return base.in_a_checkpoint()


def _with_saved_towers(rank: Rank, base: BaseCopy, copy: Path) -> BaseCopy:
    """Adds to the untrained tensors any towers in the checkpoint that the run goes on from. Its own will lack them."""
    config, earlier = rank.config, RunFolder(Path(rank.config.checkpoint.init_from or ""))
    if steps := rank.folder.saved_steps():
        checkpoint = checkpoint_dir(rank.folder, steps[-1])
    elif earlier.holds_run():
        checkpoint = checkpoint_dir(earlier, starting_step(config, earlier))
    else:
        return base
    known = base.untrained or {}
    towers = {
        name: each.to(getattr(torch, DTYPES.get(base.tensors[name][0], ""), each.dtype)).contiguous()
        for name, each in backend_of(config).exporter(config).towers_in(checkpoint, base)
        if name in base.tensors and name not in known
    }
    if not towers:
        return base
    files = open_weights(copy, TRANSFORMERS)
    others = {name: file.get_tensor(name).clone() for name, file in files.items()}
    with _new_folder(copy) as draft:
        write_weights((others | towers).items(), draft, TRANSFORMERS)
    return replace(
        base, untrained=known | {name: each.sha256() for name, each in plain_tensors(copy).items() if name in towers}
    )


@contextlib.contextmanager
def _new_folder(to: Path) -> Iterator[Path]:
    """Yields a draft to write safetensors files in, which then replaces the folder `to`."""
    with atomic_folder(to, draft=to.with_name(f".{to.name}")) as draft:
        yield draft
        for file in draft.iterdir():
            file.chmod(draft.stat().st_mode & 0o666)  # the library makes them readable by their owner alone
            flush_to_disk(file)
        shutil.rmtree(to, ignore_errors=True)


def _copy_tensors(folder: Path, names: Collection[str], to: Path) -> None:
    """Copies the named tensors into the new folder `to`. Another run's copy is hard-linked where that is possible."""
    draft = to.with_name(f".{to.name}")
    shutil.rmtree(to, ignore_errors=True)
    if folder.name == UNTRAINED:
        with contextlib.suppress(OSError), atomic_folder(to, draft=draft):
            shutil.copytree(folder, draft, copy_function=os.link, dirs_exist_ok=True)
        if to.is_dir():
            return
    with _new_folder(to):
        files, plain = open_weights(folder, TRANSFORMERS), plain_tensors(folder)
        quantised = {name: each for name in names if isinstance(each := plain[name], Quantised)}
        stored = [part for name in names for part in (quantised[name].parts.values() if name in quantised else [name])]
        write_weights(((name, files[name].get_tensor(name)) for name in stored), draft, TRANSFORMERS)
        if quantised:  # they stay as small as they were, and the config says how to read them
            shutil.copyfile(folder / MODEL_SETTINGS, draft / MODEL_SETTINGS)
