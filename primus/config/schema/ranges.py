"""The ranges that keys take their values from, and the degrees that divide a size."""

import math
import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, Field

Count = Annotated[int, Field(strict=True, ge=1, le=2**40)]
Natural = Annotated[int, Field(strict=True, ge=0, le=2**40)]
Size = Annotated[int, Field(strict=True, ge=1, le=2**24)]
Degree = Annotated[int, Field(strict=True, ge=1, le=2**16)]
Positive = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(strict=True, ge=0, le=1)]
BelowOne = Annotated[float, Field(strict=True, ge=0, lt=1)]
Text = Annotated[str, Field(min_length=1)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False)]


def _parse_token_count(value: object) -> object:
    """Returns the integer that `1.5e12`, `300B` or `1.5T` stands for. Any other value is left for the type check."""
    if isinstance(value, str) and (short := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([KMBT])", value.upper())):
        return int(Decimal(short[1]) * 1000 ** (1 + "KMBT".index(short[2])))
    return int(value) if isinstance(value, float) and value.is_integer() else value


TokenCount = Annotated[int, Field(strict=True, ge=1, le=2**60), BeforeValidator(_parse_token_count)]


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
