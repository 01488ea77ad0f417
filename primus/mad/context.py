"""Reads madengine's `--additional-context` as Primus's keys. It can hold secrets, so no message quotes a value."""

import ast
import json
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from primus.config.convert import is_variable_name
from primus.config.limits import MAX_BYTES
from primus.config.overrides import Override
from primus.config.secrets import is_secret
from primus.errors import Refusal, did_you_mean, one_of

TOKEN_NAMES = ("MAD_SECRET_HFTOKEN", "MAD_SECRETS_HFTOKEN")
_TEXTS = ("gpu_vendor", "guest_os", "docker_gpus", "MAD_CONTAINER_IMAGE", "deploy", "debug", "shared_data")
_MAPS = ("docker_env_vars", "env_vars", "docker_build_arg", "docker_mounts", "slurm", "distributed")
_SLURM_SIZES = ("nodes", "gpus_per_node")
_SLURM_OPTIONS = ("partition", "time", "mem", "nodelist", "exclude", "account", "qos", "reservation", "constraint")
_SLURM_UNUSED = ("results_dir", "shared_workspace", "enable_node_check", "auto_cleanup_nodes", "verbose_node_check")
_SLURM = (*_SLURM_SIZES, *_SLURM_OPTIONS, "exclusive", "modules", "network_interface", "output_dir", *_SLURM_UNUSED)
_DISTRIBUTED_SIZES = {"nnodes": "nodes", "nproc_per_node": "gpus_per_node"}
_DISTRIBUTED = (*_DISTRIBUTED_SIZES, "launcher", "backend", "port", "master_port", "enabled")
_TRAINING_LAUNCHERS = ("torchrun", "torchtitan", "megatron", "megatron-lm", "primus")


@dataclass(frozen=True)
class Context:
    """madengine's additional context, parsed and checked."""

    texts: dict[str, str] = field(default_factory=dict)
    maps: dict[str, dict[str, str]] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    """The secret variables, which have been taken out of `docker_env_vars`."""

    @property
    def document(self) -> dict[str, Any]:
        """Returns the context without its secrets, so that it may be saved."""
        return self.texts | self.maps

    @property
    def build_arguments(self) -> dict[str, str]:
        return self.maps.get("docker_build_arg", {})

    @property
    def gpus(self) -> list[int]:
        """Returns the GPUs that `docker_gpus` lists in the form `0,2-4`."""
        spans = [part.strip().partition("-") for part in self.texts.get("docker_gpus", "").split(",") if part]
        return sorted({gpu for first, _, last in spans for gpu in range(int(first), int(last or first) + 1)})

    @property
    def output_dir(self) -> str | None:
        return self.maps.get("slurm", {}).get("output_dir")

    @property
    def unused(self) -> list[str]:
        """Returns the given keys that madengine acts on and that Primus does not need."""
        given = {f"{key}.{name}": value for key, values in self.maps.items() for name, value in values.items()}
        needless = [*(f"slurm.{name}" for name in _SLURM_UNUSED), "distributed.port", "distributed.master_port"]
        return [key for key in (*needless, "debug") if (given | self.texts).get(key, "false") != "false"]

    def overrides(self, vendor: str | None) -> list[Override]:
        """Translates the context into overrides, for a recipe that runs on this vendor's GPUs."""
        distributed = self.maps.get("distributed", {})
        values: dict[str, Any] = self._on_slurm() if "slurm" in self.maps else {}
        values |= {key: int(distributed[name]) for name, key in _DISTRIBUTED_SIZES.items() if name in distributed}
        values |= {f"env.{name}": value for name, value in self.maps.get("docker_env_vars", {}).items()}
        mounts = [f"{host}:{inside}" for inside, host in self.maps.get("docker_mounts", {}).items()]
        if shared := self.texts.get("shared_data"):
            mounts.append(shared)
        if mounts:
            values["container.mounts"] = mounts
        if image := self.texts.get("MAD_CONTAINER_IMAGE"):
            values["container.image"] = image
        if self.gpus:
            mask = "CUDA_VISIBLE_DEVICES" if vendor == "nvidia" else "HIP_VISIBLE_DEVICES"
            values.setdefault("gpus_per_node", len(self.gpus))
            values[f"env.{mask}"] = ",".join(map(str, self.gpus))
        return [Override(key, value) for key, value in values.items()]

    def _on_slurm(self) -> dict[str, Any]:
        slurm = self.maps["slurm"]
        values: dict[str, Any] = {"launcher": "slurm"}
        values |= {name: int(slurm[name]) for name in _SLURM_SIZES if name in slurm}
        values |= {f"launcher.{name}": slurm[name] for name in _SLURM_OPTIONS if name in slurm}
        if "exclusive" in slurm:
            values["launcher.sbatch.exclusive"] = slurm["exclusive"]
        if modules := slurm.get("modules", "").split():
            values["launcher.setup"] = [f"module load {shlex.quote(name)}" for name in modules]
        if interface := slurm.get("network_interface"):
            values |= {f"env.{library}_SOCKET_IFNAME": interface for library in ("NCCL", "GLOO")}
        return values


