"""Holds a request against the run that its folder already contains."""

from pathlib import Path

from primus.config.convert import differences, model_differences, resolved, to_flat, updated
from primus.config.schema import Config, Request, RunConfig
from primus.errors import Refusal
from primus.plan.derive import resolve_layout, steps_for_tokens
from primus.plugins import source_of, task_of
from primus.runs.checkpoints import trained_config
from primus.runs.folder import RunFolder
from primus.runs.result import REBUILT, read_result
from primus.weights.source import LORA_KEYS

# With any of these changed, the steps to come would not belong with the steps done.
# Local text is known by its content, which the loader checks, so its files may move.
_IDENTITY = (
    *("backend.name", "seed", "train.seq_len", "objective", "data.kind", "data.shuffle", "data.weights"),
    *("data.train_on", "data.pack", "data.isolate_documents", "optimizer.algorithm", *LORA_KEYS),
)
_IDENTITY_OF_VIDEO = ("data.frames", "data.height", "data.width", "data.fps")
_DECIDE_FIGURES = (
    *("seed", "nodes", "gpus_per_node", "hw.name", "precision.", "parallelism.", "backend.", "checkpoint.init_from"),
    *("data.", "train.", "optimizer.", "flow.", "dpo.", "lora.", "eval.", "kernels.", "objective", "plugins."),
)
_FREE = ("data.cache_dir", "data.workers", "train.timeout_seconds", "train.keep_gathered", "train.defer_reduction")
_STAY_OFF = {"train.fuse_projections": False, "train.defer_reduction": "none"}
"""They reorder sums, so a run does not take them up unasked. One that is older than the keys has them off."""
_FIXED_ONCE_DERIVED = ("train.global_batch_size", "data.holdout")


def has_checkpoint(config: Config) -> bool:
    """A branch has its parent's."""
    return bool(config.branch.parent or (config.run.dir is not None and RunFolder(config.folder).saved_steps()))


def logged_there_before(config: Config) -> bool:
    """Returns whether the folder holds a run with this W&B project and entity, which must be able to go on."""
    if config.run.dir is None or not (folder := RunFolder(Path(config.run.dir).expanduser().absolute())).holds_run():
        return False
    earlier = folder.read_config().wandb
    return (earlier.project, earlier.entity) == (config.wandb.project, config.wandb.entity)


def continue_run(request: Request) -> tuple[Request, list[str], RunConfig | None]:
    """The request, with what is fixed for the life of a run taken from its earlier start; notes; and that start."""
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
    if steps or result.status == "completed":
        if config.train.tokens:
            config = updated(config, {"train.steps": steps_for_tokens(earlier, config.train.tokens)})
        from_data = {"train.seq_len": source_of(config).packs, "train.steps": config.train.epochs}
        config = updated(config, {key: before[key] for key in from_data.keys() - request.given if from_data[key]})
        off = {key: value for key, value in _STAY_OFF.items() if before[key] in (None, value)}
        config = updated(config, {key: off[key] for key in off.keys() - request.given})
    now = to_flat(config)
    _refuse_changes(folder, earlier, model_differences(earlier, config))
    if not steps:
        return Request(config, request.given), notes + _without_checkpoint(folder, config), resolved(earlier)

    stated = [key for key in _FIXED_ONCE_DERIVED if now[key] is not None]
    stated += [key for key in before | now if key.startswith(f"plugins.{config.data.kind}.")]
    _refuse_changes(folder, earlier, differences(earlier, config, [*_IDENTITY, *_IDENTITY_OF_VIDEO, *stated]))
    if config.train.steps < steps[-1]:
        raise Refusal(
            f"{folder.path} is already at step {steps[-1]}, past train.steps={config.train.steps}. "
            "Raise train.steps to go on, or choose another run.dir."
        )
    inherited = [key for key in (*_FIXED_ONCE_DERIVED, "optimizer.warmup_steps") if now[key] is None]
    if earlier.checkpoint.init_from:  # it chose these, and may itself be gone by now
        inherited += [
            key for key in ("data.tokenizer", "model.video.encoders", "optimizer.lr") if key not in request.given
        ]
        inherited += [] if config.data.chat_template or not source_of(config).packs else ["data.chat_template"]
    config = updated(config, {key: before[key] for key in (*inherited, "checkpoint.init_from", "checkpoint.revision")})
    if config.eval.every and source_of(config).holds_out and not (config.data.holdout or config.data.eval_path):
        raise Refusal(f"{folder.path} has trained on all its data, so none is held out. Set data.eval_path.")
    states_degree = any(key.startswith("parallelism.") for key in request.given)
    if config.parallelism.name == "auto" and config.world_size == earlier.world_size and not states_degree:
        config = updated(config, {"parallelism": earlier.parallelism})
        if "train.local_batch_size" not in request.given:  # the search chose it with the layout
            config = updated(config, {"train.local_batch_size": earlier.train.local_batch_size})
    # On another number of ranks, these two give way to the global batch.
    return Request(config, request.given - {"train.local_batch_size", "train.grad_accum"}), notes, resolved(earlier)


def fixed_batch_notes(config: Config) -> list[str]:
    """Refuses a layout that cannot share the global batch of the run that it continues."""
    train, dp = config.train, resolve_layout(config).dp
    if (total := train.global_batch_size) and total % dp:
        raise Refusal(
            f"This run's global batch of {total} is fixed, and cannot be shared by {dp} "
            f"data-parallel ranks. Use a number of them that divides {total}."
        )
    if train.local_batch_size * train.grad_accum * dp == total:
        return []
    return [f"The global batch stays {total}; the local batch and accumulation are fitted to it."]


def _as_it_began(earlier: Config, config: Config) -> list[str]:
    """The keys that the first start took from its parent or weights, or from a default that is since corrected."""
    keys = ["model.mla.yarn", "model.mla.yarn_mscale", "data.reader_version"]
    keys += ["branch.parent", "branch.step", "branch.trained"]
    if earlier.checkpoint.init_from == config.checkpoint.init_from:
        keys.append("checkpoint.revision")
    if earlier.checkpoint.init_from and earlier.model.name == config.model.name:
        keys += ["model.rope_theta", "model.rope_scaling", "model.rope_original_len"]
    return keys


def require_same_as_finished(config: Config) -> None:
    """A finished run's figures must not be shown as those of a command that asks for something else."""
    folder = RunFolder(config.folder)
    earlier = resolved(folder.read_config())
    deciding = [
        key for key in to_flat(config) | to_flat(earlier) if key.startswith(_DECIDE_FIGURES) and key not in _FREE
    ]
    _refuse_changes(folder, earlier, differences(earlier, config, deciding))


def _refuse_changes(folder: RunFolder, earlier: Config, changed: list[str]) -> None:
    if changed:
        raise Refusal(
            f"{folder.path} holds a different run ({earlier.model.name}): {'; '.join(changed)}. "
            "Choose another run.dir. The branch verb goes on from this run with other data, batch or length, and "
            "checkpoint.init_from starts from its weights alone."
        )


def _without_checkpoint(folder: RunFolder, config: Config) -> list[str]:
    result = read_result(folder)
    if result.status == "completed" and result.steps_done != config.train.steps:
        raise Refusal(
            f"{folder.path} finished its {result.steps_done} steps and has no checkpoint to go on from. "
            "Choose another run.dir, and set checkpoint.every if the run may be extended."
        )
    if result.status != "completed" and result.steps_done:
        return [f"{folder.path} has no checkpoint, so the run starts again from step 1."]
    return []
