"""Takes the model from what `model=` names, or else from the weights of `checkpoint.init_from`."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from primus.config import keys
from primus.config.compose import resolved_early
from primus.config.convert import to_flat, updated
from primus.config.groups import NAMED_MODEL, Catalog
from primus.config.limits import FAST_YAML
from primus.config.overrides import Override
from primus.config.places import absolute, name_or_absolute
from primus.config.schema import Config
from primus.config.schema.model import Model
from primus.data.tokenizer import has_tokenizer
from primus.errors import Refusal
from primus.io.hub import hub_file
from primus.plugins import backend_of, exists, family_of, find
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.weights import architectures
from primus.weights.adapter import ADAPTER_SETTINGS, underlying_model
from primus.weights.architectures import HUGGING_FACE, SIZES, Settings
from primus.weights.counting import stored_parameters
from primus.weights.exact import Inexact, exact_keys
from primus.weights.model_check import read_settings
from primus.weights.model_types import under_library_type
from primus.weights.resolve import balancing_handed_on
from primus.weights.routed_experts import why_experts_keep_their_code
from primus.weights.source import INIT_FROM, LORA_KEYS, REVISION
from primus.weights.tensor_names import untied_if_stored_so

_TRUST = "model.trust_remote_code"
_CAUSAL = ("ForCausalLM", "LMHeadModel")


def named_model(
    site: Sequence[Override], typed: Sequence[Override], catalog: Catalog
) -> tuple[list[Override], dict[str, Any]]:
    """Returns the config options that suit a named model, which override those given, and the model's keys.

    Both are empty if the model is an option of `conf/model`.
    """
    given = resolved_early([*site, *typed], catalog)
    if "model" in given:
        key, name = "model", given["model"]
        if "/" not in name and (not os.path.lexists(name) or catalog.has("model", name)):
            return [], {}
    elif given.get(INIT_FROM) and given.keys().isdisjoint(f"model.{size}" for size in SIZES):
        key, name = INIT_FROM, given[INIT_FROM]
    else:
        return [], {}

    source = name_or_absolute(name)
    if key == INIT_FROM and os.path.isdir(source) and not _holds_a_model(source) and not _continued_run(given):  # noqa: PTH112
        return [], {}  # the check of the weights says what the folder is instead
    try:
        named, why_inexact = _read(key, source, given)
    except Refusal:
        is_unseen = not Path(source).is_absolute() and not hub_file(key, source, "config.json", offline=True)
        if key == INIT_FROM and is_unseen and given.get("dry_run"):
            return [], {}  # a dry run does not need the Hub, and says what it could not check
        raise
    model = updated(Config(), named).model
    choices = {"model": _nearest_option(model, catalog)}
    asked = {each.key: given[each.key] for each in typed}  # a site's choice gives way
    if model.family == HUGGING_FACE:
        choices["backend"] = backend = asked.get("backend", "transformers")
        if exists("backends", backend) and find("backends", backend).builds_own_models:
            raise Refusal(f"backend={backend} cannot build {source} exactly: {why_inexact}. Leave backend out.")
    if (run := RunFolder(Path(source))).holds_run() and given.get(INIT_FROM, source) is not None:
        handed_on, backend = _as_it_ran(trained_config(run), given)
        named = named | handed_on
        if backend and "backend" not in asked:
            choices = {"backend": backend} | choices
    if "parallelism" not in given and model.n_moe_layers:
        choices["parallelism"] = _layout_of_experts(model, given)
    context = architectures.context_length(architectures.stored_settings(model))
    if context and choices["model"] == NAMED_MODEL:
        named["train.seq_len"] = min(context, Config().train.seq_len)
    return [Override(group, option) for group, option in choices.items()], named | {INIT_FROM: source}


def _layout_of_experts(model: Model, given: Mapping[str, Any]) -> str:
    """Returns the default option of `parallelism` for a model with experts: `fsdp_ep`, wherever that can work.

    A stored run keeps the option that it began with.
    """
    began_without = (earlier := _continued_run(given)) and earlier.parallelism.name == "fsdp"
    decides = {"model": model, _TRUST: given.get(_TRUST) is True}
    decides |= {f"{group}.name": str(given[group]) for group in ("container", "launcher") if group in given}
    cannot = given.get("model.moe.n_experts") == 0 or why_experts_keep_their_code(updated(Config(), decides))
    return "fsdp" if began_without or cannot else "fsdp_ep"


def _as_it_ran(earlier: Config, given: Mapping[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Returns the keys and the backend that a language model's run hands on.

    The keys are its LoRA's. The backend is kept where a LoRA needs it, or where it spares inference a conversion.
    """
    if not family_of(earlier).generates_text:
        return {}, None
    infers = exists("tasks", task := given.get("task", "train")) and find("tasks", task).only_infers
    of_lora = {key: value for key, value in to_flat(earlier).items() if key in LORA_KEYS and earlier.lora.rank}
    keeps_backend = (of_lora or infers) and exists("backends", earlier.backend.name) and backend_of(earlier).fine_tunes
    return of_lora, earlier.backend.name if keeps_backend else None


