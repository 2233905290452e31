"""Running sums in NumPy, as `order/running_sums.sql` has them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cfsql.builder.nodes import Array
from cfsql.engines.arrays import Vector
from cfsql.engines.spill import Stored
from cfsql.engines.threads import in_parallel

# Gives some columns of the batch at a position.
Columns = Callable[[int], Sequence[Vector]]
# The position of a mass among such columns, and "upto" or "below".
Wanted = tuple[int, str]
Store = Callable[[Vector], Stored]
# Stores the values of the batch at a position.
Keep = Callable[[Vector, int], Stored]

_BUCKETS, _LEAST_BUCKET_ROWS = 64, 256
_SAMPLED_PER_BUCKET = 64
# Past this, one sort of all the rows no longer runs in the processor's cache.
_MOST_WHOLE = 2**22
_BYTES_TO_SORT_A_ROW = 64


class Ties(NamedTuple):
    """The distinct scores of each part, numbered in order."""

    of_row: NDArray[np.intp]
    # Where each part starts, and last of all how many there are.
    bounds: NDArray[np.intp]

    def reversed(self) -> Ties:
        return Ties(self.bounds[-1] - 1 - self.of_row, self.bounds[-1] - self.bounds[::-1])

    def running(self, mass: Array, column: str) -> Array:
        """For each row."""
        tied = np.bincount(self.of_row, mass).astype(float, copy=False)
        sums = np.empty(len(tied))
        for start, end in pairwise(self.bounds.tolist()):
            np.cumsum(tied[start:end], out=sums[start:end])
        if column == "below":
            sums -= np.multiply(tied, 0.5, out=tied)
        return sums.take(self.of_row)

    def distinct(self, values: Vector) -> Vector:
        """A value of each tie's rows."""
        found = np.empty(self.bounds[-1], values.dtype)
        found[self.of_row] = values
        return found


def ties(score: Array, part: Array) -> Ties:
    if not len(score):
        return Ties(np.zeros(0, np.intp), np.zeros(1, np.intp))
    order: Any = slice(None, None, -1)  # as in a table that was sorted for its risk sets
    if (has_parts := part.any()) or not (score[1:] <= score[:-1]).all():
        order = np.argsort(score)
    new_parts = np.zeros(0, np.intp)
    if has_parts:
        order = order[np.argsort(part[order].astype(np.int16), kind="stable")]
        new_parts = np.flatnonzero(np.diff(part[order])) + 1
    score = score[order]
    is_new = np.r_[False, score[1:] != score[:-1]]
    is_new[new_parts] = True
    numbers, of_row = np.cumsum(is_new), np.empty(len(score), np.intp)
    of_row[order] = numbers
    return Ties(of_row, np.r_[0, numbers[new_parts], numbers[-1] + 1])


class Ranking(Protocol):
    """The order of some batches of rows, by a score within each part."""

    def reversed(self) -> Ranking: ...

    def sums(self, masses: Columns, wanted: Sequence[Wanted], keep: Keep) -> list[Sequence[Stored]]:
        """Each running sum, by batch."""


