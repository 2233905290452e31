"""Evaluates graphs of formulas on some rows of the stack."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cfsql.builder import text
from cfsql.builder.compose import both, combine, per_part
from cfsql.builder.layers import select
from cfsql.builder.nodes import (
    EVERYONE,
    ONE,
    TRUE,
    Array,
    Block,
    Column,
    Dummy,
    Joined,
    Key,
    Node,
    Running,
    Total,
    walk,
)
from cfsql.builder.slopes import compute
from cfsql.engines.base import ONES, Engine, Product, Row
from cfsql.engines.kernel import Crossed

# Keeps a query within PostgreSQL's 1,664 columns, beside the widest design.
MOST_OUTPUTS = 200

# The measures of `Rows.aggregate`.
SUM, MIN, MAX = "SUM({})", "MIN({})", "MAX({})"
COUNT_IF, LARGEST = "COUNT(CASE WHEN {} THEN 1 END)", "MAX(ABS({}))"


class Cross(NamedTuple):
    """The matrix of `SUM(left * right * weight)`."""

    left: tuple[Node, ...]
    right: tuple[Node, ...]
    weight: Node


# For each key, its part in each group; and for each cross, an array of groups x left x right.
Sums = tuple[dict[Key, NDArray[np.intp]], list[Array]]


class Rows:
    """The rows of a table that meet a condition, and the totals that are known over them."""

    def __init__(self, engine: Engine, table: str, where: Node = TRUE) -> None:
        self.engine = engine
        self.table = table
        self.where = where
        self.totals: dict[Node, Array] = {}
        self._known: dict[Node, Node] = {}
        self._sorted: list[str] = []

    def select(self, outputs: Mapping[str, Node], where: Node = TRUE) -> str:
        """A query for some nodes. The totals and running sums that they read are computed now."""
        self.settle(outputs.values())
        self._sort([node for node in self._unknown(outputs.values()) if isinstance(node, Running)])
        return select(
            outputs, self.table, both(self.where, where), self.engine.dialect, self._known
        )

    def substitute(self, node: Node, other: Node) -> None:
        """Let `other`, whose totals and running sums are known by then, stand for a node."""
        self._known[node] = other

    @contextmanager
    def computed(self, outputs: Mapping[str, Node], where: Node = TRUE) -> Iterator[str]:
        """As `select`, for a query that is run within the block."""
        yield self.select(outputs, where)

    def aggregate(
        self,
        measures: Sequence[tuple[str, Node]],
        by: Sequence[Node] = (),
        where: Node = TRUE,
        limit: int | None = None,
    ) -> list[Row]:
        """The `by` values, then measures such as `(MIN, node)`, for each group."""
        names = column_names([*by, *(node for _, node in measures)])
        query = self.select({name: node for node, name in names.items()}, where)
        columns = [function.format(names[node]) for function, node in measures]
        return self.engine.query(text.aggregate(query, columns, [names[b] for b in by], limit))

    def cross(self, crosses: Sequence[Cross], keys: Iterable[Key] = (), where: Node = TRUE) -> Sums:
        """Sums of cross-products in one pass, grouped by all the keys together."""
        keys = list(dict.fromkeys([EVERYONE, *keys]))
        codes = list(dict.fromkeys(code for key in keys for code in key.codes))
        groups, sums = self._cross(crosses, codes, where, prod(len(key.parts) for key in keys))
        parts = {}
        for key in keys:
            position = {part: index for index, part in enumerate(key.parts)}
            places = [codes.index(code) for code in key.codes]
            found = [position[tuple(group[place] for place in places)] for group in groups]
            parts[key] = np.array(found, dtype=np.intp)
        return parts, sums

    def _cross(
        self, crosses: Sequence[Cross], codes: Sequence[Node], where: Node, parts: int
    ) -> Crossed:
        """The codes take up to `parts` values together."""
        used = [node for left, right, weight in crosses for node in (*left, *right, weight)]
        names = column_names([*codes, *(node for node in used if node is not ONE)])
        name = (names | {ONE: ONES}).__getitem__
        factors = {own: node.code for node, own in names.items() if isinstance(node, Dummy)}
        products = [
            Product(tuple(map(name, left)), tuple(map(name, right)), name(weight), factors)
            for left, right, weight in crosses
        ]
        with self.computed({n: node for node, n in names.items()} or {"one": ONE}, where) as query:
            return self.engine.cross(query, products, [names[code] for code in codes])

    def measure(
        self, totals: Sequence[Total], crosses: Sequence[Cross] = (), keys: Iterable[Key] = ()
    ) -> Sums:
        """As `cross`, and learn some totals in the same pass."""
        own = [Cross((ONE,), (ONE,), total.summand) for total in totals]
        parts, sums = self.cross([*own, *crosses], [*(total.key for total in totals), *keys])
        for total, found in zip(totals, sums, strict=False):
            values = np.bincount(parts[total.key], found[:, 0, 0], len(total.key.parts))
            self.totals[total] = values.astype(float)
        return parts, sums[len(totals) :]

    def stages(self, blocks: Iterable[Block]) -> Iterator[list[Block]]:
        """The blocks and the unknown totals that they read, in batches that each take one pass.

        The caller measures a batch's totals before it asks for the next.
        """
        blocks = list(blocks)
        below = self._unknown(block.summand for block in blocks)
        waiting = {
            block: [node for node in self._unknown([block.summand]) if isinstance(node, Total)]
            for block in [*blocks, *(node for node in below if isinstance(node, Total))]
        }
        while waiting:
            ready = [b for b, needs in waiting.items() if all(n in self.totals for n in needs)]
            yield ready[: MOST_OUTPUTS // 4]
            for block in ready[: MOST_OUTPUTS // 4]:
                del waiting[block]

    def settle(self, nodes: Iterable[Node]) -> None:
        """Learn every total that the nodes read."""
        for stage in self.stages(node for node in self._unknown(nodes) if isinstance(node, Total)):
            self.measure([block for block in stage if isinstance(block, Total)])

    def value(self, node: Node) -> Array:
        """A formula of totals, for each part of their key."""
        self.settle([node])
        return compute(node, self.totals)

    def _unknown(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes, and all that they read, down to what is known."""
        found = []
        for node in walk(nodes, lambda n: () if n in self.totals or n in self._known else n.inputs):
            if isinstance(node, Total) and node in self.totals and node not in self._known:
                self._known[node] = per_part(node.key, self.totals[node])
            if node not in self._known:
                found.append(node)
        return found

    def _sort(self, sums: list[Running]) -> None:
        """Materialise running sums: one narrow sort for all that share a score."""
        for batch in batches_of(sums, lambda mass: self._unknown([mass])):
            score, key = batch[0].score, batch[0].key
            masses = list(dict.fromkeys(node.mass for node in batch))
            on = {f"grp_{index}": code for index, code in enumerate(key.codes)} | {"g": score}
            query = self.select(on | {f"m_{index}": mass for index, mass in enumerate(masses)})
            repeat = {"grp": len(key.codes), "m": len(masses)}
            running = self.engine.running_sums(query, repeat, self.select({"g": score}))
            columns = {node: f"{node.column}_{masses.index(node.mass)}" for node in batch}
            wanted = text.aggregate(running, [*on, *dict.fromkeys(columns.values())])
            self._sorted.append(self.engine.checkpoint("ranks", wanted))
            for node, column in columns.items():
                self._known[node] = Joined(self._sorted[-1], tuple(on), tuple(on.values()), column)

    def forget(self, nodes: Iterable[Node]) -> None:
        """Let some running sums be found again."""
        for node in nodes:
            self._known.pop(node, None)

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Running sums that are found within it are not kept, as each is as long as the data."""
        known, tables = set(self._known), len(self._sorted)
        try:
            yield
        finally:
            self._drop_sorted(known, tables)

    def release(self) -> None:
        """Drop the sorted tables."""
        self._drop_sorted(set(), 0)

    def _drop_sorted(self, kept: set[Node], tables: int) -> None:
        self.forget([n for n in self._known if isinstance(n, Running) and n not in kept])
        while self._sorted[tables:]:
            self.engine.drop(self._sorted.pop())

    @contextmanager
    def apart(self, outputs: Mapping[str, Node], where: Node, rate: Node) -> Iterator["Rows"]:
        """Some columns in a table of their own, for rows that are each drawn at a rate.

        They may come sorted by the first.
        """
        if rate is ONE:
            query = self.select(outputs, where)
        else:
            rated = f"({self.select({**outputs, 'rate': rate}, where)}) AS rated"
            drawn = combine("RANDOM() < rate", rate=Column("rate"))
            query = select({n: Column(n) for n in outputs}, rated, drawn, self.engine.dialect, {})
        table = self.engine.materialise("apart", query)
        try:
            yield type(self)(self.engine, table)
        finally:
            self.engine.drop(table)


def batches_of(
    sums: Sequence[Running], unknown: Callable[[Node], Iterable[Node]]
) -> Iterator[list[Running]]:
    """Running sums that share a sort. Each batch comes after those that its masses read."""
    waiting = {node: set(unknown(node.mass)) & set(sums) for node in sums}
    while waiting:
        ready = [node for node, needs in waiting.items() if not needs & waiting.keys()]
        order = attrgetter("score", "key", "rows")
        batch = [node for node in ready if order(node) == order(ready[0])]
        yield batch
        for node in batch:
            del waiting[node]


def column_names(nodes: Iterable[Node]) -> dict[Node, str]:
    return {node: f"c{index}" for index, node in enumerate(dict.fromkeys(nodes))}
