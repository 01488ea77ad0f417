"""Estimates a step's time, from the backend's work and collectives at measured fractions of the hardware's peaks."""

import ast
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.machine import Hardware
from primus.costs.terms import Collective
from primus.costs.traffic import copied_bytes
from primus.plan.efficiency import Efficiency, efficiency_of
from primus.plan.measurements import Basis, basis_of, settings_of
from primus.plugins import backend_of, family_of
from primus.runs import migrate

LINK_SHARE = 0.7
"""The fraction of a link's peak that a collective reaches. rccl-tests levels off at 319 of 448 GB/s on eight MI300X."""
HOP_SECONDS = 3e-6
"""The latency for each rank that a message passes through, however small the message is."""
_FP4_OVER_FP8 = 2
"""MI355X's peaks are 10 and 5 PFLOP/s (ROCm/rocm-blogs@74cb987 blogs/software-tools-optimization/matrix-cores-cdna)."""
_NATIVE = "backend.overrides."
# Which of two ways is faster depends on the ratios of the peaks, and those differ little between GPUs.
_TYPICAL = Hardware(bf16_tflops=1000, fp8_tflops=2000, memory_tb_s=4, link_gb_s=450)


class Ideal(NamedTuple):
    """The seconds of each part of one step, with compute and memory at their peaks."""

    matmul: float
    fp8: float
    fp4: float
    experts: float
    te_experts: float
    attention: float
    streaming: float
    overlapped: float
    blocking: float
    busy_share: float


@dataclass(frozen=True)
class Speed:
    """The estimated speed and duration of a run."""

    step_seconds: float
    per_second_per_device: float
    """The throughput, in the run's unit: tokens or samples."""
    run_seconds: float
    gpu_hours: float
    mfu: float
    """The model FLOPs utilisation as a run reports it: against the dense BF16 peak, and without recomputation."""
    pipeline_bubble: float
    """The fraction of a step's computing time that a stage spends waiting for the others."""


def has_peaks(hw: Hardware) -> bool:
    return bool(hw.bf16_tflops and hw.memory_tb_s and hw.link_gb_s)


def speed_of(config: RunConfig, *, overlap: float | None = None) -> Speed | None:
    """Returns the estimated speed, or None if the hardware's peaks are unknown. A measurement scales the compute
    time."""
    if not has_peaks(config.hw):
        return None
    ideal, efficiency = ideal_step(config), efficiency_of(config)
    compute = compute_seconds(ideal, efficiency)
    if (basis := basis_of(config)) and basis.measurement.planned_compute_seconds:
        compute = basis.measurement.compute_seconds * (compute / _planned_for(basis, config) if basis.differs_in else 1)
    return _speed(config, compute, ideal, efficiency if overlap is None else efficiency._replace(overlap=overlap))


def _planned_for(basis: Basis, config: RunConfig) -> float:
    """Returns the estimated compute time of a measured job, which differs from `config` in a few settings.

    It is estimated afresh, since the estimate that was stored with it may come from another release's efficiencies.
    """
    measured = migrate.upgrade_measured_settings(basis.measurement.settings, settings_of(config))
    native = {key.removeprefix(_NATIVE): _parsed(text) for key, text in measured.items() if key.startswith(_NATIVE)}
    others = (key for key in basis.differs_in if key in measured and not key.startswith(_NATIVE))
    job = updated(config, {key: _parsed(measured[key]) for key in others} | {"backend.overrides": native})
    return compute_seconds(ideal_step(job), efficiency_of(job))


def _parsed(text: str) -> Any:
    """Returns the value of a setting that `str` has turned into text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def relative_speed(config: RunConfig, *, overlap: float | None = None) -> float:
    """Returns a speed by which to compare ways to run one job, even if the hardware's peaks are unknown.

    `overlap` replaces the fitted fraction of communication that is hidden, which the published runs hardly settle.
    """
    speed = speed_of(config if has_peaks(config.hw) else updated(config, {"hw": _TYPICAL}), overlap=overlap)
    assert speed
    return speed.per_second_per_device


def speed_given(config: RunConfig, compute: float) -> Speed | None:
    """Returns the speed of a run whose step computes for that many seconds, or None if the peaks are unknown."""
    return _speed(config, compute, ideal_step(config), efficiency_of(config)) if has_peaks(config.hw) else None


def planned_compute_seconds(config: RunConfig) -> float | None:
    """Returns the planner's estimate of a step's compute time, without any measurement's correction."""
    return compute_seconds(ideal_step(config), efficiency_of(config)) if has_peaks(config.hw) else None


