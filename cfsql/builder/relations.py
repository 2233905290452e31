"""Runs a whole file of `sql/` as written, over several columns at once."""

import re
from collections.abc import Mapping
from functools import lru_cache

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.formulas import file_query

_LISTS = ("expressions", "partition_by", "using")
_SLOT = re.compile(r"__(\w+)__")


def relation(
    file: str,
    dialect: str,
    tables: Mapping[str, str],
    repeat: Mapping[str, int] | None = None,
    pretty: bool = False,
) -> str:
    """A file's query, with other queries in place of the tables that it reads.

    With `repeat={"z": 3}`, whatever the file does to `z` it does to `z_0`, `z_1` and `z_2`.
    """
    template = _template(file, dialect, tuple(tables), tuple((repeat or {}).items()), pretty)
    return _SLOT.sub(lambda slot: f"({tables[slot[1]]})", template)


@lru_cache(maxsize=256)
def _template(
    file: str,
    dialect: str,
    tables: tuple[str, ...],
    repeat: tuple[tuple[str, int], ...],
    pretty: bool,
) -> str:
    query = file_query(file).copy()
    for column, times in repeat:
        _repeat(query, column, times)
    for table in list(query.find_all(exp.Table)):
        if table.name in tables:
            table.set("alias", exp.TableAlias(this=exp.to_identifier(table.name)))
            table.set("this", exp.to_identifier(f"__{table.name}__", quoted=False))
    for group in list(query.find_all(exp.Group)):
        if not group.expressions:
            group.pop()
    return query.sql(dialect, comments=False, pretty=pretty)


def _repeat(query: Tree, column: str, times: int) -> None:
    family = {column}
    while derived := {item.alias for item in _items(query, family) if item.alias} - family:
        family |= derived
    for item in _items(query, family):
        assert item.parent and item.arg_key and item.index is not None
        siblings = list(item.parent.args[item.arg_key])
        siblings[item.index : item.index + 1] = [_numbered(item, family, n) for n in range(times)]
        item.parent.set(item.arg_key, siblings)


def _items(query: Tree, family: set[str]) -> list[Tree]:
    """The entries of SELECT, GROUP BY and PARTITION BY lists that read one of the columns."""
    found: dict[int, Tree] = {}
    for mention in query.find_all(exp.Identifier):
        if mention.name in family:
            item: Tree = mention
            while item.arg_key not in _LISTS:
                assert item.parent
                item = item.parent
            found[id(item)] = item
    return list(found.values())


def _numbered(item: Tree, family: set[str], number: int) -> Tree:
    copy = item.copy()
    for name in copy.find_all(exp.Identifier):
        if name.name in family:
            name.set("this", f"{name.name}_{number}")
    return copy
