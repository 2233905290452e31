"""The selection part of the weights: how much commoner a row's covariates are in the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from cfsql.builder.compose import combine, either, in_part, number, only, times
from cfsql.builder.nodes import ONE, TRUE, Held, Node
from cfsql.builder.relations import relation
from cfsql.data.units import ROW
from cfsql.data.values import check_probability, log_odds
from cfsql.engines.quantiles import spline_knots
from cfsql.engines.rows import MAX, MIN, SUM, Cross
from cfsql.errors import DataError, PositivityError, SpecificationError, count
from cfsql.nuisance.expansion import Regressor, spline_columns
from cfsql.nuisance.fitter import Fitter
from cfsql.nuisance.glm import FittedGLM
from cfsql.nuisance.known import known_value
from cfsql.nuisance.models import GLM, Cells, Known, Model
from cfsql.nuisance.moments import on_masses
from cfsql.nuisance.support import Group
from cfsql.nuisance.tasks import Prediction, Task

METHODS = ("odds", "valliant_dever", "elliott", "chen_li_wu", "calibration", "matching")
# These need weights that add up to the population, and these keep the size of the weights.
OF_POPULATIONS = ("valliant_dever", "chen_li_wu")
OF_RAW_WEIGHTS = (*OF_POPULATIONS, "elliott")
MOST_MATCHED_GROUPS = 100

Read = Callable[[Prediction], Node]


class Ratio(NamedTuple):
    """A source's density of the covariates, and the target's, up to a factor that they share."""

    source: Node
    target: Node


def rest(chance: Node) -> Node:
    return combine("1 - p", p=chance)


@dataclass
class Predictions:
    """The models of one question's weights, and those that the latest weights used."""

    fitter: Fitter
    used: list[tuple[Model, Prediction]] = field(default_factory=list)
    _known: dict[tuple[Model, Task], Prediction] = field(default_factory=dict)

    def chance(self, model: Model, task: Task) -> Prediction:
        """That the task's response, a condition, holds."""
        task = task._replace(response=only(task.response, ONE))
        if (model, task) not in self._known:
            self._known[model, task] = self.fitter.predict(model, task)
        return self.remember(model, self._known[model, task])

    def remember(self, model: Model, prediction: Prediction) -> Prediction:
        self.used.append((model, prediction))
        return prediction


