"""`mean` and `effect`: the lines that each one asks for."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

from cfsql.analyses.answer import Line, answer
from cfsql.analyses.options import Choices, several
from cfsql.analyses.policies import Under
from cfsql.analyses.posterior import MassesOf, PosteriorAnswer
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading, uses_draws
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import apply, combine
from cfsql.errors import SpecificationError
from cfsql.inference.estimates import Estimand
from cfsql.inference.masses import mean_of
from cfsql.results import Result

_READING = Reading(takes_draws=True, takes_horizons=True, has_tipping_points=True)


def mean_line(
    question: Question,
    estimator: str,
    arm: Under,
    tilt: float | None = None,
    masses_of: MassesOf | None = None,
) -> Line:
    masses = (masses_of or question.masses)(estimator, arm, tilt)
    estimand = Estimand(mean_of(masses), "logit" if question.outcome.is_binary else "linear")
    labels = {"metric": "mean", "under": question.arm_text(arm), "tilt": tilt}
    if estimator == "sate" and question.setting.population != "treated":
        labels["population"] = " and ".join(map(question.stack.label, question.setting.sources))
    return Line(labels, estimand, (masses,))


def mean_lines(
    question: Question, arms: Sequence[Under], masses_of: MassesOf | None = None
) -> list[Line]:
    pairs = product(question.choices.estimators, arms)
    return [
        mean_line(question, e, a, tilt, masses_of) for e, a in pairs for tilt in question.tilts(a)
    ]


def _answer(question: Question, lines_of: Callable[..., list[Line]]) -> Result:
    if uses_draws(question.specification, question.choices, question.reading):
        return PosteriorAnswer(
            question, lambda masses_of: lines_of(question, masses_of=masses_of)
        ).posterior()
    return answer(question, [line for own in question.at_each_horizon() for line in lines_of(own)])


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


def read_arms(question: Question, under: object) -> list[Under]:
    return list(dict.fromkeys(question.arm(level) for level in several("under", under)))


def mean(specification: Specification, under: object, choices: Choices) -> Result:
    question = Question(specification, choices, _READING)
    arms = read_arms(question, under)
    question.prepare(arms)
    return _answer(question, partial(mean_lines, arms=arms))


def reference_arm(question: Question, arms: Sequence[Under], versus: object) -> Under:
    """It may go unnamed if just one other arm remains."""
    levels = question.stack.treatment.known_levels if question.stack.treatment else []
    others = [level for at, level in enumerate(levels) if at not in arms]
    reference = question.arm(others[0] if versus is None and len(others) == 1 else versus, "versus")
    if reference in arms:
        raise SpecificationError(f"`under` and `versus` are both {versus!r}. Name two arms.")
    return reference


def effect(specification: Specification, under: object, versus: object, choices: Choices) -> Result:
    if specification.stack.roles.treatment is None:
        raise SpecificationError("An effect needs a study with a `treatment`. Use `mean`.")
    question = Question(specification, choices, _READING)
    arms = read_arms(question, under)
    reference = reference_arm(question, arms, versus)
    question.prepare([*arms, reference])
    return _answer(question, partial(effect_lines, arms=arms, reference=reference))


def effect_lines(
    question: Question, arms: Sequence[Under], reference: Under, masses_of: MassesOf | None = None
) -> list[Line]:
    """One grid of tilts moves all arms together. With one for each arm, every pair is compared."""
    names = ["difference", "ratio", "odds_ratio"] if question.outcome.is_binary else ["difference"]
    is_by_arm, lines = isinstance(question.choices.tilt, dict), []
    for estimator in question.choices.estimators:
        means, baselines = (
            [
                mean_line(question, estimator, arm, tilt, masses_of)
                for arm in own
                for tilt in question.tilts(arm)
            ]
            for own in (arms, [reference])
        )
        lines += means + baselines
        for line, baseline, name in product(means, baselines, names):
            labels = line.labels | {"metric": name, "versus": baseline.labels["under"]}
            labels["tilt_versus"] = baseline.labels["tilt"] if is_by_arm else None
            if is_by_arm or line.labels["tilt"] == baseline.labels["tilt"]:
                lines.append(
                    Line(labels, contrast(name, line, baseline), line.masses + baseline.masses)
                )
    return lines
