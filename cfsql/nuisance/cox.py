"""Fits a model of proportional hazards, from running sums over its risk sets."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from cfsql.builder.compose import apply, combine, dot, number, only, reverse, times
from cfsql.builder.nodes import (
    EVERYONE,
    ONE,
    TRUE,
    ZERO,
    Array,
    Column,
    Cumulative,
    Held,
    Key,
    Node,
)
from cfsql.engines.rows import Cross, Rows
from cfsql.nuisance import newton
from cfsql.nuisance.glm import FittedGLM
from cfsql.nuisance.moments import Moments, Passes, Regression, mean_at, pilot_rows

_FILE = "time/cox"
# A column says nothing if risk sets account for all but this share of its sum of squares.
_CONSTANT = 1e-9
# Past this change over a standard deviation of a column, the log hazard would pass its bounds.
_VAST = 16


@dataclass(frozen=True)
class Hazards(Regression):
    """The response is a condition: that the row's time ends in what is modelled.

    The prediction is the relative hazard. Each part of `strata` has a baseline of its own.
    """

    time: Node = ZERO
    strata: Key = EVERYONE

    def at_risk(self, value: Node, column: str = "below") -> Node:
        """A weighted sum over those who leave later, and half of those who leave with the row."""
        mass = only(self.where, times(self.weight, value))
        found: Node = Cumulative(column, mass, reverse(self.time), self.strata, self.where)
        return found

    def so_far(self, step: Node, column: str = "below") -> Node:
        found: Node = Cumulative(column, step, self.time, self.strata, self.where)
        return found

    def values(self, risk: Node) -> dict[str, Node]:
        """The columns of cox.sql."""
        values = {"fitted": self.where, "ends": self.response, "c": self.weight, "risk": risk}
        values["exposed"] = self.at_risk(risk)
        return values | {"baseline": self.so_far(apply(_FILE, "step", **values))}

    def score(self, mu: Node) -> Node:
        """The fit's own slope is in its information, so it is held here."""
        return apply(_FILE, "score", **self.values(Held(mu)))

    def curvature(self, fit: Node, variance: Node) -> Node:
        return times(self.weight, fit, self.values(Held(fit))["baseline"])

    @property
    def reads(self) -> tuple[Node, ...]:
        return (*super().reads, self.time, self.strata)


class CoxPasses(Passes):
    """The intercept has no meaning, and a penalty holds it at 0."""

    family, mean_response = "cox", 0.0

    def __init__(self, rows: Rows, hazards: Hazards, size: float) -> None:
        self._rows, self._hazards, self._size = rows, hazards, size
        ends = only(hazards.response, hazards.weight)
        _, (sums,) = rows.cross([Cross(hazards.columns, (hazards.weight, ends), ONE)])
        self.total_weight = sums[0, 0, 1]
        self.centre = np.r_[0, sums[0, 1:, 0] / sums[0, 0, 0]]
        self._ending_share = sums[0, 0, 1] / sums[0, 0, 0]

    def _values(self, coefficients: Array) -> dict[str, Node]:
        shifted = np.r_[-self.centre @ coefficients, coefficients[1:]]
        return self._hazards.values(mean_at("poisson", dot(self._hazards.columns, shifted)))

    def _sums(self, crosses: list[Cross], where: Node = TRUE) -> list[Array]:
        return [own.sum(axis=0) for own in self._rows.cross(crosses, where=where)[1]]

    def __call__(self, coefficients: Array) -> Moments:
        hazards, values = self._hazards, self._values(coefficients)
        pairs = zip(hazards.columns[1:], self.centre[1:], strict=True)
        x = tuple(combine("x - centre", x=column, centre=number(mean)) for column, mean in pairs)
        means = tuple(
            apply(
                _FILE, "mean_at_risk", total=hazards.at_risk(times(own, values["risk"])), **values
            )
            for own in x
        )
        at_ends = [
            Cross((ONE,), (ONE,), apply(_FILE, "loss", **values)),
            Cross(means, means, hazards.weight),
        ]
        everywhere = [
            Cross(x, (ONE,), apply(_FILE, "score", **values)),
            Cross(x, x, times(hazards.weight, values["risk"], values["baseline"])),
        ]
        with self._rows.passing():
            loss, between = self._sums(at_ends, hazards.response)
            gradient, squares = self._sums(everywhere)
        floor = _CONSTANT * (np.diag(squares) + 1e-12 * self.total_weight * self.centre[1:] ** 2)
        varies = np.diag(squares - between) > floor
        information = np.diag(np.full(len(self.centre), self.total_weight))
        information[1:, 1:] = (squares - between) * np.outer(varies, varies)
        # The loss as it would be with weights whose mean is 1, where 0 is a perfect fit.
        mean_weight = self.total_weight / self._ending_share / self._size
        scaled = loss.item() - self.total_weight * np.log(mean_weight)
        return Moments(scaled, np.r_[0, gradient[:, 0] * varies], information)

    def gradient(self, coefficients: Array) -> Array:
        score = apply(_FILE, "score", **self._values(coefficients))
        with self._rows.passing():
            (sums,) = self._sums([Cross(self._hazards.columns, (ONE,), score)])
        gradient: Array = np.r_[0, sums[1:, 0]]
        return gradient

    @contextmanager
    def pilot(self) -> Iterator[Passes | None]:
        hazards, share = self._hazards, pilot_rows(self._hazards) / self._size
        if self._size < self._rows.engine.rows_for_pilot or share > 0.25:
            yield None
            return
        ending, staying = (
            number(min(share / own, 1))
            for own in (self._ending_share, 1 + 1e-9 - self._ending_share)
        )
        rate = only(hazards.response, ending, staying)
        weighted = replace(hazards, weight=combine("c / rate", c=hazards.weight, rate=rate))
        pilot = copy(self)
        with _apart(self._rows, weighted, rate) as (pilot._rows, pilot._hazards):
            yield pilot


@contextmanager
def _apart(rows: Rows, hazards: Hazards, rate: Node = ONE) -> Iterator[tuple[Rows, Hazards]]:
    """The model's own rows and columns, or a share of the rows, in a table of their own."""
    read = [hazards.time, hazards.weight, only(hazards.response, ONE), *hazards.columns[1:]]
    nodes = {f"c{at}": node for at, node in enumerate([*read, *hazards.strata.codes])}
    time, weight, ends, *rest = map(Column, nodes)
    columns, codes = rest[: len(read) - 3], rest[len(read) - 3 :]
    with rows.apart(nodes, hazards.where, rate) as own:
        response, strata = combine("x > 0", x=ends), Key(tuple(codes), hazards.strata.parts)
        yield (
            own,
            Hazards("poisson", (ONE, *columns), response, weight, TRUE, time=time, strata=strata),
        )


def fit(rows: Rows, hazards: Regression, size: float, name: str, description: str) -> FittedGLM:
    assert isinstance(hazards, Hazards)
    with _apart(rows, hazards) as (own, narrow):
        passes = CoxPasses(own, narrow, size)
        solution = newton.solve(passes)
    solution.converged &= bool(np.abs(solution.coefficients * solution.spreads).max() < _VAST)
    return FittedGLM(hazards, solution, passes.centre, name, description)
