"""The rccl-tests or nccl-tests commands that time the same messages."""

import os
import shlex
from collections.abc import Mapping

from primus.config.schema import RunConfig
from primus.config.secrets import is_secret
from primus.hardware.environment import rank_variables
from primus.plugins import launcher_of
from primus.tasks.collectives.messages import PROGRAMS, Message, messages_of, parse_spans

_TYPE_NAMES = {"float32": "float"}
_SPLIT = "NCCL_TESTS_SPLIT"


def suite(config: RunConfig) -> str:
    return "nccl-tests" if config.hw.vendor == "nvidia" else "rccl-tests"


def script(config: RunConfig, shell: Mapping[str, str]) -> list[str]:
    """Lines for a shell: the environment, and then each command under a comment."""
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
    """How many ranks to start, and the NCCL_TESTS_SPLIT that puts them in the message's groups."""
    ranks, stride = message.ranks, message.stride
    if stride == 1:
        return world_size, f"DIV {ranks}" if ranks < world_size else None
    if ranks * stride < world_size and ranks.bit_count() == stride.bit_count() == 1:
        return world_size, f"OR {(ranks - 1) * stride:#x}"
    # One operation cannot describe more than the first block of such groups.
    return ranks * stride, f"MOD {stride}"


def _variables(config: RunConfig, shell: Mapping[str, str]) -> dict[str, str]:
    """The ranks inherit the shell's settings for RCCL, which mpirun would not carry to other nodes."""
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
