"""A tracker: appends each step's loss to `losses.csv` in the run's folder.

Its hooks run in a thread of their own, so it could as well call a slow server. A step that a resume takes again gets
a second line.
"""

from collections.abc import Mapping
from typing import Any

from primus import api


class LossCsv(api.Tracker):
    name = "loss_csv"

    def on_metrics(self, context: api.RunContext, metrics: Mapping[str, Any]) -> None:
        with (context.folder / "losses.csv").open("a") as file:
            print(context.step, metrics["loss"], sep=",", file=file)
