"""Rows on DuckDB, which runs in this process, so that NumPy can work on them too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import polars as pl

from cfsql.builder.layers import select
from cfsql.builder.nodes import ONE, TRUE, Column, Keyword, Matrix, Node, Number, Summed
from cfsql.engines import kernel
from cfsql.engines.arrays import Vector, to_vector
from cfsql.engines.base import Engine, Row
from cfsql.engines.duck import DuckDB
from cfsql.engines.held import ARRANGED_BY, HeldRows, batch_rows
from cfsql.engines.kernel import Crossed, Factors
from cfsql.engines.rows import COUNT_IF, LARGEST, MAX, MIN, SUM, Cross, Rows, column_names
from cfsql.engines.threads import in_parallel

T = TypeVar("T")
# Applies a function to each batch of some rows.
Replay = Callable[[Callable[[list[Vector]], Any]], Iterator[Any]]

# Past this many sums, streaming a table's columns to BLAS beats a SUM for each.
_MOST_SQL_SUMS = 100
# Past this many groups, the database groups faster.
_MOST_KERNEL_PARTS = 200
# How to measure a batch, and then how to join the batches. Extremes pass over NULL.
_REDUCTIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    SUM: (np.sum, lambda parts: float(np.sum(parts))),
    COUNT_IF: (np.count_nonzero, lambda parts: int(np.sum(parts))),
    MIN: (np.fmin.reduce, lambda parts: float(np.fmin.reduce(parts))),
    MAX: (np.fmax.reduce, lambda parts: float(np.fmax.reduce(parts))),
    LARGEST: (lambda values: np.abs(values).max(), lambda parts: float(np.max(parts))),
}


def open_rows(engine: Engine, table: str, where: Node = TRUE) -> Rows:
    return (LocalRows if isinstance(engine, DuckDB) else Rows)(engine, table, where)


class LocalRows(Rows):
    engine: DuckDB
    _held: HeldRows | None = None

    def _in_memory(self, nodes: Sequence[Node]) -> HeldRows | None:
        """The rows as arrays, if the stack is held so and the nodes can be computed from them."""
        table = self.engine.held.get(self.table)
        if table is None:
            return None
        if self._held is None or self._held.table is not table:
            self._held = HeldRows(table, self.where, self.totals, self.engine.spare_bytes)
        self.settle(nodes)
        return self._held if self._held.can_compute(nodes) else None

    def map(
        self, nodes: Sequence[Node], where: Node, function: Callable[[list[Vector]], T]
    ) -> Iterator[T]:
        """A function of the nodes' values, for each batch of the rows that meet a condition."""
        held = self._in_memory(nodes)
        return (
            held.map(nodes, where, function) if held else map(function, self._stream(nodes, where))
        )

    def replayable(self, nodes: Sequence[Node], where: Node) -> Replay:
        """As `map`, for many passes. The batches are kept if there is room."""
        held = self._in_memory(nodes)
        if held is None or not held.has_room_for(nodes):
            return partial(self.map, nodes, where)
        return partial(in_parallel, items=list(held.map(nodes, where, list)))

    def _stream(self, nodes: Sequence[Node], where: Node) -> Iterator[list[Vector]]:
        flat = [column for n in nodes for column in (n.columns if isinstance(n, Matrix) else [n])]
        names = column_names(flat)
        query = self.select({name: node for node, name in names.items()}, where)
        for batch in self.engine.batches(query, batch_rows(nodes)):
            found = dict(zip(names, map(to_vector, batch.columns), strict=True))
            yield [
                np.array([found[c] for c in node.columns])
                if isinstance(node, Matrix)
                else found[node]
                for node in nodes
            ]

    def aggregate(
        self,
        measures: Sequence[tuple[str, Node]],
        by: Sequence[Node] = (),
        where: Node = TRUE,
        limit: int | None = None,
    ) -> list[Row]:
        nodes = [node for _, node in measures]
        is_simple = all(function in _REDUCTIONS for function, _ in measures) and all(
            isinstance(code, Keyword) or code in ARRANGED_BY for code in by
        )
        if not is_simple or not (held := self._in_memory([*by, *nodes])):
            return super().aggregate(measures, by, where, limit)
        steps = [_REDUCTIONS[function] for function, _ in measures]

        def measure(arrays: list[Vector]) -> list[tuple[tuple[int, ...], list[float]]]:
            pairs = list(zip(steps, arrays[len(by) :], strict=True))
            return [
                (group, [first(values[rows]) for (first, _), values in pairs])
                for group, rows in kernel.split(arrays[: len(by)])
            ]

        if by:
            held.arrange()
        groups: dict[tuple[int, ...], list[list[float]]] = {}
        for group, found in chain.from_iterable(held.map([*by, *nodes], where, measure)):
            groups.setdefault(group, []).append(found)
        if not groups:
            return super().aggregate(measures, by, where, limit)
        return [
            (*group, *(last(own) for (_, last), *own in zip(steps, *batches, strict=True)))
            for group, batches in groups.items()
        ][:limit]

    def _cross(
        self, crosses: Sequence[Cross], codes: Sequence[Node], where: Node, parts: int
    ) -> Crossed:
        sides = {side: Matrix(side) for cross in crosses for side in cross[:2] if side != (ONE,)}
        nodes = list(dict.fromkeys([*codes, *sides.values(), *(cross.weight for cross in crosses)]))
        shapes = [(len(cross.left), len(cross.right)) for cross in crosses]
        is_wide = sum(left * right for left, right in shapes) > _MOST_SQL_SUMS
        if parts > _MOST_KERNEL_PARTS or not (is_wide or self._in_memory(nodes)):
            return super()._cross(crosses, codes, where, parts)
        if not codes and self._in_memory(nodes):
            crosses = [Cross(a, b, Summed(w) if a == b == (ONE,) else w) for a, b, w in crosses]
            nodes = list(dict.fromkeys([*sides.values(), *(cross.weight for cross in crosses)]))

        def cross(arrays: list[Vector]) -> kernel.Groups:
            found = dict(zip(nodes, arrays, strict=True))
            matrices = {side: found[matrix] for side, matrix in sides.items()}
            products = [Factors(matrices.get(a), matrices.get(b), found[w]) for a, b, w in crosses]
            return kernel.cross([found[code] for code in codes], products)

        return kernel.combine(self.map(nodes, where, cross), shapes)

    @contextmanager
    def computed(self, outputs: Mapping[str, Node], where: Node = TRUE) -> Iterator[str]:
        held = self._in_memory(list(outputs.values()))
        if held is None or not held.has_passing_room_for(outputs.values()):
            yield self.select(outputs, where)
            return
        varying = {n: node for n, node in outputs.items() if not isinstance(node, Number | Keyword)}
        labels = {n: node.name for n, node in varying.items() if isinstance(node, Column)}
        numbers = {name: node for name, node in varying.items() if name not in labels} or {
            "one": ONE
        }
        batches = held.map(list(numbers.values()), where, list)
        frame = pl.concat([pl.DataFrame(dict(zip(numbers, b, strict=True))) for b in batches])
        frame = frame.with_columns(
            **{n: held.labels(column, where) for n, column in labels.items()}
        )
        table = self.engine.load("computed", frame.to_arrow())
        try:
            columns = {**outputs, **{name: Column(name) for name in varying}}
            yield select(columns, table, TRUE, self.engine.dialect, {})
        finally:
            self.engine.drop(table)

    @contextmanager
    def passing(self) -> Iterator[None]:
        held = self._in_memory([])
        with super().passing(), held.passing() if held else nullcontext():
            yield

    @contextmanager
    def apart(self, outputs: Mapping[str, Node], where: Node, rate: Node) -> Iterator[Rows]:
        nodes = [*outputs.values(), rate]
        held = self._in_memory(nodes)
        if held is None or not held.has_passing_room_for(nodes):
            with super().apart(outputs, where, rate) as rows:
                yield rows
            return

        def drawn(batch: list[Vector]) -> list[Vector]:
            *columns, rates = batch
            if rate is ONE:
                return columns
            rows = np.flatnonzero(np.random.default_rng(len(rates)).random(len(rates)) < rates)
            return [column[rows] for column in columns]

        held.arrange()
        columns = list(zip(*held.map(nodes, where, drawn), strict=True))
        order = np.argsort(np.concatenate(columns[0]))
        found = in_parallel(lambda parts: np.concatenate(parts).take(order), columns)
        frame = dict(zip(outputs, found, strict=True))
        table = self.engine.hold(pl.DataFrame(frame).to_arrow())
        try:
            yield LocalRows(self.engine, table)
        finally:
            self.engine.drop(table)

    def release(self) -> None:
        super().release()
        self._held = None
