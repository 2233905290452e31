"""Turns the arithmetic of a SQL expression into a function of NumPy arrays. NULL is NaN."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sqlglot import exp

from cfsql.builder.algebra import Tree

Function = Callable[[Mapping[str, Any]], Any]

# From this many values on, an array's time goes to its values and not to the call.
_LONG = 4096


def _bits(value: Any) -> Any:
    return np.asarray(value, float).view(np.int64)


def _where(condition: Any, value: Any, otherwise: Any) -> Any:
    """Arithmetic on the bits is five times faster than a branch that cannot be predicted."""
    if not isinstance(condition, np.ndarray):
        return value if condition else otherwise
    if not isinstance(otherwise, np.ndarray) and otherwise == 0:
        return (_bits(value) * condition).view(np.float64)
    if not condition.any():
        return otherwise
    if condition.size < _LONG or np.result_type(value, otherwise) != np.float64:
        return np.where(condition, value, otherwise)
    if condition.all() and np.shape(value) == condition.shape and np.ndim(otherwise) <= 1:
        return np.asarray(value, float)
    chosen = (_bits(value) ^ _bits(otherwise)) * condition
    return np.bitwise_xor(chosen, _bits(otherwise), out=chosen).view(np.float64)


def _coalesce(value: Any, otherwise: Any) -> Any:
    return _where(np.isnan(value), otherwise, value)


# Each gives a new array, which the next step is free to overwrite.
_ARITHMETIC: dict[type, np.ufunc] = {
    exp.Add: np.add,
    exp.Sub: np.subtract,
    exp.Mul: np.multiply,
    exp.Div: np.divide,
    exp.Neg: np.negative,
    exp.Abs: np.abs,
    exp.Exp: np.exp,
    exp.Ln: np.log,
    exp.Sqrt: np.sqrt,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    **_ARITHMETIC,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.And: np.logical_and,
    exp.Or: np.logical_or,
    exp.Not: np.logical_not,
    exp.Greatest: np.maximum,
    exp.Least: np.minimum,
    exp.Floor: np.floor,
    exp.Ceil: np.ceil,
    exp.Coalesce: _coalesce,
    exp.Nullif: lambda value, other: np.where(value == other, np.nan, value),
}


def can_compute(tree: Tree) -> bool:
    leaves = (exp.Column, exp.Identifier, exp.Literal, exp.Boolean, exp.If, exp.Paren)
    return all(
        type(node) in _OPERATORS
        or isinstance(node, leaves)
        or (isinstance(node, exp.Case) and not node.this)
        for node in tree.walk()
    )


def to_numpy(tree: Tree) -> Function:
    """The function takes each column of the tree by name."""
    tree = tree.unnest()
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
    spent = [at for at, operand in enumerate(operands) if type(operand.unnest()) in _ARITHMETIC]
    if spent and type(tree) in _ARITHMETIC:
        return lambda values: _in_place(function, [part(values) for part in parts], spent[0])
    return lambda values: function(*[part(values) for part in parts])


def _in_place(function: Callable[..., Any], operands: list[Any], spent: int) -> Any:
    """Over a spent operand, which is still in the processor's cache, if the result fits it."""
    out = operands[spent]
    if out.size < _LONG or out.dtype != np.float64:
        return function(*operands)
    fits = all(np.shape(own) in ((), out.shape) for own in operands)
    return function(*operands, out=out if fits else None)
