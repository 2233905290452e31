"""What a report is made of: a study's answers so far, and the diagnostics that they call for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import polars as pl

from cfsql.analyses import effects
from cfsql.analyses.balance import balance
from cfsql.analyses.benchmark import Subject, benchmark
from cfsql.analyses.check import Check, check
from cfsql.analyses.options import Choices, read_options
from cfsql.analyses.overlap import overlap
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.specification import Asked, Specification
from cfsql.data.arms import arm_text, treated_arm
from cfsql.data.events import read_horizons
from cfsql.data.samples import OBSERVATIONAL, TRIAL
from cfsql.data.variables import Factor
from cfsql.errors import Error, whole_number
from cfsql.inference.setting import POPULATIONS
from cfsql.prediction.model import Model
from cfsql.report.masking import Mask
from cfsql.results import Result

DIAGNOSTICS = ("balance", "overlap")
_USUAL = read_options({})


@dataclass
class Finding:
    verb: str
    choices: Choices
    # As the verb gave it; and, once it is masked, its table. A learner has none.
    answer: Result | Model
    shown: Result | None = None

    @property
    def table(self) -> pl.DataFrame:
        return self.shown.to_polars() if self.shown else pl.DataFrame()

    def settings(self) -> list[tuple[str, str]]:
        """Each with its population. A benchmark's are those of its two sources."""
        if isinstance(self.answer, Model):
            labels = self.answer.contents.labels
            return [(labels["setting"], labels["population"])]
        pairs = self.answer.to_polars()["setting", "population"].unique(maintain_order=True).rows()
        own = ["transport", "observational", *["joint"] * (self.verb != "benchmark")]
        return [pair for pair in pairs if pair[0] in own and pair[1] in POPULATIONS]

    def labels(self, name: str) -> list[Any]:
        if isinstance(self.answer, Model):
            return list(filter(None, [self.answer.contents.labels.get(name)]))
        table = self.answer.to_polars()
        return (
            []
            if name not in table.columns
            else table[name].drop_nulls().unique(maintain_order=True).to_list()
        )

    @property
    def estimators(self) -> list[str]:
        return self.labels("estimator")

    @property
    def se_methods(self) -> list[str]:
        return [own for own in self.labels("se_method") if own != "published"]


@dataclass
class Findings:
    specification: Specification
    mask: Mask
    each: list[Finding]
    checked: Check = field(init=False)
    # The arm that is not the treated one, where that is clear.
    control: str | None = None
    # Why some that a report adds could not be had.
    gaps: dict[str, str] = field(default_factory=dict)

    def of(self, *verbs: str) -> list[Finding]:
        return [own for own in self.each if own.verb in verbs]

    @property
    def is_binary(self) -> bool:
        return self.checked.is_binary

    @property
    def estimates(self) -> list[Finding]:
        return [own for own in self.each if own.verb not in DIAGNOSTICS]

    @property
    def warnings(self) -> list[str]:
        problems = self.checked.problems.filter(pl.col("severity") != "note")["message"]
        raised = [
            text
            for own in self.each
            for text in (
                own.shown.warnings if own.shown else map(self.mask.text, own.answer.warnings)
            )
        ]
        return list(dict.fromkeys([*raised, *map(self.mask.text, problems)]))

    @contextmanager
    def trying(self, verb: str) -> Iterator[Callable[[Choices, Result], None]]:
        try:
            yield lambda choices, result: self.each.append(Finding(verb, choices, result))
        except Error as error:
            self.gaps[verb] = self.mask.text(str(error))
        finally:
            self.specification.release()


