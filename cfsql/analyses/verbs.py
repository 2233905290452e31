"""`mean`, `effect` and `evaluate`: the lines that each one asks for."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from cfsql.analyses.answer import Line, answer
from cfsql.analyses.metrics import CONTINUOUS, Performance, has_threshold, mean_of, read_metrics
from cfsql.analyses.options import Choices, checked_number, several
from cfsql.analyses.question import Arm, Question
from cfsql.analyses.specification import Specification
from cfsql.builder.formulas import Formula
from cfsql.builder.nodes import ONE, TRUE, ZERO, apply, bind, both, combine, is_finite, only
from cfsql.engines.rows import SUM
from cfsql.errors import DataError, SpecificationError, count, listing
from cfsql.inference.estimates import Estimand
from cfsql.results import Result


def _mean_line(question: Question, estimator: str, arm: Arm) -> Line:
    masses = question.masses(estimator, arm)
    estimand = Estimand(mean_of(masses), "logit" if question.outcome.is_binary else "linear")
    return Line({"metric": "mean", "under": question.arm_text(arm)}, estimand, (masses,))


def _contrast(name: str, line: Line, baseline: Line) -> Estimand:
    sides = (line.estimand, baseline.estimand)
    own, other = (side.node for side in sides)
    node = apply("metrics/contrasts", name, estimate=own, baseline=other)
    if name == "difference":
        return Estimand(node, "linear", sides)
    shares = [own, other]
    if name == "odds_ratio":
        shares += [combine("1 - risk", risk=risk) for risk in shares]
    return Estimand(node, "log", sides, tuple(shares))


def _arms(question: Question, under: object) -> list[Arm]:
    return list(dict.fromkeys(question.arm(level) for level in several("under", under)))


def mean(specification: Specification, under: object, choices: Choices) -> Result:
    question = Question(specification, choices)
    arms = _arms(question, under)
    question.prepare(arms)
    return answer(
        question, [_mean_line(question, e, a) for e, a in product(choices.estimators, arms)]
    )


def effect(specification: Specification, under: object, versus: object, choices: Choices) -> Result:
    if specification.stack.roles.treatment is None:
        raise SpecificationError("An effect needs a study with a `treatment`. Use `mean`.")
    question = Question(specification, choices)
    arms = _arms(question, under)
    assert question.stack.treatment
    others = [
        level for at, level in enumerate(question.stack.treatment.known_levels) if at not in arms
    ]
    reference = question.arm(others[0] if versus is None and len(others) == 1 else versus, "versus")
    if reference in arms:
        raise SpecificationError(f"`under` and `versus` are both {versus!r}. Name two arms.")
    question.prepare([*arms, reference])
    return answer(question, effect_lines(question, arms, reference))


def effect_lines(question: Question, arms: Sequence[Arm], reference: Arm) -> list[Line]:
    names = ["difference", "ratio", "odds_ratio"] if question.outcome.is_binary else ["difference"]
    lines = []
    for estimator in question.choices.estimators:
        *means, baseline = (_mean_line(question, estimator, arm) for arm in [*arms, reference])
        lines += [*means, baseline]
        for line, name in product(means, names):
            labels = line.labels | {"metric": name, "versus": baseline.labels["under"]}
            lines.append(
                Line(labels, _contrast(name, line, baseline), line.masses + baseline.masses)
            )
    return lines


def evaluate(
    specification: Specification,
    predictions: object,
    under: object,
    metrics: object,
    threshold: object,
    choices: Choices,
) -> Result:
    models = _read_predictions(predictions)
    asked = None if metrics is None else read_metrics(metrics)
    thresholds = _read_thresholds(threshold, asked or {})
    question = Question(specification, choices, list(models.values()))
    arms = _arms(question, under)
    question.prepare(arms, naive_ignores_arm=question.setting.name == "observational")
    asked = asked or read_metrics(["mse", "auc"] if question.outcome.is_binary else ["mse"])
    _require_defined(question, asked, thresholds)
    lines: list[Line] = []
    for estimator, arm in product(choices.estimators, arms):
        lines += _performance_lines(question, estimator, arm, models, asked, thresholds)
    return answer(question, lines)


def _performance_lines(
    question: Question,
    estimator: str,
    arm: Arm,
    models: Mapping[str, str],
    metrics: Mapping[str, str | Formula],
    thresholds: list[float],
) -> Iterator[Line]:
    masses = question.masses(estimator, arm)
    performances = {
        model: Performance(masses, question.scores[text], question.choices.normalize)
        for model, text in models.items()
    }
    for name, metric in metrics.items():
        for threshold in thresholds if has_threshold(metric) else [None]:
            labels = {"metric": name, "under": question.arm_text(arm), "threshold": threshold}
            first, *others = lines = [
                Line(labels | {"model": model}, performance.estimand(metric, threshold), (masses,))
                for model, performance in performances.items()
            ]
            yield from lines
            for line in others:
                labelled = line.labels | {"versus": first.labels["model"]}
                yield Line(labelled, _contrast("difference", line, first), (masses,))


def _read_predictions(given: object) -> dict[str, str]:
    pairs = (
        given.items()
        if isinstance(given, Mapping)
        else [(t, t) for t in several("evaluate", given)]
    )
    if not pairs or not all(isinstance(text, str) for _, text in pairs):
        raise SpecificationError(
            "`evaluate` takes a column or SQL expression of predictions, or a dict of them by name."
        )
    return {str(name): text for name, text in pairs}


def _read_thresholds(given: object, metrics: Mapping[str, str | Formula]) -> list[float]:
    takers = [name for name, metric in metrics.items() if has_threshold(metric)]
    if given is None and takers:
        raise SpecificationError(f"Give a `threshold` for {listing(takers)}.")
    if given is None:
        return []
    if not takers:
        raise SpecificationError("`threshold` needs a metric that has one, such as 'sensitivity'.")
    return [
        checked_number("threshold", value, "in [0, 1]", lambda x: 0 <= x <= 1)
        for value in several("threshold", given)
    ]


def _require_defined(
    question: Question, metrics: Mapping[str, str | Formula], thresholds: list[float]
) -> None:
    built_in = [metric for metric in metrics.values() if isinstance(metric, str)]
    binary_only = [metric for metric in built_in if metric not in CONTINUOUS]
    if binary_only and not question.outcome.is_binary:
        raise SpecificationError(
            f"The metric {binary_only[0]!r} needs a binary outcome, and "
            f"`{question.stack.outcome.text}` has values other than 0 and 1. Choose from "
            f"{listing(CONTINUOUS)}."
        )
    if "net_benefit" in built_in and 1 in thresholds:
        raise SpecificationError("'net_benefit' needs a `threshold` below 1.")
    for text, certain in question.certain.items():
        if certain and "log_loss" in built_in:
            raise DataError(
                f"`{text}` is exactly 0 or 1 in {count(certain, 'row')}, so 'log_loss' may be "
                "infinite. Bound it with an expression, such as `0.001 + 0.998 * risk`."
            )
    for name, metric in metrics.items():
        if isinstance(metric, Formula):
            _require_finite_loss(question, name, metric)


def _require_finite_loss(question: Question, name: str, loss: Formula) -> None:
    cohort, outcome = question.cohort, question.outcome
    outcomes = [ONE, ZERO] if outcome.is_binary else [outcome.node]
    rows = TRUE if outcome.is_binary else cohort.having(question.setting.sources)
    for text, score in question.scores.items():
        finite = both(*[is_finite(bind(loss, {"y": y, "g": score.node})) for y in outcomes])
        ((bad,),) = cohort.rows.aggregate([(SUM, only(finite, ZERO, ONE))], where=rows)
        if bad:
            raise DataError(
                f"The loss {name!r} of `{text}` is missing or infinite in {count(bad, 'row')}. "
                "Bound the prediction, or the loss."
            )
