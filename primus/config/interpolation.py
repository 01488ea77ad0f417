"""Resolves `${...}` with OmegaConf, once all the sources of a config have been merged."""

import contextlib
import functools
import os
import re
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.utils import setup_globals
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException
from omegaconf.resolvers import oc

from primus.config import keys
from primus.config.convert import format_value, to_flat
from primus.config.grammar import parse_value
from primus.config.limits import within_a_cpu_second
from primus.config.schema import Config
from primus.config.secrets import is_secret
from primus.errors import Refusal, did_you_mean

AS_TYPED = ("generate.prompt", "generate.negative_prompt", "generate.system", "launcher.setup")
"""The keys that hold prompts and shell lines, in which `${...}` is left as it was typed."""
_NAME_A_NEW_FOLDER = ("run.dir", "data.cache_dir")
_HAVE_AN_OPTION = ("model", "hw", "precision", "parallelism", "backend", "data", "launcher", "container")
"""The groups for which `${GROUP}` gives the chosen option's name, as it does in a defaults list."""
_OPTION = re.compile(rf"(?<!\\)\$\{{({'|'.join(_HAVE_AN_OPTION)})\}}")
_NO_RESOLVER = "is not a resolver. Use oc.env, oc.decode, oc.select or now."
_OPENING = re.compile(r"(\\*)\$\{(?=\s*([\w.]*)\s*(.?))", re.DOTALL)
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")

ResolverCache = dict[str, str]
"""The environment variables and times that one command has read, so that all its runs get the same values."""
VARIABLE = "oc.env:"


def interpolate(flat: keys.Tree, cache: ResolverCache, literal: Collection[str] = ()) -> keys.Tree:
    """Returns `flat` with each `${...}` resolved. Keys in `literal` can be referred to, and are left as they are."""
    unresolved = [key for key, value in flat.items() if "${" in str(value) and key not in literal]
    if not unresolved:
        return flat
    known = _defaults() | flat
    for key in unresolved:
        _check_names(key, flat[key], known)
    try:
        tree = OmegaConf.create(_tree(known, unresolved))
    except (OmegaConfBaseException, RecursionError) as error:
        raise Refusal(
            f"{getattr(error, 'full_key', None) or unresolved[0]} has a ${{...}} that cannot be read. "
            "Close its braces and quotes, or write \\${ for the text itself."
        ) from None
    with _resolvers(cache), within_a_cpu_second("The config's ${...} expand without end. Write the values out."):
        resolved = {key: _resolve(tree, key, known) for key in unresolved}
    return flat | resolved


@functools.cache
def _defaults() -> keys.Tree:
    setup_globals()  # Hydra's resolvers
    return to_flat(Config())


def _is_interpolation(name: str, follower: str) -> bool:
    """Returns whether `${name`, with the character that follows it, opens an interpolation for OmegaConf to resolve.

    Anything else, such as `${HOME}` or `${1:-x}`, is meant for the shell, and stays as typed.
    """
    if follower == ":":
        return "." in name or name == "env" or OmegaConf.has_resolver(name)
    return "." in name or name in keys.key_types() or keys.is_section(name)


def _check_names(key: str, value: Any, known: keys.Tree) -> None:
    for escapes, name, follower in _OPENING.findall(value) if isinstance(value, str) else ():
        cannot_stay_text = not keys.is_text(key) and (_REFERENCE.fullmatch(value) or keys.type_of(key) is not Any)
        if cannot_stay_text and follower == ":" and not _is_interpolation(name, follower):
            raise Refusal(f"{key}={value} cannot be resolved: {name} {_NO_RESOLVER}")
        if follower == "}" and not escapes and keys.is_section(name) and name not in _HAVE_AN_OPTION:
            raise Refusal(f"{key}={value} refers to a section. Name one of the keys under {name}.")
        if not (escapes or _is_interpolation(name, follower)) and (cannot_stay_text or key in _NAME_A_NEW_FOLDER):
            hint = f"{did_you_mean(name, known)} For an environment variable, write ${{oc.env:{name or 'NAME'}}}."
            raise Refusal(f"{key}={value} refers to {name or 'nothing'}, which is not a key.{hint}")


