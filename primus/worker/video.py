"""One rank's part in caching a video model's data, and in sampling it."""

from primus.backends import load_video_backend
from primus.config.schema import RunConfig
from primus.runs.folder import RunFolder
from primus.worker.checkpoints import start_from_weights
from primus.worker.recorder import Recorder
from primus.worker.share import RankShare
from primus.worker.signals import Signals
from primus.worker.watchdog import Watchdog
from primus.worker.world import World


def run_task(config: RunConfig, folder: RunFolder, world: World, signals: Signals, watchdog: Watchdog) -> None:
    """`task=preprocess` or `task=generate`."""
    share, backend = RankShare(folder, world, watchdog, signals), load_video_backend(config)
    recorder = Recorder(config, folder, world)
    backend.encode(config, world.device, share)
    if config.task == "generate":
        engine = backend.build(config, world.device)
        start_from_weights(config, folder, world, engine)
        recorder.begin(0, engine)
        recorder.videos(0, engine.generate(folder.videos, share))
    recorder.end("completed")
