"""Times one contender's steps, in ranks that then exit, so that nothing of the timing reaches the run."""

import gc
import socket
import time
from time import perf_counter

from primus.config.convert import updated
from primus.data.base import open_loader
from primus.data.loaders.prefetch import Prefetcher
from primus.errors import Stopped
from primus.io.files import write_json
from primus.plan.timing import WARMUP_STEPS, allowed_seconds, has_enough, seconds_of
from primus.plugins import family_of
from primus.runs.events import report_progress
from primus.runs.result import read_result
from primus.runs.tuning import Outcome, Tuning, timing_file, tuning_of
from primus.training.engine import Engine
from primus.worker.checkpoint.starting_weights import start_from_weights
from primus.worker.loop import start_engine
from primus.worker.rank import Rank
from primus.worker.startup.kernel_cache import TuningCache


def time_next_contender(rank: Rank) -> bool:
    """Times the next contender if one is waiting, and returns whether one was. All ranks call it together."""
    world = rank.world
    tuning = world.gather(tuning_of(read_result(rank.folder)) if world.rank == 0 else Tuning())[0]
    if not (contender := tuning.next_to_time):
        return False
    rank.update_result(status="running", attempt=world.attempt)
    starting_seconds = time.time() - rank.watchdog.created_at
    rank.encode()  # the run needs the latents anyway, so they are no cost of the timing
    hosts = sorted(set(world.gather(socket.gethostname())))
    began_at, file = time.time() - starting_seconds, timing_file(rank.folder, world.attempt)
    if world.rank == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, {"began_at": began_at, "hosts": hosts})
        report_progress(rank.folder, "timing settings", tuning.timings.index(contender) + 1, len(tuning.timings))

    rank.config, rank.is_quiet = updated(rank.config, contender.settings), True
    _stop_if_asked(rank)
    engine, kernels = start_engine(rank)
    if rank.config.checkpoint.init_from and rank.config.model.n_moe_layers:  # trained routers load experts unevenly
        start_from_weights(rank, engine)
    engine.resume_at(0)
    outcome, step_seconds = _take_steps(rank, engine, kernels, tuning, began_at)
    if world.rank == 0:
        write_json(file, {"began_at": began_at, "hosts": hosts, "outcome": outcome, "step_seconds": step_seconds})
    world.barrier()  # the first rank to exit ends the others
    _stop_if_asked(rank)  # the next ranks would not know of a signal that came during the last step
    return True


def _take_steps(
    rank: Rank, engine: Engine, kernels: TuningCache, tuning: Tuning, began_at: float
) -> tuple[Outcome, list[float]]:
    """Trains on the run's first batches until enough steps are timed, or the budget is spent."""
    config, world = rank.config, rank.world
    loader, seconds = Prefetcher(open_loader(config, engine.data_rank)), list[float]()
    earlier = [seconds_of(each) for each in tuning.timings if each.outcome == "timed"]
    gc.freeze()
    while not has_enough(seconds[WARMUP_STEPS:]):
        _stop_if_asked(rank)
        rank.watchdog.expect(f"timing step {len(seconds) + 1}", slow=len(seconds) < WARMUP_STEPS)
        family_of(config).check_batches(config, batches := loader.next_step())
        world.highest(0)  # so that the ranks' clocks start together
        started = perf_counter()
        engine.step(batches)
        world.synchronize()
        slowest, spent = world.highest(perf_counter() - started, tuning.timing_seconds + time.time() - began_at)
        seconds.append(slowest)
        if len(seconds) == 1:
            kernels.save()
        if spent > allowed_seconds(config, min(earlier + seconds)) and not has_enough(seconds[WARMUP_STEPS:]):
            return "over budget", []
    return "timed", seconds[WARMUP_STEPS:]


def _stop_if_asked(rank: Rank) -> None:
    if rank.world.highest(rank.is_asked_to_stop)[0]:
        raise Stopped("while timing its settings, before the first step")
