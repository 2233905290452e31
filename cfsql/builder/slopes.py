"""The chain rule over a graph of formulas, and the graph's value once its totals are known."""

from collections.abc import Iterable, Mapping

import numpy as np

from cfsql.builder.nodes import (
    ONE,
    ZERO,
    Array,
    Block,
    Call,
    Held,
    Named,
    Node,
    Number,
    Sum,
    add,
    bind,
    times,
    walk,
)

Slopes = dict[Node, Node]


class ChainRule:
    """Gives a node's slope in each block that it reads, and remembers its work."""

    def __init__(self, leaves: Iterable[Node] = ()) -> None:
        """`leaves` are further nodes to stop at, as if they were blocks."""
        self._known: dict[Node, Slopes] = {leaf: {leaf: ONE} for leaf in leaves}

    def __call__(self, node: Node) -> Slopes:
        if node not in self._known:
            self._known[node] = self._slopes(node)
        return self._known[node]

    def _slopes(self, node: Node) -> Slopes:
        if isinstance(node, Block):
            return {node: ONE}
        paths: dict[Node, list[Node]] = {}
        if isinstance(node, Call | Sum | Named):
            for position, argument in enumerate(node.inputs):
                for leaf, inner in self(argument).items():
                    paths.setdefault(leaf, []).append(times(_partial(node, position), inner))
        slopes = {leaf: add(terms) for leaf, terms in paths.items()}
        return {leaf: slope for leaf, slope in slopes.items() if slope is not ZERO}


def _partial(node: Call | Sum | Named, position: int) -> Node:
    if not isinstance(node, Call):
        return ONE
    names = node.formula.inputs
    return bind(node.formula.slope(names[position]), dict(zip(names, node.inputs, strict=True)))


def compute(node: Node, totals: Mapping[Node, Array]) -> Array:
    """The value, for each part of their key, of a formula of totals."""
    values: dict[Node, Array] = {}
    with np.errstate(all="ignore"):
        for step in walk([node], lambda other: () if other in totals else other.inputs):
            if step in totals:
                values[step] = totals[step]
                continue
            arguments = [values[argument] for argument in step.inputs]
            if isinstance(step, Number):
                values[step] = np.array([step.value])
            elif isinstance(step, Call):
                named = dict(zip(step.formula.inputs, arguments, strict=True))
                values[step] = step.formula.function(named)
            else:
                assert isinstance(step, Sum | Held | Named)
                values[step] = sum(arguments[1:], arguments[0])
    return values[node]
