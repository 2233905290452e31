"""Writes an analysis as one readable statement, which computes its estimates from the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.compose import by_part, either, in_part, number, per_part
from cfsql.builder.layers import expression
from cfsql.builder.literals import decoded, literal
from cfsql.builder.nodes import (
    ONE,
    TRUE,
    Array,
    Coefficient,
    Column,
    Key,
    Keyword,
    Node,
    Total,
    walk,
)
from cfsql.builder.steps import Steps, comment, group_names, listing
from cfsql.results import LABELS

_TYPES = {pl.String: "TEXT", pl.Float64: "DOUBLE", pl.Int64: "BIGINT", pl.Boolean: "BOOLEAN"}
_REUSES_STEPS = ("duckdb", "postgres", "snowflake")


@dataclass
class Script:
    stack: Callable[[str], Tree]
    where: Node
    labels: Sequence[Mapping[str, Any]]
    estimates: Sequence[Node]
    key: Key
    # For each part of the key that is reported, its levels by column.
    levels: Mapping[int, Mapping[str, Any]]
    # The values of the totals.
    sums: Mapping[Node, Array]
    # A column that is 1 on every row, and that the data do not have.
    ones: Node

    def _known(self, dialect: str) -> dict[Node, Node]:
        """Where each use of a step runs it again, the sums between steps must stand as numbers."""
        if dialect in _REUSES_STEPS:
            return {self.ones: ONE}
        below = walk(self.estimates, lambda node: node.inputs)
        return {self.ones: ONE} | {
            node: per_part(node.key, self.sums[node]) for node in below if isinstance(node, Total)
        }

    def write(self, table: pl.DataFrame, dialect: str) -> str:
        below = list(walk(self.estimates, lambda n: () if isinstance(n, Total) else n.inputs))
        totals = [node for node in below if isinstance(node, Total)]
        if not totals:
            return as_numbers("These are the coefficients of a fit", table, dialect)
        first = "stack" if self.where is TRUE else "analysed"
        steps = Steps(
            dialect,
            [*self.key.codes, *(total.summand for total in totals)],
            first,
            self._known(dialect),
        )
        names = {total: f"total_{at + 1}" for at, total in enumerate(totals)}
        summed = steps.sums("totals", "The sums that the metrics are made of.", names, self.key)
        head = comment("The columns that the analysis reads. Factors are coded from 0.")
        head += f"stack AS (\n{self.stack(dialect).sql(dialect, pretty=True)}\n),\n"
        if self.where is not TRUE:
            head += comment("The rows that it analyses.")
            condition = expression(self.where, dialect)
            head += f"analysed AS (\n  SELECT * FROM stack WHERE {condition}\n),\n"
        columns: dict[Node, Node] = {total: Column(name) for total, name in names.items()}
        groups = Key(tuple(map(Column, group_names(self.key))), self.key.parts)
        for node in below:
            if isinstance(node, Coefficient):
                values = [Keyword("NULL") if np.isnan(v) else number(v) for v in node.values]
                columns[node] = by_part(groups, values)
        asked = steps.add("asked", "What is estimated.", self._asked(dialect))
        final = self._estimates(f"{summed} CROSS JOIN {asked}", dialect, columns)
        return "WITH\n" + head + steps.text(comment("The estimates.") + final)

    def _label_names(self) -> list[str]:
        shown = [name for name in LABELS if any(own.get(name) is not None for own in self.labels)]
        return [name for name in LABELS if name in shown or name == "under"]

    def _asked(self, dialect: str) -> str:
        selects = []
        for place, labels in enumerate(self.labels, start=1):
            trees = [exp.alias_(exp.convert(place), "place")]
            trees += [_labelled(n, labels.get(n), LABELS[n]) for n in self._label_names()]
            selects.append(exp.select(*trees).sql(dialect))
        return "\nUNION ALL ".join(selects)

    def _estimates(self, source: str, dialect: str, totals: Mapping[Any, Node]) -> str:
        parts = {group: self.key.parts[group] for group in self.levels}
        codes = group_names(self.key)
        shown: list[Tree] = [exp.column(name, quoted=True) for name in self._label_names()]
        for at, name in enumerate(next(iter(self.levels.values()))):
            values = {parts[group][at]: levels[name] for group, levels in self.levels.items()}
            shown.append(exp.alias_(decoded(exp.column(codes[at]), values), name, quoted=True))
        formulas = [
            f"  WHEN {place} THEN {expression(node, dialect, totals)}"
            for place, node in enumerate(self.estimates, start=1)
        ]
        estimate = "\n".join(["CASE place", *formulas, "END AS estimate"])
        query = listing([", ".join(tree.sql(dialect) for tree in shown), estimate], source)
        if codes:
            reported = Key(tuple(map(Column, codes)), tuple(parts.values()))
            is_reported = either(*[in_part(reported, at) for at in range(len(parts))])
            query += f"\nWHERE {expression(is_reported, dialect)}"
        return f"{query}\nORDER BY {', '.join([*codes, 'place'])}"


def _labelled(name: str, value: object, kind: Any) -> Tree:
    tree = exp.cast(exp.null(), _TYPES.get(kind, "TEXT")) if value is None else literal(value)
    return exp.Alias(this=tree, alias=exp.to_identifier(name, quoted=True))


def as_numbers(reason: str, table: pl.DataFrame, dialect: str) -> str:
    """A result that SQL cannot compute from the data alone, as a query of its own numbers."""
    selects = [
        exp.select(*(_labelled(name, value, table.schema[name]) for name, value in row.items()))
        for row in table.iter_rows(named=True)
    ]
    query = "\nUNION ALL ".join(select.sql(dialect) for select in selects)
    return comment(f"{reason}, so the estimates stand here as numbers.") + query
