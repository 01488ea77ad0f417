"""What rank 0 records as a run goes, in its folder, for TensorBoard and in Weights & Biases."""

import dataclasses
import math
import os
import platform
import queue
import socket
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch

import primus
from primus.config.convert import shareable, to_tree
from primus.config.schema import RunConfig
from primus.config.wandb_names import destination, fitted_group, fitted_tags
from primus.data.chat.prompts import Answer
from primus.hardware.environment import library_variables
from primus.io.files import append_line, append_lines, cut_after, flush_to_disk, records_from_end
from primus.plugins import backend_of, task_of
from primus.runs.events import announce, read_changes
from primus.runs.folder import RunFolder
from primus.runs.result import Result, Status, conclude, read_result, update_result
from primus.runs.steps import EVAL_SET
from primus.training.engine import Engine
from primus.worker.monitor.versions import software_versions
from primus.worker.world import World

CONNECT_SECONDS = 20
FINISH_SECONDS = 45


class Recorder:
    """Every rank makes each call, and rank 0 does the writing."""

    def __init__(self, config: RunConfig, folder: RunFolder, world: World) -> None:
        self._config, self._folder, self._world = config, folder, world
        self._writes = world.rank == 0
        self._tracker: Tracker | None = None
        self._board: Any = None
        self.has_ended = False

    def begin(self, steps_done: int, engine: Engine | None = None) -> None:
        """A task that examines the machines builds no engine."""
        hosts = self._world.gather(socket.gethostname())
        if not self._writes:
            return
        self.rewind(steps_done)
        facts = engine.facts if engine else {}
        result = update_result(
            self._folder,
            status="running",
            attempt=self._world.attempt,
            steps_done=steps_done,
            changes=read_changes(self._folder),
            engine=facts,
            **({"parameters": facts["parameters"]} if "parameters" in facts else {}),  # the plan's may be an estimate
            hardware=self._hardware(hosts),
            versions={"primus": primus.__version__} | software_versions(self._world.device, self._packages),
            environment=library_variables(os.environ),
        )
        for note in engine.notes if engine else ():
            announce(self._folder, note)
        if self._config.wandb.mode != "disabled":
            self._tracker = Tracker(self._config, self._folder, result.run_id)

    def rewind(self, steps_done: int) -> None:
        """The steps past those are about to be taken again."""
        if not self._writes:
            return
        cut_after(self._folder.metrics_file, lambda line: line.get("step", math.inf) <= steps_done)
        if self._folder.generations_file.exists():
            cut_after(self._folder.generations_file, lambda line: line.get("step", math.inf) <= steps_done)
        if self._config.tensorboard and task_of(self._config).trains:
            from torch.utils.tensorboard import SummaryWriter

            if self._board:
                self._board.close()
            self._board = SummaryWriter(
                str(self._folder.path / "tensorboard"), purge_step=steps_done + 1, flush_secs=10
            )

    def step(self, record: dict[str, Any]) -> None:
        print(" ".join(f"{name}={record[name]:.6g}" for name in ("step", "loss", "grad_norm", "step_seconds")))
        if self._writes:
            append_line(self._folder.metrics_file, record)
        for name in record.keys() - {"step", "time", "attempt"} if self._board else ():
            if isinstance(record[name], int | float):
                self._board.add_scalar(name, record[name], record["step"], record["time"])
        if self._tracker:
            self._tracker.log(record)

    def videos(self, step: int, prompts: dict[Path, str]) -> None:
        if self._writes:
            update_result(self._folder, videos=[str(path.relative_to(self._folder.path)) for path in prompts])
        if self._tracker:
            self._tracker.log({"step": step, "videos": prompts})

    def answers(self, step: int, answers: Sequence[Answer]) -> None:
        if self._writes:
            append_lines(
                self._folder.generations_file, [({"step": step} if step else {}) | a._asdict() for a in answers]
            )
        if self._tracker:
            self._tracker.log({"step": step, "generations": answers})

    def has_samples(self, step: int) -> bool:
        """Returns whether that step's answers or videos are recorded."""
        newest = next(records_from_end(self._folder.generations_file), {})
        videos = (self._folder.path / name for name in read_result(self._folder).videos)
        return newest.get("step") == step or any(each.parent.name == f"step-{step}" for each in videos)

    def flush(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it ahead of the metrics."""
        if self._writes and self._folder.metrics_file.exists():
            flush_to_disk(self._folder.metrics_file)
        if self._board:
            self._board.flush()

    def stop(self, where: str) -> None:
        self.end("stopped", f"{self._folder.stop_cause()} {where}")

    def end(self, status: Status, reason: str | None = None) -> None:
        self.has_ended = True
        if self._board:
            self._board.close()
        self._world.barrier()
        if self._writes:
            result = conclude(self._folder, status, reason)
        self._world.barrier()  # a rank that exits before the status is written counts as a failure
        if self._tracker:
            self._tracker.finish(result)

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


class Tracker:
    """Sends to W&B from a thread of its own, so that an outage cannot hold up training."""

    def __init__(self, config: RunConfig, folder: RunFolder, run_id: str) -> None:
        self._config, self._folder, self._run_id = config, folder, run_id
        self._destination, self._group = destination(config.wandb), _take_over_variables(config.wandb.group)
        if not config.wandb.project.endswith(self._destination.project):
            self._warn(f"W&B takes no project named {config.wandb.project}. It logs to {self._destination.project}.")
        self._queue: queue.SimpleQueue[dict[str, Any] | Result] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._send, name="wandb", daemon=True)
        self._thread.start()

    def log(self, record: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._queue.put(record)

    def finish(self, result: Result) -> None:
        self._queue.put(result)
        self._thread.join(FINISH_SECONDS)
        if self._thread.is_alive():
            self._warn("W&B did not take the last metrics in time; metrics.jsonl has them all.")

    def _send(self) -> None:
        try:
            run = self._connect()
            while not isinstance(item := self._queue.get(), Result):
                if videos := item.get("videos"):
                    item = item | {"videos": [_video(path, prompt) for path, prompt in videos.items()]}
                if answers := item.get("generations"):
                    item = item | {"generations": _table(answers)}
                run.log(
                    {name: value for name, value in item.items() if name not in ("attempt", EVAL_SET)},
                    step=item["step"],
                )
            run.summary.update(dataclasses.asdict(item))
            run.finish()
        except Exception as error:
            self._warn(f"W&B logging stopped ({type(error).__name__}); metrics.jsonl has every step.")

    def _connect(self) -> Any:
        import wandb

        if self._config.wandb.mode == "online":
            try:
                return self._start("online")
            except Exception as error:
                # Only the type is shown: W&B's messages can quote the key.
                self._warn(
                    f"W&B cannot be reached or logged in to ({type(error).__name__}), so it logs offline. "
                    f"Upload later with `wandb sync` on {self._folder.path / 'wandb'}/offline-run-*."
                )
                wandb.teardown()
        return self._start("offline")

    def _start(self, mode: Literal["online", "offline"]) -> Any:
        import wandb

        return wandb.init(
            mode=mode,
            id=self._run_id,
            resume="allow" if mode == "online" else None,
            name=self._config.run.name,
            project=self._destination.project,
            entity=self._destination.entity,
            group=self._group,
            dir=str(self._folder.path),
            config=to_tree(shareable(self._config)),
            settings=wandb.Settings(init_timeout=CONNECT_SECONDS, console="off", silent=True, disable_git=True),
        )

    def _warn(self, message: str) -> None:
        announce(self._folder, message, "warning")


def _take_over_variables(group: str | None) -> str | None:
    """Returns the run's group. W&B fails on a variable that it finds wrong, even one that an argument overrides."""
    for name in ("WANDB_PROJECT", "WANDB_RUN_ID"):
        os.environ.pop(name, None)
    if tags := fitted_tags(os.environ.pop("WANDB_TAGS", "")):
        os.environ["WANDB_TAGS"] = ",".join(tags)
    return fitted_group(group or os.environ.get("WANDB_RUN_GROUP"))


def _video(path: Path, prompt: str) -> Any:
    import wandb

    return wandb.Video(str(path), caption=prompt, format="mp4")


def _table(answers: Sequence[Answer]) -> Any:
    import wandb

    return wandb.Table(columns=list(answers[0]._fields), data=list(map(list, answers)))
