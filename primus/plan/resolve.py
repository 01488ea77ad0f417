"""From what the user asked for to a config with nothing left open, or a refusal."""

import dataclasses
import os
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from primus.backends import describe_backend
from primus.config.compose import Request
from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.data.check import absolute_paths, check_data
from primus.errors import Refusal
from primus.hardware.environment import required_notes
from primus.kernels.catalog import check_kernels
from primus.launchers.containers import resolve_container
from primus.plan.auto import has_room_to_keep_gathered, resolve_auto
from primus.plan.continuation import continue_run, has_checkpoint, keep_earlier_choices
from primus.plan.diagnostics import resolve_diagnostic
from primus.plan.estimate import Estimate, record
from primus.plan.guard import guard, remedies, unplanned_notes
from primus.plan.layout import resolve_batch, resolve_layout
from primus.plan.machine import hardware_notes, resolve_hardware, why_not_here
from primus.plan.memory import memory_of
from primus.plan.rehearsal import miniature
from primus.plan.shape import check_shape
from primus.plan.unchecked import unchecked_notes
from primus.plan.video import resolve_video_inputs
from primus.weights.source import resolve_source

CHECKPOINT_EVERY = 500
MAX_WARMUP_STEPS = 2000
HOLDOUT = 0.01
TRAINED_LR_FACTOR = 0.1


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    notes: tuple[str, ...] = ()
    """What the user should know before it starts."""
    record: dict[str, Any] = dataclasses.field(default_factory=dict)
    """What was planned, for `result.json`."""
    estimate: Estimate | None = None


def resolve(request: Request) -> Plan:
    check_shape(request)
    if request.config.rehearse:
        return _settle_rehearsal(request)
    plan = _settle_sizes(Request(resolve_hardware(request.config), request.given))
    config, notes = plan.config, [*hardware_notes(request.config.hw, plan.config), *plan.notes]
    assert plan.estimate
    if config.task == "plan":
        return dataclasses.replace(plan, notes=tuple(notes))

    obstacle = why_not_here(config) if config.needs_ranks or config.launcher.name == "slurm" else None
    if obstacle and not config.dry_run:
        raise Refusal(obstacle)
    if obstacle:
        notes.append(f"It could not start here. {obstacle.partition('. ')[0]}.")
    if config.task == "train":
        notes += guard(config, plan.estimate.memory, plan.estimate.remedies)
    if config.is_diagnostic:
        config, own_notes = resolve_diagnostic(config)
    else:
        config, own_notes = _settle_inputs(config, request.given), []
    if config.dry_run and not config.is_diagnostic:
        own_notes += unchecked_notes(config)
    config, container_notes = resolve_container(config)
    notes += required_notes(config, os.environ)
    return dataclasses.replace(plan, config=config, notes=(*notes, *own_notes, *container_notes))


def _settle_rehearsal(request: Request) -> Plan:
    """The real run is settled first, so that what would be refused there is refused here."""
    if request.config.task != "train":
        raise Refusal(f"rehearse=true is for task=train, and task={request.config.task} was given. Leave one out.")
    full = _settle_sizes(Request(resolve_hardware(request.config), request.given))
    assert full.estimate
    warnings = guard(full.config, full.estimate.memory, full.estimate.remedies)
    small, notes = miniature(_settle_inputs(full.config, request.given), request.given)
    plan = _settle_sizes(small)
    return dataclasses.replace(plan, notes=(*notes, *(f"At full size: {each}" for each in warnings), *plan.notes))


def _settle_sizes(request: Request) -> Plan:
    """The layout, the batch and the defaults, with what they would cost. It asks no network and reads no data."""
    request = keep_earlier_choices(request)
    unsettled = _derive(request.config, _device_defaults(request.config))
    request, layouts = resolve_auto(Request(unsettled, request.given))
    config = request.config
    config = dataclasses.replace(config, parallelism=resolve_layout(config), data=absolute_paths(config.data))
    request, notes = continue_run(Request(config, request.given))
    config, layout = request.config, config.parallelism
    config = dataclasses.replace(config, train=resolve_batch(config.train, layout.dp, request.given, layout.pp))
    config = _derive(config, _run_defaults(config))
    _check_benchmark_settings(config)
    _check_speed_settings(config)
    notes += describe_backend(config).check(config) + _precision_notes(config) + unplanned_notes(config)

    # More nodes help only through the degrees that were left open.
    reopened = dataclasses.replace(request.config, parallelism=unsettled.parallelism)
    fixes = remedies(Request(reopened, request.given), config)
    config = _derive(config, {"train.keep_gathered": has_room_to_keep_gathered(config)})
    estimate = Estimate(memory_of(config), tuple(fixes), tuple(layouts))
    return Plan(config, tuple(notes), record(config, estimate), estimate)


