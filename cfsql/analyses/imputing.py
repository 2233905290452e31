"""The estimators in which rows keep the outcomes that they had, and a model gives the others."""

from dataclasses import replace
from operator import attrgetter

from cfsql.analyses.question import Question
from cfsql.builder.compose import apply, both, combine, is_in, negation, only
from cfsql.builder.nodes import EVERYONE, FALSE, TRUE, Held, Node, Total
from cfsql.data.arms import Arm
from cfsql.data.cohort import is_present
from cfsql.errors import DataError, count
from cfsql.inference.masses import Masses


def imputing(question: Question, estimator: str, arm: Arm) -> Masses:
    cohort, weighting, setting = question.cohort, question.weighting, question.setting
    treated = weighting.target_arm
    if not cohort.people(setting.sources, treated):
        raise DataError(
            f"`{estimator}` needs {weighting.source(treated).plural}, and there are none."
        )
    rows = cohort.having(setting.sources, treated)
    t = _population(question, rows) if estimator == "pred" else _weighted(question, estimator, rows)
    if arm is None:
        took = cohort.having(setting.sources) if estimator == "pred" else TRUE
    elif treated is None:
        took = is_in(cohort.treatment.node, [arm])
    else:
        took = TRUE if arm == treated else FALSE
    people = cohort.people(setting.sources)
    if estimator != "sate":
        people += cohort.people(set(setting.targets) - set(setting.sources), treated)
    shared = (cohort.design.f, cohort.groups, question.standing.expectations(arm))
    source, sources = weighting.source(arm), cohort.people(setting.sources, arm)
    return Masses(estimator, t, only(took, t), t, source, *shared, people, sources)


def _weighted(question: Question, estimator: str, rows: Node) -> Node:
    """The weights of some source rows."""
    fitter = question.weighting.fitter
    if estimator == "sate":
        return only(rows, fitter.c)
    selection = question.weighting.between_samples(f"`{estimator}`")
    size = question.cohort.people(question.setting.sources).total()
    fitter.require_support(selection.model, selection.source, selection.target, size)
    method = "valliant_dever" if estimator == "wvd" else "elliott"
    source, target = selection.ratio(method, attrgetter("node"))
    t = only(rows, combine("c * target / source", c=fitter.c, target=target, source=source))
    # The error of `we2`'s weights is in its draws.
    return Held(t) if estimator == "we2" else t


def _population(question: Question, source_rows: Node) -> Node:
    """The weights of the target's rows and, in a finite population, of some source rows."""
    cohort, weighting = question.cohort, question.weighting
    if cohort.stack.treatment:
        _require_seen(question)
    if not question.choices.finite_population:
        return weighting.t
    selection = weighting.between_samples("`finite_population`")
    selection = replace(selection, source=selection.source._replace(where=source_rows))
    selection.require_population("`finite_population`")
    f, w, target = cohort.design.f, cohort.design.w, weighting.target.where
    sources, targets = (Held(Total(only(own, f), cohort.groups)) for own in (source_rows, target))
    sizes = {"sources": sources, "targets": combine("CASE WHEN n > 0 THEN n ELSE 1 END", n=targets)}
    return apply("weights/finite", "t", in_source=source_rows, in_target=target, f=f, w=w, **sizes)


def _require_seen(question: Question) -> None:
    """Dropping a target row would change the population, so `missing=` does not apply."""
    cohort, target = question.cohort, question.weighting.target
    for variable in (cohort.stack.outcome, cohort.treatment):
        absent = only(both(target.where, negation(is_present(variable))), cohort.design.f)
        if people := cohort.rows.value(Total(absent, EVERYONE)).item():
            raise DataError(
                "`pred` and `ignorability` use the outcomes that the target had, and "
                f"`{variable.text}` is missing in {count(people, target.noun)}. Use `om`, `dr` or "
                "`we1`, or restrict the target with `where=`."
            )
