"""`task=collectives`: times the collectives that a run would use, or those of given sizes."""

from __future__ import annotations

import dataclasses
import os
import shlex
from typing import TYPE_CHECKING, Any

from primus.backends.costs import ITEM_BYTES
from primus.config.schema import RunConfig
from primus.errors import Refusal, one_of
from primus.hardware.host import GIB
from primus.plan.derive import describe_layout
from primus.plan.estimate import Plan
from primus.plan.memory import CPU_RUNTIME_GIB, GPU_RUNTIME_GIB, ROOMY, capacity_gib
from primus.runs.comparison import readable_bytes
from primus.runs.folder import RunFolder
from primus.runs.result import Result
from primus.tasks.collectives import rccl_commands
from primus.tasks.collectives.bandwidth import tensor_sizes
from primus.tasks.collectives.messages import messages_of, too_large
from primus.tasks.diagnosis import Diagnosis, message_cells, table_of
from primus.terminal import PROGRAM, aligned

if TYPE_CHECKING:
    from primus.worker.rank import Rank


class CollectivesBenchmark(Diagnosis):
    name = "collectives"

    def resolve_inputs(self, config: RunConfig, given: frozenset[str]) -> tuple[RunConfig, list[str]]:
        if config.world_size < 2:
            raise Refusal(
                "task=collectives times messages between ranks, and this job has only one. "
                "Use gpus_per_node=2 or more, or launcher=slurm nodes=2."
            )
        settings, messages, notes = config.collectives, messages_of(config), []
        if settings.sizes is None and settings.dtype:
            raise Refusal("collectives.dtype goes with collectives.sizes: the run's messages have their own. Add it.")
        if settings.sizes is None and (unsent := [each for each in messages if not each.calls]):
            notes.append(
                f"This run sends no {one_of(each.op for each in unsent)}, so the size of its busiest message is used."
            )
        if capacity := capacity_gib(config):
            runtime = CPU_RUNTIME_GIB if config.on_cpu else GPU_RUNTIME_GIB
            problem = too_large(config, messages, (capacity * ROOMY - runtime) * GIB)
            if problem and not config.dry_run:
                raise Refusal(problem)
            notes += [problem] if problem else []
        return config, notes

    def run(self, rank: Rank) -> None:
        from primus.tasks.collectives.timing import benchmark

        self.diagnose(rank, lambda share, timer: benchmark(rank.config, share, timer))

    def rows(self, plan: Plan) -> dict[str, str]:
        config, rows = plan.config, super().rows(plan)
        if config.collectives.sizes is None:
            rows["model"] = f"{config.model.name} in {config.precision.name}, on {config.backend.name}"
            rows["layout"] = describe_layout(config.parallelism)
        sizes = sorted(each.bytes for each in messages_of(config))
        span = " to ".join(dict.fromkeys(map(readable_bytes, (sizes[0], sizes[-1]))))
        return rows | {"messages": f"{len(sizes)} of {span}, each timed {config.collectives.iterations} times"}

    def dry_run_details(self, config: RunConfig) -> tuple[dict[str, str], dict[str, Any]]:

        messages = [
            dataclasses.asdict(each)
            | {"bytes": each.bytes, **tensor_sizes(each.op, each.ranks, each.bytes, ITEM_BYTES[each.dtype])}
            for each in messages_of(config)
        ]
        table = table_of([message_cells(each) for each in messages], [])
        script, suite = "\n".join(rccl_commands.script(config, os.environ)), rccl_commands.suite(config)
        sections = {
            "Messages": "\n".join(f"  {line}" for line in aligned(table.rows, table.figures)),
            f"The same with {suite}, built with MPI=1{', on a machine with GPUs' if config.on_cpu else ''}": script,
        }
        return sections, {"collectives": messages, "test_suite": suite, "test_script": script}

    def next_steps(self, folder: RunFolder, result: Result) -> list[tuple[str, str]]:
        from primus.config.places import short_path

        command = f"{PROGRAM} report {shlex.quote(short_path(folder.path))}"
        return [("to plot it", command)] if result.status == "completed" else []
