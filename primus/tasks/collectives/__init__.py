"""`task=collectives`: times the collectives of a run, or of given sizes, and gives the rccl-tests commands for them."""

import dataclasses
import os
import shlex
from collections.abc import Mapping
from typing import Any

from primus.config.schema import RunConfig
from primus.config.secrets import is_secret
from primus.costs.terms import ITEM_BYTES
from primus.errors import Refusal, one_of
from primus.hardware.environment import rank_variables
from primus.hardware.host import GIB
from primus.plan.derive import describe_layout
from primus.plan.estimate import Plan
from primus.plan.memory import CPU_RUNTIME_GIB, GPU_RUNTIME_GIB, ROOMY, capacity_gib
from primus.plugins import launcher_of
from primus.reports.comparison import readable_bytes
from primus.tasks.collectives.bandwidth import tensor_sizes
from primus.tasks.collectives.messages import PROGRAMS, Message, messages_of, parse_spans, too_large
from primus.tasks.diagnosis import Diagnosis, message_cells, table_of
from primus.terminal import aligned
from primus.worker.rank import Rank

_TYPE_NAMES = {"float32": "float"}
_SPLIT = "NCCL_TESTS_SPLIT"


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
        from primus.tasks.collectives.timing import Timer, benchmark

        timer = Timer(rank.world.device, rank.world.barrier, rank.world.timeout)
        self.diagnose(rank, lambda job: benchmark(rank.config, job, timer))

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
        script, suite = "\n".join(_script(config, os.environ)), _suite(config)
        sections = {
            "Messages": "\n".join(f"  {line}" for line in aligned(table.rows, table.figures)),
            f"The same with {suite}, built with MPI=1{', on a machine with GPUs' if config.on_cpu else ''}": script,
        }
        return sections, {"collectives": messages, "test_suite": suite, "test_script": script}


def _suite(config: RunConfig) -> str:
    return "nccl-tests" if config.hw.vendor == "nvidia" else "rccl-tests"


def _script(config: RunConfig, shell: Mapping[str, str]) -> list[str]:
    """Returns a shell script's lines that run rccl-tests on the same messages, with the ranks' environment."""
    variables = _variables(config, shell)
    lines = [] if config.runs_here else list(config.launcher.setup_lines)
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    if config.runs_here and config.nodes > 1:
        lines.append(f"# The file `hostfile` lists the {config.nodes} nodes, one to a line.")
    messages = messages_of(config)
    if config.collectives.sizes is not None:
        spans, by_op = parse_spans(config.collectives.sizes), {each.op: each for each in messages}
        return lines + [_command(config, each, span, variables) for each in by_op.values() for span in spans]
    for each in messages:
        if each.calls:
            lines.append(f"# {each.carries}, over {each.group}={each.ranks}: {each.calls:,} a step")
        lines.append(_command(config, each, (each.bytes, each.bytes), variables))
    return lines


def split(message: Message, world_size: int) -> tuple[int, str | None]:
    """Returns how many ranks to start, and the NCCL_TESTS_SPLIT that puts them in the message's groups."""
    ranks, stride = message.ranks, message.stride
    if stride == 1:
        return world_size, f"DIV {ranks}" if ranks < world_size else None
    if ranks * stride < world_size and ranks.bit_count() == stride.bit_count() == 1:
        return world_size, f"OR {(ranks - 1) * stride:#x}"
    # One operation cannot describe more than the first block of such groups.
    return ranks * stride, f"MOD {stride}"


def _variables(config: RunConfig, shell: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to export.

    They include the shell's for RCCL, which mpirun would not pass to other nodes.
    """
    inherited = {name: value for name, value in shell.items() if name.startswith(("NCCL_", "RCCL_"))}
    variables = inherited | (config.env if config.on_cpu else rank_variables(config, shell))
    return {
        name: value
        for name, value in variables.items()
        if name.isidentifier() and not name.startswith("GLOO_") and not is_secret(name, value)
    }


def _command(config: RunConfig, message: Message, span: tuple[int, int], variables: Mapping[str, str]) -> str:
    settings, (ranks, groups) = config.collectives, split(message, config.world_size)
    # Not pathlib, which would drop the `./` that keeps a shell from searching the PATH.
    program = os.path.join(".", os.path.expanduser(settings.tests_dir), PROGRAMS[message.op])  # noqa: PTH111, PTH118
    flags = {"-b": span[0], "-e": span[1], "-f": settings.factor, "-g": 1}
    typed = {"-d": _TYPE_NAMES.get(message.dtype, message.dtype), "-n": settings.iterations, "-w": settings.warmup}
    arguments = [str(word) for pair in (flags | typed | {"-c": 1}).items() for word in pair]
    starter = launcher_of(config).mpi_command(config, ranks, [*variables, _SPLIT] if groups else list(variables))
    return (f"{_SPLIT}={shlex.quote(groups)} " if groups else "") + shlex.join([*starter, program, *arguments])
