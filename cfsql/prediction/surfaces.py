"""The forms that a fitted model takes. A model of an effect has two sides, and subtracts them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfsql.builder.compose import add, apply, both, combine, number, only, times
from cfsql.builder.nodes import Array, Node
from cfsql.data.units import Scorer
from cfsql.nuisance import scoring
from cfsql.nuisance.expansion import INTERCEPT
from cfsql.prediction.encoding import Frozen

# Gives a matrix of nodes x rows, for the rows that are being predicted.
Values = Callable[[Sequence[Node]], Array]


class Surface(ABC):
    @abstractmethod
    def inputs(self, rows: Frozen) -> list[Node]:
        """The prediction itself or, if there is a `scorer`, what that reads."""

    @property
    def scorer(self) -> Scorer | None:
        return None

    def requirements(self, rows: Frozen) -> list[tuple[Node, str]]:
        """What a row must meet beside having seen levels, and what is wrong with it if not."""
        return []

    def errors(self, rows: Frozen, values: Values) -> tuple[Array, Array | float] | None:
        """Standard errors, and the critical values that make intervals of them."""
        return None


def _linear(columns: Sequence[Node], coefficients: Array) -> Node:
    """Term by term, as every dialect of SQL can have it."""
    return add(times(number(b), x) for b, x in zip(coefficients, columns, strict=True))


def _difference(sides: Sequence[Node]) -> Node:
    first, *others = sides
    if not others:
        return first
    return apply("metrics/contrasts", "difference", estimate=first, baseline=others[0])


@dataclass
class Linear(Surface):
    """A linear or logistic regression."""

    family: str
    coefficients: Array  # sides x columns
    covariance: Array | None
    critical: float
    # Sums of the columns that were 0 on every fitted row: the term, the loadings and a tolerance.
    aliases: list[tuple[str, Array, float]]

    def _columns(self, rows: Frozen) -> list[Node]:
        return [r.node for r in (INTERCEPT, *rows.regressors(rows.encoding.terms))]

    def _sides(self, columns: Sequence[Node]) -> list[Node]:
        etas = [_linear(columns, own) for own in self.coefficients]
        bounded = [apply("models/bounded", "clamped", eta=eta) for eta in etas]
        return [
            apply(f"models/{self.family}", "mean", eta=eta, bounded=own)
            for eta, own in zip(etas, bounded, strict=True)
        ]

    def inputs(self, rows: Frozen) -> list[Node]:
        return [_difference(self._sides(self._columns(rows)))]

    def requirements(self, rows: Frozen) -> list[tuple[Node, str]]:
        columns = self._columns(rows)
        return [
            (
                combine("ABS(gap) <= most", gap=_linear(columns, loadings), most=number(most)),
                f"a value of `{term}` that the training rows say nothing of",
            )
            for term, loadings, most in self.aliases
        ]

    def errors(self, rows: Frozen, values: Values) -> tuple[Array, Array | float] | None:
        if self.covariance is None:
            return None
        gradient = self.gradient(rows, values)
        variance = ((self.covariance @ gradient) * gradient).sum(axis=0)
        return np.sqrt(np.maximum(variance, 0)), self.critical

    def gradient(self, rows: Frozen, values: Values) -> Array:
        """The slopes of the predictions, as coefficients x rows."""
        columns = self._columns(rows)
        slopes = [apply(f"models/{self.family}", "variance", mu=mu) for mu in self._sides(columns)]
        x = values(columns)
        return np.concatenate([x * s * (-1) ** at for at, s in enumerate(values(slopes))])


@dataclass
class Table(Surface):
    """An estimate for each combination of levels."""

    cells: list[tuple[Any, ...]]
    estimates: Array
    std_errors: Array
    criticals: Array

    def _pick(self, rows: Frozen, values: Array) -> Node:
        parts = list(rows.encoding.codings)
        inside = [
            both(*[rows.has_level(p, (level,)) for p, level in zip(parts, cell, strict=True)])
            for cell in self.cells
        ]
        return add(only(own, number(value)) for own, value in zip(inside, values, strict=True))

    def inputs(self, rows: Frozen) -> list[Node]:
        return [self._pick(rows, self.estimates)]

    def requirements(self, rows: Frozen) -> list[tuple[Node, str]]:
        sizes = [len(coding.levels or ()) for coding in rows.encoding.codings.values()]
        if len(self.cells) == np.prod(sizes, dtype=float):
            return []
        is_seen = combine("cells > 0", cells=self._pick(rows, np.ones(len(self.cells))))
        return [(is_seen, "a combination of levels that the model was not fitted on")]

    def errors(self, rows: Frozen, values: Values) -> tuple[Array, Array | float] | None:
        (position,) = values([self._pick(rows, np.arange(len(self.cells), dtype=float))]).astype(
            int
        )
        return self.std_errors[position], self.criticals[position]


@dataclass
class Grid(Surface):
    """An estimate at each point of a grid. A factor's axis is the positions of its levels."""

    axes: list[Array]
    estimates: Array  # sides x points
    std_errors: Array | None
    critical: float
    is_risk: bool

    def inputs(self, rows: Frozen) -> list[Node]:
        return [
            rows.value(part) if coding.levels is None else rows.position(part)
            for part, coding in rows.encoding.codings.items()
        ]

    @property
    def scorer(self) -> Scorer:
        return scoring.Interpolator(self.axes, self.estimates, self.is_risk)

    def errors(self, rows: Frozen, values: Values) -> tuple[Array, Array | float] | None:
        if self.std_errors is None:
            return None
        logs = np.log(np.maximum(self.std_errors, 1e-300))[None]
        found = scoring.Interpolator(self.axes, logs, False)(values(self.inputs(rows)))
        return np.exp(found), self.critical


@dataclass
class BlackBox(Surface):
    """A scikit-learn estimator for each side."""

    fitted: scoring.Scorer

    def inputs(self, rows: Frozen) -> list[Node]:
        return rows.features(rows.encoding.terms, self.fitted.layout.by_name)[0]

    @property
    def scorer(self) -> Scorer:
        return self.fitted
