"""Layers the sources of a config: groups, the recipe, the site file, experiments and the command line."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from primus.config import keys
from primus.config.applicability import check_typed_keys_have_effect, why_unused
from primus.config.convert import from_flat, to_flat
from primus.config.groups import Catalog
from primus.config.hydra_keys import LAUNCHER
from primus.config.interpolation import AS_TYPED, interpolate
from primus.config.overrides import CHOICES, NAME_A_FILE, Override, expand
from primus.config.schema import Config, Request
from primus.config.schema.effects import STATE
from primus.config.schema.model import Model
from primus.config.secrets import refuse_secrets
from primus.config.urls import refuse_urls
from primus.errors import Refusal
from primus.plugins import exists, family_named, family_of, find

MISSING = "???"
"""Hydra's mark for a value that must be given."""
_BATCH, _FUSED = "train.local_batch_size", "train.fuse_projections"
_ACCUMULATION, _SEQ_LEN = "train.grad_accum", "train.seq_len"
_GATHERED, _DEFERRED = "train.keep_gathered", "train.defer_reduction"
_FIND_THE_MODEL = ("checkpoint.init_from", "checkpoint.init_step", "checkpoint.revision", "run.dir")
_DECIDE_WHAT_APPLIES = {"task", "model", "data", "objective", "optimizer.algorithm", "search.name"}
_BENCHMARK = "benchmark."
_RESUME_MAY_CHOOSE = {"launcher", "container", "precision"}
_LAYOUT_SIZES = {"nodes", "gpus_per_node", "parallelism.tp", "parallelism.pp", "parallelism.cp"}


def compose(
    overrides: Sequence[Override], catalog: Catalog, detect_hw: Callable[[], str], named: Mapping[str, Any] = {}
) -> Request:
    """Composes a run from `overrides`, which go from weakest to strongest.

    `detect_hw` is called only if no override chooses `hw`. `named` holds the keys of a model that was given by its
    Hugging Face name or folder, and they count as the keys of a model's file do.
    """
    choices = {key: value for key, value in resolved_early(overrides, catalog).items() if key in CHOICES}
    if group := next((group for group, option in choices.items() if option == MISSING), None):
        raise Refusal(f"{group} is left open, as {MISSING}. Choose an option: {group}=...")
    if "hw" not in choices:
        if (launcher := choices.get("launcher", "local")) != "local" and catalog.has("launcher", launcher):
            raise Refusal(
                f"launcher={launcher} needs hw=, since the cluster's GPUs cannot be detected from here. "
                f"Give one of {', '.join(catalog.options('hw'))}, or put `hw: NAME` in the site file: "
                "conf/site.yaml of a checkout, or the file that PRIMUS_SITE names."
            )
        choices["hw"] = detect_hw()
    composed = catalog.unresolved(choices) | dict(named)
    usual = {key: value for key, value in composed.items() if not key.startswith(_BENCHMARK)}
    benchmark = {key.removeprefix(_BENCHMARK): composed[key] for key in composed.keys() - usual.keys()}

    values = [each for each in overrides if each.key not in CHOICES]
    stated = {each.key: each for each in values}
    literal = (
        (named.keys() - stated.keys())
        | {key for key in AS_TYPED if _is_as_typed(stated.get(key))}
        | {"model.hf.config"}
    )
    flat = interpolate(_apply(usual, values), catalog.resolver_cache, literal)
    if flat.get("data.kind") == "mock" and not flat.get("checkpoint.init_from"):
        usual |= benchmark
    usual |= _recipes_batch(usual, flat, stated.keys()) | _fine_tuning_defaults(flat)
    flat = interpolate(_apply(usual, values), catalog.resolver_cache, literal)
    if missing := [key for key in flat if flat[key] == MISSING and (key not in stated or stated[key].file)]:
        raise Refusal(f"{missing[0]} is left open, as {MISSING}. Give it a value: {missing[0]}=...")
    if flat.get(_BATCH) == "auto":  # it came from a ${...}, which _apply could not see
        flat |= {_BATCH: 1, "plan.auto_batch": True}
    if flat.get("checkpoint.on_stop") is None:
        flat["checkpoint.on_stop"] = flat.get("checkpoint.every") != 0
    refuse_secrets(flat)
    refuse_urls(flat)
    origins = {each.key: str(each.file or "") for each in overrides}
    return Request(from_flat(flat), _given_keys(overrides, flat), choices=choices, origins=origins)


def _is_as_typed(override: Override | None) -> bool:
    """Returns whether `${...}` in the override's value is left alone.

    A `hydra/launcher` file is a config group to Hydra, which would resolve even its shell lines, so Primus does too.
    """
    return override is not None and not (override.file and override.file.parent.match(LAUNCHER))


