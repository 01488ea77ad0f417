"""Reads the files that say what differs from the defaults: `--config-name`, `+experiment=` and `hydra/launcher=`.

Hydra would merge them among the groups, where the recipe and the site file would beat them, and YAML would read
`1:30:00` as a number. Primus reads them as overrides instead.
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
from primus.config.retired import current_key
from primus.config.schema.launch import listed
from primus.errors import Refusal, did_you_mean

MAX_FILES = 50
"""The most files that one experiment may build on."""
_SELF = "_self_"


def with_experiments(typed: Sequence[Override], catalog: Catalog) -> list[Override]:
    """Returns the overrides of `--config-name`, the experiment and the command line, from weakest to strongest."""
    stated = [each for each in (*_file_overrides(typed, catalog), *typed) if not each.key.startswith(PARAMS)]
    launchers = [each.value for each in stated if each.key == LAUNCHER]
    weakest = [each for name in launchers[-1:] for each in _read(LAUNCHER, name, catalog, [])]
    option = {each.key: each.value for each in weakest}.get("launcher", "slurm")
    in_place = (replace(each, key="launcher", value=option) if each.key == LAUNCHER else each for each in stated)
    return _without_replaced_options([*weakest, *in_place], catalog)


def with_sweeper_params(arguments: Sequence[str], catalog: Catalog) -> list[str]:
    """Returns a sweep's arguments, preceded by those in its experiment's `hydra.sweeper.params`."""
    by_key = {each.partition("=")[0].lstrip("+~"): each for each in arguments}
    chosen, *others = expand([by_key[EXPERIMENT]] if EXPERIMENT in by_key else [], catalog, multirun=True)
    found = [
        each for point in (chosen, *others) for each in _file_overrides(point, catalog) if each.key.startswith(PARAMS)
    ]
    if found and others:
        raise Refusal(f"{found[0].file} defines a sweep, so it cannot be a point of another sweep. Run it alone.")
    params = {each.key.removeprefix(PARAMS).lstrip("+"): format_value(each.value) for each in found}
    return [*(f"{key}={text}" for key, text in params.items() if key not in by_key), *arguments]


def _file_overrides(typed: Sequence[Override], catalog: Catalog) -> list[Override]:
    name = catalog.config_name
    stated = _read("", name, catalog, []) if name and name.removesuffix(".yaml") != PRIMARY else []
    chosen = {each.key: each.value for each in (*stated, *typed)}.get(EXPERIMENT)
    chosen = interpolate({EXPERIMENT: chosen}, catalog.resolver_cache)[EXPERIMENT]
    return stated + [each for name in listed(chosen or ()) for each in _read(EXPERIMENT, name, catalog, [])]


def _without_replaced_options(stated: Sequence[Override], catalog: Catalog) -> list[Override]:
    """Drops a saved config's section, such as `hw:`, if a stronger override chooses another option of that group.

    A section with a `name` in it holds every value of that option, and they must not carry over to the new one.
    """
    last = {each.key: each.value for each in stated if each.key in GROUPS}
    replaced = [(each.file, each.key) for each in stated if each.file and last.get(each.key, each.value) != each.value]
    whole = {
        (file, group) for file, group in replaced if f"{group}.name" in keys.flatten(read_yaml(file, catalog.files))
    }
    return [each for each in stated if (each.file, each.key.partition(".")[0]) not in whole]


def _read(group: str, name: str, catalog: Catalog, opened: list[Path]) -> list[Override]:
    """Returns the overrides of a file, and of the files that its defaults list names.

    As in Hydra, the file's own keys come last, unless `_self_` puts them earlier.
    """
    if group == LAUNCHER and name in LAUNCHERS:
        return [Override("launcher", LAUNCHERS[name], file=opened[-1])]
    opened.append(path := _find(group, name, catalog))
    if len(opened) > MAX_FILES:
        raise Refusal(
            f"The defaults of {opened[0]} lead back to themselves, or to over {MAX_FILES} files. Shorten the list."
        )
    tree = read_yaml(path, catalog.files)
    defaults = _entries(tree.pop("defaults", []), group)
    tree = {"hydra": {"launcher": tree}} if group == LAUNCHER and "hydra" not in tree else tree
    if is_saved := _is_saved(tree):
        tree = {now: value for key, value in keys.flatten(tree).items() if (now := current_key(key))}
    choices, own = (overrides_of_file(path, each, catalog) for each in ({"defaults": defaults}, tree))
    check_one_length([each.key for each in own if each.value is not None and not is_saved])
    found: list[Override] = []
    for entry in dict.fromkeys([*(each for each in defaults if isinstance(each, str)), _SELF]):
        if entry == _SELF:
            found += own
        elif entry.lstrip("/") != PRIMARY:  # conf/config.yaml, which every run starts from anyway
            found += _read(*_place(entry, group, path, catalog), catalog, opened)
    chosen_by_key = [each for each in own if each.key in {choice.key for choice in choices}]
    return [*found, *choices, *chosen_by_key]


def _entries(defaults: Any, group: str) -> Any:
    """Returns the entries of a defaults list. In an experiment, `- /experiment: base` becomes `- base`."""
    if not isinstance(defaults, list):
        return [] if defaults in ("", "~", "null") else defaults
    return [choices_in([each]).get(group, each) if group == EXPERIMENT else each for each in defaults]


def _is_saved(tree: keys.Tree) -> bool:
    """Returns whether the file is a run's `config.yaml`, or what `--cfg job` printed.

    Such a file holds `train.steps` beside the epochs or tokens that gave them, and may hold keys since retired.
    """
    return "container" in tree and "train" in tree and "health" in tree


def _place(entry: str, group: str, including: Path, catalog: Catalog) -> tuple[str, str]:
    """Returns the group and name of a defaults list's entry. A file beside the including file comes first."""
    entry = entry.removesuffix(".yaml")
    if entry.startswith("/"):
        return (group, entry.removeprefix(f"/{group}/")) if entry.startswith(f"/{group}/") else ("", entry[1:])
    beside = including.parent / f"{entry}.yaml"
    return group, str(beside) if catalog.files.has(beside) and beside != including else entry


def _find(group: str, name: str, catalog: Catalog) -> Path:
    """Returns the file with that name in a config folder, or at that path."""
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