def _settle_inputs(config: RunConfig, given: frozenset[str]) -> RunConfig:
    if config.task == "preprocess" and config.data.kind not in ("text", "video"):
        raise Refusal(
            f"data={config.data.name} has nothing to preprocess. Use data=text or data=video, with data.path."
        )
    if config.checkpoint.init_from and not has_checkpoint(config):
        config = _start_from_weights(config, given)
    check_data(config, offline=config.dry_run)
    if has_checkpoint(config):
        from primus.plan.trained_inputs import require_trained_inputs  # with numpy, which a new run does not wait for

        require_trained_inputs(config)
    return resolve_video_inputs(config) if config.model.is_video else config


def _derive(config: RunConfig, defaults: dict[str, Any]) -> RunConfig:
    return updated(config, {key: value for key, value in defaults.items() if attrgetter(key)(config) is None})


def _device_defaults(config: RunConfig) -> dict[str, Any]:
    # BF16 is far slower than float32 on most CPUs, so FP8 is emulated over float32 there.
    return {"precision.dtype": "float32" if config.on_cpu else "bfloat16", "train.compile": not config.on_cpu}


def _run_defaults(config: RunConfig) -> dict[str, Any]:
    splits_own_data = config.eval.every and config.data.kind in ("text", "video") and not config.data.eval_path
    label: list[str] = [config.task] * (config.task not in ("train", "plan"))
    label += (
        [config.hw.name] if config.task == "preflight" else [config.model.name, config.hw.name, config.precision.name]
    )
    return {
        "run.name": "-".join(label),
        "optimizer.warmup_steps": min(config.train.steps // 10, MAX_WARMUP_STEPS),
        "checkpoint.every": 0 if config.data.kind == "mock" else CHECKPOINT_EVERY,
        "data.holdout": HOLDOUT if splits_own_data else 0.0,
    }


def _start_from_weights(config: RunConfig, given: frozenset[str]) -> RunConfig:
    config = resolve_source(config, given, offline=config.dry_run)
    if "optimizer.lr" in given or config.lora.rank:  # an adapter starts from nothing
        return config
    # The rate that pretraining ends at: its peak would undo what the weights have learnt.
    return updated(config, {"optimizer.lr": float(f"{config.optimizer.lr * TRAINED_LR_FACTOR:.6g}")})


def _check_benchmark_settings(config: RunConfig) -> None:
    if config.train.even_routing and config.data.kind != "mock":
        raise Refusal(
            "train.even_routing=true ignores the router, so the model would learn nothing useful. "
            "It is for benchmarks: use data=mock, or leave it out."
        )
    if config.train.even_routing and not config.model.n_moe_layers:
        raise Refusal(f"train.even_routing=true needs experts, and {config.model.name} has none. Leave it out.")


def _check_speed_settings(config: RunConfig) -> None:
    if describe_backend(config).CHOOSES_KERNELS:
        check_kernels(config)
    for name in ("tunable_op", "bind_numa"):
        if config.on_cpu and getattr(config.kernels, name):
            raise Refusal(f"kernels.{name}=true needs a GPU. Leave it out.")
    if late := [step for step in config.profile.listed_steps if step > config.train.steps]:
        raise Refusal(f"profile.steps has {late[0]}, past train.steps={config.train.steps}. Name an earlier step.")


def _precision_notes(config: RunConfig) -> list[str]:
    if config.precision.scaling is None:
        return []
    if config.on_cpu:
        return ["FP8 is emulated on a CPU: the rounding is FP8's, and the speed says nothing about a GPU."]
    if not config.train.compile and config.backend.name != "megatron":  # Transformer Engine fuses its own casts
        return ["FP8 without train.compile=true is mostly slower than BF16, and needs more memory for its casts."]
    return []
