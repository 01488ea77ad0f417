"""What travels inside a checkpoint so that it can be exported by itself: its tokenizer and base settings."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path

from primus.config.convert import resolved, updated
from primus.config.schema import Config, RunConfig
from primus.data.chat.template import template_text
from primus.data.chat.turns import ChatTokenizer
from primus.data.hub_access import hub_file
from primus.data.tokenizer import BYTES, Tokenizer, find_files, load_tokenizer, needs_network, save_tokenizer
from primus.errors import Refusal
from primus.plugins import source_of
from primus.runs.checkpoints import (
    BASE,
    TEMPLATE,
    TOKENIZER,
    checkpoint_config,
    checkpoint_dir,
    is_intact,
    trained_config,
)
from primus.runs.files import read_json, write_json
from primus.runs.folder import RunFolder
from primus.weights.adapter import underlying_model
from primus.weights.architectures import HUGGING_FACE, Settings, stored_settings
from primus.weights.hf_config import hf_config, rope_of

MODEL_SETTINGS, GENERATION_SETTINGS = "config.json", "generation_config.json"
_MAX_ANCESTORS = 20
"""Folders that were renamed can make a run its own ancestor."""
# They describe code, layers or files that an export does not have, or are another spelling of what it states.
_OF_THE_BASES_FILES = (
    *("_name_or_path", "auto_map", "transformers_version", "dtype", "rope_parameters"),
    "num_nextn_predict_layers",
)
_FOLLOW_FROM_SIZES = ("layer_types", "num_local_experts", "head_dim", "qk_head_dim")


def describe_weights(config: Config, folder: RunFolder) -> dict[str, bytes]:
    """Each file's content, by its path in a checkpoint."""
    base = base_settings(config, folder, offline=True)
    files = {f"{BASE}/{name}": json.dumps(settings, indent=2).encode() for name, settings in base.items()}
    with contextlib.suppress(Refusal):  # mock data needs no tokenizer, and any other is refused by its loader
        if config.data.tokenizer != BYTES and not needs_network(config.data.tokenizer):
            found = find_files(config.data.tokenizer)
            files |= {f"{TOKENIZER}/{name}": file.read_bytes() for name, file in found.items()}
        if (source_of(config).packs or config.data.chat_template) and (template := template_text(config.data)):
            files[TEMPLATE] = template.encode()
    return files


def base_settings(config: Config, folder: RunFolder, *, offline: bool, depth: int = 0) -> dict[str, Settings]:
    """Those of the weights that a run started from, by file name. They may since have been removed."""
    for step in reversed(folder.saved_steps()):
        files = list((checkpoint_dir(folder, step) / BASE).glob("*.json"))
        if files and all(is_intact(checkpoint_dir(folder, step), f"{BASE}/{file.name}") for file in files):
            return {file.name: read_json(file) or {} for file in files}
    found: dict[str, Settings] = {}
    with contextlib.suppress(Refusal):
        if not (source := config.checkpoint.init_from) or depth > _MAX_ANCESTORS:
            return {}
        if (run := RunFolder(Path(source))).holds_run():
            earlier = trained_config(run)
            inherited = base_settings(earlier, run, offline=offline, depth=depth + 1)
            return exported_settings(earlier, inherited, None, "float32")
        source, revision = underlying_model(source) or (source, config.checkpoint.revision)
        for name in (MODEL_SETTINGS, GENERATION_SETTINGS):
            file = hub_file("checkpoint.init_from", source, name, offline, revision)
            if file and (settings := read_json(file)):
                found[name] = settings
    return found


def trained_tokenizer(folder: RunFolder, step: int) -> str:
    """The checkpoint's own copy, or else the name that it was trained with."""
    copy = checkpoint_dir(folder, step) / TOKENIZER
    return str(copy) if copy.is_dir() else checkpoint_config(folder, step).data.tokenizer


