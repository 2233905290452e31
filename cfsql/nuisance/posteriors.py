"""Posterior draws of a regression function, scored a batch of rows at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from cfsql.builder.nodes import Array
from cfsql.engines.threads import in_parallel

ALL = slice(None)


def batches(rows: int, length: int) -> list[slice]:
    return [slice(start, start + length) for start in range(0, rows, length)]


class Posterior(ABC):
    """Features come as a matrix of columns x rows.

    Attributes:
        size: The number of draws, chain after chain.
        variances: Each draw's residual variance, or None for a binary response.
    """

    size: int
    chains, seed = 1, 0
    variances: Array | None = None
    batch_rows = 512

    @abstractmethod
    def means(self, x: Array, draws: Any = ALL) -> Array:
        """Draws x rows, on the scale of the response. For a few rows, or a few draws."""

    def each_batch(self, x: Array) -> Iterator[tuple[slice, Array]]:
        """All the draws, for a few rows at a time."""
        return in_parallel(
            lambda rows: (rows, self.means(x[:, rows])), batches(x.shape[1], self.batch_rows)
        )

    def some(self, x: Array, draws: Any) -> Array:
        found = in_parallel(
            lambda rows: self.means(x[:, rows], draws), batches(x.shape[1], 2 * self.batch_rows)
        )
        return np.concatenate(list(found), axis=1)

    def sums(self, x: Array, weights: Array) -> Array:
        """Draws x the rows of `weights`: each weighted sum of the means."""

        def of_batch(rows: slice) -> Array:
            means = self.means(x[:, rows])
            return (means @ weights[:, rows].T.astype(means.dtype)).astype(float)

        return sum(
            in_parallel(of_batch, batches(x.shape[1], self.batch_rows)),
            np.zeros((self.size, len(weights))),
        )
