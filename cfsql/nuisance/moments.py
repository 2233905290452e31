"""One pass over a regression's rows: its loss, gradient and information at some coefficients."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from cfsql.builder.formulas import formula
from cfsql.builder.nodes import ONE, TRUE, Array, Named, Node, apply, dot, times
from cfsql.engines.base import LocalArrays
from cfsql.engines.rows import Cross, Rows

_BATCH_VALUES = 2**18  # small enough to stay in the processor's cache
_PILOT_ROWS = 12_000
_PILOT_ROWS_PER_COLUMN = 100

T = TypeVar("T")


@dataclass(frozen=True)
class Regression:
    """What is fitted. The first column is the intercept."""

    family: str
    columns: tuple[Node, ...]
    response: Node
    weight: Node
    where: Node


class Moments(NamedTuple):
    loss: float
    gradient: Array
    information: Array


def link_values(eta: Node) -> dict[str, Node]:
    return {"eta": eta, "bounded": apply("models/bounded", "bounded", eta=eta)}


def predicted(family: str, columns: Sequence[Node], coefficients: Array) -> Node:
    eta = Named(dot(columns, coefficients), "eta")
    return apply(f"models/{family}", "mean", **link_values(eta))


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

    @abstractmethod
    def __call__(self, coefficients: Array) -> Moments: ...

    def pilot(self) -> Passes | None:
        """The same over a subsample, where that gives a much cheaper start."""
        return None


def passes(rows: Rows, regression: Regression, size: float) -> Passes:
    """`size` is about the number of rows."""
    local = rows.engine.in_process()
    return SqlPasses(rows, regression) if local is None else stream(rows, local, regression, size)


class SqlPasses(Passes):
    """Each pass is a query, from which only sums come back."""

    def __init__(self, rows: Rows, regression: Regression) -> None:
        self._rows, self._regression = rows, regression
        self.family = regression.family
        columns = (*regression.columns, regression.response)
        _, (sums,) = rows.cross([Cross(columns, (ONE,), regression.weight)], where=regression.where)
        self.total_weight = sums[0, 0, 0]
        *centre, self.mean_response = sums[0, :, 0] / self.total_weight
        self.centre = np.array([0, *centre[1:]])
        self._centred = tuple(
            dot([column, ONE], np.array([1, -mean]))
            for column, mean in zip(regression.columns, self.centre, strict=True)
        )

    def __call__(self, coefficients: Array) -> Moments:
        fit, file = self._regression, f"models/{self.family}"
        eta = dot(fit.columns, uncentred(self.centre) @ coefficients)
        values = link_values(eta) | {"y": fit.response, "c": fit.weight}
        values["mu"] = apply(file, "mean", **values)
        crosses = [
            Cross((ONE,), (ONE,), times(fit.weight, apply(file, "loss", **values))),
            Cross(self._centred, (ONE,), apply("models/score", "score", fitted=TRUE, **values)),
            Cross(
                self._centred, self._centred, times(fit.weight, apply(file, "variance", **values))
            ),
        ]
        _, (loss, gradient, information) = self._rows.cross(crosses, where=fit.where)
        return Moments(loss.item(), gradient[0, :, 0], information[0])


class Batch(NamedTuple):
    x: Array  # columns x rows
    y: Array
    c: Array | None  # None if every weight is 1


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def _in_parallel(function: Callable[[Batch], T], batches: Iterable[Batch]) -> list[T]:
    if not isinstance(batches, list) or len(batches) < 4:
        return list(map(function, batches))
    # BLAS gains little from threads on such narrow matrices; whole batches in parallel do better.
    with _blas().limit(limits=1), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return list(pool.map(function, batches))


class ArrayPasses(Passes):
    """Each pass is NumPy over batches, with the formulas of `sql/models`."""

    def __init__(self, family: str, centre: Array, batches: Callable[[], Iterable[Batch]]) -> None:
        self.family, self.centre, self._batches = family, centre, batches
        self.sample: Batch | None = None

    def __call__(self, coefficients: Array) -> Moments:
        file = f"models/{self.family}"
        mean, variance, loss = (
            formula(file, name).function for name in ("mean", "variance", "loss")
        )
        bound = formula("models/bounded", "bounded").function

        def moments(batch: Batch) -> Moments:
            x, y, c = batch
            with np.errstate(all="ignore"):
                values = {"eta": np.dot(coefficients, x), "y": y}
                values["bounded"] = bound(values)
                values["mu"] = mean(values)
                rows = [loss(values), y - values["mu"], variance(values)]
                losses, scores, weights = rows if c is None else [c * row for row in rows]
                scaled = x * np.sqrt(weights)
                return Moments(losses.sum(), np.dot(x, scores), np.dot(scaled, scaled.T))

        found = _in_parallel(moments, self._batches())
        return Moments(*map(sum, zip(*found, strict=True)))

    def pilot(self) -> Passes | None:
        if self.sample is None:
            return None
        sample = self.sample
        pilot = ArrayPasses(self.family, self.centre, lambda: [sample])
        pilot.total_weight, pilot.mean_response = self.total_weight, self.mean_response
        return pilot


def stream(rows: Rows, local: LocalArrays, regression: Regression, size: float) -> ArrayPasses:
    """Read the rows once, and keep them if they fit in memory. If not, each pass reads again."""
    columns = {f"x{at}": node for at, node in enumerate(regression.columns[1:])}
    columns |= {"y": regression.response} | (
        {} if regression.weight is ONE else {"c": regression.weight}
    )
    query = rows.select(columns, regression.where)
    width = len(regression.columns)
    centre = np.full(width, np.nan)

    def read() -> Iterator[Batch]:
        for arrays in local.batches(query, max(_BATCH_VALUES // width, 2048)):
            if np.isnan(centre[0]):
                centre[:] = [0, *(array.mean() for array in arrays[: width - 1])]
            x = np.empty((width, len(arrays[0])))
            x[0] = 1
            for at in range(1, width):
                np.subtract(arrays[at - 1], centre[at], out=x[at])
            yield Batch(
                x, arrays[width - 1].copy(), arrays[width].copy() if "c" in columns else None
            )

    share = max(_PILOT_ROWS, _PILOT_ROWS_PER_COLUMN * width) / size
    piloted = regression.family == "binomial" and share < 0.2
    room = np.inf if size * width < _BATCH_VALUES else local.spare_bytes()
    kept, samples, sums = [], [], np.zeros(2)
    for batch in read():
        y, c = batch.y, batch.c
        sums += (len(y), y.sum()) if c is None else (c.sum(), (c * y).sum())
        room -= batch.x.nbytes + 2 * y.nbytes
        kept.append(batch)
        if room < 0:
            kept.clear()
        if piloted:
            samples.append(_case_control(batch, share))
    found = ArrayPasses(regression.family, centre, read if room < 0 else lambda: kept)
    found.total_weight, found.mean_response = sums[0], sums[1] / sums[0]
    if piloted:
        found.sample = Batch(*(np.concatenate(p, axis=-1) for p in zip(*samples, strict=True)))
    return found


def _case_control(batch: Batch, share: float) -> Batch:
    """A weighted subsample that keeps as many cases as non-cases, if there are that many."""
    quota = max(share * len(batch.y), 8)
    classes = [np.flatnonzero(batch.y > 0.5), np.flatnonzero(batch.y <= 0.5)]
    picks = [rows[:: int(len(rows) / quota) + 1] for rows in classes]
    inflation = [
        len(rows) / max(len(picked), 1) for rows, picked in zip(classes, picks, strict=True)
    ]
    rows = np.concatenate(picks)
    weights = np.repeat(inflation, [len(picked) for picked in picks])
    return Batch(
        batch.x[:, rows], batch.y[rows], weights if batch.c is None else weights * batch.c[rows]
    )
