"""What cfsql asks of a database."""

from __future__ import annotations

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from sqlglot import exp

from cfsql.builder import text
from cfsql.builder.relations import relation
from cfsql.engines.kernel import Crossed
from cfsql.errors import EngineError

if TYPE_CHECKING:
    import pyarrow as pa

# A `single` is a float of 32 bits, and a `number` any other that is not whole.
Kind = Literal["integer", "number", "single", "boolean", "text", "other"]
NUMBERS: tuple[Kind, ...] = ("integer", "number", "single")
Row = tuple[Any, ...]
# Takes the statement that reverses a step, for an engine that has no transactions.
Undo = Callable[[str], None]

ONES = "1"
# Planning time grows with the square of the number of sums in a query.
_MOST_SUMS = 1_000


class Product(NamedTuple):
    """The matrix of `SUM(left * right * weight)`, by column name. `ONES` is a column of ones."""

    left: tuple[str, ...]
    right: tuple[str, ...]
    weight: str
    # The factor of each column that is a dummy. Two dummies of one factor are never both 1.
    factors: Mapping[str, object]


class Engine(ABC):
    """Runs queries, and owns the temporary relations of one study."""

    dialect: str
    # Whether the connection is the user's, who can then see the temporary relations.
    borrowed = False
    # Whether PERCENTILE_CONT is cheap, and needs no single machine to hold the column.
    has_percentiles = True
    has_transactions = True
    row_id = "ROW_NUMBER() OVER ()"
    # From this many rows on, a fit in SQL gains by starting from a subsample.
    rows_for_pilot = 0
    # Whether `scored` can run a Python function where the rows are.
    runs_python = False
    # Whether a materialised relation still reads those that it was made from.
    views_need_their_sources = False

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

    def checkpoint(self, purpose: str, sql: str) -> str:
        """As `materialise`, for short-lived relations of which each may read all the earlier."""
        return self.materialise(purpose, sql)

    def load(self, purpose: str, frame: pa.Table) -> str:
        """Take a frame in as a temporary relation, and give its name."""
        name = self._new_name(purpose)
        self._load(name, frame)
        return name

    def new_column(self) -> str:
        """A name that no column of this study has had."""
        self._made += 1
        return f"scored_{self._made}"

    @abstractmethod
    def arrow(self, sql: str) -> pa.Table:
        """The rows of a query, in this process."""

    def scored(self, sql: str, scorer: Callable[[Any], Any]) -> str:
        """A relation of `row_id` and `value`: a function of a query's other columns."""
        raise NotImplementedError

    def schema_names(self, schema: str) -> tuple[str, str]:
        """How statements name a schema, and how its own views begin the names of its tables."""
        name = exp.to_identifier(schema, quoted=True).sql(self.dialect)
        return name, f"{name}."

    @contextmanager
    def transaction(self) -> Iterator[Undo]:
        """All that is done within it takes effect, or none."""
        self.query("BEGIN")
        try:
            yield lambda statement: None
        except BaseException:
            with suppress(EngineError):
                self.query("ROLLBACK")
            raise
        self.query("COMMIT")

    def replace_view(self, name: str, sql: str, exists: bool, undo: Undo) -> None:
        self.query(f"DROP VIEW IF EXISTS {name}")
        self.query(f"CREATE VIEW {name} AS {sql}")

    def drop(self, name: str) -> None:
        self._drop(name)
        self.owned.remove(name)

    def close(self) -> None:
        for name in self.owned[::-1]:
            self.drop(name)

    def running_sums(self, masses: str, repeat: Mapping[str, int], scores: str) -> str:
        """`scores` is a cheaper query, of the masses' `g` alone."""
        return relation("order/running_sums", self.dialect, {"masses": masses}, repeat)

    def cross(self, sql: str, products: Sequence[Product], by: Sequence[str]) -> Crossed:
        """Sums of cross-products of a query's columns, for each value of `by`."""
        terms: dict[tuple[str, ...], int] = {}

        def place(left: str, right: str, product: Product) -> int:
            """Each distinct sum is asked for once, and those that must be 0 not at all."""
            if left != right and product.factors.get(left, left) == product.factors.get(
                right, right
            ):
                return -1
            return terms.setdefault(tuple(sorted((left, right, product.weight))), len(terms))

        places = [[[place(a, b, p) for b in p.right] for a in p.left] for p in products]
        sums = [
            f"SUM({' * '.join(name for name in term if name != ONES) or ONES})" for term in terms
        ]
        groups: dict[Row, list[float]] = {}
        for start in range(0, len(sums), _MOST_SUMS):
            for row in self.query(text.aggregate(sql, sums[start : start + _MOST_SUMS], by)):
                groups.setdefault(row[: len(by)], []).extend(row[len(by) :])
        found = np.array([[*values, 0] for values in groups.values()], float).reshape(
            -1, len(sums) + 1
        )
        return list(groups), [found[:, np.array(own)] for own in places]
