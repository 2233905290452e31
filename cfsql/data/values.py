"""Checks of the values that have a meaning of their own: outcomes and probabilities."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cfsql.builder.nodes import Node, apply, combine, number
from cfsql.data.cohort import Cohort
from cfsql.data.variables import UNKNOWN
from cfsql.engines.rows import COUNT_IF, MAX, MIN
from cfsql.errors import DataError, count


class Outcome(NamedTuple):
    node: Node
    is_binary: bool
    low: float
    high: float


def check_outcome(cohort: Cohort, sources: Sequence[int]) -> Outcome:
    """Whether the outcome is binary or continuous. Refuses one that might be either."""
    stack, where = cohort.stack, cohort.having(sources)
    text, y = stack.outcome.text, stack.outcome.node
    measures = [(MIN, y), (MAX, y), (COUNT_IF, combine("y <> 0 AND y <> 1", y=y))]
    ((low, high, others),) = cohort.rows.aggregate(measures, where=where)
    if not others:
        return Outcome(y, True, low, high)
    if low == UNKNOWN and stack.catalog.is_text(text):
        raise DataError(
            f"`{text}` is text other than yes and no in {count(others, 'row')}. Say which value is "
            f"the event, as in `outcome=\"{_written(text)} = 'dead'\"`."
        )
    between = combine("y > low AND y < high", y=y, low=number(low), high=number(high))
    if low < high and cohort.rows.aggregate([(COUNT_IF, between)], where=where) == [(0,)]:
        raise DataError(
            f"`{text}` takes just the two values {low:g} and {high:g}. Say which is the event, as "
            f'in `outcome="{_written(text)} = {high:g}"`.'
        )
    return Outcome(y, False, low, high)


def _written(text: str) -> str:
    return text if text.isidentifier() else "…"


class Probabilities(NamedTuple):
    """How many are exactly 0 or 1, and the extremes of the rest."""

    certain: int
    lowest: float
    highest: float


def check_probability(
    cohort: Cohort, g: Node, where: Node, text: str, what: str, remedy: str | None = None
) -> Probabilities:
    inside = combine("CASE WHEN g > 0 AND g < 1 THEN g ELSE 0.5 END", g=g)
    measures = [
        (COUNT_IF, combine("g < 0 OR g > 1", g=g)),
        (COUNT_IF, combine("g = 0 OR g = 1", g=g)),
        (MIN, inside),
        (MAX, inside),
    ]
    ((outside, certain, low, high),) = cohort.rows.aggregate(measures, where=where)
    if outside:
        remedy = remedy or f"Rescale it with an expression, such as `{_written(text)} / 100`"
        raise DataError(
            f"`{text}` is {what}, and lies outside [0, 1] in {count(outside, 'row')}. {remedy}."
        )
    return Probabilities(certain, low, high)


def log_odds(g: Node, found: Probabilities) -> Node:
    """Risks of exactly 0 and 1 lie just past all the others."""
    low, high = (math.log(risk / (1 - risk)) for risk in (found.lowest, found.highest))
    return apply(
        "models/log_odds", "log_odds", g=g, lowest=number(low - 1), highest=number(high + 1)
    )
