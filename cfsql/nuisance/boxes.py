"""A posterior of trees, as its distinct boxes: a draw's value is a sum over the boxes of a row.

A tree's value is that of its leftmost leaf, plus a step for each split at which the row goes right.
Successive draws share most of their splits, so the boxes are far fewer than the leaves.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cfsql.builder.nodes import Array
from cfsql.engines.threads import in_parallel
from cfsql.nuisance.posteriors import ALL, Posterior, batches

# A side of a split: the feature, the threshold, and whether the row is above it.
Side = tuple[int, float, bool]
Box = frozenset[Side]
Bits = NDArray[np.uint8]

_BITS_OF_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0).astype(float)


class Boxes(Posterior):
    def __init__(
        self, steps: Iterable[tuple[int, Box, float]], size: int, is_probit: bool, origin: float
    ) -> None:
        """Each step is a draw, a box, and what the draw adds within it to `origin`."""
        from scipy.sparse import csr_array

        self.size, self._is_probit, self._origin = size, is_probit, np.float64(origin)
        places: dict[Box, int] = {}
        found = [(draw, places.setdefault(box, len(places)), step) for draw, box, step in steps]
        draws, boxes, values = zip(*found, strict=True)
        self._steps = csr_array((values, (draws, boxes)), (size, len(places)))
        self._singles, self._boxes = self._steps.astype(np.float32), list(places)
        sides = {side: at for at, side in enumerate(sorted({s for box in places for s in box}))}
        features, self._thresholds, is_above = np.array([*sides]).reshape(-1, 3).T
        self._is_above = is_above.astype(np.intp)
        used, starts = np.unique(features.astype(np.intp), return_index=True)
        self._spans = list(zip(used, map(slice, starts, [*starts[1:], None]), strict=False))
        # One more side holds everywhere, and pads each box to one length.
        padded = np.full((len(places), max(1, *map(len, places))), len(sides))
        for row, box in zip(padded, places, strict=True):
            row[: len(box)] = [sides[side] for side in box]
        self._first = padded[:, 0]
        deeper = [np.flatnonzero(column != len(sides)) for column in padded.T[1:]]
        self._further = [(boxes, padded[boxes, at]) for at, boxes in enumerate(deeper, start=1)]
        self._some: dict[bytes, Boxes] = {}

    def _inside(self, x: Array) -> Bits:
        """Boxes x rows, 8 rows to a byte. A side holds a feature's lowest rows, or the rest."""
        size = x.shape[1]
        # For each feature and count, those lowest rows and then the rest; and last, all the rows.
        sets = np.zeros((len(self._spans) + 1, 2, size + 1, -(-size // 64)), np.uint64)
        places = np.full(len(self._thresholds) + 1, (2 * len(self._spans) + 1) * (size + 1))
        for at, (feature, span) in enumerate(self._spans):
            order, lowest = np.argsort(x[feature]), sets[at, 0]
            lowest.view(np.uint8)[np.arange(1, size + 1), order // 8] = 128 >> order % 8
            np.bitwise_or.accumulate(lowest, out=lowest)
            counts = np.searchsorted(x[feature, order], self._thresholds[span], "right")
            places[:-1][span] = (2 * at + self._is_above[span]) * (size + 1) + counts
        np.invert(sets[:, 0], out=sets[:, 1])
        flat = sets.reshape(-1, sets.shape[-1])
        inside: NDArray[np.uint64] = flat.take(places[self._first], axis=0)
        for boxes, sides in self._further:
            inside[boxes] &= flat.take(places[sides], axis=0)
        return inside.view(np.uint8)

    def _means(self, x: Array, steps: Any) -> Array:
        from scipy.special import ndtr

        inside = np.unpackbits(self._inside(x), axis=1, count=x.shape[1])
        values: Array = steps @ inside.astype(np.float32)
        return ndtr(values + np.float32(self._origin)) if self._is_probit else values + self._origin

    def means(self, x: Array, draws: Any = ALL) -> Array:
        """The steps are added in single precision."""
        if draws is ALL:
            return self._means(x, self._singles)
        if (key := np.asarray(draws).tobytes()) not in self._some:
            own = self._steps[draws].tocoo()
            steps = zip(own.row, (self._boxes[at] for at in own.col), own.data, strict=True)
            self._some[key] = Boxes(steps, len(draws), self._is_probit, float(self._origin))
        return self._some[key].means(x)

    def central(self, x: Array) -> Array:
        """The value at the posterior mean of the trees' sum."""
        steps = self._singles.mean(axis=0).astype(np.float32)
        found = in_parallel(
            lambda rows: self._means(x[:, rows], steps), batches(x.shape[1], self.batch_rows)
        )
        return np.concatenate(list(found)).astype(float)

    def sums(self, x: Array, weights: Array) -> Array:
        """Without a link, the weight in each box is enough."""
        if self._is_probit:
            return super().sums(x, weights)

        def of_batch(rows: slice) -> Array:
            inside = self._inside(x[:, rows])
            return np.array([_weigh(inside, own) for own in weights[:, rows]]).T

        in_boxes = sum(in_parallel(of_batch, batches(x.shape[1], 2 * self.batch_rows)))
        found: Array = self._steps @ in_boxes + self._origin * weights.sum(axis=1)
        return found


def _weigh(inside: Bits, weights: Array) -> Array:
    """Each box's weight. A table for each byte gives the weight of any 8 rows at once."""
    if not weights.any():
        return np.zeros(len(inside))
    padded = np.zeros(8 * inside.shape[1])
    padded[: len(weights)] = weights
    if np.ptp(given := weights[weights != 0]) == 0:  # so counting will do
        both = inside.view(np.uint64) & np.packbits(padded != 0).view(np.uint64)
        return np.asarray(np.bitwise_count(both).sum(axis=1, dtype=np.int32) * given[0])
    tables = padded.reshape(-1, 8) @ _BITS_OF_BYTES
    total = np.zeros(len(inside))
    for table, column in zip(tables, np.ascontiguousarray(inside.T), strict=True):
        total += table.take(column)
    return total
