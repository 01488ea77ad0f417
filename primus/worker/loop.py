"""The one training loop: steps, timing, metrics, evaluation, checkpoints and stop signals."""

import gc
import time
from typing import Any, NamedTuple

from primus.config.convert import resolved, shareable
from primus.config.schema import Config, RunConfig
from primus.data.base import open_loader
from primus.data.loaders.consumption import SOURCES
from primus.data.loaders.prefetch import Prefetcher
from primus.errors import RunFailure
from primus.plugins import backend_of, family_of, objective_of
from primus.runs.checkpoints import FROZEN, checkpoint_config
from primus.runs.events import announce, describe_changes, record_changes
from primus.runs.folder import CONFIG, RunFolder, stored_config_yaml
from primus.runs.metrics import source_metrics
from primus.runs.steps import EVAL_SET
from primus.training.engine import Engine, StepResult
from primus.worker.checkpoint.base_tensors import keep_base
from primus.worker.checkpoint.best import Best
from primus.worker.checkpoint.restoring import restore
from primus.worker.checkpoint.saving import Saver
from primus.worker.monitor.profiling import profiled
from primus.worker.monitor.stragglers import Stragglers
from primus.worker.objective_hooks import BatchMaker, prepare_objective
from primus.worker.rank import Rank
from primus.worker.recovery import Recovery
from primus.worker.startup.kernel_cache import TuningCache
from primus.worker.startup.kernel_checks import check_fast_paths
from primus.worker.startup.kernel_selection import choose_kernels

_SOURCES_EVERY = 10
"""The steps between two reports of how much each data source has given."""


def train(rank: Rank) -> None:
    """Trains from the newest checkpoint, or from the start, until the last step or a request to stop."""
    _Loop(rank).run()


def start_engine(rank: Rank) -> tuple[Engine, TuningCache]:
    """Builds the engine, after kernel selection and the start-up checks have left their choices in `rank.config`."""
    backend_of(rank.config).load(rank.config)
    choose_kernels(rank)
    tuning = TuningCache(rank.config, rank.folder, rank.world)
    tuning.load()
    check_fast_paths(rank)
    return backend_of(rank.config).build(rank.config, rank.world.device), tuning


def generate(rank: Rank, engine: Engine, step: int) -> None:
    """Generates and records a sample for each of the run's prompts. Step 0 stands for `task=generate`."""
    folder = rank.folder.videos / f"step-{step}" if step else rank.folder.videos
    rank.recorder.samples(step, engine.generate_samples(folder, rank.group(stoppable=not step)))


class _Update(NamedTuple):
    """What one call of the engine's step gave."""

    result: StepResult
    metrics: dict[str, Any]
    lead_in_seconds: float
    """The time until the step's first collective, which is what shows a slow rank."""


