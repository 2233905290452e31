"""Confidence intervals, on the scale where an estimate is nearest to normal."""

import math
from statistics import NormalDist
from typing import Literal

import numpy as np

from cfsql.builder.formulas import formula

Scale = Literal["linear", "logit", "log"]

# Closer than this to a bound, an estimate differs from it by rounding alone.
AT_BOUND = 1e-9


def _critical_value(confidence: float, freedom: float) -> float:
    upper = (1 + confidence) / 2
    if math.isinf(freedom):
        return NormalDist().inv_cdf(upper)
    from scipy.special import stdtrit

    return float(stdtrit(freedom, upper))


def interval(
    estimate: float, error: float, scale: Scale, confidence: float, freedom: float
) -> tuple[float, float]:
    reach = _critical_value(confidence, freedom) * error * np.array([-1, 1])
    with np.errstate(all="ignore"):
        low, high = formula("variance/interval", scale).function(
            {"estimate": np.float64(estimate), "reach": reach}
        )
    return float(low), float(high)
