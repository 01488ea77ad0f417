"""Reads a tokenizer's files as transformers' `AutoTokenizer` does.

Most classes rebuild parts of `tokenizer.json`, and some tokenizers have no such file. So transformers itself reads the
files, in a separate process, unless it is certain to take `tokenizer.json` as it is.
"""

import functools
import importlib.util
import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from primus.config.places import worker_command
from primus.data.tokenizer.files import (
    ADDED_TOKENS,
    DEFINITION,
    MODEL_SETTINGS,
    SETTINGS,
    SPECIAL_TOKENS,
    TEKKEN,
    Files,
    content_of,
    fields_of,
    folder_of,
    tokenizer_config,
)
from primus.data.tokenizer.spec import TokenizerSpec, engine_of, load_definition, new_spec
from primus.errors import Refusal
from primus.hardware.libraries import transformers_problem

GENERIC_CLASS = "PreTrainedTokenizerFast"
_GENERIC_CLASSES = (GENERIC_CLASS, "TokenizersBackend")
_SETTINGS_THAT_CHANGE_IDS = ("auto_map", "fix_mistral_regex", "model_specific_special_tokens")
_LISTS_OF_TOKENS = ("additional_special_tokens", "extra_special_tokens")
_PLAIN_SENTENCE = "The quick brown fox, 12 times.\nOnce more."


def model_fields(name: str, files: Files) -> dict[str, Any] | None:
    """Returns what the model's config says about the tokenizer's class, or None if `name` is a definition itself."""
    if DEFINITION in files and Path(name).is_file():
        return None
    file = folder_of(files) / MODEL_SETTINGS
    wanted = ["model_type", "model_name", "tokenizer_class"]
    wanted += ["transformers_version"] if tokenizer_config(files).get("fix_mistral_regex") else []
    return {key: value for key, value in fields_of(file if file.is_file() else None).items() if key in wanted and value}


def read_directly(name: str, files: Files, model: dict[str, Any] | None) -> TokenizerSpec | None:
    """Returns the spec of `tokenizer.json` as it is, if transformers would use its generic class and add no token.

    Otherwise it returns None.
    """
    settings = _settings(files, model)
    if (
        DEFINITION not in files
        or any(map(settings.get, _SETTINGS_THAT_CHANGE_IDS))
        or not _is_generic(settings, model or {})
    ):
        return None
    definition, engine = load_definition(name, files)
    try:
        if not _has_every_token(engine, files, settings):
            return None
    except (TypeError, KeyError, AttributeError):  # transformers will say what is wrong with the settings
        return None
    named = settings.get("extra_special_tokens")
    return new_spec(name, definition, engine, settings | (named if isinstance(named, dict) else {}))


def convert(name: str, files: Files, model: dict[str, Any] | None, *, trusts_code: bool) -> TokenizerSpec:
    """Returns the spec that transformers builds from the files."""
    original = load_definition(name, files)[1] if DEFINITION in files else None
    if problem := transformers_problem():
        raise Refusal(f"data.tokenizer={name} is read by transformers. {problem}")
    answer = _ask_transformers(files, model, trusts_code)
    if "error" in answer:
        raise _refusal(name, files, answer, offers_file=original is not None and model is not None)
    engine = engine_of(answer["definition"])
    if original and model is not None and _keeps_text(original) and not _keeps_text(engine):
        # Some published models name a class that does not fit their vocabulary, and it would drop every space.
        return read_directly(name, files, None) or convert(name, files, None, trusts_code=False)
    return new_spec(name, answer["definition"], engine, _settings(files, model) | answer["special_tokens"])


