"""`benchmark`: one source's estimates against the other's, or against a published one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from cfsql.analyses import effects
from cfsql.analyses.answer import Answer, Line
from cfsql.analyses.evaluation import Wanted
from cfsql.analyses.options import Choices, several
from cfsql.analyses.policies import Under
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.scores import read_scores
from cfsql.analyses.specification import Specification
from cfsql.analyses.verdicts import RATIOS, Published, read_margins, read_published, verdict
from cfsql.data.samples import OBSERVATIONAL, TRIAL
from cfsql.errors import SpecificationError, require_choice
from cfsql.results import Result

SETTINGS = ("transport", "observational", "joint")
Record = dict[str, Any]


@dataclass(frozen=True)
class Subject:
    """What is compared: means, an effect, the metrics of some predictions, or a model."""

    under: object
    versus: object
    predictions: object = None
    metrics: object = None
    threshold: object = None
    predictors: object = None
    at: Mapping[str, Any] | None = None


def with_both_sources(specification: Specification, choices: Choices) -> Choices:
    if not {TRIAL, OBSERVATIONAL} <= set(specification.stack.samples):
        raise SpecificationError(
            "`benchmark` compares a trial with an observational sample that has outcomes. With "
            "one source, give a published estimate as `against=`."
        )
    if specification.selection != "odds":
        raise SpecificationError(
            f"`selection={specification.selection!r}` weights one source, and `benchmark` has two. "
            "Use `selection='odds'`, or give `against=`."
        )
    if choices.setting is not None:
        raise SpecificationError("`benchmark` shows every setting, so it takes no `setting`.")
    return replace(choices, setting="joint")


def _open(
    specification: Specification, subject: Subject, choices: Choices, is_single: bool
) -> tuple[Question, Callable[[Question], list[Line]]]:
    """The question, and what gives its lines in a setting."""
    if subject.predictions is not None:
        if subject.versus is not None:
            raise SpecificationError("`benchmark` takes `predictions` or `versus`, and not both.")
        choices.refuse_targeted("benchmark` of `predictions")
        wanted = Wanted(subject.metrics or ("mse" if is_single else None), subject.threshold)
        reading = Reading(
            read_scores(specification, subject.predictions), side="test", compares=not is_single
        )
        question = Question(specification, choices, reading)
        arms = effects.read_arms(question, subject.under)
        question.prepare(arms, naive_ignores_arm=question.setting.name == "observational")
        return question, lambda view: wanted.lines(view, arms)
    if subject.threshold is not None:
        raise SpecificationError("`threshold` needs `predictions`, and a metric that has one.")
    question = Question(specification, choices, Reading(compares=not is_single))
    arms = effects.read_arms(question, subject.under)
    known = ["mean"] if subject.versus is None else ["mean", "difference", *RATIOS]
    usual = known[:2][-1:] if is_single else known[:2]
    names = usual if subject.metrics is None else several("metrics", subject.metrics)
    for name in names:
        require_choice("metrics", name, known)
    reference: list[Under] = (
        [] if subject.versus is None else [effects.reference_arm(question, arms, subject.versus)]
    )
    question.prepare(arms + reference)
    if set(names) & set(RATIOS) and not question.outcome.is_binary:
        raise SpecificationError("A ratio needs a binary outcome. Use `metrics='difference'`.")

    def lines(view: Question) -> list[Line]:
        found = (
            effects.effect_lines(view, arms, reference[0])
            if reference
            else effects.mean_lines(view, arms)
        )
        return [line for line in found if line.labels["metric"] in names]

    return question, lines


def benchmark(
    specification: Specification,
    subject: Subject,
    against: object,
    margin: object,
    choices: Choices,
) -> Result:
    if subject.at is not None:
        raise SpecificationError("`at` needs `predictors`.")
    published = None if against is None else read_published(against)
    if published is None:
        choices = with_both_sources(specification, choices)
    question, lines = _open(specification, subject, choices, published is not None)
    if published:
        answer = Answer(question, lines(question))
        records = _against(answer, published)
    else:
        views = [question.seen_from(name, question.notes, question.arms) for name in SETTINGS]
        sets = [(*own[:2], gap(*own[:2]), own[2]) for own in zip(*map(lines, views), strict=True)]
        answer = Answer(question, [line for own in sets for line in own], views=views)
        records = [
            record | question.cohort.levels(group)
            for group, own in product(question.groups, sets)
            for record in with_gain([answer.record(line, group) for line in own])
        ]
    margins = read_margins(margin, list(dict.fromkeys(record["metric"] for record in records)))
    for record in records:
        if record["setting"] in ("difference", "ratio"):
            ends = (record.get("conf_low"), record.get("conf_high"))
            record["verdict"] = verdict(
                *ends, margins.get(record["metric"]), record["setting"] == "ratio"
            )
    conclude(question, records, bool(margins))
    return answer.result("benchmark", records=records, drawing={"margins": margins})


def gap(line: Line, baseline: Line) -> Line:
    name = "ratio" if line.labels["metric"] in RATIOS else "difference"
    estimand = effects.contrast(name, line, baseline)
    return Line(
        line.labels | {"setting": name}, estimand, line.masses + baseline.masses, is_tested=True
    )


def with_gain(records: Sequence[Record]) -> Sequence[Record]:
    """Of the two settings, their difference and the joint one, the last gains its precision."""
    first, second, _, joint = (record.get("std_error") for record in records)
    if first is not None and second is not None and joint:
        records[-1]["precision_gain"] = (min(first, second) / joint) ** 2
    return records


def _against(answer: Answer, published: Published) -> list[Record]:
    choices, records = answer.question.choices, []
    if choices.by or len(answer.lines) > len(choices.estimators):
        raise SpecificationError(
            "`against` is one estimate, so it takes no `by`, and one arm, model and metric."
        )
    if choices.interval == "percentile":
        raise SpecificationError(
            "`against` has no replicates, so it takes no percentile `interval`."
        )
    for line in answer.lines:
        own, is_ratio = answer.record(line), line.labels["metric"] in RATIOS
        labels = line.labels | {name: own[name] for name in ("estimator", "population")}
        found = published.compared(own, answer.freedom(line), choices.confidence)
        records += [
            own,
            labels | {"setting": "published"} | published.numbers(is_ratio),
            labels
            | {"setting": "ratio" if is_ratio else "difference", "n": own["n"], "ess": own["ess"]}
            | found,
        ]
    return records


def conclude(question: Question, records: Sequence[Record], has_margin: bool) -> None:
    judged = [record for record in records if "verdict" in record]
    apart = [record for record in judged if record["verdict"] == "disagree"]
    has_joint = any("precision_gain" in record for record in records)
    tally = f"The sources disagree in {len(apart)} of {len(judged)} comparisons"
    if apart and not question.choices.by and len(apart) <= 3:
        names = [f"the {r['metric']}" + f" under {r['under']!r}" * bool(r["under"]) for r in apart]
        tally += f" ({'; '.join(dict.fromkeys(names))})"
    level = 1 - question.choices.confidence
    # A band has no p-values, and allows for all its points already.
    if any((record.get("p_value") or 0) < level / len(judged) for record in apart):
        question.notes.warn(
            f"{tally}, so an assumption of one of them fails"
            f"{', and the joint estimate is not to be trusted' * has_joint}."
        )
    elif apart:
        question.notes.add(f"{tally}. Among so many, that may well be chance.")
    if not has_margin:
        question.notes.add(
            "With no `margin`, no verdict can be 'agree'. Give the largest difference that would "
            "not matter."
        )
    if has_joint:
        question.notes.add(
            "`precision_gain` is the variance of the more precise source over the joint variance."
        )
