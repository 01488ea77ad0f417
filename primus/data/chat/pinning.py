"""Pins a run to the chat template that its launch checked, whatever becomes of the template's file."""

import contextlib
import hashlib
from collections.abc import Iterator
from pathlib import Path

from primus.config.convert import updated
from primus.config.schema import Config, RunConfig
from primus.data.tokenizer import needs_network
from primus.errors import Refusal
from primus.plugins import family_of, source_of, task_of
from primus.runs.checkpoints import TEMPLATE, checkpoint_config, checkpoint_dir
from primus.runs.folder import RunFolder

HASH = "data.template_sha256"


def pin_template(config: RunConfig, given: frozenset[str]) -> RunConfig:
    """Returns the config with the hash of its template. A resumed run keeps the hash that it has.

    So does a branch, unless it names a template.
    """
    data = config.data
    renders = config.generates or (source_of(config).packs and task_of(config).reads_data) or data.chat_template
    if not family_of(config).reads_tokens or not renders:
        return updated(config, {HASH: None})
    folder, step = next(_checkpoints(config), (None, 0))
    is_resume = bool(folder and folder.path != Path(config.branch.parent or ""))
    is_named_again = "data.chat_template" in given or (not folder and "data.path" in given)
    if is_resume or not is_named_again:
        if data.template_sha256:
            return config
        copy = folder and checkpoint_dir(folder, step) / TEMPLATE
        if (
            folder
            and copy
            and copy.is_file()
            and checkpoint_config(folder, step).data.chat_template == data.chat_template
        ):
            return updated(config, {HASH: _hash_of(copy.read_bytes())})  # its release did not record the hash
    if config.dry_run and unchecked_names(config):
        return config
    from primus.data.chat.template import template_text  # with Jinja

    text = template_text(data)
    return updated(config, {HASH: text and _hash_of(text.encode())})


def pinned_template(config: Config) -> str | None:
    """Returns the template with the run's hash, from a copy in the run's folder or checkpoints if there is one."""
    from primus.data.chat.template import template_text

    if not (wanted := config.data.template_sha256):
        return template_text(config.data)
    in_run_folder = [config.folder / TEMPLATE] if config.run.dir else []
    for copy in (*in_run_folder, *(checkpoint_dir(*each) / TEMPLATE for each in _checkpoints(config))):
        with contextlib.suppress(OSError):
            if _hash_of(content := copy.read_bytes()) == wanted:
                return content.decode()
    if _hash_of((text := template_text(config.data) or "").encode()) != wanted:
        raise Refusal(
            f"The chat template has changed since the run was launched, and the run's copy, {TEMPLATE}, is gone. "
            f"Put either back as it was, or give {HASH}=null to take it as it is now."
        )
    return text


def required_template(config: Config) -> str:
    """Returns the run's template, and refuses a run that has none."""
    from primus.data.chat.template import CHOICES

    if (text := pinned_template(config)) is None:
        raise Refusal(
            f"data.tokenizer={config.data.tokenizer} has no chat template, as is usual for a base model. {CHOICES}"
        )
    return text


def unchecked_names(config: Config) -> list[str]:
    """Lists the tokenizer, and the model that `data.chat_template` names, if they are still to be downloaded."""
    data = config.data
    model = data.chat_template if "/" in (data.chat_template or "") else None
    names = [f"data.tokenizer={data.tokenizer}"] if needs_network(data.tokenizer, data.tokenizer_revision) else []
    return names + ([f"data.chat_template={model}"] if model and needs_network(model) else [])


def _checkpoints(config: Config) -> Iterator[tuple[RunFolder, int]]:
    """Yields the run's checkpoints, newest first, and then the checkpoint that it branches from."""
    if config.run.dir and task_of(config).trains:
        yield from ((RunFolder(config.folder), step) for step in reversed(RunFolder(config.folder).saved_steps()))
    if config.branch.parent:
        yield RunFolder(Path(config.branch.parent)), config.branch.step


def _hash_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
