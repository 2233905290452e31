"""`evaluate`: how well predictions would do under an arm."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from cfsql.analyses.answer import Line, answer
from cfsql.analyses.calibration import FITTED
from cfsql.analyses.effects import contrast, read_arms
from cfsql.analyses.metrics import CONTINUOUS, Performance, has_threshold, read_metrics
from cfsql.analyses.options import Choices, checked_number, several
from cfsql.analyses.policies import Under
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.scores import read_scores
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import bind, both, is_finite, only
from cfsql.builder.formulas import Formula
from cfsql.builder.nodes import ONE, TRUE, ZERO
from cfsql.engines.rows import SUM
from cfsql.errors import DataError, SpecificationError, count, listing
from cfsql.results import Result


def open_evaluation(
    specification: Specification, predictions: object, under: object, choices: Choices, verb: str
) -> tuple[Question, list[Under]]:
    choices.refuse_targeted(verb)
    question = Question(
        specification,
        choices,
        Reading(
            read_scores(specification, predictions),
            side="test",
            has_tipping_points=verb == "evaluate",
            takes_horizons=verb == "evaluate",
        ),
    )
    arms = read_arms(question, under)
    question.prepare(arms, naive_ignores_arm=question.setting.name == "observational")
    return question, arms


def evaluate(
    specification: Specification,
    predictions: object,
    under: object,
    metrics: object,
    threshold: object,
    choices: Choices,
) -> Result:
    wanted = Wanted(metrics, threshold)
    question, arms = open_evaluation(specification, predictions, under, choices, "evaluate")
    views = question.at_each_horizon()
    return answer(question, [line for view in views for line in wanted.lines(view, arms)])


def read_thresholds(given: object) -> list[float]:
    return [
        checked_number("threshold", value, "in [0, 1]", lambda x: 0 <= x <= 1)
        for value in (() if given is None else several("threshold", given))
    ]


class Wanted:
    """The metrics to estimate, checked before any data are read."""

    def __init__(self, metrics: object, threshold: object) -> None:
        self.metrics = {} if metrics is None else read_metrics(metrics)
        takers = [name for name, metric in self.metrics.items() if has_threshold(metric)]
        if threshold is None and takers:
            raise SpecificationError(f"Give a `threshold` for {listing(takers)}.")
        if threshold is not None and not takers:
            raise SpecificationError(
                "`threshold` needs a metric that has one, such as 'sensitivity'."
            )
        self._thresholds = read_thresholds(threshold)

    def lines(self, question: Question, arms: Sequence[Under]) -> list[Line]:
        usual = ["mse", "auc"] if question.outcome.is_binary else ["mse"]
        self.metrics = self.metrics or read_metrics(usual)
        _require_defined(question, self.metrics, self._thresholds)
        pairs = product(question.choices.estimators, arms)
        return [
            line
            for estimator, arm in pairs
            for tilt in question.tilts(arm)
            for line in self._lines(question, estimator, arm, tilt)
        ]

    def _lines(
        self, question: Question, estimator: str, arm: Under, tilt: float | None
    ) -> Iterator[Line]:
        masses = question.masses(estimator, arm, tilt)
        each = {name: Performance(question, masses, own) for name, own in question.scores.items()}
        for name, metric in self.metrics.items():
            for threshold in self._thresholds if has_threshold(metric) else [None]:
                labels = {"metric": name, "under": question.arm_text(arm), "threshold": threshold}
                labels["tilt"] = tilt
                first, *others = lines = [
                    Line(labels | {"model": model}, own.estimand(metric, threshold), (masses,))
                    for model, own in each.items()
                ]
                yield from lines
                for line in others:
                    labelled = line.labels | {"versus": first.labels["model"]}
                    yield Line(labelled, contrast("difference", line, first), (masses,))


def _require_defined(
    question: Question, metrics: Mapping[str, str | Formula], thresholds: list[float]
) -> None:
    built_in = [metric for metric in metrics.values() if isinstance(metric, str)]
    binary_only = [metric for metric in built_in if metric not in (*CONTINUOUS, *FITTED)]
    if binary_only and not question.outcome.is_binary:
        raise SpecificationError(
            f"The metric {binary_only[0]!r} needs a binary outcome, and "
            f"`{question.stack.outcome.text}` has values other than 0 and 1. Choose from "
            f"{listing([*CONTINUOUS, *FITTED])}."
        )
    if "net_benefit" in built_in and 1 in thresholds:
        raise SpecificationError("'net_benefit' needs a `threshold` below 1.")
    for score in question.scores.values():
        if score.certain and "log_loss" in built_in:
            remedy = "Bound it with an expression, such as `0.001 + 0.998 * risk`"
            raise DataError(
                f"`{score.label}` is exactly 0 or 1 in {count(score.certain, 'row')}, so "
                "'log_loss' may be infinite. "
                f"{remedy if score.is_column else 'Use `mse`, or a smoother model'}."
            )
    for name, metric in metrics.items():
        if isinstance(metric, Formula):
            _require_finite_loss(question, name, metric)


def _require_finite_loss(question: Question, name: str, loss: Formula) -> None:
    cohort, outcome = question.cohort, question.outcome
    outcomes = [ONE, ZERO] if outcome.is_binary else [outcome.node]
    rows = TRUE if outcome.is_binary else cohort.having(question.setting.sources)
    for score in question.scores.values():
        finite = both(*[is_finite(bind(loss, {"y": y, "g": score.g})) for y in outcomes])
        ((bad,),) = cohort.rows.aggregate([(SUM, only(finite, ZERO, ONE))], where=rows)
        if bad:
            raise DataError(
                f"The loss {name!r} of `{score.label}` is missing or infinite in "
                f"{count(bad, 'row')}. Bound the prediction, or the loss."
            )
