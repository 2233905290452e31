"""`calibration`, `roc` and `decision_curve`: the points that each curve asks for."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from numbers import Integral

import numpy as np

from cfsql.analyses.answer import Line, answer
from cfsql.analyses.calibration import FITTED, Calibration
from cfsql.analyses.evaluation import open_evaluation, read_thresholds
from cfsql.analyses.metrics import Performance
from cfsql.analyses.options import Choices, checked_number, several
from cfsql.analyses.policies import Under
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Scored
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import apply, combine, number
from cfsql.builder.nodes import EVERYONE, Array, Key, Node
from cfsql.engines.quantiles import quantiles
from cfsql.engines.rows import COUNT_IF
from cfsql.errors import SpecificationError, count, whole_number
from cfsql.inference.estimates import Estimand
from cfsql.inference.masses import Masses
from cfsql.results import Result

MOST_BINS = 100
_SMOOTH_POINTS, _ROC_POINTS = 25, 39


def _quantiles(question: Question, x: Node, shares: Array, key: Key = EVERYONE) -> Array:
    """Among the target's people."""
    cohort, target = question.cohort, question.weighting.target.where
    return quantiles(cohort.rows, x, shares.tolist(), cohort.design.f, target, key)


def _curves(
    question: Question, arms: Sequence[Under]
) -> Iterator[tuple[dict[str, object], Masses, Scored]]:
    for estimator, arm, model in product(question.choices.estimators, arms, question.scores):
        for tilt in question.tilts(arm):
            labels: dict[str, object] = {
                "under": question.arm_text(arm),
                "model": model,
                "tilt": tilt,
            }
            yield labels, question.masses(estimator, arm, tilt), question.scores[model]


def _read_bins(bins: object) -> int | list[float]:
    if isinstance(bins, Integral):
        return whole_number("bins", bins, 1, MOST_BINS)
    wanted = "of quantiles, or a list of edges"
    edges = [checked_number("bins", edge, wanted, np.isfinite) for edge in several("bins", bins)]
    if not 2 <= len(edges) <= MOST_BINS + 1 or edges != sorted(edges):
        raise SpecificationError(f"`bins` takes 2 to {MOST_BINS + 1} edges, in rising order.")
    return edges


def _edges(question: Question, score: Scored, bins: int | list[float]) -> list[float]:
    """Quantiles are the target's, and their outer bins take in the source's rows beyond it."""
    if isinstance(bins, int):
        (found,) = _quantiles(question, score.g, np.linspace(0, 1, bins + 1))
        return [-np.inf, *np.unique(found[1:]).tolist()]
    cuts = [number(score.as_stored(edge)) for edge in (bins[0], bins[-1])]
    beyond = combine("g < low OR g > high", g=score.g, low=cuts[0], high=cuts[1])
    ((outside,),) = question.cohort.rows.aggregate([(COUNT_IF, beyond)])
    if outside:
        question.notes.add(f"`{score.label}` lies outside `bins` in {count(outside, 'row')}.")
    return bins


def _bin_lines(
    question: Question, masses: Masses, score: Scored, edges: list[float]
) -> Iterator[tuple[dict[str, object], Estimand]]:
    cuts = [score.as_stored(edge) for edge in edges]
    # The first bin has its lower edge too.
    cuts[0] = -np.inf if np.isinf(cuts[0]) else np.nextafter(cuts[0], -np.inf) or -1e-300
    cuts[-1] = np.inf if np.isinf(cuts[0]) else cuts[-1]
    columns = {"m1": masses.m1, "c": masses.total, "t": masses.t, "grp": masses.groups}
    for at, (low, high) in enumerate(pairwise(cuts), start=1):
        low = -1e-300 if -1e-300 < low < 0 else low
        inside = apply("metrics/bins", "inside", g=score.g, low=number(low), high=number(high))
        for metric in ("predicted", "observed"):
            node = apply("metrics/bins", metric, inside=inside, g=score.g, **columns)
            estimand = Estimand(node, "logit" if question.outcome.is_binary else "linear")
            yield {"metric": metric, "bin": at, "threshold": edges[at]}, estimand


