"""Confidence intervals, on the scale where an estimate is nearest to normal."""

import math
from statistics import NormalDist
from typing import Any, Literal

import numpy as np

from cfsql.builder.formulas import formula
from cfsql.builder.nodes import Array

Scale = Literal["linear", "logit", "log"]

# Closer than this to a bound, an estimate differs from it by rounding alone.
AT_BOUND = 1e-9


def critical_value(confidence: float, freedom: float) -> float:
    upper = (1 + confidence) / 2
    if math.isinf(freedom):
        return NormalDist().inv_cdf(upper)
    from scipy.special import stdtrit

    return float(stdtrit(freedom, upper))


def p_value(estimate: float, error: float, freedom: float) -> float | None:
    """Two-sided, against 0."""
    if not error > 0:
        return None
    if math.isinf(freedom):
        return math.erfc(abs(estimate) / error / math.sqrt(2))
    from scipy.special import stdtr

    return float(2 * stdtr(freedom, -abs(estimate) / error))


@np.errstate(all="ignore")
def ends(estimates: Any, reach: Any, scale: Scale) -> tuple[Array, Array]:
    """`reach` is the standard error times the critical value."""
    end = formula("variance/interval", scale).function
    low, high = (
        end({"estimate": np.asarray(estimates), "reach": side}) for side in (-reach, reach)
    )
    return low, high


def interval(
    estimate: float, error: float, scale: Scale, confidence: float, freedom: float
) -> tuple[float, float]:
    low, high = ends(estimate, critical_value(confidence, freedom) * error, scale)
    return float(low), float(high)
