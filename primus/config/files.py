"""Reads the files that a config is composed from: as they are now, or as a search first found them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import yaml

from primus.config import keys
from primus.config.limits import check_limits
from primus.config.secrets import refuse_secrets


class ConfigFiles:
    """Reads config files as they are now."""

    def read(self, path: Path, max_values: int) -> bytes:
        check_limits(path, max_values)
        return path.read_bytes()

    def has(self, path: Path) -> bool:
        return path.is_file()

    def site_file(self, default: Path) -> Path | None:
        if named := os.environ.get("PRIMUS_SITE"):
            return Path(named).expanduser()
        return default if default.exists() else None

    def __deepcopy__(self, memo: object) -> Self:
        """Returns this same object. Hydra copies its sources for each composition, and all must share one reader."""
        return self


@dataclass(eq=False)
class HeldFiles(ConfigFiles):
    """Keeps each file's text as first read, so that an edit does not change a search. `search.json` stores it."""

    texts: dict[str, str] = field(default_factory=dict)
    """The files' texts by absolute path. Comments are removed, since they are not checked for secrets."""
    site: str | None = None
    """The path of the site file. It is empty if there was no such file, and None until that has been looked up."""

    def read(self, path: Path, max_values: int) -> bytes:
        if (name := str(path.absolute())) not in self.texts:
            content = super().read(path, max_values)
            try:
                self.texts[name] = _without_comments(content)
            except yaml.YAMLError:
                return content  # for its reader to explain
        return self.texts[name].encode()

    def has(self, path: Path) -> bool:
        return str(path.absolute()) in self.texts or super().has(path)

    def site_file(self, default: Path) -> Path | None:
        if self.site is None:
            self.site = str(found.absolute()) if (found := super().site_file(default)) else ""
        return Path(self.site) if self.site else None


def _without_comments(content: bytes) -> str:
    """Returns the YAML without its comments, except for the `# @package` line that Hydra reads."""
    if isinstance(tree := yaml.load(content, yaml.BaseLoader), dict):
        refuse_secrets(keys.flatten(tree))  # even one that another file overrides
    header = [
        line for line in content.decode(errors="replace").splitlines() if line.lstrip("# ").startswith("@package")
    ]
    document = yaml.compose(content)
    return "\n".join([*header[:1], yaml.serialize(document, allow_unicode=True) if document else ""])
