"""Turns what the user asked for into a config with nothing left open, or refuses it."""

import dataclasses
import functools
import os
from typing import Any

from primus.callbacks import callbacks_of
from primus.config.applicability import check_keys_apply
from primus.config.convert import check_variables, plugin_settings, updated
from primus.config.schema import Request, RunConfig
from primus.data.settings import absolute_paths
from primus.errors import Refusal
from primus.hardware.environment import required_notes
from primus.hardware.match import hardware_notes, resolve_hardware
from primus.kernels.catalog import check_kernels
from primus.kernels.collectives import check_collectives
from primus.kernels.context_parallel import check_context_parallelism
from primus.plan import auto, tune
from primus.plan.batch import batch_notes
from primus.plan.branch import begin_branch, is_new_branch, with_schedule
from primus.plan.capabilities import check_fine_tuning, check_update
from primus.plan.continuation import continue_run, fixed_batch_notes, has_checkpoint, with_batch_for_accumulation
from primus.plan.delayed_scaling import check_delayed_scaling
from primus.plan.derive import derive
from primus.plan.estimate import Plan
from primus.plan.inputs import check_for_a_plan
from primus.plan.length import guessed_length, length_from_data, length_notes
from primus.plan.long_context import check_context, length_to_scale
from primus.plan.memory import CLEARLY_OVER, ROOMY, memory_of
from primus.plan.output_layer import check_output_layer
from primus.plan.packing import check_packing
from primus.plan.passes import with_pass_size
from primus.plan.rehearsal import miniature
from primus.plan.remedies import remedies
from primus.plan.starting_step import run_and_step, with_starting_step
from primus.plan.stored_weights import check_stored_weights
from primus.plan.tunable import SPLIT, current_settings
from primus.plan.winners import with_what_was_learnt
from primus.plugins import (
    backend_of,
    family_of,
    launcher_of,
    objective_of,
    plugin_of,
    plugins_in_use,
    source_of,
    task_of,
)
from primus.weights.source import INIT_STEP

_LAST_RESORT = "Try parallelism=auto on more GPUs, shorter samples, or a smaller model."


def resolve(request: Request) -> Plan:
    """Returns the plan for a request. It makes the cheapest checks first, and writes nothing to the run's folder."""
    task, launcher = task_of(request.config), launcher_of(request.config)
    _check_request(request)
    settings, lease = request.config.checkpoint, None
    if named := run_and_step(settings.init_from, settings.init_step):
        request = _with_given(request, named)
    if scaled := length_to_scale(request.config, request.given):
        request = _with_given(request, scaled)
    if request.config.rehearse and not task.trains:
        raise Refusal(f"rehearse=true is for task=train, and task={task.name} was given. Leave one out.")
    plan = _estimate(Request(resolve_hardware(request.config), request.given))
    if request.config.rehearse:
        return _rehearsal(plan, request.given)
    config, notes = plan.config, [*request.notes, *hardware_notes(request.config.hw, plan.config), *plan.notes]
    if task.starts:
        if obstacle := launcher.obstacle(config):
            if not config.dry_run:
                raise Refusal(obstacle)
            notes.append(f"It could not start here. {obstacle.partition('. ')[0]}.")
        notes += _guard(plan) if task.trains else []
        config, lease = with_starting_step(config, request.given)
        config, input_notes = task.resolve_inputs(config, request.given)
        if changes := length_from_data(config, request.given):
            started = updated(request.config, {INIT_STEP: config.checkpoint.init_step} if lease else {})
            return resolve(_with_given(dataclasses.replace(request, config=started), changes))
        config, container_notes = launcher.resolve_container(config)
        notes += [*required_notes(config, os.environ), *input_notes, *container_notes]
        notes += [note for callback in callbacks_of(config) for note in callback.notes(config)]
    else:
        notes += check_for_a_plan(config, request.given)
    notes += check_stored_weights(config)
    config, context_notes = check_context(config)
    notes += context_notes
    return dataclasses.replace(plan, config=config, notes=(*notes, *length_notes(config)), lease=lease or request.lease)


def _with_given(request: Request, changes: dict[str, Any]) -> Request:
    return dataclasses.replace(request, config=updated(request.config, changes), given=request.given | changes.keys())


def _check_request(request: Request) -> None:
    config, source, family = request.config, source_of(request.config), family_of(request.config)
    check_variables(config.hw.env | config.env)
    launcher_of(config).check(config)
    callbacks = callbacks_of(config)
    check_keys_apply(config, request.given)
    for entry in plugins_in_use(config):
        if settings := getattr(plugin_of(entry), "Settings", None):
            plugin_settings(config, entry.name, settings)
    for callback in callbacks:
        callback.check(config)
    if source.modality not in (None, family.modality):
        if source.modality == "language":
            raise Refusal(
                f"{config.model.name} is a {family.noun}, and data={config.data.name} is text. "
                "Use data=video or data=mock."
            )
        raise Refusal(
            f"data={source.name} is for {source.modality} models, and {config.model.name} is a {family.noun}. "
            "Try model=wan2.1_tiny."
        )
    if config.train.tokens and source.packs:
        raise Refusal(
            f"train.tokens needs steps of equal size, and those of data={source.name} differ. Use train.epochs."
        )
    if config.lora.alpha and not config.lora.rank:
        raise Refusal("lora.alpha has no effect without an adapter. Add lora.rank.")
    task_of(config).check(config)
    family.check(config)


