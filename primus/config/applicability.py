"""Decides which keys mean something for a run's model and task, and refuses a given key that would have no effect."""

import functools
from collections.abc import Sequence

from primus.config.keys import LENGTHS, PINS, Tree, is_section
from primus.config.schema import Config
from primus.errors import Refusal, did_you_mean
from primus.plugins import (
    KINDS,
    built_in_names,
    family_of,
    find,
    installed,
    objective_of,
    plugins_in_use,
    task_of,
)

_TASKS_WITH_A_SECTION = ("collectives", "preflight")
_SHOWN_IF_SET = (
    *((key, None) for key in ("objective", "experiment", "branch.holdout_below", *PINS)),
    *((f"model.hf.{name}", None) for name in ("source", "config", "parameters")),
    ("model.trust_remote_code", False),
    *(("branch.parent", None), ("branch.step", 0), ("branch.trained", 0)),
)
"""Keys, each with its unset value, that are shown and saved only once they have another value."""


def applicable(config: Config, flat: Tree) -> Tree:
    """Returns `flat` without the keys that belong to another kind of model or another task."""
    sections = [*_other_tasks(config), *([] if config.searches else ["search"])]
    foreign = (*family_of(config).foreign_keys, *(f"{name}." for name in sections))
    return {key: flat[key] for key in flat if not key.startswith(foreign) and (key, flat[key]) not in _SHOWN_IF_SET}


def _other_tasks(config: Config) -> list[str]:
    return [name for name in _TASKS_WITH_A_SECTION if name != task_of(config).name]


@functools.cache
def _objective_sections() -> list[str]:
    """Returns the sections that are named after a built-in objective, such as `dpo`, and hold its keys."""
    return list(filter(is_section, built_in_names("objectives")))


def check_keys_apply(config: Config, given: frozenset[str]) -> None:
    """Refuses a given key that would have no effect on this run."""
    for key in sorted(given):
        if reason := why_unused(config, key):
            raise Refusal(reason)


def why_unused(config: Config, key: str) -> str | None:
    """Returns the message that says why the key would have no effect on this run, or None if it has one."""
    section, dot, rest = key.partition(".")
    if dot and section in _other_tasks(config):
        return f"{key} has no effect with task={config.task}. Add task={section}, or leave it out."
    if section == "plugins" and (name := rest.partition(".")[0]) not in [each.name for each in plugins_in_use(config)]:
        return f"{key} has no effect, since this run uses no plug-in named {name}.{_how_to_choose(config, name)}"
    if section == "search" and rest != "name" and not config.searches:
        return f"{key} has no effect without a search. Add -m search=optuna, or leave it out."
    if section == "branch":
        return f"{key} is set by the branch verb. Use `branch RUN --step N --to NEW`."
    if key == "kernels.context" and config.parallelism.cp == 1 and config.parallelism.name != "auto":
        return f"{key} has no effect without context parallelism. Add parallelism.cp=2, or leave it out."
    if key == "optimizer.momentum" and config.optimizer.algorithm != "muon":
        return f"{key} applies only to Muon. Add optimizer.algorithm=muon, or set AdamW's optimizer.beta1."
    if key == "precision.all_gather" and config.lora.rank and family_of(config).reads_tokens:
        return f"{key} has no effect on a LoRA, which gathers FP8 weights as they are. Leave it out."
    if key == "lora.routed_experts" and not (config.lora.routed_experts or _has_experts_among_targets(config)):
        return f"{key}=false is for a LoRA with lora.targets=all, of a model that has routed experts. Leave it out."
    if section in _objective_sections() and objective_of(config).name != section:
        return f"{key} has no effect without {find('objectives', section).chosen_by}. Add that, or leave it out."
    if key.startswith((family := family_of(config)).unused_keys(config.model)):
        return f"{key} has no meaning for {config.model.name}, a {family.noun}. Leave it out, or choose another model."
    return None


def _has_experts_among_targets(config: Config) -> bool:
    return bool(config.lora.rank and config.lora.targets == "all" and config.model.n_moe_layers)


def check_one_length(stated: Sequence[str]) -> None:
    if len(lengths := [key for key in LENGTHS if key in stated]) > 1:
        raise Refusal(f"{lengths[0]} and {lengths[1]} both give the run's length. Leave one out.")


def check_typed_keys_have_effect(config: Config, typed: Sequence[str]) -> None:
    """Refuses typed keys that conflict, or that set up a launcher or a container which the run does not use.

    The site file may hold such keys, since they wait there for the runs that do use Slurm or a container.
    """
    check_one_length(typed)
    unused = {
        "launcher": config.runs_here and "on this machine. Add launcher=slurm",
        "container": config.container.name == "none" and "outside a container. Add container=docker",
    }
    for key in typed:
        if key.startswith("plan.untuned"):
            raise Refusal(f"{key} is recorded by tuning. Set the key of train itself, or tune=false.")
        group, dot, _ = key.partition(".")
        if dot and unused.get(group) and group not in typed and key != "launcher.wait":
            raise Refusal(f"{key} has no effect {unused[group]}.")


def _how_to_choose(config: Config, name: str) -> str:
    """Returns advice for a key of a plug-in that the run does not use."""
    if kind := next((kind for kind, each in installed() if each == name), None):
        group = KINDS[kind].key.removesuffix(".name").removesuffix(".kind")
        return f" Add {group}={name}, or leave the key out."
    return did_you_mean(name, [each.name for each in plugins_in_use(config)]) or " Install it, or leave the key out."
