"""Checks a request against the run that its folder already holds, and takes from that run what must not change."""

from collections.abc import Collection
from pathlib import Path

from primus.config.convert import resolved, to_flat, updated
from primus.config.differences import differences, model_differences, with_pins_of
from primus.config.keys import PINS, Tree, affects, decides_figures, tagged
from primus.config.places import name_or_absolute
from primus.config.schema import Config, Request, RunConfig
from primus.config.schema.effects import DERIVED, HELD, PLANNED, SAMPLES, STATE
from primus.errors import Refusal
from primus.io.hub import is_commit
from primus.plan.derive import resolve_layout, steps_for_tokens
from primus.plan.tunable import ACCUMULATION, BATCH, DEFERRED, FUSED, untuned
from primus.plugins import source_of, task_of
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.runs.result import REBUILT, read_result
from primus.runs.sweep import is_sweep
from primus.runs.tuning import given_at_any_start
from primus.weights.base import are_copies


def has_checkpoint(config: Config) -> bool:
    """Returns whether the run will start from a checkpoint. A branch always does, from its parent's."""
    return bool(config.branch.parent or (config.run.dir is not None and RunFolder(config.folder).saved_steps()))


def is_done(config: Config) -> bool:
    """Returns whether the config's folder holds this run, completed, so that nothing will start.

    A task that does not train is run again, unless it is a point of a sweep.
    """
    if config.run.dir is None or not (folder := RunFolder(config.folder.expanduser().absolute())).holds_run():
        return False
    if (result := read_result(folder)).status != "completed":
        return False
    return result.steps_done == config.train.steps if task_of(config).trains else is_sweep(folder.path.parent)


def continue_run(request: Request) -> tuple[Request, list[str], RunConfig | None]:
    """Completes a request with the settings that are fixed for the life of the run in its folder.

    Returns the request, notes for the user, and the config of the earlier start if there was one. It refuses a request
    for a different run.
    """
    config = request.config
    if config.run.dir is None or not task_of(config).trains:
        return request, [], None
    folder = RunFolder(Path(config.run.dir).expanduser().absolute())
    config = updated(config, {"run.dir": str(folder.path)})
    if not folder.holds_run():
        folder.check_free()
        return Request(config, request.given), [], None

    earlier = folder.read_config()
    if task_of(earlier).only_prepares:
        return Request(config, request.given), [], None
    notes = []
    if stand_in := folder.config_stand_in():
        notes.append(f"{folder.config_file} is missing or damaged, so the settings are those of {stand_in}.")
    if REBUILT in (result := read_result(folder)).notes:
        notes.append(f"{REBUILT}.")
    steps = folder.saved_steps()
    if steps:  # `config.yaml` may have been edited, or be that of a start that never took a step
        earlier = trained_config(folder)
    before = to_flat(earlier)
    config = updated(config, {key: before[key] for key in _as_it_began(earlier, config) if key not in request.given})
    if source := config.checkpoint.init_from:
        config = updated(config, {"checkpoint.init_from": name_or_absolute(source)})
    if steps or result.status == "completed":
        if config.train.tokens:
            config = updated(config, {"train.steps": steps_for_tokens(earlier, config.train.tokens)})
        from_data = {"train.seq_len": source_of(config).packs, "train.steps": config.train.epochs}
        config = updated(config, {key: before[key] for key in from_data.keys() - request.given if from_data[key]})
        kept = _order_of_sums(earlier, config, given_at_any_start(result))
        if earlier.model.hf.source:  # a later release may ship a model of its shape, with other defaults
            kept |= {"train.seq_len", "optimizer.lr"}
        config = updated(config, {key: before[key] for key in kept - request.given})
    _refuse_changes(folder, earlier, model_differences(earlier, config))
    if not steps:
        config = with_pins_of(earlier, config, request.given) if result.status == "completed" else config
        return Request(config, request.given), notes + _without_checkpoint(folder, config), resolved(earlier)

    config = _with_what_is_fixed(Request(config, request.given), earlier)
    of_plugin = [key for key in before | to_flat(config) if key.startswith(f"plugins.{config.data.kind}.")]
    fixed = [key for key in tagged(SAMPLES, STATE) if key != "model.mla.yarn" or earlier.uses_yarn != config.uses_yarn]
    _refuse_changes(folder, earlier, differences(earlier, config, [*fixed, *of_plugin]))
    if config.train.steps < steps[-1]:
        raise Refusal(
            f"{folder.path} is already at step {steps[-1]}, past train.steps={config.train.steps}. "
            "Raise train.steps to go on, or choose another run.dir."
        )
    if config.eval.every and source_of(config).holds_out and not (config.data.holdout or config.data.eval_path):
        raise Refusal(f"{folder.path} has trained on all its data, so none is held out. Set data.eval_path.")
    states_degree = any(key.startswith("parallelism.") for key in request.given)
    if config.parallelism.name == "auto" and config.world_size == earlier.world_size and not states_degree:
        config = updated(config, {"parallelism": earlier.parallelism})
        if "train.local_batch_size" not in request.given:  # the search chose it with the layout
            config = updated(config, {"train.local_batch_size": untuned(earlier).train.local_batch_size})
    # On another number of ranks, the local batch and the accumulation are fitted to the global batch.
    return Request(config, request.given - {"train.local_batch_size", "train.grad_accum"}), notes, resolved(earlier)


