"""Which keys mean something for a model and a task. The others are refused when given, and never shown."""

from collections.abc import Sequence

from primus.config import keys
from primus.config.schema import Config
from primus.errors import Refusal
from primus.plugins import family_of, plugins_in_use, task_of

_TASKS_WITH_A_SECTION = ("collectives", "preflight")
_SHOWN_IF_SET = (("objective", None),)


def applicable(config: Config, flat: keys.Tree) -> keys.Tree:
    """`flat` without the keys of another kind of model, or of another task."""
    foreign = (*family_of(config).foreign_keys, *(f"{name}." for name in _other_tasks(config)))
    return {key: flat[key] for key in flat if not key.startswith(foreign) and (key, flat[key]) not in _SHOWN_IF_SET}


def _other_tasks(config: Config) -> list[str]:
    return [name for name in _TASKS_WITH_A_SECTION if name != task_of(config).name]


def check_keys_apply(config: Config, given: frozenset[str]) -> None:
    for key in sorted(given):
        if reason := why_unused(config, key):
            raise Refusal(reason)


def why_unused(config: Config, key: str) -> str | None:
    section, dot, rest = key.partition(".")
    if dot and section in _other_tasks(config):
        return f"{key} has no effect with task={config.task}. Add task={section}, or leave it out."
    if section == "plugins" and (name := rest.partition(".")[0]) not in [each.name for each in plugins_in_use(config)]:
        return f"{key} has no effect, since this run uses no plug-in named {name}. Choose it, or leave the key out."
    if key.startswith((family := family_of(config)).unused_keys(config.model)):
        kind = family.modality
        return f"{key} has no meaning for {config.model.name}, a {kind} model. Leave it out, or choose another."
    return None


def check_typed_keys_have_effect(config: Config, typed: Sequence[str]) -> None:
    """A site's Slurm and container settings are there for every run; typed ones are meant for this one."""
    unused = {
        "launcher": config.runs_here and "on this machine. Add launcher=slurm",
        "container": config.container.name == "none" and "outside a container. Add container=docker",
    }
    for key in typed:
        group, dot, _ = key.partition(".")
        if dot and unused.get(group) and group not in typed and key != "launcher.wait":
            raise Refusal(f"{key} has no effect {unused[group]}.")
