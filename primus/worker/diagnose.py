"""One rank's part in the collectives benchmark or the preflight check."""

from primus.config.schema import RunConfig
from primus.runs.folder import RunFolder
from primus.worker.signals import Signals
from primus.worker.watchdog import Watchdog
from primus.worker.world import World


def diagnose(config: RunConfig, folder: RunFolder, world: World, signals: Signals, watchdog: Watchdog) -> None:
    raise NotImplementedError
