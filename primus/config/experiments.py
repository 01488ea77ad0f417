"""Files that say what differs from the defaults: `--config-name`, `+experiment=`, and a `hydra/launcher` of one's own.

Hydra would merge them among the groups, where the recipe and the site beat them and YAML reads `1:30:00` as a number.
They are read as overrides instead.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from primus.config import keys
from primus.config.applicability import check_one_length
from primus.config.convert import format_value
from primus.config.groups import EXPERIMENT, GROUPS, PRIMARY, Catalog
from primus.config.hydra_keys import LAUNCHER, LAUNCHERS, PARAMS
from primus.config.interpolation import interpolate
from primus.config.override_files import choices_in, overrides_of_file, read_yaml
from primus.config.overrides import Override, expand
from primus.config.schema.launch import listed
from primus.errors import Refusal, did_you_mean

MAX_FILES = 50
"""That one experiment builds on."""
_SELF = "_self_"


def with_experiments(typed: Sequence[Override], catalog: Catalog) -> list[Override]:
    """From weakest to strongest: the primary config's overrides, the experiment's, and those that were typed."""
    stated = [each for each in (*_of_files(typed, catalog), *typed) if not each.key.startswith(PARAMS)]
    launchers = [each.value for each in stated if each.key == LAUNCHER]
    weakest = [each for name in launchers[-1:] for each in _read(LAUNCHER, name, catalog, [])]
    option = {each.key: each.value for each in weakest}.get("launcher", "slurm")
    in_place = (replace(each, key="launcher", value=option) if each.key == LAUNCHER else each for each in stated)
    return _without_replaced_options([*weakest, *in_place], catalog)


def with_sweeper_params(arguments: Sequence[str], catalog: Catalog) -> list[str]:
    """A sweep's arguments, after those that `hydra.sweeper.params` of its one experiment adds."""
    by_key = {each.partition("=")[0].lstrip("+~"): each for each in arguments}
    chosen, *others = expand([by_key[EXPERIMENT]] if EXPERIMENT in by_key else [], catalog, multirun=True)
    found = [each for point in (chosen, *others) for each in _of_files(point, catalog) if each.key.startswith(PARAMS)]
    if found and others:
        raise Refusal(f"{found[0].file} has a sweep of its own, so it cannot be one of several. Run it alone.")
    params = {each.key.removeprefix(PARAMS).lstrip("+"): format_value(each.value) for each in found}
    return [*(f"{key}={text}" for key, text in params.items() if key not in by_key), *arguments]


def _of_files(typed: Sequence[Override], catalog: Catalog) -> list[Override]:
    name = catalog.config_name
    stated = _read("", name, catalog, []) if name and name.removesuffix(".yaml") != PRIMARY else []
    chosen = {each.key: each.value for each in (*stated, *typed)}.get(EXPERIMENT)
    chosen = interpolate({EXPERIMENT: chosen}, catalog.resolver_cache)[EXPERIMENT]
    return stated + [each for name in listed(chosen or ()) for each in _read(EXPERIMENT, name, catalog, [])]


def _without_replaced_options(stated: Sequence[Override], catalog: Catalog) -> list[Override]:
    """A saved config's `hw:` with a `name` in it is that whole option, which must not live on under another's name."""
    last = {each.key: each.value for each in stated if each.key in GROUPS}
    replaced = [(each.file, each.key) for each in stated if each.file and last.get(each.key, each.value) != each.value]
    whole = {
        (file, group) for file, group in replaced if f"{group}.name" in keys.flatten(read_yaml(file, catalog.files))
    }
    return [each for each in stated if (each.file, each.key.partition(".")[0]) not in whole]


def _read(group: str, name: str, catalog: Catalog, opened: list[Path]) -> list[Override]:
    """With those of the files that its defaults list names. As in Hydra, its own come last unless `_self_` says not."""
    if group == LAUNCHER and name in LAUNCHERS:
        return [Override("launcher", LAUNCHERS[name], file=opened[-1])]
    opened.append(path := _find(group, name, catalog))
    if len(opened) > MAX_FILES:
        raise Refusal(f"The defaults of {opened[0]} lead back to themselves, or to over {MAX_FILES} files. Cut them.")
    tree = read_yaml(path, catalog.files)
    defaults = _entries(tree.pop("defaults", []), group)
    tree = {"hydra": {"launcher": tree}} if group == LAUNCHER and "hydra" not in tree else tree
    choices, own = (overrides_of_file(path, each, catalog) for each in ({"defaults": defaults}, tree))
    check_one_length([each.key for each in own if each.value is not None and not _is_saved(tree)])
    found: list[Override] = []
    for entry in dict.fromkeys([*(each for each in defaults if isinstance(each, str)), _SELF]):
        if entry == _SELF:
            found += own
        elif entry.lstrip("/") != PRIMARY:  # Primus's own, which every run starts from
            found += _read(*_place(entry, group, path, catalog), catalog, opened)
    chosen_by_key = [each for each in own if each.key in {choice.key for choice in choices}]
    return [*found, *choices, *chosen_by_key]


def _entries(defaults: Any, group: str) -> Any:
    """`- /experiment: base` in an experiment is the same as `- base`."""
    if not isinstance(defaults, list):
        return [] if defaults in ("", "~", "null") else defaults
    return [choices_in([each]).get(group, each) if group == EXPERIMENT else each for each in defaults]


def _is_saved(tree: keys.Tree) -> bool:
    """Whether it is a run's `config.yaml`, which has the steps that its length came to."""
    return "container" in tree and "train" in tree and "health" in tree


def _place(entry: str, group: str, including: Path, catalog: Catalog) -> tuple[str, str]:
    """The group and name of a file in a defaults list, which is looked for beside the one that names it first."""
    entry = entry.removesuffix(".yaml")
    if entry.startswith("/"):
        return (group, entry.removeprefix(f"/{group}/")) if entry.startswith(f"/{group}/") else ("", entry[1:])
    beside = including.parent / f"{entry}.yaml"
    return group, str(beside) if catalog.files.has(beside) and beside != including else entry


def _find(group: str, name: str, catalog: Catalog) -> Path:
    """By its name in a config folder, or by its path."""
    places = [root / group / f"{name.removesuffix('.yaml')}.yaml" for root in catalog.dirs]
    places += [Path(name).expanduser().absolute()] if name.lower().endswith((".yaml", ".yml")) else []
    if found := next((each for each in places if catalog.files.has(each)), None):
        return found
    known = [*catalog.options(group), *(LAUNCHERS if group == LAUNCHER else ())]
    typed = {"": "--config-name ", EXPERIMENT: f"+{group}="}.get(group, f"{group}=") + name
    raise Refusal(
        f"{typed} is not a file.{did_you_mean(name, known)} Use one of {', '.join(known)}, "
        f"put {Path(group, Path(name).name).with_suffix('.yaml')} in a --config-dir, or give a .yaml file's path."
    )
