"""Lays a graph of formulas out as a stack of SELECTs, so that each value is computed once."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cfsql.builder.compose import as_sum
from cfsql.builder.formulas import inline
from cfsql.builder.nodes import (
    TRUE,
    Call,
    Column,
    Dot,
    Dummy,
    Fit,
    Held,
    Joined,
    Key,
    Keyword,
    Named,
    Node,
    Number,
    Pick,
    Refitted,
    Sum,
    walk,
)
from cfsql.builder.text import double, element, values_relation

_DUMMY = inline("CAST(CAST(code = level AS INT) AS DOUBLE PRECISION)")
_TERMS_PER_BRACKET = 40  # engines limit the depth of an expression
_WORK_OF_A_LAYER = 8  # passing every column on through a SELECT costs about so many operations

Level = tuple[int, int]
BASE: Level = (0, 0)


@dataclass
class Layer:
    """One SELECT: the columns that it passes on, and the nodes that it adds."""

    carried: list[str] = field(default_factory=list)
    added: list[Node] = field(default_factory=list)


class Layers:
    """The layers beneath some outputs. A node gets a column if that saves repeating much work."""

    def __init__(self, dialect: str, outputs: Iterable[Node], known: Mapping[Node, Node]) -> None:
        self.dialect = dialect
        self._known = known
        self._resolved: dict[Node, Node] = {}
        self.names: dict[Node, str] = {}
        roots = [self.resolve(output) for output in outputs]
        order = list(walk(roots, self.inputs))
        reads = Counter(roots)
        for node in order:
            reads.update(self._mentions(node))
        # About how many operations it takes to compute a node from the columns beneath it.
        work: dict[Node, int] = {}
        for node in order:
            if isinstance(node, Column | Number | Keyword):
                work[node] = 0
                continue
            own = node.formula.operations if isinstance(node, Call) else len(node.inputs)
            work[node] = own + sum(work[argument] for argument in self._mentions(node))
            if self.is_named(node, work[node] * (reads[node] - 1)):
                self.names[node], work[node] = self.name_for(node), 0
        self.layers = self._arrange(order, roots)

    def is_named(self, node: Node, repeated_work: int) -> bool:
        return repeated_work > _WORK_OF_A_LAYER or isinstance(node, Joined)

    def name_for(self, node: Node) -> str:
        return f"v{len(self.names)}"

    def stage(self, node: Node) -> int:
        """Layers of a later stage come after all those of an earlier one."""
        return 0

    def unwraps(self, node: Node) -> bool:
        return isinstance(node, Fit | Held | Named | Refitted)

    def resolve(self, node: Node) -> Node:
        """The node that stands for this one in SQL."""
        if node not in self._resolved:
            found = node
            if node in self._known:
                found = self.resolve(self._known[node])
            elif isinstance(node, Dot):
                found = self.resolve(as_sum(node))
            elif self.unwraps(node) or (isinstance(node, Key) and len(node.codes) == 1):
                found = self.resolve(node.inputs[0])
            elif isinstance(node, Key):
                on = tuple(f"grp_{index}" for index in range(len(node.codes)))
                rows = [(*part, position) for position, part in enumerate(node.parts)]
                found = Joined(values_relation((*on, "part"), rows), on, node.codes, "part")
            self._resolved[node] = found
        return self._resolved[node]

    def inputs(self, node: Node) -> list[Node]:
        return [self.resolve(argument) for argument in node.inputs]

    def _mentions(self, node: Node) -> list[Node]:
        inputs = self.inputs(node)
        if isinstance(node, Call):
            return [inputs[node.formula.inputs.index(name)] for name in node.formula.mentions]
        return inputs

    def _arrange(self, order: list[Node], roots: list[Node]) -> list[Layer]:
        level: dict[Node, Level] = {}
        for node in order:
            stage, depth = max((level[argument] for argument in self.inputs(node)), default=BASE)
            if node in self.names:
                stage, depth = max((stage, depth + 1), (self.stage(node), 1))
            level[node] = (stage, depth)
        levels = sorted({level[node] for node in self.names})
        position = {BASE: -1} | {found: index for index, found in enumerate(levels)}
        layers = [Layer() for _ in levels]
        last_read = dict.fromkeys(roots, len(layers))
        for node in reversed(order):
            read_at = position[level[node]] if node in self.names else last_read[node]
            for argument in self.inputs(node):
                last_read[argument] = max(last_read.get(argument, 0), read_at)
        for node in order:
            if node in self.names:
                layers[position[level[node]]].added.append(node)
            if node in self.names or isinstance(node, Column):
                for layer in layers[position[level[node]] + 1 : last_read[node]]:
                    layer.carried.append(self.sql(node))
        return layers

    def sql(self, node: Node) -> str:
        """The node, as the layers above it write it."""
        node = self.resolve(node)
        return self.names.get(node) or self.definition(node)

    def _operand(self, node: Node) -> str:
        text = self.sql(node)
        is_atom = text.isidentifier() or (text[0].isdigit() and " " not in text)
        return text if is_atom else f"({text})"

    def definition(self, node: Node) -> str:
        match node:
            case Column():
                return node.name
            case Keyword():
                return node.text
            case Number():
                return double(node.value, self.dialect)
            case Call():
                return node.formula.sql(self.dialect, [self._operand(a) for a in node.arguments])
            case Dummy():
                return _DUMMY.sql(self.dialect, [self._operand(node.code), str(node.level)])
            case Pick():
                return element(node.values, self._operand(node.code), self.dialect)
            case Named():
                return self.sql(node.node)
        assert isinstance(node, Sum), node
        terms = [self.sql(term) for term in node.terms]
        if len(terms) <= _TERMS_PER_BRACKET:
            return " + ".join(terms)
        starts = range(0, len(terms), _TERMS_PER_BRACKET)
        return " + ".join(f"({' + '.join(terms[at : at + _TERMS_PER_BRACKET])})" for at in starts)

    def join(self, relation: str, alias: str, on: Iterable[str], values: Iterable[Node]) -> str:
        pairs = zip(on, values, strict=True)
        condition = " AND ".join(f"{alias}.{name} = {self._operand(node)}" for name, node in pairs)
        target = alias if relation == alias else f"{relation} AS {alias}"
        return f"LEFT JOIN {target} ON {condition}" if condition else f"CROSS JOIN {target}"

    def project(self, layer: Layer) -> tuple[list[str], list[str]]:
        """A layer's new columns, and the joins that they need."""
        aliases: dict[tuple[str, tuple[Node, ...]], str] = {}
        columns, joins = [], []
        for node in layer.added:
            if isinstance(node, Joined):
                other = (node.relation, node.values)
                if other not in aliases:
                    aliases[other] = f"j{len(aliases)}"
                    joins.append(self.join(node.relation, aliases[other], node.on, node.values))
                columns.append(f"{aliases[other]}.{node.column} AS {self.names[node]}")
            else:
                columns.append(f"{self.definition(node)} AS {self.names[node]}")
        return columns, joins