class _Loop:
    """One rank's training run. All ranks go through it together, and take the same decisions."""

    def __init__(self, rank: Rank) -> None:
        """Builds the model and the loader, and loads the newest checkpoint or the starting weights."""
        requested, is_first = rank.config, rank.world.rank == 0
        files = family_of(requested).checkpoint_files(requested, rank.folder) if is_first else {}
        rank.encode()
        engine, self._tuning = start_engine(rank)
        self._rank, self._config, self._engine = rank, rank.config, engine
        prepare_objective(rank, engine)

        self._loader = Prefetcher(open_loader(rank.config, engine.data_rank))
        self._batch_maker = BatchMaker(rank, engine)
        self._held_out = self._loader.held_out() if rank.config.eval.every else []
        family_of(rank.config).check_batches(rank.config, self._held_out)

        self._steps_done, base, watch = restore(rank, engine, self._loader)
        self._first_step = self._steps_done + 1
        files |= keep_base(rank) | ({FROZEN: base.as_json()} if base else {})
        if is_first:
            _note_changes(requested, rank.folder, self._steps_done)
        files = {CONFIG: stored_config_yaml(shareable(requested)).encode()} | files
        self._best = Best(rank, engine, self._held_out)
        self._saver = Saver(rank, engine, self._loader, files, self._best, self._batch_maker.position)

        rank.recorder.begin(self._steps_done, engine)
        self._recovery, self._stragglers = Recovery(rank, engine, self._saver, watch), Stragglers(rank.world)
        self._is_stopping, self._save_seconds = False, 0.0

    def run(self) -> None:
        config, rank = self._config, self._rank
        if _lacks_samples(rank, self._steps_done):
            generate(rank, self._engine, self._steps_done)
        gc.freeze()  # what the imports and the model made is never looked through again
        with self._saver:
            while self._steps_done < config.train.steps and not self._is_stopping:
                self._take_step(self._steps_done + 1)

        rank.watchdog.expect("ending", slow=True)
        self._saver.wait()
        self._recovery.conclude()
        owes_samples = self._is_stopping and config.generate.every
        if self._steps_done == config.train.steps and not owes_samples:
            rank.recorder.end("completed")
        else:
            rank.recorder.stop(f"at step {self._steps_done}; {'saved' if config.checkpoint.on_stop else 'not saved'}")

    def _take_step(self, step: int) -> None:
        """Takes one step, and then evaluates, records, saves and generates, as far as each is due."""
        config, rank, callbacks = self._config, self._rank, self._rank.recorder.callbacks
        is_traced = step in config.profile.listed_steps
        rank.watchdog.expect(f"taking step {step}", slow=step == self._first_step or is_traced)
        context = callbacks.before_step(step, self._engine, rank.group(stoppable=False))
        trace = rank.folder.path / "profile" / f"step-{step}-rank{rank.world.rank}" if is_traced else None
        with profiled(trace, rank.world.device) as from_trace:
            result, metrics, lead_in_seconds = self._update(step)
        self._steps_done = self._recovery.steps_done_after(step, result)
        if self._steps_done != step:  # it was a spike, and is skipped or rolled back
            return

        for warning in self._stragglers.add_step(lead_in_seconds, metrics["step_seconds"]):
            rank.note(warning)
        if step == self._first_step:
            self._tuning.save()
        metrics |= from_trace | {"checkpoint_seconds": self._save_seconds}
        if _is_due(config.eval.every, step, config):
            metrics |= self._evaluate(step)
        peak_gib, anyone_asked = rank.world.highest(rank.world.peak_memory_gib(), rank.is_asked_to_stop)
        metrics["peak_memory_gib"], self._is_stopping = peak_gib, bool(anyone_asked)
        saves = self._should_save(step, metrics.get("eval_loss"))
        if saves or self._is_stopping or _is_due(_SOURCES_EVERY, step, config):
            metrics |= source_metrics(self._loader.position().get(SOURCES, {}))
        rank.recorder.step(callbacks.after_step(context, metrics))

        self._saver.raise_if_failed()
        self._save_seconds = self._save(step) if saves else 0.0
        if _is_due(config.generate.every, step, config) and not self._is_stopping:
            generate(rank, self._engine, step)
        if step % config.train.gc_every == 0:  # a collection on one rank stalls them all, so they collect together
            gc.collect(1)

    def _update(self, step: int) -> _Update:
        """Gets the step's batches, has the engine train on them, and times both."""
        config, world, family = self._config, self._rank.world, family_of(self._config)
        started = time.perf_counter()
        loaded = self._loader.next_step()
        data_seconds = time.perf_counter() - started
        family.check_batches(config, loaded)
        batches, of_objective = self._batch_maker.for_step(step, loaded)
        timings = {"data_seconds": data_seconds}
        if batches is not loaded:
            family.check_batches(config, batches)
            timings["make_batches_seconds"] = time.perf_counter() - started - data_seconds
        result = self._engine.step(batches)
        world.synchronize()
        seconds = time.perf_counter() - started

        counts = family.step_metrics(config, batches)
        if "trained_tokens" in counts:
            counts["trained_tokens_per_second_per_device"] = counts["trained_tokens"] / seconds / world.size
        units = counts.get("step_tokens", config.units_per_step)
        metrics = result.metrics | {
            "step": step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": result.lr,
            "step_seconds": seconds,
            **timings,
            config.unit: config.units_until(step),
            f"{config.unit}_per_second_per_device": units / seconds / world.size,
            **counts,
            "time": time.time(),
            "attempt": world.attempt,
        }
        return _Update(result, _joined(metrics, of_objective), max(self._engine.arrived_at - started, data_seconds))

    def _evaluate(self, step: int) -> dict[str, Any]:
        """Returns the metrics of the held-out data."""
        self._rank.watchdog.expect(f"evaluating step {step}", slow=True)
        batches, of_objective = self._batch_maker.for_evaluation(step, self._held_out)
        if batches is not self._held_out:
            family_of(self._config).check_batches(self._config, batches)
        terms = _joined(self._engine.evaluate_terms(batches), of_objective)
        if perplexity := objective_of(self._config).perplexity(terms["loss"]):
            terms["perplexity"] = perplexity
        return {f"eval_{name}": value for name, value in terms.items()} | {EVAL_SET: self._best.eval_set}

    def _should_save(self, step: int, eval_loss: float | None) -> bool:
        """Returns whether the step is due to be saved, is the best so far, or is the last before a stop."""
        settings = self._config.checkpoint
        is_due = any(_is_due(every, step, self._config) for every in (settings.every, settings.keep_every))
        may_be_best = bool(settings.every or is_due)  # a step that cannot be saved must not become the best
        is_best = eval_loss is not None and may_be_best and self._best.is_beaten_by(step, eval_loss)
        return is_due or is_best or (self._is_stopping and settings.on_stop)

    def _save(self, step: int) -> float:
        """Starts to save the step, and returns the seconds for which training was paused."""
        self._rank.watchdog.expect(f"saving step {step}", slow=True)
        started = time.perf_counter()
        self._rank.recorder.flush()
        self._saver.save(step, self._recovery.watch)
        return time.perf_counter() - started


def _joined(metrics: dict[str, Any], of_objective: dict[str, float]) -> dict[str, Any]:
    if taken := sorted(metrics.keys() & of_objective.keys()):
        raise RunFailure(f"the objective added the metric {taken[0]}, which the run already has. Rename it.")
    return metrics | of_objective


def _lacks_samples(rank: Rank, step: int) -> bool:
    """Returns whether the run was stopped or killed after it saved that step, and before it wrote its samples."""
    if step <= rank.config.branch.step or not rank.config.generate.every:
        return False
    lacks = False
    if rank.world.rank == 0:
        then = checkpoint_config(rank.folder, step)
        lacks = _is_due(then.generate.every, step, then) and not rank.recorder.has_samples(step)
    return rank.world.gather(lacks)[0]


def _note_changes(config: RunConfig, folder: RunFolder, step: int) -> None:
    """Records and announces the keys that this start has changed since the checkpoint of that step."""
    before = resolved(checkpoint_config(folder, step)) if step else config
    for line in describe_changes(record_changes(folder, step, before, config)):
        announce(folder, f"Changed {line}.")


def _is_due(every: int, step: int, config: Config) -> bool:
    """Returns whether the step is a multiple of `every`, or the last step. If `every` is 0, no step is due."""
    return bool(every and (step % every == 0 or step == config.train.steps))
