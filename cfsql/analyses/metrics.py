"""The metrics of `evaluate`. A new one is a file in sql/metrics and a line in `METRICS`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cfsql.analyses.calibration import FITTED, Calibration
from cfsql.analyses.options import own_formula, several
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Scored
from cfsql.builder.compose import apply, bind, combine, number
from cfsql.builder.formulas import Formula, formula
from cfsql.builder.nodes import ONE, TRUE, ZERO, Key, Node, Partner, Running
from cfsql.errors import SpecificationError, suggestion
from cfsql.inference.estimates import Estimand
from cfsql.inference.intervals import Scale
from cfsql.inference.masses import Masses, mean_of
from cfsql.inference.outcomes import Expectations


class Metric(NamedTuple):
    scale: Scale
    # What a report calls it, if not by its name.
    words: str = ""
    # Which end is better, if it ranks models.
    best: Literal["least", "most"] | None = None
    # Whether it needs cases, and non-cases, to be defined.
    needs: tuple[str, ...] = ()


_BOTH = ("cases", "non-cases")
METRICS = {
    "mean": Metric("logit"),
    "mse": Metric("logit", "mean squared error", "least"),
    "mae": Metric("logit", "mean absolute error", "least"),
    "log_loss": Metric("linear", best="least"),
    "scaled_brier": Metric("linear", "scaled Brier score", "most", _BOTH),
    "auc": Metric("logit", "AUC", "most", _BOTH),
    "sensitivity": Metric("logit", needs=("cases",)),
    "specificity": Metric("logit", needs=("non-cases",)),
    "ppv": Metric("logit", "PPV"),
    "npv": Metric("logit", "NPV"),
    "net_benefit": Metric("linear", best="most"),
    "oe_ratio": Metric("log", "observed over expected"),
}
# These have a form for a continuous outcome too.
CONTINUOUS = ("mean", "mse", "mae", "scaled_brier", "oe_ratio")


def _names(source: Formula) -> set[str]:
    """The columns that a formula reads, inside its sums or outside."""
    inner = {name for summand, _ in source.totals.values() for name in summand.inputs}
    return set(source.inputs) - set(source.totals) | inner


def has_threshold(metric: str | Formula) -> bool:
    """Whether its file reads one, or reads another metric that does."""
    if not isinstance(metric, str) or metric not in METRICS:
        return False
    names = _names(formula(f"metrics/{metric}", metric))
    return "threshold" in names or any(map(has_threshold, names - {metric}))


def read_metrics(given: object) -> dict[str, str | Formula]:
    """By the name that results show: a built-in metric, or a user's loss."""
    metrics: dict[str, str | Formula] = {}
    for item in several("metrics", given):
        for name, text in item.items() if isinstance(item, Mapping) else [(item, item)]:
            is_built_in = isinstance(text, str) and text in (*METRICS, *FITTED)
            metrics[str(name)] = text if is_built_in else _loss(text)
    return metrics


def _loss(text: object) -> Formula:
    if not isinstance(text, str) or text.isidentifier():
        raise SpecificationError(
            f"There is no metric {text!r}. {suggestion(text, [*METRICS, *FITTED])}"
        )
    wanted = "`y`, the outcome, and `g`, the prediction"
    return own_formula(text, ("y", "g"), f"The loss `{text}` must be arithmetic on {wanted}.")


def binary_metric(metric: str, columns: Mapping[str, Node]) -> Node:
    """A metric's file may read the masses' columns, other metrics, errors.sql and pairs.sql."""
    source, values = formula(f"metrics/{metric}", metric), dict(columns)
    for name in sorted(_names(source) - set(columns)):
        values[name] = binary_metric(name, columns) if name in METRICS else _helper(name, columns)
    return bind(source, values)


def _helper(name: str, columns: Mapping[str, Node]) -> Node:
    if name.endswith("_error"):
        return apply("metrics/errors", name, **columns)
    groups = columns["grp"]
    assert isinstance(groups, Key)
    below = {
        f"below{y}": Running("below", columns[f"m{y}"], columns["g"], groups, TRUE) for y in (1, 0)
    }
    return Partner(apply("metrics/pairs", name, **columns, **below))


@dataclass
class Performance:
    """The metrics of one prediction in one pseudo-population."""

    question: Question
    masses: Masses
    score: Scored

    @property
    def g(self) -> Node:
        return self.score.g

    def estimand(self, metric: str | Formula, threshold: float | None) -> Estimand:
        if isinstance(metric, str) and metric in FITTED:
            return Calibration(self.question, self.masses, self.score).metric(metric)
        if not self.masses.expectations.outcome.is_binary:
            return Estimand(self._continuous(metric), "log" if metric == "oe_ratio" else "linear")
        if isinstance(metric, Formula):
            case, non_case = (bind(metric, {"y": y, "g": self.g}) for y in (ONE, ZERO))
            return Estimand(self._binary("loss", case_loss=case, non_case_loss=non_case))
        scale, _, _, needs = METRICS[metric]
        mean = mean_of(self.masses)
        shares = {"cases": mean, "non-cases": combine("1 - mean", mean=mean)}
        node = self._binary(metric, threshold=number(self.score.as_stored(threshold or 0)))
        return Estimand(node, scale, shares=tuple(shares[need] for need in needs))

    def _binary(self, metric: str, **given: Node) -> Node:
        masses = self.masses
        columns = {"m1": masses.m1, "m0": masses.m0, "t": masses.t, "f": masses.f, "g": self.g}
        return binary_metric(metric, columns | {"grp": masses.groups} | given)

    def _continuous(self, metric: str | Formula) -> Node:
        masses = self.masses
        if metric == "mean":
            return mean_of(masses)
        if metric == "oe_ratio":
            return apply(
                "metrics/oe_ratio", metric, m1=masses.m1, t=masses.t, g=self.g, grp=masses.groups
            )
        if metric == "mse":
            return self._squared_error(self.g)
        if metric == "scaled_brier":
            return self._r_squared()
        source = formula("losses/absolute", "loss") if isinstance(metric, str) else metric
        loss = bind(source, {"y": masses.y, "g": self.g})
        return mean_of(masses, masses.of_value(loss, lambda model: model.of_loss(loss)))

    def _squared_error(self, g: Node) -> Node:
        masses = self.masses

        def expected(model: Expectations) -> Node:
            variance = model.residual_variance
            return apply("losses/squared", "expected", mu=model.mu, g=g, residual_variance=variance)

        loss = apply("losses/squared", "loss", y=masses.y, g=g)
        return mean_of(masses, masses.of_value(loss, expected))

    def _r_squared(self) -> Node:
        # An origin within the outcome's range keeps a large mean from costing digits.
        outcome = self.masses.expectations.outcome
        origin = number((outcome.low + outcome.high) / 2 if self.question.choices.normalize else 0)
        mse = self._squared_error(self.g)
        values = {"squares": self._squared_error(origin), "mean": mean_of(self.masses)}
        return apply("metrics/scaled_brier", "r_squared", origin=origin, mse=mse, **values)
