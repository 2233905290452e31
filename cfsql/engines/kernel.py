"""Sums of cross-products in NumPy, for designs too wide for one SUM each."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cfsql.builder.nodes import Array

ONES = "1"


class Product(NamedTuple):
    """The matrix of `SUM(left * right * weight)`, by column name. `ONES` is a column of ones."""

    left: tuple[str, ...]
    right: tuple[str, ...]
    weight: str


# The values of the grouping columns and, for each product, an array of groups x left x right.
Crossed = tuple[list[tuple[int, ...]], list[Array]]


def count_terms(products: Sequence[Product]) -> int:
    return sum(len(product.left) * len(product.right) for product in products)


def cross_batches(
    batches: Iterable[Mapping[str, Array]], products: Sequence[Product], by: Sequence[str]
) -> Crossed:
    groups: dict[tuple[int, ...], list[Array]] = {}
    for batch in batches:
        for group, columns in _split(batch, by):
            sums = _cross(columns, products)
            known = groups.get(group)
            groups[group] = sums if known is None else list(map(np.add, known, sums))
    shapes = [(len(groups), len(product.left), len(product.right)) for product in products]
    return list(groups), [
        np.array([sums[index] for sums in groups.values()]).reshape(shape)
        for index, shape in enumerate(shapes)
    ]


def _split(
    batch: Mapping[str, Array], by: Sequence[str]
) -> Iterable[tuple[tuple[int, ...], Mapping[str, Array]]]:
    if not by:
        yield (), batch
        return
    codes = np.array([batch[name] for name in by], dtype=np.int64)
    order = np.lexsort(codes)
    changes = np.flatnonzero(np.diff(codes[:, order]).any(axis=0)) + 1
    for rows in np.split(order, changes):
        yield tuple(codes[:, rows[0]].tolist()), {name: batch[name][rows] for name in batch}


def _cross(batch: Mapping[str, Array], products: Sequence[Product]) -> list[Array]:
    columns = {**batch, ONES: np.ones(len(next(iter(batch.values()))))}
    sides = {side for product in products for side in (product.left, product.right)}
    matrices = {side: np.array([columns[name] for name in side]) for side in sides}
    sums = []
    for left, right, weight in products:
        if len(left) < len(right):
            sums.append(np.dot(matrices[left] * columns[weight], matrices[right].T))
        else:
            sums.append(np.dot(matrices[left], (matrices[right] * columns[weight]).T))
    return sums
