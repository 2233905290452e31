"""How a benchmark's differences are judged, and a published estimate to judge against."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cfsql.analyses.options import checked_number
from cfsql.errors import SpecificationError, listing, require_choice
from cfsql.inference.intervals import critical_value, p_value

RATIOS = ("ratio", "odds_ratio")


def read_margins(given: object, metrics: Sequence[str]) -> dict[str, float]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) and set() < set(metrics) & set(RATIOS) < set(metrics):
        raise SpecificationError(
            "One `margin` cannot serve a difference and a ratio. Give a dict, by metric."
        )
    margins = {}
    for metric, own in (
        given if isinstance(given, Mapping) else dict.fromkeys(metrics, given)
    ).items():
        require_choice("margin", metric, metrics)
        margins[metric] = checked_number("margin", own, "above 0", lambda x: 0 < x < math.inf)
        if metric in RATIOS and margins[metric] <= 1:
            raise SpecificationError(
                f"The `margin` of {metric!r} is a ratio above 1, such as 1.25, and not {own!r}."
            )
    return margins


def verdict(
    low: float | None, high: float | None, margin: float | None, is_ratio: bool = False
) -> str:
    """Only an interval inside the margin is agreement. A large p-value is not."""
    if low is None or high is None:
        return "inconclusive"
    if margin and (1 / margin if is_ratio else -margin) < low and high < margin:
        return "agree"
    return "inconclusive" if low <= int(is_ratio) <= high else "disagree"


@dataclass(frozen=True)
class Published:
    estimate: float
    conf_low: float
    conf_high: float
    confidence: float = 0.95

    def error(self, is_ratio: bool) -> float:
        """On the log scale for a ratio."""
        if is_ratio and self.conf_low <= 0:
            raise SpecificationError("`against` is a ratio here, so its interval must be above 0.")
        width = (
            math.log(self.conf_high / self.conf_low) if is_ratio else self.conf_high - self.conf_low
        )
        return width / 2 / critical_value(self.confidence, math.inf)

    def numbers(self, is_ratio: bool) -> dict[str, Any]:
        error = self.error(is_ratio) * (self.estimate if is_ratio else 1)
        ends = {"conf_low": self.conf_low, "conf_high": self.conf_high}
        return {"estimate": self.estimate, "std_error": error, "se_method": "published", **ends}

    def compared(self, own: Mapping[str, Any], freedom: float, confidence: float) -> dict[str, Any]:
        """A study's estimate against this one, from which it is independent."""
        is_ratio, value, error = own["metric"] in RATIOS, own.get("estimate"), own.get("std_error")
        if value is None:
            return {}
        published = self.error(is_ratio)
        gap = math.log(value / self.estimate) if is_ratio else value - self.estimate
        back = math.exp if is_ratio else float
        if error is None:
            return {"estimate": back(gap)}
        error /= value if is_ratio else 1
        both = math.hypot(error, published)
        freedom = freedom * (both / error) ** 4 if error else math.inf
        reach = critical_value(confidence, freedom) * both
        return {
            "estimate": back(gap),
            "std_error": both * (back(gap) if is_ratio else 1),
            "conf_low": back(gap - reach),
            "conf_high": back(gap + reach),
            "se_method": own["se_method"],
            "p_value": p_value(gap, both, freedom),
        }


def read_published(given: object) -> Published:
    names = ["estimate", "conf_low", "conf_high", "confidence"]
    if isinstance(given, list | tuple) and len(given) == 3:
        given = dict(zip(names, given, strict=False))
    if not isinstance(given, Mapping) or not set(names[:3]) <= set(given) <= set(names):
        raise SpecificationError(
            "`against` takes a published estimate and its 95% interval, as (estimate, low, high); "
            f"or a dict of {listing(names)}."
        )
    found = Published(
        **{
            n: checked_number("against", v, "that is finite", math.isfinite)
            for n, v in given.items()
        }
    )
    if not found.conf_low < found.estimate < found.conf_high or not 0 < found.confidence < 1:
        raise SpecificationError(
            "`against` needs its estimate first, inside its interval, and a confidence in (0, 1)."
        )
    return found
