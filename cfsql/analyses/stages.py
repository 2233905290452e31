"""The second stage of a fit: from pseudo-populations to a function of the predictors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cfsql import progress
from cfsql.analyses.answer import Answer, Line
from cfsql.analyses.freezing import freeze
from cfsql.analyses.question import Question
from cfsql.builder.compose import apply, both, either
from cfsql.builder.nodes import Array, Node
from cfsql.data.terms import Term
from cfsql.data.variables import Factor
from cfsql.errors import ConvergenceError, DataError, SpecificationError
from cfsql.inference.estimates import Estimand, difference
from cfsql.inference.intervals import critical_value
from cfsql.inference.masses import Masses
from cfsql.inference.outcomes import family_of
from cfsql.nuisance import glm, learners, scoring, support, training
from cfsql.nuisance.expansion import INTERCEPT, Regressor, level_name
from cfsql.nuisance.models import GLM, Learner
from cfsql.nuisance.moments import on_masses
from cfsql.nuisance.support import Group
from cfsql.nuisance.tasks import Task
from cfsql.prediction.encoding import Bound, Encoding
from cfsql.prediction.surfaces import BlackBox, Linear, Surface, Table

# Their covariance takes a sum for each pair.
MOST_COEFFICIENTS = 500


class Draft(NamedTuple):
    """A fitted model whose errors are yet to be found."""

    encoding: Encoding
    # The rows of its table of coefficients; and what else `finish` needs the covariance of.
    lines: list[Line]
    others: list[Estimand]
    # With no answer, it gives the model without errors.
    finish: Callable[[Answer | None], Surface]


def contrasted(sides: Sequence[Estimand]) -> Estimand:
    first, *others = sides
    return difference(first, others[0]) if others else first


def population(question: Question, sides: Sequence[Masses]) -> Node:
    """The rows that the model is for."""
    if sides[0].estimator == "naive":
        return either(*[masses.in_arm for masses in sides])
    return question.weighting.target.where


def require_few(coefficients: int) -> None:
    if coefficients > MOST_COEFFICIENTS:
        raise SpecificationError(
            f"The model would have {coefficients:,} coefficients, and the limit is "
            f"{MOST_COEFFICIENTS}. Merge rare levels, or use fewer predictors."
        )


def regression(question: Question, given: GLM, encoding: Encoding, sides: list[Masses]) -> Draft:
    bound, terms = Bound(encoding, encoding.variables(question.stack.catalog)), encoding.terms
    family = family_of(given, question.outcome, question.stack.outcome.text)
    regressors = [INTERCEPT, *bound.regressors(terms)]
    require_few(len(regressors) * len(sides))
    fits = [_regress(question, bound, regressors, family, masses) for masses in sides]
    unit = np.eye(len(regressors))
    estimands = [[Estimand(glm.coefficient([fit], row)) for row in unit] for fit in fits]
    lines = []
    for at, regressor in enumerate(regressors):
        if not any(at in fit.solution.aliases for fit in fits):
            shown = contrasted([own[at] for own in estimands])
            if any(fit.is_drifting(at) for fit in fits):
                shown = Estimand(glm.coefficient([None], unit[at]))
            labels = {"metric": "coefficient", "term": regressor.name}
            lines.append(Line(labels, shown, tuple(sides), is_tested=True))
    others = [estimand for own in estimands for estimand in own]

    def finish(answer: Answer | None) -> Surface:
        covariance, critical = None, 0.0
        if answer and (known := [line for line in lines if answer.has_error(line)]):
            covariance = answer.covariance(others)
            critical = critical_value(question.choices.confidence, min(map(answer.freedom, known)))
        aliases = [alias for fit in fits for alias in _aliases(bound.encoding, regressors, fit)]
        return Linear(
            family, np.array([f.coefficients for f in fits]), covariance, critical, aliases
        )

    return Draft(bound.encoding, lines, others, finish)


def _regress(
    question: Question, bound: Bound, regressors: list[Regressor], family: str, masses: Masses
) -> glm.FittedGLM:
    fitter, weighting = question.weighting.fitter, question.weighting
    rows = both(masses.rows, bound.all_seen)
    task = Task("g", "the prediction model", masses.m1, Group(rows, "row"), masses.size)
    columns = [regressor.node for regressor in regressors]
    fit = fitter.fitted(on_masses(family, columns, masses.m1, masses.total, rows), task)
    aliases = fit.solution.aliases
    if masses.estimator == "ipw":
        support.require_aliases_hold(
            question.cohort, regressors, aliases, fit.centre, masses.source, weighting.target
        )
    fitter.note_aliases(regressors, aliases, task)
    names = ", ".join(f"`{regressor.term}`" for regressor in fit.drifting(regressors))
    if masses.file == "dr" and not fit.is_bounded:
        raise ConvergenceError(
            "The doubly robust fit has no solution, as its risk lies outside [0, 1] at some "
            f"values of {names or 'the predictors'}. Merge rare levels, use fewer predictors, or "
            "choose `estimator='om'` or `'ipw'`."
        )
    if not fit.solution.converged or fit.solution.is_perfect:
        fitter.require_stable(fit, regressors, task)
    if fit.is_one_sided:
        raise DataError(
            f"`{question.stack.outcome.text}` has no events, or only events, in the rows that the "
            "model is fitted on. Check the outcome, the arm and any `split`."
        )
    if fit.solution.drift is not None:
        question.notes.warn(
            f"The model's risk is 0 or 1 at some values of {names or 'the predictors'}, as those "
            "rows have no events, or only events. Such coefficients are infinite, and are shown "
            "as NULL. Merge rare levels."
        )
    return fit


def _aliases(
    encoding: Encoding, regressors: Sequence[Regressor], fit: glm.FittedGLM
) -> list[tuple[str, Array, float]]:
    """The relations that held by chance. Those that the terms imply need no check."""
    if not fit.solution.aliases:
        return []
    x, found = encoding.at_random(), []
    for at, combination in fit.solution.aliases.items():
        combination = combination * (np.abs(combination) > 1e-11)
        loadings = fit.uncentre @ combination
        if (np.abs(loadings @ x) > 1e-7 * (np.abs(loadings) @ np.abs(x) + 1)).any():
            most = 1e-4 * fit.solution.spreads[at] + 1e-9 * (1 + abs(fit.centre[at]))
            found.append((regressors[at].term, loadings, float(most)))
    return found


def cells(question: Question, terms: Sequence[Term], sides: list[Masses]) -> Draft:
    """The question's groups are the cells."""
    cohort, is_risk = question.cohort, question.outcome.is_binary
    encoding = freeze(question, terms, population(question, sides))
    means = [
        Estimand(
            apply("metrics/mean", "mean", m1=own.m1, t=own.total, grp=own.groups),
            "logit" if is_risk else "linear",
        )
        for own in sides
    ]
    line = Line({"metric": "difference" if sides[1:] else "mean"}, contrasted(means), tuple(sides))
    values = np.array([cohort.rows.value(mean.node) for mean in means])
    groups = [group for group in question.groups if np.isfinite(values[:, group]).all()]
    if is_risk and (np.abs(values[:, groups] - 0.5) > 0.5 + 1e-9).any():
        question.notes.warn("A cell's risk lies outside [0, 1], and its prediction is held within.")
    first, *others = (values.clip(0, 1) if is_risk else values)[:, groups]

    def finish(answer: Answer | None) -> Surface:
        errors = criticals = np.full(len(groups), math.nan)
        if answer:
            errors = np.array([answer.record(line, g).get("std_error") for g in groups], float)
            confidence = question.choices.confidence
            criticals = np.array(
                [critical_value(confidence, answer.freedom(line, g)) for g in groups]
            )
        levels = [tuple(cohort.levels(group).values()) for group in groups]
        return Table(levels, first - others[0] if others else first, errors, criticals)

    return Draft(encoding, [line], [], finish)