def resolved_early(overrides: Sequence[Override], catalog: Catalog) -> keys.Tree:
    """Returns the overrides' values by key, with `${...}` resolved in the keys that decide which files are read.

    A reference can be resolved here only if another override, or a default, holds its value.
    """
    given = {each.key: each.value for each in overrides}
    for key in (key for key in (*CHOICES, *_FIND_THE_MODEL) if "${" in str(given.get(key))):
        flat = {f"{name}.name" if name in CHOICES and keys.is_section(name) else name: given[name] for name in given}
        field = f"{key}.name" if key in CHOICES and keys.is_section(key) else key
        try:
            given[key] = interpolate(flat, catalog.resolver_cache, flat.keys() - {field})[field]
        except Refusal:
            if key in CHOICES:  # any other key is resolved again, with the whole config
                raise
    refuse_urls(given)
    return given


def _given_keys(overrides: Sequence[Override], flat: keys.Tree) -> frozenset[str]:
    """Returns the keys that count as set by the user.

    A later `~key` or `null` takes a key back, and `train.epochs` or `train.tokens` takes back `train.steps`.
    """
    last = {each.key: each for each in overrides}
    given = {key for key, each in last.items() if not each.remove and flat.get(key, each.value) is not None}
    by_steps = not (flat.get("train.epochs") or flat.get("train.tokens"))
    return frozenset(given if by_steps else given - {"train.steps"})


