"""Replicates in NumPy: whatever varies is an array of replicates x rows."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from cfsql.builder import numbering
from cfsql.builder.nodes import (
    EVERYONE,
    TRUE,
    Array,
    Column,
    Fit,
    Keyword,
    Least,
    Node,
    Number,
    Refitted,
    Running,
    Total,
)
from cfsql.data.units import COUNT, FOLD, ROW, UNIT
from cfsql.engines.arrays import Vector, evaluate, to_vectors, value_of
from cfsql.engines.ranking import Ties, ties
from cfsql.engines.rows import MOST_OUTPUTS, Rows
from cfsql.errors import ConvergenceError
from cfsql.inference.bootstrap.batch import Batch
from cfsql.inference.bootstrap.plan import Plan
from cfsql.nuisance.moments import mean_at

_ETA = Column("eta")
# Up to this many values, the products of a fit's columns are kept, and one multiplication of
# matrices then gives the information of every replicate.
_MOST_PRODUCTS = 2**23


class Fixed:
    """What is the same in every replicate, on the rows that meet any condition."""

    def __init__(self, plan: Plan, rows: Rows) -> None:
        read = [other for node in plan.order if node in plan.depth for other in plan.reads(node)]
        nodes = [n for n in dict.fromkeys([UNIT, *read]) if n not in plan.depth]
        self._values: dict[Node, Any] = {
            n: value_of(n, [], 0) for n in [TRUE, *nodes] if isinstance(n, Number | Keyword)
        } | {EVERYONE: 0}
        nodes = [node for node in nodes if node not in self._values]
        for start in range(0, len(nodes), MOST_OUTPUTS):
            some = nodes[start : start + MOST_OUTPUTS]
            outputs = {ROW.name: ROW} | {f"c{at}": node for at, node in enumerate(some)}
            table = rows.engine.arrow(numbering.in_order(rows.select(outputs)))
            self._values |= zip(some, to_vectors(table)[1:], strict=True)
        self.size = len(self._values[UNIT])
        self.rows, self.value = cache(self._rows), cache(self._value)
        self.matrix, self.products = cache(self._matrix), cache(self._products)
        self.ties = cache(self._ties)

    def _rows(self, where: Node) -> Vector:
        return np.flatnonzero(np.broadcast_to(self._values[where], self.size))

    def on(self, values: Any, where: Node) -> Any:
        is_whole = where is TRUE or not np.ndim(values)
        return values if is_whole else values.take(self.rows(where), axis=-1)

    def _value(self, node: Node, where: Node) -> Any:
        return self.on(self._values[node], where)

    def _ties(self, score: Node, key: Node) -> Ties:
        return ties(*(np.broadcast_to(self._values[n], self.size) for n in (score, key)))

    def _matrix(self, columns: tuple[Node, ...], where: Node) -> Array:
        """A column that varies is left at 0."""
        matrix = np.zeros((len(columns), len(self.rows(where))))
        for row, column in zip(matrix, columns, strict=True):
            row[:] = self.on(self._values.get(column, 0), where)
        return matrix

    def _products(self, columns: tuple[Node, ...], where: Node) -> Array | None:
        left, right = np.triu_indices(len(columns))
        matrix = self.matrix(columns, where)
        return (
            matrix[left] * matrix[right] if len(left) * matrix.shape[1] < _MOST_PRODUCTS else None
        )


class ArrayBatch(Batch):
    def __init__(self, plan: Plan, fixed: Fixed, counts: Array) -> None:
        super().__init__(plan, len(counts))
        self._fixed = fixed
        self._whole: dict[Node, Array] = {COUNT: counts.take(fixed.value(UNIT, TRUE), axis=1)}
        self._known: dict[tuple[Node, Node], Any] = {}

    def _value(self, node: Node, where: Node = TRUE) -> Any:
        if node not in self.plan.depth:
            return self._fixed.value(node, where)
        if (node, where) not in self._known:
            self._known[node, where] = self._compute(node, where)
        return self._known[node, where]

    def _compute(self, node: Node, where: Node) -> Any:
        if node in self._whole:
            return self._fixed.on(self._whole[node], where)
        if isinstance(node, Total | Least):
            return self.totals[node][:, np.atleast_1d(self._value(node.key, where))]
        if isinstance(node, Refitted):
            return self._value(node.again, where)
        if not isinstance(node, Fit):
            return value_of(node, [self._value(argument, where) for argument in node.inputs], 0)
        regression, columns = self.plan.fits[node.origin].regression, self.plan.centred(node)
        coefficients = self.coefficients[node.origin]
        eta = coefficients @ self._fixed.matrix(columns, where)
        for at, column in enumerate(columns):
            if column in self.plan.depth:
                eta = eta + coefficients[:, at, None] * self._value(column, where)
        if np.any(offset := self._value(regression.offset, where)):
            eta = eta + offset
        return evaluate([mean_at(regression.family, _ETA)], {_ETA: eta}, 0)[0]

    def _each(self, node: Node, where: Node = TRUE) -> Array:
        return np.broadcast_to(self._value(node, where), (self.size, len(self._fixed.rows(where))))

    def sum(self, totals: Sequence[Total]) -> None:
        for total in totals:
            values, part = self._each(total.summand), self._value(total.key)
            self.totals[total] = (
                np.array([np.bincount(part, own, len(total.key.parts)) for own in values])
                if np.ndim(part)
                else values.sum(axis=1, keepdims=True)
            )
        self._release()

    def _release(self) -> None:
        """Predictions are costly, and what is made of them is not."""
        self._known = {key: v for key, v in self._known.items() if isinstance(key[0], Fit)}

    def find(self, node: Node) -> None:
        if isinstance(node, Least):
            self.totals[node] = least = np.full((self.size, len(node.key.parts)), np.nan)
            np.fmin.at(least.T, self._each(node.key)[0], self._each(node.value).T)
        elif isinstance(node, Running):
            self._whole[node] = self._running_sums(node)
        else:
            self._whole[node] = self._learned(node)

    def _running_sums(self, node: Running) -> Array:
        part, scores, masses = (
            self._each(node.key)[0],
            self._each(node.score),
            self._each(node.mass),
        )
        if node.score in self.plan.depth:
            each = [ties(score, part) for score in scores]
        else:
            each = [self._fixed.ties(node.score, node.key)] * self.size
        pairs = zip(each, masses, strict=True)
        return np.array([ties.running(mass, node.column) for ties, mass in pairs])

    def _learned(self, node: Node) -> Array:
        own = self.plan.learned[node]
        training = [self._each(column, own.lesson.where) for column in own.training_nodes]
        features = [self._each(column) for column in (FOLD, *own.wanted)]
        values = np.full((self.size, self._fixed.size), 0.5)
        self.failures[node] = np.zeros(self.size, bool)
        for at in range(self.size):
            try:
                scorer = own.train(np.array([column[at] for column in training], float))
            except ConvergenceError:
                self.failures[node][at] = True
            else:
                values[at] = scorer(np.array([column[at] for column in features], float))
        return values

    def move(self, fit: Fit, coefficients: Array) -> None:
        self.coefficients[fit] = coefficients
        depth = self.plan.depth
        self._known = {
            (node, where): value
            for (node, where), value in self._known.items()
            if depth[node] < depth[fit] or (isinstance(node, Fit) and node.origin is not fit)
        }

    def moments(self, fit: Fit) -> tuple[Array, Array]:
        where, columns = self.plan.fits[fit].regression.where, self.plan.centred(fit)
        score, curvature = (self._each(node, where) for node in self.plan.equation(fit))
        if any(column in self.plan.depth for column in columns):
            x = np.stack([self._each(column, where) for column in columns], axis=1)
            return (x @ score[:, :, None])[:, :, 0], (x * curvature[:, None]) @ x.mT
        x, products = self._fixed.matrix(columns, where), self._fixed.products(columns, where)
        if products is None:
            return score @ x.T, np.array([(x * own) @ x.T for own in curvature])
        left, right = np.triu_indices(len(columns))
        information = np.empty((self.size, len(columns), len(columns)))
        information[:, left, right] = information[:, right, left] = curvature @ products.T
        return score @ x.T, information
