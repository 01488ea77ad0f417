"""Prepares the configs and tokenizer files that a checkpoint carries, and writes them into an export."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from primus.config.convert import resolved, updated
from primus.config.schema import Config, RunConfig
from primus.config.schema.data import Data
from primus.data.chat.pinning import pinned_template
from primus.data.chat.template import template_text
from primus.data.chat.tokenizer import ChatTokenizer
from primus.data.tokenizer import BYTES, Tokenizer, load_tokenizer, needs_network, save_tokenizer, tokenizer_copy
from primus.errors import Refusal
from primus.io.files import write_json
from primus.plugins import source_of
from primus.runs.checkpoints import TEMPLATE, TOKENIZER, checkpoint_config, checkpoint_dir
from primus.runs.folder import RunFolder
from primus.weights.base_copy import MODEL_SETTINGS, BaseCopy
from primus.weights.exported_settings import exported_settings, with_stops, without_absent_parts
from primus.weights.model_files import TEMPLATE_FILES, TOKENIZER_FILES, matches, read_model_files
from primus.weights.source import code_folder

_MAX_ANCESTORS = 20
"""A limit on the chain of runs that started from one another. Renamed folders can make that chain a circle."""


def describe_weights(config: Config) -> dict[str, bytes]:
    """Returns the content of the run's tokenizer files and chat template, by their paths in a checkpoint."""
    data, files = config.data, dict[str, bytes]()
    with contextlib.suppress(Refusal):  # mock data needs no tokenizer, and other data's loader refuses
        if data.tokenizer != BYTES and not needs_network(data.tokenizer, data.tokenizer_revision):
            files |= {f"{TOKENIZER}/{name}": content for name, content in tokenizer_copy(data).items()}
        if (source_of(config).packs or data.chat_template) and (template := pinned_template(config)):
            files[TEMPLATE] = template.encode()
    return files


def base_copy(config: Config, folder: RunFolder, depth: int = 0) -> BaseCopy:
    """Returns the copy of the base model in the run's checkpoints, or else what can be found without a download.

    If the run started from another run, its base is that run's export.
    """
    held = (stored := BaseCopy.of_run(config, folder)) or BaseCopy()
    if (stored and stored.is_complete) or not (source := config.checkpoint.init_from) or depth > _MAX_ANCESTORS:
        return held
    if not (earlier := RunFolder(Path(source))).holds_run():
        found = BaseCopy.of_model(config, source, config.checkpoint.revision)
        is_same = found.settings.get(MODEL_SETTINGS) == held.settings.get(MODEL_SETTINGS)
        is_usable = found.tensors and (is_same or not held.files)
        return found if is_usable else replace(held, source=source, revision=config.checkpoint.revision)
    with contextlib.suppress(Refusal), tempfile.TemporaryDirectory() as scratch:
        if earlier.saved_steps():
            earlier_config = config_to_export(earlier, step := starting_step(config, earlier))
            base = base_copy(earlier_config, earlier, depth + 1)
            if base.tensors or not held.files:
                _write_files(earlier_config, checkpoint_dir(earlier, step), base, Path(scratch), None, warn=None)
                return replace(base, files=read_model_files(Path(scratch)))
            return replace(base, files=held.files)
    return replace(held, source=source)


def starting_step(config: Config, earlier: RunFolder) -> int:
    """Returns the step of the earlier run that this one starts from, or the newest if that is gone."""
    step, steps = config.checkpoint.init_step, earlier.saved_steps()
    return step if isinstance(step, int) and step in steps else steps[-1]


def learnt_templates(config: Config) -> str:
    """Returns the text of the chat templates that came with the weights that a new run starts from."""
    base = base_copy(config, RunFolder(config.folder))
    if not base.source and (earlier := RunFolder(Path(config.checkpoint.init_from or ""))).holds_run():
        # Its tokenizer may come with a template that it was never trained with.
        file = checkpoint_dir(earlier, starting_step(config, earlier)) / TEMPLATE
        return file.read_text("utf-8") if file.is_file() else ""
    texts = []
    for name, content in base.files.items():
        with contextlib.suppress(ValueError, AttributeError):
            if name.endswith(".jinja"):
                texts.append(content.decode())
            elif name in ("tokenizer_config.json", "chat_template.json"):
                texts.append(str(json.loads(content).get("chat_template")))
    return "\n".join(texts)


def trained_tokenizer(folder: RunFolder, step: int) -> str:
    """Returns the path of the checkpoint's copy of its tokenizer, or else the name that it was trained with."""
    copy = checkpoint_dir(folder, step) / TOKENIZER
    return str(copy) if copy.is_dir() else checkpoint_config(folder, step).data.tokenizer


