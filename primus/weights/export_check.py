"""Compares a finished export with what the run recorded of its base. It reads only the files, and needs no torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from primus.config.convert import format_value
from primus.config.schema import Config
from primus.io.files import read_json
from primus.weights.architectures import HUGGING_FACE, Settings
from primus.weights.base_copy import DTYPES, GENERATION_SETTINGS, MODEL_SETTINGS, BaseCopy
from primus.weights.description import trained_dtype
from primus.weights.exported_settings import CONTEXT, DTYPE_FIELDS, ROPE_FIELDS, TOKEN_FIELDS, has_same_rope
from primus.weights.hf_config import hf_config
from primus.weights.model_files import TEMPLATE_FILES, TOKENIZER_FILES, matches, read_model_files
from primus.weights.shards import stored_tensors
from primus.weights.tensor_names import ROUTING_BIASES

_THE_CLASS = ("architectures", "model_type", "auto_map")


def unexplained(config: Config, base: BaseCopy, export: Path, dtype: str | None, *, is_whole: bool) -> list[str]:
    """Returns each difference that training does not explain. An adapter has neither the tensors nor the config."""
    if not base.tensors:
        return []
    found = list(_of_files(base, export))
    return [*_of_tensors(config, base, export, dtype), *_of_config(config, base, export), *found] if is_whole else found


def _of_tensors(config: Config, base: BaseCopy, export: Path, dtype: str | None) -> Iterator[str]:
    stored, untrained, wanted = stored_tensors(export), base.untrained or {}, trained_dtype(config, base, dtype)
    added = (name for name in stored if name not in base.tensors and not name.endswith(ROUTING_BIASES))
    yield from (f"it has {name}, which the base has not" for name in added)
    for name, (kind, shape) in base.tensors.items():
        chosen = "float32" if name.endswith(ROUTING_BIASES) else wanted
        if not (ours := stored.get(name)):
            yield f"it lacks {name}"
        elif ours.shape != shape:
            yield f"{name} is {ours.shape}, and was {shape}"
        elif ours.dtype != kind and DTYPES.get(ours.dtype, "") not in (chosen, dtype):
            yield f"{name} is in {ours.dtype}, and was in {kind}"
        elif name in untrained and ours.dtype == kind and ours.sha256() != untrained[name]:
            yield f"{name} has changed, though it was not trained"


def _of_config(config: Config, base: BaseCopy, export: Path) -> Iterator[str]:
    """A field may differ where the model was trained with the export's value, and the class may not."""
    settings, trained = read_json(export / MODEL_SETTINGS) or {}, hf_config(config)
    ours, as_trained = dict(_fields(settings)), dict(_fields(trained))
    for path, value in _fields(base.settings[MODEL_SETTINGS]):
        is_free = path[-1] in (*DTYPE_FIELDS, CONTEXT) or path[-1].endswith(TOKEN_FIELDS)
        is_stated = path in as_trained or config.model.family == HUGGING_FACE  # whose config says all
        is_trained = is_stated and ours.get(path) == as_trained.get(path)
        is_trained = is_trained or (path[0] in ROPE_FIELDS and has_same_rope(settings, trained))
        if ours.get(path) != value and (path[0] in _THE_CLASS or not (is_free or is_trained)):
            yield f"its config's {'.'.join(path)} is {format_value(ours.get(path))}, and was {format_value(value)}"


def _fields(settings: Settings) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in settings.items():
        inner = _fields(value) if isinstance(value, dict) else [((), value)]
        yield from (((name, *path), each) for path, each in inner)


def _of_files(base: BaseCopy, export: Path) -> Iterator[str]:
    """The tokenizer and the template are those that the run trained with, which need not be the base's."""
    ours = read_model_files(export) | {file.name: file.read_bytes() for file in export.glob("*.py")}
    for name, content in base.files.items():
        if name == MODEL_SETTINGS or (matches(name, TOKENIZER_FILES) and _has_tokenizer(ours)):
            continue
        if name not in ours:
            yield f"it lacks {name}"
        elif ours[name] != content and name != GENERATION_SETTINGS:
            yield f"its {name} has changed"


def _has_tokenizer(files: dict[str, bytes]) -> bool:
    return any(matches(name, TOKENIZER_FILES) and not matches(name, TEMPLATE_FILES) for name in files)
