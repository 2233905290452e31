"""The estimators that work from posterior draws of the outcome model.

Each one's masses are linear in the model's mean. So all the draws of an estimate take one weighted
sum for each draw, and only a few draws need ever be columns, for the design variance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from cfsql import progress
from cfsql.analyses.imputing import imputing
from cfsql.analyses.question import Question
from cfsql.builder.compose import add, combine, number, only, times
from cfsql.builder.nodes import ONE, TRUE, ZERO, Array, Held, Node, Total
from cfsql.data.arms import Arm
from cfsql.data.values import check_probability, log_odds
from cfsql.engines.quantiles import spline_knots
from cfsql.errors import SpecificationError
from cfsql.inference.masses import IMPUTING, Masses
from cfsql.nuisance import learners
from cfsql.nuisance.expansion import spline_columns
from cfsql.nuisance.models import BART, GLM
from cfsql.nuisance.moments import Regression
from cfsql.nuisance.posteriors import Posterior
from cfsql.nuisance.sampling import posterior_of
from cfsql.nuisance.tasks import Task

# The design variance is averaged over so many draws, evenly spaced.
COLUMNS = 4
_SPLINE_DF = 4


@dataclass(eq=False)
class Outcome:
    """An arm's posterior, the features that it predicts from, and a few of its draws as columns."""

    posterior: Posterior
    features: tuple[Node, ...]
    columns: Sequence[Node]

    @property
    def mean(self) -> Node:
        return times(number(1 / len(self.columns)), add(self.columns))


class Drawn(NamedTuple):
    """Draws x groups of an arm's mean: as they are, and with the noise of the imputed outcomes."""

    plain: Array
    predictive: Array
    chains: int


