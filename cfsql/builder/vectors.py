"""Turns the arithmetic of a SQL expression into a function of NumPy arrays. NULL is NaN."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sqlglot import exp

from cfsql.builder.algebra import Tree

Function = Callable[[Mapping[str, Any]], Any]


def _where(condition: Any, value: Any, otherwise: Any) -> Any:
    if not isinstance(condition, np.ndarray):
        return value if condition else otherwise
    if not isinstance(otherwise, np.ndarray) and otherwise == 0:
        # Clearing the bits is eight times faster than a branch that cannot be predicted.
        return (np.asarray(value, float).view(np.int64) * condition).view(np.float64)
    if not condition.any():
        return otherwise
    return np.where(condition, value, otherwise)


def _coalesce(value: Any, otherwise: Any) -> Any:
    return _where(np.isnan(value), otherwise, value)


_OPERATORS: dict[type, Callable[..., Any]] = {
    exp.Add: operator.add,
    exp.Sub: operator.sub,
    exp.Mul: operator.mul,
    exp.Div: np.divide,
    exp.Neg: operator.neg,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.And: np.logical_and,
    exp.Or: np.logical_or,
    exp.Not: np.logical_not,
    exp.Paren: lambda value: value,
    exp.Abs: np.abs,
    exp.Exp: np.exp,
    exp.Ln: np.log,
    exp.Greatest: np.maximum,
    exp.Least: np.minimum,
    exp.Sqrt: np.sqrt,
    exp.Floor: np.floor,
    exp.Ceil: np.ceil,
    exp.Coalesce: _coalesce,
    exp.Nullif: lambda value, other: np.where(value == other, np.nan, value),
}


def can_compute(tree: Tree) -> bool:
    leaves = (exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.If)
    return all(
        type(node) in _OPERATORS
        or isinstance(node, leaves)
        or (isinstance(node, exp.Case) and not node.this)
        for node in tree.walk()
    )


def to_numpy(tree: Tree) -> Function:
    """The function takes each column of the tree by name."""
    if isinstance(tree, exp.Column):
        return operator.itemgetter(tree.name)
    if isinstance(tree, exp.Literal | exp.Boolean):
        constant = (
            np.bool_(tree.this) if isinstance(tree, exp.Boolean) else np.float64(tree.to_py())
        )
        return lambda _: constant
    if isinstance(tree, exp.Null):
        return lambda _: np.float64(np.nan)
    if isinstance(tree, exp.Case):
        rest = tree.copy()
        first = rest.args["ifs"][0].pop()
        otherwise = rest if rest.args["ifs"] else rest.args.get("default") or exp.null()
        function: Callable[..., Any] = _where
        operands = [first.this, first.args["true"], otherwise]
    else:
        function, operands = _OPERATORS[type(tree)], list(tree.iter_expressions())
    parts = [to_numpy(operand) for operand in operands]
    return lambda values: function(*[part(values) for part in parts])