class _Flat(Layers):
    def is_named(self, node: Node, repeated_work: int) -> bool:
        return False


def expression(node: Node, dialect: str, known: Mapping[Node, Node] | None = None) -> str:
    """A node as one expression, with no layers."""
    return _Flat(dialect, [node], known or {}).sql(node)


def _fence(dialect: str, joins: list[str]) -> str:
    """Keeps a planner from copying a column's expression to each use.

    PostgreSQL does that with any subquery, and DuckDB with those between a join and an aggregate.
    """
    return " OFFSET 0" if dialect == "postgres" or (dialect == "duckdb" and joins) else ""


def select(
    outputs: Mapping[str, Node], table: str, where: Node, dialect: str, known: Mapping[Node, Node]
) -> str:
    """A query for the outputs on each row. `known` stands in for totals and running sums."""
    plan = Layers(dialect, outputs.values(), known)
    source = table
    condition = "" if where is TRUE else f" WHERE {expression(where, dialect)}"
    for layer in plan.layers:
        added, joins = plan.project(layer)
        columns = ", ".join(layer.carried + added)
        body = " ".join([source, *joins]) + condition + _fence(dialect, joins)
        source = f"(SELECT {columns} FROM {body}) AS layer"
        condition = ""
    columns = ", ".join(f"{plan.sql(node)} AS {name}" for name, node in outputs.items())
    return f"SELECT {columns} FROM {source}{condition}{_fence(dialect, [])}"
