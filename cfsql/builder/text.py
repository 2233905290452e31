"""Small pieces of SQL over cfsql's own names and numbers. Users' text never passes through here."""

import math
from collections.abc import Iterable, Sequence
from functools import cache

from sqlglot import Dialect, exp


@cache
def _around(dialect: str, kind: str) -> tuple[str, str]:
    """The text that a dialect puts before and after a cast or an array."""
    slot = exp.column("SLOT")
    tree = exp.cast(slot, "DOUBLE") if kind == "cast" else exp.array(slot)
    before, _, after = tree.sql(dialect).partition("SLOT")
    return before, after


def double(value: float, dialect: str) -> str:
    """A literal that is read as exactly this double, and never as a DECIMAL."""
    before, after = _around(dialect, "cast")
    if math.isinf(value):
        return f"{before}'{'-' if value < 0 else ''}Infinity'{after}"
    assert not math.isnan(value)
    text = repr(value)
    text = text if "e" in text else f"{text.removesuffix('.0')}e0"
    return text if dialect in ("duckdb", "spark") else f"{before}{text}{after}"


def element(values: Sequence[float], position: str, dialect: str) -> str:
    """The value at a position, counted from 0."""
    before, after = _around(dialect, "array")
    array = before + ", ".join(double(value, dialect) for value in values) + after
    from_one = Dialect.get_or_raise(dialect).INDEX_OFFSET
    return f"({array})[{position}{' + 1' if from_one else ''}]"


def values_relation(columns: Sequence[str], rows: Iterable[Sequence[int]]) -> str:
    body = ", ".join(f"({', '.join(map(str, row))})" for row in rows)
    return f"(SELECT * FROM (VALUES {body}) AS parts({', '.join(columns)}))"


def aggregate(
    query: str, columns: Sequence[str], by: Sequence[str] = (), limit: int | None = None
) -> str:
    """The `by` columns of a query, then some aggregates of it."""
    grouping = f" GROUP BY {', '.join(by)}" if by else ""
    ending = "" if limit is None else f" LIMIT {limit}"
    return f"SELECT {', '.join([*by, *columns])} FROM ({query}) AS summed{grouping}{ending}"


def distinct(query: str, columns: Sequence[str], limit: int) -> str:
    """The distinct values of each column in turn, with NULL in the others."""
    sets = ", ".join(f"({column})" for column in columns)
    listed = ", ".join(columns)
    return f"SELECT {listed} FROM ({query}) AS summed GROUP BY GROUPING SETS ({sets}) LIMIT {limit}"


def empty_cells(
    query: str, columns: Sequence[str], sets: Iterable[Sequence[str]], limit: int
) -> str:
    """In each set of columns, the values with some `wanted` and no `have`. Others are NULL."""
    grouping = ", ".join(f"({', '.join(own)})" for own in sets)
    return (
        f"SELECT {', '.join(columns)}, SUM(wanted) AS people FROM ({query}) AS summed "
        f"GROUP BY GROUPING SETS ({grouping}) HAVING SUM(have) = 0 AND SUM(wanted) > 0 "
        f"ORDER BY people DESC LIMIT {limit}"
    )


def rows_of(table: str, condition: str = "") -> str:
    return f"SELECT * FROM {table}{f' WHERE {condition}' if condition else ''}"


def bucket(column: str, edges: Sequence[float], dialect: str, first: int = 0) -> str:
    """How many of the sorted edges lie below a column, by binary search."""
    if not edges:
        return str(first)
    middle = len(edges) // 2
    below = bucket(column, edges[:middle], dialect, first)
    above = bucket(column, edges[middle + 1 :], dialect, first + middle + 1)
    return f"CASE WHEN {column} <= {double(edges[middle], dialect)} THEN {below} ELSE {above} END"
