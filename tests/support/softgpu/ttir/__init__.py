"""Evaluates a Triton kernel's IR with NumPy, for many of its programs at once.

Triton's own interpreter goes through the kernel's Python for each program, which is many times slower, and it has no
BF16 arithmetic. This runs the IR that the machine code was compiled from, and checks every address.
"""

from tests.support.softgpu.ttir.kernel import Kernel

__all__ = ["Kernel"]
