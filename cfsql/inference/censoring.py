"""The weights that make up for outcomes that are censored, or missing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cfsql.builder.compose import apply, both, combine, negation, number, only, times
from cfsql.builder.nodes import ONE, TRUE, Key, Node, Total
from cfsql.data.cohort import describe_part
from cfsql.data.values import Outcome
from cfsql.engines.rows import MAX, SUM
from cfsql.errors import PositivityError, SpecificationError, count, people
from cfsql.nuisance.cox import Hazards
from cfsql.nuisance.fitter import Fitter
from cfsql.nuisance.known import known_value
from cfsql.nuisance.models import GLM, Cells, Known, Model
from cfsql.nuisance.support import Group, require_chance
from cfsql.nuisance.tasks import Prediction, Task

_FILE = "time/censoring"
# With fewer censored people than this for each column, a fit that fails gives way to Kaplan-Meier.
_FEW_PER_COLUMN = 5
# People have no real chance to reach the horizon if it is under this, and none like them did.
_NO_CHANCE = 0.02
# So many of them, as a number and a share, are worth a warning; and so many an error.
_SOME, _MANY = (10, 0.01), (20, 0.05)


class Seen(NamedTuple):
    """The rows whose outcomes are known, and how many rows each of them stands for."""

    rows: Group
    weight: Node = ONE
    # Where time is censored: those who stay to the end.
    stays: Node | None = None

    def weighted(self, r: Node) -> Node:
        return r if self.weight is ONE else only(self.rows.where, times(r, self.weight))


def stayers_factor(r: Node, t: Node, stays: Node, groups: Key) -> Node:
    """What makes the weights `r` add up to `t`."""
    values = {"r": r, "t": t, "stays": stays, "grp": groups}
    sums = {
        name: apply("time/stayers", name, **values) for name in ("staying", "leaving", "target")
    }
    return apply("time/stayers", "factor", stays=stays, **sums)


@dataclass
class Censoring:
    """With no model, everyone in a `by` group has the same chance to be censored."""

    fitter: Fitter
    model: Model | None
    outcome: Outcome
    samples: Sequence[int]
    _weights: dict[Node, Node] = field(default_factory=dict)

    def seen(self, source: Group, arm: int | None = None) -> Seen:
        """Among some source rows, with a fit for each sample. `arm` is theirs, if they have one."""
        cohort, is_known = self.fitter.cohort, self.outcome.is_known
        if is_known is TRUE:
            return Seen(source)
        weight: Node = ONE
        is_pooled = self.model is not None and self.fitter.is_pooled(self.model)
        for sample in self.samples:
            own = cohort.having([sample])
            rows = source._replace(where=both(own, source.where))
            if is_pooled:
                rows = Group(own, f"{cohort.stack.label(sample)} row")
            if rows.where not in self._weights:
                self._weights[rows.where] = self._weight(rows, arm)
            weight = only(own, self._weights[rows.where], weight)
        return self._known(source, weight)

    def of_arm(self, source: Callable[[int | None], Group], arm: int | None) -> Seen:
        """Each arm has its own fit, even where the rows are those of all arms."""
        cohort = self.fitter.cohort
        arms = sorted({own for sample in self.samples for own in cohort.arms(sample)})
        if arm is not None or not arms or self.outcome.is_known is TRUE:
            return self.seen(source(arm), arm)
        weight: Node = ONE
        for own in arms:
            found = self.seen(source(own), own)
            weight = only(found.rows.where, found.weight, weight)
        return self._known(source(None), weight)

    def _known(self, source: Group, weight: Node) -> Seen:
        if weight is ONE:
            return Seen(source)
        rows = Group(
            both(source.where, self.outcome.is_known), f"{source.noun} whose outcome is known"
        )
        return Seen(rows, weight, self._stays if self.outcome.leaving else None)

    @property
    def _stays(self) -> Node:
        assert self.outcome.leaving
        return combine("x > horizon", x=self.outcome.leaving, horizon=number(self.outcome.horizon))

    def _weight(self, rows: Group, arm: int | None) -> Node:
        cohort, model, is_known = self.fitter.cohort, self.model, self.outcome.is_known
        f = cohort.design.f
        measures = [(SUM, f), (SUM, only(negation(is_known), f))]
        ((size, lost),) = cohort.rows.aggregate(measures, where=rows.where)
        if not lost:
            return ONE
        description = f"the censoring model of the {rows.plural}"
        task = Task("uncensored", description, only(is_known, ONE), rows, size)
        if model and isinstance(model.given, Known):
            chance = known_value(cohort, model, arm, is_probability=True)
            found = Prediction(chance, chance, tuple(model.texts))
        elif self.outcome.leaving:
            return self._over_time(task, lost)
        elif model:
            found = self.fitter.predict(model, task)
        else:
            chance = self.fitter.mean(task.response, rows.where, cohort.groups)
            found = Prediction(chance, chance, tuple(factor.text for factor in cohort.by))
        if found.suspects or lost == size:
            what = "have a known outcome"
            require_chance(cohort, found.limit, rows, is_known, what, found.suspects)
        return combine("CASE WHEN g > 0 THEN 1 / g ELSE 0 END", g=found.node)

    def _over_time(self, task: Task, lost: float) -> Node:
        fitter, model, cohort, rows = self.fitter, self.model, self.fitter.cohort, task.rows
        assert self.outcome.leaving
        factors, columns = cohort.by, (ONE,)
        strata: Key = cohort.groups
        if model and isinstance(model.given, Cells):
            factors = fitter.factors(model)
            strata = fitter.cells(factors)
        elif model and isinstance(model.given, GLM):
            columns = tuple(regressor.node for regressor in fitter.regressors(model))  # type: ignore[assignment]
        elif model:
            raise SpecificationError(
                "For an `Event`, `censoring_model` is a list of terms for a Cox model, or `Cells`, "
                "or `Known`."
            )
        censored, time = both(rows.where, negation(self.outcome.is_known)), self.outcome.leaving
        measures = [(MAX, time), (MAX, only(censored, time, number(-1)))]
        for *part, last, last_censored in cohort.rows.aggregate(measures, strata.codes, rows.where):
            if last == last_censored:
                group = f" where {describe_part(factors, part)}" if part else ""
                raise PositivityError(
                    f"The horizon, {self.outcome.horizon:g}, is past the end of follow-up, which "
                    f"is {last:.6g} for the {rows.plural}{group}. Choose an earlier horizon."
                )
        hazards = Hazards(
            "poisson", columns, censored, fitter.c, rows.where, time=time, strata=strata
        )
        risk = self._relative_hazard(hazards, task, lost)
        step = apply(
            _FILE,
            "step",
            censored=censored,
            c=fitter.c,
            at_risk=hazards.at_risk(ONE, "upto"),
            midway=hazards.at_risk(ONE),
            exposed=hazards.at_risk(risk),
        )
        weight = apply(_FILE, "weight", risk=risk, hazard=hazards.so_far(step, "upto"))
        if risk is ONE:  # Kaplan and Meier's weights add up by themselves
            return weight
        self._require_reach(task, risk, Total(step, strata))
        everyone = only(rows.where, fitter.c)
        known = only(self.outcome.is_known, times(everyone, weight))
        return times(weight, stayers_factor(known, everyone, self._stays, strata))

    def _relative_hazard(self, hazards: Hazards, task: Task, lost: float) -> Node:
        width = len(hazards.columns) - 1
        if not width:
            return ONE
        if lost > width:
            fitted = self.fitter.fitted(hazards, task._replace(name="relative_hazard"))
            if fitted.is_bounded and not fitted.solution.is_perfect:
                return fitted.own
            if lost >= _FEW_PER_COLUMN * width:
                assert self.model
                regressors = self.fitter.regressors(self.model)
                names = ", ".join(f"`{own.term}`" for own in fitted.drifting(regressors))
                raise PositivityError(
                    f"Among the {task.rows.plural}, {names or 'a term'} settles who is "
                    "censored, so nobody stands in for them. Choose an earlier horizon, or leave "
                    "it out of `censoring_model`."
                )
        self.fitter.notes.add(
            f"Among the {task.rows.plural}, {people(lost)} censored are too few for "
            f"{count(width, 'column')}, so Kaplan-Meier weights make up for them."
        )
        return ONE

    def _require_reach(self, task: Task, risk: Node, hazard: Node) -> None:
        """Refuse many people of a kind that is always censored before the horizon."""
        cohort, outcome, rows = self.fitter.cohort, self.outcome, task.rows
        stays = self._stays
        weight, f = apply(_FILE, "weight", risk=risk, hazard=hazard), cohort.design.f
        measures = [(MAX, only(stays, weight)), (SUM, only(stays, f))]
        ((most, stayers),) = cohort.rows.aggregate(measures, where=rows.where)
        is_beyond = combine("x > most", x=weight, most=number(max(most * 1.001, 1 / _NO_CHANCE)))
        lost = only(both(is_beyond, negation(outcome.is_known)), f)
        ((beyond,),) = cohort.rows.aggregate([(SUM, lost)], where=rows.where)
        text = (
            f"{count(beyond, rows.noun)} were censored and, by their covariates, had "
            "almost no chance to reach the horizon, so nobody stands in for them. Choose an "
            "earlier horizon, or restrict the population with `where=`."
        )
        if stayers >= _MANY[0] and beyond >= max(_MANY[0], _MANY[1] * task.size):
            raise PositivityError(f"Positivity fails: {text}")
        if beyond >= max(_SOME[0], _SOME[1] * task.size):
            self.fitter.notes.warn(text)
