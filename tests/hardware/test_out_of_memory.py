"""Each library's way of saying that memory ran out is recognised."""

import pytest

from primus.hardware.out_of_memory import exhausted_by, exhausted_in

SAID = {
    "HIP out of memory. Tried to allocate 2.00 MiB. GPU 7 has a total capacity of 287.98 GiB": "gpu",
    "HIP error: out of memory": "gpu",
    "NCCL error: unhandled cuda error\nLast error:\nFailed to CUDA calloc 536870912 bytes": "gpu",
    "CUDA error: HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`": "gpu",
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1152921504606846976 bytes": "host",
    "out of resource: shared memory, Required: 98304, Hardware limit: 65536": None,
    "HIP error: an illegal memory access was encountered": None,
    "The compiled blocks are unchecked: their start-up check ran out of memory.": None,
}


@pytest.mark.parametrize("text", SAID)
def test_a_librarys_words_say_whose_memory_ran_out(text):
    assert (exhausted_in(text) or [None])[0] == SAID[text]


def test_an_error_that_another_wraps_is_found_with_the_line_that_tells():
    wrapper = KeyError("compiling failed")
    wrapper.__cause__ = RuntimeError("NCCL error\nFailed to CUDA calloc 512 bytes\n")
    assert exhausted_by(wrapper) == ("gpu", "Failed to CUDA calloc 512 bytes")
    assert exhausted_by(KeyError("compiling failed")) is None
