"""Lays a graph of formulas out as named, commented steps, for people to read and run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from textwrap import indent

from cfsql.builder.compose import in_part, is_in
from cfsql.builder.formulas import file_summary
from cfsql.builder.layers import Layer, Layers, expression
from cfsql.builder.nodes import (
    Call,
    Column,
    Fit,
    Held,
    Joined,
    Key,
    Named,
    Node,
    Pick,
    Refitted,
    Running,
    Sum,
    Total,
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


def comment(text: str) -> str:
    return f"-- {' '.join(text.split())}\n" if text else ""


def listing(columns: Sequence[str], source: str) -> str:
    return "SELECT\n" + indent(",\n".join(columns), "  ") + f"\nFROM {source}"


class Steps(Layers):
    """Layers as a chain of named steps. Totals are summed in SQL, and fits stand as numbers."""

    def __init__(
        self,
        dialect: str,
        outputs: Sequence[Node],
        first: str,
        known: Mapping[Node, Node] | None = None,
        names_shared: bool = False,
    ) -> None:
        self._names_shared = names_shared
        self._uses: Counter[str] = Counter()
        nodes = list(walk(outputs, lambda n: n.inputs))
        self._taken = {n.name for n in nodes if isinstance(n, Column)}
        self._inside = {n.node for n in nodes if isinstance(n, Named)}
        super().__init__(dialect, outputs, known or {})
        self.steps: list[tuple[str, str, str]] = []
        self.last = first
        for layer in self.layers:
            self._add_layer(layer)

    def unwraps(self, node: Node) -> bool:
        return isinstance(node, Fit | Held | Refitted)

    def definition(self, node: Node) -> str:
        """A look-up is a CASE, which every dialect has."""
        if not isinstance(node, Pick):
            return super().definition(node)
        code = node.code
        tests = [
            in_part(code, at) if isinstance(code, Key) else is_in(code, [at])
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

    def unique(self, stem: str) -> str:
        """A macro's steps number every name, so that none is one of its own columns."""
        name = stem
        while name in self._taken or (self._names_shared and name == stem):
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem] + 1}"
        self._taken.add(name)
        return name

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

    def add(self, name: str, purpose: str, query: str) -> str:
        name = self.unique(name)
        self.steps.append((name, purpose, query))
        return name

    def sums(self, name: str, purpose: str, totals: Mapping[Total, str], key: Key) -> str:
        """A step with some totals, for each part of their key."""
        codes = [self.sql(code) for code in key.codes]
        columns = [f"{code} AS grp_{at}" for at, code in enumerate(codes)]
        columns += [f"SUM({self.sql(total.summand)}) AS {own}" for total, own in totals.items()]
        grouping = f"\nGROUP BY {', '.join(codes)}" if codes else ""
        return self.add(name, purpose, listing(columns, self.last) + grouping)

    def _add_layer(self, layer: Layer) -> None:
        own = [node for node in layer.added if not isinstance(node, Total | Running)]
        columns, joins = self.project(Layer([], own))
        said = [_description(node) for node in own]
        comments = [text for text in dict.fromkeys(said) if text]
        if comments[1:]:
            columns = [
                comment(text if text not in said[:at] else "") + column
                for at, (text, column) in enumerate(zip(said, columns, strict=True))
            ]
        totals = [node for node in layer.added if isinstance(node, Total)]
        for key in dict.fromkeys(total.key for total in totals):
            names = {total: self.names[total] for total in totals if total.key is key}
            step = self.sums("sums", "Sums over the rows so far.", names, key)
            columns += [f"{step}.{name}" for name in names.values()]
            joins.append(self.join(step, step, group_names(key), key.codes))
        running = [node for node in layer.added if isinstance(node, Running)]
        for score, key in dict.fromkeys((node.score, node.key) for node in running):
            batch = [node for node in running if (node.score, node.key) == (score, key)]
            step = self._ranks(score, key, [node.mass for node in batch])
            columns += [f"{step}.{n.column}_{at} AS {self.names[n]}" for at, n in enumerate(batch)]
            joins.append(self.join(step, step, [*group_names(key), "g"], [*key.codes, score]))
        carried = [", ".join(layer.carried)] if layer.carried else []
        stage = _ORDER[max(map(self.stage, own))] if comments else "joined"
        what = comments[0] if len(comments) == 1 else _PURPOSES[stage]
        self.last = self.add(
            stage, what, listing(carried + columns, "\n".join([self.last, *joins]))
        )

    def _ranks(self, score: Node, key: Key, masses: Sequence[Node]) -> str:
        values = dict(zip(group_names(key), key.codes, strict=True)) | {"g": score}
        values |= {f"m_{at}": mass for at, mass in enumerate(masses)}
        columns = ", ".join(f"{self.sql(node)} AS {name}" for name, node in values.items())
        tables = {"masses": f"SELECT {columns} FROM {self.last}"}
        repeat = {"grp": len(key.codes), "m": len(masses)}
        query = relation("order/running_sums", self.dialect, tables, repeat, pretty=True)
        return self.add("ranks", file_summary("order/running_sums"), query)

    def text(self, final: str) -> str:
        steps = [f"{comment(c)}{name} AS (\n{indent(q, '  ')}\n)" for name, c, q in self.steps]
        return ",\n".join([*steps]) + "\n" + final


def group_names(key: Key) -> list[str]:
    return [f"grp_{at}" for at in range(len(key.codes))]


def _description(node: Node) -> str:
    if isinstance(node, Named):
        return node.comment
    return file_summary(node.formula.file) if isinstance(node, Call) and node.formula.file else ""
