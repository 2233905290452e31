"""`ignorability`: whether the trial predicts the outcomes that the target had under one arm."""

from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from cfsql.analyses import effects
from cfsql.analyses.answer import Line
from cfsql.analyses.options import Choices, checked_number, several
from cfsql.analyses.posterior import MassesOf, PosteriorAnswer
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import apply, number
from cfsql.errors import SpecificationError
from cfsql.inference.estimates import Estimand, difference
from cfsql.inference.intervals import p_value
from cfsql.inference.masses import mean_of
from cfsql.results import Result

MOST_SHARES = 101


def ignorability(
    specification: Specification, under: object, versus: object, share: object, choices: Choices
) -> Result:
    shares = [
        checked_number("share", own, "that is finite", np.isfinite)
        for own in several("share", share)
    ]
    if len(shares) > MOST_SHARES:
        raise SpecificationError(f"`share` takes at most {MOST_SHARES} values.")
    if specification.stack.roles.treatment is None:
        raise SpecificationError(
            "`ignorability` needs a study with a `treatment`. Use `benchmark`."
        )
    # The population is the target's rows in that arm.
    specification = replace(specification, treated=None)
    choices = replace(choices, estimators=["pred", "om"], setting="transport", population="treated")
    question = Question(specification, choices, Reading(takes_draws=True))
    arm, specification.treated = question.arm(under), under
    other = effects.reference_arm(question, [arm], versus)
    question.prepare([arm, other])
    if question.setting.targets == question.setting.sources:
        raise SpecificationError("`ignorability` needs a target sample beside the trial.")

    def lines(masses_of: MassesOf) -> list[Line]:
        sides = masses_of("pred", arm), masses_of("om", arm), masses_of("om", other)
        scale = "logit" if question.outcome.is_binary else "linear"
        observed, predicted, untreated = (Estimand(mean_of(own), scale) for own in sides)  # type: ignore[arg-type]
        labels = {"under": question.arm_text(arm), "population": "target in that arm"}
        found = [
            Line(labels | {"metric": "observed"}, observed, sides[:1]),
            Line(labels | {"metric": "predicted"}, predicted, sides[1:2]),
            Line(labels | {"metric": "gap"}, difference(observed, predicted), sides[:2]),
        ]
        nodes = {"observed": observed.node, "predicted": predicted.node, "baseline": untreated.node}
        for own in shares:
            node = apply("metrics/corrected", "difference", share=number(own), **nodes)
            named = labels | {
                "metric": "difference",
                "versus": question.arm_text(other),
                "share": own,
            }
            found.append(
                Line(named, Estimand(node, "linear", (observed, predicted, untreated)), sides)
            )
        return found

    answer = PosteriorAnswer(question, lines)
    gap, records = answer.lines[2], list[dict[str, Any]]()
    for group, line in product(question.groups, answer.lines):
        records.append(answer.record(line, group) | question.cohort.levels(group))
        if line is gap and (noise := answer.design_variances[gap.estimand][group] ** 0.5) > 0:
            records[-1]["p_value"] = _p_value(answer, gap, group, noise)
    tests = [record["p_value"] for record in records if record.get("p_value") is not None]
    if any(p < (1 - choices.confidence) / len(tests) for p in tests):
        question.notes.warn(
            f"The trial does not predict the target's outcomes under {question.arm_text(arm)!r}, "
            "so being in the trial is not ignorable. The effect then depends on `share`."
        )
    question.notes.add(
        "`share` is the part of the gap that would also be there under the other arm. At 0 the "
        "effect is `pred`'s, and at 1 it is `om`'s."
    )
    return answer.posterior("ignorability", records=records)


def _p_value(answer: PosteriorAnswer, gap: Line, group: int, noise: float) -> float:
    """Twice the smaller chance that a replicated mean lies beyond the observed one."""
    gaps, freedom = answer.draws_of(gap)[:, group], answer.freedom(gap, group)
    tails = np.array([p_value(own, noise, freedom) for own in gaps.tolist()]) / 2
    above = np.where(gaps > 0, tails, 1 - tails).mean()
    return float(2 * min(above, 1 - above))