def _holds_a_model(folder: str) -> bool:
    has_settings = any(os.path.isfile(Path(folder, name)) for name in ("config.json", ADAPTER_SETTINGS))  # noqa: PTH113
    return has_settings or RunFolder(Path(folder)).holds_run()


def _read(key: str, source: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Returns a named model's keys, and the reason that TorchTitan cannot build it exactly, which is empty if it
    can."""
    if below := underlying_model(source):
        named, why = _read(key, below[0], {**given, INIT_FROM: below[0], REVISION: below[1]})
        return named | ({"data.tokenizer": source} if has_tokenizer(source) else {}), why
    earlier, is_here = _continued_run(given), Path(source).is_absolute()
    can_be_read = is_here and os.path.isfile(Path(source, "config.json"))  # noqa: PTH113
    if (run := RunFolder(Path(source))).holds_run():
        return _keys_of_run(trained_config(run)), "it was trained with backend=transformers"
    if earlier and source in (earlier.model.hf.source, earlier.checkpoint.init_from):
        if not earlier.model.hf.source and key == INIT_FROM:
            return _keys_of_run(earlier), ""
        # The Hub's branch may have moved since, and a folder may be gone.
        if earlier.model.hf.source == source and REVISION not in given and not can_be_read:
            named, why = _keys_of_settings(source, architectures.stored_settings(earlier.model), given)
            kept = {"model.hf.parameters": earlier.model.hf.parameters, "data.tokenizer": earlier.data.tokenizer}
            return named | kept | {REVISION: earlier.checkpoint.revision}, why
        if is_here and not can_be_read:
            return _keys_of_run(earlier), "it was trained with backend=transformers"

    is_weights = name_or_absolute(given.get(INIT_FROM) or source) == source
    file = hub_file(key, source, "config.json", False, given.get(REVISION) if is_weights else None)
    if not file or (is_here and not can_be_read):
        problem = "has no config.json" if os.path.isdir(source) else "is not a folder"  # noqa: PTH112
        problem = f"is not an option, and {problem}" if key == "model" else problem
        raise Refusal(f"{key}={source} {problem}. Give a Hugging Face name or folder, or a run's folder.")
    settings, commit = read_settings(file), None if is_here else file.parent.name
    _require_language_model(f"{key}={source}", settings)
    if not (
        earlier and earlier.model.tie_embeddings and RunFolder(earlier.folder).saved_steps()
    ):  # a run that began tied stays so
        settings = untied_if_stored_so(settings, file.parent)
    settings = settings if given.get(_TRUST) is True else under_library_type(settings)
    named, why = _keys_of_settings(source, architectures.without_runtime_fields(settings), given)
    if why and not architectures.knows_layers(settings):
        named["model.hf.parameters"] = stored_parameters(source, commit, settings)
    if not is_here or has_tokenizer(source):
        named["data.tokenizer"] = source
    is_from_scratch = given.get(INIT_FROM, source) is None  # otherwise the check of the weights records the commit
    return named | {REVISION: commit if is_from_scratch else None}, why


def _continued_run(given: Mapping[str, Any]) -> Config | None:
    """Returns the config of the run that `run.dir` already holds, if any."""
    if given.get("run.dir") and (folder := RunFolder(Path(absolute(given["run.dir"])))).holds_run():
        return trained_config(folder)
    return None


def _keys_of_run(earlier: Config) -> dict[str, Any]:
    """Returns the keys of the model that an earlier run trained.

    Trust in a repository's code is not handed on, and the check of the weights decides on YaRN.
    """
    flat = to_flat(earlier)
    wanted = [key for key in flat if key.startswith("model.") and key not in (_TRUST, "model.mla.yarn", *keys.PINS)]
    return {key: flat[key] for key in (*wanted, "data.tokenizer")} | balancing_handed_on(earlier.model)


def _require_language_model(named: str, settings: Settings) -> None:
    classes = settings.get("architectures") or []
    is_wrapper = "text_config" in settings or "vision_config" in settings
    has_other_names = is_wrapper or "AutoModelForCausalLM" in str(settings.get("auto_map"))
    endings = (*_CAUSAL, "ForConditionalGeneration", "Model") if has_other_names else _CAUSAL
    if not isinstance(settings.get("model_type"), str) or not isinstance(classes, list):
        raise Refusal(f"{named} has a config.json without a model_type, so it is no model of transformers.")
    if settings.get("is_encoder_decoder") or (classes and not any(str(each).endswith(endings) for each in classes)):
        raise Refusal(f"{named} is a {(classes or [settings['model_type']])[0]}. Primus trains causal language models.")
    try:
        sizes = architectures.stated_sizes(settings)
        updated(Config(), {f"model.{key}": size for key, size in sizes.items() if size})
    except (Refusal, TypeError) as error:
        raise Refusal(f"{named} has a config.json with a size that cannot be used: {error}") from None
    if missing := [SIZES[key][0] for key in architectures.REQUIRED if not sizes.get(key)]:
        raise Refusal(f"{named} has a config.json without {missing[0]}, which Primus plans by. Add it in a copy.")


def _keys_of_settings(source: str, settings: Settings, given: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Returns the keys for a `config.json`, and the reason that only transformers can build the model, if any."""
    try:
        if given.get(_TRUST) is True:
            raise Inexact(f"{_TRUST}=true asks for its own code")
        if (earlier := _continued_run(given)) and earlier.model.family == HUGGING_FACE:
            raise Inexact("it was trained with backend=transformers")
        shape, why = exact_keys(settings), ""
    except Inexact as reason:
        shape = {f"model.{key}": size for key, size in architectures.sizes_of(settings).items()}
        shape, why = shape | {"model.family": HUGGING_FACE}, str(reason)
    origin = {"model.name": Path(source).name, "model.hf.source": source, "model.hf.config": json.dumps(settings)}
    return _default_model() | shape | origin, why


@functools.cache
def _default_model() -> dict[str, Any]:
    return {key: value for key, value in to_flat(Config()).items() if key.startswith("model.")}


def _nearest_option(model: Model, catalog: Catalog) -> str:
    """Returns the option of `model` whose settings and recipes suit the model: by its name, or else by its shape."""
    if not model.hf.source and catalog.has("model", model.name):
        return model.name
    return _shipped_shapes().get(_shape(model), NAMED_MODEL)


@functools.cache
def _shipped_shapes() -> dict[tuple[Any, ...], str]:
    """Returns each shipped model's name by its shape. The files are read directly, since Hydra would take a second."""
    files = {name: yaml.load(file.read_bytes(), FAST_YAML) for name, file in Catalog().options("model").items()}
    stated = {name: keys.flatten(tree["model"]) for name, tree in files.items() if "model" in (tree or {})}
    return {_shape(updated(Model(), flat)): name for name, flat in stated.items() if "family" in flat}


def _shape(model: Model) -> tuple[Any, ...]:
    experts = (model.moe.n_experts, model.moe.top_k, model.moe.ffn_dim) if model.moe.n_experts else ()
    heads = (model.n_heads, model.kv_heads, model.head_size)
    return (
        model.family,
        model.dim,
        model.n_layers,
        model.ffn_dim,
        model.vocab_size,
        model.tie_embeddings,
        *heads,
        *experts,
    )