def _smooth_lines(
    question: Question, fits: Calibration
) -> Iterator[tuple[dict[str, object], Estimand]]:
    """At even steps across all but the outer hundredths of the predictions."""
    score, is_risk = fits.score, question.outcome.is_binary
    low, high = _quantiles(question, score.link, np.array([0.01, 0.99]), question.cohort.groups).T
    span = np.array([low[question.groups].min(), high[question.groups].max()])
    first, last = 1 / (1 + np.exp(-span)) if is_risk else span
    points = np.unique(np.linspace(first, last, _SMOOTH_POINTS))
    for point in points.tolist():
        link = np.log(point / (1 - point)) if is_risk and 0 < point < 1 else point
        slack = 1e-9 * (1 + abs(link))
        within = (low - slack <= link) & (link <= high + slack)
        yield {"metric": "smooth", "threshold": point}, fits.point(link, within)


def calibration(
    specification: Specification, predictions: object, under: object, bins: object, choices: Choices
) -> Result:
    wanted = _read_bins(bins)
    question, arms = open_evaluation(specification, predictions, under, choices, "calibration")
    edges = {score: _edges(question, score, wanted) for score in question.scores.values()}
    lines = []
    for labels, masses, score in _curves(question, arms):
        fits = Calibration(question, masses, score)
        lines += [Line(labels | {"metric": name}, fits.metric(name), (masses,)) for name in FITTED]
        points = [
            *_bin_lines(question, masses, score, edges[score]),
            *_smooth_lines(question, fits),
        ]
        lines += [Line(labels | own, estimand, (masses,), True) for own, estimand in points]
    return answer(question, lines, "calibration")


def _open_binary(
    specification: Specification, predictions: object, under: object, choices: Choices, verb: str
) -> tuple[Question, list[Under]]:
    question, arms = open_evaluation(specification, predictions, under, choices, verb)
    if not question.outcome.is_binary:
        raise SpecificationError(
            f"`{verb}` needs a binary outcome, and `{question.stack.outcome.text}` has values "
            "other than 0 and 1."
        )
    return question, arms


def roc(
    specification: Specification,
    predictions: object,
    under: object,
    threshold: object,
    choices: Choices,
) -> Result:
    given = sorted(read_thresholds(threshold))
    question, arms = _open_binary(specification, predictions, under, choices, "roc")
    shares = np.linspace(0, 1, _ROC_POINTS + 2)[1:-1]
    cuts = {
        score: given or np.unique(_quantiles(question, score.g, shares)).tolist()
        for score in question.scores.values()
    }
    lines = []
    for labels, masses, score in _curves(question, arms):
        estimand = Performance(question, masses, score).estimand
        lines.append(Line(labels | {"metric": "auc"}, estimand("auc", None), (masses,)))
        for cut, metric in product(cuts[score], ("sensitivity", "specificity")):
            own = labels | {"metric": metric, "threshold": cut}
            lines.append(Line(own, estimand(metric, cut), (masses,), True))
    return answer(question, lines, "roc")


def decision_curve(
    specification: Specification,
    predictions: object,
    under: object,
    threshold: object,
    choices: Choices,
) -> Result:
    cuts = sorted(read_thresholds(threshold))
    if 1 in cuts:
        raise SpecificationError("A decision curve needs each `threshold` below 1.")
    question, arms = _open_binary(specification, predictions, under, choices, "decision_curve")
    if "treat all" in question.scores:
        raise SpecificationError("'treat all' names a curve of its own. Rename the model.")
    if not cuts:
        top = max(
            _quantiles(question, s.g, np.array([0.99])).item() for s in question.scores.values()
        )
        step = next(step for step in (0.0002, 0.001, 0.005, 0.01, 0.025) if top <= 40 * step)
        cuts = [round(at * step, 4) for at in range(1, min(int(top / step) + 2, 40))]
    lines = []
    for labels, masses, score in _curves(question, arms):
        estimand = Performance(question, masses, score).estimand
        labels |= {"metric": "net_benefit"}
        for cut in cuts:
            lines.append(Line(labels | {"threshold": cut}, estimand("net_benefit", cut), (masses,)))
        if labels["model"] == list(question.scores)[-1]:
            columns = {"m1": masses.m1, "m0": masses.m0, "t": masses.t, "grp": masses.groups}
            for cut in cuts:
                node = apply("metrics/net_benefit", "treat_all", threshold=number(cut), **columns)
                own = labels | {"model": "treat all", "threshold": cut}
                lines.append(Line(own, Estimand(node), (masses,)))
    return answer(question, lines, "decision_curve")