@dataclass
class Selection:
    """Between one source and one target."""

    predictions: Predictions
    model: Model
    source: Group
    target: Group
    name: str
    size: float
    # The people that a row stands for, and the rows of the two sides together.
    people: Node
    rows: Node

    def __post_init__(self) -> None:
        self._fitter = self.predictions.fitter
        self._cohort = self._fitter.cohort
        self._raw = times(self.people, self._cohort.design.w)

    def task(self, weight: Node | None = None) -> Task:
        description = f"the selection model of the {self.name} sample"
        everyone = Group(self.rows, "row")
        return Task("p", description, self.source.where, everyone, self.size, weight=weight)

    def membership(self, read: Read, weight: Node | None = None) -> Node:
        """The chance of being in the source."""
        if not isinstance(self.model.given, Known):
            return read(self.predictions.chance(self.model, self.task(weight)))
        p = known_value(self._cohort, self.model, None, is_probability=True)
        return read(
            self.predictions.remember(self.model, Prediction(p, p, tuple(self.model.texts)))
        )

    def ratio(self, method: str, read: Read) -> Ratio:
        is_known = isinstance(self.model.given, Known)
        if method in OF_POPULATIONS:
            self.require_population(f"`{method}`")
            if method == "valliant_dever" or is_known:
                return Ratio(self.membership(read, self._raw), ONE)
            return Ratio(self._pseudo_likelihood(), ONE)
        if method == "calibration":
            return Ratio(ONE, self.calibrated(self.source))
        if method == "elliott":
            p = self.membership(read, self.unweighted)
            return Ratio(p, times(rest(p), self.expected_weight()))
        p = self.membership(read)
        return Ratio(ONE, self._matched(p)) if method == "matching" else Ratio(p, rest(p))

    @property
    def unweighted(self) -> Node:
        """The case weight, less the target's survey weights."""
        return only(self.target.where, self.people, self._raw)

    def require_population(self, purpose: str) -> None:
        """Refuse weights that cannot be the numbers of people whom the target's rows stand for."""
        design = self._cohort.design
        measures = [(SUM, design.f), (SUM, times(design.f, design.w)), (MIN, design.w)]
        ((people, total, least),) = self._cohort.rows.aggregate(measures, where=self.target.where)
        ((sources,),) = self._cohort.rows.aggregate(measures[:1], where=self.source.where)
        is_known = isinstance(self.model.given, Known)
        if design.w is ONE and not is_known:
            raise SpecificationError(
                f"{purpose} needs the target's survey `weights`: the number of people that each "
                "row stands for. For a census, give a column of 1s."
            )
        if total <= sources or (least < 1 - 1e-9 and total < 1.5 * people):
            raise DataError(
                f"{purpose} needs `weights` that add up to the population. The "
                f"{count(people, self.target.noun)} add up to {total:,.4g}, beside "
                f"{count(sources, self.source.noun)}. Give the weights as the survey published "
                "them, and not rescaled."
            )

    def _regressors(self, method: str) -> list[Regressor]:
        if not isinstance(self.model.given, GLM):
            raise SpecificationError(
                f"`selection={method!r}` solves equations in the terms, so `selection_model` must "
                "be a list of them."
            )
        return self._fitter.regressors(self.model)

    def _solve(
        self, family: str, regressors: Sequence[Regressor], m1: Node, total: Node, rows: Node
    ) -> tuple[FittedGLM, bool]:
        """The fit, and whether its equations hold."""
        columns = tuple(regressor.node for regressor in regressors)
        fit = self._fitter.fitted(on_masses(family, columns, m1, total, rows), self.task())
        _, (sums,) = self._cohort.rows.cross([Cross(columns, (fit.own.summand, m1), ONE)], (), rows)
        gaps, sizes = sums[0].T
        allowed = 1e-5 * (sizes[0] * fit.solution.spreads + np.abs(sizes))
        return fit, fit.is_bounded and bool((np.abs(gaps) <= allowed + 1e-9 * sizes[0]).all())

    def _pseudo_likelihood(self) -> Node:
        regressors = self._regressors("chen_li_wu")
        sides = (only(side.where, self._raw) for side in (self.source, self.target))
        fit, holds = self._solve("binomial", regressors, *sides, self.rows)  # type: ignore[call-arg]
        if not holds:
            raise PositivityError(
                f"`chen_li_wu` has no solution: at some values of {_named(fit, regressors)}, the "
                f"{self.source.plural} outnumber the population that the target's weights give. "
                "Merge levels, or use `selection='calibration'`."
            )
        return fit.own

    def calibrated(self, source: Group) -> Node:
        """Exponential weights under which a source has the target's means."""
        regressors, c = self._regressors("calibration"), self._fitter.c
        rows = either(source.where, self.target.where)
        masses = only(self.target.where, c), only(source.where, c)
        fit, holds = self._solve("poisson", regressors, *masses, rows)
        if not holds:
            raise PositivityError(
                f"No weights give the {source.plural} the target's means of "
                f"{_named(fit, regressors)}, which lie beyond theirs. Check the units, or use "
                "fewer terms."
            )
        return fit.own

    def expected_weight(self) -> Node:
        """E[w | x] in the target, by a log-link regression or by cells."""
        w, model = self._cohort.design.w, self.model
        ((low, high),) = self._cohort.rows.aggregate([(MIN, w), (MAX, w)], where=self.target.where)
        if low == high:
            return number(low)
        if isinstance(model.given, Known):
            raise SpecificationError("`elliott` fits its own models, so they cannot be `Known`.")
        if not isinstance(model.given, Cells):
            model = replace(model, given=GLM())
        task = Task("w", "the model of the survey weights", w, self.target, self.size, "poisson")
        return self._fitter.predict(model, task._replace(weight=self.people)).node

    def _matched(self, p: Node) -> Node:
        """The matched weights, times two factors that are 1, and move as the matches would.

        One moves with the fitted odds. The other keeps the source balanced on the score.
        """
        cohort, units, c = self._cohort, self._fitter.units, self._fitter.c
        assert units
        if len(cohort.groups.parts) > MOST_MATCHED_GROUPS:
            raise SpecificationError(f"Matching takes at most {MOST_MATCHED_GROUPS} `by` groups.")
        t, own = only(self.target.where, c), only(self.source.where, c)
        if (key := (p, t, own, cohort.groups, cohort.rows.where)) not in units.columns:
            codes = {f"grp_{at}": code for at, code in enumerate(cohort.groups.codes)}
            scored = cohort.rows.select(
                {ROW.name: ROW, "score": p, "t": t, "own": own} | codes, self.rows
            )
            query = relation(
                "weights/matching", units.engine.dialect, {"scored": scored}, {"grp": len(codes)}
            )
            units.columns[key] = [units.attach_query(query)]
        odds = combine(
            "CASE WHEN inside AND p > 0 AND p < 1 THEN (1 - p) / p ELSE 1 END",
            p=p,
            inside=self.source.where,
        )
        matched = times(units.columns[key][0], _unit(odds))
        link = Held(log_odds(p, check_probability(cohort, p, self.rows, "the score", "a chance")))
        for df in (4, 1):
            knots = spline_knots(cohort.rows, link, df, cohort.design.f, self.target.where)
            curve = [ONE, *spline_columns(link, knots)]
            groups = [
                in_part(cohort.groups, at) if at else TRUE for at in range(len(cohort.groups.parts))
            ]
            regressors = [Regressor(only(group, x), "the score") for group in groups for x in curve]
            fit, holds = self._solve("poisson", regressors, t, times(own, matched), self.rows)
            if holds:
                return times(matched, _unit(fit.own))
        raise PositivityError(
            f"The {self.target.plural} have scores beyond those of the {self.source.plural}, so "
            "they have no near match. Pass `common_support=True`, or see `overlap`."
        )


def _unit(node: Node) -> Node:
    """1, with the slopes of the node's log."""
    return combine("x / held", x=node, held=Held(node))


def _named(fit: FittedGLM, regressors: Sequence[Regressor]) -> str:
    return ", ".join(f"`{regressor.term}`" for regressor in fit.drifting(regressors)) or "the terms"