def config_to_export(folder: RunFolder, step: int) -> RunConfig:
    """A video model's encoders are too large to travel, so the run's config may know better where they are now."""
    config = resolved(checkpoint_config(folder, step))
    encoders = Path(config.model.video.encoders or "")
    if encoders.is_absolute() and not encoders.exists():
        return updated(config, {"model.video.encoders": folder.read_config().model.video.encoders})
    return config


def write_settings(
    config: RunConfig, folder: RunFolder, step: int, draft: Path, dtype: str, warn: Callable[[str], None]
) -> None:
    base, name = base_settings(config, folder, offline=False), trained_tokenizer(folder, step)
    if config.checkpoint.init_from and not base:
        warn(f"{config.checkpoint.init_from} is no longer here, so its context length and stop tokens are not kept.")
    copy = checkpoint_dir(folder, step) / TEMPLATE
    template = copy.read_text("utf-8") if copy.is_file() else None
    is_known = source_of(config).knows_tokenizer(config.data)
    try:
        if not is_known:
            raise Refusal("Its data was tokens already, and data.tokenizer did not say whose.")
        tokenizer = load_tokenizer(name)
    except Refusal as refusal:
        if is_known and not source_of(config).is_synthetic:
            raise
        warn(f"The export has no tokenizer, and the run used none. {refusal}")
        tokenizer = None
    else:
        save_tokenizer(name, draft, template)
    files = exported_settings(config, base, tokenizer, dtype)
    if template and tokenizer:
        files[GENERATION_SETTINGS] = _with_stops(
            files, ChatTokenizer(updated(config.data, {"tokenizer": name}), template)
        )
    for file, settings in files.items():
        write_json(draft / file, settings)


def _with_stops(files: dict[str, Settings], tokenizer: ChatTokenizer) -> Settings:
    """The generation settings, with the tokens that the model has been taught to end an answer with."""
    settings = files.get(GENERATION_SETTINGS, {})
    known = _as_list(settings.get("eos_token_id", files[MODEL_SETTINGS].get("eos_token_id")))
    taught = [number for stop in tokenizer.stops if (number := tokenizer.engine.token_to_id(stop)) is not None]
    return settings | {"eos_token_id": list(dict.fromkeys([*known, *taught]))}


def exported_settings(
    config: Config, base: dict[str, Settings], tokenizer: Tokenizer | None, dtype: str
) -> dict[str, Settings]:
    """By file name, with all of the base model's that training did not change."""
    theirs, generation = base.get(MODEL_SETTINGS) or stored_settings(config.model), base.get(GENERATION_SETTINGS, {})
    ours = hf_config(config) | {"torch_dtype": dtype}
    if config.model.family == HUGGING_FACE:  # its config is whole, but the tokens may be others
        theirs, ours = ours, {name: value for name, value in ours.items() if not name.endswith("_token_id")}
        if not config.model.trust_remote_code:
            ours.pop("auto_map", None)
    elif (context := theirs.get("max_position_embeddings")) and rope_of(theirs) == rope_of(ours):
        ours["max_position_embeddings"] = max(context, config.train.seq_len)
    kept = {name: value for name, value in theirs.items() if name not in (*_OF_THE_BASES_FILES, *_FOLLOW_FROM_SIZES)}
    if (kept.get("pad_token_id") or 0) >= config.model.vocab_size:
        del kept["pad_token_id"]
    if tokenizer:
        ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
        stops = [each for settings in (theirs, generation) for each in _as_list(settings.get("eos_token_id"))]
        is_untouched = source_of(config).is_synthetic or config.data.tokenizer in (
            config.checkpoint.init_from,
            config.model.hf.source,
        )
        if not (is_untouched or tokenizer.eos_id in stops):  # in another tokenizer, the base's ids are other tokens
            kept, generation = _without_token_ids(kept), generation and _without_token_ids(generation) | ids
        kept = ids | kept
    return {MODEL_SETTINGS: kept | ours} | ({GENERATION_SETTINGS: generation} if generation else {})


def _as_list(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _without_token_ids(settings: Settings) -> Settings:
    ids = ("_token_id", "suppress_tokens", "_words_ids")
    return {name: value for name, value in settings.items() if not name.endswith(ids)}
