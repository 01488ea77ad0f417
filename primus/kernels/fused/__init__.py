"""The operators between a block's FP8 GEMMs, each of which ends in the FP8 cast that the next GEMM needs.

`twins` defines them in plain PyTorch. The rest of the package computes the same with Triton kernels.
"""

from primus.kernels.fused.formats import Cast, Fp8, HeadNorms, Heads, Positions, fp8_types, scale_for
from primus.kernels.fused.twins import Operators

__all__ = ["Cast", "Fp8", "HeadNorms", "Heads", "Operators", "Positions", "fp8_types", "operators", "scale_for"]


def operators(name: str) -> Operators:
    """Returns the operators for a value of `kernels.fused`. Call it outside compiled code."""
    if name != "triton":
        return Operators()
    from primus.kernels.fused.triton_operators import TritonOperators  # a CPU's torch comes without Triton

    return TritonOperators()
