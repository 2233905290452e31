"""The queries of a published study."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlglot import exp

from cfsql.builder.algebra import Tree


def table_of_rows(inner: str, columns: Mapping[str, Tree], row_id: str, dialect: str) -> str:
    listed = ", ".join(
        exp.alias_(tree, name, quoted=True).sql(dialect) for name, tree in columns.items()
    )
    return f"SELECT {row_id} AS row_id, {listed} FROM ({inner}) AS computed"


def view(
    table: str, parts: Sequence[tuple[Mapping[str, Tree], Mapping[str, str]]], dialect: str
) -> str:
    """One SELECT for each part: its labels, and some columns of the table under new names."""
    selects = []
    for labels, columns in parts:
        trees: dict[str, Any] = {
            **labels,
            **{n: exp.column(c, quoted=True) for n, c in columns.items()},
        }
        listed = ", ".join(
            exp.alias_(tree, name, quoted=True).sql(dialect) for name, tree in trees.items()
        )
        selects.append(f"SELECT row_id, {listed} FROM {table}")
    return " UNION ALL ".join(selects)