def _settings(files: Files, model: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the settings that transformers would use.

    It reads `special_tokens_map.json` only beside settings of the older form, and then prefers that file.
    """
    settings = tokenizer_config(files)
    if model is None:
        settings = {key: value for key, value in settings.items() if key != "auto_map"} | {
            "tokenizer_class": GENERIC_CLASS
        }
    return settings if "added_tokens_decoder" in settings else settings | fields_of(files.get(SPECIAL_TOKENS))


def _is_generic(settings: dict[str, Any], model: dict[str, Any]) -> bool:
    """Returns whether transformers would use its generic class.

    A type of model may bring a class where the settings name none, and a few types overrule the class that they name.
    """
    named = settings.get("tokenizer_class") or model.get("tokenizer_class")
    if named and named not in _GENERIC_CLASSES:
        return False
    table = _class_table()
    if named and (overruling := re.search(r"(?ms)^MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS\b.*?^}", table)):
        table = overruling[0]
    return not any(f'"{model[key]}"' in table for key in ("model_type", "model_name") if key in model)


@functools.cache
def _class_table() -> str:
    """Returns the source of the module that chooses the class, since importing it takes seconds."""
    package = importlib.util.find_spec("transformers")
    file = Path(package.origin if package and package.origin else "/").parent / "models/auto/tokenization_auto.py"
    return file.read_text("utf-8") if file.is_file() else ""


def _has_every_token(engine: Any, files: Files, settings: dict[str, Any]) -> bool:
    """Returns whether the definition already has every token that the settings name or add."""
    from tokenizers import AddedToken

    added = engine.get_added_tokens_decoder()
    named = [value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)]
    for tokens in (source.get(key) or () for source in (settings, tokenizer_config(files)) for key in _LISTS_OF_TOKENS):
        named += tokens.values() if isinstance(tokens, dict) else tokens
    if not {each if isinstance(each, str) else each["content"] for each in named} <= set(map(str, added.values())):
        return False
    if "added_tokens_decoder" in settings:
        described = {repr(AddedToken(**token)) for token in settings["added_tokens_decoder"].values()}
        return described <= set(map(repr, added.values()))
    return all(str(added.get(number)) == text for text, number in fields_of(files.get(ADDED_TOKENS)).items())


def _ask_transformers(files: Files, model: dict[str, Any] | None, trusts_code: bool) -> dict[str, Any]:
    """Returns the definition and special tokens that transformers makes of the files, or its error.

    It gets a copy of the files, so that its answer depends on nothing else.
    """
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "tokenizer")).mkdir()
        for name, file in files.items():
            if "/" not in name and not (name == TEKKEN and DEFINITION in files):
                (folder / name).write_bytes(content_of(file))
        if model is None:
            (folder / SETTINGS).write_text(json.dumps(_settings(files, model)))
        elif model:
            (folder / MODEL_SETTINGS).write_text(json.dumps(model))
        answer = Path(scratch, "answer.json")
        # tiktoken would keep a copy of the vocabulary, and transformers a copy of the tokenizer's custom code.
        environment = {"HF_HUB_OFFLINE": "1", "HF_MODULES_CACHE": f"{scratch}/modules", "TIKTOKEN_CACHE_DIR": ""}
        command = worker_command("convert-tokenizer", str(folder), str(answer), json.dumps(trusts_code))
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | environment)
        if done.returncode == 0:
            return json.loads(answer.read_text().replace(str(folder), "its folder"))
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return {"error": last_line or f"its process ended with status {done.returncode}"}


def _refusal(name: str, files: Files, answer: dict[str, Any], *, offers_file: bool) -> Refusal:
    as_it_is = f"give data.tokenizer={files[DEFINITION]} to take that file as it is" if offers_file else ""
    if answer.get("needs_trust"):
        return Refusal(
            f"data.tokenizer={name} needs the Python files of its own repository. Read them in {folder_of(files)}, "
            f"and if you trust them add data.trust_remote_code=true{as_it_is and '; or '}{as_it_is}."
        )
    return Refusal(
        f"data.tokenizer={name} cannot be loaded by transformers ({answer['error']}). "
        f"Save or download its files again, or {as_it_is or f'name a tokenizer that has a {DEFINITION}'}."
    )


def _keeps_text(engine: Any) -> bool:
    """Returns whether a plain sentence survives being encoded and decoded."""
    try:
        ids = engine.encode(_PLAIN_SENTENCE, add_special_tokens=False).ids
    except Exception:  # the library raises no narrower class for a word that a vocabulary lacks
        return False
    return engine.decode(ids).strip() == _PLAIN_SENTENCE
