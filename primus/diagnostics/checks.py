"""The outcome of one preflight check, and of them all."""

import dataclasses
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from primus.config.schema import RunConfig
from primus.runs.events import RankError

Outcome = Literal["pass", "warn", "fail", "skip"]
_NAMED_AT_MOST = 8


@dataclass(frozen=True)
class Check:
    name: str
    status: Outcome
    detail: str
    fix: str | None = None
    nodes: tuple[str, ...] = ()
    """Where the trouble is."""
    avoid: bool = False
    """Whether a job would be better off without those nodes. It would not, if every node has the same setting."""


def some(names: Sequence[str], separator: str = ", ") -> str:
    rest = len(names) - _NAMED_AT_MOST
    return separator.join(names[:_NAMED_AT_MOST]) + f" and {rest} more" * (rest > 0)


def by_problem(problems: Mapping[str, str]) -> str:
    """Each node's problem, with the nodes that share one named together."""
    alike = {text: [node for node in problems if problems[node] == text] for text in dict.fromkeys(problems.values())}
    return some([f"{some(nodes)}: {text}" for text, nodes in alike.items()], "; ")


def exclusion(config: RunConfig, nodes: Sequence[str]) -> str | None:
    """The override, quoted for a shell, that avoids these nodes as well as those that the job already avoided."""
    if not nodes or config.launcher.name != "slurm":
        return None
    return shlex.quote("launcher.exclude=" + ",".join(filter(None, [config.launcher.exclude, *nodes])))


def broken_nodes(config: RunConfig, document: Mapping[str, Any], errors: Sequence[RankError]) -> list[str]:
    """Where ranks died or hung before the checks were done. If that is everywhere, it singles no node out."""
    names = {each["rank"]: each["node"] for each in document.get("devices", [])}
    first = [each for each in errors[:1] if "waited for the other ranks" not in each.message]
    nodes = {names.get(each.rank, each.host) for each in [each for each in errors if each.is_cause] or first}
    return sorted(nodes) if len(nodes) < config.nodes else []


def conclusion(config: RunConfig, checks: Sequence[Check], devices: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The document that `preflight.json` holds."""
    statuses = {check.status for check in checks}
    verdict = next(status for status in ("fail", "warn", "pass") if status in statuses)
    avoid = sorted({node for check in checks if check.avoid for node in check.nodes})
    worst = [check.name + f" on {some(check.nodes)}" * bool(check.nodes) for check in checks if check.status == verdict]
    exclude = exclusion(config, avoid)
    explanation = f"{len(worst)} checks passed" if verdict == "pass" else "; ".join(worst)
    return {
        "task": "preflight",
        "verdict": verdict,
        "explanation": explanation + f". Avoid {'it' if len(avoid) == 1 else 'them'} with {exclude}" * bool(exclude),
        "bad_nodes": avoid,
        "exclude": exclude,
        "checks": [dataclasses.asdict(check) for check in checks],
        "devices": list(devices),
    }
