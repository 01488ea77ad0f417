"""Checks what a run reads, its starting weights and its data, and says what a dry run had to leave unchecked."""

from pathlib import Path

from primus.config.convert import updated
from primus.config.places import name_or_absolute
from primus.config.schema import RunConfig
from primus.config.schema.model import Model
from primus.data.chat.pinning import pin_template
from primus.data.hub.revision import resolve_revision
from primus.data.preference import Preference
from primus.data.settings import check_data, check_data_keys
from primus.data.text.checks import check_text_keys
from primus.data.tokenizer.resolve import refuse_unasked_bytes, resolve_tokenizer
from primus.errors import Refusal
from primus.io.hub import hub_file
from primus.plan.branch import is_new_branch
from primus.plan.continuation import has_checkpoint
from primus.plan.length import require_countable
from primus.plugins import family_of, source_of, task_of
from primus.runs.checkpoints import POSITION, checkpoint_config, checkpoint_dir, is_intact, read_position
from primus.runs.folder import RunFolder
from primus.weights.base import REFERENCE, Base, base_of, base_of_run, require_base
from primus.weights.model_check import is_placeholder
from primus.weights.resolve import resolve_source
from primus.weights.source import INIT_FROM


def resolve_weights_and_data(config: RunConfig, given: frozenset[str]) -> RunConfig:
    """Checks the starting weights and the data, and returns the config with their versions pinned."""
    if config.checkpoint.init_from and not has_checkpoint(config):
        config = resolve_source(config, given)
        if "optimizer.lr" not in given:
            config = updated(config, {"optimizer.lr": float(f"{source_of(config).learning_rate(config):.6g}")})
    learns = task_of(config).trains and not source_of(config).is_synthetic
    if config.lora.rank and learns and not config.checkpoint.init_from:
        raise Refusal(f"lora.rank={config.lora.rank} would adapt random weights. Give trained ones as {INIT_FROM}.")
    require_base(config, _recorded_base(config) if task_of(config).trains else None)
    if not has_checkpoint(config) or is_new_branch(config):
        refuse_unasked_bytes(config, given)
    config = resolve_revision(resolve_tokenizer(config, given), given)
    config = pin_template(config, given)
    check_data(config, offline=config.dry_run)
    require_trained_inputs(config)
    return family_of(config).resolve_inputs(config)


def check_for_a_plan(config: RunConfig, given: frozenset[str]) -> list[str]:
    """Makes those of a launch's checks that need neither data nor a download. Returns notes on what a launch needs.

    A plan may be made without the data, and from a folder that has a model's config alone.
    """
    config, source = updated(config, {"dry_run": True}), config.checkpoint.init_from
    check_data_keys(config)
    if config.train.epochs is not None:
        require_countable(config)
    if config.data.path and source_of(config).preprocesses_on == "host" and family_of(config).reads_tokens:
        check_text_keys(config)
    if config.lora.rank and not (source or source_of(config).is_synthetic):
        return [f"A launch needs trained weights for the LoRA to adapt, as {INIT_FROM}."]
    if source and not has_checkpoint(config) and _can_be_checked(name_or_absolute(source)):
        resolve_source(config, given)
    return []


def _can_be_checked(source: str) -> bool:
    """Returns whether starting weights are named on the Hub, or are in a folder that is on this machine."""
    folder = Path(source)
    return not folder.is_absolute() or any(folder.glob("*.safetensors")) or bool(RunFolder(folder).saved_steps())


def _recorded_base(config: RunConfig) -> Base | None:
    """Returns the frozen base that the run's LoRA has been trained on so far, or that of a new branch's parent."""
    if is_new_branch(config):
        return base_of(checkpoint_dir(RunFolder(Path(config.branch.parent or "")), config.branch.step))
    return base_of_run(config.run.dir)


def require_trained_inputs(config: RunConfig) -> None:
    """Refuses a resume on other data than its checkpoint was trained on, before the run's folder is touched.

    Only what is certain is refused here. The ranks compare all of it, and put the earlier config back if they refuse.
    """
    if not task_of(config).trains or not has_checkpoint(config):
        return
    from primus.weights.description import trained_tokenizer  # with numpy, which a new run does not wait for

    folder = RunFolder(config.folder)
    own = [step for step in folder.saved_steps() if step > config.branch.step]
    if steps := [step for step in own if is_intact(checkpoint_dir(folder, step), POSITION)]:
        identity = read_position(checkpoint_dir(folder, steps[-1]))["identity"]
        data, tokenizer = checkpoint_config(folder, steps[-1]).data, trained_tokenizer(folder, steps[-1])
        source_of(config).check_unchanged(config, updated(data, {"tokenizer": tokenizer}), identity["fingerprint"])
        _require_reference(config, folder)


def _require_reference(config: RunConfig, folder: RunFolder) -> None:
    """Refuses a DPO resume that has unscored pairs, if the starting weights that must score them are gone."""
    source = source_of(config)
    if isinstance(source, Preference) and not config.dry_run and source.read_reference(source.examples(config)) is None:
        require_base(config, Base.read(folder.reference_weights_file), REFERENCE)


def dry_run_notes(config: RunConfig) -> list[str]:
    source = config.checkpoint.init_from
    unchecked, notes = source_of(config).unchecked(config), []
    if source and not has_checkpoint(config):
        if hub_file(INIT_FROM, source, family_of(config).shape_file, True, config.checkpoint.revision) is None:
            unchecked.append(f"{INIT_FROM}={source}")
            if config.model.name == Model().name:
                notes.append(f"Without model=, the run's model will be that of {source}, and not the one shown.")
        elif Path(source).is_absolute() and is_placeholder(source):
            notes.append(f"The weights file in {source} is empty, so only its config was checked. A run needs both.")
    unchecked += family_of(config).unchecked(config)
    if unchecked:
        notes.append(f"A dry run asks no network, so it could not check {', nor '.join(unchecked)}.")
    return notes + source_of(config).notes(config)
