"""Reads the files in `sql/`: each output column of a file is one formula."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import sqlglot
from sqlglot import exp

from cfsql.builder import algebra, vectors
from cfsql.builder.algebra import Tree
from cfsql.builder.text import double

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the folder inside the package; a checkout keeps it at the top.
SQL_FOLDER = _PACKAGE / "sql" if (_PACKAGE / "sql").is_dir() else _PACKAGE.parent / "sql"

_SLOT = re.compile(r"__(\d+)__")


@dataclass(eq=False)
class Formula:
    """An expression over named inputs. Each `SUM` in it is an input too, listed in `totals`."""

    tree: Tree
    name: str = ""
    file: str = ""
    # For each input that is a sum: what is summed, and the column that it is partitioned by.
    totals: Mapping[str, tuple[Formula, str]] = field(default_factory=dict)
    _variants: dict[object, Any] = field(default_factory=dict, repr=False)

    @cached_property
    def mentions(self) -> list[str]:
        return [column.name for column in self.tree.find_all(exp.Column, bfs=False)]

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.mentions))

    @cached_property
    def operations(self) -> int:
        """A rough cost, in additions."""
        costly = len(list(self.tree.find_all(exp.Exp, exp.Ln, exp.Rand, exp.Anonymous)))
        return len(list(self.tree.find_all(exp.Binary, exp.Func, exp.Unary))) + 10 * costly

    @cached_property
    def can_compute(self) -> bool:
        return vectors.can_compute(self.tree)

    @cached_property
    def function(self) -> vectors.Function:
        return vectors.to_numpy(self.tree)

    def given(self, constants: tuple[tuple[str, str], ...]) -> Formula:
        """The formula once some inputs are known to be 0, 1, TRUE or FALSE."""
        if constants not in self._variants:
            trees = {name: sqlglot.parse_one(text) for name, text in constants}
            tree = algebra.simplify(self.tree, trees)
            self._variants[constants] = Formula(tree, self.name, self.file)
        variant: Formula = self._variants[constants]
        return variant

    def slope(self, column: str) -> Formula:
        if ("slope", column) not in self._variants:
            self._variants["slope", column] = Formula(algebra.differentiate(self.tree, column))
        variant: Formula = self._variants["slope", column]
        return variant

    def sql(self, dialect: str, arguments: list[str]) -> str:
        """The formula in a dialect, around the SQL of its inputs."""
        if dialect not in self._variants:
            slots = self.tree.transform(self._slot, dialect)
            self._variants[dialect] = _SLOT.split(slots.sql(dialect, comments=False))
        pieces = self._variants[dialect].copy()
        pieces[1::2] = [arguments[int(slot)] for slot in pieces[1::2]]
        return "".join(pieces)

    def _slot(self, node: Tree, dialect: str) -> Tree:
        if isinstance(node, exp.Column):
            return exp.column(f"__{self.inputs.index(node.name)}__")
        if isinstance(node, exp.Literal) and node.is_number:
            # Beside a double, a whole number is read as one. Anything else might be a DECIMAL.
            beside = isinstance(node.parent, exp.Binary | exp.Nullif | exp.Coalesce | exp.Case)
            beside |= isinstance(node.find_ancestor(exp.Func), exp.Greatest | exp.Least)
            if not (beside and node.is_int):
                return exp.var(double(float(node.this), dialect))
        return node


@cache
def file_text(file: str) -> str:
    return (SQL_FOLDER / f"{file}.sql").read_text(encoding="utf-8")


def file_summary(file: str) -> str:
    """The first line of a file's opening comment."""
    return file_text(file).splitlines()[0].removeprefix("-- ")


@cache
def file_query(file: str) -> Tree:
    return sqlglot.parse_one(file_text(file), dialect="postgres")


@cache
def formula(file: str, name: str) -> Formula:
    """The output column `name` of a file or of one of its steps, such as ("masses/dr", "m1")."""
    totals: dict[str, tuple[Formula, str]] = {}

    def lift_sum(node: Tree) -> Tree:
        if not isinstance(node, exp.Sum | exp.Window):
            return node
        partition = "grp"
        if isinstance(node, exp.Window):
            partition = "".join(column.name for column in node.args["partition_by"])
            node = node.this
        total = (inline(node.this.sql("postgres", comments=False)), partition)
        known = [slot for slot, other in totals.items() if other == total]
        slot = known[0] if known else f"total_{len(totals)}"
        totals[slot] = total
        return exp.column(slot)

    (column,) = [column for column in file_query(file).find_all(exp.Alias) if column.alias == name]
    return Formula(column.unalias().transform(lift_sum), name, file, totals)


@lru_cache(maxsize=1024)
def inline(text: str) -> Formula:
    """A formula for plumbing, such as "a AND b". Never for users' text."""
    return Formula(sqlglot.parse_one(text, dialect="postgres"))
