"""Times a few steps of rank 0 among mirrored ranks, and stores the measurement for later plans."""

import gc
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from primus.config.convert import updated
from primus.config.schema import RunConfig
from primus.data.base import open_loader
from primus.data.batches import Batch
from primus.data.loaders.base import Loader
from primus.hardware.out_of_memory import exhausted_by
from primus.plan.measurements import Measurement, settings_of, store
from primus.plan.memory import estimated_memory, measurable_gib
from primus.plan.speed import planned_compute_seconds, speed_given, speed_record
from primus.training.engine import Engine
from primus.worker.device import unlike_the_plan
from primus.worker.loop import start_engine
from primus.worker.monitor.profiling import profiled
from primus.worker.objective_hooks import prepare_objective
from primus.worker.rank import Rank

WARMUP_STEPS, TIMED_STEPS = 3, 3


def measure(rank: Rank) -> None:
    """Fills in `measurement` in `result.json`. It writes no metrics, since its losses are not the job's."""
    requested = rank.config
    record: dict[str, Any] = {
        "ranks": requested.world_size,
        "pipeline_stages": requested.parallelism.pp,
        "out_of_memory": False,
        "planned_memory_gib": _planned_memory_gib(requested),
    }
    rank.update_result(measurement=record)
    try:
        peak_gib, seconds = _take_steps(rank)
    except Exception as error:
        rank.update_result(measurement=record | {"out_of_memory": bool(exhausted_by(error))})
        raise
    # A later plan asks for `auto` kernels too. A failed start-up check stays, since eager code was then measured.
    config = updated(rank.config, {"kernels": requested.kernels, "train.steps": requested.train.steps})
    found = Measurement(
        settings=settings_of(config),
        peak_memory_gib=peak_gib,
        planned_memory_gib=_planned_memory_gib(config),
        compute_seconds=statistics.median(seconds),
        planned_compute_seconds=planned_compute_seconds(config),
        time=time.time(),
    )
    speed = speed_given(config, found.compute_seconds)
    record |= {name: value for name, value in vars(found).items() if name not in ("settings", "time")}
    record |= {"timed_seconds": seconds, "estimated_speed": speed and speed_record(config, speed)}
    rank.update_result(measurement=record | {"stored": _keep(rank, config, found)})


def _planned_memory_gib(config: RunConfig) -> float:
    return measurable_gib(config, estimated_memory(config))


def _take_steps(rank: Rank) -> tuple[float, list[float]]:
    """Returns the peak memory, and the seconds of each timed step."""
    steps, traced = WARMUP_STEPS + TIMED_STEPS, rank.config.profile.listed_steps
    total = steps + len(traced)
    # The learning rate's schedule must last as long.
    rank.config = updated(rank.config, {"train.steps": max(rank.config.train.steps, total)})
    gc.disable()  # as in training
    engine, tuning = start_engine(rank)
    prepare_objective(rank, engine)
    loader, ranks, seconds = open_loader(rank.config, engine.data_rank), rank.group(), []
    rank.recorder.begin(0, engine)
    gc.freeze()
    for step in range(steps):
        ranks.progress("measuring", step, total)
        seconds.append(_timed_step(rank, engine, loader))
        if step == 0:
            tuning.save()
    peak_gib = rank.world.peak_memory_gib()
    for done, step in enumerate(traced, steps):  # last, since tracing takes time and memory
        ranks.progress("measuring", done, total)
        with profiled(rank.folder.path / "profile" / f"step-{step}-rank0", rank.world.device):
            _timed_step(rank, engine, loader)
    return peak_gib, seconds[WARMUP_STEPS:]


def _timed_step(rank: Rank, engine: Engine, loader: Loader) -> float:
    batches = within_own_vocabulary(rank.config, loader.next_step())
    started = time.perf_counter()
    result = engine.step(batches)
    rank.world.synchronize()
    seconds = time.perf_counter() - started
    print(f"step_seconds={seconds:.6g}")
    if not math.isfinite(result.grad_norm):
        rank.say("A step's gradients are not finite, which can distort its time and its experts' load.", "warning")
    return seconds


def within_own_vocabulary(config: RunConfig, batches: Sequence[Any]) -> list[Any]:
    """Maps the inputs into rank 0's part of the vocabulary.

    Another tensor-parallel rank's token would be embedded as zeros, whose gradients overflow in the norms.
    """
    size = config.model.vocab_size // config.parallelism.tp
    return [replace(each, inputs=each.inputs % size) if isinstance(each, Batch) else each for each in batches]


def _keep(rank: Rank, config: RunConfig, found: Measurement) -> str | None:
    """Stores the measurement, and returns its file's name, or None if it was not stored.

    The name is all that the launcher can use, since the cache has another path inside a container.
    """
    if unlike_the_plan(config, rank.world.device):
        rank.say(f"Later plans will not use this measurement, since it is not of hw={config.hw.name}.", "warning")
        return None
    try:
        return store(config, found).name
    except OSError as error:
        rank.say(f"Later plans cannot use this measurement: {error}. Export a writable XDG_CACHE_HOME.", "warning")
        return None