def config_to_export(folder: RunFolder, step: int) -> RunConfig:
    """Returns the config of the step's checkpoint.

    A video model's encoders are too large to copy into a checkpoint. If they have moved, their place is taken from the
    run's latest config.
    """
    config = resolved(checkpoint_config(folder, step))
    encoders = Path(config.model.video.encoders or "")
    if encoders.is_absolute() and not encoders.exists():
        return updated(config, {"model.video.encoders": folder.read_config().model.video.encoders})
    return config


def trained_dtype(config: Config, base: BaseCopy, asked: str | None) -> str | None:
    """Returns the type of an export's trained tensors, or None if each is to have the type that it has in the base.

    A run that computed in float32 would lose what it learnt in the base's 16 bits.
    """
    return asked or (None if base.tensors and config.precision.dtype != "float32" else "float32")


def write_settings(
    config: RunConfig, folder: RunFolder, step: int, draft: Path, dtype: str | None, warn: Callable[[str], None]
) -> None:
    """Writes all of a language model's export but its tensors."""
    base = base_copy(config, folder)
    _write_files(config, checkpoint_dir(folder, step), base, draft, trained_dtype(config, base, dtype), warn)
    if config.model.trust_remote_code and not any(draft.glob("*.py")):
        for file in code_folder(config).glob("*.py"):
            shutil.copyfile(file, draft / file.name)


def _write_files(
    config: RunConfig, checkpoint: Path, base: BaseCopy, to: Path, dtype: str | None, warn: Callable[[str], None] | None
) -> None:
    """Writes an export's configs and tokenizer. A file of the base that training left alone keeps its bytes.

    If `warn` is None, a tokenizer that cannot be loaded is left out and not refused.
    """
    copy, text = checkpoint / TOKENIZER, checkpoint / TEMPLATE
    data = updated(config.data, {"tokenizer": str(copy), "tokenizer_revision": None}) if copy.is_dir() else config.data
    template, of_base = text.read_text("utf-8") if text.is_file() else None, _tokenizer_files(base.files)
    tokenizer = _tokenizer(config, data, warn, is_needed=not of_base)
    is_base_tokenizer = copy.is_dir() and _agree(_tokenizer_files(read_model_files(copy)), of_base)
    files = exported_settings(config, base.settings, None if is_base_tokenizer else tokenizer, dtype)
    if not base.tensors:
        files[MODEL_SETTINGS] = without_absent_parts(config, files[MODEL_SETTINGS])
    if template and tokenizer:
        files = with_stops(files, ChatTokenizer(data, template))
    _write({name: each for name, each in base.files.items() if not (tokenizer and matches(name, TOKENIZER_FILES))}, to)
    for name, settings in files.items():
        if settings != base.settings.get(name):
            write_json(to / name, settings, allow_nan=True)  # Nemotron-H is published with a bare `Infinity`
    if tokenizer:
        # The tokenizer's own templates stay as they are, though the run has joined several of them into one.
        is_own = template == template_text(updated(data, {"chat_template": None}))
        save_tokenizer(data, to, None if is_own and str(template).startswith("{% if tools %}") else template)
        if _agree(_tokenizer_files(read_model_files(to)), of_base):  # the base may have more, for other programs
            _write(of_base, to)


def _tokenizer(
    config: RunConfig, data: Data, warn: Callable[[str], None] | None, *, is_needed: bool
) -> Tokenizer | None:
    """Loads the tokenizer to export, or returns None if the run trained without one."""
    is_known = source_of(config).knows_tokenizer(config.data)
    try:
        if not is_known:
            raise Refusal("Its data was tokens already, and data.tokenizer did not say whose.")
        return load_tokenizer(data)
    except Refusal as refusal:
        if warn and is_known and not source_of(config).is_synthetic:
            raise
        if warn and is_needed:
            warn(f"The export has no tokenizer, and the run used none. {refusal}")
        return None


def _tokenizer_files(files: dict[str, bytes]) -> dict[str, bytes]:
    """Returns the files that decide the token ids of a text."""
    return {name: files[name] for name in files if matches(name, TOKENIZER_FILES) and not matches(name, TEMPLATE_FILES)}


def _agree(some: dict[str, bytes], others: dict[str, bytes]) -> bool:
    """Returns whether there are files in `some`, and `others` has each with the same content."""
    return bool(some) and some.items() <= others.items()


def _write(files: dict[str, bytes], to: Path) -> None:
    for name, content in files.items():
        (to / name).parent.mkdir(exist_ok=True)
        (to / name).write_bytes(content)
