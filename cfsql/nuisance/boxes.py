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
        self._singles = self._steps.astype(np.float32)
        # The last side holds everywhere, and pads each box to one length.
        sides = {side: at for at, side in enumerate(sorted({s for box in places for s in box}))}
        features, thresholds, is_above = np.array([*sides, (0, np.inf, False)]).T
        self._features, self._thresholds = features.astype(np.intp), thresholds[:, None]
        self._flips = np.where(is_above, 255, 0).astype(np.uint8)[:, None]
        self._sides = np.full((len(places), max(1, *map(len, places))), len(sides))
        for row, box in zip(self._sides, places, strict=True):
            row[: len(box)] = [sides[side] for side in box]
        self._some: dict[bytes, tuple[Any, Any]] = {}

    @property
    def count(self) -> int:
        return len(self._sides)

    def _inside(self, x: Array, boxes: Any = ALL) -> Bits:
        """Boxes x rows, with 8 rows to a byte."""
        sides = self._sides[boxes]
        holds = np.packbits(x[self._features] <= self._thresholds, axis=1) ^ self._flips
        inside: Bits = holds[sides[:, 0]]
        for further in sides.T[1:]:
            deeper = np.flatnonzero(further != len(holds) - 1)
            inside[deeper] &= holds[further[deeper]]
        return inside

    def _means(self, x: Array, steps: Any, boxes: Any) -> Array:
        from scipy.special import ndtr

        inside = np.unpackbits(self._inside(x, boxes), axis=1, count=x.shape[1])
        values: Array = steps @ inside.astype(np.float32)
        return ndtr(values + np.float32(self._origin)) if self._is_probit else values + self._origin

    def means(self, x: Array, draws: Any = ALL) -> Array:
        """The steps are added in single precision."""
        if draws is ALL:
            return self._means(x, self._singles, ALL)
        if (key := np.asarray(draws).tobytes()) not in self._some:
            steps = self._singles[draws]
            boxes = np.unique(steps.indices)
            self._some[key] = steps[:, boxes], boxes
        return self._means(x, *self._some[key])

    def central(self, x: Array) -> Array:
        """The value at the posterior mean of the trees' sum."""
        steps = self._singles.mean(axis=0).astype(np.float32)
        found = in_parallel(
            lambda rows: self._means(x[:, rows], steps, ALL), batches(x.shape[1], self.batch_rows)
        )
        return np.concatenate(list(found)).astype(float)

    def sums(self, x: Array, weights: Array) -> Array:
        """Without a link, the weight in each box is enough."""
        if self._is_probit:
            return super().sums(x, weights)

        def of_batch(rows: slice) -> Array:
            inside = self._inside(x[:, rows])
            return np.array([_weigh(inside, own) for own in weights[:, rows]]).T

        in_boxes = sum(in_parallel(of_batch, batches(x.shape[1], 4 * self.batch_rows)))
        found: Array = self._steps @ in_boxes + self._origin * weights.sum(axis=1)
        return found


def _weigh(inside: Bits, weights: Array) -> Array:
    """Each box's weight. A table for each byte gives the weight of any 8 rows at once."""
    if not weights.any():
        return np.zeros(len(inside))
    if not weights[weights != weights.max()].any():  # all 0 or the same, so counting will do
        counts = np.bitwise_count(inside & np.packbits(weights != 0)).sum(axis=1, dtype=np.int32)
        return np.asarray(counts * weights.max())
    padded = np.zeros(8 * inside.shape[1])
    padded[: len(weights)] = weights
    tables = padded.reshape(-1, 8) @ _BITS_OF_BYTES
    total = np.zeros(len(inside))
    for table, column in zip(tables, np.ascontiguousarray(inside.T), strict=True):
        total += table.take(column)
    return total
