"""Sends a run to Weights & Biases from a thread of its own, so that an outage cannot hold up training."""

import dataclasses
import queue
import threading
from pathlib import Path
from typing import Any, Literal

from primus.config.convert import shareable, to_tree
from primus.config.schema import RunConfig
from primus.runs.events import announce
from primus.runs.folder import RunFolder
from primus.runs.result import Result

CONNECT_SECONDS = 20
FINISH_SECONDS = 45


class Tracker:
    def __init__(self, config: RunConfig, folder: RunFolder, run_id: str) -> None:
        self._config, self._folder, self._run_id = config, folder, run_id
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
                run.log({name: value for name, value in item.items() if name != "attempt"}, step=item["step"])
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

        options = self._config.wandb
        return wandb.init(
            mode=mode,
            id=self._run_id,
            resume="allow" if mode == "online" else None,
            name=self._config.run.name,
            project=options.project,
            entity=options.entity,
            group=options.group,
            dir=str(self._folder.path),
            config=to_tree(shareable(self._config)),
            settings=wandb.Settings(init_timeout=CONNECT_SECONDS, console="off", silent=True, disable_git=True),
        )

    def _warn(self, message: str) -> None:
        announce(self._folder, message, "warning")


def _video(path: Path, prompt: str) -> Any:
    import wandb

    return wandb.Video(str(path), caption=prompt, format="mp4")
