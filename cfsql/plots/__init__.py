"""A result as a picture. Each function takes the result's table."""

from cfsql.plots.curves import calibration, decision_curve, profile, roc
from cfsql.plots.forest import forest

__all__ = ["calibration", "decision_curve", "forest", "profile", "roc"]
