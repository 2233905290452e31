"""From formulas of totals to estimates with standard errors."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cfsql import progress
from cfsql.builder.compose import add, apply, number, times
from cfsql.builder.nodes import Array, Node
from cfsql.builder.slopes import compute, slopes_of
from cfsql.data.cohort import Cohort
from cfsql.engines.rows import MOST_OUTPUTS
from cfsql.inference.influence import Influence
from cfsql.inference.intervals import AT_BOUND, Scale
from cfsql.inference.variance import design_covariance, design_variance

# Under censoring, the error of each estimate takes several columns of running sums.
_MOST_SORTED = 16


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
        self._influences: dict[tuple[Node, int], Node] = {}

    def _value(self, estimand: Estimand) -> Array:
        rows = self.cohort.rows
        values = np.broadcast_to(rows.value(estimand.node), len(self.cohort.groups.parts)).copy()
        values[~np.isfinite(values)] = np.nan
        for share in estimand.all_shares:
            values[~(rows.value(share) > AT_BOUND)] = np.nan
        return values

    def is_defined(self, estimand: Estimand, group: int) -> bool:
        if estimand not in self.values:
            self.values[estimand] = self._value(estimand)
        return bool(np.isfinite(self.values[estimand][group]))

    def influence_values(self, wanted: Sequence[tuple[Estimand, int]]) -> list[Node]:
        """Of some estimands, each in a group in which it is defined."""
        bases = [(node, group) for estimand, group in wanted for node in estimand.bases]
        new = [own for own in dict.fromkeys(bases) if own not in self._influences]
        self._influences |= zip(new, self._influence.values(new), strict=True)
        return [self._combined(*own) for own in wanted]

    def _combined(self, estimand: Estimand, group: int) -> Node:
        if not estimand.sides:
            return self._influences[estimand.node, group]
        sides = {side.node: side for side in estimand.sides}
        values = {n: self.values[s][[group]] for n, s in sides.items() if self.is_defined(s, group)}
        return add(
            times(number(compute(slope, values)[0]), self._combined(sides[node], group))
            for node, slope in slopes_of(estimand.node, sides).items()
        )

    def covariance(self, estimands: Sequence[Estimand], group: int) -> Array:
        values = self.influence_values([(estimand, group) for estimand in estimands])
        return design_covariance(self.cohort, values)

    def estimates(
        self, estimands: Sequence[Estimand], freedom: dict[int, float], counts_units: bool = True
    ) -> dict[tuple[Estimand, int], Estimate]:
        progress.step("computing standard errors")
        # Group by group, so that a contrast shares a query with its sides.
        wanted = [(e, g) for g in self.groups for e in estimands if self.is_defined(e, g)]
        found = {
            (estimand, group): Estimate(own[group], np.nan, np.inf, np.inf)
            for estimand, own in self.values.items()
            for group in self.groups
        }
        size = _MOST_SORTED if self._influence.has_running_sums else MOST_OUTPUTS
        for start in range(0, len(wanted), size):
            some = wanted[start : start + size]
            with self.cohort.rows.passing() if wanted[size:] else nullcontext():
                values = self.influence_values(some)
                spread = design_variance(self.cohort, values, freedom, counts_units)
            for key, variance, *sizes in zip(some, *spread, strict=True):
                found[key] = Estimate(found[key].value, variance**0.5, *sizes)
        return found
