"""One rank's part in caching a video model's data, and in sampling it."""

from primus.backends import load_video_backend
from primus.config.schema import RunConfig
from primus.runs.folder import RunFolder
from primus.worker.checkpoints import start_from_weights
from primus.worker.rank import RankShare
from primus.worker.recorder import Recorder
from primus.worker.trials import choose_kernels, prove_fast_paths
from primus.worker.watchdog import Signals, Watchdog
from primus.worker.world import World


def run_task(config: RunConfig, folder: RunFolder, world: World, signals: Signals, watchdog: Watchdog) -> None:
    """`task=preprocess` or `task=generate`."""
    recorder = Recorder(config, folder, world)
    encode(config, folder, world, signals, watchdog)
    if config.task == "generate":
        config = prove_fast_paths(choose_kernels(config, folder, world), folder, world)
        engine = load_video_backend(config).build(config, world.device)
        start_from_weights(config, folder, world, engine)
        recorder.begin(0, engine)
        recorder.videos(0, engine.generate(folder.videos, RankShare(folder, world, watchdog, signals)))
    recorder.end("completed")


def encode(config: RunConfig, folder: RunFolder, world: World, signals: Signals, watchdog: Watchdog) -> None:
    load_video_backend(config).encode(config, world.device, RankShare(folder, world, watchdog, signals))
    world.forget_peak_memory()
