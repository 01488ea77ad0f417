"""Plans a branch, which is a new run from a step of another: its settings, its checks and its learning rate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from primus.config.compose import recompose
from primus.config.convert import from_flat, resolved, to_flat, updated
from primus.config.differences import differences, model_differences
from primus.config.keys import LENGTHS, PINS, affects, tagged
from primus.config.places import nearest_existing, short_path
from primus.config.schema import Config, Request, RunConfig
from primus.config.schema.data import Data
from primus.config.schema.effects import STATE, TOKENS
from primus.config.schema.launch import Search
from primus.config.schema.machine import Profile
from primus.config.schema.training import Branch
from primus.data.readers.files import listed_paths
from primus.data.settings import OWN_KEYS
from primus.data.tokenizer import needs_network, tokenizer_fingerprint
from primus.errors import Refusal
from primus.plugins import objective_of, source_of, task_of
from primus.runs.checkpoints import MADE_TOKENS, Lease, checkpoint_config, checkpoint_dir, listed_files, read_position
from primus.runs.events import is_recorded, read_changes
from primus.runs.folder import RunFolder
from primus.runs.result import read_result
from primus.runs.steps import Wanted, leased_step
from primus.runs.tuning import given_at_any_start
from primus.training.optim.schedule import decay_steps, learning_rate

_SMOOTH = 1.1
"""The largest factor by which the learning rate may change at the branching without a note."""


def branch_request(parent: RunFolder, step: Wanted, to: Path | None, arguments: Sequence[str]) -> Request:
    """Returns the parent's settings at the step, changed by `arguments`. The default step is the newest saved."""
    step, lease = _leased_step(parent, step)
    if to and RunFolder(to).holds_run():
        raise Refusal(f"{short_path(to)} holds a run already. Choose another --to, or resume that one.")
    if to and to.resolve().is_relative_to(parent.path.resolve()):
        raise Refusal(f"{short_path(to)} is inside the run that it would branch from. Choose a --to beside it.")
    inherited = config_after(parent, step)
    position = read_position(checkpoint_dir(parent, step))
    loaded: int = position.get("tokens", inherited.units_until(step))
    of_branch = {
        "branch": Branch(str(parent.path), step, position.get(MADE_TOKENS, loaded), position.get("holdout_below")),
        "run.name": f"{inherited.run.name}-from-{step}",
        "run.dir": to and str(to),
        "train.epochs": None,
        "profile": Profile(),
        "search": Search(),
    }
    given_before = given_at_any_start(read_result(parent))
    request = recompose(updated(from_flat(to_flat(inherited)), of_branch), arguments, given_before, as_branch=True)
    source, names_tokenizer = source_of(request.config), any("data.tokenizer=" in each for each in arguments)
    tokenises = source.knows_tokenizer(request.config.data) and not source.is_synthetic
    if tokenises and not (names_tokenizer or source_of(inherited).knows_tokenizer(inherited.data)):
        raise Refusal("The parent's data was tokens already, of a tokenizer that it did not name. Give data.tokenizer.")
    return Request(
        updated(request.config, _outdated(inherited, request.config, request.given)), request.given, lease=lease
    )


def config_after(run: RunFolder, step: int) -> RunConfig:
    """Returns the settings that the run took the step after `step` with, or would have taken it with."""
    flat = to_flat(checkpoint_config(run, step))
    flat |= {key: value for key, value in to_flat(run.read_config()).items() if not is_recorded(key)}
    for change in (each for each in read_changes(run) if each["step"] == step + 1):
        flat.pop(change["key"], None)
        flat |= {} if change["new"] is None else {change["key"]: change["new"]}
    return resolved(from_flat(flat))


def is_new_branch(config: Config) -> bool:
    """Returns whether the run is a branch that has yet to take its first checkpoint from its parent."""
    return bool(config.branch.parent) and not (config.run.dir and RunFolder(config.folder).saved_steps())


def begin_branch(request: Request) -> tuple[Request, list[str], RunConfig]:
    """Checks a new branch against its parent. Returns the request, notes for the user, and the parent's config."""
    config, parent = request.config, RunFolder(Path(request.config.branch.parent or ""))
    inherited = config_after(parent, step := _leased_step(parent, config.branch.step)[0])
    if config.run.dir and not RunFolder(config.folder).holds_run():
        RunFolder(config.folder).check_free()
    _require_same_state(inherited, config)
    _require_same_tokenizer(parent, step, inherited, request)
    _require_unseen_holdout(inherited, config)
    return request, _copy_notes(checkpoint_dir(parent, step), config), inherited


