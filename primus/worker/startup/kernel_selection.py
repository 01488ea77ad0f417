"""Chooses the kernels that are left at `auto`, by benchmarking the candidates on every rank at the run's shapes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.errors import Refusal, RunFailure
from primus.kernels import fp8_linear
from primus.kernels.attention_benchmark import Shapes, stated_shape, time_attention
from primus.kernels.benchmark import KernelTiming, fastest, merge_ranks, time_kernels
from primus.kernels.catalog import KINDS, candidates, fp8_expert_kernels, kinds_in_use, reserve_attention
from primus.kernels.checks import CannotSetUp
from primus.kernels.comparison import Compute
from primus.kernels.dispatch_benchmark import time_dispatch
from primus.kernels.expert_projection import Projection, project, sample_adapters
from primus.kernels.fused.race import time_fused
from primus.kernels.grouped_mm import PADDING_ROWS, expert_inputs, grouped_mm_kernel
from primus.kernels.recurrent_benchmark import time_recurrent
from primus.plugins import backend_of
from primus.runs.checkpoints import checkpoint_config
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.worker.rank import Rank
from primus.worker.startup.collective_benchmark import time_collectives
from primus.worker.startup.dispatch_candidates import within_reach

Timings = dict[str, KernelTiming]


def choose_kernels(rank: Rank) -> None:
    """Replaces each `auto` among the kernels that the run uses. The choices and timings go into `result.json`."""
    config, folder, world = rank.config, rank.folder, rank.world
    if not backend_of(config).chooses_kernels:
        return
    earlier = world.gather(_earlier_choices(config, folder) if world.rank == 0 else {})[0]
    choices = {}
    for kind in kinds_in_use(config):
        choices[kind] = _choose_kind(rank, kind, earlier)
        rank.config = updated(rank.config, {f"kernels.{kind}": choices[kind]["chosen"]})
    rank.update_result(kernels=choices)
    world.forget_peak_memory()


def _choose_kind(rank: Rank, kind: str, earlier: dict[str, Any]) -> dict[str, Any]:
    config, usual = rank.config, KINDS[kind].usual
    is_auto = getattr(config.kernels, kind) == "auto"
    preferred = fp8_expert_kernels(config) if kind == "grouped_mm" else []
    names = list(dict.fromkeys([*preferred, *candidates(config, kind)]))
    names = within_reach(rank, names) if kind == "dispatch" else names
    allowed = [*names, *reserve_attention(config)] if kind == "attention" else names
    kept = earlier[kind] if earlier.get(kind, {}).get("chosen") in allowed else None
    # A run that began before there was such a choice had the usual kernel, or for its scans the libraries' own.
    if usual and is_auto and earlier and kind not in (*earlier, "recurrent"):
        names = [usual]
    if names == [usual] or (config.on_cpu and is_auto):
        return kept or {"chosen": names[0], "trials": {}}
    if kind == "attention":
        return _choose_attention(rank, names, kept)
    return kept or _choose(rank, kind, _BENCHMARKS[kind](config, names, rank.world.device), preferred)


def _earlier_choices(config: RunConfig, folder: RunFolder) -> dict[str, Any]:
    """Returns the choices that a resumed run keeps, so that its numbers are those of an uninterrupted run."""
    if not (steps := folder.saved_steps()):
        return {}
    with contextlib.suppress(Refusal):  # a damaged checkpoint is dealt with as it is loaded
        if checkpoint_config(folder, steps[-1]).precision.name != config.precision.name:
            return {}
    result = read_result(folder)
    return result.kernels if result.hardware.get("name") == config.hw.name else {}


def _choose_attention(rank: Rank, names: list[str], kept: dict[str, Any] | None) -> dict[str, Any]:
    """Chooses the attention kernel, given the choice that a resumed run `kept`.

    If the run now has other shapes than were benchmarked, it keeps its kernel only if the kernel takes the new shapes
    too.
    """
    config, world = rank.config, rank.world
    by_rank = world.gather(_attention_shapes(config, world.device))
    if cause := next((each for each in by_rank if isinstance(each, str)), None):
        rank.say(f"The shapes of {config.model.name}'s attention could not be found ({cause}).", "warning")
        names = [name for name in names if name in ("sdpa", "blockwise")] or names  # only these take any shape
    found = {} if cause or isinstance(by_rank[0], str) else by_rank[0]
    shapes = found or {stated_shape(config): config.model.n_layers}
    timed_at = {"shapes": list(map(str, shapes))}
    if kept and kept.get("shapes") == timed_at["shapes"]:
        return kept
    timings = time_attention(config, names, shapes, world.device)
    if reserves := [name for name in reserve_attention(config) if name not in names]:
        has_cap = any(shape.cap for shape in shapes)  # the launch knows a cap only by its usual name in a config
        if has_cap or fastest(merge_ranks(world.gather(timings))) is None:
            timings |= time_attention(config, reserves, shapes, world.device)
    return (
        _choose(rank, "attention", timings, [kept["chosen"]] if kept and kept["chosen"] in timings else []) | timed_at
    )


def _attention_shapes(config: RunConfig, device: torch.device) -> Shapes | str:
    """Returns the shapes that the backend finds, which may be none, or the reason that it could not look."""
    try:
        return backend_of(config).attention_shapes(config, device)
    except CannotSetUp as cause:
        return str(cause)


def _choose(rank: Rank, kind: str, on_this_rank: Timings, preferred: list[str]) -> dict[str, Any]:
    """Takes the first of the preferred kernels that passed on every rank, or else the fastest that did."""
    timings, asked = merge_ranks(rank.world.gather(on_this_rank)), getattr(rank.config.kernels, kind)
    # If the usual kernel fails here, the start-up checks tell whether it or the compiler is at fault.
    if (chosen := fastest(timings) or next((name for name in timings if name == KINDS[kind].usual), None)) is None:
        way_out = "" if asked == "auto" else f" Use kernels.{kind}=auto."
        raise RunFailure(f"kernels.{kind}={asked} cannot be used. {_reasons(timings)}.{way_out}")
    chosen = next((name for name in preferred if timings[name].problem is None), chosen)
    rank.say(f"kernels.{kind} is {chosen}. {_reasons(timings)}.")
    return {"chosen": chosen, "trials": {name: dataclasses.asdict(timing) for name, timing in timings.items()}}


def _time_grouped_mm(config: RunConfig, names: list[str], device: torch.device) -> Timings:
    rows, weights, counts = expert_inputs(config, device)
    frozen = [weights] if config.lora.rank else []
    adapters = sample_adapters(weights, config.lora.rank) if config.lora.adapts_experts else []

    def load(name: str) -> Compute:
        multiply = grouped_mm_kernel(name, config.precision.scaling)
        padded = functools.partial(torch.nn.functional.pad, pad=(0, 0, 0, PADDING_ROWS))  # as routing leaves them
        return lambda rows, *trained: project(multiply, padded(rows), counts, Projection(*frozen, *trained))[
            : len(rows)
        ]

    return time_kernels(names, load, load("loop"), [rows, *(adapters if frozen else [weights])])


def _time_fp8_linear(config: RunConfig, names: list[str], device: torch.device) -> Timings:
    load = functools.partial(fp8_linear.down_projection, config)
    return time_kernels(names, load, load("bf16"), fp8_linear.sample_inputs(config, device))


_BENCHMARKS: dict[str, Callable[[RunConfig, list[str], torch.device], Timings]] = {
    "grouped_mm": _time_grouped_mm,
    "recurrent": time_recurrent,
    "dispatch": time_dispatch,
    "fp8_linear": _time_fp8_linear,
    "fused": time_fused,
    "all_gather": functools.partial(time_collectives, "all_gather"),
    "reduce_scatter": functools.partial(time_collectives, "reduce_scatter"),
}
"""For each kind but attention, the function that checks and times the named kernels. All ranks call it together."""


def _reasons(timings: Timings) -> str:
    return "; ".join(f"{name}: {_outcome(timing)}" for name, timing in timings.items())


def _outcome(timing: KernelTiming) -> str:
    return timing.problem or ("no rival, so not timed" if timing.seconds is None else f"{timing.seconds * 1e3:.3g} ms")