class Draws:
    def __init__(self, question: Question) -> None:
        assert question.units
        self._question, self._units, self._cohort = question, question.units, question.cohort
        self._weighting, self._fitter = question.weighting, question.weighting.fitter
        self._outcomes: dict[Masses, Outcome] = {}
        self._outcome, self._imputing = cache(self._sample), cache(partial(imputing, question))

    def masses(
        self, estimator: str, arm: Arm, tilt: None = None, column: int = 0, moves: bool = False
    ) -> Masses:
        """With one of the draws that are columns as the outcome model. With `moves`, what is drawn
        has slopes, as a fit does."""
        if estimator in IMPUTING:
            masses = self._imputing("we1" if moves and estimator == "we2" else estimator, arm)
        else:
            masses = self._question.masses(estimator, arm)
        if masses.file == "ipw" or masses.targeted:
            return masses
        outcome = self._outcome(arm, estimator == "pencomp")
        mu = outcome.columns[column % len(outcome.columns)]
        masses = replace(masses, targeted=add([mu, self._working(outcome, arm)]) if moves else mu)
        self._outcomes[masses] = outcome
        return masses

    def is_drawn(self, masses: Masses) -> bool:
        return masses in self._outcomes or masses.estimator in IMPUTING

    def _sample(self, arm: Arm, with_propensity: bool) -> Outcome:
        model, fitter = self._question.specification.outcome_model, self._fitter
        task, under = self._question.standing.expectations(arm).task()
        fitter.require_support(model, task.rows, self._weighting.target, task.size, under)
        fitted, wanted = (
            tuple(r.node for r in fitter.regressors(model, own)[1:]) for own in (None, under)
        )
        if with_propensity:
            if under is not None:
                raise SpecificationError(
                    "`pencomp` needs an outcome model for each arm, and not a pooled one."
                )
            fitted = wanted = (*fitted, *self._propensity(arm))
        posterior = posterior_of(fitter, model, task, fitted)
        if (key := (posterior, wanted, self._cohort.rows.where)) not in self._units.columns:
            some = np.unique(
                ((np.arange(COLUMNS) + 0.5) * posterior.size / COLUMNS).astype(np.intp)
            )
            self._units.columns[key] = self._units.attach_all(
                self._cohort.rows, wanted, lambda x: posterior.some(x, some), len(some)
            )
        self._question.notes.add(*learners.scoring_notes(self._cohort, in_place=False))
        return Outcome(posterior, wanted, self._units.columns[key])

    def _propensity(self, arm: Arm) -> list[Node]:
        cohort, score = self._cohort, Held(self._weighting.reach(arm))
        link = log_odds(score, check_probability(cohort, score, TRUE, "the score", "a chance"))
        rows = self._weighting.source(arm).where
        return spline_columns(
            link, spline_knots(cohort.rows, link, _SPLINE_DF, cohort.design.f, rows)
        )

    def _working(self, outcome: Outcome, arm: Arm) -> Node:
        """0, with the slopes of a linear regression of the arm's residuals. It shows how each
        source row moves the posterior."""
        question, rows = self._question, self._weighting.source(arm)
        size = self._cohort.people(question.setting.sources, arm).total()
        error = combine("y - mu", y=question.outcome.node, mu=outcome.mean)
        columns = (ONE, *outcome.features)
        regression = Regression("gaussian", columns, error, self._cohort.design.f, rows.where)
        task = Task("working", "the working model", error, rows, size, "gaussian")
        fit = self._fitter.fitted(regression, task).own
        return combine("a - b", a=fit, b=Held(fit))

    def of(self, masses: Masses) -> Drawn | None:
        """None if the estimate is the same in every draw."""
        outcome = self._outcomes.get(masses)
        if outcome is None and masses.estimator != "we2":
            return None
        progress.step("standardizing the draws")
        constant, at_one = (replace(masses, targeted=mu).m1 for mu in (ZERO, ONE))
        slope = combine("a - b", a=at_one, b=constant) if outcome else ZERO
        spread = (
            times(outcome.mean, combine("1 - mu", mu=outcome.mean))
            if outcome and outcome.posterior.variances is None
            else ONE
        )
        squares = combine("slope * slope / f * spread", slope=slope, f=masses.f, spread=spread)
        totals = [Total(node, masses.groups) for node in (masses.t, constant, squares)]
        self._cohort.rows.settle(totals)
        total, fixed, noise = (self._cohort.rows.totals[own] for own in totals)
        with np.errstate(all="ignore"):
            if masses.estimator == "we2":
                plain, posterior = self._reweighted(masses, constant, slope, outcome)
            else:
                assert outcome
                plain, posterior = (fixed + self._sums(outcome, slope)) / total, outcome.posterior
            if outcome is None:
                return Drawn(plain, plain, posterior.chains)
            variances = 1 if posterior.variances is None else posterior.variances[:, None]
            is_pooled = self._fitter.is_pooled(self._question.specification.outcome_model)
            rng = np.random.default_rng(
                [posterior.seed, (is_pooled and masses.expectations.arm) or 0]
            )
            errors = np.sqrt(variances * noise) / total * rng.normal(size=plain.shape)
        return Drawn(plain, plain + errors, posterior.chains)

    def _by_group(self, values: Array, groups: Array) -> Array:
        parts = np.arange(len(self._cohort.groups.parts))
        return values * (groups == parts[:, None]) if parts[1:].size else values[None]

    def _sums(self, outcome: Outcome, slope: Node) -> Array:
        groups = self._cohort.groups
        nodes = [slope, groups if groups.codes else ZERO, *outcome.features]
        found = np.zeros((outcome.posterior.size, len(groups.parts)))
        for chunk in self._units.chunks(self._cohort.rows, nodes, TRUE, len(groups.parts)):
            _, slopes, own, *_ = chunk = chunk[:, chunk[1] != 0]
            if chunk.size:
                found += outcome.posterior.sums(chunk[3:], self._by_group(slopes, own))
        return found

    def _reweighted(
        self, masses: Masses, constant: Node, slope: Node, outcome: Outcome | None
    ) -> tuple[Array, Posterior]:
        """With one draw of the membership model for each of the outcome's."""
        selection, fitter, groups = (
            self._weighting.between_samples("`we2`"),
            self._fitter,
            self._cohort.groups,
        )
        if not isinstance(selection.model.given, GLM | BART):
            raise SpecificationError(
                "`we2` needs draws of `selection_model`: terms, `Bayes` or `BART`."
            )
        features = tuple(regressor.node for regressor in fitter.regressors(selection.model)[1:])
        task = selection.task(selection.unweighted)
        membership = posterior_of(
            fitter, selection.model, task._replace(response=only(task.response, ONE)), features
        )
        own = outcome.features if outcome else ()
        nodes = [masses.t, constant, slope, groups if groups.codes else ZERO, *features, *own]
        size = self._question.specification.outcome_model.draws
        draws, (top, bottom) = (
            np.arange(size) % membership.size,
            np.zeros((2, size, len(groups.parts))),
        )
        rows = self._cohort.having(self._question.setting.sources, self._weighting.target_arm)
        for chunk in self._units.chunks(self._cohort.rows, nodes, rows):
            for some, chances in membership.each_batch(chunk[5 : 5 + len(features)]):
                _, t, fixed, slopes, group = chunk[:5, some]
                chances = chances[draws].astype(float).clip(1e-12, 1 - 1e-7)
                links = np.log(chances / (1 - chances))
                change = np.exp(links.mean(axis=0) - links)
                means = outcome.posterior.means(chunk[5 + len(features) :, some]) if outcome else 0
                inside = self._by_group(np.ones(len(t)), group).T
                top += (change * (fixed + slopes * means)) @ inside
                bottom += (change * t) @ inside
        return top / bottom, outcome.posterior if outcome else membership
