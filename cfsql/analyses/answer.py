"""Estimates the lines of a question, and lays them out as a result."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cfsql.analyses import agreement, cautions
from cfsql.analyses.assumptions import assumptions
from cfsql.analyses.question import Question
from cfsql.analyses.sensitivity import TILTS, Between, Sensitivity
from cfsql.builder.compose import combine
from cfsql.builder.nodes import Array, Column, Node, Total, beneath
from cfsql.builder.script import Script, as_numbers
from cfsql.data.units import COUNT
from cfsql.errors import count, listing
from cfsql.inference.bootstrap.replicates import replicate
from cfsql.inference.estimates import Estimand, Estimate, Estimation
from cfsql.inference.intervals import AT_BOUND, interval, p_value
from cfsql.inference.masses import Masses
from cfsql.results import Result

# Below this effective share of an arm, a few large weights make the variance itself uncertain.
UNEVEN = 1 / 3
# Past this share of failed replicates, those that remain may not speak for the rest.
MANY_FAILED = 0.01


class Line(NamedTuple):
    """A row of the result, for each group."""

    labels: dict[str, Any]
    estimand: Estimand
    masses: tuple[Masses, ...]
    # A point of a curve may well lie at a bound, and is left out where it has no value.
    is_point: bool = False
    # Whether to test that it is 0.
    is_tested: bool = False
    needs_error: bool = True


class Answer:
    """The estimates of some lines, and of `others`, which are wanted for their covariance."""

    def __init__(
        self,
        question: Question,
        lines: Sequence[Line],
        others: Sequence[Estimand] = (),
        views: Sequence[Question] = (),
    ) -> None:
        """`views` are the question in each setting, if its lines compare them."""
        self.question, self.lines = question, lines
        self._masses = list(dict.fromkeys(masses for line in lines for masses in line.masses))
        checks = (
            agreement.disagreements(question) if question.setting.is_joint and not views else []
        )
        views, checked = views or [question], [own.estimand for own in checks]
        sums = [n for view in views for own in cautions.weight_sums(view).values() for n in own]
        sums += [masses.ess for masses in self._masses]
        sums += [masses.tilt.shift for masses in self._masses if masses.tilt]
        shown = list(dict.fromkeys(line.estimand for line in lines))
        wanted = list(dict.fromkeys(line.estimand for line in lines if line.needs_error))
        self.estimation = Estimation(
            question.cohort, [*shown, *others, *checked], question.groups, sums
        )
        self._sizes = {masses: question.cohort.rows.value(masses.ess) for masses in self._masses}
        is_uneven = any(self._is_uneven(*own) for own in product(self._masses, question.groups))
        self._estimates = self.estimation.estimates(wanted + checked, question.freedom, is_uneven)
        agreement.warn_of_disagreement(question, checks, self._estimates)
        for view in views:
            cautions.note_weights(view)
        cautions.note_followers(views[-1])
        question.notes.assumptions = assumptions(question, any(own.tilt for own in self._masses))
        self._replicates = self._resample(others)
        self._note_tilts()
        self._note_degenerate(self._withhold_errors())

    def _rule(self, line: Line) -> tuple[str, bool]:
        """Where a line's error comes from, and whether its interval is of percentiles."""
        choices = self.question.choices
        return "bootstrap" if choices.bootstrap else "sandwich", choices.interval == "percentile"

    def _resample(self, others: Sequence[Estimand]) -> dict[Estimand, Array]:
        """Any replicates of the estimands, by which their errors are then revised."""
        question, times = self.question, self.question.choices.bootstrap
        if not times:
            return {}
        assert question.units
        guards = {e: _has_rows(self._masses) for e in others}
        guards |= {line.estimand: _has_rows(line.masses) for line in self.lines}
        fits = question.weighting.fitter.memory.fits.values()
        found = replicate(question.cohort, question.units, fits, guards, times)
        failed = 0
        for estimand, group in product({line.estimand for line in self.lines}, question.groups):
            estimate = self._estimates[estimand, group]
            if not math.isnan(estimate.value):
                values = found.values[estimand][:, group]
                values = values[~np.isnan(values)]
                failed = max(failed, times - len(values))
                error = float(values.std(ddof=1)) if len(values) > 1 else math.nan
                self._estimates[estimand, group] = estimate._replace(error=error)
        question.notes.add(f"The bootstrap has {times:,} replicates, of which {failed:,} failed.")
        if failed > MANY_FAILED * times:
            question.notes.warn(
                f"Up to {failed:,} of the {times:,} replicates of an estimate failed, as a fit "
                "had no solution or too few people were drawn. Its interval rests on the rest, "
                "and may be too narrow. Merge rare levels, or use fewer terms or groups."
            )
        if found.thinned:
            question.notes.add(
                f"In {count(found.thinned, 'replicate')}, a rare level had no rows or no events. "
                "A level with no rows kept its coefficient from the full sample."
            )
        if found.pulled:
            question.notes.add(
                "To retrain the learners, the bootstrap took the analysed rows out of the database."
            )
        return found.values

    def _withhold_errors(self) -> set[tuple[Estimand, int]]:
        """Those that cannot be trusted. Gives the ones that have their own warning."""
        question = self.question
        arms = {masses.in_arm: masses for masses in self._masses}
        lonely = {rows: cautions.lonely_groups(question, masses) for rows, masses in arms.items()}
        wanted = dict.fromkeys(m for line in self.lines if line.needs_error for m in line.masses)
        learned = [masses for masses in wanted if self._lacks_sandwich(masses)]
        if learned:
            names = " and ".join(dict.fromkeys(f"`{masses.estimator}`" for masses in learned))
            has_bart = question.units and None in question.units.learned.values()
            remedy = "or `we2`" if has_bart else "or give `bootstrap=`"
            question.notes.warn(
                f"With a learner, {names} cannot have a valid analytic standard error, as the "
                f"learner's own error does not cancel. Use `dr`, {remedy}."
            )
        explained = set()
        for line, group in product(self.lines, question.groups):
            key = (line.estimand, group)
            if not line.needs_error or any(masses in learned for masses in line.masses):
                explained.add(key)
            if key in explained or any(group in lonely[masses.in_arm] for masses in line.masses):
                self._estimates[key] = self._estimates[key]._replace(error=math.nan)
        return explained

    def _lacks_sandwich(self, masses: Masses) -> bool:
        units = self.question.units
        if not units or self.question.choices.bootstrap or masses.estimator not in ("om", "ipw"):
            return False
        return any(node in units.learned for node in beneath([masses.m1]))

    def has_error(self, line: Line, group: int = 0) -> bool:
        return not math.isnan(self._estimates[line.estimand, group].error)

    def covariance(self, estimands: Sequence[Estimand], group: int = 0) -> Array:
        if not self._replicates:
            return self.estimation.covariance(estimands, group)
        values = np.array([self._replicates[estimand][:, group] for estimand in estimands])
        whole = values[:, ~np.isnan(values).any(axis=0)]
        if whole.shape[1] < 2:
            return np.full((len(values), len(values)), np.nan)
        return np.atleast_2d(np.cov(whole))

    def _is_uneven(self, masses: Masses, group: int) -> bool:
        is_thin = self._sizes[masses][group] < UNEVEN * masses.sources[group]
        return bool((masses.is_weighted and is_thin) or (masses.tilt and masses.tilt.is_steep))

    def freedom(self, line: Line, group: int = 0) -> float:
        found = self._estimates[line.estimand, group]
        is_uneven = any(self._is_uneven(masses, group) for masses in line.masses)
        freedom = found.degrees_of_freedom
        return float(min(freedom, 2 * found.effective_units) if is_uneven else freedom)

    def _labels(self, line: Line) -> dict[str, Any]:
        setting = line.masses[0].expectations.weighting.setting
        shared: dict[str, Any] = {"setting": setting.name, "population": setting.population}
        if self.question.horizons[0]:
            shared["horizon"] = line.masses[0].expectations.outcome.horizon
        return shared | {"estimator": line.masses[0].estimator} | line.labels

    def record(self, line: Line, group: int = 0) -> dict[str, Any]:
        ess = min(float(np.nan_to_num(self._sizes[masses][group])) for masses in line.masses)
        sizes = {"n": _people(line, group), "ess": ess}
        return self._labels(line) | self._numbers(line, group) | sizes

    def _numbers(self, line: Line, group: int) -> dict[str, Any]:
        choices = self.question.choices
        value, error = map(float, self._estimates[line.estimand, group][:2])
        if math.isnan(error):
            return {} if math.isnan(value) else {"estimate": value}
        freedom = self.freedom(line, group)
        low, high = interval(value, error, line.estimand.scale, choices.confidence, freedom)
        method, is_percentile = self._rule(line)
        if is_percentile:
            ends = [(1 - choices.confidence) / 2, (1 + choices.confidence) / 2]
            low, high = np.nanquantile(self._replicates[line.estimand][:, group], ends).tolist()
        return {
            "estimate": value,
            "std_error": error,
            "conf_low": low,
            "conf_high": high,
            "se_method": method,
            "p_value": _test(value, error, line.estimand.scale, freedom)
            if line.is_tested
            else None,
        }

    def result(
        self,
        picture: str = "forest",
        kind: type[Result] = Result,
        *,
        records: Sequence[Mapping[str, Any]] | None = None,
        by: Sequence[str] = (),
        drawing: Mapping[str, Any] | None = None,
    ) -> Result:
        """`records` stand in for the lines' own, and `by` names their further columns."""
        question, cohort = self.question, self.question.cohort
        if records is None:
            records = [
                self.record(line, group) | cohort.levels(group)
                for group, line in product(question.groups, self.lines)
                if not (line.is_point and math.isnan(self._estimates[line.estimand, group].value))
            ]
        script = self._script()
        if len(records) > len(self.lines) * len(question.groups):
            script = partial(as_numbers, "Some of them are computed outside SQL")
        by = [*by, *(factor.text for factor in cohort.by)]
        return kind(
            records, by, question.notes, script, question.stack.engine.dialect, picture, drawing
        )

    def shifts(self) -> pl.DataFrame:
        """What each tilt does to the mean of each arm's unseen outcomes."""
        cohort, found = self.question.cohort, {}
        for line in (line for line in self.lines if len(line.masses) == 1):
            tilt, labels = line.masses[0].tilt, {n: line.labels[n] for n in ("under", "tilt")}
            values = cohort.rows.value(tilt.shift) if tilt else np.zeros(len(cohort.groups.parts))
            for group in self.question.groups:
                found[*labels.values(), group] = (
                    labels | cohort.levels(group) | {"shift": values[group]}
                )
        return pl.DataFrame(list(found.values()), infer_schema_length=None).fill_nan(None)

    def _note_tilts(self) -> None:
        thin = [
            abs(masses.tilt.eta)
            for masses, group in product(self._masses, self.question.groups)
            if masses.tilt
            and not isinstance(masses.tilt.eta, Between)
            and self._sizes[masses][group] < min(cautions.LOW_ESS, masses.sources[group] / 2)
        ]
        if thin and not self.question.outcome.is_binary:
            self.question.notes.warn(
                f"From a tilt of ±{min(thin):g}, a few extreme outcomes carry the estimate, and "
                "its interval may be too narrow. Use smaller tilts, or a bounded `tilt_function`."
            )

    def _script(self) -> Any:
        question, cohort = self.question, self.question.cohort
        nodes = [line.estimand.node for line in self.lines]
        stored = {variable.node for variable in question.stack.catalog.variables.values()}
        if question.units and any(
            isinstance(node, Column) and node not in stored and node is not COUNT
            for node in beneath(nodes)
        ):
            return partial(
                as_numbers, "The data lack the folds, matches or predictions that they need"
            )
        levels = {group: cohort.levels(group) for group in question.groups}
        labels = [self._labels(line) for line in self.lines]
        recipe, rows = question.stack.recipe(), cohort.rows
        return Script(
            recipe, rows.where, labels, nodes, cohort.groups, levels, rows.totals, COUNT
        ).write

    def _note_degenerate(self, explained: set[tuple[Estimand, int]]) -> None:
        faults: dict[str, tuple[dict[str, None], dict[int, None]]] = {}
        for line, group in product(self.lines, self.question.groups):
            key = (line.estimand, group)
            if fault := _fault(line, self._estimates[key], key in explained):
                metrics, groups = faults.setdefault(fault, ({}, {}))
                metrics[line.labels["metric"]] = groups[group] = None
        for fault, (metrics, groups) in faults.items():
            where = cautions.in_groups(self.question, list(groups))
            self.question.notes.warn(f"An estimate of {listing(metrics)} {fault.format(where)}.")


