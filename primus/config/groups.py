"""Finds the config groups and their options, and has Hydra compose a choice of them."""

import functools
import io
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import yaml
from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from primus.config import hydra_keys, keys
from primus.config.absent import absent_feature
from primus.config.files import ConfigFiles
from primus.config.interpolation import ResolverCache, interpolate
from primus.config.urls import local_path
from primus.errors import Refusal, did_you_mean
from primus.plugins import installed, package_path

GROUPS = ("model", "hw", "precision", "parallelism", "backend", "data", "launcher", "container", "task", "objective")
EXPERIMENT, PRIMARY = "experiment", "config"
NAMED_MODEL = "hugging_face/default"
"""The option of `model` that a Hugging Face name or folder starts from."""
MAX_VALUES = 2000
"""The most keys and values in one file of a group."""
_SHARE_FP8_RECIPES = ("fp8_delayed", "mxfp4")
"""The options of `precision` that take the recipe of `precision=fp8` where they have none of their own."""
_CURRENT_FILES = ConfigFiles()


def shipped(folder: str) -> Path:
    """Returns a folder of YAML files that comes with Primus: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent.parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


@functools.cache
def _plugin_dirs() -> list[Path]:
    packages = dict.fromkeys(filter(None, map(package_path, installed().values())))
    return [package / "conf" for package in packages if (package / "conf").is_dir()]


@dataclass(frozen=True)
class Catalog:
    """The config folders of one command. The user's come first, and can replace shipped files; plug-ins' come last."""

    user_dirs: tuple[Path, ...] = ()
    config_name: str | None = None
    multirun: bool = False
    resolver_cache: ResolverCache = field(default_factory=dict, compare=False)
    files: ConfigFiles = _CURRENT_FILES

    @classmethod
    def with_dirs(
        cls, folders: Sequence[str | os.PathLike[str]], config_name: str | None = None, *, multirun: bool = False
    ) -> "Catalog":
        paths = tuple(local_path(folder).expanduser().resolve() for folder in folders)
        for path in paths:
            if not path.is_dir():
                raise Refusal(f"--config-dir {path} is not a folder. Give a folder that holds model/, hw/, ...")
        return cls(paths, config_name, multirun)

    @property
    def dirs(self) -> tuple[Path, ...]:
        return (*self.user_dirs, shipped("conf"), *_plugin_dirs())

    def options(self, group: str) -> dict[str, Path]:
        pattern = "**/*.yaml" if group == EXPERIMENT else "*.yaml"
        files = ((root / group, path) for root in self.dirs[::-1] for path in (root / group).glob(pattern))
        found = {str(path.relative_to(folder).with_suffix("")): path for folder, path in files}
        return dict(sorted(found.items()))

    def has(self, group: str, option: str) -> bool:
        return any(self.files.has(root / group / f"{option}.yaml") for root in self.dirs)

    def compose(self, choices: Mapping[str, str]) -> keys.Tree:
        """Returns the flat values of the chosen options, of the other groups' defaults, and of the recipe."""
        return interpolate(self.unresolved(choices), self.resolver_cache)

    def unresolved(self, choices: Mapping[str, str]) -> keys.Tree:
        """Returns what `compose` does, with every `${...}` still unresolved."""
        for group, option in choices.items():
            if group != "recipe" and "/" not in option and self.has(group, option):
                continue
            known = ["none"] if group == "recipe" else list(self.options(group))
            if option not in known and (group, option) != ("model", NAMED_MODEL):
                others = " A Hugging Face model is given as ORG/NAME, or by its folder." if group == "model" else ""
                hint = absent_feature(f"{group}={option}") or did_you_mean(option, known)
                raise Refusal(f"{group}={option} is not an option.{hint} The options are {', '.join(known)}.{others}")
        return dict(_compose(self, tuple(sorted(choices.items()))))

    def defaults_list(self, choices: Mapping[str, str]) -> list[tuple[str, Path]]:
        """Returns the files that Hydra merges for those choices, weakest first, each with its package."""
        used = _loader(self).compute_defaults_list(PRIMARY, _hydra_overrides(self, choices), RunMode.RUN).defaults
        found = ([(each.package or "", root / f"{each.config_path}.yaml") for root in self.dirs] for each in used)
        return [first for files in found for first in [each for each in files if self.files.has(each[1])][:1]]


def vendor_variables(vendor: str) -> dict[str, str]:
    """Returns the environment variables that every option of `hw` sets for that vendor's GPUs."""
    return yaml.safe_load((shipped("conf") / "hw" / "vendor" / f"{vendor}.yaml").read_bytes())["hw"]["env"]


