"""Replicates in SQL: the rows are joined to their counts, and every sum is grouped by replicate."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import polars as pl

from cfsql.builder import numbering
from cfsql.builder.compose import add, combine, times
from cfsql.builder.nodes import (
    ONE,
    Array,
    Column,
    Fit,
    Key,
    Keyword,
    Least,
    Node,
    Pick,
    Refitted,
    Running,
    Total,
)
from cfsql.data.units import COUNT, UNIT
from cfsql.engines.rows import MIN, Cross, Rows
from cfsql.inference.bootstrap.batch import Batch
from cfsql.inference.bootstrap.plan import Plan
from cfsql.nuisance.moments import mean_at

_REPLICATE, _DRAWN = Column("replicate"), Column("drawn")


class EngineBatch(Batch):
    def __init__(self, plan: Plan, rows: Rows, counts: Array) -> None:
        super().__init__(plan, len(counts))
        self._original, self._counts = rows, counts
        self._replicates = Key((_REPLICATE,), tuple((at,) for at in range(self.size)))

    def run(self) -> None:
        engine, (replicate, unit) = self._original.engine, np.nonzero(self._counts)
        columns = {_REPLICATE.name: replicate, _DRAWN.name: self._counts[replicate, unit]}
        counts = engine.load("counts", pl.DataFrame({UNIT.name: unit} | columns).to_arrow())
        names = {name: name for name in columns}
        query = numbering.beside(self._original.table, counts, UNIT.name, names, "INNER")
        table = engine.materialise("drawn", query)
        self._rows = rows = Rows(engine, table, self._original.where)
        rows.substitute(COUNT, _DRAWN)
        for node in self.plan.order:
            if isinstance(node, Refitted):
                rows.substitute(node, node.again)
        try:
            super().run()
        finally:
            rows.release()
            engine.drop(table)
            engine.drop(counts)

    def _within(self, key: Key) -> Key:
        pairs = product(range(self.size), key.parts)
        found: Key = Key((_REPLICATE, *key.codes), tuple((at, *part) for at, part in pairs))
        return found

    def _keep(self, node: Total | Least, values: Array) -> None:
        self.totals[node] = values.reshape(self.size, -1)
        finite = np.nan_to_num(values, posinf=0, neginf=0)
        place: Node = _REPLICATE
        if node.key.codes:
            parts = Keyword(str(len(node.key.parts)))
            place = combine("replicate * parts + part", replicate=place, parts=parts, part=node.key)
        self._rows.substitute(node, Pick(place, tuple(finite.tolist())))

    def sum(self, totals: Sequence[Total]) -> None:
        keyed = [Total(total.summand, self._within(total.key)) for total in totals]
        self._rows.settle(keyed)
        for total, own in zip(totals, keyed, strict=True):
            self._keep(total, self._rows.totals[own])

    def find(self, node: Node) -> None:
        assert isinstance(node, Least | Running)
        key = self._within(node.key)
        if isinstance(node, Running):
            own = Running(node.column, node.mass, node.score, key, node.rows)
            self._rows.forget([own])
            self._rows.select({"sorted": own})
            self._rows.substitute(node, own)
            return
        found = {row[:-1]: row[-1] for row in self._rows.aggregate([(MIN, node.value)], key.codes)}
        self._keep(node, np.array([found.get(part) for part in key.parts], float))

    def move(self, fit: Fit, coefficients: Array) -> None:
        self.coefficients[fit] = coefficients
        fitted = self.plan.fits[fit]
        each = np.broadcast_to(coefficients, (self.size, len(fit.columns))).T
        picks = [Pick(self._replicates, tuple(own.tolist())) for own in each]
        for block in fitted.blocks.values():
            eta = add([*map(times, picks, self.plan.centred(block)), fitted.regression.offset])
            self._rows.substitute(block, mean_at(fitted.regression.family, eta))

    def moments(self, fit: Fit) -> tuple[Array, Array]:
        x, (score, curvature) = self.plan.centred(fit), self.plan.equation(fit)
        crosses = [Cross(x, (ONE,), score), Cross(x, x, curvature)]
        parts, sums = self._rows.cross(
            crosses, [self._replicates], self.plan.fits[fit].regression.where
        )
        gradient, information = (np.zeros((self.size, *own.shape[1:])) for own in sums)
        gradient[parts[self._replicates]], information[parts[self._replicates]] = sums
        return gradient[:, :, 0], information
