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

    def _as_arrays(self, nodes: Sequence[Node]) -> HeldRows | None:
        """The rows as arrays, if the stack is held so and the nodes can be computed from them."""
        table = self.engine.held.get(self.table, self.engine.spilled.get(self.table))
        if table is None:
            return None
        if self._held is None or self._held.table is not table:
            self._held = HeldRows(self.engine, table, self.where, self.totals)
        self.settle(nodes)
        return self._held if self._held.can_compute(nodes) else None

    def map(
        self, nodes: Sequence[Node], where: Node, function: Callable[[list[Vector]], T]
    ) -> Iterator[T]:
        """A function of the nodes' values, for each batch of the rows that meet a condition."""
        held = self._as_arrays(nodes)
        return (
            held.map(nodes, where, function) if held else map(function, self._stream(nodes, where))
        )

    def replayable(self, nodes: Sequence[Node], where: Node) -> Replay:
        """As `map`, for many passes. The batches are kept if there is room."""
        held = self._as_arrays(nodes)
        if held is not None:
            held.keep_matrices(nodes)
        if held is None or not held.has_room_for(nodes):
            return partial(self.map, nodes, where)
        return partial(in_parallel, items=list(held.map(nodes, where, list)))

    def _stream(self, nodes: Sequence[Node], where: Node) -> Iterator[list[Vector]]:
        flat = [column for n in nodes for column in (n.columns if isinstance(n, Matrix) else [n])]
        names = column_names(flat)
        query = self.select({name: node for node, name in names.items()}, where)
        with self.engine.reader(query, batch_rows(nodes)) as reader:
            for batch in reader:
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
        if not is_simple or not (held := self._as_arrays([*by, *nodes])):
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
        if parts > _MOST_KERNEL_PARTS or not (is_wide or self._as_arrays(nodes)):
            return super()._cross(crosses, codes, where, parts)
        if not codes and self._as_arrays(nodes):
            crosses = [Cross(a, b, Summed(w) if a == b == (ONE,) else w) for a, b, w in crosses]
            nodes = list(dict.fromkeys([*sides.values(), *(cross.weight for cross in crosses)]))

        def cross(arrays: list[Vector]) -> kernel.Groups:
            found = dict(zip(nodes, arrays, strict=True))
            matrices = {side: found[matrix] for side, matrix in sides.items()}
            products = [Factors(matrices.get(a), matrices.get(b), found[w]) for a, b, w in crosses]
            return kernel.cross([found[code] for code in codes], products)

        return kernel.combine(self.map(nodes, where, cross), shapes)

    @contextmanager
    def _table_of(self, frames: Iterator[pl.DataFrame], has_room: bool) -> Iterator[str]:
        import pyarrow as pa

        if has_room:
            table = self.engine.hold(pl.concat(frames).to_arrow())
        else:
            first = next(frames)
            arrows = (frame.to_arrow() for frame in chain([first], frames))
            batches = (batch for arrow in arrows for batch in arrow.to_batches())
            reader = pa.RecordBatchReader.from_batches(first.to_arrow().schema, batches)
            table = self.engine.hold_in_files(reader)
        try:
            yield table
        finally:
            self.engine.drop(table)

    @contextmanager
    def computed(self, outputs: Mapping[str, Node], where: Node = TRUE) -> Iterator[str]:
        held = self._as_arrays(list(outputs.values()))
        has_room = bool(held and held.has_passing_room_for(outputs.values()))
        if held is None or not (has_room or self.engine.spill):
            yield self.select(outputs, where)
            return
        varying = {n: node for n, node in outputs.items() if not isinstance(node, Number | Keyword)}
        with self._table_of(held.frames(varying or {"one": ONE}, where), has_room) as table:
            columns = {**outputs, **{name: Column(name) for name in varying}}
            yield select(columns, table, TRUE, self.engine.dialect, {})

    @contextmanager
    def passing(self) -> Iterator[None]:
        held = self._as_arrays([])
        with super().passing(), held.passing() if held else nullcontext():
            yield

    @contextmanager
    def apart(self, outputs: Mapping[str, Node], where: Node, rate: Node) -> Iterator[Rows]:
        nodes = [*outputs.values(), rate]
        held = self._as_arrays(nodes)
        has_room = bool(held and held.has_passing_room_for(nodes))
        if held is None or not (has_room or self.engine.spill):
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
        batches = held.map(nodes, where, drawn)
        if has_room:
            batches = iter([_sorted_by_first(list(zip(*batches, strict=True)))])
        frames = (pl.DataFrame(dict(zip(outputs, own, strict=True))) for own in batches)
        with self._table_of(frames, has_room) as table:
            yield LocalRows(self.engine, table)

    def release(self) -> None:
        super().release()
        self._held = None


def _sorted_by_first(columns: Sequence[Sequence[Vector]]) -> list[Vector]:
    order = np.argsort(np.concatenate(columns[0]))
    return list(in_parallel(lambda batches: np.concatenate(batches).take(order), columns))
