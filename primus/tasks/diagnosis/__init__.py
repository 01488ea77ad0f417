"""What the tasks that examine the machines share: they build no model, and publish a document as they go."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from primus.config.schema import RunConfig
from primus.data import Share
from primus.runs.folder import RunFolder
from primus.runs.result import Result, update_result
from primus.tasks import Task
from primus.tasks.diagnosis.results import FAILURES, Document, show_diagnosis, write_files

if TYPE_CHECKING:
    from primus.plan.estimate import Plan
    from primus.tasks.collectives.timing import Timer
    from primus.terminal import Output
    from primus.worker.rank import Rank


class Diagnosis(Task):
    builds_model = reads_data = False

    def prepare(self, config: RunConfig, folder: RunFolder, rank: int) -> None:
        pass

    def diagnose(self, rank: Rank, examine: Callable[[Share, Timer], Iterator[Document]]) -> None:
        """`examine` yields the findings so far, after each stage."""
        from primus.tasks.collectives.timing import Timer

        def publish(document: Document) -> None:
            if world.rank == 0:
                write_files(rank.folder.path, document)
                update_result(rank.folder, diagnostics=document)

        world = rank.world
        rank.recorder.begin(0)
        if world.rank == 0:  # an earlier start's results are not this one's
            for suffix in ("csv", "json"):
                (rank.folder.path / f"{self.name}.{suffix}").unlink(missing_ok=True)
        # A hang is one of the things that it looks for, so no stage gets the long wait of slow work.
        for document in examine(rank.share(slow=False), Timer(world.device, world.barrier, world.timeout)):
            publish(_unfinished(document))
        publish(document)
        if document["verdict"] in FAILURES:
            rank.recorder.end("failed", document["explanation"])

    def rows(self, plan: Plan) -> dict[str, str]:
        config = plan.config
        library = "gloo" if config.on_cpu else {"amd": "RCCL", "nvidia": "NCCL", None: "RCCL or NCCL"}[config.hw.vendor]
        rows = {"hardware": f"{config.nodes} x {config.gpus_per_node} {config.hw.name}, over {library}"}
        if config.container.name != "none":
            rows["container"] = f"{config.container.name}, {config.container.image}"
        return rows

    def header(self, plan: Plan, output: Output) -> None:
        output.say(plan.config.run.name, "bold")
        output.rows(self.rows(plan).items())
        for note in plan.notes:
            output.warn(note)

    def dry_run_details(self, config: RunConfig) -> tuple[dict[str, str], dict[str, Any]]:
        return {}, {}

    def next_steps(self, folder: RunFolder, result: Result) -> list[tuple[str, str]]:
        return []

    def summary(self, config: RunConfig, folder: RunFolder, result: Result, output: Output) -> None:
        from primus.config.places import short_path
        from primus.tasks.summary import show_traceback

        if result.diagnostics:
            show_diagnosis(result.diagnostics, output)
        output.rows([("folder", short_path(folder.path)), *self.next_steps(folder, result)])
        reason = f": {result.reason}" if result.reason else ""
        if result.status != "failed":
            output.say(f"{result.status.capitalize()}, task={self.name}{reason}", "bold" if reason else "bold green")
            return
        show_traceback(folder, result, output)
        is_the_verdict = result.reason == result.diagnostics.get("explanation")
        output.error(f"Failed, task={self.name}{'' if is_the_verdict else reason}")


def _unfinished(document: dict[str, Any]) -> dict[str, Any]:
    """If the run ends here, a fault that was found still stands, but a clean bill of health does not."""
    if document["verdict"] in (*FAILURES, "slow"):
        return document
    return document | {"verdict": None, "explanation": "it has not finished."}
