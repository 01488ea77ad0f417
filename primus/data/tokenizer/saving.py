"""Writes a run's tokenizer into its checkpoints and exports."""

import json
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from primus.config.schema.data import Data
from primus.data.tokenizer import store
from primus.data.tokenizer.conversion import GENERIC_CLASS
from primus.data.tokenizer.files import (
    CHAT_TEMPLATE,
    DEFINITION,
    MODEL_SETTINGS,
    MORE_TEMPLATES,
    SETTINGS,
    SLOW_TOKENIZER_FILES,
    Files,
    content_of,
    has_code,
    in_folder,
    tokenizer_config,
)
from primus.data.tokenizer.loading import spec_of, tokenizer_files
from primus.data.tokenizer.spec import TokenizerSpec
from primus.data.versions import rules_of
from primus.errors import Refusal

_CLASS_SPECIFIC_SETTINGS = ("auto_map", "added_tokens_decoder", "fix_mistral_regex")


def tokenizer_copy(data: Data) -> dict[str, bytes]:
    """Returns the contents of a folder that gives the same ids wherever it is, under any release of transformers."""
    files = tokenizer_files(data)
    contents = _contents(files)
    if files and rules_of(data).uses_tokenizer_class:
        contents[store.SPEC_FILE] = store.dump(store.read(data.tokenizer, files), files)
    return contents


def save_tokenizer(data: Data, folder: Path, chat_template: str | None = None) -> None:
    """Writes the files from which `AutoTokenizer.from_pretrained(folder)` gives the run's ids.

    These are the tokenizer's original files if they give those ids beside the folder's `config.json`, which can change
    the tokenizer's class. Otherwise they are files for the generic class.
    """
    spec, files = spec_of(data), tokenizer_files(data)
    contents, present = _contents(files), _contents(in_folder(folder))
    if DEFINITION in contents and present.get(DEFINITION) == contents[DEFINITION]:
        contents = {name: each for name, each in present.items() if name in SLOW_TOKENIZER_FILES} | contents
    if chat_template:
        spec = replace(spec, splits_special_tokens=False)
        if contents.get(CHAT_TEMPLATE, str(spec.settings.get("chat_template")).encode()) != chat_template.encode():
            contents = {name: each for name, each in contents.items() if "chat_template" not in name}
            contents[CHAT_TEMPLATE] = chat_template.encode()
            if "chat_template" in (settings := tokenizer_config(files)):  # some programs read that field first
                del settings["chat_template"]
                contents[SETTINGS] = json.dumps(settings, indent=2).encode()
    _replace_files(folder, contents)
    if has_code(files) and rules_of(data).uses_tokenizer_class:
        return  # checking the files would take the tokenizer's custom code, which an export never runs
    if files and (folder / MODEL_SETTINGS).is_file():
        with suppress(Refusal):
            if store.read_anew(str(folder), in_folder(folder)).spec.encodes_as(spec):
                return
    templates = {name: each for name, each in contents.items() if "chat_template" in name}
    _replace_files(folder, templates | _generic_files(spec, has_template=CHAT_TEMPLATE in templates))


def _contents(files: Files) -> dict[str, bytes]:
    return {name: content_of(file) for name, file in files.items()}


def _generic_files(spec: TokenizerSpec, *, has_template: bool) -> dict[str, bytes]:
    """Returns files for transformers' generic class, which takes a definition as it is.

    A model's own class may rebuild parts of the definition.
    """
    dropped = (*_CLASS_SPECIFIC_SETTINGS, "split_special_tokens", *(["chat_template"] if has_template else []))
    settings = {key: value for key, value in spec.settings.items() if key not in dropped}
    settings |= {"tokenizer_class": GENERIC_CLASS}
    settings |= {"split_special_tokens": True} if spec.splits_special_tokens else {}
    return {DEFINITION: spec.engine().to_str().encode(), SETTINGS: json.dumps(settings, indent=2).encode()}


def _replace_files(folder: Path, contents: dict[str, bytes]) -> None:
    """Replaces a folder's tokenizer files with the given ones."""
    for name, file in in_folder(folder).items():
        if not name.endswith(".py"):  # the model's custom code may import it
            file.unlink()
    shutil.rmtree(folder / MORE_TEMPLATES, ignore_errors=True)
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
