"""`hazard_ratio`: Cox's model of the arm alone, in the arms' pseudo-populations."""

from functools import partial
from itertools import product

import numpy as np

from cfsql.analyses.answer import Line, answer
from cfsql.analyses.effects import read_arms, reference_arm
from cfsql.analyses.options import Choices
from cfsql.analyses.policies import Strategy, Under
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import (
    add,
    apply,
    both,
    combine,
    negation,
    number,
    only,
    per_part,
    reverse,
)
from cfsql.builder.nodes import TRUE, ZERO, Cumulative, Held, Node
from cfsql.errors import SpecificationError
from cfsql.inference.estimates import Estimand
from cfsql.inference.masses import Masses
from cfsql.results import Result

_FILE = "time/hazard_ratio"
_MOST_STEPS = 40
# Past this log of the ratio, one arm's events all come while the other has nobody at risk.
_MOST_LOG_RATIO = 15
# A replicate takes so many steps of Newton's method from the full sample's estimate.
_STEPS_AGAIN = 4


def hazard_ratio(
    specification: Specification, under: object, versus: object, choices: Choices
) -> Result:
    roles = specification.stack.roles
    if roles.event is None or roles.treatment is None:
        raise SpecificationError(
            "`hazard_ratio` needs a `treatment`, and an `Event` as the outcome."
        )
    for estimator in set(choices.estimators) - {"ipw", "naive"}:
        raise SpecificationError(
            f"`hazard_ratio` is by 'ipw' or 'naive', and not by {estimator!r}."
        )
    question = Question(specification, choices, Reading(takes_horizons=True, is_of_hazards=True))
    arms = read_arms(question, under)
    reference = reference_arm(question, arms, versus)
    if len({isinstance(arm, Strategy) for arm in (*arms, reference)}) > 1:
        raise SpecificationError(
            "`hazard_ratio` compares levels, by intention to treat, or strategies, per protocol; "
            "and not one with the other. To sustain a level, write `Strategy(level)`."
        )
    question.prepare([*arms, reference])
    each = product(question.at_each_horizon(), choices.estimators, arms)
    return answer(
        question, [_line(view, estimator, arm, reference) for view, estimator, arm in each]
    )


def _line(question: Question, estimator: str, arm: Under, reference: Under) -> Line:
    sides = (question.masses(estimator, arm), question.masses(estimator, reference))
    rows, groups = question.cohort.rows, question.cohort.groups
    sums = partial(_sums, question, sides)
    start = np.zeros(len(groups.parts))
    for _ in range(_MOST_STEPS):
        score, information = sums(per_part(groups, start))
        rows.settle([score, information])
        step = np.nan_to_num(rows.value(_newton(ZERO, score, information)), posinf=0, neginf=0)
        if not (np.abs(step) > 1e-7)[np.abs(start) < _MOST_LOG_RATIO].any():
            break
        start += step.clip(-1, 1) * (np.abs(start) < _MOST_LOG_RATIO)
    log_ratio = _constant(question, start)
    for _ in range(_STEPS_AGAIN if question.choices.bootstrap else 0):
        log_ratio = _newton(log_ratio, *sums(log_ratio))
    if not question.choices.bootstrap:
        log_ratio = _newton(log_ratio, score, information)
    is_finite = combine("most - ABS(x)", most=number(_MOST_LOG_RATIO - 1), x=log_ratio)
    estimand = Estimand(combine("EXP(x)", x=log_ratio), "log", shares=(is_finite,))
    labels = {
        "metric": "hazard_ratio",
        "under": question.arm_text(arm),
        "versus": question.arm_text(reference),
    }
    return Line(labels, estimand, sides, is_tested=True)


def _constant(question: Question, values: np.ndarray) -> Node:
    """A number for each group, as the mean of that number over the group's rows."""
    groups, t = question.cohort.groups, question.weighting.t
    mass = combine("t * x", t=t, x=per_part(groups, values))
    return Held(apply("metrics/mean", "mean", m1=mass, t=t, grp=groups))


def _newton(log_ratio: Node, score: Node, information: Node) -> Node:
    return apply(_FILE, "newton", log_ratio=log_ratio, score=score, information=Held(information))


def _sums(question: Question, sides: tuple[Masses, Masses], log_ratio: Node) -> tuple[Node, Node]:
    """The score and the information. Under strategies, each visit has risk sets of its own."""
    outcome, groups = question.outcome, question.cohort.groups
    assert outcome.leaving and outcome.horizon
    ratio, terms = combine("CASE WHEN ABS(x) < 100 THEN EXP(x) ELSE 1 END", x=log_ratio), []
    for stretches in zip(*(masses.stretches for masses in sides), strict=False):
        goes_on, values = stretches[0].goes_on, dict[str, Node]()
        time = only(goes_on, number(2 * outcome.horizon), outcome.leaving)
        has_event = both(negation(goes_on), combine("y = 1", y=outcome.node))
        for side, stretch in zip("10", stretches, strict=True):
            weight = only(stretch.within, stretch.r)
            values[f"at_risk{side}"] = Cumulative("upto", weight, reverse(time), groups, TRUE)
            values[f"events{side}"] = only(has_event, weight)
        values["share"] = apply(_FILE, "share", ratio=ratio, **values)
        terms.append(
            [apply(_FILE, name, grp=groups, **values) for name in ("score", "information")]
        )
    score, information = map(add, zip(*terms, strict=True))
    return score, information
