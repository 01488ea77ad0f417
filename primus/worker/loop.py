"""The one training loop: steps, timing, metrics, evaluation, checkpoints and stop signals."""

import gc
import math
import time
from collections.abc import Sequence
from typing import Any, cast

from primus.config.convert import resolved, shareable
from primus.config.schema import Config, RunConfig
from primus.data.base import Loader, open_loader
from primus.data.loaders import SOURCES, Prefetcher
from primus.plugins import backend_of, family_of, objective_of
from primus.runs.checkpoints import FROZEN, checkpoint_config
from primus.runs.events import announce, describe_changes, record_changes
from primus.runs.folder import CONFIG, RunFolder, config_yaml
from primus.runs.metrics import source_metrics
from primus.runs.steps import EVAL_SET
from primus.training.engine import Engine, LanguageEngine, StepResult, VideoEngine
from primus.training.step import TorchEngine
from primus.worker.checkpoint.base_tensors import keep_base
from primus.worker.checkpoint.best import Best
from primus.worker.checkpoint.saving import Saver, restore
from primus.worker.monitor.profiling import profiled
from primus.worker.monitor.recovery import Recovery
from primus.worker.monitor.stragglers import Stragglers
from primus.worker.rank import Rank
from primus.worker.reference import score_reference
from primus.worker.startup.kernel_cache import TuningCache
from primus.worker.startup.kernel_selection import choose_kernels, prove_fast_paths
from primus.worker.world import World

_SOURCES_EVERY = 10


def train(rank: Rank) -> None:
    requested, folder, world, watchdog = rank.config, rank.folder, rank.world, rank.watchdog
    description = family_of(requested).checkpoint_files(requested, folder) if world.rank == 0 else {}
    rank.encode()
    engine, tuning = start_engine(rank)
    config = rank.config
    score_reference(rank, engine)
    loader = Prefetcher(open_loader(config, engine.data_rank))
    held_out = loader.held_out() if config.eval.every else []
    family_of(config).check_batches(config, held_out)
    step, base, watch = restore(rank, engine, loader)
    description |= keep_base(rank) | ({FROZEN: base.as_json()} if base else {})
    if world.rank == 0:
        _note_changes(requested, folder, step)
    settings = config_yaml(shareable(requested)).encode()
    best = Best(rank, engine, held_out)
    saver, recorder = Saver(rank, engine, loader, {CONFIG: settings} | description, best), rank.recorder
    recorder.begin(step, engine)
    if _lacks_samples(rank, step):
        generate(rank, engine, step)
    recovery, stragglers = Recovery(rank, engine, saver, watch), Stragglers(world)

    gc.freeze()  # what the imports and the model made is never looked through again
    first_step, stopping, paused_seconds = step + 1, False, 0.0
    with saver:
        while step < config.train.steps and not stopping:
            step += 1
            traced = step in config.profile.listed_steps
            watchdog.expect(f"taking step {step}", slow=step == first_step or traced)
            stem = folder.path / "profile" / f"step-{step}-rank{world.rank}"
            with profiled(stem if traced else None, world.device) as from_trace:
                result, record, lead_in_seconds = _take_step(step, config, world, engine, loader)
            if (steps_done := recovery.steps_done_after(step, result)) != step:
                step = steps_done
                continue
            for warning in stragglers.add_step(lead_in_seconds, record["step_seconds"]):
                rank.note(warning)
            record |= from_trace | {"checkpoint_seconds": paused_seconds}
            if step == first_step:
                tuning.save()
            saves = any(_is_due(each, step, config) for each in (config.checkpoint.every, config.checkpoint.keep_every))
            if _is_due(config.eval.every, step, config):
                watchdog.expect(f"evaluating step {step}", slow=True)
                record |= _evaluate(config, engine, held_out) | {EVAL_SET: best.eval_set}
                saves |= bool(config.checkpoint.every or saves) and best.is_beaten_by(step, record["eval_loss"])
            record["peak_memory_gib"], anyone_asked = world.highest(world.peak_memory_gib(), rank.is_asked_to_stop)
            stopping = bool(anyone_asked)
            saves = saves or (stopping and config.checkpoint.on_stop)
            if saves or stopping or _is_due(_SOURCES_EVERY, step, config):
                record |= source_metrics(loader.position().get(SOURCES, {}))
            recorder.step(record)

            saver.raise_if_failed()
            paused_seconds = 0.0
            if saves:
                watchdog.expect(f"saving step {step}", slow=True)
                started = time.perf_counter()
                recorder.flush()
                saver.save(step, recovery.watch)
                paused_seconds = time.perf_counter() - started
            if _is_due(config.generate.every, step, config) and not stopping:
                generate(rank, engine, step)
            if step % config.train.gc_every == 0:  # a collection on one rank stalls them all, so they collect together
                gc.collect(1)

    watchdog.expect("ending", slow=True)
    saver.wait()
    recovery.conclude()
    if step == config.train.steps and not (stopping and config.generate.every):  # or its last samples are still owed
        recorder.end("completed")
    else:
        recorder.stop(f"at step {step}; {'saved' if config.checkpoint.on_stop else 'not saved'}")