def _tree(known: keys.Tree, unresolved: Collection[str]) -> keys.Tree:
    """Returns the nested config for OmegaConf to resolve in. A key that is derived later is marked as missing.

    It holds only the sections that the unresolved keys mention, since OmegaConf is slow to build a tree.
    """
    texts = " ".join(f"{key} {known[key]}" for key in unresolved)
    unset = {key for key, value in known.items() if value is None or (key.startswith("parallelism.") and value == -1)}
    unset |= {"train.steps"} if known["train.epochs"] or known["train.tokens"] else set()
    unset |= {"train.local_batch_size"} if known["plan.auto_batch"] else set()
    flat = {
        key: _escaped(value, resolves=key in unresolved) for key, value in known.items() if key.split(".")[0] in texts
    }
    choices = {group: known[f"{group}.name"] for group in _HAVE_AN_OPTION}
    runtime = {"cwd": str(Path.cwd()), "choices": choices | {key: known[key] for key in ("task", "experiment")}}
    own = {"runtime": _escaped(runtime, resolves=False), "job": {"name": "${run.name}"}} if "hydra" in texts else {}
    return keys.nest(flat | dict.fromkeys(unset & flat.keys() - set(unresolved), MISSING)) | {"hydra": own}


def _escaped(value: Any, *, resolves: bool) -> Any:
    """Escapes each `${` in the value that OmegaConf must leave alone: all of them, unless the value `resolves`."""

    def escape(found: re.Match[str]) -> str:
        is_escaped = len(found[1]) % 2 == 1
        return (
            found[0] if resolves and (is_escaped or _is_interpolation(found[2], found[3])) else f"{2 * found[1]}\\${{"
        )

    if isinstance(value, Mapping):
        return {name: _escaped(each, resolves=resolves) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(each, resolves=resolves) for each in value]
    if not isinstance(value, str):
        return value
    value = _OPENING.sub(escape, value)
    return _OPTION.sub(r"${\1.name}", value).replace("${hydra:", "${hydra.") if resolves else value


def _resolve(tree: Any, key: str, known: keys.Tree) -> Any:
    typed = f"{key}={format_value(known[key])}"
    try:
        value = functools.reduce(lambda node, name: node[name], keys.path_of(key), tree)
        value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except InterpolationToMissingValueError as error:
        if (whole := _REFERENCE.fullmatch(str(known[key]))) and known.get(whole[1], "") in (None, -1):
            return known[whole[1]]  # null or -1, so that this key is derived too
        name = "".join(re.findall(r"value: ([\w.]+)", str(error))[:1])
        raise Refusal(f"{typed} refers to {name or 'a key'}, which is derived later. Give that key a value.") from None
    except (OmegaConfBaseException, RecursionError) as error:
        raise Refusal(f"{typed} cannot be resolved: {_cause(error, known)}") from None
    if isinstance(value, dict):
        raise Refusal(f"{typed} gives a mapping. Set each of its keys by itself.")
    if not keys.is_text(key):
        return parse_value(value) if isinstance(value, str) and keys.type_of(key) is not Any else value
    return [*map(format_value, value)] if isinstance(value, list) else None if value is None else format_value(value)


def _cause(error: BaseException, known: keys.Tree) -> str:
    said = str(error).partition("\n")[0].rpartition("while resolving interpolation: ")[2].strip('"')
    if missing := re.match(r"Interpolation key '(.*)' not found", said):
        if missing[1].startswith("hydra."):
            return "under hydra, Primus has only runtime.cwd, runtime.choices and job.name. A sweep names its own runs."
        return f"{missing[1]} is not a key.{did_you_mean(missing[1], known)}"
    if unset := re.match(r"Environment variable '(.*)' not found", said):
        return f"{unset[1]} is not set. Export it, or give a default: ${{oc.env:{unset[1]},VALUE}}."
    if said.startswith("Unsupported interpolation type"):
        return f"{said.split()[-1]} {_NO_RESOLVER}"
    return said if said.endswith(".") else f"{said}."


@contextlib.contextmanager
def _resolvers(cache: ResolverCache) -> Iterator[None]:
    """Installs Primus's `oc.env` and `now` resolvers, and then removes them, since the caller may use OmegaConf too."""

    def env(name: str, *default: Any) -> str | None:
        if os.environ.get(name) and is_secret(name, os.environ[name]):
            raise Refusal(
                f"{name} looks like a secret, and the config is saved in the run's folder. "
                "Leave it out: the ranks inherit the shell's variables."
            )
        if name in os.environ:
            cache.setdefault(VARIABLE + name, os.environ[name])
        return cache[VARIABLE + name] if VARIABLE + name in cache else oc.env(name, *default)

    def now(pattern: str) -> str:
        return cache.setdefault(f"now:{pattern}", datetime.now().strftime(pattern))

    OmegaConf.register_new_resolver("oc.env", env, replace=True)
    OmegaConf.register_new_resolver("now", now, replace=True)
    try:
        yield
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
        setup_globals()
