"""Checks of the values that have a meaning of their own: outcomes and probabilities."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cfsql.builder.compose import apply, both, combine, is_finite, number, only
from cfsql.builder.nodes import TRUE, Node
from cfsql.data.cohort import Cohort
from cfsql.data.variables import UNKNOWN
from cfsql.engines.rows import COUNT_IF, MAX, MIN
from cfsql.errors import DataError, count, people


class Outcome(NamedTuple):
    node: Node
    is_binary: bool
    low: float
    high: float
    is_known: Node = TRUE
    # Of an event: the time that it is counted to, and the order in which people leave.
    horizon: float | None = None
    leaving: Node | None = None


def check_outcome(
    cohort: Cohort, sources: Sequence[int], horizon: float | None = None, is_weighed: bool = False
) -> Outcome:
    """Unless censoring `is_weighed`, an event is known for everyone, as long as they stay."""
    stack, where = cohort.stack, cohort.having(sources)
    if stack.time:
        _check_event(cohort, where)
        return _event_by(cohort, where, horizon, is_weighed)
    is_known = is_finite(stack.outcome.node) if stack.outcome in cohort.gaps else TRUE
    found = _plain(cohort, both(where, is_known))._replace(is_known=is_known)
    if stack.history and stack.visits_made:
        _check_attendance(cohort, both(where, is_known), found, stack.visits_made.node)
    return found


def _event_by(cohort: Cohort, where: Node, horizon: float | None, is_weighed: bool) -> Outcome:
    stack = cohort.stack
    assert stack.time
    status, time = (only(where, variable.node) for variable in (stack.outcome, stack.time))
    measures = [(MAX, time), (MIN, only(combine("x = 0", x=status), time, number(math.inf)))]
    ((longest, first_censored),) = cohort.rows.aggregate(measures, where=where)
    horizon = horizon or longest or 1
    if is_weighed and horizon > longest:
        raise DataError(
            f"The horizon, {horizon:g}, is past the end of follow-up: the longest "
            f"`{stack.time.text}` is {longest:g}. Choose an earlier one, in the same unit."
        )
    y, is_known, leaving = (
        apply("time/event", name, status=status, time=time, horizon=number(horizon))
        for name in ("y", "is_known", "leaving")
    )
    is_known = is_known if is_weighed and first_censored < horizon else TRUE
    return Outcome(y, True, 0, 1, is_known, horizon, leaving)


def _check_event(cohort: Cohort, where: Node) -> None:
    status, time = cohort.stack.outcome, cohort.stack.time
    assert time
    measures = [(COUNT_IF, combine("x < 0", x=variable.node)) for variable in (time, status)]
    ((negative, unknown),) = cohort.rows.aggregate(measures, where=where)
    if (identifier := cohort.stack.identifier) and not cohort.stack.history:
        measures = [(own, identifier.node) for own in ("COUNT({})", "COUNT(DISTINCT {})")]
        for sample, rows, persons in cohort.rows.aggregate(measures, [cohort.design.sample], where):
            if rows > persons and not cohort.design.has("cluster", sample):
                raise DataError(
                    f"`{identifier.text}` repeats in {count(rows - persons, 'row')}. If the rows "
                    "are visits, give `visit=`; if they are separate episodes, give `cluster=`."
                )
    if negative:
        raise DataError(
            f"`{time.text}` is negative in {count(negative, 'row')}. It is the time since the "
            "start of follow-up. Mend those rows, or leave them out with `Source(where=)`."
        )
    if unknown:
        raise DataError(
            f"`{status.text}` has an unknown code in {count(unknown, 'row')}. It is 0 if censored "
            "and 1 for the event. Name a competing event, as in `Event(competing=2)`, or use a "
            f'condition, as in `status="{_written(status.text)} = 2"`.'
        )


def _check_attendance(cohort: Cohort, where: Node, outcome: Outcome, made: Node) -> None:
    """Only an event can settle an outcome before the last visit."""
    history, text = cohort.stack.history, cohort.stack.outcome.text
    assert history
    is_early = combine("made < every", made=made, every=number(len(history.visits)))
    is_open = combine("y = 0", y=outcome.node) if outcome.is_binary else TRUE
    ((found,),) = cohort.rows.aggregate([(COUNT_IF, both(is_early, is_open))], where=where)
    if found:
        raise DataError(
            f"`{text}` is read from each person's last row, and {people(found)} left before "
            f"{history.label(-1)}{' without the event' * outcome.is_binary}. Use `cfsql.Event`, "
            "or leave their outcome empty and pass `missing_outcome='weight'`."
        )


def _plain(cohort: Cohort, where: Node) -> Outcome:
    """Whether the outcome is binary or continuous. Refuses one that might be either."""
    stack = cohort.stack
    text, y = stack.outcome.text, stack.outcome.node
    measures = [(MIN, y), (MAX, y), (COUNT_IF, combine("y <> 0 AND y <> 1", y=y))]
    ((low, high, others),) = cohort.rows.aggregate(measures, where=where)
    if low is None:
        raise DataError(f"`{text}` is missing in every row that would have to supply it.")
    if not others:
        return Outcome(y, True, low, high)
    if low == UNKNOWN and stack.catalog.is_text(stack.final(text)):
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
