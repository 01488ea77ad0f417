"""Writes a run's checkpoint as a folder that `transformers` or `diffusers` loads."""

import contextlib
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, get_args

from primus.config.places import worker_command
from primus.config.schema import RunConfig
from primus.errors import Refusal, RunFailure, one_of
from primus.hardware.match import has_torch
from primus.io.files import publish_folder, read_json, write_json
from primus.jobs.undo import Undo
from primus.launchers.containers.engines import provide_image
from primus.launchers.containers.mounts import Mount, export_mounts
from primus.launchers.containers.process import ContainerProcess, invocation
from primus.launchers.lifeline import Child
from primus.plugins import family_of
from primus.runs import checkpoints
from primus.runs.folder import RunFolder
from primus.weights import ExportDtype
from primus.weights.adapter import ADAPTER_SETTINGS, OWN_BASE, has_token_rows, read_adapter
from primus.weights.architectures import stored_settings
from primus.weights.base import base_of
from primus.weights.base_copy import BaseCopy
from primus.weights.description import base_copy, config_to_export
from primus.weights.export_check import unexplained
from primus.weights.export_options import ExportOptions
from primus.weights.hf_config import differences
from primus.weights.tensor_names import PREDICTION_LAYERS

_NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
_SHOWN = 5


def export(
    folder: RunFolder, to: Path, *, step: int | None, options: ExportOptions, inexact: bool, warn: Callable[[str], None]
) -> int:
    """Exports a step, by default the newest intact one, and returns it. `to` appears only once it is complete."""
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise Refusal(f"{to} is not empty. Give --to a new folder.")
    with _whole_checkpoint(folder, step, warn) as step:
        config = config_to_export(folder, step)
        _check_options(config, options)
        _check_exact(config, inexact, warn)
        has_own_base = _check_frozen_weights(config, folder, step, options, inexact, warn)
        base = base_copy(config, folder) if family_of(config).exports_like_base else BaseCopy()
        is_whole = options.merge or not config.lora.rank
        if is_whole or has_own_base:
            base = _with_all_parts(config, folder, base, inexact, warn)
        in_container = _uses_container(config, warn)
        with _scratch_beside(to) as scratch:
            (draft := scratch / "model").mkdir()
            family_of(config).write_export_settings(config, folder, step, draft, options.dtype, warn)
            if has_own_base:
                shutil.copytree(draft, scratch / OWN_BASE).rename(draft / OWN_BASE)
            arguments = ["export", str(folder.path), str(step), str(draft), json.dumps(vars(options))]
            with (scratch / "log").open("wb") as log:
                if in_container:
                    process = _start_in_container(config, arguments, folder, draft, base, log)
                else:
                    process = Child(worker_command(*arguments), log, env=os.environ | _NO_GPUS)
            try:
                process.wait()
            finally:
                process.end()
            if status := process.status:
                said = (scratch / "log").read_text(errors="replace")[-2000:]
                raise RunFailure(f"The export failed with status {status}:\n{said}")
            _compare(config, base, draft, options, is_whole=is_whole)
            if has_own_base:
                _compare(config, base, draft / OWN_BASE, options, is_whole=True)
                _name_own_base(draft, to)
            publish_folder(draft, to)
    return step


def _check_frozen_weights(
    config: RunConfig, folder: RunFolder, step: int, options: ExportOptions, inexact: bool, warn: Callable[[str], None]
) -> bool:
    """Refuses a LoRA whose base is needed and has changed. Returns whether the export must include that base.

    An adapter must include a base that peft could not load: a run's step, another adapter, or random weights.
    """
    if not config.lora.rank:
        return False
    frozen = base_of(checkpoint := checkpoints.checkpoint_dir(folder, step))
    if not frozen:
        return not options.merge
    is_no_model = bool(frozen.step or read_adapter(frozen.source))
    if options.merge or is_no_model or has_token_rows(checkpoint):
        frozen.folder(config)
    elif Path(frozen.source).is_absolute():
        try:
            frozen.folder(config)
        except Refusal as refusal:
            if Path(frozen.source).is_dir() and not inexact:
                raise Refusal(f"{refusal} Or add --allow-inexact, and load the adapter over a copy of them.") from None
            warn(f"{frozen.source} no longer holds the adapter's base. Load the adapter over a copy of it.")
    return is_no_model and not options.merge


def _with_all_parts(
    config: RunConfig, folder: RunFolder, base: BaseCopy, inexact: bool, warn: Callable[[str], None]
) -> BaseCopy:
    """Refuses an export that would lack parts of its base. Returns the base's copy, after any download."""
    settings = stored_settings(config.model)
    if base.source and not base.tensors and ("text_config" in settings or any(map(settings.get, PREDICTION_LAYERS))):
        with contextlib.suppress(Refusal):
            base.published_files(config).folder()
        if not (base := base_copy(config, folder)).tensors:
            lacks = f"{base.source} is gone or has changed, and this run has no copy of its untrained parts."
            if not inexact:
                raise Refusal(f"{lacks} Put it back, or add --allow-inexact to export without them.")
            warn(f"{lacks} The export is without them.")
    if base.untrained and not config.lora.rank:
        base.find_untrained(config, [folder.path])
    return base