def read_context(text: str | None, file: Path | None, saved: Mapping[str, Any] | None = None) -> Context:
    """Merges and checks the contexts. The flag's text overrides the file, which overrides a manifest's `saved`."""
    texts: dict[str, str] = {}
    maps: dict[str, dict[str, str]] = {}
    layers = [dict(saved or {}), _parse(_read(file), str(file)) if file else {}, _parse(text, "--additional-context")]
    for key, value in (item for layer in layers for item in _without_comments(layer).items()):
        if key in _TEXTS:
            texts[key] = _scalar(key, value)
        elif key in ("pre_scripts", "post_scripts") and not value:
            continue
        elif key not in _MAPS:
            raise _unknown(key, "", (*_TEXTS, *_MAPS))
        elif isinstance(value, dict):
            named = value if key.startswith("docker_") else _without_comments(value)
            entries = {str(name): _scalar(f"{key}.{name}", each) for name, each in named.items()}
            maps.setdefault("docker_env_vars" if key == "env_vars" else key, {}).update(entries)
        else:
            raise Refusal(f'The context\'s {key} must be a mapping, as in {{"{key}": {{"name": "value"}}}}.')
    _check_texts(texts, maps)
    _check_maps(maps)
    _check_distributed(maps.get("distributed", {}), maps.get("slurm"))
    variables = maps.get("docker_env_vars", {})
    secrets = {name: variables.pop(name) for name, value in list(variables.items()) if is_secret(name, value)}
    return Context(texts, maps, secrets)


def secret_variables(context: Context, shell: Mapping[str, str]) -> dict[str, str]:
    """Returns the secrets to export while the recipes run. The context's Hugging Face token overrides the shell's."""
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


def _without_comments(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Drops keys such as `_comment`, in which madengine's examples explain themselves."""
    return {str(key): value for key, value in mapping.items() if not re.match(r"_[a-z]", str(key))}


def _scalar(key: str, value: Any) -> str:
    if key == "slurm.modules" and isinstance(value, list):
        return " ".join(_scalar("slurm.modules entry", name) for name in value)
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
        hint = did_you_mean(key, known) or (' A variable belongs inside "docker_env_vars".' if key.isupper() else "")
    return Refusal(f"The context has no key {inside}{key}.{hint} The keys there are {', '.join(known)}.")


def _check_texts(texts: dict[str, str], maps: dict[str, dict[str, str]]) -> None:
    if texts.get("gpu_vendor", "AMD").upper() not in ("AMD", "NVIDIA"):
        raise Refusal("The context's gpu_vendor must be AMD or NVIDIA.")
    if texts.get("deploy") not in (None, "slurm" if "slurm" in maps else "local"):
        raise Refusal(
            'The context\'s deploy must be slurm beside a "slurm" key, or else local. There is no Kubernetes.'
        )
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


def _check_distributed(distributed: dict[str, str], slurm: dict[str, str] | None) -> None:
    if distributed.get("launcher", "torchrun") not in _TRAINING_LAUNCHERS:
        raise Refusal(
            f"The context's distributed.launcher must be one whose job Primus does: {one_of(_TRAINING_LAUNCHERS)}."
        )
    if distributed.get("backend", "nccl") not in ("nccl", "rccl"):
        raise Refusal("The context's distributed.backend must be nccl, which is RCCL on AMD's GPUs.")
    for name, value in distributed.items():
        if name not in _DISTRIBUTED:
            raise _unknown(name, "distributed.", _DISTRIBUTED)
        if name in _DISTRIBUTED_SIZES and not re.fullmatch(r"[0-9]{1,6}", value):
            raise Refusal(f"The context's distributed.{name} must be a whole number.")
    for name, size in _DISTRIBUTED_SIZES.items():
        if slurm and name in distributed and int(distributed[name]) != int(slurm.get(size, distributed[name])):
            raise Refusal(
                f"The context's distributed.{name} and slurm.{size} differ. Make them equal, or leave one out."
            )
