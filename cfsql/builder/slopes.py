"""The chain rule over a graph of formulas, and the graph's value once its totals are known."""

from collections.abc import Collection, Mapping

import numpy as np

from cfsql.builder.compose import add, bind, number, times
from cfsql.builder.nodes import (
    ONE,
    ZERO,
    Array,
    Block,
    Call,
    Coefficient,
    Cumulative,
    Fit,
    Held,
    Named,
    Node,
    Number,
    Refitted,
    Sum,
    walk,
)


def slopes_of(root: Node, leaves: Collection[Node] = ()) -> dict[Node, Node]:
    """A node's slope in each block that it reads. `leaves` are further nodes to stop at."""

    def inputs(node: Node) -> tuple[Node, ...]:
        if isinstance(node, Fit):
            return tuple(column for column, _ in node.moving)
        passes = isinstance(node, Call | Sum | Named | Refitted) and node not in leaves
        return node.inputs if passes else ()

    def is_leaf(node: Node) -> bool:
        return isinstance(node, Block | Coefficient | Cumulative) or node in leaves

    moving: dict[Node, list[Node]] = {}
    for node in walk([root], inputs):
        if is_leaf(node) or any(a in moving for a in inputs(node)):
            moving[node] = [ONE] if node is root else []
    found = {}
    for node in reversed(moving):
        slope = add(moving[node])
        if slope is not ZERO and is_leaf(node):
            found[node] = slope
        for position, argument in enumerate(inputs(node)):
            if argument in moving:
                moving[argument].append(times(slope, _partial(node, position)))
    return found


def _partial(node: Node, position: int) -> Node:
    if isinstance(node, Fit):
        return times(node.slope, number(node.moving[position][1]))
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
            elif isinstance(step, Coefficient):
                values[step] = step.values
            elif isinstance(step, Call):
                named = dict(zip(step.formula.inputs, arguments, strict=True))
                values[step] = step.formula.function(named)
            else:
                assert isinstance(step, Sum | Held | Named | Refitted)
                values[step] = sum(arguments[1:], arguments[0])
    return values[node]
