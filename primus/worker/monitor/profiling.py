"""Traces one step, and reads from the trace how long computation stood waiting for communication."""

import contextlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

Span = tuple[float, float]
_WAITS = ("c10d::", "_c10d_functional::", "_dtensor::")


@contextlib.contextmanager
def profiled(stem: Path | None, device: torch.device) -> Iterator[dict[str, float]]:
    """Traces the block into `STEM.trace.json.gz` and `STEM.memory.*`, or does nothing if `stem` is None.

    It yields a dictionary of metrics, which is filled in when the block ends.
    """
    if stem is None:
        yield {}
        return
    on_gpu, figures = device.type == "cuda", dict[str, float]()
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    stem.parent.mkdir(parents=True, exist_ok=True)
    if on_gpu:
        torch.cuda.memory._record_memory_history(stacks="python")
    with profile(activities=activities, record_shapes=True, profile_memory=True) as profiler:
        yield figures
    profiler.export_chrome_trace(f"{stem}.trace.json.gz")
    events = list(profiler.events() or ())
    if on_gpu:
        torch.cuda.memory._dump_snapshot(f"{stem}.memory.pickle")
        torch.cuda.memory._record_memory_history(None)
    else:
        Path(f"{stem}.memory.json").write_text(json.dumps(_allocations(events), indent=2))
    figures["communication_seconds"] = uncovered(*(_on_gpu if on_gpu else _on_cpu)(events)) / 1e6


def uncovered(spans: Iterable[Span], covers: Iterable[Span]) -> float:
    """Returns the total time during which one of `spans` is under way and none of `covers` is."""
    edges = sorted(
        (time, kind, change)
        for kind, listed in enumerate((spans, covers))
        for span in listed
        for time, change in zip(span, (1, -1), strict=True)
    )
    total, last, open_now = 0.0, 0.0, [0, 0]
    for time, kind, change in edges:
        total += (time - last) * (open_now[0] > 0 and open_now[1] <= 0)
        last, open_now[kind] = time, open_now[kind] + change
    return total


def _on_gpu(events: list[Any]) -> tuple[list[Span], list[Span]]:
    """Returns the spans of communication kernels, and those of all others. RCCL's kernels may have NCCL's names."""
    kernels = [each for each in events if each.device_type == DeviceType.CUDA and not each.is_user_annotation]
    sends = [any(name in each.name.lower() for name in ("nccl", "rccl", "msccl")) for each in kernels]
    pairs = list(zip(map(_span, kernels), sends, strict=True))
    return [span for span, sent in pairs if sent], [span for span, sent in pairs if not sent]


def _on_cpu(events: list[Any]) -> tuple[list[Span], list[Span]]:
    """Returns the spans of communication, and those of computation.

    Only the busiest thread counts as computing, since gloo calls operators in its own threads too.
    """
    operators = [each for each in events if each.name.startswith("aten::")]
    threads = Counter(each.thread for each in operators).most_common(1)
    compute = [_span(each) for each in operators if each.thread == threads[0][0] and not _waits(each)]
    return [_span(each) for each in events if each.name.startswith(("gloo:", *_WAITS))], compute


def _waits(event: Any) -> bool:
    """Returns whether the event includes a wait for a collective.

    An operator on a collective's result waits for it first. What the operator then computes is a separate event.
    """
    return event.name.startswith(_WAITS) or any(map(_waits, event.cpu_children))


def _span(event: Any) -> Span:
    return event.time_range.start, event.time_range.end


def _allocations(events: list[Any]) -> dict[str, int]:
    """Returns the bytes that each operator allocated, largest first. A CPU's allocator keeps no history."""
    allocated = Counter[str]()
    for event in events:
        allocated[event.name] += max(0, event.self_cpu_memory_usage)
    return dict((+allocated).most_common())
