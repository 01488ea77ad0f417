"""Settles `kernels.attention` and `kernels.grouped_mm` for a run, by trials at its own shapes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from primus.backends import describe_backend
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.video import tokens_per_sample
from primus.errors import RunFailure
from primus.kernels.attention import attention_kernel
from primus.kernels.catalog import candidates, fp8_expert_kernels, is_traceable, kinds_in_use
from primus.kernels.grouped_mm import PADDING_ROWS, expert_inputs, grouped_mm_kernel
from primus.kernels.trials import Compute, Trial, agree, fastest, run_trials
from primus.runs.checkpoints import saved_steps
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.runs.result import read_result, update_result
from primus.worker.world import World

Problem = tuple[Callable[[str], Compute], str, list[Tensor]]
"""What loads an implementation by name, the name of the reference, and the inputs."""


def choose_kernels(config: RunConfig, folder: RunFolder, world: World) -> RunConfig:
    """Returns the config with no `auto` left among the kernels that it uses. `result.json` gets the reasons."""
    if not describe_backend(config).CHOOSES_KERNELS:
        return config
    earlier = world.gather(_earlier_choices(config, folder) if world.rank == 0 else {})[0]
    choices = {}
    for kind in kinds_in_use(config):
        preferred = fp8_expert_kernels(config) if kind == "grouped_mm" else []
        names = list(dict.fromkeys([*preferred, *candidates(config, kind)]))
        if earlier.get(kind, {}).get("chosen") in names:
            choices[kind] = earlier[kind]
        elif config.on_cpu and getattr(config.kernels, kind) == "auto":
            choices[kind] = {"chosen": names[0], "trials": {}}
        else:
            choices[kind] = _by_trial(config, kind, names, preferred, world)
            if world.rank == 0:
                announce(folder, f"kernels.{kind} is {choices[kind]['chosen']}. {_reasons(choices[kind]['trials'])}.")
    if world.rank == 0:
        update_result(folder, kernels=choices)
    world.forget_peak_memory()
    return updated(config, {f"kernels.{kind}": choice["chosen"] for kind, choice in choices.items()})


def _earlier_choices(config: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """A resume keeps them, so that its numbers are those of an undisturbed run."""
    result = read_result(folder)
    return result.kernels if saved_steps(folder) and result.hardware.get("name") == config.hw.name else {}


def _by_trial(config: RunConfig, kind: str, names: list[str], preferred: list[str], world: World) -> dict[str, Any]:
    load, reference, inputs = (_attention if kind == "attention" else _grouped_mm)(config, world.device)
    trials = agree(world.gather(run_trials(names, load, load(reference), inputs)))
    recorded = {name: dataclasses.asdict(trial) for name, trial in trials.items()}
    if (chosen := fastest(trials)) is None:
        raise RunFailure(f"kernels.{kind}={getattr(config.kernels, kind)} cannot be used. {_reasons(recorded)}.")
    chosen = next((name for name in preferred if trials[name].problem is None), chosen)
    return {"chosen": chosen, "trials": recorded}


def _attention(config: RunConfig, device: torch.device) -> Problem:
    dtype = getattr(torch, config.precision.dtype or "")
    draw = functools.partial(torch.randn, generator=torch.Generator(device), dtype=dtype, device=device)
    model, layout, tokens = config.model, config.parallelism, tokens_per_sample(config)
    sharing, tokens = (layout.cp, tokens) if model.is_video else (layout.tp, tokens // layout.cp)
    (key, value), batch = model.head_sizes, 1 if layout.pp > 1 else config.train.local_batch_size
    shapes = [(model.n_heads, key), (model.kv_heads, key), (model.kv_heads, value)]

    def load(name: str) -> Compute:
        attend = functools.partial(attention_kernel(name), causal=not model.is_video)
        if config.train.activation_checkpoint == "selective" and not is_traceable(name):
            return functools.partial(checkpoint, attend, use_reentrant=False)  # as in the run: its output is not kept
        return attend

    return load, "sdpa", [draw(batch, tokens, heads // sharing, size) for heads, size in shapes]


def _grouped_mm(config: RunConfig, device: torch.device) -> Problem:
    rows, weights, counts = expert_inputs(config, device)

    def load(name: str) -> Compute:
        multiply = grouped_mm_kernel(name, config.precision.scaling)
        padded = functools.partial(torch.nn.functional.pad, pad=(0, 0, 0, PADDING_ROWS))  # as routing leaves them
        return lambda rows, weights: multiply(padded(rows), weights, counts)[: len(rows)]

    return load, "loop", [rows, weights]


def _reasons(trials: dict[str, dict[str, Any]]) -> str:
    outcomes = ((name, Trial(**fields)) for name, fields in trials.items())
    return "; ".join(f"{name}: {trial.problem or f'{(trial.seconds or 0) * 1e3:.3g} ms'}" for name, trial in outcomes)
