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
from primus.weights.quantised_tensors import OF_PARTS
from primus.weights.shards import stored_tensors
from primus.weights.tensor_names import ROUTING_BIASES

_CLASS_FIELDS = ("architectures", "model_type", "auto_map")


def unexplained(config: Config, base: BaseCopy, export: Path, dtype: str | None, *, is_whole: bool) -> list[str]:
    """Returns each difference between an export and its base that training does not explain.

    Tensors and the config are compared only if the export `is_whole`, since an adapter has neither.
    """
    if not base.tensors:
        return []
    found = list(_changed_files(base, export))
    return (
        [*_changed_tensors(config, base, export, dtype), *_changed_fields(config, base, export), *found]
        if is_whole
        else found
    )


def _changed_tensors(config: Config, base: BaseCopy, export: Path, dtype: str | None) -> Iterator[str]:
    stored, wanted = stored_tensors(export), trained_dtype(config, base, dtype)
    # A quantised tensor has other bytes in the export. Its parts were checked before they were dequantised.
    untrained = {name: digest for name, digest in (base.untrained or {}).items() if not digest.startswith(OF_PARTS)}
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


def _changed_fields(config: Config, base: BaseCopy, export: Path) -> Iterator[str]:
    """Yields the fields of `config.json` that differ from the base's.

    A field may differ if the model was trained with the export's value. The fields that name its class may not.
    """
    settings, trained = read_json(export / MODEL_SETTINGS) or {}, hf_config(config)
    ours, as_trained = dict(_fields(settings)), dict(_fields(trained))
    for path, value in _fields(base.settings[MODEL_SETTINGS]):
        is_free = path[-1] in (*DTYPE_FIELDS, CONTEXT) or path[-1].endswith(TOKEN_FIELDS)
        is_stated = path in as_trained or config.model.family == HUGGING_FACE  # its config states every field
        is_trained = is_stated and ours.get(path) == as_trained.get(path)
        is_trained = is_trained or (path[0] in ROPE_FIELDS and has_same_rope(settings, trained))
        if ours.get(path) != value and (path[0] in _CLASS_FIELDS or not (is_free or is_trained)):
            yield f"its config's {'.'.join(path)} is {format_value(ours.get(path))}, and was {format_value(value)}"


def _fields(settings: Settings) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each value of a nested config, with the names that lead to it."""
    for name, value in settings.items():
        inner = _fields(value) if isinstance(value, dict) else [((), value)]
        yield from (((name, *path), each) for path, each in inner)


def _changed_files(base: BaseCopy, export: Path) -> Iterator[str]:
    """Yields the base's small files that the export lacks or has changed.

    The tokenizer and the template may differ, since the export has those that the run trained with.
    """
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