def _estimate(request: Request) -> Plan:
    """Picks the layout, the batch and the defaults, and estimates their cost. It asks no network and reads no data."""
    config = absolute_paths(request.config)
    if objective_of(config).needs_logits and "train.loss" not in request.given:
        config = updated(config, {"train.loss": "plain"})
    typed_batch = request.given & {*SPLIT}  # a resume may change them; tuning may not
    branches, stated = is_new_branch(config), tune.before_tuning(Request(config, request.given))
    request, notes, earlier = (begin_branch if branches else continue_run)(stated)
    request = with_pass_size(request, stated.given, earlier)
    request = tune.with_open_policy(tune.with_tuning_decided(request))
    tune.check_policy(request.config)
    layouts = auto.rank_layouts(request)
    request = auto.resolve_batch_auto(request, layouts)
    picked = updated(request.config, auto.choices(request, layouts[0]) if layouts else {})
    if earlier and has_checkpoint(picked) and not branches:
        picked = with_batch_for_accumulation(picked, earlier, typed_batch)
        notes += fixed_batch_notes(picked)
    config = derive(Request(picked, request.given))
    if guessed := guessed_length(config, request.given):
        config = derive(Request(updated(picked, guessed), request.given))
    knows_steps = config.train.epochs is None or "train.steps" in request.given  # or they are still to be counted
    if branches and earlier and knows_steps:
        config, jump = with_schedule(config, earlier, request.given)
        notes += jump
    notes += check_packing(config, bool(earlier and earlier.isolates_documents and has_checkpoint(config)))
    _check_speed_settings(config)
    if knows_steps:
        _check_traced_steps(config)
    check_fine_tuning(config)
    check_update(config)
    check_delayed_scaling(config)
    check_output_layer(config)
    notes += backend_of(config).check(config) + _precision_notes(config) + auto.unplanned_notes(config)
    notes += check_context_parallelism(config)
    objective_of(config).check(config)
    tuning = Request(request.config, request.given | typed_batch)
    config = tune.with_fused_projections(request, tune.settle(tuning, config, earlier))
    config = with_what_was_learnt(tune.tuned(tuning, config, earlier), tuning.given, is_new=earlier is None)
    notes += batch_notes(config) if request.config.train.global_batch_size is None else []
    fitting = [each for each in layouts if each.memory.within(1.0)][: 1 + auto.RUNNERS_UP]
    find_remedies = functools.partial(
        remedies, Request(updated(request.config, current_settings(config)), request.given), config
    )
    return Plan(config, memory_of(config), tuple(notes), find_remedies, tuple(fitting), tuning)


def _rehearsal(full: Plan, given: frozenset[str]) -> Plan:
    """Returns the plan for a miniature of the run.

    The real run's inputs are checked first, so that what would be refused at full size is refused here.
    """
    warnings = [f"At full size: {each}" for each in _guard(full)]
    small, notes = miniature(check_context(task_of(full.config).resolve_inputs(full.config, given)[0])[0], given)
    plan = _estimate(small)
    return dataclasses.replace(plan, notes=(*notes, *warnings, *plan.notes))


def _guard(plan: Plan) -> list[str]:
    """Refuses a run that does not fit. Returns notes for what it lets through."""
    config, memory = plan.config, plan.memory
    if memory.within(ROOMY):
        return []
    fixes = plan.remedies
    device = "rank, whose share of the host's memory is" if config.on_cpu else f"GPU, and hw={config.hw.name} has"
    needs = f"about {memory.total_gib:,.1f} GiB for each {device} {memory.capacity_gib:,.1f}"
    advice = f"It would have room with {'; or '.join(fixes)}." if fixes else _LAST_RESORT
    if memory.within(CLEARLY_OVER):
        return [f"{config.model.name} may run out of memory: it needs {needs}. {advice}"]
    problem = f"{config.model.name} does not fit: it needs {needs}. {advice}"
    if is_too_large_to_start(plan) and not config.dry_run:
        raise Refusal(f"{problem} task=plan shows where the memory goes, and plan.enforce=false starts it anyway.")
    return [problem]


def is_too_large_to_start(plan: Plan) -> bool:
    """Returns whether a launch is refused for its memory. A dry run only warns of that."""
    config = plan.config
    is_enforced = config.plan.enforce and not (config.rehearse or auto.unplanned_notes(config))
    return is_enforced and not plan.memory.within(CLEARLY_OVER)


def _check_speed_settings(config: RunConfig) -> None:
    if config.train.even_routing and not source_of(config).is_synthetic:
        raise Refusal(
            "train.even_routing=true ignores the router, so the model would learn nothing useful. "
            "It is for benchmarks: use data=mock, or leave it out."
        )
    if config.train.even_routing and not config.model.n_moe_layers:
        raise Refusal(f"train.even_routing=true needs experts, and {config.model.name} has none. Leave it out.")
    if backend_of(config).chooses_kernels:
        check_kernels(config)
    check_collectives(config)
    for name in ("tunable_op", "bind_numa"):
        if config.on_cpu and getattr(config.kernels, name):
            raise Refusal(f"kernels.{name}=true needs a GPU. Leave it out.")


def _check_traced_steps(config: RunConfig) -> None:
    if late := [step for step in config.profile.listed_steps if step > config.train.steps]:
        raise Refusal(f"profile.steps has {late[0]}, past train.steps={config.train.steps}. Name an earlier step.")


def _precision_notes(config: RunConfig) -> list[str]:
    if config.precision.scaling is None:
        return []
    if config.on_cpu:
        name = "MXFP4" if config.precision.bits == 4 else "FP8"
        return [f"{name} is emulated on a CPU: the rounding is {name}'s, and the speed says nothing about a GPU."]
    if not config.train.compile and not backend_of(config).uses_transformer_engine:
        return ["FP8 without train.compile=true is mostly slower than BF16, and needs more memory for its casts."]
    return []