def _compare(config: RunConfig, base: BaseCopy, model: Path, options: ExportOptions, *, is_whole: bool) -> None:
    if found := unexplained(config, base, model, options.dtype, is_whole=is_whole):
        more = f"; and {len(found) - _SHOWN:,} more" if found[_SHOWN:] else ""
        raise RunFailure(
            f"The export could not replace {base.source}, so it was not kept: {'; '.join(found[:_SHOWN])}{more}. "
            "Export with the release of transformers that trained the run."
        )


def _name_own_base(draft: Path, to: Path) -> None:
    """Points an exported adapter at the base that was exported inside it."""
    if settings := read_json(draft / ADAPTER_SETTINGS):  # a video model's LoRA has none
        own = {"base_model_name_or_path": str(to / OWN_BASE), "revision": None}
        write_json(draft / ADAPTER_SETTINGS, settings | own)


@contextlib.contextmanager
def _scratch_beside(to: Path) -> Iterator[Path]:
    """Yields a locked scratch folder beside `to`. It first removes any that a killed export to `to` left."""
    prefix = f".{to.name}.partial-export-"
    with Undo() as undo:
        undo.make_folder(to.parent)
        for earlier in map(RunFolder, to.parent.glob(f"{glob.escape(prefix)}*")):
            if earlier.lock_file.exists() and not earlier.is_locked():
                shutil.rmtree(earlier.path, ignore_errors=True)
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=to.parent))
        try:
            with RunFolder(scratch).lock():
                yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _check_exact(config: RunConfig, inexact: bool, warn: Callable[[str], None]) -> None:
    if found := differences(config.model):
        message = f"transformers cannot express {config.model.name} exactly: {'; '.join(found)}."
        if not inexact:
            raise Refusal(f"{message} Add --allow-inexact to export it all the same.")
        warn(message)


def _uses_container(config: RunConfig, warn: Callable[[str], None]) -> bool:
    """Returns whether to export in the run's image.

    The image is preferred if it can start here, since its torch wrote the checkpoint.
    """
    if config.container.name == "none":
        if not has_torch():
            raise Refusal("An export needs torch, and this Python has none. Install requirements.txt.")
        return False
    try:
        provide_image(config.container)
    except Refusal as refusal:
        if not has_torch():
            raise
        warn(f"Exporting with this machine's torch, and not in the run's image. {refusal}")
        return False
    return True


def _start_in_container(
    config: RunConfig, arguments: list[str], folder: RunFolder, draft: Path, base: BaseCopy, log: IO[bytes]
) -> Child:
    mounts = [Mount.at(folder.path), Mount.at(draft, writable=True), *export_mounts(config, base.source)]
    call = invocation(config, arguments, config.env | _NO_GPUS, mounts, label="export", with_gpus=False)
    return ContainerProcess(config.container, call, log)


def _check_options(config: RunConfig, options: ExportOptions) -> None:
    if options.dtype and options.dtype not in get_args(ExportDtype):
        raise Refusal(f"An export is in {one_of(get_args(ExportDtype))}, and not in {options.dtype}.")
    if options.merge and not config.lora.rank:
        raise Refusal("--merge adds a LoRA into the weights, and this run has none. Leave it out.")
    if options.original_keys and not family_of(config).has_original_keys:
        raise Refusal(f"--original-keys is for Wan models, and this run's is {config.model.name}. Leave it out.")


@contextlib.contextmanager
def _whole_checkpoint(folder: RunFolder, wanted: int | None, warn: Callable[[str], None]) -> Iterator[int]:
    """Yields the step to export, and keeps a live run from pruning it meanwhile."""
    saved = folder.saved_steps()
    if not saved:
        raise Refusal(f"{folder.path} has no checkpoint. Train with checkpoint.every set.")
    if wanted is not None and wanted not in saved:
        raise Refusal(f"{folder.path} has no checkpoint of step {wanted}. It has {', '.join(map(str, saved))}.")
    tried: set[int] = set()
    # The steps are listed again each time, since a live run may have pruned one and saved a newer one.
    while left := set([wanted] if wanted else folder.saved_steps()) - tried:
        tried.add(step := max(left))
        with checkpoints.in_use(path := checkpoints.checkpoint_dir(folder, step)):
            if not (damage := checkpoints.find_damage(path)):
                yield step
                return
        if os.path.lexists(path):
            warn(f"The checkpoint of step {step} is DAMAGED: {damage}.")
    raise Refusal(f"There is no whole checkpoint to export. Restore one in {folder.checkpoints} from a backup.")
