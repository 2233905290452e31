"""Cross-products in NumPy, for rows that are in this process."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cfsql.builder.nodes import Array

# For each value of the grouping columns, a matrix for each product.
Groups = dict[tuple[int, ...], list[Array]]
# The values of the grouping columns and, for each product, an array of groups x left x right.
Crossed = tuple[list[tuple[int, ...]], list[Array]]

_MOST_RUNS = 64


class Factors(NamedTuple):
    """Two matrices of columns x rows, where None is a column of ones, and a weight for each row."""

    left: Array | None
    right: Array | None
    weight: Array


def cross(codes: Sequence[Array], products: Sequence[Factors]) -> Groups:
    """The sums of `left * right * weight` over one batch, for each value of its codes."""
    # Products of one matrix with several weights take one multiplication.
    alike: dict[int, list[int]] = {}
    for at, (left, right, _) in enumerate(products):
        if left is not None and right is None:
            alike.setdefault(id(left), []).append(at)
    groups = {}
    for group, rows in split(codes):
        matrices = {id(m): m for product in products for m in product[:2] if m is not None}
        taken = {key: matrix[:, rows] for key, matrix in matrices.items()}
        with np.errstate(all="ignore"):
            found: dict[int, Array] = {}
            for key, places in alike.items():
                if len(places) > 2:
                    weights = np.array([products[at].weight[rows] for at in places])
                    found |= zip(places, (weights @ taken[key].T)[:, :, None], strict=True)
            groups[group] = [
                found[at] if at in found else _product(taken.get(id(a)), taken.get(id(b)), w[rows])
                for at, (a, b, w) in enumerate(products)
            ]
    return groups


def combine(batches: Iterable[Groups], shapes: Sequence[tuple[int, int]]) -> Crossed:
    groups: Groups = {}
    for batch in batches:
        for group, sums in batch.items():
            groups[group] = list(map(np.add, groups[group], sums)) if group in groups else sums
    return list(groups), [
        np.array([sums[at] for sums in groups.values()]).reshape(len(groups), *shape)
        for at, shape in enumerate(shapes)
    ]


def _product(left: Array | None, right: Array | None, weight: Array) -> Any:
    if left is None:
        return weight.sum(keepdims=True) if right is None else np.dot(right, weight)
    if right is None:
        return np.dot(left, weight)[:, None]
    # Rows are in order of their arm, and a weight is often 0 outside one.
    has_weight = weight != 0
    rows = slice(has_weight.argmax(), len(weight) - has_weight[::-1].argmax())
    left, right = left[:, rows], right[:, rows]
    if len(left) <= len(right):
        return np.matmul(left * weight[rows], right.T)
    return np.matmul(left, (right * weight[rows]).T)


def split(codes: Sequence[Array]) -> Iterator[tuple[tuple[int, ...], NDArray[np.intp] | slice]]:
    """Each value of some codes, and its rows: a slice, if those of every value lie side by side."""
    if not codes:
        yield (), slice(None)
        return
    matrix = np.array(codes, dtype=np.int16)
    starts = np.flatnonzero(np.r_[True, (matrix[:, 1:] != matrix[:, :-1]).any(axis=0)])
    if len(starts) <= _MOST_RUNS:
        runs = pairwise([*starts.tolist(), matrix.shape[1]])
        slices = {tuple(matrix[:, start].tolist()): slice(start, end) for start, end in runs}
        if len(slices) == len(starts):
            yield from slices.items()
            return
    order = np.lexsort(matrix)
    changes = np.flatnonzero(np.diff(matrix[:, order]).any(axis=0)) + 1
    for rows in np.split(order, changes):
        yield tuple(matrix[:, rows[0]].tolist()), rows
