"""What rank 0 writes down as a run goes: its facts, a line per step, and its final status."""

import importlib.metadata
import math
import platform
import socket
from pathlib import Path
from typing import Any

import torch

import primus
from primus.backends import describe_backend
from primus.backends.protocol import Engine
from primus.config.schema import RunConfig
from primus.runs.changes import read_changes
from primus.runs.events import announce
from primus.runs.files import append_line, cut_after, flush_to_disk
from primus.runs.folder import RunFolder
from primus.runs.result import Status, conclude, update_result
from primus.worker.tracking import Tracker
from primus.worker.world import World


class Recorder:
    """Every rank makes each call, and rank 0 does the writing."""

    def __init__(self, config: RunConfig, folder: RunFolder, world: World) -> None:
        self._config, self._folder, self._world = config, folder, world
        self._writes = world.rank == 0
        self._tracker: Tracker | None = None

    def begin(self, steps_done: int, engine: Engine | None = None) -> None:
        """A task that examines the machines builds no engine."""
        hosts = self._world.gather(socket.gethostname())
        if not self._writes:
            return
        # Steps past the checkpoint are about to be taken again.
        cut_after(self._folder.metrics_file, lambda line: line.get("step", math.inf) <= steps_done)
        result = update_result(
            self._folder,
            status="running",
            attempt=self._world.attempt,
            steps_done=steps_done,
            changes=read_changes(self._folder),
            engine=engine.facts if engine else {},
            hardware=self._hardware(hosts),
            versions=self._versions(),
        )
        for note in engine.notes if engine else ():
            announce(self._folder, note)
        if self._config.wandb.mode != "disabled":
            self._tracker = Tracker(self._config, self._folder, result.run_id)

    def step(self, record: dict[str, Any]) -> None:
        print(" ".join(f"{name}={record[name]:.6g}" for name in ("step", "loss", "grad_norm", "step_seconds")))
        if self._writes:
            append_line(self._folder.metrics_file, record)
        if self._tracker:
            self._tracker.log(record)

    def videos(self, step: int, prompts: dict[Path, str]) -> None:
        if self._writes:
            update_result(self._folder, videos=[str(path.relative_to(self._folder.path)) for path in prompts])
        if self._tracker:
            self._tracker.log({"step": step, "videos": prompts})

    def flush(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it ahead of the metrics."""
        if self._writes and self._folder.metrics_file.exists():
            flush_to_disk(self._folder.metrics_file)

    def stop(self, where: str) -> None:
        cause = request.cause if (request := self._folder.stop_request()) else "a signal"
        self.end("stopped", f"{cause} {where}")

    def end(self, status: Status, reason: str | None = None) -> None:
        self._world.barrier()
        if self._writes:
            result = conclude(self._folder, status, reason)
        self._world.barrier()  # a rank that exits before the status is written counts as a failure
        if self._tracker:
            self._tracker.finish(result)

    def _hardware(self, hosts: list[str]) -> dict[str, Any]:
        device = self._world.device
        return {
            "name": self._config.hw.name,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine() + " CPU",
            "nodes": self._config.nodes,
            "devices": self._world.size,
            "hosts": list(dict.fromkeys(hosts)),
        }

    def _versions(self) -> dict[str, str]:
        versions = {
            "primus": primus.__version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
        }
        versions |= {name: version for name in ("hip", "cuda") if (version := getattr(torch.version, name))}
        packages = () if self._config.is_diagnostic else describe_backend(self._config).PACKAGES
        return versions | {name: importlib.metadata.version(name) for name in packages}
