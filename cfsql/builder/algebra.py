"""Simplifies and differentiates the arithmetic of a SQL expression.

Standard errors need the slope of every formula. Taking slopes from the formula itself means that
`sql/` states each one once, and that an estimate and its error cannot drift apart.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

from sqlglot import exp

Tree = exp.Expr

_PRECEDENCE: dict[type, int] = {exp.Add: 1, exp.Sub: 1, exp.Mul: 2, exp.Div: 2, exp.Neg: 2}
_OPERATORS: dict[type, Callable[..., Any]] = {
    exp.Add: operator.add,
    exp.Sub: operator.sub,
    exp.Mul: operator.mul,
    exp.Div: operator.truediv,
}


def literal(value: float) -> Tree:
    return exp.Literal.number(int(value) if float(value).is_integer() else value)


def _value(tree: Tree) -> float | None:
    return float(tree.to_py()) if tree.is_number else None


def _bare(tree: Tree) -> Tree:
    return _bare(tree.this) if isinstance(tree, exp.Paren) else tree


def _operand(tree: Tree, precedence: int) -> Tree:
    """A copy of the tree, in parentheses if it binds more loosely than `precedence`."""
    atom = isinstance(tree, exp.Column | exp.Literal | exp.Func) and not isinstance(
        tree, exp.Binary
    )
    tight = atom or _PRECEDENCE.get(type(tree), 0) >= precedence
    return tree.copy() if tight else exp.paren(tree)


def _negate(tree: Tree) -> Tree:
    tree = _bare(tree)
    if isinstance(tree, exp.Neg):
        return _bare(tree.this)
    return tree if _value(tree) == 0 else exp.Neg(this=_operand(tree, 3))


def _arithmetic(kind: type[exp.Binary], left: Tree, right: Tree) -> Tree:
    """`left` and `right` combined, without the zeros and ones that change nothing."""
    left, right = _bare(left), _bare(right)
    first, second = _value(left), _value(right)
    if first is not None and second is not None and (kind is not exp.Div or second):
        return literal(_OPERATORS[kind](first, second))
    if kind in (exp.Add, exp.Sub):
        if second == 0:
            return left
        if first == 0:
            return right if kind is exp.Add else _negate(right)
    elif first == 0 or second == 1:
        return left
    elif kind is exp.Mul and (first == 1 or second == 0):
        return right
    level = _PRECEDENCE[kind]
    built = kind(this=_operand(left, level), expression=_operand(right, level + 1))
    if kind is exp.Div:
        built.set("typed", True)  # every input is a double, so no dialect needs a cast
    return built


def _case(branches: list[tuple[Tree, Tree]], default: Tree) -> Tree:
    live = []
    for condition, value in branches:
        if condition == exp.true():
            default = value
            break
        if condition != exp.false():
            live.append((condition, value))
    if all(value == default for _, value in live):
        return default
    ifs = [exp.If(this=condition.copy(), true=value.copy()) for condition, value in live]
    return exp.Case(ifs=ifs, default=default.copy())


def simplify(tree: Tree, constants: Mapping[str, Tree]) -> Tree:
    """The tree with constants in place of some columns, and the dead parts gone."""

    def step(node: Tree) -> Tree:
        match node:
            case exp.Column():
                return constants.get(node.name, node).copy()
            case exp.Add() | exp.Sub() | exp.Mul() | exp.Div():
                return _arithmetic(type(node), step(node.left), step(node.right))
            case exp.Case() if not node.this and node.args.get("default"):
                branches = [(step(b.this), step(b.args["true"])) for b in node.args["ifs"]]
                return _case(branches, step(node.args["default"]))
            case exp.And() | exp.GT():
                left, right = step(node.left), step(node.right)
                if left.is_number and right.is_number:
                    return exp.Boolean(this=left.to_py() > right.to_py())
                if exp.true() in (left, right) and isinstance(node, exp.And):
                    return right if left == exp.true() else left
                return type(node)(this=left.copy(), expression=right.copy())
        rebuilt = node.copy()
        for child in list(rebuilt.iter_expressions()):
            child.replace(step(child).copy())
        return rebuilt

    return step(tree)


def differentiate(tree: Tree, column: str) -> Tree:
    """The slope of the tree in one of its columns. A CASE keeps the branch that it is on."""

    def times(left: Tree, right: Tree) -> Tree:
        return _arithmetic(exp.Mul, left, right)

    def slope(node: Tree) -> Tree:
        if all(found.name != column for found in node.find_all(exp.Column)):
            return literal(0)
        match node:
            case exp.Column():
                return literal(1)
            case exp.Predicate() | exp.Connector() | exp.Not():
                return literal(0)
            case exp.Paren() | exp.Nullif() | exp.Coalesce():
                return slope(node.this)
            case exp.Neg():
                return _negate(slope(node.this))
            case exp.Add() | exp.Sub():
                return _arithmetic(type(node), slope(node.left), slope(node.right))
            case exp.Mul():
                left, right = node.left, node.right
                return _arithmetic(exp.Add, times(slope(left), right), times(left, slope(right)))
            case exp.Div():
                top = _arithmetic(exp.Sub, slope(node.left), times(node, slope(node.right)))
                return _arithmetic(exp.Div, top, node.right)
            case exp.Exp():
                return times(node, slope(node.this))
            case exp.Ln():
                return _arithmetic(exp.Div, slope(node.this), node.this)
            case exp.Abs():
                inner = slope(node.this)
                negative = exp.LT(this=_operand(node.this, 1), expression=literal(0))
                return _case([(negative, _negate(inner))], inner)
            case exp.Case():
                branches = [(b.this, slope(b.args["true"])) for b in node.args["ifs"]]
                return _case(branches, slope(node.args["default"]))
        raise NotImplementedError(f"No rule gives the slope of {node.sql()} in {column}.")

    return slope(tree)
