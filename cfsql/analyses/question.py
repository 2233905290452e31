"""One question put to a study: its rows, its nuisance models and its pseudo-populations."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from cfsql.analyses import common_support, compatibility
from cfsql.analyses.options import Choices
from cfsql.analyses.policies import Policy, Under
from cfsql.analyses.reading import Columns, Reading, Score, Scored
from cfsql.analyses.sensitivity import filled
from cfsql.analyses.specification import Specification
from cfsql.analyses.standing import Standing
from cfsql.builder.compose import times
from cfsql.builder.nodes import ONE, TRUE, Node
from cfsql.data.arms import arm_text, find_arm, treated_arm
from cfsql.data.cohort import Cohort, describe_part
from cfsql.data.design import Design
from cfsql.data.terms import Term, parts_of
from cfsql.data.units import COUNT, Units
from cfsql.data.values import Outcome, check_outcome, check_probability, log_odds
from cfsql.data.variables import Variable
from cfsql.errors import DataError, SpecificationError, count
from cfsql.inference.masses import Masses
from cfsql.inference.selection import OF_RAW_WEIGHTS
from cfsql.inference.setting import choose_setting
from cfsql.inference.weights import Weighting, case_weight
from cfsql.notes import Notes
from cfsql.nuisance.fitter import Conditions, Fitter, Memory
from cfsql.nuisance.flexible import FlexibleFitter
from cfsql.nuisance.models import Cells, Known
from cfsql.nuisance.omissions import warn_if_lacking
from cfsql.nuisance.support import lacking


class Question:
    """Built in two steps, so that a verb can name its arms once it knows the treatment's levels."""

    def __init__(
        self, specification: Specification, choices: Choices, reading: Reading | None = None
    ) -> None:
        self.specification, self.choices = specification, choices
        self.reading, self.stack = reading or Reading(), specification.stack
        self.setting = choose_setting(self.stack, choices.setting, choices.population)
        self.notes = Notes()
        compatibility.require_compatible(
            specification, self.setting, choices, self.reading, self.notes
        )
        self.horizons = compatibility.horizons(specification, choices, self.reading)
        self.weighs_censoring = self.reading.weighs_censoring(specification)
        self.columns = Columns(specification, self.setting, choices, self.reading)
        if specification.treated is not None and not self.stack.history:
            self.arm(specification.treated, "treated")
        self.units: Units | None = None
        self.scores: dict[str, Scored] = {}
        self._folds: dict[tuple[object, ...], tuple[Cohort, Memory]] = {}
        self._conditions = Conditions(self.reading.conditions, {}, self.reading.score_parts)

    @property
    def variables(self) -> list[Variable]:
        """Those that the question reads."""
        return list(self.columns.needs.samples)

    def arm(self, level: object, option: str = "under") -> Under:
        treatment = self.stack.treatment
        if treatment is None:
            if level is not None:
                raise SpecificationError(f"`{option}` needs a study with a `treatment`.")
            return None
        if level is None:
            raise SpecificationError(
                f"Say which level of `{treatment.text}` you mean, with `{option}=`."
            )
        if isinstance(level, Policy):
            compatibility.require_policy(self.specification, level, self.choices, self.reading)
            return level
        return find_arm(treatment, level, option)

    def arm_text(self, arm: Under) -> str | None:
        if isinstance(arm, int):
            return arm_text(self.cohort.treatment.level(arm))
        return None if arm is None else str(arm)

    @property
    def levels(self) -> list[int | None]:
        """The arms of the treatment at the first visit that the question must reach."""
        return self.columns.levels(self.arms)

    def tilts(self, arm: Under) -> Sequence[float | None]:
        asked = self._asked_tilts(arm)
        if not (self.reading.has_tipping_points and asked[1:]):
            return asked
        outcome = self.outcome
        step = 0.5 if outcome.is_binary else 1.5 / (outcome.high - outcome.low or 1)
        return filled([own or 0.0 for own in asked], 0 if self.choices.tilt_function else step)

    def _asked_tilts(self, arm: Under) -> Sequence[float | None]:
        """An arm that a dict of tilts leaves out has none."""
        given = self.choices.tilt
        if not isinstance(given, dict):
            return given or [None]
        by_arm = {self.arm(level, "tilt"): own for level, own in given.items()}
        for other in by_arm.keys() - set(self.arms):
            raise SpecificationError(
                f"`tilt` names the arm {self.arm_text(other)!r}, which the question does not use."
            )
        return by_arm.get(arm, [0.0])

    def prepare(self, arms: Sequence[Under] | None, naive_ignores_arm: bool = False) -> None:
        """Read and check the rows. Without `arms`, the question is of all that the source has."""
        specification, stack, setting = self.specification, self.stack, self.setting
        self.naive_ignores_arm, columns = naive_ignores_arm, self.columns
        columns.add_arms(arms or ())
        stack.snapshot()
        self.notes.add(*stack.notes, *stack.catalog.notes.values())
        design, missing = Design(stack, setting.samples), specification.missing
        self.cohort = Cohort(
            design, columns.needs, columns.by, missing, self.notes, specification.rows
        )
        found = sorted({arm for sample in setting.sources for arm in self.cohort.arms(sample)})
        self.arms: Sequence[Under] = (found or [None]) if arms is None else arms
        self.freedom = {sample: design.degrees_of_freedom(sample) for sample in setting.samples}
        # The people that a row stands for, in the sample or in a bootstrap replicate.
        self._people = times(design.f, COUNT if self.choices.bootstrap else ONE)
        if self.choices.common_support:
            self.cohort = self.cohort.within(common_support.restriction(self), columns.by)
        if not self.reading.is_diagnostic:
            self.outcome = self._outcome(self.horizons[-1])
            compatibility.require_standardizable(specification, self.choices, self.outcome)
        for mix in columns.mixes.values():
            mix.check(self.cohort)
        fitter = self._open_models()
        if columns.is_numbered:
            for model in columns.all_models:  # cells may read more columns, so they come first
                if isinstance(model.given, Cells):
                    fitter.factors(model)
            self.units = fitter.units = specification.units(
                self.cohort, self.variables, self.reading.held_out * columns.has_folds
            )
        self.scores = {name: self._scored(score) for name, score in self.reading.scores.items()}
        self._conditions.scores = {
            self.scores[name].label: self.scores[name].link
            for name, score in self.reading.scores.items()
            if score.is_conditioned_on
        }
        self._check_models()

    def _outcome(self, horizon: float | None) -> Outcome:
        return check_outcome(self.cohort, self.setting.sources, horizon, self.weighs_censoring)

    def at_each_horizon(self) -> list[Question]:
        """The question itself is of the last."""
        views = [copy(self) for _ in self.horizons[:-1]]
        for view, horizon in zip(views, self.horizons, strict=False):
            view.outcome = self._outcome(horizon)
            view._open_models()
        return [*views, self]

    def within(self, condition: Node, choices: Choices, predictors: Sequence[Term]) -> Question:
        """A fit on some of the numbered rows, with nuisance models of its own."""
        assert self.units
        part = copy(self)
        by = [self.stack.catalog.factor(text) for text in choices.by]
        part.choices, part._conditions = choices, Conditions(predictors)
        if (condition, *by) not in self._folds:
            self._folds[condition, *by] = (
                self.cohort.within(condition, by, self.units.table),
                Memory(),
            )
        part.cohort, memory = self._folds[condition, *by]
        self.units.lead(part.cohort.rows)
        part._open_models(memory)
        part._check_models()
        return part

    def release_parts(self) -> None:
        """Free the arrays and tables of the fits that `within` gave."""
        while self._folds:
            self._folds.popitem()[1][0].rows.release()

    def seen_from(self, setting: str, notes: Notes, arms: Sequence[Under]) -> Question:
        """The same rows and population, in a setting that uses some of the sources."""
        view = copy(self)
        view.setting = choose_setting(self.stack, setting, self.setting.population)
        view.notes, view.arms = notes, arms
        view.naive_ignores_arm = bool(self.scores) and setting == "observational"
        view._open_models()
        view._check_models()
        return view

    def surveyed(self) -> Question:
        """A copy whose weights are fitted without complaint, before the rows are restricted."""
        survey = copy(self)
        survey.reading, survey.notes = replace(self.reading, is_diagnostic=True), Notes()
        survey._conditions = Conditions(self.reading.conditions)
        survey._people = self.cohort.design.f
        survey._open_models()
        return survey

    def _open_models(self, memory: Memory | None = None) -> Fitter:
        specification, setting, conditions = self.specification, self.setting, self._conditions
        conditions.terms = list(dict.fromkeys([*conditions.terms, *self.columns.policy_terms]))
        conditions.parts = list(dict.fromkeys([*conditions.parts, *parts_of(conditions.terms)]))
        raw = setting.population == "all" or isinstance(specification.selection_model.given, Known)
        c = case_weight(
            self.cohort, self._people, not (raw or specification.selection in OF_RAW_WEIGHTS)
        )
        memory = memory or specification.memories.setdefault(self.cohort.rows, Memory())
        fitter = FlexibleFitter(self.cohort, setting.samples, c, conditions, memory, self.notes)
        fitter.units = self.units
        treated = setting.population == "treated"
        self.weighting = Weighting(
            setting,
            fitter,
            specification.selection_model,
            specification.treatment_models,
            specification.treated,
            treated_arm(self.cohort.treatment, specification.treated) if treated else None,
            specification.selection,
            self._people,
            is_strict=not self.reading.is_diagnostic,
        )
        self.standing = Standing(self, self._people)
        self._require_rows()
        return fitter

    def _scored(self, score: Score) -> Scored:
        g, is_single = score.node(self), score.is_single(self.stack)
        if not self.outcome.is_binary:
            return Scored(score.label, g, g, 0, is_single, score.is_column)
        remedy = None if score.is_column else "Use a logistic model or a classifier"
        found = check_probability(self.cohort, g, TRUE, score.label, "a predicted risk", remedy)
        return Scored(score.label, g, log_odds(g, found), found.certain, is_single, score.is_column)

    def _require_rows(self) -> None:
        """Each group of the target needs source rows in each arm."""
        cohort, setting, target = self.cohort, self.setting, self.weighting.target
        wanted = cohort.people(setting.targets, self.weighting.target_arm)
        if not wanted:
            level = f"`{cohort.treatment.text}` = {self.arm_text(self.weighting.target_arm)}"
            raise DataError(
                f"There are 0 {target.noun}s, with {level}. Check that level, or the population."
            )
        self.groups = sorted(wanted)
        is_factual = self.naive_ignores_arm and self.choices.estimators == ["naive"]
        for arm in [None] if is_factual else self.levels or [None]:
            source, have = self.weighting.source(arm), cohort.people(setting.sources, arm)
            if not have:
                raise DataError(
                    f"There are 0 {source.plural}, and the question needs that arm. Check the "
                    "level, the setting, and any `where`."
                )
            empty = [(cohort.groups.parts[g], n) for g, n in wanted.most_common() if not have[g]]
            if empty and self.weighting.is_strict:
                raise lacking(cohort.by, empty, source, target)
        if outside := sorted(cohort.people(setting.sources).keys() - wanted.keys()):
            first = describe_part(cohort.by, cohort.groups.parts[outside[0]])
            self.notes.add(
                f"Left out {count(len(outside), 'group')} with no {target.noun}, such as {first}."
            )

    def _check_models(self) -> None:
        estimators, outcome_model = set(self.choices.estimators), self.specification.outcome_model
        models = (
            self.weighting.adjusting_models()
            if estimators - {"naive", "om", "sate", "pred"}
            else []
        )
        if (estimators - {"naive", "ipw"} or self.choices.tilt) and not self.reading.is_diagnostic:
            models.append(outcome_model)
            given = outcome_model.given
            if isinstance(given, Known) and isinstance(given.value, str) and len(self.levels) > 1:
                raise SpecificationError(
                    "One known column cannot be the outcome model of several arms. Give one for "
                    "each, as `Known({level: column})`."
                )
        is_censored = not self.reading.is_diagnostic and self.outcome.is_known is not TRUE
        if is_censored and estimators != {"naive"}:
            models.append(self.specification.censoring_model)
        for model in models:
            warn_if_lacking(self.weighting.fitter, model)

    def masses(self, estimator: str, arm: Under, tilt: float | None = None) -> Masses:
        return self.standing.masses(estimator, arm, tilt)
