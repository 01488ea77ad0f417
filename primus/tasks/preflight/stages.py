"""The preflight check, as each rank runs it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from primus.config.schema import RunConfig
from primus.data import Share
from primus.tasks.collectives.bandwidth import MIB, busbw_gb_s
from primus.tasks.collectives.messages import of_size
from primus.tasks.collectives.timing import Timer, slowest_of_each_iteration
from primus.tasks.preflight import probes, speed_checks
from primus.tasks.preflight.checks import Check, Facts, check_setup, conclusion
from primus.tasks.preflight.speed_checks import Exchange, Speed

_PROBES = (
    ("matmul", "matmul_tflops", "TFLOP/s", probes.matmul_tflops),
    ("memory copy", "copy_gb_s", "GB/s", probes.copy_gb_s),
)
_ATTEMPTS = 3
_WARMUP, _ITERATIONS = 2, 8
_STAGES = 4


def preflight(config: RunConfig, share: Share, timer: Timer, torch_problem: str | None) -> Iterator[dict[str, Any]]:
    """The results so far, after each stage: a broken node may not live through the next."""
    share.progress("checking the set-up", 0, _STAGES)
    ranks = share.gather(probes.facts(config, share, timer.device, torch_problem))
    checks, devices = check_setup(config, ranks), [dataclasses.asdict(each) for each in ranks]
    yield conclusion(config, checks, devices)

    usable = [each for each in ranks if not each.torch_problem]
    share.progress("timing each device", 1, _STAGES)
    for name, key, unit, probe in _PROBES:
        speeds = _device_speeds(config, share, usable, probe, timer.device)
        for each, speed in zip(usable, speeds, strict=True):
            devices[each.rank][key] = speed.value
        skipped = Check(name, "skip", "torch can use no GPU")
        checks.append(speed_checks.check_devices(config, name, unit, speeds) if speeds else skipped)
    yield conclusion(config, checks, devices)

    # Where a rank has no GPU, or another RCCL, the others would wait for it until they timed out.
    blocked = any(check.status == "fail" for check in checks if check.name in ("torch", "versions"))
    if blocked or share.size == 1:
        why = "torch and the versions must pass first" if blocked else "there is one rank"
        checks += [Check(name, "skip", why) for name in ("all_reduce", "within nodes", "between nodes")]
        exchanges: list[Exchange] = []
    else:
        inside, links, whole = _exchanges(config, share, timer, ranks)
        checks.append(speed_checks.check_values(inside, links, whole, share.size))
        checks += [speed_checks.check_inside_nodes(config, inside), speed_checks.check_links(config, links)]
        exchanges = list(dict.fromkeys([*inside, *links, whole]))
    share.progress("checked", _STAGES, _STAGES)
    yield conclusion(config, checks, devices) | {"exchanges": list(map(dataclasses.asdict, exchanges))}


def _device_speeds(
    config: RunConfig,
    share: Share,
    usable: Sequence[Facts],
    probe: Callable[[torch.device], float],
    device: torch.device,
) -> list[Speed]:
    """A device that looks slow is timed again, so that a passing disturbance does not condemn it."""
    best = {each.rank: 0.0 for each in usable}
    doubtful = list(usable)
    for _ in range(_ATTEMPTS):
        # GPUs work at once, as in training. Processes on a CPU take turns, or they would time each other.
        turns = {each.rank: each.index if config.on_cpu else 0 for each in doubtful}
        for turn in sorted(set(turns.values())):
            speeds = share.gather(probe(device) if turns.get(share.rank) == turn else 0.0)
            best = {rank: max(value, speeds[rank]) for rank, value in best.items()}
        standard = speed_checks.usual(list(best.values()) or [0.0])
        doubtful = [each for each in usable if best[each.rank] < config.preflight.slow_share * standard]
    kind = "process" if config.on_cpu else "GPU"
    return [Speed(f"{each.node} {kind} {each.index}", each.node, best[each.rank]) for each in usable]


def _exchanges(
    config: RunConfig, share: Share, timer: Timer, ranks: Sequence[Facts]
) -> tuple[list[Exchange], list[Exchange], Exchange]:
    """Within each node, between pairs of nodes, and over them all."""
    nodes, size = tuple(dict.fromkeys(each.node for each in ranks)), (4 if config.on_cpu else 256) * MIB

    def time_once(teams: Sequence[tuple[str, ...]]) -> list[Exchange]:
        groups = [[each.rank for each in ranks if each.node in team] for team in teams]
        own = next((group for group in groups if share.rank in group), groups[0])
        message = of_size("all_reduce", "float32", size, len(own))
        samples = share.gather(timer.measure(message, groups, _WARMUP, _ITERATIONS))
        found = []
        for team, group in zip(teams, groups, strict=True):
            seen = {rank: sample for rank in group if (sample := samples[rank])}
            seconds = min(slowest_of_each_iteration(list(seen.values())))
            wrong_on = tuple(dict.fromkeys(ranks[rank].node for rank in seen if seen[rank].wrong))
            found.append(Exchange(team, size, busbw_gb_s("all_reduce", len(group), size, seconds), wrong_on))
        return found

    def at_once(teams: Sequence[tuple[str, ...]]) -> list[Exchange]:
        """Timed again while one looks slow, like a device. A wrong value is never forgiven."""
        best = time_once(teams)
        for _ in range(_ATTEMPTS - 1):
            speeds = [each.busbw_gb_s for each in best]
            if min(speeds) < config.preflight.slow_share * speed_checks.usual(speeds):
                best = list(map(Exchange.with_repeat, best, time_once(teams)))
        timer.close_groups()
        return best

    share.progress("timing all_reduce within each node", 2, _STAGES)
    inside = at_once([(node,) for node in nodes]) if len(ranks) > len(nodes) else []
    links = []
    for pairs in speed_checks.pairings(nodes, config.preflight.partners):
        own_pair = next((pair for pair in pairs if ranks[share.rank].node in pair), ("nodes",))
        share.progress(f"timing all_reduce between {' and '.join(own_pair)}", 3, _STAGES)
        links += at_once(pairs)
    if done := [each for each in (*inside, *links) if len(each.nodes) == len(nodes)]:
        return inside, links, done[0]
    share.progress("timing all_reduce over every node", 3, _STAGES)
    return inside, links, at_once([nodes])[0]
