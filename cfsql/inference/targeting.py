"""The estimators that change the outcome model until its weighted residuals sum to 0.

They do so in each group, and their mean is then the outcome model's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cfsql.builder.compose import add, apply, both, in_part, number, only
from cfsql.builder.nodes import ONE, ZERO, Node
from cfsql.errors import SpecificationError
from cfsql.inference.outcomes import Expectations
from cfsql.nuisance.expansion import MOST_COLUMNS
from cfsql.nuisance.models import GLM
from cfsql.nuisance.moments import Regression
from cfsql.nuisance.tasks import Task

TARGETED = ("tmle", "wreg", "bang_robins")
# How near TMLE lets a prediction come to the bounds of a binary and of a continuous outcome.
_MARGINS = {True: 1e-9, False: 5e-4}


@dataclass
class Targeting:
    expectations: Expectations
    groups: Sequence[int]
    # Each arm's weights.
    r: Callable[[int | None], Node]

    def __post_init__(self) -> None:
        self._weighting, self._arm = self.expectations.weighting, self.expectations.arm
        self._in_groups = [in_part(self._weighting.cohort.groups, group) for group in self.groups]

    def mu(self, estimator: str) -> Node:
        if len(self.groups) > MOST_COLUMNS // 4:
            raise SpecificationError(
                f"`{estimator}` takes at most {MOST_COLUMNS // 4} `by` groups. Use `dr`."
            )
        if estimator == "tmle":
            return self._fluctuated()
        if not isinstance(self.expectations.model.given, GLM):
            raise SpecificationError(
                f"`{estimator}` refits the outcome model, which must then be a regression. Use "
                "`tmle` or `dr` with any other."
            )
        if estimator == "wreg":
            weight = add(self.r(arm) for arm in self._fitted_arms())
            return self.expectations.refitted(weight, self._columns(lambda arm: ONE))
        self.r(self._arm)  # which checks positivity
        return self.expectations.refitted(None, self._columns(self._weighting.inverse_chance))

    def _fitted_arms(self) -> list[int | None]:
        weighting = self._weighting
        if not weighting.fitter.is_pooled(self.expectations.model):
            return [self._arm]
        return [*sorted({a for s in weighting.setting.sources for a in weighting.cohort.arms(s)})]

    def _columns(self, value: Callable[[int | None], Node]) -> tuple[tuple[Node, Node], ...]:
        """A column for each arm in each group: as it is fitted, and under this arm."""
        arms, columns = self._fitted_arms(), []
        for arm in arms:
            for group in self._in_groups:
                own = only(group, value(arm))
                fitted = only(both(group, self._weighting.source(arm).where), value(arm))
                columns.append((fitted if arms[1:] else own, own if arm == self._arm else ZERO))
        return tuple(pair for pair in columns if pair != (ONE, ONE))

    def _fluctuated(self) -> Node:
        weighting, outcome = self._weighting, self.expectations.outcome
        low, high = (0, 1) if outcome.is_binary else (outcome.low, outcome.high)
        bounds = {"low": number(low), "high": number(high if high > low else low + 1)}
        y, mu = (
            apply("models/targeting", "scaled", y=node, **bounds)
            for node in (outcome.node, self.expectations.mu)
        )
        margin = number(_MARGINS[outcome.is_binary])
        offset = apply("models/targeting", "log_odds", mu=mu, margin=margin)
        columns = (ONE, *(only(group, ONE) for group in self._in_groups[1:]))
        source = self.expectations.seen_in(self._arm).rows
        size = weighting.cohort.people(weighting.setting.sources, self._arm).total()
        task = Task("targeted", "the targeting step", y, source, size)
        regression = Regression("binomial", columns, y, self.r(self._arm), source.where, offset)
        fitted = weighting.fitter.fitted(regression, task)
        if not fitted.solution.converged:
            weighting.fitter.require_stable(fitted, [], task)
        return apply("models/targeting", "unscaled", mu=fitted.own, **bounds)