def answer(question: Question, lines: Sequence[Line], picture: str = "forest") -> Result:
    if question.horizons[1:]:
        return Answer(question, lines).result("over_time")
    if not question.choices.tilt or picture != "forest":
        return Answer(question, lines).result(picture)

    def between(line: Line) -> int:
        return sum(isinstance(line.labels.get(name), Between) for name in TILTS)

    found = Answer(question, [line for line in lines if between(line) < 2])
    finer, shifts = found.result().to_polars(), found.shifts()
    found.lines = [line for line in lines if not between(line)]
    result = found.result("sensitivity", Sensitivity)
    assert isinstance(result, Sensitivity)
    result.shifts, result._finer, result._finer_shifts = found.shifts(), finer, shifts
    result.note_tipping_points(question.outcome.is_binary)
    return result


def _test(value: float, error: float, scale: str, freedom: float) -> float | None:
    if scale == "log":
        return p_value(math.log(value), error / value, freedom)
    return p_value(value, error, freedom)


def _has_rows(masses: Sequence[Masses]) -> list[Node]:
    """Shares that are 0 where a replicate has drawn nobody of a group's target or arm."""
    sums = [Total(node, own.groups) for own in masses for node in (own.t, own.unscaled)]
    return [combine("CASE WHEN x > 0 THEN 1 ELSE 0 END", x=total) for total in dict.fromkeys(sums)]


def _people(line: Line, group: int) -> int:
    """Naive arms are separate rows; other estimators analyse the same rows for every arm."""
    counts = [masses.people[group] for masses in line.masses]
    return sum(counts) if line.masses[0].estimator == "naive" else max(counts)


def _fault(line: Line, found: Estimate, is_explained: bool) -> str | None:
    is_share = line.estimand.scale == "logit" and not line.is_point
    if math.isnan(found.value):
        fault = "is NULL{}: it has no finite value, as with no events or a mass of 0 or less"
        return None if line.is_point else fault
    if math.isnan(found.error) and not is_explained:
        return "has no standard error{}, as its outcomes come from one person or one cluster"
    if is_share and not -AT_BOUND < found.value < 1 + AT_BOUND:
        return "lies outside [0, 1]{}, as weights or a linear model can make it"
    if is_share and not AT_BOUND < found.value < 1 - AT_BOUND:
        return "is at 0 or 1{}, where its interval understates the uncertainty"
    return None