def gather(specification: Specification, min_count: object) -> Findings:
    mask = Mask(whole_number("min_count", min_count, 0, 1_000))
    asked = _distinct(specification.history)
    has_outcome = specification.stack.roles.outcome is not None
    levels = _levels(specification)
    if has_outcome and all(own.verb in DIAGNOSTICS for own in asked):
        asked.append(_usual_question(specification, levels))
    found = Findings(specification, mask, asked)
    is_tested = any(own.settings()[1:] and not own.choices.by for own in found.of("benchmark"))
    if has_outcome and not is_tested:
        _add_benchmark(found, levels)
    settings = dict.fromkeys(pair for own in found.each for pair in own.settings())
    each = [replace(_USUAL, setting=setting, population=own) for setting, own in settings]
    found.checked = check(specification, *each or [_USUAL])
    found.control = _control(specification, levels)
    _add_diagnostics(found)
    for own in found.each:
        table = own.answer if isinstance(own.answer, Result) else _table_of(own.answer)
        own.shown = table and mask.result(table, found.is_binary)
    return found


def _distinct(history: Sequence[Asked]) -> list[Finding]:
    """A question that was asked twice, as in a notebook, counts once."""
    found: list[Finding] = []
    for verb, arguments, answer in history:
        (choices,) = [own for own in arguments if isinstance(own, Choices)]
        is_repeat = isinstance(answer, Result) and any(
            isinstance(own.answer, Result) and own.answer.to_polars().equals(answer.to_polars())
            for own in found
        )
        if not is_repeat:
            found.append(Finding(verb, choices, answer))
    return found


def _table_of(model: Model) -> Result | None:
    if not model.contents.coefficients:
        return None
    try:
        return model.odds_ratios if model.contents.coefficients[1:] else model.coefficients
    except Error:
        return model.coefficients


def _levels(specification: Specification) -> list[Any]:
    """The arms that the source has."""
    if specification.stack.roles.treatment is None:
        return [None]
    question = Question(specification, _USUAL, Reading(is_diagnostic=True))
    question.prepare(None)
    return [question.cohort.treatment.level(arm or 0) for arm in question.levels]


def _control(specification: Specification, levels: list[Any]) -> str | None:
    with suppress(Error):
        if len(levels) == 2:
            arms = Factor("", "", "text", {}, levels=levels)
            return arm_text(levels[1 - treated_arm(arms, specification.treated)])
    return None


def _usual_question(specification: Specification, levels: list[Any]) -> Finding:
    """Each arm against the first, or the mean."""
    if levels[1:]:
        return Finding(
            "effect", _USUAL, effects.effect(specification, levels[1:], levels[0], _USUAL)
        )
    return Finding("mean", _USUAL, effects.mean(specification, levels, _USUAL))


def _add_benchmark(found: Findings, levels: list[Any]) -> None:
    """Where the sample outside the trial has outcomes, they can put the trial to the test."""
    specification, stack = found.specification, found.specification.stack
    has_both = {TRIAL, OBSERVATIONAL} <= set(stack.samples)
    if not has_both or not stack.samples[OBSERVATIONAL].has(stack.roles.outcome or ""):
        return
    stack.begin([], None)
    if stack.has_any(stack.outcome, OBSERVATIONAL):
        with found.trying("benchmark") as add:
            arms = (levels[1:], levels[0]) if levels[1:] else (levels, None)
            horizons = [own.choices.horizons[-1:] for own in found.estimates]
            choices = replace(_USUAL, horizons=next(filter(None, horizons), _last_horizon(found)))
            add(
                choices,
                benchmark(specification, Subject(arms[0], arms[1]), None, None, choices),
            )


def _last_horizon(found: Findings) -> list[float]:
    event = found.specification.stack.roles.event
    return read_horizons(event.horizon)[-1:] if event and event.horizon is not None else []


def _add_diagnostics(found: Findings) -> None:
    """For each setting that an estimate is in, unless they were asked for."""
    specification = found.specification
    wanted = dict.fromkeys(pair for own in found.estimates for pair in own.settings())
    runs: dict[str, Callable[[Choices], Result]] = {
        "balance": lambda choices: balance(specification, None, None, choices),
        "overlap": lambda choices: overlap(specification, None, choices),
    }
    for verb, run in runs.items():
        have = [pair for own in found.of(verb) for pair in own.settings()]
        usual: list[tuple[Any, Any]] = [] if have else [(None, None)]
        for setting, population in (pair for pair in wanted or usual if pair not in have):
            choices = replace(_USUAL, setting=setting, population=population)
            with found.trying(verb) as add:
                add(choices, run(choices))
