"""Computes graphs of formulas over a stack that is held in memory, a batch at a time.

The formulas are those of `sql/`. This saves planning a deep query for each pass, hands linear
predictors to BLAS, and computes a prediction once for all the passes that read it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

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
from cfsql.engines import kernel
from cfsql.engines.arrays import Vector, to_vector, value_of
from cfsql.engines.duck import BATCH_ROWS
from cfsql.engines.rows import batches_of
from cfsql.engines.threads import in_parallel

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")

_BATCH_VALUES = 2**22  # of the outputs together, so that a wide design has short batches
_LONG_PLAN = 150  # steps, whose arrays are quicker if more of them stay in the processor's cache
_ALL = slice(None)
# The arm and the sample.
ARRANGED_BY = (Column("a"), Column("s"))


def _width(outputs: Iterable[Node]) -> int:
    rows = [node for node in outputs if not isinstance(node, Summed)]
    return sum(len(node.columns) if isinstance(node, Matrix) else 1 for node in rows) or 1


def batch_rows(outputs: Iterable[Node]) -> int:
    return min(max(_BATCH_VALUES // _width(outputs), 1024), BATCH_ROWS)


class Plan(NamedTuple):
    # Each node in turn, with its inputs, and those that nothing reads after it.
    steps: list[tuple[Node, tuple[Node, ...], list[Node]]]
    # All the linear predictors of one matrix take one multiplication.
    dots: dict[Node, tuple[list[Dot], Array]]


class HeldRows:
    """The rows of an Arrow table that meet a condition."""

    def __init__(
        self, table: pa.Table, where: Node, totals: Mapping[Node, Array], spare_bytes: float
    ) -> None:
        self.table = table
        self._totals, self._room = totals, spare_bytes
        self._batches = [batch for batch in table.to_batches(BATCH_ROWS) if len(batch)]
        self._chosen: list[Any] = [_ALL] * len(self._batches)
        self._sizes = [len(batch) for batch in self._batches]
        self._kept: dict[Node, list[Vector]] = {}
        # By batch, the table's columns in the arranged order.
        self._gathered: dict[tuple[Node, int], Vector] = {}
        self._meeting: dict[Node, list[Vector]] = {}
        self._ties: dict[tuple[Node, ...], kernel.Ties] = {}
        self._is_arranged = "s" not in table.column_names  # only a stack has samples
        if where is not TRUE:
            self._chosen = [np.flatnonzero(mask) for (mask,) in self._whole([where])]
            self._sizes = [len(rows) for rows in self._chosen]

    def _inputs(self, node: Node) -> tuple[Node, ...]:
        if node in self._kept:
            return ()
        if isinstance(node, Total):
            return (node.key,)
        if isinstance(node, Dot) and (matrix := Matrix(node.columns)) in self._kept:
            return (matrix,)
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
        )

    def can_compute(self, outputs: Sequence[Node]) -> bool:
        """A user's own loss may call any function, and is left to the database."""
        below = walk(outputs, self._inputs)
        return all(node.formula.can_compute for node in below if isinstance(node, Call))

    def arrange(self) -> None:
        """Order each batch by sample and arm, so that a fit's rows are a slice and not a copy."""
        if self._is_arranged or self._kept:
            return
        codes = [code for code in ARRANGED_BY if code.name in self.table.column_names]
        plan = self._plan(codes)

        def arranged(at: int) -> Vector:
            *arm, sample = self._compute(plan, codes, at, _ALL)
            # A byte sorts fastest. If codes wrap round, some rows are just copied after all.
            order = np.argsort((sample * 64 + sum(arm)).astype(np.uint8), kind="stable")
            return order if self._chosen[at] is _ALL else self._chosen[at][order]

        self._chosen = list(in_parallel(arranged, range(len(self._batches))))
        self._is_arranged = True
        self._meeting.clear()
        self._ties.clear()

    def _build(self, matrix: Matrix) -> list[Vector]:
        """One allocation for all batches, which the system can back with large pages."""
        width = len(matrix.columns)
        block = np.split(np.empty(width * sum(self._sizes)), np.cumsum(self._sizes)[:-1] * width)
        parts = [part.reshape(width, size) for part, size in zip(block, self._sizes, strict=True)]
        plans = [self._plan([column]) for column in matrix.columns]

        def fill(at: int) -> None:
            for row, column, plan in zip(parts[at], matrix.columns, plans, strict=True):
                is_new = (column, at) not in self._gathered and self._is_arranged
                if isinstance(column, Column) and self._chosen[at] is not _ALL and is_new:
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
        """To hold them briefly. Else SQL would have to find every running sum again."""
        return 8 * sum(self._sizes) * _width(outputs) < self._room

    def _keep_costly(self, outputs: Sequence[Node]) -> None:
        new = [node for node in walk(outputs, self._inputs) if node not in self._kept]
        sums = [node for node in new if isinstance(node, Running)]
        if sums or any(isinstance(node, Matrix) for node in outputs):
            self.arrange()
        for batch in batches_of(sums, lambda mass: walk([mass], self._inputs)):
            self._sum_in_order(batch)
        for node in (node for node in new if node not in self._kept):
            if isinstance(node, Matrix) and self.has_room_for([node]):
                self._kept[node] = self._build(node)
            elif isinstance(node, Fit) and self.has_room_for([node]):
                self._kept[node] = [values for (values,) in self._whole([node])]

    def _whole(self, outputs: Sequence[Node]) -> list[list[Vector]]:
        """The outputs for each batch, on all of its rows."""
        plan = self._plan(outputs)
        return list(
            in_parallel(
                lambda at: self._compute(plan, outputs, at, _ALL), range(len(self._batches))
            )
        )

    def _rows_meeting(self, where: Node) -> list[Vector]:
        if where not in self._meeting:
            self._meeting[where] = [np.flatnonzero(mask) for (mask,) in self._whole([where])]
        return self._meeting[where]

    def map(
        self, outputs: Sequence[Node], where: Node, function: Callable[[list[Vector]], T]
    ) -> Iterator[T]:
        """A function of the outputs, for each batch of the rows that meet a condition."""
        self._keep_costly(outputs)
        plan, length = self._plan(outputs), batch_rows(outputs)
        length = min(length, BATCH_ROWS // 2) if len(plan.steps) > _LONG_PLAN else length
        pieces: list[tuple[int, Any]] = []
        for at, size in enumerate(self._sizes):
            rows = range(size) if where is TRUE else self._rows_meeting(where)[at]
            for start in range(0, len(rows), length):
                pieces.append((at, _run(rows[start : start + length])))
        return in_parallel(lambda piece: function(self._compute(plan, outputs, *piece)), pieces)

    def labels(self, name: str, where: Node) -> pl.Series:
        """A column of any type, for the rows of `map` and in their order."""
        starts = np.cumsum([0, *map(len, self._batches)])
        parts = zip(starts, starts[1:], self._chosen, self._rows_meeting(where), strict=False)
        rows = [np.arange(start, end)[chosen][meeting] for start, end, chosen, meeting in parts]
        return pl.Series(name, self.table[name]).gather(np.concatenate(rows))

    def _column(self, column: Column, at: int) -> Vector:
        found = self._gathered.get((column, at))
        if found is None:
            found = _take(to_vector(self._batches[at].column(column.name)), self._chosen[at])
            if self._is_arranged:
                self._gathered[column, at] = found
        return found

    def _compute(self, plan: Plan, outputs: Sequence[Node], at: int, rows: Any) -> list[Vector]:
        size = len(range(self._sizes[at])[rows] if isinstance(rows, slice) else rows)
        values: dict[Node, Any] = {}
        with np.errstate(all="ignore"):
            for node, inputs, spent in plan.steps:
                arguments = [values[argument] for argument in inputs]
                if node in self._kept:
                    values[node] = _take(self._kept[node][at], rows)
                    if node in plan.dots:
                        dots, coefficients = plan.dots[node]
                        values |= zip(dots, coefficients @ values[node], strict=True)
                elif isinstance(node, Column):
                    values[node] = _take(self._column(node, at), rows)
                elif isinstance(node, Total):
                    values[node] = self._totals[node][arguments[0]]
                elif node not in values:
                    values[node] = value_of(node, arguments, size)
                for argument in spent:
                    del values[argument]
        return [v if np.ndim(v := values[output]) else np.full(size, v) for output in outputs]

    def _sum_in_order(self, sums: Sequence[Running]) -> None:
        """One sort serves all the running sums of a score, in either direction."""
        score, key, where = sums[0].score, sums[0].key, sums[0].rows
        masses = list(dict.fromkeys(node.mass for node in sums))
        self._keep_costly([score, key, *masses])
        meeting = [*map(range, self._sizes)] if where is TRUE else self._rows_meeting(where)
        rows, ends = (
            [_run(own) if len(own) else slice(0) for own in meeting],
            np.cumsum([0, *map(len, meeting)]),
        )

        def joined(outputs: Sequence[Node]) -> Vector:
            plan, found = self._plan(outputs), np.empty((len(outputs), ends[-1]))

            def fill(at: int) -> None:
                for row, own in zip(found, self._compute(plan, outputs, at, rows[at]), strict=True):
                    row[ends[at] : ends[at + 1]] = own

            list(in_parallel(fill, range(len(rows))))
            return found

        if (score, key, where) not in self._ties:
            other = self._ties.get((reverse(score), key, where))
            ties = other.reversed() if other else kernel.ties(*joined([score, key]))
            self._ties[score, key, where] = ties
        values = dict(zip(masses, joined(masses), strict=True))

        def summed(node: Running) -> list[Vector]:
            whole = self._ties[score, key, where].running(values[node.mass], node.column)
            parts = np.split(whole, ends[1:-1])
            return parts if where is TRUE else list(map(_spread, parts, rows, self._sizes))

        self._kept |= zip(sums, in_parallel(summed, sums), strict=True)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """As `Rows.passing`."""
        before = set(self._kept)
        try:
            yield
        finally:
            for node in self._kept.keys() - before:
                if any(isinstance(own, Running) for own in beneath([node])):
                    del self._kept[node]


def _run(rows: Any) -> Any:
    """A slice, if the rows lie side by side."""
    is_run = rows[-1] - rows[0] == len(rows) - 1
    return slice(rows[0], rows[-1] + 1) if is_run else rows


def _spread(values: Vector, rows: Any, size: int) -> Vector:
    whole = np.zeros(size)
    whole[rows] = values
    return whole


def _take(values: Vector, rows: Any, out: Vector | None = None) -> Vector:
    return (
        values[..., rows]
        if isinstance(rows, slice)
        else values.take(rows, axis=-1, out=out, mode="clip")
    )