def rank(
    scores_and_parts: Columns, sizes: Sequence[int], parts: int, store: Store, spare_bytes: float
) -> Ranking:
    most = int(spare_bytes / _BYTES_TO_SORT_A_ROW)
    if sum(sizes) <= min(_MOST_WHOLE, most):
        return WholeRanking(scores_and_parts, sizes)
    bucket_rows = max(min(sum(sizes) // _BUCKETS, most // 8), _LEAST_BUCKET_ROWS)
    return BucketRanking(scores_and_parts, sizes, parts, store, bucket_rows)


class WholeRanking:
    """One sort of all the rows."""

    def __init__(self, scores_and_parts: Columns, sizes: Sequence[int]) -> None:
        self._ends = np.cumsum([0, *sizes])
        self._ties = ties(*self._joined(scores_and_parts, 2))

    def _joined(self, columns: Columns, width: int) -> Array:
        found = np.empty((width, self._ends[-1]))

        def fill(at: int) -> None:
            for row, own in zip(found, columns(at), strict=True):
                row[self._ends[at] : self._ends[at + 1]] = own

        list(in_parallel(fill, range(len(self._ends) - 1)))
        return found

    def reversed(self) -> Ranking:
        other = copy(self)
        other._ties = self._ties.reversed()
        return other

    def sums(self, masses: Columns, wanted: Sequence[Wanted], keep: Keep) -> list[Sequence[Stored]]:
        joined = self._joined(masses, max(wanted)[0] + 1)

        def summed(own: Wanted) -> Sequence[Stored]:
            batches = np.split(self._ties.running(joined[own[0]], own[1]), self._ends[1:-1])
            return [keep(values, at) for at, values in enumerate(batches)]

        return list(in_parallel(summed, wanted))


class BucketRanking:
    """In two levels, so that each sort is short and only a few are in memory at once.

    Each batch is cut down to its distinct scores, in order. A bucket is a range of scores, and so
    takes a slice of each batch. Its running sums start from the totals of the buckets before it.
    """

    def __init__(
        self, scores_and_parts: Columns, sizes: Sequence[int], parts: int, store: Store, rows: int
    ) -> None:
        """A bucket has about so many `rows`."""
        self._store, self._parts, self._is_reversed = store, parts, False
        self._batches = range(len(sizes))
        stride = rows // _SAMPLED_PER_BUCKET

        def of_batch(at: int) -> tuple[Stored, Stored, Stored, Vector]:
            score, part = scores_and_parts(at)
            own = ties(score, part)
            of_row, score, part = own.of_row, own.distinct(score), own.distinct(part)
            if len(own.bounds) > 2:  # by score alone, whatever the part
                order = np.argsort(score)
                of_row, score, part = np.argsort(order)[of_row], score[order], part[order]
            sampled = score[at * 7919 % stride :: stride].copy()
            return (
                store(of_row.astype(np.int32)),
                store(score),
                store(part.astype(np.int16)),
                sampled,
            )

        self._of_row, scores, codes, sampled = zip(
            *in_parallel(of_batch, self._batches), strict=True
        )
        edges = np.unique(np.sort(np.concatenate(sampled))[::_SAMPLED_PER_BUCKET][1:])
        # Batches x buckets + 1: where each slice starts. And the same within each bucket.
        self._cuts = np.array([[0, *np.searchsorted(own[:], edges), len(own)] for own in scores])
        self._places = np.cumsum(np.pad(np.diff(self._cuts), ((1, 0), (0, 0))), axis=0).T

        def of_bucket(bucket: int) -> tuple[Stored, Vector, Stored]:
            part = self._gathered(codes, bucket)
            own = ties(self._gathered(scores, bucket), part)
            return store(own.of_row.astype(np.int32)), own.bounds, store(part)

        self._buckets = list(in_parallel(of_bucket, range(len(edges) + 1)))

    def _gathered(self, batches: Sequence[Stored], bucket: int) -> Vector:
        return _slices(batches, self._cuts[:, bucket : bucket + 2])

    def reversed(self) -> Ranking:
        other = copy(self)
        other._is_reversed = not self._is_reversed
        return other

    def sums(self, masses: Columns, wanted: Sequence[Wanted], keep: Keep) -> list[Sequence[Stored]]:
        def tied(at: int) -> list[Stored]:
            of_row = self._of_row[at][:].astype(np.intp)
            return [self._store(np.bincount(of_row, own).astype(float)) for own in masses(at)]

        columns = list(zip(*in_parallel(tied, self._batches), strict=True))
        return [self._running(columns[mass], column, keep) for mass, column in wanted]

    def _running(self, masses: Sequence[Stored], column: str, keep: Keep) -> Sequence[Stored]:
        def within(bucket: int) -> tuple[Vector, Vector, Vector]:
            of_row, bounds, part = self._buckets[bucket]
            own, mass = Ties(of_row[:].astype(np.intp), bounds), self._gathered(masses, bucket)
            sums = (own.reversed() if self._is_reversed else own).running(mass, column)
            is_one = self._parts == 1
            totals = mass.sum() if is_one else np.bincount(part[:], mass, self._parts)
            return sums, np.zeros(1, int) if is_one else part[:], totals

        order = range(len(self._buckets))[:: -1 if self._is_reversed else 1]
        found, earlier = {}, np.zeros(self._parts)
        for bucket, (sums, part, totals) in zip(order, in_parallel(within, order), strict=True):
            found[bucket] = self._store(np.add(sums, earlier[part], out=sums))
            earlier = earlier + totals
        buckets = [found[bucket] for bucket in sorted(found)]

        def of_batch(at: int) -> Stored:
            distinct = _slices(buckets, self._places[:, at : at + 2])
            return keep(distinct.take(self._of_row[at][:]), at)

        return list(in_parallel(of_batch, self._batches))


def _slices(arrays: Sequence[Stored], bounds: Vector) -> Vector:
    pairs = zip(arrays, bounds.tolist(), strict=True)
    return np.concatenate([own[start:end] for own, (start, end) in pairs])
