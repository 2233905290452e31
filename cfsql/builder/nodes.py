"""A calculation over the rows of the stack, as a graph of formulas.

Nodes are interned: two that are built alike are one object. So whatever several estimates share,
such as a propensity score or a sum of weights, is computed once. `compose.py` builds them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from cfsql.builder.formulas import Formula, inline

Array = NDArray[np.float64]

_LIVE: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()


class _Interned(type):
    def __call__(cls, *fields: object) -> Any:
        key = (cls, *fields)
        node = _LIVE.get(key)
        if node is None:
            node = _LIVE[key] = super().__call__(*fields)
        return node


class Node:
    """A value for each row. Every number is a double, and no value is NULL on analysed rows."""

    @property
    def inputs(self) -> tuple[Node, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Column(Node, metaclass=_Interned):
    name: str


@dataclass(frozen=True, eq=False)
class Number(Node, metaclass=_Interned):
    value: float


@dataclass(frozen=True, eq=False)
class Keyword(Node, metaclass=_Interned):
    """TRUE, FALSE or a whole-number code, which every dialect writes alike."""

    text: str


ZERO, ONE = Number(0.0), Number(1.0)
TRUE: Node = Keyword("TRUE")
FALSE: Node = Keyword("FALSE")


@dataclass(frozen=True, eq=False)
class Call(Node, metaclass=_Interned):
    formula: Formula
    arguments: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Sum(Node, metaclass=_Interned):
    """Any number of terms, added."""

    terms: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.terms


@dataclass(frozen=True, eq=False)
class Pick(Node, metaclass=_Interned):
    """The value at a row's code, counted from 0."""

    code: Node
    values: tuple[float, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.code,)


@dataclass(frozen=True, eq=False)
class Key(Node, metaclass=_Interned):
    """A partition of the rows by some codes. As a node, it is the position of the row's part."""

    codes: tuple[Node, ...]
    parts: tuple[tuple[int, ...], ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.codes


EVERYONE = Key((), ((),))


@dataclass(frozen=True, eq=False)
class Dummy(Node, metaclass=_Interned):
    """1 where a code is at one of its `size` levels, and 0 elsewhere."""

    code: Node
    level: int
    size: int

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.code,)


@dataclass(frozen=True, eq=False)
class Matrix(Node, metaclass=_Interned):
    """Columns side by side, for engines that compute on arrays."""

    columns: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.columns


@dataclass(frozen=True, eq=False)
class Summed(Node, metaclass=_Interned):
    """The sum over a batch, for engines that compute on arrays. Its rows need not be kept."""

    node: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        is_product = isinstance(self.node, Call) and self.node.formula is inline("a * b")
        return self.node.inputs if is_product else (self.node,)


@dataclass(frozen=True, eq=False)
class Dot(Node, metaclass=_Interned):
    """A linear predictor."""

    columns: tuple[Node, ...]
    coefficients: tuple[float, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.columns


class Block(Node):
    """A quantity that is estimated from the rows, so that each row has an influence on it.

    A row moves the block by `solve(columns * summand)`, within its part of `key`.
    """

    key: Key
    summand: Node
    columns: tuple[Node, ...] = (ONE,)

    @property
    def origin(self) -> Block:
        """The block that was estimated, if this one only applies it to other columns."""
        return self

    @property
    def slope(self) -> Node:
        """How the row's value changes with the block's linear predictor."""
        return ONE

    def solve(self, sums: Array) -> Array:
        return sums


@dataclass(frozen=True, eq=False)
class Total(Block, metaclass=_Interned):
    """The sum over the row's part of the key."""

    summand: Node
    key: Key

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.summand, *self.key.codes)


@dataclass(frozen=True, eq=False)
class Running(Node, metaclass=_Interned):
    """A column of `order/running_sums.sql`: a mass, summed up to the row's score in its part."""

    column: str
    mass: Node
    score: Node
    key: Key
    # The mass is 0 on all other rows, and nothing depends on the sum there.
    rows: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.mass, self.score, *self.key.codes)


class Cumulative(Running):
    """A running sum through which slopes are taken."""


@dataclass(frozen=True, eq=False)
class Held(Node, metaclass=_Interned):
    """A value that is held fixed when slopes are taken."""

    node: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.node,)


class Partner(Held):
    """The other end of a pair. A sum over pairs moves twice as fast as it does with that held."""


@dataclass(frozen=True, eq=False)
class Named(Node, metaclass=_Interned):
    """A value with the name and comment that it has in a readable script."""

    node: Node
    name: str
    comment: str = ""

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.node,)


@dataclass(frozen=True, eq=False)
class Least(Node, metaclass=_Interned):
    """The least value that is not NULL in the row's part. Only `Refitted.again` may read one."""

    value: Node
    key: Key

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.value, *self.key.codes)


@dataclass(frozen=True, eq=False)
class Refitted(Node, metaclass=_Interned):
    """A value that a bootstrap replicate computes by another formula."""

    node: Node
    again: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.node,)


@dataclass(frozen=True, eq=False)
class Joined(Node, metaclass=_Interned):
    """A column of another relation, at the row where its columns `on` equal `values`."""

    relation: str
    on: tuple[str, ...]
    values: tuple[Node, ...]
    column: str

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.values


@dataclass(eq=False)
class Fit(Block):
    """A fitted regression. Its value is the prediction."""

    prediction: Node
    inverse_information: Callable[[Array], Array]
    columns: tuple[Node, ...] = (ONE,)
    fitted: Fit | None = None
    key: Key = EVERYONE
    # The offset and the columns that are themselves estimated, each with its coefficient.
    moving: tuple[tuple[Node, float], ...] = ()
    # These two read the fit itself, so they are set once it exists.
    summand: Node = field(init=False)
    variance: Node = field(init=False)

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (self.prediction,)

    @property
    def origin(self) -> Block:
        return self.fitted or self

    @property
    def slope(self) -> Node:
        return self.variance

    def solve(self, sums: Array) -> Array:
        return self.inverse_information(sums)


@dataclass(eq=False)
class Coefficient(Node):
    """A weighted sum of a regression's coefficients. Each group may have a regression, or none."""

    fits: tuple[Fit | None, ...]
    loadings: Array
    values: Array


def beneath(roots: Iterable[Node]) -> Iterator[Node]:
    """The roots and all that they read, each after its inputs."""
    return walk(roots, lambda node: node.inputs)


def walk(roots: Iterable[Node], inputs: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """Each node that the roots lead to, once, and after all that it leads to."""
    seen: set[Node] = set()
    path: list[Node] = []
    unread: list[Iterator[Node]] = [iter(list(roots))]
    while unread:
        for node in unread[-1]:
            if node not in seen:
                seen.add(node)
                if below := inputs(node):
                    path.append(node)
                    unread.append(iter(below))
                    break
                yield node
        else:
            unread.pop()
            if path:
                yield path.pop()
