import enum
from dataclasses import dataclass

ScalingGranularity = enum.Enum("ScalingGranularity", "TENSORWISE ROWWISE BLOCKWISE MX_BLOCKWISE")
ScaleDtype = enum.Enum("ScaleDtype", "FP32 E8M0")


@dataclass
class Float8QuantConfig:
    granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    scale_dtype: ScaleDtype = ScaleDtype.FP32
    block_size: int | None = None

    def __post_init__(self):
        if self.granularity == ScalingGranularity.MX_BLOCKWISE:
            assert (self.block_size, self.scale_dtype) == (32, ScaleDtype.E8M0)
