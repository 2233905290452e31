"""Confidence intervals, on the scale where an estimate is nearest to normal."""

import math
from statistics import NormalDist
from typing import Literal

Scale = Literal["linear", "logit", "log"]

# Closer than this to a bound, an estimate differs from it by rounding alone.
AT_BOUND = 1e-9


def _critical_value(confidence: float, freedom: float) -> float:
    upper = (1 + confidence) / 2
    if math.isinf(freedom):
        return NormalDist().inv_cdf(upper)
    from scipy.special import stdtrit

    return float(stdtrit(freedom, upper))


def _expit(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2


def interval(
    estimate: float, error: float, scale: Scale, confidence: float, freedom: float
) -> tuple[float, float]:
    reach = _critical_value(confidence, freedom) * error
    if scale == "logit" and AT_BOUND < estimate < 1 - AT_BOUND:
        centre, reach = math.log(estimate / (1 - estimate)), reach / (estimate * (1 - estimate))
        return _expit(centre - reach), _expit(centre + reach)
    if scale == "log" and estimate > AT_BOUND:
        factor = math.exp(min(reach / estimate, 700))
        return estimate / factor, estimate * factor
    return estimate - reach, estimate + reach
