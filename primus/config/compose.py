"""Layers the sources of a config: groups, the recipe, the site's file, the command line."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from primus.config import keys
from primus.config.convert import from_flat, to_flat
from primus.config.groups import Catalog
from primus.config.keys import check_typed_keys_have_effect, why_unused
from primus.config.overrides import CHOICES, Override, expand
from primus.config.schema import Config, Request
from primus.config.schema.model import Model
from primus.config.secrets import refuse_secrets
from primus.errors import Refusal
from primus.plugins import exists, family_named, family_of, find

_BATCH = "train.local_batch_size"
_BENCHMARK = "benchmark."
_OF_A_SITES_VIDEO_RUNS = ("lora.", "generate.prompt", "generate.every")
"""Set there for video models, they must not turn a language model's run into a LoRA."""
_RESUME_MAY_CHOOSE = {"launcher", "container"}
_LAYOUT_SIZES = {"nodes", "gpus_per_node", "parallelism.tp", "parallelism.pp", "parallelism.cp"}


def compose(
    overrides: Sequence[Override], catalog: Catalog, detect_hw: Callable[[], str], named: Mapping[str, Any] = {}
) -> Request:
    """`overrides` go from weakest to strongest. `detect_hw` is asked only if none of them chooses `hw`.

    `named` has the keys of a model that was named, which count as those of a model's file do.
    """
    choices = {each.key: each.value for each in overrides if each.key in CHOICES}
    if "hw" not in choices:
        if (launcher := choices.get("launcher", "local")) != "local" and catalog.has("launcher", launcher):
            raise Refusal(
                f"launcher={launcher} needs hw=, since this machine says nothing of the cluster's GPUs. "
                f"Give one of {', '.join(catalog.options('hw'))}, or put `hw: NAME` in conf/site.yaml."
            )
        choices["hw"] = detect_hw()
    composed = catalog.compose(choices) | dict(named)
    usual = {key: value for key, value in composed.items() if not key.startswith(_BENCHMARK)}
    benchmark = {key.removeprefix(_BENCHMARK): composed[key] for key in composed.keys() - usual.keys()}

    values = [each for each in overrides if each.key not in CHOICES]
    flat = _apply(usual, values)
    if flat.get("data.kind") == "mock" and not flat.get("checkpoint.init_from"):
        usual |= benchmark
    flat = _apply(usual | _defaults_of_the_job(flat), values)
    if flat.get("checkpoint.on_stop") is None:
        flat["checkpoint.on_stop"] = flat.get("checkpoint.every") != 0
    given = frozenset(each.key for each in overrides if not each.remove and each.value is not None)
    refuse_secrets(flat)
    return Request(from_flat(_follow_references(flat)), given)


def _defaults_of_the_job(flat: keys.Tree) -> keys.Tree:
    """A model's file and a recipe are for pretraining, and fine-tuning wants other settings."""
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
    """Of the site's keys, those for another kind of model or another task are passed over."""
    request = compose([*site, *typed], catalog, detect_hw, named)
    check_typed_keys_have_effect(request.config, [each.key for each in typed])
    for_video = () if family_of(request.config).modality == "video" else _OF_A_SITES_VIDEO_RUNS
    relevant = [each for each in site if not (why_unused(request.config, each.key) or each.key.startswith(for_video))]
    return request if len(relevant) == len(site) else compose([*relevant, *typed], catalog, detect_hw, named)


def recompose(saved: Config, arguments: Sequence[str], *, as_branch: bool = False) -> Request:
    """A saved run, with some keys changed. The config folders are not read: they may have changed."""
    (overrides,) = expand(arguments, Catalog(), multirun=False)
    given = {each.key for each in overrides}
    may_choose = _RESUME_MAY_CHOOSE | ({"data"} if as_branch else set())
    if chosen := given & {*CHOICES, "run.dir"} - may_choose:
        if as_branch:
            ways_out = {"run.dir": "Give its folder with --to", "task": "dry_run=true shows its plan"}
            way_out = ways_out.get(min(chosen), "Set single keys, or start a new run with checkpoint.init_from")
            raise Refusal(f"A branch cannot choose another {min(chosen)}. {way_out}.")
        raise Refusal(f"A resume keeps its {min(chosen)}. To change it, run the first command again with run.dir set.")
    flat = to_flat(saved) | {"launcher.wait": False}
    for each in overrides:
        if each.key in may_choose:
            option = Catalog().compose({each.key: each.value})
            flat |= {key: option[key] for key in (f"{each.key}.name", f"{each.key}.kind") if key in option}
    if "checkpoint.init_from" in given:  # the commit was that of other weights
        flat["checkpoint.revision"] = None
    if saved.train.keep_gathered and given - set(keys.LENGTHS):  # there may no longer be room
        flat["train.keep_gathered"] = None
    if saved.train.defer_reduction == "all" and given - set(keys.LENGTHS):
        flat["train.defer_reduction"] = None
    if saved.train.fuse_projections and "precision.scaling" in given:  # in FP8 they would share a scale
        flat["train.fuse_projections"] = None
    if given & _LAYOUT_SIZES and "parallelism.dp_shard" not in given:
        replicated = saved.parallelism.dp_shard == 1 < saved.parallelism.dp_replicate
        flat["parallelism.dp_replicate" if replicated else "parallelism.dp_shard"] = -1
        flat["parallelism.ep"] = -1 if saved.parallelism.ep > 1 else 1
    decided = {"optimizer.lr", "train.seq_len", family_of(saved).companion}
    decided -= set(family_of(saved).foreign_keys)
    if saved.tune and not saved.plan.auto_checkpoint:
        decided.add("train.activation_checkpoint")
    changes = [each for each in overrides if each.key not in may_choose]
    refuse_secrets(_apply({}, changes))
    config = from_flat(_apply(flat, changes))
    check_typed_keys_have_effect(config, list(given))
    return Request(config, frozenset(given | decided))


def _apply(base: keys.Tree, overrides: Sequence[Override]) -> keys.Tree:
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


def _follow_references(flat: keys.Tree) -> keys.Tree:
    """`optimizer.warmup_steps=${train.steps}`. In text, `${...}` stays as typed."""
    known = to_flat(Config()) | flat
    for key, value in flat.items():
        reference = isinstance(value, str) and re.fullmatch(r"\$\{([\w.]+)\}", value)
        if reference and not keys.is_text(key):
            if reference[1] not in known:
                raise Refusal(f"{key}={value} refers to {reference[1]}, which is not a key.")
            flat[key] = known[reference[1]]
    return flat
