"""Builds nodes from formulas and from other nodes, leaving out what cannot change a value."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from sqlglot import exp

from cfsql.builder.formulas import Formula, formula, inline
from cfsql.builder.nodes import (
    EVERYONE,
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Array,
    Call,
    Dot,
    Dummy,
    Key,
    Keyword,
    Node,
    Number,
    Pick,
    Sum,
    Total,
)

_NEUTRAL: dict[Node, str] = {ZERO: "0", ONE: "1", TRUE: "TRUE", FALSE: "FALSE"}


def bind(source: Formula, values: Mapping[str, Node]) -> Node:
    """A formula applied to nodes. A `SUM` becomes a total, over the key that it names."""
    arguments: dict[str, Node] = {}
    for name in source.inputs:
        if name in source.totals:
            summand, partition = source.totals[name]
            key = values[partition] if partition else EVERYONE
            assert isinstance(key, Key)
            arguments[name] = Total(bind(summand, values), key)
        else:
            arguments[name] = values[name]
    constants = tuple(
        (name, _NEUTRAL[node]) for name, node in arguments.items() if node in _NEUTRAL
    )
    if constants:
        source = source.given(constants)
    tree = source.tree
    if isinstance(tree, exp.Column):
        return arguments[tree.name]
    if isinstance(tree, exp.Boolean):
        return TRUE if tree.this else FALSE
    if not source.inputs and tree.is_number:
        return number(tree.to_py())
    return Call(source, tuple(arguments[name] for name in source.inputs))


def apply(file: str, name: str, /, **values: Node) -> Node:
    """The column `name` of a file in `sql/`, given nodes for the columns that it reads."""
    return bind(formula(file, name), values)


def combine(text: str, /, **values: Node) -> Node:
    return bind(inline(text), values)


def number(value: Any) -> Node:
    return Number(float(value) + 0.0)


def times(*factors: Node) -> Node:
    return reduce(lambda a, b: combine("a * b", a=a, b=b), factors)


def reverse(score: Node) -> Node:
    """A score that sorts the other way."""
    is_reversed = isinstance(score, Call) and score.formula is inline("-x")
    return score.inputs[0] if is_reversed else combine("-x", x=score)


def add(terms: Iterable[Node]) -> Node:
    kept = tuple(term for term in terms if term is not ZERO)
    return ZERO if not kept else kept[0] if len(kept) == 1 else Sum(kept)


def both(*conditions: Node) -> Node:
    kept = [condition for condition in dict.fromkeys(conditions) if condition is not TRUE]
    if FALSE in kept:
        return FALSE
    return reduce(lambda a, b: combine("a AND b", a=a, b=b), kept) if kept else TRUE


def implies(condition: Node, other: Node) -> bool:
    """Whether the condition is plainly the other, or the other and more."""
    is_both = isinstance(condition, Call) and condition.formula is inline("a AND b")
    return condition is other or (is_both and any(implies(own, other) for own in condition.inputs))


def either(*conditions: Node) -> Node:
    kept = [condition for condition in dict.fromkeys(conditions) if condition is not FALSE]
    if TRUE in kept:
        return TRUE
    return reduce(lambda a, b: combine("a OR b", a=a, b=b), kept) if kept else FALSE


def negation(condition: Node) -> Node:
    return {TRUE: FALSE, FALSE: TRUE}.get(condition) or combine("NOT a", a=condition)


def is_finite(value: Node) -> Node:
    """FALSE for NULL, NaN and the infinities."""
    return combine("COALESCE(ABS(x) < infinity, FALSE)", x=value, infinity=number(np.inf))


def is_in(code: Node, levels: Iterable[int]) -> Node:
    return either(*[combine("a = b", a=code, b=Keyword(str(level))) for level in levels])


def only(condition: Node, value: Node, otherwise: Node = ZERO) -> Node:
    return combine("CASE WHEN c THEN a ELSE b END", c=condition, a=value, b=otherwise)


def dot(columns: Sequence[Node], coefficients: Array) -> Node:
    return Dot(tuple(columns), tuple(coefficients.tolist()))


def as_sum(predictor: Dot) -> Node:
    """Term by term. All the dummies of one factor cost a single look-up."""
    terms = []
    factors: dict[Node, list[float]] = {}
    for column, coefficient in zip(predictor.columns, predictor.coefficients, strict=True):
        if coefficient and isinstance(column, Dummy) and column.size > 3:
            factors.setdefault(column.code, [0.0] * column.size)[column.level] += coefficient
        else:
            terms.append(times(number(coefficient), column))
    return add(terms + [Pick(code, tuple(values)) for code, values in factors.items()])


def in_part(key: Key, part: int) -> Node:
    pairs = zip(key.codes, key.parts[part], strict=True)
    return both(*[is_in(code, [level]) for code, level in pairs])


def per_part(key: Key, values: Array) -> Node:
    """One number for each part of a key, as a value for each row."""
    nonzero = np.flatnonzero(values).tolist()
    if len(nonzero) <= 1:
        return add(only(in_part(key, part), number(values[part])) for part in nonzero)
    return Pick(key, tuple(values.tolist()))


def by_part(key: Key, values: Sequence[Node]) -> Node:
    """One node for each part of a key, as a value for each row."""
    return add(only(in_part(key, part), value) for part, value in enumerate(values))
