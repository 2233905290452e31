"""Confines users' SQL to functions that only compute a value."""

from functools import cache

import duckdb
from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.errors import SpecificationError, suggestion

_OURS = {"factor", "spline"}
_ACTING = (exp.ReadCSV, exp.ReadParquet, exp.NextValueFor)
# Those that read settings, and those that DuckDB shares by name with PostgreSQL's own.
_PRYING = ("pg_", "current_", "get_block", "getenv", "getvariable", "txid_", "json_serialize")


@cache
def _computing() -> set[str]:
    """DuckDB's own scalar functions that have no side effect."""
    with duckdb.connect() as database:
        found = database.execute(
            "SELECT function_name FROM duckdb_functions() WHERE function_type IN "
            "('scalar', 'macro') GROUP BY 1 HAVING NOT COALESCE(BOOL_OR(has_side_effects), FALSE)"
        ).fetchall()
    return {name for (name,) in found if not name.startswith(_PRYING)}


def require_pure(tree: Tree, text: str) -> None:
    """On a warehouse, any other function might read a file or run a program."""
    for function in tree.find_all(exp.Func):
        is_own = isinstance(function, exp.Anonymous | exp.AnonymousAggFunc)
        name = (function.name if is_own else function.sql_name()).lower()
        is_qualified = isinstance(function.parent, exp.Dot) and function.arg_key == "expression"
        is_foreign = is_own and name not in _OURS and name not in _computing()
        if is_foreign or is_qualified or isinstance(function, _ACTING):
            hint = suggestion(name, _computing()) if is_foreign else ""
            raise SpecificationError(
                f"`{text}` calls `{name}`, and can only call DuckDB's own functions of a row's "
                f"values, by their bare names. {hint * hint.startswith('Did')}".strip()
            )
    if any(own.args.get("field") for own in tree.find_all(exp.In)):
        raise SpecificationError(f"In `{text}`, IN takes a list in parentheses.")
