"""Writes a run's newest checkpoint as a folder that `transformers` or `diffusers` loads."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from primus.backends.protocol import ExportOptions
from primus.config.schema import RunConfig
from primus.data.tokenizer import load_tokenizer, save_tokenizer
from primus.dispatch.command import worker_command
from primus.dispatch.container import ContainerProcess, invocation
from primus.errors import Refusal, RunFailure
from primus.plan.engines import provide_image
from primus.plan.machine import has_torch
from primus.plan.mounts import Mount, export_mounts
from primus.runs import checkpoints
from primus.runs.files import write_json
from primus.runs.folder import RunFolder
from primus.weights.hf_config import differences, hf_config

_NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}


def export(
    folder: RunFolder, to: Path, *, step: int | None, options: ExportOptions, inexact: bool, warn: Callable[[str], None]
) -> int:
    """Returns the step that was exported. `to` appears only once it is whole."""
    config = folder.read_config()
    _check_options(config, options)
    fields = None if config.model.is_video else hf_config(config) | {"torch_dtype": options.dtype}
    if found := differences(config.model):
        message = f"transformers cannot express {config.model.name} exactly: {'; '.join(found)}."
        if not inexact:
            raise Refusal(f"{message} Add --allow-inexact to export it all the same.")
        warn(message)
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise Refusal(f"{to} is not empty. Give --to a new folder.")
    step = _choose_step(folder, step, warn)
    in_container = _uses_container(config, warn)

    to.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{to.name}-", dir=to.parent))
    try:
        (draft := scratch / "model").mkdir()
        if fields:
            write_json(draft / "config.json", fields | _write_tokenizer(config, draft, warn))
        arguments = ["export", str(folder.path), str(step), str(draft), json.dumps(vars(options))]
        with (scratch / "log").open("wb") as log:
            if in_container:
                status = _run_in_container(config, arguments, folder, draft, log)
            else:
                command = worker_command(*arguments)
                status = subprocess.call(command, stdout=log, stderr=log, env=os.environ | _NO_GPUS)
        if status:
            said = (scratch / "log").read_text(errors="replace")[-2000:]
            raise RunFailure(f"The export failed with status {status}:\n{said}")
        draft.replace(to)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return step


def _uses_container(config: RunConfig, warn: Callable[[str], None]) -> bool:
    """The run's own image if it can start here, since its torch wrote the checkpoint."""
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


def _run_in_container(config: RunConfig, arguments: list[str], folder: RunFolder, draft: Path, log: IO[bytes]) -> int:
    mounts = [Mount.at(folder.path), Mount.at(draft, writable=True), *export_mounts(config)]
    call = invocation(config, arguments, config.env | _NO_GPUS, mounts, label="export", with_gpus=False)
    process = ContainerProcess(config.container, call, log)
    try:
        process.wait()
    finally:
        process.remove()
    return process.inner_status


def _check_options(config: RunConfig, options: ExportOptions) -> None:
    if options.merge and not config.lora.rank:
        raise Refusal("--merge adds a LoRA into the weights, and this run has none. Leave it out.")
    if options.original_keys and not config.model.is_video:
        raise Refusal(f"--original-keys is for Wan models, and this run's is {config.model.name}. Leave it out.")


def _choose_step(folder: RunFolder, wanted: int | None, warn: Callable[[str], None]) -> int:
    saved = checkpoints.saved_steps(folder)
    if not saved:
        raise Refusal(f"{folder.path} has no checkpoint. Train with checkpoint.every set.")
    if wanted is not None and wanted not in saved:
        raise Refusal(f"{folder.path} has no checkpoint of step {wanted}. It has {', '.join(map(str, saved))}.")
    for step in [wanted] if wanted else saved[::-1]:
        if not (damage := checkpoints.find_damage(checkpoints.checkpoint_dir(folder, step))):
            return step
        warn(f"The checkpoint of step {step} is DAMAGED: {damage}.")
    raise Refusal(f"There is no whole checkpoint to export. Restore one in {folder.checkpoints} from a backup.")


def _write_tokenizer(config: RunConfig, draft: Path, warn: Callable[[str], None]) -> dict[str, int | None]:
    try:
        tokenizer = load_tokenizer(config.data.tokenizer)
    except Refusal as refusal:
        if config.data.kind != "mock":
            raise
        warn(f"The export has no tokenizer, and the run used none. {refusal}")
        return {}
    save_tokenizer(config.data.tokenizer, draft)
    return {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