class _LimitedSource(FileConfigSource):
    """Hydra's reader of a config folder, made to read through `ConfigFiles`, which limits a file's size."""

    files = _CURRENT_FILES

    @staticmethod
    def scheme() -> str:
        return "folder"

    def is_config(self, config_path: str) -> bool:
        return self.files.has(Path(self.path, self._normalize_file_name(config_path)))

    def load_config(self, config_path: str) -> ConfigResult:
        if not self.files.has(file := Path(self.path, self._normalize_file_name(config_path))):
            return super().load_config(config_path)  # it raises Hydra's error for a missing file
        text = io.StringIO(self.files.read(file, MAX_VALUES).decode())
        text.name, header = str(file), self._get_header_dict(text.getvalue())
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", OmegaConf.load(text), header)


@functools.cache
def _loader(catalog: Catalog) -> ConfigLoaderImpl:
    # Hydra's own --config-dir is searched last, where a user's file would silently lose to the shipped one.
    version.setbase("1.3")
    setup_globals()
    SourcesRegistry.instance().register(_LimitedSource)
    search_path = create_config_search_path(None)
    for folder in catalog.dirs:
        search_path.prepend("main", f"{_LimitedSource.scheme()}://{folder}", SearchPathQuery(provider="schema"))
    loader = ConfigLoaderImpl(search_path)
    for source in loader.get_sources():
        if isinstance(source, _LimitedSource):
            source.files = catalog.files
    return loader


def _hydra_overrides(catalog: Catalog, choices: Mapping[str, str]) -> list[str]:
    """Returns the choices as Hydra's overrides, with the FP8 recipe for a precision that shares it."""
    overrides, precision = [f"{group}='{option}'" for group, option in choices.items()], choices.get("precision")
    if precision not in _SHARE_FP8_RECIPES or "recipe" in choices:
        return overrides
    own = _loader(catalog).compute_defaults_list(PRIMARY, overrides, RunMode.RUN).overrides.known_choices.get("recipe")
    if not own or not own.endswith(f"_{precision}") or catalog.has("recipe", own):
        return overrides
    shared = f"{own.removesuffix(precision)}fp8"
    return [*overrides, f"recipe='{shared}'"] if catalog.has("recipe", shared) else overrides


def _text_as_typed(catalog: Catalog, choices: Mapping[str, str], flat: keys.Tree) -> keys.Tree:
    """Reads the files again for the text keys that YAML made numbers of, as it makes 5400 of `time: 1:30:00`."""
    known = (key for key in flat if key in keys.key_types() or keys.open_map_of(key))
    became_numbers = {key for key in known if keys.is_text(key) and isinstance(flat[key], int | float)}
    typed: keys.Tree = {}
    for package, path in catalog.defaults_list(choices) if became_numbers else []:
        typed |= keys.flatten(
            yaml.load(catalog.files.read(path, MAX_VALUES), yaml.BaseLoader) or {}, f"{package}." if package else ""
        )
    return {key: typed[key] for key in became_numbers & typed.keys()}


@functools.cache
def _compose(catalog: Catalog, choices: tuple[tuple[str, str], ...]) -> keys.Tree:
    try:
        with warnings.catch_warnings(action="ignore"):
            overrides = _hydra_overrides(catalog, dict(choices))
            composed = _loader(catalog).load_configuration(PRIMARY, overrides, RunMode.RUN, from_shell=False)
        flat = keys.flatten(cast(keys.Tree, OmegaConf.to_container(composed)))
        chosen = {group: flat.get(f"hydra.runtime.choices.{group}") for group in (*GROUPS, "recipe")}
        flat = {key: value for key, value in flat.items() if not key.startswith("hydra.")} | hydra_keys.folder_in(
            flat, multirun=catalog.multirun
        )
        flat = {key: value for key, value in flat.items() if value is not None or not keys.is_section(key)}
        flat |= _text_as_typed(catalog, dict(choices), flat)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise Refusal(f"A config file cannot be used: {error}") from None
    except RecursionError:
        raise Refusal("A config file's defaults or references lead back to themselves. Break the circle.") from None
    names = {f"{group}.name": chosen[group] for group in GROUPS if f"{group}.name" in keys.key_types()}
    recipe = chosen["recipe"]
    return flat | names | {"recipe": recipe if recipe and recipe != "none" and catalog.has("recipe", recipe) else None}
