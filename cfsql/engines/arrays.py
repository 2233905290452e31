"""What each kind of node means on NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cfsql.builder.nodes import (
    FALSE,
    TRUE,
    Call,
    Dot,
    Dummy,
    Fit,
    Held,
    Key,
    Keyword,
    Matrix,
    Named,
    Node,
    Number,
    Pick,
    Refitted,
    Sum,
    Summed,
    walk,
)

if TYPE_CHECKING:
    import pyarrow as pa

Vector = NDArray[Any]


def to_vector(column: pa.Array) -> Vector:
    """Without a copy where it can be, and without pandas, which takes a second to import."""
    if column.null_count == 0 and column.type.id in _fixed_width_types():
        return np.from_dlpack(column)
    return pl.Series(column).to_numpy()


@cache
def _fixed_width_types() -> set[int]:
    import pyarrow as pa

    return {kind.id for kind in (pa.float64(), pa.int32(), pa.int64())}


def to_vectors(table: pa.Table) -> list[Vector]:
    return [to_vector(column.combine_chunks()) for column in table.columns]


@np.errstate(all="ignore")
def evaluate(outputs: Sequence[Node], given: Mapping[Node, Vector], size: int) -> list[Vector]:
    """The outputs on `size` rows, from the columns that they read."""
    values: dict[Node, Any] = dict(given)
    for node in walk(outputs, lambda node: () if node in given else node.inputs):
        if node not in given:
            values[node] = value_of(node, [values[argument] for argument in node.inputs], size)
    return [v if np.ndim(v := values[output]) else np.full(size, v) for output in outputs]


def value_of(node: Node, arguments: list[Any], size: int) -> Any:
    """A node's value on `size` rows, from those of its inputs. A constant stays a scalar."""
    match node:
        case Call():
            return node.formula.function(dict(zip(node.formula.inputs, arguments, strict=True)))
        case Number():
            return np.float64(node.value)
        case Keyword():
            return np.bool_(node is TRUE) if node in (TRUE, FALSE) else int(node.text)
        case Sum():
            return _added(arguments)
        case Summed():
            if len(arguments) == 2 and all(np.ndim(own) for own in arguments):
                return np.dot(*arguments)[None]
            scale = math.prod(own for own in arguments if not np.ndim(own))
            rows = [own.sum() for own in arguments if np.ndim(own)]
            return np.array([scale * (rows[0] if rows else size)])
        case Dot():
            return _added(map(np.multiply, node.coefficients, arguments))
        case Matrix():
            matrix = np.empty((len(arguments), size))
            for row, column in zip(matrix, arguments, strict=True):
                row[:] = column
            return matrix
        case Dummy():
            return np.asarray(arguments[0] == node.level, float)
        case Pick():
            return np.array(node.values)[arguments[0]]
        case Key():
            return _position(node, arguments)
    assert isinstance(node, Fit | Held | Named | Refitted), node
    return arguments[0]


def _added(terms: Iterable[Any]) -> Any:
    total: Any = np.float64(0)
    for at, term in enumerate(terms):
        fits = at > 1 and np.ndim(total) and np.shape(term) in ((), total.shape)
        total = np.add(total, term, out=total if fits else None, dtype=float) if at else term
    return total


def _position(key: Key, codes: list[Vector]) -> Any:
    if len(codes) <= 1:
        return codes[0] if codes else 0
    # Numbering the known beginnings of the parts, one code at a time, cannot overflow.
    parts, own, position = np.array(key.parts), np.zeros(len(key.parts), int), 0
    for code, levels in zip(codes, parts.T, strict=True):
        known, own = np.unique(own * (levels.max() + 1) + levels, return_inverse=True)
        position = np.searchsorted(known, position * (levels.max() + 1) + code)
    return position