def cell_name(question: Question, encoding: Encoding, group: int) -> str:
    levels = zip(encoding.codings, question.cohort.levels(group).values(), strict=True)
    return " * ".join(level_name(part, level) for part, level in levels) or "everyone"


def learner(
    question: Question, given: Learner, terms: Sequence[Term], sides: list[Masses]
) -> Draft:
    assert question.units
    cohort, units, estimator = question.cohort, question.units, given.estimator
    encoding = freeze(question, terms, population(question, sides))
    is_risk, bound = (
        question.outcome.is_binary,
        Bound(encoding, encoding.variables(cohort.stack.catalog)),
    )
    training.require_kind(estimator, "learner", is_risk, False)
    features, layout = bound.features(terms, training.reads_names(estimator))
    progress.step(f"training {type(estimator).__name__}")

    def train(response: Node, weight: Node, where: Node) -> object:
        where = both(where, bound.all_seen)
        question.notes.add(*learners.training_notes(cohort, estimator, weight, where))
        rows, seed = (
            units.pull(cohort.rows, [response, weight, *features], where),
            cohort.stack.roles.seed,
        )
        return training.train(estimator, layout, rows[2:], rows[0], rows[1], seed, "the model")

    def side(masses: Masses) -> object:
        target = question.weighting.target
        if masses.file == "ipw":
            for variable in bound.variables.values() if masses.estimator != "naive" else ():
                if isinstance(variable, Factor):
                    support.require_cells(cohort, [variable], masses.source, target)
            return train(masses.y, masses.r, masses.in_arm)
        modelled = replace(masses, estimator="om").m1
        main = train(
            apply("models/pseudo_outcome", "y", m1=modelled, c=masses.t), masses.t, target.where
        )
        if masses.file == "om":
            return main
        if masses.stretches[1:]:
            raise SpecificationError(
                "Under a `Strategy`, a `learner` is fitted by `estimator='ipw'` or `'om'`."
            )
        form = "as_chance" if hasattr(estimator, "predict_proba") else "residual"
        residual = apply("models/residual", form, m1=masses.m1, modelled=modelled, r=masses.r)
        return scoring.Corrected(main, train(residual, masses.r, masses.in_arm), is_risk)

    surface = BlackBox(scoring.Scorer(layout, [side(masses) for masses in sides], is_risk))
    return Draft(bound.encoding, [], [], lambda answer: surface)