def with_batch_for_accumulation(config: Config, earlier: RunConfig, given: Collection[str]) -> Config:
    """Returns a resumed config with the local batch that an accumulation implies, if only that was given and it fits.

    The first command, repeated on another number of ranks, keeps its local batch instead.
    """
    train, dp = config.train, resolve_layout(config).dp
    is_repeated = dp != earlier.parallelism.dp and train.grad_accum == earlier.train.grad_accum
    if BATCH in given or ACCUMULATION not in given or is_repeated:
        return config
    local, rest = divmod(earlier.global_batch_size, dp * train.grad_accum)
    return config if rest else updated(config, {BATCH: local})


def fixed_batch_notes(config: Config) -> list[str]:
    """Refuses a layout that cannot divide a resumed run's global batch. Notes if the local batch must change."""
    train, dp = config.train, resolve_layout(config).dp
    if (total := train.global_batch_size) and total % dp:
        raise Refusal(
            f"This run's global batch of {total} is fixed, and cannot be shared by {dp} "
            f"data-parallel ranks. Use a number of them that divides {total}."
        )
    if train.local_batch_size * train.grad_accum * dp == total:
        return []
    return [f"The global batch stays {total}; the local batch and accumulation are fitted to it."]


def _order_of_sums(earlier: Config, config: Config, given_before: Collection[str]) -> set[str]:
    """Returns the keys that reorder sums, and so stay as the run has trained with them unless the user gives them."""
    old, new = earlier.precision, config.precision
    rounds_alike = old.name == new.name and (old.scaling == new.scaling or not earlier.train.fuse_projections)
    keeps = {FUSED: rounds_alike or FUSED in given_before, DEFERRED: earlier.train.defer_reduction == "none"}
    return {key for key in keeps if keeps[key]}


def _as_it_began(earlier: Config, config: Config) -> list[str]:
    """Returns the keys that a resume takes from the earlier start, unless the user gives them.

    That start took them from its parent, from its starting weights, or from a default that has changed since.
    """
    keys = [key for key in tagged(HELD) if key not in PINS]
    if earlier.checkpoint.init_from and earlier.model.name == config.model.name:
        keys += ["model.rope_theta", "model.rope_scaling", "model.rope_original_len"]
    return keys


def _with_what_is_fixed(request: Request, earlier: Config) -> Config:
    """Returns the config with the values that the earlier start derived or took from its starting weights.

    Those weights may be gone by now.
    """
    config, before, now = request.config, to_flat(earlier), to_flat(request.config)
    inherited = [key for key in tagged(DERIVED) if now[key] is None]
    if source := earlier.checkpoint.init_from:
        chosen = ("data.tokenizer", "model.video.encoders", "optimizer.lr", "data.template_date")
        inherited += [key for key in before if key in chosen or key.startswith("data.template_kwargs.")]
        inherited = [key for key in inherited if key not in request.given or now.get(key) is None]
        inherited += [] if config.data.chat_template or not source_of(config).packs else ["data.chat_template"]
        named, is_gone = config.checkpoint.init_from, Path(source).is_absolute() and not Path(source).exists()
        if not named or is_gone or (named != source and are_copies(config, named, source)):
            inherited.append("checkpoint.init_from")
    if (
        config.checkpoint.init_step == "best" or "checkpoint.init_step" not in request.given
    ):  # the best may have changed
        inherited.append("checkpoint.init_step")
    branches_or_tags = [key for key in ("checkpoint.revision", "model.video.revision") if now[key]]
    inherited += [key for key in branches_or_tags if not is_commit(now[key])]  # they may have moved
    return with_pins_of(earlier, updated(config, {key: before[key] for key in inherited}), request.given)


def deciding_settings(config: Config) -> Tree:
    """Returns the values that a job's figures depend on."""
    return {key: value for key, value in to_flat(config).items() if decides_figures(key, config)}


def finished_differences(earlier: Config, config: Config, given: Collection[str]) -> list[str]:
    """Returns the differences that would give `config` other figures than the finished run `earlier`."""
    deciding = deciding_settings(config) | deciding_settings(earlier)
    return differences(earlier, config, [key for key in deciding if key in given or not affects(key, PLANNED, HELD)])


def require_same_as_finished(config: Config, given: Collection[str]) -> None:
    """Refuses a command that asks for something other than the finished run in its folder.

    Otherwise that run's figures would be shown as the command's.
    """
    earlier = resolved((folder := RunFolder(config.folder)).read_config())
    _refuse_changes(folder, earlier, finished_differences(earlier, config, given))


def _refuse_changes(folder: RunFolder, earlier: Config, changed: list[str]) -> None:
    if changed:
        raise Refusal(
            f"{folder.path} holds a different run ({earlier.model.name}): {'; '.join(changed)}. "
            "Choose another run.dir. The branch verb goes on from this run with other data, batch or length, and "
            "checkpoint.init_from starts from its weights alone."
        )


def _without_checkpoint(folder: RunFolder, config: Config) -> list[str]:
    """Refuses to extend a finished run that has no checkpoint, and notes that an unfinished one starts again."""
    result = read_result(folder)
    if result.status == "completed" and result.steps_done != config.train.steps:
        raise Refusal(
            f"{folder.path} finished its {result.steps_done} steps and has no checkpoint to go on from. "
            "Choose another run.dir, and set checkpoint.every if the run may be extended."
        )
    if result.status != "completed" and result.steps_done:
        return [f"{folder.path} has no checkpoint, so the run starts again from step 1."]
    return []
