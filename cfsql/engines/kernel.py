"""Cross-products and running sums in NumPy, for rows that are in this process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from cfsql.builder.nodes import Array

_WIDE = 40
_usual_threads: list[int] = []

# The values of the grouping columns and, for each product, an array of groups x left x right.
Crossed = tuple[list[tuple[int, ...]], list[Array]]


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


def blas_threads(width: int = 0) -> AbstractContextManager[object]:
    """One thread for narrow matrices: more gain nothing, and spin while DuckDB wants the cores."""
    if not _usual_threads:
        _usual_threads.append(max((pool["num_threads"] for pool in _blas().info()), default=1))
    limit: AbstractContextManager[object] = _blas().limit(
        limits=_usual_threads[0] if width > _WIDE else 1, user_api="blas"
    )
    return limit


class Factors(NamedTuple):
    """Two matrices of columns x rows, where None is a column of ones, and a weight for each row."""

    left: Array | None
    right: Array | None
    weight: Array


def cross(
    batches: Iterable[tuple[Sequence[Array], Sequence[Factors]]], shapes: Sequence[tuple[int, int]]
) -> Crossed:
    """The sums of `left * right * weight` over batches, each with its grouping columns."""
    groups: dict[tuple[int, ...], list[Array]] = {}
    with np.errstate(all="ignore"):
        for codes, products in batches:
            for group, rows in _split(codes):
                if group not in groups:
                    groups[group] = [np.zeros(shape) for shape in shapes]
                taken = {
                    id(m): m[:, rows] for product in products for m in product[:2] if m is not None
                }
                for total, (left, right, weight) in zip(groups[group], products, strict=True):
                    total += _product(taken.get(id(left)), taken.get(id(right)), weight[rows])
    return list(groups), [
        np.array([sums[at] for sums in groups.values()]).reshape(len(groups), *shape)
        for at, shape in enumerate(shapes)
    ]


def _product(left: Array | None, right: Array | None, weight: Array) -> Array:
    if left is None:
        return weight.sum(keepdims=True) if right is None else np.dot(right, weight)
    return np.dot(left, weight)[:, None] if right is None else np.dot(left * weight, right.T)


def _split(codes: Sequence[Array]) -> Iterator[tuple[tuple[int, ...], NDArray[np.intp] | slice]]:
    if not codes:
        yield (), slice(None)
        return
    matrix = np.array(codes, dtype=np.int16)
    order = np.lexsort(matrix)
    changes = np.flatnonzero(np.diff(matrix[:, order]).any(axis=0)) + 1
    for rows in np.split(order, changes):
        yield tuple(matrix[:, rows[0]].tolist()), rows


def running_sums(
    score: Array, part: Array, masses: Iterable[Array]
) -> Iterator[tuple[Array, Array]]:
    """For each mass, and each row: the sum up to the row's score in its part, and that at it."""
    order = np.argsort(score)
    if part.any():
        order = order[np.argsort(part[order].astype(np.int16), kind="stable")]
        part = part[order]
    new_part = np.r_[True, part[1:] != part[:-1]]
    score = score[order]
    new_tie = new_part | np.r_[True, score[1:] != score[:-1]]
    tie_of_row = np.empty(len(order), np.intp)
    tie_of_row[order] = np.cumsum(new_tie) - 1
    first_ties = np.flatnonzero(new_part[new_tie])
    for mass in masses:
        tied = np.bincount(tie_of_row, mass)
        upto = np.concatenate([np.cumsum(within) for within in np.split(tied, first_ties[1:])])
        yield upto[tie_of_row], tied[tie_of_row]
