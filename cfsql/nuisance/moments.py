"""One pass over a regression's rows: its loss, gradient and information at some coefficients."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from cfsql.builder.compose import add, apply, combine, dot, number, only, times
from cfsql.builder.formulas import formula
from cfsql.builder.nodes import ONE, TRUE, ZERO, Array, Column, Dummy, Matrix, Named, Node
from cfsql.builder.vectors import Function
from cfsql.engines.local import LocalRows
from cfsql.engines.rows import Cross, Rows
from cfsql.engines.threads import in_parallel

# A subsample of this many cases and as many non-cases gives the start, if the rows are far more.
_PILOT_ROWS = 25_000
_PILOT_ROWS_PER_COLUMN = 100
# Without that, the subsample only centres the columns.
_CENTRING_ROWS = 4_000


@dataclass(frozen=True)
class Regression:
    """What is fitted. The first column is the intercept."""

    family: str
    columns: tuple[Node, ...]
    response: Node
    weight: Node
    where: Node
    offset: Node = ZERO
    # The mass of cases, where it is not just the weight times the response.
    mass: Node | None = None

    def score(self, mu: Node) -> Node:
        """What the fit makes sum to 0 against every column."""
        values = {"fitted": self.where, "c": self.weight, "mu": mu}
        if self.mass is None:
            return apply("models/score", "score", y=self.response, **values)
        return apply("models/pseudo_outcome", "score", m1=self.mass, **values)

    def curvature(self, fit: Node, variance: Node) -> Node:
        """What a row adds to the information, less the columns."""
        return times(self.weight, variance)

    @property
    def reads(self) -> tuple[Node, ...]:
        """What the fit depends on, beside its columns and its offset."""
        return (self.mass or self.response, self.weight, self.where)


def on_masses(
    family: str, columns: Sequence[Node], m1: Node, total: Node, where: Node, offset: Node = ZERO
) -> Regression:
    """The regression in a pseudo-population, whose rows each have `m1` of `total` as cases."""
    response = apply("models/pseudo_outcome", "y", m1=m1, c=total)
    return Regression(family, tuple(columns), response, total, where, offset, m1)


class Moments(NamedTuple):
    loss: float
    gradient: Array
    information: Array


def pilot_rows(regression: Regression) -> int:
    return max(_PILOT_ROWS, _PILOT_ROWS_PER_COLUMN * len(regression.columns))


def _link_values(eta: Node) -> dict[str, Node]:
    return {"eta": eta, "bounded": apply("models/bounded", "bounded", eta=eta)}


def mean_at(family: str, eta: Node) -> Node:
    return apply(f"models/{family}", "mean", **_link_values(eta))


def predicted(family: str, columns: Sequence[Node], coefficients: Array, offset: Node) -> Node:
    eta = add([dot(columns, coefficients), offset])
    return mean_at(family, Named(eta, "eta", "A linear predictor, with its fitted coefficients."))


def uncentred(centre: Array) -> Array:
    """The matrix that turns coefficients of centred columns into those of the columns."""
    matrix = np.eye(len(centre))
    matrix[0] -= centre
    return matrix


class Passes(ABC):
    """Passes over the columns less `centre`, which keeps the sums well conditioned."""

    family: str
    centre: Array
    total_weight: float
    mean_response: float
    # What centring the offset has added to the intercept.
    shift = 0.0

    @abstractmethod
    def __call__(self, coefficients: Array) -> Moments: ...

    @abstractmethod
    def gradient(self, coefficients: Array) -> Array:
        """The gradient alone, which costs far less."""

    @abstractmethod
    def pilot(self) -> AbstractContextManager[Passes | None]:
        """The same over a subsample, where that gives a much cheaper start."""


def passes(rows: Rows, regression: Regression, size: float) -> Passes:
    """`size` is about the number of rows."""
    kind = ArrayPasses if isinstance(rows, LocalRows) else SqlPasses
    if regression.offset is ZERO and regression.mass is None:
        return kind(rows, regression, size)  # type: ignore[arg-type]
    offsets = () if regression.offset is ZERO else (regression.offset,)
    wider = replace(regression, columns=regression.columns + offsets, offset=ZERO, mass=None)
    rest = np.zeros(len(regression.columns))
    if regression.mass is not None:
        unweighted = apply("models/pseudo_outcome", "rest", m1=regression.mass, c=regression.weight)
        _, (sums,) = rows.cross([Cross(regression.columns, (ONE,), unweighted)], (), wider.where)
        rest = sums[0, :, 0]
    return Adjusted(kind(rows, wider, size), rest)  # type: ignore[arg-type]


class Adjusted(Passes):
    """Passes with an offset, as a last column whose coefficient is 1, and with masses on rows of
    no weight. Those masses add the same sums, `rest`, to every gradient."""

    def __init__(self, inner: Passes, rest: Array) -> None:
        self._inner, self._size = inner, len(rest)
        self.family, self.centre = inner.family, inner.centre[: self._size]
        self.total_weight = inner.total_weight
        self.mean_response = inner.mean_response + rest[0] / inner.total_weight
        self.shift = inner.centre[self._size :].sum()
        self._fixed = np.ones(len(inner.centre) - self._size)
        self._rest = uncentred(self.centre).T @ rest

    def __call__(self, coefficients: Array) -> Moments:
        loss, gradient, information = self._inner(np.r_[coefficients, self._fixed])
        own = slice(self._size)
        loss -= float(self._rest @ coefficients)
        return Moments(loss, gradient[own] + self._rest, information[own, own])

    def gradient(self, coefficients: Array) -> Array:
        return self._inner.gradient(np.r_[coefficients, self._fixed])[: self._size] + self._rest

    @contextmanager
    def pilot(self) -> Iterator[Passes | None]:
        with self._inner.pilot() as inner:
            pilot = copy(self)
            pilot._inner = inner or self._inner
            yield inner and pilot


class SqlPasses(Passes):
    """Each pass is a query, from which only sums come back."""

    def __init__(self, rows: Rows, regression: Regression, size: float) -> None:
        self._rows, self._regression, self._size = rows, regression, size
        self.family = regression.family
        columns = (*regression.columns, regression.response)
        _, (sums,) = rows.cross([Cross(columns, (ONE,), regression.weight)], where=regression.where)
        self.total_weight = sums[0, 0, 0]
        *centre, self.mean_response = sums[0, :, 0] / self.total_weight
        # A dummy is left as it is, which keeps most of its products at 0.
        pairs = zip(regression.columns, centre, strict=True)
        self.centre = np.array(
            [0 if c is ONE or isinstance(c, Dummy) else mean for c, mean in pairs]
        )

    @contextmanager
    def pilot(self) -> Iterator[Passes | None]:
        fit, engine, wanted = self._regression, self._rows.engine, pilot_rows(self._regression)
        if self.family != "binomial" or self._size < max(engine.rows_for_pilot, 4 * wanted):
            yield None
            return
        shares = np.array([self.mean_response, 1 - self.mean_response])
        cases, others = map(number, wanted / np.maximum(shares * self._size, wanted))
        rate = only(combine("y > 0.5", y=fit.response), cases, others)
        weight = combine("c / rate", c=fit.weight, rate=rate)
        columns = {
            f"x{at}": node for at, node in enumerate([fit.response, weight, *fit.columns[1:]])
        }
        y, c, *x = map(Column, columns)
        pilot = copy(self)
        pilot._regression = Regression(self.family, (ONE, *x), y, c, TRUE)
        with self._rows.apart(columns, fit.where, rate) as pilot._rows:
            yield pilot

    def _crosses(self, coefficients: Array) -> list[Cross]:
        fit, file = self._regression, f"models/{self.family}"
        pairs = zip(fit.columns, self.centre, strict=True)
        x = tuple(combine("x - centre", x=column, centre=number(mean)) for column, mean in pairs)
        values = _link_values(dot(x, coefficients)) | {"y": fit.response, "c": fit.weight}
        values["mu"] = apply(file, "mean", **values)
        return [
            Cross(x, (ONE,), apply("models/score", "score", fitted=TRUE, **values)),
            Cross((ONE,), (ONE,), times(fit.weight, apply(file, "loss", **values))),
            Cross(x, x, times(fit.weight, apply(file, "variance", **values))),
        ]

    def __call__(self, coefficients: Array) -> Moments:
        _, sums = self._rows.cross(self._crosses(coefficients), where=self._regression.where)
        gradient, loss, information = sums
        return Moments(loss.item(), gradient[0, :, 0], information[0])

    def gradient(self, coefficients: Array) -> Array:
        _, sums = self._rows.cross(self._crosses(coefficients)[:1], where=self._regression.where)
        return sums[0][0, :, 0]


class ArrayPasses(Passes):
    """Each pass is NumPy over batches of rows, with the formulas of `sql/models`."""

    def __init__(self, rows: LocalRows, regression: Regression, size: float) -> None:
        self.family = regression.family
        nodes = [Matrix(regression.columns), regression.response, regression.weight]
        self._replay = rows.replayable(nodes, regression.where)
        self._has_pilot = pilot_rows(regression) < size / 4 and self.family == "binomial"
        share = (pilot_rows(regression) if self._has_pilot else _CENTRING_ROWS) / size

        def survey(batch: list[Array]) -> tuple[float, float, list[Array]]:
            x, y, c = batch
            return c.sum(), np.dot(c, y), _case_control(x, y, c, min(share, 1))

        weights, responses, samples = zip(*self._replay(survey), strict=True)
        self.total_weight = sum(weights)
        self.mean_response = sum(responses) / self.total_weight
        halves = [samples[0::2], samples[1::2]]
        self._sample = [[*map(np.hstack, zip(*own, strict=True))] for own in halves if own]
        sums = sum(x.sum(axis=1) for x, _, _ in self._sample)
        self.centre = np.r_[0, sums[1:] / sum(len(y) for _, y, _ in self._sample)]  # type: ignore[index]

    @contextmanager
    def pilot(self) -> Iterator[Passes | None]:
        pilot = copy(self)
        pilot._replay = partial(in_parallel, items=self._sample)
        yield pilot if self._has_pilot else None

    def _formula(self, name: str) -> Function:
        return formula(f"models/{self.family}", name).function

    def _predict(self, eta: Array) -> dict[str, Array]:
        values = {
            "eta": eta,
            "bounded": formula("models/bounded", "bounded").function({"eta": eta}),
        }
        return values | {"mu": self._formula("mean")(values)}

    def __call__(self, coefficients: Array) -> Moments:
        @np.errstate(all="ignore")
        def moments(batch: list[Array]) -> Moments:
            x, y, c = batch
            x = x - self.centre[:, None]
            values = self._predict(np.dot(coefficients, x)) | {"y": y}
            gradient = np.dot(x, c * (y - values["mu"]))
            x *= np.sqrt(c * self._formula("variance")(values))
            return Moments(np.dot(c, self._formula("loss")(values)), gradient, np.dot(x, x.T))

        batches: Iterator[Moments] = self._replay(moments)
        return reduce(lambda a, b: Moments(*map(operator.add, a, b)), batches)

    def gradient(self, coefficients: Array) -> Array:
        uncentre = uncentred(self.centre)

        @np.errstate(all="ignore")
        def sums(batch: list[Array]) -> Any:
            x, y, c = batch
            return np.dot(x, c * (y - self._predict(np.dot(uncentre @ coefficients, x))["mu"]))

        gradient: Array = np.sum(list(self._replay(sums)), axis=0)
        return uncentre.T @ gradient


def _case_control(x: Array, y: Array, c: Array, share: float) -> list[Array]:
    """A reweighted share of the rows, with as many cases as non-cases if there are that many."""
    classes = [np.flatnonzero(y > 0.5), np.flatnonzero(y <= 0.5)]
    picks = [rows[:: int(len(rows) / max(share * len(y), 8)) + 1] for rows in classes]
    inflation = [len(rows) / max(len(some), 1) for rows, some in zip(classes, picks, strict=True)]
    rows = np.concatenate(picks)
    return [
        x.take(rows, axis=1),
        y[rows],
        c[rows] * np.repeat(inflation, [len(some) for some in picks]),
    ]
