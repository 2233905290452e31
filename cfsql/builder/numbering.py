"""Queries that number rows and units, and that put new columns beside numbered rows."""

from collections.abc import Sequence


def _order(keys: Sequence[str]) -> str:
    return ", ".join(f"{key} NULLS LAST" for key in keys)


def label(column: str) -> str:
    """A sort key for labels that no collation can reorder."""
    return f"MD5(CAST({column} AS VARCHAR(4000)))"


def first_known(*keys: str) -> list[str]:
    """Sort keys under which rows tie if they agree in the first of these that is not NULL."""
    return [
        f"CASE WHEN {' AND '.join(f'{earlier} IS NULL' for earlier in keys[:at])} THEN {key} END"
        if at
        else key
        for at, key in enumerate(keys)
    ]


def row_number(keys: Sequence[str]) -> str:
    return f"CAST(ROW_NUMBER() OVER (ORDER BY {_order(keys)}) AS BIGINT) - 1"


def rank(keys: Sequence[str]) -> str:
    return f"CAST(DENSE_RANK() OVER (ORDER BY {_order(keys)}) AS BIGINT) - 1"


def with_columns(query: str, columns: dict[str, str]) -> str:
    added = ", ".join(f"{text} AS {name}" for name, text in columns.items())
    return f"SELECT earlier.*, {added} FROM ({query}) AS earlier"


def in_order(query: str) -> str:
    return f"SELECT * FROM ({query}) AS numbered ORDER BY row_id"


def beside(table: str, other: str, on: str, columns: dict[str, str], join: str = "LEFT") -> str:
    """A table's rows, with some columns of another under new names."""
    added = ", ".join(f"other.{own} AS {name}" for name, own in columns.items())
    return (
        f"SELECT numbered.*, {added} FROM {table} AS numbered {join} JOIN {other} AS other "
        f"ON other.{on} = numbered.{on}"
    )
