"""The part of the target that every arm reaches, and how it differs from the whole."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cfsql.builder.compose import both, either, negation, only
from cfsql.builder.nodes import TRUE, Array, Node, Total
from cfsql.data.terms import Part, Term
from cfsql.data.variables import Factor
from cfsql.errors import PositivityError, count
from cfsql.inference.reach import Gap, Reach
from cfsql.inference.summaries import Summary, described, summarise
from cfsql.notes import Notes
from cfsql.nuisance.models import GLM, Known

if TYPE_CHECKING:
    from cfsql.analyses.question import Question

_MOST_CHANGES_SHOWN = 3


def gaps(question: Question, is_lasting: bool = False) -> dict[int | None, list[Gap]]:
    """With `is_lasting`, a score counts only if it is a plain function of the data's columns."""
    weighting = question.weighting
    reach = Reach(question.cohort, question.columns.covariates, weighting.target)
    models = weighting.adjusting_models()
    is_plain = all(isinstance(model.given, GLM) for model in models)
    is_read = not any(isinstance(model.given, Known) for model in models)
    found = {}
    for arm in question.levels:
        source = weighting.source(arm)
        found[arm] = reach.gaps(source)
        if source.where is not weighting.target.where and (
            is_plain or (is_read and not is_lasting)
        ):
            found[arm] += reach.score_gap(source, weighting.reach(arm))
    return found


class Change(NamedTuple):
    """What a restriction does to the target, in each group."""

    kept: Array
    names: list[str]
    whole: Summary
    part: Summary

    @property
    def differences(self) -> Array:
        return self.part.against("smd", self.whole, self.whole.variance)


def change(question: Question, inside: Node) -> Change:
    cohort, weighting = question.cohort, question.weighting
    terms = [
        Term(own.text, (Part(own.text, "factor" if isinstance(own, Factor) else "plain"),))
        for own in question.columns.covariates
    ]
    columns, weights = (
        described(weighting.fitter.basis, terms),
        [weighting.t, only(inside, weighting.t)],
    )
    whole, part = summarise(weighting.fitter.basis, columns, weights)
    sizes = [cohort.rows.value(Total(weight, cohort.groups)) for weight in weights]
    with np.errstate(all="ignore"):
        return Change(sizes[1] / sizes[0], [column.name for column in columns], whole, part)


def inside_of(found: dict[int | None, list[Gap]]) -> Node:
    return negation(any_of([gap.where for own in found.values() for gap in own]))


def any_of(conditions: list[Node]) -> Node:
    """In halves, as engines limit the depth of an expression."""
    if len(conditions) <= 8:
        return either(*conditions)
    return either(any_of(conditions[::2]), any_of(conditions[1::2]))


def restriction(question: Question) -> Node:
    """The condition for `common_support=True`. Notes what it does."""
    survey = question.surveyed()
    settings = ("transport", "observational") if question.reading.compares else ()
    views = [survey.seen_from(name, Notes(), survey.arms) for name in settings] or [survey]
    inside = both(*(inside_of(gaps(view, is_lasting=True)) for view in views))
    target = survey.weighting.target
    (before,), (after,) = (
        question.cohort.rows.aggregate(
            [("SUM({})", only(own, question.cohort.design.f))], where=target.where
        )[0]
        for own in (TRUE, inside)
    )
    if not after:
        raise PositivityError(f"No {target.noun} lies within the common support. See `overlap`.")
    overall = copy(survey)
    overall.cohort = survey.cohort.within(TRUE, [])
    question.notes.add(summary(change(overall.surveyed(), inside), after, before, target.noun))
    return inside


def summary(found: Change, after: float, before: float, noun: str) -> str:
    text = (
        f"The common support keeps {after:,.0f} of the {count(before, noun)}, or "
        f"{found.kept[0]:.1%} of the population."
    )
    sizes = np.nan_to_num(np.abs(found.differences[0]))
    changes = [
        f"`{found.names[at]}` from {found.whole.mean[0, at]:,.4g} to {found.part.mean[0, at]:,.4g}"
        for at in np.argsort(-sizes, kind="stable")[:_MOST_CHANGES_SHOWN]
        if sizes[at] > 1e-9
    ]
    if changes:
        text += (
            f" The estimates are for them alone. The means that move most are {'; '.join(changes)}."
        )
    return text
