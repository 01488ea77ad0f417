"""One rank's part in the collectives benchmark or the preflight check."""

import dataclasses
from typing import Any

from primus.config.schema import RunConfig
from primus.diagnostics.results import FAILURES, write_files
from primus.runs.folder import RunFolder
from primus.runs.result import update_result
from primus.tasks.collectives.benchmark import benchmark
from primus.tasks.collectives.timing import Timer
from primus.tasks.preflight.probes import own_device
from primus.tasks.preflight.stages import preflight
from primus.worker.rank import RankShare
from primus.worker.recorder import Recorder
from primus.worker.watchdog import Signals, Watchdog
from primus.worker.world import World


class _WatchedShare(RankShare):
    """A hang is one of the things that a diagnosis looks for, so no stage gets the long wait of slow work."""

    def progress(self, doing: str, done: int, total: int) -> None:
        super().progress(doing, done, total)
        self._watchdog.expect(doing)


def diagnose(config: RunConfig, folder: RunFolder, world: World, signals: Signals, watchdog: Watchdog) -> None:
    device, torch_problem = own_device(config) if config.task == "preflight" else (world.device, None)
    world = dataclasses.replace(world, device=device)
    share, timer = _WatchedShare(folder, world, watchdog, signals), Timer(device, world.barrier, world.timeout)
    recorder = Recorder(config, folder, world)
    recorder.begin(0)

    def publish(document: dict[str, Any]) -> None:
        if world.rank == 0:
            write_files(folder.path, document)
            update_result(folder, diagnostics=document)

    if world.rank == 0:  # an earlier start's results are not this one's
        for suffix in ("csv", "json"):
            (folder.path / f"{config.task}.{suffix}").unlink(missing_ok=True)
    preflights = config.task == "preflight"
    for document in preflight(config, share, timer, torch_problem) if preflights else benchmark(config, share, timer):
        publish(_unfinished(document))
    publish(document)
    if document["verdict"] in FAILURES:
        recorder.end("failed", document["explanation"])
    else:
        recorder.end("completed")


def _unfinished(document: dict[str, Any]) -> dict[str, Any]:
    """If the run ends here, a fault that was found still stands, but a clean bill of health does not."""
    if document["verdict"] in (*FAILURES, "slow"):
        return document
    return document | {"verdict": None, "explanation": "it has not finished."}
