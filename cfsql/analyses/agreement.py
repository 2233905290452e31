"""Whether the two sources of a joint analysis say the same."""

from collections.abc import Mapping
from typing import NamedTuple

from cfsql.analyses.cautions import in_groups
from cfsql.analyses.question import Question
from cfsql.errors import Error
from cfsql.inference.estimates import Estimand, Estimate, difference
from cfsql.inference.intervals import p_value
from cfsql.inference.masses import mean_of
from cfsql.notes import Notes

# The chance of a warning when the sources do agree, shared among all the comparisons.
FALSE_ALARMS = 0.05


class Disagreement(NamedTuple):
    """The trial's doubly robust estimate, less the observational sample's."""

    what: str
    estimand: Estimand


def disagreements(question: Question) -> list[Disagreement]:
    """Of each arm's mean, and of the effects. An arm that one source cannot estimate has none."""
    found = {}
    for arm in question.arms:
        if arm is None and question.stack.treatment:
            continue
        try:
            views = [
                question.seen_from(name, Notes(), [arm]) for name in ("transport", "observational")
            ]
            found[arm] = difference(*(Estimand(mean_of(view.masses("dr", arm))) for view in views))
        except Error:
            continue
    names = {arm: f" under {question.arm_text(arm)}" * (arm is not None) for arm in found}
    means = [Disagreement(f"the mean{names[arm]}", own) for arm, own in found.items()]
    return means + [
        Disagreement(f"the effect{names[arm]}", difference(found[arm], [*found.values()][-1]))
        for arm in list(found)[:-1]
    ]


def warn_of_disagreement(
    question: Question, each: list[Disagreement], estimates: Mapping[tuple[Estimand, int], Estimate]
) -> None:
    tests = []
    for own in each:
        for group in question.groups:
            value, error, freedom, units = estimates[own.estimand, group]
            if (p := p_value(value, error, min(freedom, 2 * units))) is not None:
                tests.append((p, value, own.what, group))
    if tests and min(tests)[0] < FALSE_ALARMS / len(tests):
        p, value, what, group = min(tests)
        question.notes.warn(
            f"The trial and the observational sample disagree on {what}"
            f"{in_groups(question, [group])}: they differ by {value:.3g} (p = {p:.1g}). A joint "
            "analysis assumes that they agree, so it may be biased. See `benchmark`."
        )
