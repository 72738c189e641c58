"""What each float type can hold."""

from __future__ import annotations

import math
from typing import NamedTuple


class Limits(NamedTuple):
    bits: int  # of the significand
    least_normal: float
    largest: float

    @property
    def unit(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-self.bits

    def spacing(self, value: float) -> float:
        """The distance between neighbouring values, at this magnitude."""
        return 2.0 ** (math.frexp(max(abs(value), self.least_normal))[1] - self.bits)


LIMITS = {
    "float64": Limits(53, 2.0**-1022, 1.7976931348623157e308),
    "float32": Limits(24, 2.0**-126, 3.4028234663852886e38),
    "float16": Limits(11, 2.0**-14, 65504),
    "bfloat16": Limits(8, 2.0**-126, 3.3895313892515355e38),
    "float8_e4m3fn": Limits(4, 2.0**-6, 448),
    "float8_e4m3fnuz": Limits(4, 2.0**-7, 240),
    "float8_e5m2": Limits(3, 2.0**-14, 57344),
    "float8_e5m2fnuz": Limits(3, 2.0**-15, 57344),
}


def is_narrow(dtype: str) -> bool:
    return LIMITS[dtype].bits < LIMITS["float32"].bits


def wider(dtype: str) -> str:
    return "float32" if is_narrow(dtype) else "float64"
