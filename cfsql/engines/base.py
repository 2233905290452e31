"""What cfsql asks of a database."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from cfsql.builder import text
from cfsql.builder.relations import relation
from cfsql.engines.kernel import Crossed

if TYPE_CHECKING:
    import pyarrow as pa

Kind = Literal["integer", "number", "boolean", "text", "other"]
Row = tuple[Any, ...]

ONES = "1"


class Product(NamedTuple):
    """The matrix of `SUM(left * right * weight)`, by column name. `ONES` is a column of ones."""

    left: tuple[str, ...]
    right: tuple[str, ...]
    weight: str


class Engine(ABC):
    """Runs queries, and owns the temporary relations of one study."""

    dialect: str
    # Whether PERCENTILE_CONT is cheap, and needs no single machine to hold the column.
    has_percentiles = True

    def __init__(self) -> None:
        self._prefix = f"cfsql_{secrets.token_hex(4)}"
        self._made = 0
        self.owned: list[str] = []

    @abstractmethod
    def query(self, sql: str) -> list[Row]: ...

    @abstractmethod
    def kinds(self, sql: str) -> list[tuple[str, Kind]]:
        """The name and kind of each column of a query, without running it."""

    @abstractmethod
    def _materialise(self, name: str, sql: str) -> None: ...

    @abstractmethod
    def _load(self, name: str, frame: pa.Table) -> None: ...

    @abstractmethod
    def _drop(self, name: str) -> None: ...

    def _new_name(self, purpose: str) -> str:
        self._made += 1
        self.owned.append(f"{self._prefix}_{purpose}_{self._made}")
        return self.owned[-1]

    def materialise(self, purpose: str, sql: str) -> str:
        """Keep the rows of a query in a temporary relation, and give its name."""
        name = self._new_name(purpose)
        self._materialise(name, sql)
        return name

    def load(self, purpose: str, frame: pa.Table) -> str:
        """Take a frame in as a temporary relation, and give its name."""
        name = self._new_name(purpose)
        self._load(name, frame)
        return name

    def drop(self, name: str) -> None:
        self._drop(name)
        self.owned.remove(name)

    def close(self) -> None:
        for name in self.owned[::-1]:
            self.drop(name)

    def running_sums(self, masses: str, repeat: Mapping[str, int]) -> str:
        return relation("order/running_sums", self.dialect, {"masses": masses}, repeat)

    def cross(self, sql: str, products: Sequence[Product], by: Sequence[str]) -> Crossed:
        """Sums of cross-products of a query's columns, for each value of `by`."""
        terms: dict[tuple[str, ...], int] = {}
        places = [
            [
                [
                    terms.setdefault(tuple(sorted((left, right, product.weight))), len(terms))
                    for right in product.right
                ]
                for left in product.left
            ]
            for product in products
        ]
        factors = [" * ".join(name for name in term if name != ONES) or ONES for term in terms]
        rows = self._sums(sql, [f"SUM({term})" for term in factors], by)
        sums = np.array([row[len(by) :] for row in rows], dtype=float).reshape(-1, len(terms))
        return [row[: len(by)] for row in rows], [sums[:, place] for place in places]

    def _sums(self, sql: str, sums: list[str], by: Sequence[str]) -> list[Row]:
        return self.query(text.aggregate(sql, sums, by))
