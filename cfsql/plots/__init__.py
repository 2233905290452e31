"""A result as a picture. Each function takes the result's table."""

from cfsql.plots.comparisons import benchmark, sensitivity
from cfsql.plots.curves import calibration, decision_curve, over_time, profile, roc
from cfsql.plots.diagnostics import love, overlap
from cfsql.plots.forest import forest
from cfsql.plots.posteriors import draws, ignorability

__all__ = [
    "benchmark",
    "calibration",
    "decision_curve",
    "draws",
    "forest",
    "ignorability",
    "love",
    "over_time",
    "overlap",
    "profile",
    "roc",
    "sensitivity",
]
