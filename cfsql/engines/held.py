"""Computes graphs of formulas over a stack that is held as arrays, a batch at a time.

The formulas are those of `sql/`. This saves planning a deep query for each pass, hands linear
predictors to BLAS, and computes a prediction once for all the passes that read it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import polars as pl

from cfsql.builder.compose import reverse
from cfsql.builder.nodes import (
    TRUE,
    Array,
    Call,
    Column,
    Dot,
    Fit,
    Matrix,
    Node,
    Running,
    Summed,
    Total,
    beneath,
    walk,
)
from cfsql.engines.arrays import Vector, to_vector, value_of
from cfsql.engines.duck import BATCH_ROWS, DuckDB
from cfsql.engines.ranking import Columns, Ranking, Store, rank
from cfsql.engines.rows import batches_of
from cfsql.engines.spill import SpilledArray, SpilledTable, Stored
from cfsql.engines.threads import in_parallel

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
# Takes the outputs for some rows of a batch, the position of the batch, and those rows.
Piece = Callable[[list[Vector], int, Any], T]

_BATCH_VALUES = 2**22  # of the outputs together, so that a wide design has short batches
_LONG_PLAN = 150  # steps, whose arrays are quicker if more of them stay in the processor's cache
_LONG_FORMULA = 8  # additions
_ALL = slice(None)
# The arm and the sample.
ARRANGED_BY = (Column("a"), Column("s"))


def _width(outputs: Iterable[Node]) -> int:
    rows = [node for node in outputs if not isinstance(node, Summed)]
    return sum(len(node.columns) if isinstance(node, Matrix) else 1 for node in rows) or 1


def batch_rows(outputs: Iterable[Node]) -> int:
    return _length(_width(outputs))


def _length(width: int) -> int:
    return min(max(_BATCH_VALUES // max(width, 1), 1024), BATCH_ROWS)


class Plan(NamedTuple):
    # Each node in turn, with its inputs, and those that nothing reads after it.
    steps: list[tuple[Node, tuple[Node, ...], list[Node]]]
    # All the linear predictors of one matrix take one multiplication.
    dots: dict[Node, tuple[list[Dot], Array]]
    # The most rows at a time, so that the columns of its widest predictor take little memory.
    length: int


class HeldRows:
    """The rows of an Arrow table, in memory or in files, that meet a condition."""

    def __init__(
        self, engine: DuckDB, table: pa.Table, where: Node, totals: Mapping[Node, Array]
    ) -> None:
        self.table, self._totals = table, totals
        self._room, self._spill = engine.spare_bytes, engine.spill
        self._is_spilled = isinstance(table, SpilledTable)
        if self._is_spilled:
            self._batches, self._sizes = table, table.lengths
        else:
            self._batches = [batch for batch in table.to_batches(BATCH_ROWS) if len(batch)]
            self._sizes = [len(batch) for batch in self._batches]
        # Each of these has an entry for each batch.
        self._chosen: list[Any] = [None] * len(self._sizes)
        self._kept: dict[Node, Sequence[Stored]] = {}
        self._meeting: dict[Node, list[Stored]] = {}
        # The table's columns in the arranged order.
        self._gathered: dict[tuple[Node, int], Vector] = {}
        self._rankings: dict[tuple[Node, ...], Ranking] = {}
        # On how many rows each matrix and long formula has been computed.
        self._computed: WeakKeyDictionary[Node, int] = WeakKeyDictionary()
        self._is_arranged = False
        if where is not TRUE:
            self._chosen = self._rows_meeting(where)
            self._sizes = [len(rows) for rows in self._chosen]
            self._meeting.clear()

    def _inputs(self, node: Node) -> tuple[Node, ...]:
        if node in self._kept:
            return ()
        if isinstance(node, Total):
            return (node.key,)
        if isinstance(node, Dot) and (self._is_spilled or Matrix(node.columns) in self._kept):
            return (Matrix(node.columns),)
        return node.inputs

    def _plan(self, outputs: Sequence[Node]) -> Plan:
        steps = [(node, self._inputs(node)) for node in walk(outputs, self._inputs)]
        last = {argument: node for node, inputs in steps for argument in inputs}
        last |= dict.fromkeys(outputs, TRUE)
        dots: dict[Node, list[Dot]] = {}
        for node, inputs in steps:
            if isinstance(node, Dot) and isinstance(inputs[0], Matrix):
                dots.setdefault(inputs[0], []).append(node)
        return Plan(
            [(node, own, [a for a in set(own) if last[a] is node]) for node, own in steps],
            {
                matrix: (own, np.array([d.coefficients for d in own]))
                for matrix, own in dots.items()
            },
            _length(max((len(inputs) for _, inputs in steps), default=1)),
        )

    def can_compute(self, outputs: Sequence[Node]) -> bool:
        """A user's own loss may call any function, and is left to the database."""
        below = walk(outputs, self._inputs)
        return all(node.formula.can_compute for node in below if isinstance(node, Call))

    def arrange(self) -> None:
        """Order each batch by sample and arm, so that a fit's rows are a slice and not a copy."""
        codes = [code for code in ARRANGED_BY if code.name in self.table.schema.names]
        if self._is_arranged or self._is_spilled or self._kept or not codes:
            return
        plan = self._plan(codes)

        def arranged(at: int) -> Vector:
            *arm, sample = self._compute(plan, codes, at, _ALL)
            # A byte sorts fastest. If codes wrap round, some rows are just copied after all.
            order = np.argsort((sample * 64 + sum(arm)).astype(np.uint8), kind="stable")
            return order if self._chosen[at] is None else self._chosen[at][order]

        self._chosen = list(in_parallel(arranged, range(len(self._batches))))
        self._is_arranged = True
        self._meeting.clear()
        self._rankings.clear()

    def _build(self, matrix: Matrix) -> list[Vector]:
        """One allocation for all batches, which the system can back with large pages."""
        width = len(matrix.columns)
        block = np.split(np.empty(width * sum(self._sizes)), np.cumsum(self._sizes)[:-1] * width)
        parts = [part.reshape(width, size) for part, size in zip(block, self._sizes, strict=True)]
        plans = [self._plan([column]) for column in matrix.columns]

        def fill(at: int) -> None:
            for row, column, plan in zip(parts[at], matrix.columns, plans, strict=True):
                is_new = self._is_arranged and (column, at) not in self._gathered
                if isinstance(column, Column) and is_new:
                    stored = to_vector(self._batches[at].column(column.name))
                    self._gathered[column, at] = _take(stored, self._chosen[at], row)
                else:
                    (row[:],) = self._compute(plan, [column], at, _ALL)

        list(in_parallel(fill, range(len(parts))))
        return parts

    def has_room_for(self, outputs: Iterable[Node]) -> bool:
        """To keep them, beside what is kept already."""
        return self.has_passing_room_for([*self._kept, *outputs])

    def has_passing_room_for(self, outputs: Iterable[Node]) -> bool:
        """To hold them briefly."""
        return 8 * sum(self._sizes) * _width(outputs) < self._room

    def keep_matrices(self, nodes: Iterable[Node]) -> None:
        """For many passes, if there is room."""
        for node in nodes:
            if isinstance(node, Matrix) and node not in self._kept and self.has_room_for([node]):
                self.arrange()
                self._keep_costly(node.columns)
                self._kept[node] = self._build(node)

    def _keep_costly(self, outputs: Sequence[Node], where: Node = TRUE) -> None:
        """Running sums and fits at once, and a matrix or a long formula when it comes again."""
        new = [node for node in walk(outputs, self._inputs) if node not in self._kept]
        sums = [node for node in new if isinstance(node, Running)]
        if sums or any(isinstance(node, Matrix) for node in outputs):
            self.arrange()
        for batch in batches_of(sums, lambda mass: walk([mass], self._inputs)):
            self._sum_in_order(batch)
        self._keep([node for node in new if isinstance(node, Fit)], self._room)
        if len(self._sizes) < 2:
            return
        rows, repeated = sum(map(len, self._positions(where))), []
        for node in filter(_is_costly, walk(outputs, self._inputs)):
            self._computed[node] = self._computed.get(node, 0) + rows
            repeated += [node] * (self._computed[node] > sum(self._sizes))
        self._keep([node for node in repeated if isinstance(node, Call)], self._room / 2)
        self.keep_matrices(repeated)

    def _keep(self, nodes: Sequence[Node], room: float) -> None:
        """As many as there is room for, in one pass."""
        spare = int(room / (8 * sum(self._sizes) or 1)) - _width(self._kept)
        nodes = [node for node in nodes if node not in self._kept][: max(spare, 0)]
        if nodes:
            plan, batches = self._plan(nodes), range(len(self._sizes))
            found = in_parallel(
                lambda at: self._joined(plan, nodes, at, range(self._sizes[at])), batches
            )
            self._kept |= zip(nodes, zip(*found, strict=True), strict=True)

    def _rows_meeting(self, where: Node) -> list[Stored]:
        if where not in self._meeting:
            plan, store = self._plan([where]), self._store(not self._is_spilled)

            def meeting(at: int) -> Stored:
                return store(np.flatnonzero(*self._compute(plan, [where], at)))

            self._meeting[where] = list(in_parallel(meeting, range(len(self._sizes))))
        return self._meeting[where]

    def _store(self, has_room: bool) -> Store:
        return self._spill.array if self._spill and not has_room else lambda values: values

    def _pieces(self, outputs: Sequence[Node], where: Node, function: Piece[T]) -> Iterator[T]:
        self._keep_costly(outputs, where)
        plan = self._plan(outputs)
        length = min(plan.length, batch_rows(outputs))
        length = min(length, BATCH_ROWS // 2) if len(plan.steps) > _LONG_PLAN else length
        meeting = self._positions(where)

        def of_piece(piece: tuple[int, int]) -> T:
            at, start = piece
            rows = _run(meeting[at][start : start + length])
            return function(self._compute(plan, outputs, at, rows), at, rows)

        starts = [range(0, len(rows), length) for rows in meeting]
        return in_parallel(of_piece, [(at, one) for at, own in enumerate(starts) for one in own])

    def _positions(self, where: Node) -> Sequence[Stored | range]:
        return [*map(range, self._sizes)] if where is TRUE else self._rows_meeting(where)

    def map(
        self, outputs: Sequence[Node], where: Node, function: Callable[[list[Vector]], T]
    ) -> Iterator[T]:
        """A function of the outputs, for each batch of the rows that meet a condition."""
        return self._pieces(outputs, where, lambda values, at, rows: function(values))

    def frames(self, outputs: Mapping[str, Node], where: Node) -> Iterator[pl.DataFrame]:
        """The outputs by name, a batch at a time. The table's own columns may be of any type."""
        labels = {name: node for name, node in outputs.items() if isinstance(node, Column)}
        numbers = {name: node for name, node in outputs.items() if name not in labels}

        def frame(values: list[Vector], at: int, rows: Any) -> pl.DataFrame:
            batch, chosen = self._batches[at], self._chosen[at]
            places = (np.arange(len(batch)) if chosen is None else chosen)[rows]
            stored = {n: pl.Series(batch[own.name]).gather(places) for n, own in labels.items()}
            return pl.DataFrame(dict(zip(numbers, values, strict=True)) | stored)

        return self._pieces(list(numbers.values()), where, frame)

    def _column(self, column: Column, at: int, batch: pa.RecordBatch, rows: Any) -> Vector:
        if (column, at) in self._gathered:
            return _take(self._gathered[column, at], rows)
        found, chosen = to_vector(batch.column(column.name)), self._chosen[at]
        if not self._is_arranged:
            return _take(found, rows if chosen is None else chosen[rows])
        self._gathered[column, at] = _take(found, chosen)
        return _take(self._gathered[column, at], rows)

    def _compute(
        self, plan: Plan, outputs: Sequence[Node], at: int, rows: Any = _ALL
    ) -> list[Vector]:
        size = len(range(self._sizes[at])[rows] if isinstance(rows, slice) else rows)
        batch = self._batches[at]
        values: dict[Node, Any] = {}
        with np.errstate(all="ignore"):
            for node, inputs, spent in plan.steps:
                arguments = [values[argument] for argument in inputs]
                if node in self._kept:
                    values[node] = _take(self._kept[node][at], rows)
                elif isinstance(node, Column):
                    values[node] = self._column(node, at, batch, rows)
                elif isinstance(node, Total):
                    values[node] = self._totals[node][arguments[0]]
                elif node not in values:
                    values[node] = value_of(node, arguments, size)
                if node in plan.dots:
                    dots, coefficients = plan.dots[node]
                    values |= zip(dots, coefficients @ values[node], strict=True)
                for argument in spent:
                    del values[argument]
        found = [v if np.ndim(v := values[output]) else np.full(size, v) for output in outputs]
        # A view of a file would keep it mapped, and open.
        return [np.require(own, requirements="O") for own in found] if self._is_spilled else found

    def _joined(self, plan: Plan, outputs: Sequence[Node], at: int, rows: Any) -> list[Vector]:
        """As `_compute`, for rows that may be too many for one piece."""
        starts = range(0, len(rows) or 1, plan.length)
        pieces = [self._compute(plan, outputs, at, _run(rows[s : s + plan.length])) for s in starts]
        return [*map(np.concatenate, zip(*pieces, strict=True))] if pieces[1:] else pieces[0]

    def _sum_in_order(self, sums: Sequence[Running]) -> None:
        """One sort serves all the running sums of a score, in either direction."""
        score, key, where = sums[0].score, sums[0].key, sums[0].rows
        masses = list(dict.fromkeys(node.mass for node in sums))
        self._keep_costly([score, key, *masses], where)
        meeting = self._positions(where)

        def columns(outputs: Sequence[Node]) -> Columns:
            plan = self._plan(outputs)
            return lambda at: self._joined(plan, outputs, at, meeting[at][:])

        if (score, key, where) not in self._rankings:
            other = self._rankings.get((reverse(score), key, where))
            self._rankings[score, key, where] = (
                other.reversed()
                if other
                else rank(
                    columns([score, key]),
                    [len(rows) for rows in meeting],
                    len(key.parts),
                    self._store(not self._is_spilled),
                    self._room,
                )
            )
        store = self._store(self.has_room_for(sums))

        def keep(values: Vector, at: int) -> Stored:
            if where is not TRUE:
                values = _spread(values, _run(meeting[at][:]), self._sizes[at])
            return store(values)

        wanted = [(masses.index(node.mass), node.column) for node in sums]
        found = self._rankings[score, key, where].sums(columns(masses), wanted, keep)
        self._kept |= zip(sums, found, strict=True)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """As `Rows.passing`."""
        before = set(self._kept)
        try:
            yield
        finally:
            for node in self._kept.keys() - before:
                if _reads_running_sums(node):
                    del self._kept[node]


def _is_costly(node: Node) -> bool:
    is_long = isinstance(node, Call) and node.formula.operations >= _LONG_FORMULA
    return is_long or isinstance(node, Matrix)


def _reads_running_sums(node: Node) -> bool:
    return any(isinstance(own, Running) for own in beneath([node]))


def _run(rows: Any) -> Any:
    """A slice, if the rows lie side by side."""
    if not len(rows):
        return slice(0)
    is_run = rows[-1] - rows[0] == len(rows) - 1
    return slice(rows[0], rows[-1] + 1) if is_run else rows


def _spread(values: Vector, rows: Any, size: int) -> Vector:
    whole = np.zeros(size)
    whole[rows] = values
    return whole


def _take(values: Stored, rows: Any, out: Vector | None = None) -> Vector:
    if isinstance(values, SpilledArray):
        return values[rows]
    return (
        values[..., rows]
        if isinstance(rows, slice)
        else values.take(rows, axis=-1, out=out, mode="clip")
    )
