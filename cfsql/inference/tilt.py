"""An exponential tilt of the outcomes that the source does not see."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from cfsql.builder.compose import apply, bind, both, combine, is_finite, number, only, times
from cfsql.builder.formulas import Formula
from cfsql.builder.nodes import ONE, ZERO, Node
from cfsql.engines.rows import MAX, MIN, SUM
from cfsql.errors import DataError, SpecificationError, count
from cfsql.inference.censoring import Seen
from cfsql.inference.outcomes import Expectations
from cfsql.nuisance.models import GLM, Cells

# Past this difference in the log of the factor, one outcome has all of the tilted mass.
_MOST_LOG_FACTOR = 50


class Function(NamedTuple):
    """A user's q(y)."""

    text: str
    formula: Formula


def _or_zero(y: Node) -> Node:
    return combine("COALESCE(y, 0)", y=y)


@dataclass(eq=False)
class Tilt:
    eta: float
    function: Function | None
    plain: Expectations
    # The weights before the tilt.
    t: Node
    r: Node
    seen: Seen

    def __post_init__(self) -> None:
        self._residual: Node | None = None
        # Whether a continuous outcome's far tail gains much weight.
        self.is_steep = False
        self.in_arm = self.seen.rows.where
        self.o = only(self.in_arm, times(self.t, self.seen.weight))
        self.unseen, self.excess = (combine("a - b", a=own, b=self.o) for own in (self.t, self.r))
        weighting, outcome = self.plain.weighting, self.plain.outcome
        sources = both(weighting.cohort.having(weighting.setting.sources), outcome.is_known)
        if outcome.is_binary:
            self._require(self.plain.family == "binomial", "a logistic model, not a linear one")
            (case, _), (non_case, _) = (self._range(self._q(y), sources) for y in (ONE, ZERO))
            self._require_moderate(case - non_case)
            rise, mu = number(math.expm1(self.eta * (case - non_case))), self.plain.mu
            factor = apply("models/tilt", "binary_factor", rise=rise, y=_or_zero(outcome.node))
            s = apply("models/tilt", "s", rise=rise, mu=mu)
            risk = apply("models/tilt", "risk", rise=rise, mu=mu, s=s)
            self.tilted = replace(self.plain, known=risk)
            error = combine("y - mu", y=_or_zero(outcome.node), mu=mu)
            self._residual = apply("models/tilt", "binary_residual", rise=rise, error=error, s=s)
        else:
            self._require(
                isinstance(self.plain.model.given, GLM | Cells), "a regression or `Cells`"
            )
            q = self._q(outcome.node)
            low, high = self._range(q, sources) if self.function else (outcome.low, outcome.high)
            self._require_moderate(high - low)
            self.is_steep = abs(self.eta) * (high - low) > 1
            values = {"eta": number(self.eta), "q": q, "origin": number((low + high) / 2)}
            factor = only(sources, apply("models/tilt", "factor", **values), ONE)
            s = only(self.in_arm, self.plain.of_factor(factor), ONE)
            self.tilted = replace(self.plain, weight=times(weighting.fitter.c, factor))
        self.k = apply("models/tilt", "k", factor=factor, s=s)

    def _require(self, holds: bool, wanted: str) -> None:
        if not holds:
            raise SpecificationError(f"To `tilt` this outcome, `outcome_model` must be {wanted}.")

    def _q(self, y: Node) -> Node:
        return bind(self.function.formula, {"y": y}) if self.function else y

    def _range(self, q: Node, sources: Node) -> tuple[float, float]:
        if self.function is None:
            return (float(q is ONE),) * 2
        measures = [(MIN, q), (MAX, q), (SUM, only(is_finite(q), ZERO, ONE))]
        ((low, high, bad),) = self.plain.weighting.cohort.rows.aggregate(measures, where=sources)
        if bad:
            raise DataError(
                f"`tilt_function`, `{self.function.text}`, is missing or infinite for the outcome "
                f"of {count(bad, 'row')}. Shift or bound it."
            )
        return low, high

    def _require_moderate(self, spread: float) -> None:
        if abs(self.eta * spread) > _MOST_LOG_FACTOR:
            raise SpecificationError(
                f"A `tilt` of {self.eta:g} is too strong, as q(y) ranges over {abs(spread):,.4g}. "
                f"Keep it within ±{_MOST_LOG_FACTOR / abs(spread):.2g}, or rescale the outcome "
                "with `tilt_function=`."
            )

    def apply(self, name: str, **values: Node) -> Node:
        own = {"o": self.o, "unseen": self.unseen, "excess": self.excess, "k": self.k, "t": self.t}
        return apply("masses/tilted", name, **own, **values)

    def mass(self, file: str, value: Node, plain: Node, tilted: Node) -> Node:
        """Of a value of the outcome, from what is expected of it without the tilt and with it."""
        if file == "om":
            return self.apply(file, mu=plain, tilted=tilted)
        y = _or_zero(value)
        residual = self._residual or apply("models/tilt", "residual", k=self.k, y=y, tilted=tilted)
        return self.apply(file, seen=times(self.o, y), tilted=tilted, residual=residual)

    @cached_property
    def shift(self) -> Node:
        groups = self.plain.weighting.cohort.groups
        return self.apply("shift", tilted=self.tilted.mu, mu=self.plain.mu, grp=groups)
