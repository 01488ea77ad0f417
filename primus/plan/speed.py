"""Estimates a step's time, from the backend's work and collectives at measured fractions of the hardware's peaks."""

import ast
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.config.schema.machine import Hardware
from primus.errors import Refusal
from primus.plan.efficiency import Efficiency, efficiency_of
from primus.plan.measurements import Basis, basis_of, settings_of
from primus.plan.transfers import transfers_of
from primus.plugins import backend_of, family_of
from primus.runs import migrate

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
    offloaded: float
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
    try:
        job = updated(config, {key: _parsed(measured[key]) for key in others} | {"backend.overrides": native})
    except Refusal:  # a value that this release does not have
        return basis.measurement.planned_compute_seconds or basis.measurement.compute_seconds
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
    on_the_links = ideal.blocking + ideal.overlapped + ideal.offloaded
    return max((compute + ideal.blocking) / ideal.busy_share + ideal.overlapped - hidden, on_the_links)


def ideal_step(config: RunConfig) -> Ideal:
    backend, hw = backend_of(config), config.hw
    assert hw.bf16_tflops and hw.memory_tb_s
    work, transfers = backend.work(config), transfers_of(config, backend.collectives(config))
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
        streaming=(work.streamed_bytes + transfers.copied_bytes) / (hw.memory_tb_s * 1e12),
        overlapped=transfers.overlapped,
        offloaded=transfers.offloaded,
        blocking=transfers.blocking,
        busy_share=work.busy_share,
    )
