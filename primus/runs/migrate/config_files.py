"""Renames and drops keys in the config files that a stored search composes its trials from.

The files are edited as YAML nodes, so that every value keeps the form in which it was typed.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from primus.config.files import HeldFiles
from primus.config.keys import is_section, key_types
from primus.config.retired import current_key
from primus.config.schema import Config
from primus.runs.migrate.keys import upgrade_command_line, upgrade_overrides, upgrade_references

_PACKAGE = re.compile(r"^#\s*@package\s+(\S+)", re.MULTILINE)
_GLOBAL = "_global_"
_SWEEPER_PARAMS = "hydra.sweeper.params."
_SWEEP_SECTIONS = {"overrides", "points"}
_VIDEO_ONLY_IN_SITE = ("lora.", "generate.prompt", "generate.every")
"""Before format version 3, a site's file gave these keys to video models alone."""
_MAP, _TEXT = "tag:yaml.org,2002:map", "tag:yaml.org,2002:str"


def upgrade_held_files(files: HeldFiles, version: int, any_trial: Callable[[], Config | None]) -> HeldFiles:
    """Returns a stored search's config files with current keys. A file that is not held yet is upgraded when read."""
    upgraded = _UpgradedFiles(files.texts, files.site)
    if version < 3 and (config := any_trial()) and config.unit == "tokens":
        upgraded.ignored_in_site = _VIDEO_ONLY_IN_SITE
    return upgraded


class _UpgradedFiles(HeldFiles):
    ignored_in_site: tuple[str, ...] = ()

    def read(self, path: Path, max_values: int) -> bytes:
        content = super().read(path, max_values)
        if (name := str(path.absolute())) not in self.texts:  # it is not YAML, which its reader explains
            return content
        ignored = self.ignored_in_site if name == self.site else ()
        self.texts[name] = _upgrade_file(path, self.texts[name], ignored)
        return self.texts[name].encode()


def _upgrade_file(path: Path, text: str, ignored: tuple[str, ...]) -> str:
    """Returns the text of a group's option, an experiment, a site's file or a sweep file, with current keys."""
    text = upgrade_references(text)
    if not isinstance(root := yaml.compose(text), MappingNode):
        return text
    header = _PACKAGE.search(text)
    package = header[1] if header else _default_package(path, root)
    before = yaml.serialize(root, allow_unicode=True)
    if package == _GLOBAL and {name.value for name, _ in root.value} <= _SWEEP_SECTIONS:
        for name, section in root.value:
            _upgrade_sweep_entry(section, lists_lines=name.value == "points")
    elif (package := _upgrade_settings(root, package, ignored)) == _GLOBAL:
        header = _PACKAGE.search(f"# @package {_GLOBAL}")
    after = yaml.serialize(root, allow_unicode=True)
    return text if after == before else f"{header[0]}\n{after}" if header else after


def _default_package(path: Path, root: MappingNode) -> str:
    """Returns the group of an option that names no package. Any other file may lie in a folder of the same name."""
    names = [str(name.value).partition(".")[0] for name, _ in root.value]
    is_global = all(name in ("defaults", "hydra") or name in key_types() or is_section(name) for name in names)
    return path.parent.name if is_section(path.parent.name) and not is_global else _GLOBAL


def _upgrade_settings(root: MappingNode, package: str, ignored: tuple[str, ...] = ()) -> str:
    """Edits the keys of a file that Hydra merges into `package`. Returns the package that the file needs now."""
    prefix = "" if package == _GLOBAL else f"{package}."
    renamed = list(_take_retired(root, prefix, ignored))
    if any(not key.startswith(prefix) for key, _ in renamed):
        _move_into_package(root, package)
        package, prefix = _GLOBAL, ""
    for key, value in renamed:
        is_param = key.startswith(_SWEEPER_PARAMS)  # the name of a parameter keeps its dots
        _put(root, key.removeprefix(prefix).split(".", _SWEEPER_PARAMS.count(".") if is_param else -1), value)
    return package


def _take_retired(mapping: MappingNode, prefix: str, ignored: tuple[str, ...]) -> Iterator[tuple[str, Node]]:
    """Removes retired and ignored keys from a mapping. Yields the new name and the value of each renamed key."""
    for name, value in list(mapping.value):
        key = current = prefix + str(name.value)
        if isinstance(value, MappingNode) and value.value:
            yield from _take_retired(value, f"{key}.", ignored)
            is_kept = bool(value.value)
        else:
            current = "" if key.startswith(ignored) else _current_name(key) or ""
            is_kept = current == key
        if not is_kept:
            mapping.value.remove((name, value))
        if current and current != key:
            yield current, value


def _current_name(key: str) -> str | None:
    if not key.startswith(_SWEEPER_PARAMS):
        return current_key(key)
    upgraded = upgrade_overrides([f"{key.removeprefix(_SWEEPER_PARAMS)}="])
    return _SWEEPER_PARAMS + upgraded[0].removesuffix("=") if upgraded else None


def _move_into_package(root: MappingNode, package: str) -> None:
    """Nests a file's keys under its package, so that it can set keys of other sections too."""
    settings = [(name, value) for name, value in root.value if name.value != "defaults"]
    root.value = [(name, value) for name, value in root.value if name.value == "defaults"]
    for entry in (entry for _, defaults in root.value for entry in defaults.value if isinstance(entry, ScalarNode)):
        if entry.value != "_self_" and "@" not in entry.value and not entry.value.startswith("/"):
            entry.value += f"@{package}"
    if settings:
        _put(root, package.split("."), MappingNode(_MAP, settings))


def _put(mapping: MappingNode, path: list[str], value: Node) -> None:
    for part in path[:-1]:
        inner = next((node for name, node in mapping.value if name.value == part), None)
        if not isinstance(inner, MappingNode):
            _put(mapping, [part], inner := MappingNode(_MAP, []))
        mapping = inner
    others = [(name, node) for name, node in mapping.value if name.value != path[-1]]
    mapping.value = [*others, (ScalarNode(_TEXT, path[-1]), value)]


def _upgrade_sweep_entry(entry: Node, *, is_word: bool = False, lists_lines: bool = False) -> None:
    """Edits a sweep file's overrides, which are a shell line, a list of words or a mapping. `points` lists those."""
    if isinstance(entry, MappingNode):
        _upgrade_settings(entry, _GLOBAL)
    elif isinstance(entry, SequenceNode):
        for item in list(entry.value):
            _upgrade_sweep_entry(item, is_word=not lists_lines)
            if isinstance(item, ScalarNode) and not (item.value or lists_lines):
                entry.value.remove(item)
    elif is_word:
        entry.value = "".join(upgrade_overrides([entry.value]))
    else:
        entry.value = upgrade_command_line(entry.value)
