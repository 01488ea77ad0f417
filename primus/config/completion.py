"""Shell completion: Hydra's scripts for bash, zsh and fish, answered from Primus's groups and keys."""

import contextlib
import itertools
import os
import re
import typing
from collections.abc import Sequence
from typing import Any, Literal, cast

from hydra._internal.core_plugins.bash_completion import BashCompletion
from hydra._internal.core_plugins.fish_completion import FishCompletion
from hydra._internal.core_plugins.zsh_completion import ZshCompletion
from hydra.plugins.completion_plugin import CompletionPlugin

from primus.config import hydra_keys, keys
from primus.config.groups import EXPERIMENT, GROUPS, Catalog
from primus.config.sweeps import sweep_files
from primus.errors import Refusal, one_of

_SHELLS = {"bash": BashCompletion, "zsh": ZshCompletion, "fish": FishCompletion}
_NAME_A_CONFIG_DIR = ("--config-dir", "-cd")
_PLAIN = re.compile(r"[\w+=./~@,:-]+")
"""Matches the completions that are safe to offer. The shell expands them, so a file's name could run a command."""


def complete(request: Sequence[str], verbs: Sequence[str]) -> None:
    """Prints the answer to `install=SHELL`, `uninstall=SHELL` or the shell's own `query=SHELL`."""
    action, _, shell = " ".join(request).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in _SHELLS:
        raise Refusal(f"--shell-completion takes install= or uninstall=, with {one_of(_SHELLS)}.")
    if action != "query":
        getattr(cast(Any, _SHELLS[shell])(None), action)()
        return
    line = os.environ.get("COMP_LINE", "")
    line = line[: int(os.environ.get("COMP_POINT") or len(line))]
    words = re.sub(r"^\s*(\S*python[\d.]*\s+(-m\s+)?)?\S+\s?", "", line).split(" ")
    print(("\n" if shell == "fish" else " ").join(filter(_PLAIN.fullmatch, candidates(words, verbs))))


def candidates(words: Sequence[str], verbs: Sequence[str]) -> list[str]:
    """Returns the completions of the last word. If there are none, the shell offers files."""
    *earlier, word = words
    key, has_value, value = word.partition("=")
    if earlier[-1:] and earlier[-1] in (*verbs, *_NAME_A_CONFIG_DIR, "--to", "--baseline"):
        return []
    catalog, folders = Catalog(), [name for flag, name in itertools.pairwise(earlier) if flag in _NAME_A_CONFIG_DIR]
    with contextlib.suppress(Refusal):
        catalog = Catalog.with_dirs(folders)
    if has_value:
        options = _values(key.lstrip("+"), catalog) or (CompletionPlugin.complete_files(value) if "/" in value else [])
        return sorted(f"{key}={each}" for each in options if each.startswith(value))
    sign = word[: len(word) - len(word.lstrip("+~"))]
    groups = (*GROUPS, "recipe", "sweep", "search", hydra_keys.LAUNCHER)
    names = [name for name in (*keys.key_types(), *hydra_keys.KEYS) if name.removesuffix(".name") not in groups]
    whole = [f"{sign}{name}=" for name in groups]
    whole += [f"{sign}{name}{'.' if keys.is_section(name) else '='}" for name in names]
    whole += [f"+{EXPERIMENT}=", *([] if earlier else verbs)]
    return sorted({word + re.sub(r"\..*", ".", each.removeprefix(word)) for each in whole if each.startswith(word)})


def _values(key: str, catalog: Catalog) -> list[str]:
    if key in (*GROUPS, EXPERIMENT, "recipe"):
        return list(catalog.options(key))
    if key in ("sweep", hydra_keys.LAUNCHER):
        return list(sweep_files(catalog)) if key == "sweep" else [*hydra_keys.LAUNCHERS, *catalog.options(key)]
    kinds = keys.alternatives(keys.key_types().get(hydra_keys.KEYS.get(key, key)))
    words = [str(word) for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind)]
    return [*words, *(["true", "false"] if bool in kinds else [])]
