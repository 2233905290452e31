"""What the weights and the estimates of a question give reason to say."""

from typing import NamedTuple

import numpy as np

from cfsql.analyses.policies import Under
from cfsql.analyses.question import Question
from cfsql.builder.compose import apply, combine, only
from cfsql.builder.nodes import Node, Total
from cfsql.data.cohort import describe_part
from cfsql.errors import count
from cfsql.inference.masses import Masses

# An effective sample size is low under this number, or under this share of the arm.
LOW_ESS, LOW_ESS_SHARE = 30, 0.1
# Fitted weights add up to about the target, unless much of it lies beyond the source.
LOW_REACH = 0.5


class WeightSums(NamedTuple):
    target: Node
    raw: Node
    trimmed: Node
    capped: Node
    ess: Node


def weight_sums(question: Question) -> dict[Under, WeightSums]:
    groups, f = question.cohort.groups, question.cohort.design.f
    sums = {}
    for arm, (raw, trimmed, _, _) in question.standing.weights.items():
        capped = raw if trimmed is raw else only(combine("a < b", a=trimmed, b=raw), f)
        totals = [Total(node, groups) for node in (question.weighting.t, raw, trimmed, capped)]
        ess = apply("weights/effective_size", "ess", r=trimmed, f=f, grp=groups)
        sums[arm] = WeightSums._make([*totals, ess])
    return sums


def in_groups(question: Question, groups: list[int]) -> str:
    """Where something was seen: nothing without `by`, else the first group and a count."""
    cohort = question.cohort
    if not cohort.by:
        return ""
    more = f" and in {count(len(groups) - 1, 'other group')}" if groups[1:] else ""
    return f" where {describe_part(cohort.by, cohort.groups.parts[groups[0]])}{more}"


def note_weights(question: Question) -> None:
    cohort, notes, choices = question.cohort, question.notes, question.choices
    for arm, nodes in weight_sums(question).items():
        target, raw, trimmed, capped, ess = (cohort.rows.value(node) for node in nodes)
        own = question.standing.weights[arm]
        source, people = own.source.plural, own.people
        if choices.trim or choices.trim_quantile:
            notes.add(
                f"Trimming capped {capped.sum():,.0f} of the {people.total():,} {source}, and "
                f"removed {1 - trimmed.sum() / raw.sum():.1%} of their weight."
            )
        if nodes.raw is nodes.target:
            continue
        low = [g for g in question.groups if not ess[g] >= max(LOW_ESS, LOW_ESS_SHARE * people[g])]
        if low:
            low.sort(key=lambda group: ess[group])
            notes.warn(
                f"The effective sample size is low{in_groups(question, low)}: the "
                f"{people[low[0]]:,} {source} count as {np.nan_to_num(ess[low[0]]):,.1f}. The "
                "estimate rests on few people, and its interval may be too narrow. Restrict the "
                "target with `where=`, use fewer terms, or cap the weights with `trim=`."
            )
        is_fitted = not any(model.known_values for model in question.weighting.adjusting_models())
        if is_fitted and raw.sum() < LOW_REACH * target.sum():
            notes.warn(
                f"The weights of the {source} add up to {raw.sum() / target.sum():.0%} of the "
                "target. Much of the target is unlike them, so the estimate extrapolates."
            )


def note_followers(question: Question) -> None:
    for course in question.standing.courses.values():
        counts = [
            (visit, round(sum(stage.census.values())), round(stage.followers))
            for visit, stage in zip(course.numbers, course.stages, strict=False)
        ]
        question.notes.followers |= {(course.name, visit): own for visit, *own in counts}
        each = "; ".join(f"{visit:g}: {kept:,} of {came:,}" for visit, came, kept in counts)
        question.notes.add(
            f"Of those who come to each visit on {course.name!r}, so many follow it there. {each}."
        )


def lonely_groups(question: Question, masses: Masses) -> set[int]:
    """The groups whose outcomes all come from one unit, and so cannot show how much they vary."""
    cohort, (source, *others) = question.cohort, masses.expectations.weighting.setting.sources
    if others or not cohort.design.has("cluster", source):
        return {group for group in question.groups if masses.sources[group] == 1}
    columns = cohort.design.unit_columns(source)
    measures = [("COUNT(DISTINCT {})", columns[name]) for name in ("stratum", "cluster_id")]
    found = cohort.rows.aggregate(measures, cohort.groups.codes, masses.in_arm)
    single = {row[:-2] for row in found if row[-2:] == (1, 1)}
    return {group for group in question.groups if cohort.groups.parts[group] in single}
