"""Where a traced step's time goes: its kernels on a GPU, and on a CPU its operators, less those that they call."""

import gzip
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

_SHOWN = 10


def show_profile(title: str, trace: Path) -> None:
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    kernels = [each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    times = _own_times(kernels or [each for each in events if each.get("cat") == "cpu_op"])
    print(f"{title}: {times.total() / 1e6:.3f} s")
    for name, microseconds in times.most_common(_SHOWN):
        print(f"  {microseconds / times.total():6.1%} {microseconds / 1e3:9.1f} ms  {name[:100]}", flush=True)


def _own_times(events: list[dict[str, Any]]) -> Counter[str]:
    times, callers = Counter[str](), defaultdict[Any, list[dict[str, Any]]](list)
    for event in sorted(events, key=lambda each: (each["ts"], -each["dur"])):
        stack = callers[event["tid"]]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            stack.pop()
        if stack and event["cat"] == "cpu_op":
            times[stack[-1]["name"]] -= event["dur"]
        times[event["name"]] += event["dur"]
        stack.append(event)
    return times
