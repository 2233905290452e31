"""`benchmark` of a prediction model: its coefficients and its curve, from each source."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from cfsql.analyses import effects, stages
from cfsql.analyses.answer import Answer
from cfsql.analyses.benchmark import (
    SETTINGS,
    Record,
    Subject,
    conclude,
    gap,
    with_both_sources,
    with_gain,
)
from cfsql.analyses.fitting import read_recipe
from cfsql.analyses.freezing import freeze
from cfsql.analyses.options import Choices
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.specification import Specification
from cfsql.analyses.verdicts import read_margins, verdict
from cfsql.builder.nodes import Array
from cfsql.data.variables import Factor
from cfsql.engines.rows import MAX, MIN
from cfsql.errors import SpecificationError
from cfsql.inference.intervals import Scale, critical_value, ends
from cfsql.nuisance.models import GLM
from cfsql.prediction.encoding import Encoding
from cfsql.prediction.grids import grid_of
from cfsql.prediction.reading import read_rows, require_seen
from cfsql.prediction.surfaces import Linear
from cfsql.results import Result

MOST_POINTS = 5_000
_DRAWS = 20_000


def benchmark_model(
    specification: Specification,
    subject: Subject,
    against: object,
    margin: object,
    choices: Choices,
) -> Result:
    others = {name: getattr(subject, name) for name in ("predictions", "metrics", "threshold")}
    for name, value in (others | {"against": against}).items():
        if value is not None:
            raise SpecificationError(f"`{name}` cannot go with `predictors`.")
    predictors, at = subject.predictors, subject.at
    choices.refuse_targeted("benchmark` of `predictors")
    recipe = read_recipe(specification, predictors, None, choices.estimators[0])
    if not isinstance(recipe.given, GLM) or choices.estimators[1:] or choices.by:
        raise SpecificationError(
            "`benchmark` of `predictors` takes the terms of a regression, one `estimator` and no "
            "`by`. To compare cells, give `by=` alone."
        )
    if choices.interval == "percentile":
        raise SpecificationError("A simultaneous band takes no percentile `interval`.")
    metric = "mean" if subject.versus is None else "difference"
    margins = read_margins(margin, [metric])
    reading = Reading(predictors=recipe.terms, compares=True)
    question = Question(specification, with_both_sources(specification, choices), reading)
    arms = [question.arm(subject.under)]
    arms += (
        [] if subject.versus is None else [effects.reference_arm(question, arms, subject.versus)]
    )
    question.prepare(arms)
    views = [question.seen_from(name, question.notes, arms) for name in SETTINGS]
    encoding = freeze(question, recipe.terms, question.weighting.target.where)
    drafts = [
        stages.regression(
            view, recipe.given, encoding, [view.masses(recipe.estimator, arm) for arm in arms]
        )
        for view in views
    ]
    named = [{line.labels["term"]: line for line in draft.lines} for draft in drafts]
    shared = [
        [own[term] for own in named] for term in named[0] if all(term in own for own in named)
    ]
    sets = [(first, second, gap(first, second), joint) for first, second, joint in shared]
    parameters = [estimand for draft in drafts for estimand in draft.others]
    answer = Answer(question, [line for own in sets for line in own], parameters, views)
    labels = {
        "under": question.arm_text(arms[0]),
        "versus": question.arm_text(arms[1]) if arms[1:] else None,
    }
    records = [r | labels for own in sets for r in with_gain([answer.record(line) for line in own])]
    known = [own[2] for own in sets if answer.has_error(own[2])]
    if not known:
        raise SpecificationError(
            "The coefficients have no standard errors to compare. With learners, use `dr`, or "
            "give `bootstrap=`."
        )
    freedom = min(map(answer.freedom, known))
    names, points = grid_of(_finer(encoding), {} if at is None else at, MOST_POINTS)
    curves = _Curves(drafts, points, answer.covariance(parameters), question, freedom)
    kept = ("estimator", "setting", "population", "se_method", "n", "ess", *labels)
    common = [{name: record.get(name) for name in kept} for record in records[:4]]
    curve: list[Record] = [
        own | {"metric": metric} | dict(zip(names, point, strict=True)) | numbers
        for place, point in enumerate(zip(*points.values(), strict=True) if points else [()])
        for own, numbers in zip(common, with_gain(curves.at(place)), strict=True)
    ]
    for record in curve[2::4]:
        record["verdict"] = verdict(record["conf_low"], record["conf_high"], margins.get(metric))
    for place in _beyond(question, {name: points[name] for name in at or () if name in points}):
        curve[2 + 4 * place]["verdict"] = "inconclusive"
    test = _wald(
        np.array([answer.record(line)["estimate"] for line in known]),
        answer.covariance([line.estimand for line in known]),
        freedom,
    )
    verdicts = {record["verdict"] for record in curve[2::4]}
    test["verdict"] = next(own for own in ("disagree", "inconclusive", "agree") if own in verdicts)
    conclude(question, curve, bool(margins))
    question.notes.add(
        "The intervals of the difference curve are one simultaneous band. `wald` tests that all "
        "the coefficients agree, and has the verdict of the whole curve."
    )
    every = [common[2] | test, *records, *curve]
    return answer.result("benchmark", records=every, by=names, drawing={"margins": margins})


def _beyond(question: Question, points: Mapping[str, list[Any]]) -> set[int]:
    """The points with no data, at which two curves agree or not by their form alone."""
    found = set()
    for variable in question.columns.covariates:
        if variable.text in points and not isinstance(variable, Factor):
            measures = [(MIN, variable.node), (MAX, variable.node)]
            where = question.cohort.is_usable(variable)
            ((low, high),) = question.cohort.rows.aggregate(measures, where=where)
            values = np.array(points[variable.text], float)
            if own := np.flatnonzero((values < low) | (values > high)).tolist():
                question.notes.warn(
                    f"The data reach only from {low:.4g} to {high:.4g} in `{variable.text}`. "
                    "Beyond that, the verdict is 'inconclusive'."
                )
                found.update(own)
    return found


def _finer(encoding: Encoding) -> Encoding:
    """With one or two numbers among the predictors, a curve has room for more points."""
    parts = encoding.codings.items()
    factors = {part.text for part, coding in parts if coding.levels is not None}
    numbers = {n: own for n, own in encoding.usual.items() if n not in factors and len(own) > 2}
    if not 0 < len(numbers) <= 2:
        return encoding
    name, own = next(iter(numbers.items()))
    finer = np.linspace(own[0], own[-1], 4 * len(own) - 3).round(12).tolist()
    return replace(encoding, usual=encoding.usual | {name: finer})


def _wald(gaps: Array, covariance: Array, freedom: float) -> Record:
    from scipy.special import chdtrc, fdtrc

    scale = np.sqrt(np.diag(covariance)) + 1e-300
    solved, _, rank, _ = np.linalg.lstsq(
        covariance / np.outer(scale, scale), gaps / scale, rcond=1e-10
    )
    statistic, rest = float(gaps / scale @ solved), freedom - rank + 1
    if np.isinf(freedom):
        p = chdtrc(rank, statistic)
    else:  # Hotelling's correction, as the covariance is itself estimated
        p = fdtrc(rank, rest, statistic * rest / (freedom * rank)) if rest > 0 else None
    return {"metric": "wald", "estimate": statistic, "p_value": p and float(p)}


class _Curves:
    """Each setting's predictions at some points, and the difference of the first two."""

    def __init__(
        self,
        drafts: list[stages.Draft],
        points: Mapping[str, list[Any]],
        covariance: Array,
        question: Question,
        freedom: float,
    ) -> None:
        rows = read_rows(drafts[0].encoding, points or {"one": [1]}, None, ())
        values, gradients = [], np.zeros((3, len(covariance), rows.size))
        for at, draft in enumerate(drafts):
            surface, size = draft.finish(None), len(draft.others)
            assert isinstance(surface, Linear)
            require_seen(rows.bound, surface, rows.tally, "the model", "Leave those out of `at`")
            values.append(rows.values(surface.inputs(rows.bound))[0])
            gradients[at, at * size : (at + 1) * size] = surface.gradient(rows.bound, rows.values)
        self._values = np.array([*values[:2], values[0] - values[1], values[2]])
        gradients = np.array([*gradients[:2], gradients[0] - gradients[1], gradients[2]])
        self._errors = np.sqrt(np.maximum(((covariance @ gradients) * gradients).sum(axis=1), 0))
        confidence = question.choices.confidence
        self._criticals = np.full(4, critical_value(confidence, freedom))
        unit = gradients[2] / np.maximum(self._errors[2], 1e-300)
        self._criticals[2] = max(
            self._criticals[2], _largest(unit, covariance, freedom, confidence)
        )
        is_risk = (
            isinstance(surface, Linear)
            and surface.family == "binomial"
            and len(surface.coefficients) == 1
        )
        own: Scale = "logit" if is_risk else "linear"
        self._scales: list[Scale] = [own, own, "linear", own]

    def at(self, place: int) -> list[Record]:
        found = []
        for value, error, critical, scale in zip(
            self._values[:, place],
            self._errors[:, place],
            self._criticals,
            self._scales,
            strict=True,
        ):
            low, high = map(float, ends(value, critical * error, scale))
            found.append(
                {"estimate": value, "std_error": error, "conf_low": low, "conf_high": high}
            )
        return found


def _largest(unit: Array, covariance: Array, freedom: float, confidence: float) -> float:
    """A quantile of the largest standardized error over the points, by simulation."""
    scale = np.sqrt(np.diag(covariance)) + 1e-300
    variances, directions = np.linalg.eigh(covariance / scale / scale[:, None])
    loadings = (directions * np.sqrt(np.maximum(variances, 0))).T @ (unit * scale[:, None])
    # The points' own axes give the same draws, however the model's columns are ordered.
    _, sizes, axes = np.linalg.svd(loadings, full_matrices=False)
    axes *= np.sign(axes @ np.linspace(1, 2, axes.shape[1]) + 1e-300)[:, None]
    rng = np.random.default_rng(0)
    spread = 1 if np.isinf(freedom) else np.sqrt(rng.chisquare(freedom, _DRAWS) / freedom)
    draws = rng.normal(size=(len(sizes), _DRAWS)).T * sizes
    largest = np.concatenate([np.abs(some @ axes).max(axis=1) for some in np.split(draws, 20)])
    return float(np.quantile(largest / spread, confidence))
