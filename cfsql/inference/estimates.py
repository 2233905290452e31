"""From formulas of totals to estimates with standard errors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cfsql import progress
from cfsql.builder.nodes import Array, Node, add, apply, number, times
from cfsql.builder.slopes import compute, slopes_of
from cfsql.data.cohort import Cohort
from cfsql.inference.influence import Influence
from cfsql.inference.intervals import AT_BOUND, Scale
from cfsql.inference.variance import design_covariance, design_variance


@dataclass(frozen=True)
class Estimand:
    node: Node
    scale: Scale = "linear"
    # The estimands that this one contrasts. Their influence values then give its own.
    sides: tuple["Estimand", ...] = ()
    # It is defined only where each of these shares is above 0.
    shares: tuple[Node, ...] = ()

    @property
    def all_shares(self) -> list[Node]:
        return [*self.shares, *(share for side in self.sides for share in side.all_shares)]

    @property
    def bases(self) -> list[Node]:
        return [node for side in self.sides for node in side.bases] or [self.node]


def difference(first: Estimand, second: Estimand) -> Estimand:
    node = apply("metrics/contrasts", "difference", estimate=first.node, baseline=second.node)
    return Estimand(node, "linear", (first, second))


class Estimate(NamedTuple):
    """NaN where there is no value."""

    value: float
    error: float
    degrees_of_freedom: float
    effective_units: float


class Estimation:
    """Some estimands, in some of a cohort's groups."""

    def __init__(
        self,
        cohort: Cohort,
        estimands: Sequence[Estimand],
        groups: Sequence[int],
        others: Iterable[Node] = (),
    ) -> None:
        self.cohort, self.estimands, self.groups = cohort, list(dict.fromkeys(estimands)), groups
        shares = [share for estimand in estimands for share in estimand.all_shares]
        bases = [node for estimand in self.estimands for node in estimand.bases]
        progress.step("summing the masses")
        self._influence = Influence(cohort.rows, list(dict.fromkeys(bases)), [*others, *shares])
        self.values = {estimand: self._value(estimand) for estimand in self.estimands}
        self._influences: dict[Estimand, dict[int, Node]] = {}

    def _value(self, estimand: Estimand) -> Array:
        rows = self.cohort.rows
        values = np.broadcast_to(rows.value(estimand.node), len(self.cohort.groups.parts)).copy()
        values[~np.isfinite(values)] = np.nan
        for share in estimand.all_shares:
            values[~(rows.value(share) > AT_BOUND)] = np.nan
        return values

    def influence_values(self, estimand: Estimand) -> dict[int, Node]:
        """For each group in which the estimand is defined."""
        if estimand not in self._influences:
            values = self._value(estimand)
            groups = [group for group in self.groups if np.isfinite(values[group])]
            if estimand.sides:
                found = self._of_contrast(estimand, groups)
            else:
                found = self._influence.values(estimand.node, groups)
            self._influences[estimand] = dict(zip(groups, found, strict=True))
        return self._influences[estimand]

    def _of_contrast(self, estimand: Estimand, groups: list[int]) -> list[Node]:
        sides = {side.node: side for side in estimand.sides}
        slopes = slopes_of(estimand.node, sides)
        values = {node: self._value(side) for node, side in sides.items()}
        shape = len(self.cohort.groups.parts)
        terms = [
            (np.broadcast_to(compute(slope, values), shape), self.influence_values(sides[node]))
            for node, slope in slopes.items()
        ]
        return [add(times(number(slope[g]), z[g]) for slope, z in terms) for g in groups]

    def covariance(self, estimands: Sequence[Estimand], group: int) -> Array:
        return design_covariance(self.cohort, [self.influence_values(e)[group] for e in estimands])

    def estimates(
        self, estimands: Sequence[Estimand], freedom: dict[int, float]
    ) -> dict[tuple[Estimand, int], Estimate]:
        progress.step("computing standard errors")
        # Group by group, so that a contrast shares a query with its sides.
        influences = {
            (estimand, group): z
            for group in self.groups
            for estimand in estimands
            if (z := self.influence_values(estimand).get(group)) is not None
        }
        spread = design_variance(self.cohort, list(influences.values()), freedom)
        found = {
            (estimand, group): Estimate(values[group], np.nan, np.inf, np.inf)
            for estimand, values in self.values.items()
            for group in self.groups
        }
        for (estimand, group), variance, *sizes in zip(influences, *spread, strict=True):
            found[estimand, group] = Estimate(self.values[estimand][group], variance**0.5, *sizes)
        return found
