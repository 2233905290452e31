"""Who stands in for a question's target under each arm: the weights, and the masses."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from cfsql.analyses.policies import Strategy, Under, Uptake
from cfsql.builder.compose import add, apply, either, only, times
from cfsql.builder.nodes import ONE, Node
from cfsql.inference import trimming
from cfsql.inference.censoring import Censoring, Seen, stayers_factor
from cfsql.inference.masses import Masses, Mixture, Stretch
from cfsql.inference.outcomes import Expectations
from cfsql.inference.strategies import Course, Sequential
from cfsql.inference.targeting import TARGETED, Targeting
from cfsql.inference.tilt import Tilt
from cfsql.nuisance.support import Group

if TYPE_CHECKING:
    from cfsql.analyses.question import Question


class Weights(NamedTuple):
    """Before and after trimming; with the rows that may have any, and their people by group."""

    raw: Node
    trimmed: Node
    source: Group
    people: Counter[int]


class Standing:
    def __init__(self, question: Question, people: Node) -> None:
        """`people` is the number that a row stands for."""
        self._question, self._people = question, people
        self._cohort, self._weighting = question.cohort, question.weighting
        self.weights: dict[Under, Weights] = {}
        self.courses: dict[Strategy, Course] = {}
        self._raw: dict[int | None, Node] = {}
        self._trims: dict[Node, Node] = {}
        self._censorings: dict[bool, Censoring] = {}
        self._expectations: dict[int | None, Expectations] = {}
        self._tilts: dict[tuple[Under, float], Tilt] = {}

    def _censoring(self, is_naive: bool = False) -> Censoring:
        question = self._question
        if is_naive not in self._censorings:
            model = None if is_naive else question.specification.censoring_model
            self._censorings[is_naive] = Censoring(
                self._weighting.fitter, model, question.outcome, question.setting.sources
            )
        return self._censorings[is_naive]

    def _seen(self, arm: int | None, is_naive: bool = False) -> Seen:
        if self._question.reading.is_diagnostic:
            return Seen(self._weighting.source(arm))
        return self._censoring(is_naive).of_arm(self._weighting.source, arm)

    def expectations(self, arm: int | None) -> Expectations:
        question, specification = self._question, self._question.specification
        if arm not in self._expectations:
            model, covariates = specification.outcome_model, specification.covariates
            self._expectations[arm] = Expectations(
                self._weighting, model, covariates, question.outcome, arm, self._censoring()
            )
        return self._expectations[arm]

    def masses(self, estimator: str, arm: Under, tilt: float | None = None) -> Masses:
        if estimator == "naive" and self._question.naive_ignores_arm:
            return self._naive(None)
        if isinstance(arm, Strategy):
            return self._sequential(estimator, arm)
        if isinstance(arm, Uptake):
            return self._mixture(estimator, arm)
        return self._naive(arm) if estimator == "naive" else self._of_arm(estimator, arm, tilt)

    def _naive(self, arm: int | None) -> Masses:
        cohort, seen = self._cohort, self._seen(arm, is_naive=True)
        c = only(seen.rows.where, times(self._weighting.fitter.c, seen.weight))
        people = cohort.people(self._question.setting.sources, arm)
        shared = (cohort.design.f, cohort.groups, self.expectations(arm))
        return Masses("naive", c, c, c, seen.rows, *shared, people, people)

    @property
    def _analysed(self) -> Counter[int]:
        cohort, setting = self._cohort, self._question.setting
        others = {s for s in setting.targets if not cohort.stack.samples[s].is_means}
        others -= set(setting.sources)
        return cohort.people(setting.sources) + cohort.people(others, self._weighting.target_arm)

    def _of_arm(self, estimator: str, arm: int | None, tilt: float | None) -> Masses:
        question, cohort, weighting = self._question, self._cohort, self._weighting
        expectations, t, choices = self.expectations(arm), weighting.t, question.choices
        is_modelled = (
            set(choices.estimators) - {"naive", "ipw"}
            and not question.specification.outcome_model.draws
        )
        if is_modelled and weighting.source(arm).where is not weighting.target.where:
            expectations.mu  # noqa: B018  fitted first, as it shows most plainly what a source lacks
        r, own, seen = self.r(arm), self.weights[arm], self._seen(arm)
        shared = (cohort.design.f, cohort.groups, expectations, self._analysed, own.people)
        masses = Masses(estimator, t, r, own.trimmed, seen.rows, *shared)
        if estimator in TARGETED and r is not t:
            masses.targeted = Targeting(expectations, question.groups, self.r).mu(estimator)
        if tilt and weighting.source(arm).where is not weighting.target.where:
            if (arm, tilt) not in self._tilts:
                self._tilts[arm, tilt] = Tilt(tilt, choices.tilt_function, expectations, t, r, seen)
            return masses.under(self._tilts[arm, tilt], choices.normalize)
        return masses

    def r(self, arm: int | None) -> Node:
        """An arm's weights, trimmed and normalised as the options say."""
        return self._of_share(arm, ONE)[0]

    def _of_share(self, arm: int | None, share: Node) -> tuple[Node, Node]:
        """The weights for a share of each target row, and the same before they are normalised."""
        source, seen = self._weighting.source(arm), self._seen(arm)
        if arm not in self._raw:
            self._raw[arm] = self._weighting.r(arm)
        r, trimmed = self._finished(self._raw[arm], source.where, seen, share)
        people = self._cohort.people(self._question.setting.sources, arm)
        self.weights[arm] = Weights(seen.weighted(self._raw[arm]), trimmed, source, people)
        return r, times(trimmed, share)

    def _finished(self, r: Node, rows: Node, seen: Seen, share: Node = ONE) -> tuple[Node, Node]:
        """From weights that ignore censoring: the final ones, and those that are only trimmed.

        The weights of censoring in time come last, as they need neither a cap nor a new scale.
        """
        t = times(self._weighting.t, share)
        if seen.stays is None:
            trimmed = self._trimmed(seen.weighted(r), seen.rows.where)
            return self._normalised(times(trimmed, share), t), trimmed
        trimmed = self._trimmed(r, rows)
        r = seen.weighted(self._normalised(times(trimmed, share), t))
        if self._question.choices.normalize:
            r = times(r, stayers_factor(r, t, seen.stays, self._cohort.groups))
        return r, seen.weighted(trimmed)

    def _trimmed(self, r: Node, where: Node) -> Node:
        choices, rows = self._question.choices, (self._cohort, r, self._people, where)
        if choices.trim_quantile and r not in self._trims:
            self._trims[r] = trimming.at_quantile(*rows, choices.trim_quantile)
        return trimming.at_multiple(*rows, choices.trim) if choices.trim else self._trims.get(r, r)

    def _normalised(self, r: Node, t: Node, always: bool = False) -> Node:
        if r is t or not (always or self._question.choices.normalize):
            return r
        return apply("weights/normalize", "r", r=r, t=t, grp=self._cohort.groups)

    def _mixture(self, estimator: str, uptake: Uptake) -> Masses:
        """Each arm's weights are normalised to its own share of the target."""
        is_naive, sides = estimator == "naive", []
        everyone = only(
            self._cohort.having(self._question.setting.sources), self._weighting.fitter.c
        )
        for arm, share in self._question.columns.mixes[uptake].shares.items():
            own = self.masses(estimator, arm)
            if is_naive:
                t = r = unscaled = self._normalised(
                    times(own.r, share), times(everyone, share), True
                )
            else:
                t, (r, unscaled) = times(own.t, share), self._of_share(arm, share)
            sides.append(replace(own, t=t, r=r, unscaled=unscaled))
        r, unscaled = (add(getattr(side, name) for side in sides) for name in ("r", "unscaled"))
        source = Group(either(*(side.in_arm for side in sides)), self._weighting.source(None).noun)
        sources = sum((side.sources for side in sides), Counter[int]())
        first = sides[0]
        t, people = (r, sources) if is_naive else (self._weighting.t, first.people)
        shared = (first.f, first.groups, first.expectations, people, sources)
        return Mixture(estimator, t, r, unscaled, source, *shared, sides=sides)

    def _sequential(self, estimator: str, strategy: Strategy) -> Masses:
        question, cohort, t = self._question, self._cohort, self._weighting.t
        if strategy not in self.courses:
            visits = question.columns.rules[strategy].visits
            self.courses[strategy] = Course(
                str(strategy), visits, self._weighting, question.outcome
            )
        course, is_naive = self.courses[strategy], estimator == "naive"
        stretches = []
        for stage, raw, rows, seen in course.weights(is_naive):
            r, trimmed = [seen.weighted(raw)] * 2 if is_naive else self._finished(raw, rows, seen)
            stretches.append(Stretch(r, course.seen(stage, is_naive).rows.where, stage.goes_on))
        people = course.people
        if not is_naive:
            self.weights[strategy] = Weights(seen.weighted(raw), trimmed, seen.rows, people)
        t, analysed = (r, people) if is_naive else (t, self._analysed)
        shared = (cohort.design.f, cohort.groups, course.steps[0], analysed, people)
        return Sequential(
            estimator, t, r, trimmed, seen.rows, *shared, visits=stretches, steps=course.steps
        )