def speed_record(config: RunConfig, speed: Speed) -> dict[str, float]:
    """Returns the speed as JSON fields, with the unit in the throughput's name."""
    figures = asdict(speed)
    figures[f"{config.unit}_per_second_per_device"] = figures.pop("per_second_per_device")
    return figures


def _speed(config: RunConfig, compute: float, ideal: Ideal, efficiency: Efficiency) -> Speed:
    seconds, flops = _with_network(compute, ideal, efficiency), family_of(config).flops(config)
    run, pace = seconds * (config.train.steps - config.branch.step), config.units_per_step / seconds / config.world_size
    mfu = pace * flops.get("flops_per_sample", flops["flops_per_token"]) / ((config.hw.bf16_tflops or 1) * 1e12)
    return Speed(seconds, pace, run, run * config.world_size / 3600, mfu, 1 - ideal.busy_share)


def step_seconds(ideal: Ideal, efficiency: Efficiency) -> float:
    return _with_network(compute_seconds(ideal, efficiency), ideal, efficiency)


def compute_seconds(ideal: Ideal, efficiency: Efficiency) -> float:
    dense = (ideal.matmul + (ideal.fp8 + ideal.fp4 / efficiency.narrowing) / efficiency.narrowing) / efficiency.matmul
    experts = ideal.experts / efficiency.experts + ideal.te_experts / efficiency.te_experts
    return dense + experts + ideal.attention / efficiency.attention + ideal.streaming / efficiency.streaming


def _with_network(compute: float, ideal: Ideal, efficiency: Efficiency) -> float:
    """Returns a step's seconds, with its collectives and a pipeline's bubble added to the compute time."""
    hidden = efficiency.overlap * min(ideal.overlapped, compute)
    return (compute + ideal.blocking) / ideal.busy_share + ideal.overlapped - hidden


def ideal_step(config: RunConfig) -> Ideal:
    backend, hw = backend_of(config), config.hw
    assert hw.bf16_tflops and hw.memory_tb_s
    work, collectives = backend.work(config), backend.collectives(config)
    # Matrix units take float32 at about an eighth of their BF16 rate.
    peak = hw.bf16_tflops * 1e12 / (8 if config.precision.dtype == "float32" else 1)
    fp8_peak = (hw.fp8_tflops or hw.bf16_tflops) * 1e12
    return Ideal(
        matmul=work.matmul_flops / peak,
        fp8=work.fp8_flops / fp8_peak,
        fp4=work.fp4_flops / (fp8_peak * _FP4_OVER_FP8),
        experts=0 if backend.uses_transformer_engine else work.expert_flops / peak,
        te_experts=work.expert_flops / peak if backend.uses_transformer_engine else 0,
        attention=work.attention_flops / peak,
        streaming=(work.streamed_bytes + copied_bytes(config, collectives)) / (hw.memory_tb_s * 1e12),
        overlapped=_total_seconds(config, (each for each in collectives if each.overlapped)),
        blocking=_total_seconds(config, (each for each in collectives if not each.overlapped)),
        busy_share=work.busy_share,
    )


def _total_seconds(config: RunConfig, collectives: Iterable[Collective]) -> float:
    return sum(each.calls * call_seconds(config, each) * _fraction_sent(config, each) for each in collectives)


def _fraction_sent(config: RunConfig, message: Collective) -> float:
    """Returns the fraction of a message that travels. DeepEP sends a token only once to each rank that needs it."""
    if message.group != "ep" or config.kernels.dispatch != "deepep":
        return 1
    top_k = config.model.moe.top_k
    return message.ranks * (1 - (1 - 1 / message.ranks) ** top_k) / top_k


def call_seconds(config: RunConfig, message: Collective) -> float:
    """Returns the time of one call of a collective."""
    hw, ranks, per_node = config.hw, message.ranks, config.gpus_per_node
    assert hw.link_gb_s
    here = min(ranks, max(1, per_node // message.stride))
    link = hw.link_gb_s * (min(1, (here - 1) / max(1, hw.gpus - 1)) if hw.link_mesh and here > 1 else 1)
    if here == ranks:
        gb_s = link
    elif message.op == "all_to_all":  # what is meant for other nodes leaves by the rank's own adapter
        gb_s = min(link, hw.network_gb_s * (ranks - 1) / (ranks - here))
    else:  # rings divide what leaves a node over the adapters of its ranks
        gb_s = min(link, hw.network_gb_s * (1 if message.op == "send_recv" else here))
    if message.op == "send_recv":
        return HOP_SECONDS + message.bytes / (gb_s * 1e9 * LINK_SHARE)
    rounds = 2 if message.op == "all_reduce" else 1
    return rounds * (ranks - 1) * (HOP_SECONDS + message.bytes / ranks / (gb_s * 1e9 * LINK_SHARE))
