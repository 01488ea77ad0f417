"""Reads madengine's `--additional-context` as Primus's keys. It can hold secrets, so no message quotes a value."""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus.config.environment import is_secret, is_variable_name
from primus.config.files import MAX_BYTES
from primus.config.overrides import Override
from primus.errors import Refusal, did_you_mean

TOKEN_NAMES = ("MAD_SECRET_HFTOKEN", "MAD_SECRETS_HFTOKEN")
_TEXTS = ("gpu_vendor", "guest_os", "docker_gpus", "MAD_CONTAINER_IMAGE")
_MAPS = ("docker_env_vars", "docker_build_arg", "docker_mounts", "slurm")
_SLURM_SIZES = ("nodes", "gpus_per_node")
_SLURM = (*_SLURM_SIZES, "partition", "time", "nodelist", "exclude", "account", "qos", "reservation", "constraint")


@dataclass(frozen=True)
class Context:
    texts: dict[str, str] = field(default_factory=dict)
    maps: dict[str, dict[str, str]] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """Taken out of `docker_env_vars`."""

    @property
    def document(self) -> dict[str, Any]:
        """What may be saved."""
        return self.texts | self.maps

    @property
    def build_arguments(self) -> dict[str, str]:
        return self.maps.get("docker_build_arg", {})

    @property
    def gpus(self) -> list[int]:
        """`docker_gpus`, which is spelled `0,2-4`."""
        spans = [part.strip().partition("-") for part in self.texts.get("docker_gpus", "").split(",") if part]
        return sorted({gpu for first, _, last in spans for gpu in range(int(first), int(last or first) + 1)})

    def overrides(self, vendor: str | None) -> list[Override]:
        """For a recipe of this vendor's."""
        values: dict[str, Any] = {f"env.{name}": value for name, value in self.maps.get("docker_env_vars", {}).items()}
        if mounts := self.maps.get("docker_mounts"):
            values["container.mounts"] = [f"{host}:{inside}" for inside, host in mounts.items()]
        if image := self.texts.get("MAD_CONTAINER_IMAGE"):
            values["container.image"] = image
        if self.gpus:
            mask = "CUDA_VISIBLE_DEVICES" if vendor == "nvidia" else "HIP_VISIBLE_DEVICES"
            values |= {"gpus_per_node": len(self.gpus), f"env.{mask}": ",".join(map(str, self.gpus))}
        if "slurm" in self.maps:
            values["launcher"] = "slurm"
            for name, value in self.maps["slurm"].items():
                values |= {name: int(value)} if name in _SLURM_SIZES else {f"launcher.{name}": value}
        return [Override(key, value) for key, value in values.items()]


def read_context(text: str | None, file: Path | None, saved: Mapping[str, Any] | None = None) -> Context:
    """From weakest to strongest: a manifest's, the file's, the flag's."""
    texts: dict[str, str] = {}
    maps: dict[str, dict[str, str]] = {}
    layers = [dict(saved or {}), _parse(_read(file), str(file)) if file else {}, _parse(text, "--additional-context")]
    for key, value in (item for layer in layers for item in layer.items()):
        if key in _TEXTS:
            texts[key] = _scalar(key, value)
        elif key not in _MAPS:
            raise _unknown(str(key), "", (*_TEXTS, *_MAPS))
        elif isinstance(value, dict):
            maps.setdefault(key, {}).update({str(name): _scalar(f"{key}.{name}", value[name]) for name in value})
        else:
            raise Refusal(f'The context\'s {key} must be a mapping, as in {{"{key}": {{"name": "value"}}}}.')
    _check_texts(texts, maps)
    _check_maps(maps)
    variables = maps.get("docker_env_vars", {})
    secrets = {name: variables.pop(name) for name, value in list(variables.items()) if is_secret(name, value)}
    return Context(texts, maps, secrets)


def secret_variables(context: Context, shell: Mapping[str, str]) -> dict[str, str]:
    """What to export while the recipes run. The context's token beats the shell's, under any of its names."""
    tokens = [context.secrets.get(name) for name in (*TOKEN_NAMES, "HF_TOKEN")] + [shell.get(n) for n in TOKEN_NAMES]
    token = next(filter(None, tokens), None)
    others = {name: value for name, value in context.secrets.items() if name not in (*TOKEN_NAMES, "HF_TOKEN")}
    return others | ({"HF_TOKEN": token} if token else {})


