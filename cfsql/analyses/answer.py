"""Estimates the lines of a question, and lays them out as a result."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from cfsql.analyses import cautions
from cfsql.analyses.question import Question
from cfsql.builder.script import Script
from cfsql.errors import listing
from cfsql.inference.estimates import Estimand, Estimate, Estimation
from cfsql.inference.intervals import AT_BOUND, Scale, interval
from cfsql.inference.masses import Masses
from cfsql.results import Result

# Below this effective share of an arm, a few large weights make the variance itself uncertain.
UNEVEN = 1 / 3


class Line(NamedTuple):
    """A row of the result, for each group."""

    labels: dict[str, Any]
    estimand: Estimand
    masses: tuple[Masses, ...]


def estimation_of(question: Question, lines: Sequence[Line]) -> Estimation:
    others = [node for sums in cautions.weight_sums(question).values() for node in sums]
    others += [masses.ess for line in lines for masses in line.masses]
    return Estimation(question.cohort, [line.estimand for line in lines], question.groups, others)


def answer(question: Question, lines: Sequence[Line]) -> Result:
    cohort, setting = question.cohort, question.setting
    estimates = estimation_of(question, lines).estimates(question.freedom)
    cautions.note_weights(question)
    arms = {masses.in_arm: masses for line in lines for masses in line.masses}
    lonely = {rows: cautions.lonely_groups(question, masses) for rows, masses in arms.items()}
    for line in lines:
        for key in {(line.estimand, group) for m in line.masses for group in lonely[m.in_arm]}:
            estimates[key] = estimates[key]._replace(error=math.nan)
    _note_degenerate(question, lines, estimates)
    shared = {"setting": setting.name, "population": setting.population}
    labels = [line.labels | shared | {"estimator": line.masses[0].estimator} for line in lines]
    levels = {group: cohort.levels(group) for group in question.groups}
    sizes = {masses: cohort.rows.value(masses.ess) for line in lines for masses in line.masses}
    records = []
    for group, (line, own) in product(question.groups, zip(lines, labels, strict=True)):
        found = estimates[line.estimand, group]
        freedom = found.degrees_of_freedom
        if any(m.is_weighted and sizes[m][group] < UNEVEN * m.sources[group] for m in line.masses):
            freedom = min(freedom, 2 * found.effective_units)
        numbers = _numbers(found, line.estimand.scale, question.choices.confidence, freedom)
        ess = min(float(np.nan_to_num(sizes[masses][group])) for masses in line.masses)
        records.append(own | levels[group] | numbers | {"n": _people(line, group), "ess": ess})
    nodes = [line.estimand.node for line in lines]
    script = Script(
        question.stack.recipe(),
        cohort.rows.where,
        labels,
        nodes,
        cohort.groups,
        levels,
        cohort.rows.totals,
    )
    return Result(
        records,
        [factor.text for factor in cohort.by],
        question.notes,
        script.write,
        question.stack.engine.dialect,
    )


def _people(line: Line, group: int) -> int:
    """Naive arms are separate rows; other estimators analyse the same rows for every arm."""
    counts = [masses.people[group] for masses in line.masses]
    return sum(counts) if line.masses[0].estimator == "naive" else counts[0]


def _numbers(found: Estimate, scale: Scale, confidence: float, freedom: float) -> dict[str, Any]:
    if math.isnan(found.value):
        return {}
    if math.isnan(found.error):
        return {"estimate": found.value}
    low, high = interval(found.value, found.error, scale, confidence, freedom)
    return {
        "estimate": found.value,
        "std_error": found.error,
        "conf_low": low,
        "conf_high": high,
        "se_method": "sandwich",
    }


def _note_degenerate(
    question: Question, lines: Sequence[Line], estimates: dict[tuple[Estimand, int], Estimate]
) -> None:
    faults: dict[str, tuple[dict[str, None], dict[int, None]]] = {}
    for line in lines:
        for group in question.groups:
            value, error, *_ = estimates[line.estimand, group]
            is_share = line.estimand.scale == "logit"
            if math.isnan(value):
                fault = (
                    "is NULL{}: it divides by a mass or risk that is 0 or less, as with no events"
                )
            elif math.isnan(error):
                fault = (
                    "has no standard error{}, as its outcomes come from one person or one cluster"
                )
            elif is_share and not -AT_BOUND < value < 1 + AT_BOUND:
                fault = "lies outside [0, 1]{}, as weights or a linear model can make it"
            elif is_share and not AT_BOUND < value < 1 - AT_BOUND:
                fault = "is at 0 or 1{}, where its interval understates the uncertainty"
            else:
                continue
            metrics, groups = faults.setdefault(fault, ({}, {}))
            metrics[line.labels["metric"]] = groups[group] = None
    for fault, (metrics, groups) in faults.items():
        where = cautions.in_groups(question, list(groups))
        question.notes.warn(f"An estimate of {listing(metrics)} {fault.format(where)}.")
