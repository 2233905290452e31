"""`mean` and `effect`: the lines that each one asks for."""

from collections.abc import Sequence
from itertools import product

from cfsql.analyses.answer import Line, answer
from cfsql.analyses.metrics import mean_of
from cfsql.analyses.options import Choices, several
from cfsql.analyses.question import Arm, Question
from cfsql.analyses.specification import Specification
from cfsql.builder.nodes import apply, combine
from cfsql.errors import SpecificationError
from cfsql.inference.estimates import Estimand
from cfsql.results import Result


def mean_line(question: Question, estimator: str, arm: Arm) -> Line:
    masses = question.masses(estimator, arm)
    estimand = Estimand(mean_of(masses), "logit" if question.outcome.is_binary else "linear")
    return Line({"metric": "mean", "under": question.arm_text(arm)}, estimand, (masses,))


def contrast(name: str, line: Line, baseline: Line) -> Estimand:
    sides = (line.estimand, baseline.estimand)
    own, other = (side.node for side in sides)
    node = apply("metrics/contrasts", name, estimate=own, baseline=other)
    if name == "difference":
        return Estimand(node, "linear", sides)
    shares = [own, other]
    if name == "odds_ratio":
        shares += [combine("1 - risk", risk=risk) for risk in shares]
    return Estimand(node, "log", sides, tuple(shares))


def read_arms(question: Question, under: object) -> list[Arm]:
    return list(dict.fromkeys(question.arm(level) for level in several("under", under)))


def mean(specification: Specification, under: object, choices: Choices) -> Result:
    question = Question(specification, choices)
    arms = read_arms(question, under)
    question.prepare(arms)
    return answer(
        question, [mean_line(question, e, a) for e, a in product(choices.estimators, arms)]
    )


def effect(specification: Specification, under: object, versus: object, choices: Choices) -> Result:
    if specification.stack.roles.treatment is None:
        raise SpecificationError("An effect needs a study with a `treatment`. Use `mean`.")
    question = Question(specification, choices)
    arms = read_arms(question, under)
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
        *means, baseline = (mean_line(question, estimator, arm) for arm in [*arms, reference])
        lines += [*means, baseline]
        for line, name in product(means, names):
            labels = line.labels | {"metric": name, "versus": baseline.labels["under"]}
            lines.append(
                Line(labels, contrast(name, line, baseline), line.masses + baseline.masses)
            )
    return lines
