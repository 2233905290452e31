"""Freezes the levels and knots of a model's predictors, as they are in its population."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cfsql.analyses.question import Question
from cfsql.builder.compose import both, combine, is_finite
from cfsql.builder.nodes import TRUE, Node
from cfsql.data import expressions
from cfsql.data.terms import Term, columns_of
from cfsql.data.variables import Factor
from cfsql.engines.base import NUMBERS
from cfsql.engines.rows import COUNT_IF, MAX, MIN
from cfsql.nuisance.basis import variable_of
from cfsql.prediction.encoding import Encoding


def freeze(question: Question, terms: Sequence[Term], population: Node) -> Encoding:
    cohort, catalog, basis = (
        question.cohort,
        question.stack.catalog,
        question.weighting.fitter.basis,
    )
    columns = columns_of(catalog.names, terms)
    codings, usual = {}, {}
    for term in terms:
        basis.factors(term)  # which refuses levels that look like slips
        for part in term.parts:
            codings[part], variable = basis.coding(part), variable_of(question.stack, part)
            column = expressions.find_name(part.text, columns)
            if isinstance(variable, Factor):
                found = cohort.rows.aggregate([(COUNT_IF, TRUE)], [variable.node], population)
                levels = [variable.level(code) for code, _ in sorted(found)]
                codings[part] = replace(codings[part], levels=tuple(levels))
                usual[column] = levels
    for column in (column for column in columns if column not in usual):
        if catalog.own_kind(column) == "boolean":
            usual[column] = [False, True]
        elif catalog.own_kind(column) in NUMBERS:
            x = catalog.number(column).node
            measures = [(MIN, x), (MAX, x), (COUNT_IF, combine("x <> FLOOR(x)", x=x))]
            where = both(population, is_finite(x))
            ((low, high, fractions),) = cohort.rows.aggregate(measures, where=where)
            usual[column] = [] if low is None else _round_numbers(low, high, not fractions)
    kinds = {text: catalog.own_kind(text) for text in [*columns, *(p.text for p in codings)]}
    kinds |= {p.text: "text" for p in codings if variable_of(question.stack, p).kind == "text"}
    usual_values = {column: usual[column] for column in columns if column in usual}
    return Encoding(tuple(terms), codings, tuple(columns), kinds, usual_values)


def _round_numbers(low: float, high: float, is_whole: bool) -> list[Any]:
    """Up to seven multiples of 1, 2 or 5 times a power of ten."""
    if low == high:
        return [low]
    power = math.floor(math.log10((high - low) / 7))
    step = next(s * 10.0**power for s in (1, 2, 5, 10) if s * 10.0**power > (high - low) / 7)
    step = max(step, 1) if is_whole else step
    multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
    return [round(at * step, None if step >= 1 else -power) for at in multiples]
