"""Names a rank that is steadily slower than the rest.

All ranks' steps take equally long, since they wait for one another. So each rank times two things that it does
alone: getting to the step's first collective and, on a GPU, a few fixed GEMMs.
"""

import statistics
import time
from collections import Counter
from collections.abc import Sequence

import torch

from primus.hardware.host import node_name
from primus.worker.world import World

EVERY, IN_A_ROW = 10, 3
"""The steps between two comparisons of the ranks, and in how many comparisons in a row a rank must be slow."""
_LATE_FRACTION, _LATE_SECONDS, _SLOW_GEMMS = 0.1, 0.05, 1.15
_GEMM_SIZE, _GEMMS = 4096, 16


class Stragglers:
    def __init__(self, world: World) -> None:
        self._world, self._hosts = world, world.gather(node_name())
        self._lead_ins: list[float] = []
        self._streaks = Counter[int]()
        self._named: set[int] = set()

    def add_step(self, lead_in_seconds: float, step_seconds: float) -> list[str]:
        """Returns a warning for each rank that has newly proved slow. Every rank must call it after every step."""
        if self._world.size == 1:
            return []
        self._lead_ins.append(lead_in_seconds)
        if len(self._lead_ins) < EVERY:
            return []
        times = self._world.from_each(statistics.median(self._lead_ins), gemm_seconds(self._world.device))
        self._lead_ins.clear()
        slow = slow_ranks(times, step_seconds) if self._world.rank == 0 else {}
        self._streaks = Counter({rank: self._streaks[rank] + 1 for rank in slow})
        steady = [rank for rank in slow if self._streaks[rank] >= IN_A_ROW and rank not in self._named]
        self._named.update(steady)
        steps = EVERY * IN_A_ROW
        return [f"Rank {rank} on {self._hosts[rank]} has been slow for {steps} steps: {slow[rank]}" for rank in steady]


def slow_ranks(times: Sequence[Sequence[float]], step_seconds: float) -> dict[int, str]:
    """Returns the slow ranks, each with what was seen and what to check.

    `times` has a row for each rank: its seconds until the first collective, and its seconds for the GEMMs.
    """
    usual_lead_in, usual_gemms = map(statistics.median_low, zip(*times, strict=True))
    slow = {}
    for rank, (lead_in, gemms) in enumerate(times):
        if gemms > _SLOW_GEMMS * usual_gemms:
            slow[rank] = (
                f"its GPU takes {gemms / usual_gemms - 1:.0%} longer than most for the same GEMMs. "
                "Check its clocks and cooling, or avoid the node with launcher.exclude"
            )
        elif (late := lead_in - usual_lead_in) > max(_LATE_FRACTION * step_seconds, _LATE_SECONDS):
            slow[rank] = f"it starts each step {late:.2f} s after most. Check its CPUs and its way to the data"
    return slow


def gemm_seconds(device: torch.device) -> float:
    """Times the fixed GEMMs twice, and returns the faster time. On a CPU, whose cores are shared, it returns 0."""
    if device.type != "cuda":
        return 0.0
    matrix = torch.ones(_GEMM_SIZE, _GEMM_SIZE, dtype=torch.bfloat16, device=device)
    product, rounds = torch.empty_like(matrix), []
    for _ in range(2):
        torch.cuda.synchronize(device)
        started = time.perf_counter()
        for _ in range(_GEMMS):
            torch.mm(matrix, matrix, out=product)
        torch.cuda.synchronize(device)
        rounds.append(time.perf_counter() - started)
    return min(rounds)
