"""Writes a run's metrics as TensorBoard events, in its `tensorboard/`."""

from collections.abc import Mapping
from typing import Any

from primus.callbacks import RunContext, Tracker
from primus.runs.result import Result


class TensorBoard(Tracker):
    name, title = "tensorboard", "TensorBoard"
    off_keys: Mapping[str, Any] = {"tensorboard": False}
    rehearsal_keys: Mapping[str, Any] = {}
    imports = ("torch.utils.tensorboard",)
    _writer: Any = None

    def on_metrics(self, context: RunContext, metrics: Mapping[str, Any]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None:  # `purge_step` hides what an earlier start wrote of the steps that are taken again
            self._writer = SummaryWriter(str(context.folder / "tensorboard"), purge_step=context.step)
        for name, value in metrics.items():
            if name not in ("step", "time", "attempt") and isinstance(value, int | float):
                self._writer.add_scalar(name, value, context.step, metrics["time"])
        self._writer.flush()  # so that a kill does not leave the events behind the checkpoint

    def on_rollback(self, context: RunContext) -> None:
        self._close()

    def on_end(self, context: RunContext, result: Result) -> None:
        self._close()

    def _close(self) -> None:
        if self._writer:
            self._writer.close()
        self._writer = None