def start_engine(rank: Rank) -> tuple[Engine, TuningCache]:
    """After the start-up trials, which leave their choices in `rank.config`."""
    choose_kernels(rank)
    tuning = TuningCache(rank.config, rank.folder, rank.world)
    tuning.load()
    prove_fast_paths(rank)
    return backend_of(rank.config).build(rank.config, rank.world.device), tuning


def generate(rank: Rank, engine: Engine, step: int) -> None:
    """Answers or videos. Step 0 is that of `task=generate`."""
    share = rank.group(stoppable=not step)
    if family_of(rank.config).modality == "language":
        rank.recorder.answers(step, cast(LanguageEngine, engine).answer(share))
    else:
        folder = rank.folder.videos / f"step-{step}" if step else rank.folder.videos
        rank.recorder.videos(step, cast(VideoEngine, engine).generate(folder, share))


def _lacks_samples(rank: Rank, step: int) -> bool:
    """Returns whether the run was stopped or killed after it saved that step, and before it wrote its samples."""
    if step <= rank.config.branch.step or not rank.config.generate.every:
        return False
    lacks = False
    if rank.world.rank == 0:
        then = checkpoint_config(rank.folder, step)
        lacks = _is_due(then.generate.every, step, then) and not rank.recorder.has_samples(step)
    return rank.world.gather(lacks)[0]


def perplexity_of(config: RunConfig, loss: float) -> float | None:
    """None unless the loss is a cross-entropy. The cap keeps it within a float."""
    return math.exp(min(loss, 700)) if objective_of(config).name == "next_token" else None


def _evaluate(config: RunConfig, engine: Engine, held_out: Sequence[Any]) -> dict[str, Any]:
    terms = engine.evaluate_terms(held_out) if isinstance(engine, TorchEngine) else {"loss": engine.evaluate(held_out)}
    if perplexity := perplexity_of(config, terms["loss"]):
        terms["perplexity"] = perplexity
    return {f"eval_{name}": value for name, value in terms.items()}


def _note_changes(config: RunConfig, folder: RunFolder, step: int) -> None:
    before = resolved(checkpoint_config(folder, step)) if step else config
    for line in describe_changes(record_changes(folder, step, before, config)):
        announce(folder, f"Changed {line}.")


def _take_step(
    step: int, config: RunConfig, world: World, engine: Engine, loader: Loader
) -> tuple[StepResult, dict[str, Any], float]:
    """With its metrics, and the seconds until its first collective."""
    started = time.perf_counter()
    batches = loader.next_step()
    data_seconds = time.perf_counter() - started
    family_of(config).check_batches(config, batches)
    result = engine.step(batches)
    world.synchronize()
    seconds = time.perf_counter() - started
    counts = family_of(config).step_metrics(config, batches)
    if "trained_tokens" in counts:
        counts["trained_tokens_per_second_per_device"] = counts["trained_tokens"] / seconds / world.size
    record = result.metrics | {
        "step": step,
        "loss": result.loss,
        "grad_norm": result.grad_norm,
        "lr": result.lr,
        "step_seconds": seconds,
        "data_seconds": data_seconds,
        config.unit: config.units_until(step),
        f"{config.unit}_per_second_per_device": counts.get("step_tokens", config.units_per_step) / seconds / world.size,
        **counts,
        "time": time.time(),
        "attempt": world.attempt,
    }
    return result, record, getattr(engine, "arrived_at", started + data_seconds) - started


def _is_due(every: int, step: int, config: Config) -> bool:
    """At each multiple of `every` and at the last step, unless `every` is 0."""
    return bool(every and (step % every == 0 or step == config.train.steps))
