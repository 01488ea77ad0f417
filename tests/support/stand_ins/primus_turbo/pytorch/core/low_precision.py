import enum
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .utils import is_gfx942

float8_e4m3 = torch.float8_e4m3fnuz if is_gfx942() else torch.float8_e4m3fn
float8_e5m2 = torch.float8_e5m2fnuz if is_gfx942() else torch.float8_e5m2
Format = enum.Enum("Format", "E4M3 E5M2 E2M1_X2 HYBRID")
ScalingGranularity = enum.Enum("ScalingGranularity", "TENSORWISE ROWWISE BLOCKWISE MX_BLOCKWISE")
ScaleDtype = enum.Enum("ScaleDtype", "FP32 E8M0")


class ScalingRecipe(NamedTuple):
    use_2d_block: bool = False
    use_sr: bool = False
    use_rht: bool = False
    shuffle_scale: bool = False
    shuffle_out: bool = False


@dataclass
class Float8QuantConfig:
    format: Format = Format.E4M3
    granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    scale_dtype: ScaleDtype = ScaleDtype.FP32
    block_size: int | None = None

    def __post_init__(self):
        if self.granularity == ScalingGranularity.MX_BLOCKWISE:
            assert (self.block_size, self.scale_dtype) == (32, ScaleDtype.E8M0)