def _read(file: Path) -> str:
    try:
        with file.expanduser().open("rb") as opened:  # it may be a pipe, which has no size
            content = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise Refusal(f"Cannot read --additional-context-file {file}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise Refusal(f"{file} is over 1 MiB, which is too large for a context.")
    return content.decode("utf-8-sig", errors="replace")


def _parse(text: str | None, origin: str) -> dict[Any, Any]:
    if not (text := (text or "").strip()):
        return {}
    try:
        try:
            parsed = json.loads(text)
        except ValueError:
            parsed = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        parsed = None
    if not isinstance(parsed, dict):
        raise Refusal(f"""{origin} is not a JSON object or a Python dict. Quote it whole: '{{"gpu_vendor": "AMD"}}'.""")
    return parsed


def _scalar(key: str, value: Any) -> str:
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise Refusal(f"The context's {key} must be text or a number.")
    return value if isinstance(value, str) else json.dumps(value)


def _unknown(key: str, inside: str, known: Iterable[str]) -> Refusal:
    if key in (*_TEXTS, *_MAPS):
        hint = " It belongs at the top level."
    elif key in _SLURM:
        hint = ' It belongs inside "slurm".'
    elif key == "BASE_DOCKER":
        hint = ' It belongs inside "docker_build_arg".'
    else:
        hint = did_you_mean(key, known) or ' A variable belongs inside "docker_env_vars".' * key.isupper()
    return Refusal(f"The context has no key {inside}{key}.{hint} The keys there are {', '.join(known)}.")


def _check_texts(texts: dict[str, str], maps: dict[str, dict[str, str]]) -> None:
    if texts.get("gpu_vendor", "AMD").upper() not in ("AMD", "NVIDIA"):
        raise Refusal("The context's gpu_vendor must be AMD or NVIDIA.")
    own_base = "MAD_CONTAINER_IMAGE" in texts or "BASE_DOCKER" in maps.get("docker_build_arg", {})
    if texts.get("guest_os", "UBUNTU").upper() not in ("UBUNTU", "CENTOS")[: 1 + own_base]:
        raise Refusal("AMD's image has guest_os UBUNTU. For CENTOS, name your own as docker_build_arg.BASE_DOCKER.")
    if "docker_gpus" in texts:
        span = r" *[0-9]{1,3}(-[0-9]{1,3})? *"
        if not re.fullmatch(rf"{span}(,{span})*", texts["docker_gpus"]) or not Context(texts).gpus:
            raise Refusal('The context\'s docker_gpus must list GPUs by number, as in "0,2-4".')
        if "slurm" in maps:
            raise Refusal("Slurm chooses a job's GPUs. Use slurm.gpus_per_node in place of docker_gpus.")


def _check_maps(maps: dict[str, dict[str, str]]) -> None:
    for name, value in maps.get("slurm", {}).items():
        if name not in _SLURM:
            raise _unknown(name, "slurm.", _SLURM)
        if name in _SLURM_SIZES and not re.fullmatch(r"[0-9]{1,6}", value):
            raise Refusal(f"The context's slurm.{name} must be a whole number.")
    for key in ("docker_env_vars", "docker_build_arg"):
        for name in maps.get(key, {}):
            if not is_variable_name(name):
                raise Refusal(
                    f"A name in the context's {key} is not a variable's. Use letters, digits and underscores."
                )
            if name in (*_TEXTS, *_MAPS) or (name, key) == ("BASE_DOCKER", "docker_env_vars"):
                raise _unknown(name, f"{key}.", ["variables' names"])
    for name, value in maps.get("docker_build_arg", {}).items():
        if is_secret(name, value):
            raise Refusal(
                f"docker_build_arg.{name} looks like a secret, and an image's history keeps its build arguments. "
                "If the run needs it, move it to docker_env_vars."
            )
    for inside, host in maps.get("docker_mounts", {}).items():
        if not inside.startswith("/") or not host or ":" in host:
            raise Refusal('The context\'s docker_mounts maps a path inside to one on the host: {"/data": "/mnt/data"}.')
