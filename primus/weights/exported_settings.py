"""Makes an export's `config.json` and `generation_config.json` from its base's, with what the run changed."""

from typing import Any

from primus.config.schema import Config
from primus.data.chat.tokenizer import ChatTokenizer
from primus.data.tokenizer import Tokenizer
from primus.plugins import source_of
from primus.weights.architectures import HUGGING_FACE, Settings, stored_settings, text_section, without_runtime_fields
from primus.weights.base_copy import GENERATION_SETTINGS, MODEL_SETTINGS
from primus.weights.context import rope_of, stated_context
from primus.weights.hf_config import hf_config, stated_fields
from primus.weights.model_types import under_library_type, with_type_of
from primus.weights.quantisation import without_quantisation
from primus.weights.tensor_names import PREDICTION_LAYERS

DTYPE_FIELDS, CONTEXT = ("dtype", "torch_dtype"), "max_position_embeddings"
ROPE_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta")
TOKEN_FIELDS = ("_token_id", "suppress_tokens", "_words_ids")
"""The endings of the names of the fields that hold token ids."""
_SIZE_DEPENDENT = ("layer_types", "num_local_experts", "head_dim", "qk_head_dim", "transformers_version", *ROPE_FIELDS)


def exported_settings(
    config: Config, base: dict[str, Settings], tokenizer: Tokenizer | None, dtype: str | None
) -> dict[str, Settings]:
    """Returns the content of each of the two files, by file name.

    `tokenizer` is given only if it may differ from the base's, and `dtype` only if it does differ.
    """
    theirs, generation = base.get(MODEL_SETTINGS, {}), base.get(GENERATION_SETTINGS, {})
    settings = with_type_of(theirs, _with_changes(config, theirs)) if theirs else _without_a_base(config)
    settings = without_quantisation(settings)
    if tokenizer:
        ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id}
        named = (config.checkpoint.init_from, config.model.hf.source)
        is_untouched = source_of(config).is_synthetic or config.data.tokenizer in named
        stops = [stop for each in (settings, text_section(settings), generation) for stop in _stops_in(each)]
        if not (is_untouched or tokenizer.eos_id in stops):  # in another tokenizer, the base's ids are other tokens
            settings, generation = _with_ids(settings, ids), generation and _with_ids(generation, ids)
        settings = ids | settings
    if dtype:
        is_stated = any(map(settings.get, DTYPE_FIELDS))
        settings = _in_dtype(settings, dtype) | ({} if is_stated else {"torch_dtype": dtype})
    return {MODEL_SETTINGS: settings} | ({GENERATION_SETTINGS: generation} if generation else {})


def _with_changes(config: Config, theirs: Settings) -> Settings:
    """Returns the base's config, with the fields that the run has changed."""
    ours = hf_config(config)
    if config.model.family == HUGGING_FACE:
        is_same = under_library_type(without_runtime_fields(theirs)) == under_library_type(ours)
        return theirs if is_same else _runtime_fields(theirs) | ours
    stated, named = stated_fields(theirs), stated_fields(stored_settings(config.model))

    def is_changed(name: str, value: Any) -> bool:
        """Returns whether the export must state the field.

        A field that a named model's config leaves out has the library's default, and stays out. The exception is a tie
        of the embeddings that the run added.
        """
        if name in stated:
            return stated[name] != value
        return value is not None and (not named or name in named or (name == "tie_word_embeddings" and value))

    apart = ("architectures", CONTEXT, *ROPE_FIELDS)
    changed = theirs | {name: value for name, value in ours.items() if name not in apart and is_changed(name, value)}
    if not has_same_rope(theirs, ours):
        kept = {name: value for name, value in changed.items() if name not in ROPE_FIELDS}
        return kept | {name: ours[name] for name in (CONTEXT, *ROPE_FIELDS) if name in ours}
    return _with_longer_context(config, changed | {CONTEXT: theirs.get(CONTEXT) or ours[CONTEXT]})


def _with_longer_context(config: Config, settings: Settings) -> Settings:
    """Returns the config with the context that the run trained at, if that is longer. Chats' positions start again."""
    trained = max(config.model.context_len or 0, 0 if source_of(config).packs else config.train.seq_len)
    return settings | {CONTEXT: trained} if trained > (stated_context(settings) or 0) else settings


def has_same_rope(one: Settings, other: Settings) -> bool:
    """Returns whether two configs have the same rotary embedding, in whichever form they state it."""
    return rope_of(one) == rope_of(other)


def _runtime_fields(settings: Settings) -> Settings:
    return {name: settings[name] for name in settings.keys() - without_runtime_fields(settings).keys()}


def _without_a_base(config: Config) -> Settings:
    """Returns the config of a model that started from random weights.

    Such a model may have taken its config from a named model, and changed the sizes.
    """
    ours, named = hf_config(config), stored_settings(config.model)
    if config.model.family != HUGGING_FACE:
        if (context := named.get(CONTEXT)) and has_same_rope(named, ours):
            ours[CONTEXT] = max(context, config.train.seq_len, config.model.context_len or 0)
        ours = {name: value for name, value in named.items() if name not in _SIZE_DEPENDENT} | ours
    if (ours.get("pad_token_id") or 0) >= config.model.vocab_size:
        del ours["pad_token_id"]
    return ours


def without_absent_parts(config: Config, settings: Settings) -> Settings:
    """Returns the config without the prediction layers, and the custom code, that the run did not build or use."""

    def built(fields: Settings) -> Settings:
        return fields | {name: 0 for name in PREDICTION_LAYERS if fields.get(name)}

    kept = {name: value for name, value in settings.items() if name != "auto_map" or config.model.trust_remote_code}
    return built(kept) | ({"text_config": built(kept["text_config"])} if text_section(kept) is not kept else {})


def with_stops(files: dict[str, Settings], tokenizer: ChatTokenizer) -> dict[str, Settings]:
    """Returns the files, changed so that generation also stops at the tokens that end the template's answers."""
    generation, model = files.get(GENERATION_SETTINGS, {}), files[MODEL_SETTINGS]
    known = _stops_in(generation) or _stops_in(model) or _stops_in(text_section(model))
    taught = [number for stop in tokenizer.stops if (number := tokenizer.engine.token_to_id(stop)) is not None]
    if set(taught) <= set(_stops_in(generation) if generation else known):
        return files
    return files | {GENERATION_SETTINGS: generation | {"eos_token_id": list(dict.fromkeys([*known, *taught]))}}


def _stops_in(settings: Settings) -> list[int]:
    ids = settings.get("eos_token_id")
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _with_ids(settings: Settings, ids: Settings) -> Settings:
    kept = {name: value for name, value in settings.items() if not name.endswith(TOKEN_FIELDS)} | ids
    return kept | ({"text_config": _with_ids(kept["text_config"], ids)} if text_section(kept) is not kept else {})


def _in_dtype(settings: Settings, dtype: str) -> Settings:
    return {
        name: value and dtype if name in DTYPE_FIELDS else _in_dtype(value, dtype) if isinstance(value, dict) else value
        for name, value in settings.items()
    }
