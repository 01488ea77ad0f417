"""Recognises that a process ran out of memory, in the words of whichever library noticed, and says whose memory."""

import contextlib
import re
import traceback
from pathlib import Path
from typing import Literal

Exhausted = Literal["gpu", "host"]

_GPU_WORDS = re.compile(
    "|".join(
        [
            r"\bOutOfMemoryError:",  # PyTorch's allocator
            r"\b(HIP|CUDA|Cuda)\b.{0,60}out of memory|hipErrorOutOfMemory",  # the runtime, also as Triton quotes it
            r"Failed to CUDA [cm]alloc",  # RCCL and NCCL
            r"(HIPBLAS|CUBLAS|CUDNN)_STATUS_ALLOC_FAILED|rocblas_status_memory_error|miopenStatusAllocFailed",
            r"HSA_STATUS_ERROR_OUT_OF_RESOURCES",  # ROCm aborts with it when a kernel's scratch memory does not fit
        ]
    )
)
_HOST_WORDS = re.compile(r"can't allocate memory|std::bad_alloc|^MemoryError\b", re.MULTILINE)


def exhausted_in(text: str) -> tuple[Exhausted, str] | None:
    """Returns the memory that an error's text or a log says has run out, and the line that says so."""
    patterns: dict[Exhausted, re.Pattern[str]] = {"gpu": _GPU_WORDS, "host": _HOST_WORDS}
    found = (
        (kind, line.strip()) for kind, words in patterns.items() for line in text.splitlines() if words.search(line)
    )
    return next(found, None)


def exhausted_by(error: BaseException | None) -> tuple[Exhausted, str] | None:
    """Returns the same for an exception. It follows the causes, since the compiler and FSDP wrap what they catch."""
    seen: list[BaseException] = []
    while error and error not in seen:
        if isinstance(error, MemoryError):
            return "host", str(error) or "MemoryError"
        if found := exhausted_in(str(error)) or exhausted_in("".join(traceback.format_exception_only(error))):
            return found
        seen.append(error)
        error = error.__cause__ or error.__context__
    return None


def oom_kills() -> int:
    """Returns how many processes Linux has killed for lack of memory since it booted, or 0 if it does not say."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0
