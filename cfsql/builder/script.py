"""Writes an analysis as one readable statement, which computes its estimates from the data."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import Any

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.formulas import file_summary
from cfsql.builder.layers import Layer, Layers, expression
from cfsql.builder.nodes import (
    TRUE,
    Call,
    Column,
    Fit,
    Held,
    Joined,
    Key,
    Named,
    Node,
    Pick,
    Running,
    Sum,
    Total,
    either,
    is_in,
    walk,
)
from cfsql.builder.relations import relation
from cfsql.builder.text import double

_STAGES = {"models": "scored", "weights": "weights", "masses": "masses", "losses": "masses"}
_PURPOSES = {
    "scored": "What the nuisance models predict.",
    "weights": "Who is averaged over, and who stands in for them.",
    "masses": "The pseudo-population of each estimator.",
    "pairs": "What each row is paired with.",
    "joined": "Each row, beside the sums that the next step reads.",
}
_ORDER = list(_PURPOSES)


def _comment(text: str) -> str:
    return f"-- {' '.join(text.split())}\n" if text else ""


def _select(columns: Sequence[str], source: str) -> str:
    return "SELECT\n" + indent(",\n".join(columns), "  ") + f"\nFROM {source}"


class Steps(Layers):
    """Layers as a chain of named steps. Totals are summed in SQL, and fits stand as numbers."""

    def __init__(
        self, dialect: str, outputs: Sequence[Node], first: str, names_shared: bool = False
    ) -> None:
        self._names_shared = names_shared
        self._uses: Counter[str] = Counter()
        self._inside = {n.node for n in walk(outputs, lambda n: n.inputs) if isinstance(n, Named)}
        super().__init__(dialect, outputs, {})
        self.steps: list[tuple[str, str, str]] = []
        self.last = first
        for layer in self.layers:
            self._add_layer(layer)

    def unwraps(self, node: Node) -> bool:
        return isinstance(node, Fit | Held)

    def definition(self, node: Node) -> str:
        """A look-up is a CASE, which every dialect has."""
        if not isinstance(node, Pick):
            return super().definition(node)
        code = node.code
        tests = [
            code.holds(at) if isinstance(code, Key) else is_in(code, [at])
            for at in range(len(node.values))
        ]
        branches = [
            f"WHEN {expression(test, self.dialect)} THEN {double(value, self.dialect)}"
            for test, value in zip(tests, node.values, strict=True)
        ]
        return f"CASE {' '.join(branches)} END"

    def inputs(self, node: Node) -> list[Node]:
        is_by_key = isinstance(node, Pick) and isinstance(node.code, Key)
        return super().inputs(node.inputs[0] if is_by_key else node)

    def is_named(self, node: Node, repeated_work: int) -> bool:
        from_file = isinstance(node, Call) and node.formula.file and node not in self._inside
        is_shared = self._names_shared and repeated_work > 0 and isinstance(node, Call | Sum)
        return bool(from_file) or is_shared or isinstance(node, Named | Total | Running | Joined)

    def unique(self, name: str) -> str:
        self._uses[name] += 1
        return (
            name
            if self._uses[name] == 1 and not self._names_shared
            else f"{name}_{self._uses[name]}"
        )

    def name_for(self, node: Node) -> str:
        if isinstance(node, Call | Named):
            return self.unique(
                (node.name if isinstance(node, Named) else node.formula.name) or "part_of"
            )
        if isinstance(node, Total):
            return self.unique(f"sum_{self.names.get(self.resolve(node.summand), 'of')}")
        return self.unique("ranked" if isinstance(node, Running) else "part_of")

    def stage(self, node: Node) -> int:
        if (
            not isinstance(node, Call)
            or node.formula.file == "weights/case_weight"
            or self._names_shared
        ):
            return 0
        return _ORDER.index(_STAGES.get(node.formula.file.partition("/")[0], "pairs"))

    def add(self, name: str, comment: str, query: str) -> str:
        name = self.unique(name)
        self.steps.append((name, comment, query))
        return name

    def sums(self, name: str, comment: str, totals: Mapping[Total, str], key: Key) -> str:
        """A step with some totals, for each part of their key."""
        codes = [self.sql(code) for code in key.codes]
        columns = [f"{code} AS grp_{at}" for at, code in enumerate(codes)]
        columns += [f"SUM({self.sql(total.summand)}) AS {own}" for total, own in totals.items()]
        grouping = f"\nGROUP BY {', '.join(codes)}" if codes else ""
        return self.add(name, comment, _select(columns, self.last) + grouping)

    def _add_layer(self, layer: Layer) -> None:
        own = [node for node in layer.added if not isinstance(node, Total | Running)]
        columns, joins = self.project(Layer([], own))
        said = [_description(node) for node in own]
        comments = [text for text in dict.fromkeys(said) if text]
        if comments[1:]:
            columns = [
                _comment(text if text not in said[:at] else "") + column
                for at, (text, column) in enumerate(zip(said, columns, strict=True))
            ]
        totals = [node for node in layer.added if isinstance(node, Total)]
        for key in dict.fromkeys(total.key for total in totals):
            names = {total: self.names[total] for total in totals if total.key is key}
            step = self.sums("sums", "Sums over the rows so far.", names, key)
            columns += [f"{step}.{name}" for name in names.values()]
            joins.append(self.join(step, step, _group_names(key), key.codes))
        for node in layer.added:
            if isinstance(node, Running):
                step = self._running(node)
                columns.append(f"{step}.{node.column} AS {self.names[node]}")
                on = [*_group_names(node.key), "g"]
                joins.append(self.join(step, step, on, [*node.key.codes, node.score]))
        carried = [", ".join(layer.carried)] if layer.carried else []
        stage = _ORDER[max(map(self.stage, own))] if comments else "joined"
        what = comments[0] if len(comments) == 1 else _PURPOSES[stage]
        self.last = self.add(
            stage, what, _select(carried + columns, "\n".join([self.last, *joins]))
        )

    def _running(self, node: Running) -> str:
        names = [*_group_names(node.key), "g", "m"]
        values = [*node.key.codes, node.score, node.mass]
        columns = ", ".join(
            f"{self.sql(v)} AS {name}" for name, v in zip(names, values, strict=True)
        )
        tables = {"masses": f"SELECT {columns} FROM {self.last}"}
        query = relation(
            "order/running_sums", self.dialect, tables, {"grp": len(node.key.codes)}, pretty=True
        )
        return self.add("ranks", file_summary("order/running_sums"), query)

    def text(self, final: str) -> str:
        steps = [f"{_comment(c)}{name} AS (\n{indent(q, '  ')}\n)" for name, c, q in self.steps]
        return ",\n".join([*steps]) + "\n" + final


def _group_names(key: Key) -> list[str]:
    return [f"grp_{at}" for at in range(len(key.codes))]


def _description(node: Node) -> str:
    if isinstance(node, Named):
        return node.comment
    return file_summary(node.formula.file) if isinstance(node, Call) and node.formula.file else ""


@dataclass
class Script:
    stack: Callable[[str], Tree]
    where: Node
    labels: Sequence[Mapping[str, Any]]
    estimates: Sequence[Node]
    key: Key
    # For each part of the key that is reported, its levels by column.
    levels: Mapping[int, Mapping[str, Any]]

    def write(self, dialect: str) -> str:
        below = walk(self.estimates, lambda n: () if isinstance(n, Total) else n.inputs)
        totals = [node for node in below if isinstance(node, Total)]
        first = "stack" if self.where is TRUE else "analysed"
        steps = Steps(dialect, [*self.key.codes, *(total.summand for total in totals)], first)
        names = {total: f"total_{at + 1}" for at, total in enumerate(totals)}
        summed = steps.sums("totals", "The sums that the metrics are made of.", names, self.key)
        head = _comment("The columns that the analysis reads. Factors are coded from 0.")
        head += f"stack AS (\n{self.stack(dialect).sql(dialect, pretty=True)}\n),\n"
        if self.where is not TRUE:
            head += _comment("The rows that it analyses.")
            condition = expression(self.where, dialect)
            head += f"analysed AS (\n  SELECT * FROM stack WHERE {condition}\n),\n"
        columns = {total: Column(name) for total, name in names.items()}
        selects = [
            self._estimate(labels, node, summed, dialect, columns)
            for labels, node in zip(self.labels, self.estimates, strict=True)
        ]
        final = _comment("The estimates.") + "\nUNION ALL\n".join(selects)
        return "WITH\n" + head + steps.text(final)

    def _estimate(
        self,
        labels: Mapping[str, Any],
        node: Node,
        source: str,
        dialect: str,
        columns: Mapping[Any, Node],
    ) -> str:
        names = [n for n in _LABELS if any(own.get(n) is not None for own in self.labels)]
        shown = {
            name: _constant(labels.get(name), "DOUBLE" if name == "threshold" else "TEXT")
            for name in names
        }
        parts = {group: self.key.parts[group] for group in self.levels}
        codes = [exp.column(name) for name in _group_names(self.key)]
        for at, name in enumerate(next(iter(self.levels.values()))):
            values = {parts[group][at]: levels[name] for group, levels in self.levels.items()}
            ifs = [exp.If(this=exp.convert(c), true=exp.convert(v)) for c, v in values.items()]
            shown[name] = exp.Case(this=codes[at], ifs=ifs)
        listed = [exp.alias_(tree, name, quoted=True).sql(dialect) for name, tree in shown.items()]
        estimate = f"{expression(node, dialect, columns)} AS estimate"
        query = _select([", ".join(listed), estimate], source)
        if not codes:
            return query
        reported = Key(tuple(Column(code.name) for code in codes), tuple(parts.values()))
        return (
            f"{query}\nWHERE {expression(either(*map(reported.holds, range(len(parts)))), dialect)}"
        )


_LABELS = ("metric", "estimator", "setting", "population", "under", "model", "versus", "threshold")


def _constant(value: object, kind: str) -> Tree:
    tree = exp.convert(value)
    return tree if isinstance(value, str) else exp.cast(tree, kind)
