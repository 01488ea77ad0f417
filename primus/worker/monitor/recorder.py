"""Records a run's metrics, samples and result in its folder, and passes them on to its callbacks."""

import math
import os
import platform
import socket
from collections.abc import Sequence
from typing import Any

import torch

import primus
from primus.config.schema import RunConfig
from primus.errors import RunFailure
from primus.hardware.environment import library_variables
from primus.io.files import append_line, append_lines, cut_after, flush_to_disk, records_from_end
from primus.plugins import backend_of, task_of
from primus.runs.events import RankError, announce, read_changes, record_error
from primus.runs.folder import RunFolder
from primus.runs.result import Status, conclude, read_result, update_result
from primus.training.engine import Engine, Samples
from primus.worker.monitor.callbacks import Callbacks
from primus.worker.monitor.versions import software_versions
from primus.worker.world import World


class Recorder:
    """The writer of a run's records. Every rank makes each call, and only rank 0 writes."""

    def __init__(self, config: RunConfig, folder: RunFolder, world: World) -> None:
        self._config, self._folder, self._world = config, folder, world
        self._writes = world.rank == 0
        self.callbacks = Callbacks(config, folder, world)
        self.has_ended = False

    def begin(self, steps_done: int, engine: Engine | None = None) -> None:
        """Marks the run as running from that step, and starts its callbacks. A task without a model has no engine."""
        hosts = self._world.gather(socket.gethostname())
        if self._writes:
            self._forget_after(steps_done)
            facts = engine.facts if engine else {}
            update_result(
                self._folder,
                status="running",
                attempt=self._world.attempt,
                steps_done=steps_done,
                changes=read_changes(self._folder),
                engine=facts,
                **({"parameters": facts["parameters"]} if "parameters" in facts else {}),  # the plan may estimate them
                hardware=self._hardware(hosts),
                versions={"primus": primus.__version__} | software_versions(self._world.device, self._packages),
                environment=library_variables(os.environ),
            )
            for note in engine.notes if engine else ():
                announce(self._folder, note)
        self.callbacks.start(steps_done)

    def roll_back(self, steps_done: int) -> None:
        """Drops the records of later steps, which are about to be taken again."""
        if self._writes:
            self._forget_after(steps_done)
        self.callbacks.call("on_rollback", steps_done)

    def step(self, metrics: dict[str, Any]) -> None:
        print(" ".join(f"{name}={metrics[name]:.6g}" for name in ("step", "loss", "grad_norm", "step_seconds")))
        if self._writes:
            append_line(self._folder.metrics_file, metrics)
            self.callbacks.call("on_metrics", metrics["step"], metrics)

    def samples(self, step: int, samples: Samples) -> None:
        """Records what was generated after that step. Step 0 stands for `task=generate`."""
        if not self._writes:
            return
        if samples.files:
            update_result(self._folder, videos=[str(path.relative_to(self._folder.path)) for path in samples.files])
        if samples.answers:
            lines = [({"step": step} if step else {}) | answer._asdict() for answer in samples.answers]
            append_lines(self._folder.generations_file, lines)
        self.callbacks.call("on_samples", step, samples)

    def has_samples(self, step: int) -> bool:
        """Returns whether that step's answers or videos are recorded."""
        newest = next(records_from_end(self._folder.generations_file), {})
        videos = (self._folder.path / name for name in read_result(self._folder).videos)
        return newest.get("step") == step or any(each.parent.name == f"step-{step}" for each in videos)

    def flush(self) -> None:
        """Puts the metrics on disk. Call it before a save, so that no power cut leaves a checkpoint ahead of them."""
        if self._writes and self._folder.metrics_file.exists():
            flush_to_disk(self._folder.metrics_file)

    def stop(self, where: str) -> None:
        """Ends the run as stopped. `where` finishes the reason, as in "at step 3; saved"."""
        self.end("stopped", f"{self._folder.stop_cause()} {where}")

    def end(self, status: Status, reason: str | None = None) -> None:
        """Writes the run's final status, and gives the trackers a limited time to catch up."""
        self.has_ended = True
        self._world.barrier()
        if self._writes:
            result = conclude(self._folder, status, reason)
            try:
                self.callbacks.end(result)
            except RunFailure as failure:
                record_error(self._folder, self._world.attempt, RankError(0, str(failure), is_cause=True))
                result = conclude(self._folder, "failed", str(failure))
        self._world.barrier()  # a rank that exits before the status is written counts as a failure
        if self._writes:
            self.callbacks.finish_trackers(result)

    def _forget_after(self, steps_done: int) -> None:
        cut_after(self._folder.metrics_file, lambda line: line.get("step", math.inf) <= steps_done)
        if self._folder.generations_file.exists():
            cut_after(self._folder.generations_file, lambda line: line.get("step", math.inf) <= steps_done)

    def _hardware(self, hosts: list[str]) -> dict[str, Any]:
        device, (nodes, ranks) = self._world.device, task_of(self._config).processes(self._config)
        return {
            "name": self._config.hw.name,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine() + " CPU",
            "nodes": nodes,
            "devices": nodes * ranks,
            "hosts": list(dict.fromkeys(hosts)),
        }

    @property
    def _packages(self) -> Sequence[str]:
        return backend_of(self._config).packages if task_of(self._config).builds_model else ()