def with_schedule(config: RunConfig, inherited: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
    """Fits the branch's learning-rate schedule to its length, and notes a jump in the rate.

    A WSD branch that is shorter than its parent, or too short for its decay, starts to decay at once.
    """
    step, steps = config.branch.step, config.train.steps
    if steps <= step:
        raise Refusal(f"The branch would end at step {steps}, and starts after step {step}. Raise train.steps.")
    then = learning_rate(inherited, min(step, inherited.train.steps - 1))
    is_stable = step <= inherited.train.steps - decay_steps(inherited)
    is_open = not given.isdisjoint((*LENGTHS, "optimizer.decay")) and "optimizer.decay_ratio" not in given
    if config.optimizer.decay == "wsd" and is_open and (is_stable or "optimizer.decay" in given):
        changes: dict[str, Any] = {}
        has_fewer_tokens = config.units_until(steps) <= inherited.units_until(inherited.train.steps - 1)
        is_shorter = has_fewer_tokens if config.train.tokens or config.train.epochs else steps < inherited.train.steps
        if is_shorter or decay_steps(config) > steps - step:
            changes["optimizer.decay_ratio"] = (steps - step) / steps
        if not is_stable and config.optimizer.lr == inherited.optimizer.lr:
            changes["optimizer.lr"] = float(f"{then:.6g}")
        config = updated(config, changes)
    now = learning_rate(config, step)
    if config.optimizer.lr != inherited.optimizer.lr or then / _SMOOTH <= now <= then * _SMOOTH:
        return config, []
    return config, [
        f"The learning rate jumps from {then:.3g} to {now:.3g} as the branch starts, since its schedule counts from "
        "step 1. Add optimizer.decay=wsd to go on from the parent's rate, and decay from there."
    ]


def branch_rows(config: RunConfig) -> dict[str, str]:
    """Returns the rows about a branch in the header that a run prints."""
    branch, steps = config.branch, config.train.steps
    if not branch.parent:
        return {}
    start, rates = (
        max(steps - decay_steps(config), branch.step),
        [learning_rate(config, at) for at in (branch.step, steps - 1)],
    )
    decay = (
        f", and decays after step {start:,} to {rates[1]:.3g}"
        if start < steps and rates[1] < config.optimizer.lr
        else ""
    )
    return {
        "branch": f"from step {branch.step:,} of {short_path(Path(branch.parent))} ({branch.trained:,} {config.unit}), "
        "with its weights, optimizer state and place in the data",
        "lr": f"starts at {rates[0]:.3g}{decay}",
    }


def _leased_step(run: RunFolder, wanted: Wanted) -> tuple[int, Lease]:
    if not run.holds_run() or not task_of(run.read_config()).trains:
        raise Refusal(f"{short_path(run.path)} is not a training run's folder. For a sweep, give one of its runs.")
    return leased_step(run, wanted, "--step ")


def _outdated(inherited: RunConfig, config: Config, given: frozenset[str]) -> dict[str, Any]:
    """Returns the defaults of the parent's keys that only made sense with a key which the user has changed."""
    data = config.data
    changes: dict[str, Any] = {}
    if data.kind != inherited.data.kind:
        changes |= {f"data.{key}": getattr(Data, key) for key in (*OWN_KEYS, "holdout", "reader_version")}
    if "data.path" in given and len(listed_paths(data)) != len(data.weights or ()):
        changes["data.weights"] = None
    if given & {"train.local_batch_size", "train.grad_accum"}:
        changes["train.global_batch_size"] = None
    if data.pack != inherited.data.pack:
        changes["data.group_by_length"] = None
    if "optimizer.decay" in given:
        changes["optimizer.decay_ratio"] = None
    return {key: value for key, value in changes.items() if key not in given}


def _require_same_state(inherited: RunConfig, config: Config) -> None:
    others = [key for key in tagged(STATE) if not key.startswith("model.")]
    changed = model_differences(inherited, config) + differences(inherited, config, others)
    if (then := objective_of(inherited).name) != (now := objective_of(config).name):
        changed.append(f"the objective was {then}, now {now}")
    if objective_of(config).has_reference:  # the reference scores that the branch inherits are of the parent's pairs
        of_the_pairs = [key for key in to_flat(inherited) | to_flat(config) if affects(key, TOKENS)]
        of_the_pairs = [key for key in of_the_pairs if key not in (*PINS, "data.tokenizer")]  # it may have moved
        changed += differences(inherited, config, ["train.seq_len", "data.pack", "data.eval_path", *of_the_pairs])
    if changed:
        raise Refusal(
            f"A branch goes on with its parent's weights, optimizer state and any reference, but {'; '.join(changed)}. "
            "Start a new run from the weights alone, with checkpoint.init_from."
        )


def _require_same_tokenizer(parent: RunFolder, step: int, inherited: RunConfig, request: Request) -> None:
    name, source = request.config.data.tokenizer, source_of(inherited)
    if name == inherited.data.tokenizer or source.is_synthetic or not source.knows_tokenizer(inherited.data):
        return
    from primus.weights.description import trained_tokenizer  # with numpy

    if request.config.dry_run and needs_network(name, request.config.data.tokenizer_revision):
        return
    trained = updated(inherited.data, {"tokenizer": trained_tokenizer(parent, step)})
    named = updated(request.config.data, {"reader_version": trained.reader_version})
    if tokenizer_fingerprint(named) != tokenizer_fingerprint(trained):
        raise Refusal(f"The weights know the ids of {inherited.data.tokenizer}, and {name} has others. Leave it out.")


def _require_unseen_holdout(inherited: RunConfig, config: Config) -> None:
    data = config.data
    wants_more = (data.holdout or 0) > inherited.data.holdout or (config.eval.every and data.holdout == 0)
    if (
        wants_more
        and source_of(config).holds_out
        and not data.eval_path
        and set(listed_paths(data)) & set(listed_paths(inherited.data))
    ):
        raise Refusal("The parent has trained on the data that the branch would hold out. Set data.eval_path.")


def _copy_notes(checkpoint: Path, config: Config) -> list[str]:
    if nearest_existing(config.folder).stat().st_dev == checkpoint.stat().st_dev:
        return []
    size = sum(each["bytes"] for each in (listed_files(checkpoint) or {}).values())
    return [f"The branch is on another file system than its parent, so {size / 1e9:,.1f} GB are copied first."]