def _recipes_batch(usual: keys.Tree, flat: keys.Tree, stated: Collection[str]) -> keys.Tree:
    """Returns a language model's recipe's batch, for a run that is not the pretraining that it was written for.

    A fine-tune takes none of it. With longer samples, a pass and a step have at most the recipe's tokens if they can.
    """
    kind, family = str(flat.get("data.kind")), family_named(str(flat.get("model.family", Model.family)))
    if not usual.get("recipe") or family.unit != "tokens":
        return {}
    if flat.get("lora.rank") or (exists("data", kind) and find("data", kind).packs):
        return {_BATCH: 1, _ACCUMULATION: 1}
    sizes: list[Any] = [usual.get(_BATCH, 1), usual.get(_ACCUMULATION, 1), usual.get(_SEQ_LEN), flat.get(_SEQ_LEN)]
    sizes.append(flat.get("parallelism.cp", 1))
    if _BATCH in stated or not all(isinstance(each, int) and each > 0 for each in sizes):
        return {}
    local, passes, usual_length, length, cp = sizes
    if length <= usual_length * cp:
        return {}
    fewer = max(1, local * usual_length * cp // length)
    return {_BATCH: fewer, _ACCUMULATION: max(1, local * passes * usual_length * cp // length // fewer)}


def _fine_tuning_defaults(flat: keys.Tree) -> keys.Tree:
    """Returns the defaults of the data source and of a LoRA, which beat a model's and a recipe's pretraining values."""
    kind, family = str(flat.get("data.kind")), family_named(str(flat.get("model.family", Model.family)))
    return {
        **(find("data", kind).defaults if exists("data", kind) else {}),
        **(family.lora_defaults if flat.get("lora.rank") else {}),
    }


def compose_over_site(
    site: Sequence[Override],
    typed: Sequence[Override],
    catalog: Catalog,
    detect_hw: Callable[[], str],
    named: Mapping[str, Any] = {},
) -> Request:
    """Composes a run from the site file's overrides and, over them, the experiment's and the command line's (`typed`).

    A key of the site file applies to every run in which it has an effect, and is left out of the others.
    """
    request = compose([*site, *typed], catalog, detect_hw, named)
    config, on_command_line = request.config, [each.key for each in typed if not each.file]
    check_typed_keys_have_effect(config, on_command_line)
    from_site = [each for each in site if not why_unused(config, each.key)]
    relevant = [*from_site, *(each for each in typed if not _can_be_left_out(each, config, on_command_line))]
    if len(relevant) < len(site) + len(typed):
        request = compose(relevant, catalog, detect_hw, named)
    return replace(request, notes=_site_notes(from_site, typed))


def _site_notes(site: Sequence[Override], typed: Sequence[Override]) -> tuple[str, ...]:
    """Warns if the site file sets a key that decides which weights a run trains, such as `lora.rank`.

    The file is meant to describe a cluster, so whoever types the command does not expect that of it.
    """
    overridden, defaults = {each.key for each in typed}, to_flat(Config())
    deciding = [
        each
        for each in site
        if each.key in keys.tagged(STATE) and each.key not in overridden and each.value != defaults[each.key]
    ]
    if not deciding:
        return ()
    settings, removals = " ".join(map(str, deciding)), " ".join(f"'~{each.key}'" for each in deciding)
    return (
        f"The site file {deciding[0].file} changes what this run trains: {settings}. "
        f"To leave that out of this run, add {removals}. If it is meant for some runs only, move it to an experiment.",
    )


def _can_be_left_out(override: Override, config: Config, typed: Sequence[str]) -> bool:
    """Returns whether an experiment's key has no effect, and may be dropped without a refusal.

    Such a key is a mistake, unless it holds the default value, or the command line chose the task, model or data that
    it does not apply to.
    """
    if not (override.file and why_unused(config, override.key)):
        return False
    return bool(_DECIDE_WHAT_APPLIES.intersection(typed)) or override.value == to_flat(Config()).get(override.key)


def recompose(
    saved: Config, arguments: Sequence[str], given_before: Collection[str] = (), *, as_branch: bool = False
) -> Request:
    """Returns the request for a stored run with some keys changed, for a resume or a branch.

    The user's config folders are not read again, since they may have changed. `given_before` has the keys that any
    earlier start was given, which are not decided again.
    """
    (overrides,) = expand(arguments, Catalog(), multirun=False)
    given = {each.key for each in overrides}
    may_choose = _RESUME_MAY_CHOOSE | ({"data"} if as_branch else set())
    if chosen := given & {*CHOICES, *NAME_A_FILE, "run.dir"} - may_choose:
        if as_branch:
            ways_out = {"run.dir": "Give the new run's folder with --to", "task": "dry_run=true shows its plan"}
            way_out = ways_out.get(min(chosen), "Set single keys, or start a new run with checkpoint.init_from")
            raise Refusal(f"A branch cannot choose another {min(chosen)}. {way_out}.")
        raise Refusal(f"A resume keeps its {min(chosen)}. To change it, run the first command again with run.dir set.")
    flat = to_flat(saved) | {"launcher.wait": False}
    for each in overrides:
        if each.key == "precision":
            flat |= _in_precision(saved, each.value)
        elif each.key in may_choose:
            option = Catalog().compose({each.key: each.value})
            flat |= {key: option[key] for key in (f"{each.key}.name", f"{each.key}.kind") if key in option}
    for each in overrides:  # a recorded step or commit does not hold for other weights or data
        flat |= {pin: None for pin, source in keys.PINS.items() if each.key == source and each.value != flat[source]}
    may_lack_room = bool(given - set(keys.LENGTHS))
    is_open_again = {
        _GATHERED: may_lack_room and saved.train.keep_gathered,
        _DEFERRED: may_lack_room and saved.train.defer_reduction == "all",
        # In FP8, fused projections share a scale.
        _FUSED: flat["precision.name"] != saved.precision.name
        or (saved.train.fuse_projections and "precision.scaling" in given),
    }
    flat |= {key: None for key, is_open in is_open_again.items() if is_open and key not in given_before}
    if given & _LAYOUT_SIZES and "parallelism.dp_shard" not in given:
        replicated = saved.parallelism.dp_shard == 1 < saved.parallelism.dp_replicate
        flat["parallelism.dp_replicate" if replicated else "parallelism.dp_shard"] = -1
        flat["parallelism.ep"] = -1 if saved.parallelism.ep > 1 else 1
    decided = {"optimizer.lr", "train.seq_len", family_of(saved).encoder_key}
    decided -= set(family_of(saved).foreign_keys)
    decided |= {_GATHERED, _DEFERRED}.intersection(given_before)
    changes = [each for each in overrides if each.key not in may_choose]
    changed = _apply({}, changes).keys()
    flat = interpolate(flat := _apply(flat, changes), {}, (flat.keys() - changed) | set(AS_TYPED))
    refuse_secrets({key: flat[key] for key in changed & flat.keys()})
    refuse_urls({key: flat[key] for key in (changed | {"data.kind"}) & flat.keys()})
    config = from_flat(flat)
    check_typed_keys_have_effect(config, list(given))
    return Request(config, frozenset(given | decided))


def _in_precision(saved: Config, name: str) -> keys.Tree:
    """Returns the keys that change when a stored run goes on in the named precision.

    The keys that no option sets, such as `precision.reduce_dtype`, stay as long as they apply.
    """
    option = Catalog().compose({"precision": name})
    if name == saved.precision.name:
        return {}
    usual = to_flat(Config()) | option
    names = ["name", "scaling", "bits", "delayed", "all_gather"]
    names += [] if saved.precision.scaling and usual["precision.scaling"] else ["dtype", "output", "experts"]
    return {f"precision.{each}": usual[f"precision.{each}"] for each in names}


def _apply(base: keys.Tree, overrides: Sequence[Override]) -> keys.Tree:
    """Returns `base` with the overrides applied in order."""
    flat = dict(base)
    for each in overrides:
        if each.remove:
            flat.pop(each.key, None)
        elif each.key == _BATCH:
            flat["plan.auto_batch"] = each.value == "auto"
            flat |= {} if each.value == "auto" else {_BATCH: each.value}
        elif each.key in keys.LENGTHS and each.value is not None:
            flat |= {"train.epochs": None, "train.tokens": None, each.key: each.value}
        else:
            flat |= keys.flatten({each.key: each.value})
    return flat
