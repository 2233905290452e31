"""One question put to a study: its rows, its nuisance models and its pseudo-populations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from cfsql.analyses.options import Choices
from cfsql.analyses.specification import Specification
from cfsql.builder.nodes import ONE, TRUE, Node, apply, only, times
from cfsql.data.arms import arm_text, find_arm, treated_arm
from cfsql.data.cohort import Cohort, Needs, describe_part
from cfsql.data.design import Design
from cfsql.data.samples import OBSERVATIONAL
from cfsql.data.stack import Side, Stack
from cfsql.data.terms import Part, Term
from cfsql.data.units import COUNT, FOLDS, Units
from cfsql.data.values import check_outcome, check_probability, log_odds
from cfsql.data.variables import Factor, Variable
from cfsql.errors import DataError, SpecificationError, count
from cfsql.inference import trimming
from cfsql.inference.masses import Masses
from cfsql.inference.outcomes import Expectations
from cfsql.inference.setting import choose_setting
from cfsql.inference.targeting import TARGETED, Targeting
from cfsql.inference.weights import Weighting, case_weight
from cfsql.notes import Notes
from cfsql.nuisance.basis import variable_of
from cfsql.nuisance.fitter import Conditions, Fitter, Memory
from cfsql.nuisance.models import Cells, Known, Learner, Model
from cfsql.nuisance.support import Group, lacking

Arm = int | None


class Score(ABC):
    """Predictions to evaluate, wherever they come from."""

    label: str
    # What they are computed from.
    parts: Sequence[Part]
    # Whether Python computes them, so that they come back as a column of numbered rows.
    is_attached = False
    # Whether the default nuisance models get them. If not, they get `terms`.
    is_conditioned_on = True
    terms: Sequence[Term] = ()

    def add_needs(self, stack: Stack, needs: Needs, samples: Sequence[int]) -> None:
        for part in self.parts:
            needs.add(variable_of(stack, part), samples, covariate=True)

    @abstractmethod
    def node(self, question: Question) -> Node: ...

    def is_single(self, stack: Stack) -> bool:
        """Whether they were stored in 32 bits."""
        return False


class Scored(NamedTuple):
    label: str
    g: Node
    link: Node
    # How many are exactly 0 or 1.
    certain: int
    is_single: bool

    def as_stored(self, threshold: float) -> float:
        """A risk of 0.3 that was stored in 32 bits is not above a threshold of 0.3."""
        return float(np.float32(threshold)) if self.is_single else threshold


class Question:
    """Built in two steps, so that a verb can name its arms once it knows the treatment's levels."""

    def __init__(
        self,
        specification: Specification,
        choices: Choices,
        scores: Mapping[str, Score] | None = None,
        predictors: Sequence[Term] = (),
        side: Side = None,
        needs_numbers: bool = False,
        held_out: int = FOLDS,
    ) -> None:
        """`predictors` are those of a model to fit, and `side` is the part of a split to read."""
        self.specification, self.choices = specification, choices
        self.stack = stack = specification.stack
        self.setting = choose_setting(stack, choices.setting, choices.population)
        self.notes = Notes()
        self._scores, self._held_out = dict(scores or {}), held_out
        self._predictors = [*predictors, *(t for s in self._scores.values() for t in s.terms)]
        self._models = self._models_by_samples()
        read = {
            "by": choices.by,
            "evaluate": [part.text for score in self._scores.values() for part in score.parts],
            "predictors": [part.text for term in self._predictors for part in term.parts],
        }
        for option in reversed(read):
            for text in read[option]:
                specification.require_baseline(text, option)
        self._is_numbered = (
            needs_numbers
            or bool(choices.bootstrap)
            or any(score.is_attached for score in self._scores.values())
            or any(isinstance(model.given, Learner) for model, _ in self._models)
        )
        texts = [
            text for own in (*read.values(), *(m.texts for m, _ in self._models)) for text in own
        ]
        stack.begin(texts, side, self._is_numbered)
        self._by = [stack.catalog.factor(text) for text in choices.by]
        self._needs = self._find_needs()
        stack.find_levels()
        if specification.treated is not None:
            self.arm(specification.treated, "treated")
        self.units: Units | None = None
        self.scores: dict[str, Scored] = {}
        self._parts_of_rows: dict[tuple[object, ...], tuple[Cohort, Memory]] = {}

    @property
    def variables(self) -> list[Variable]:
        """Those that the question reads."""
        return list(self._needs.samples)

    def _models_by_samples(self) -> list[tuple[Model, tuple[int, ...]]]:
        """The models of this setting, each with the samples whose rows it reads."""
        specification, setting = self.specification, self.setting
        # Only this estimator reads the chances of the target's rows.
        own = setting.samples if "bang_robins" in self.choices.estimators else setting.sources
        models = [(specification.outcome_model, setting.samples)]
        if len(setting.samples) > 1:
            selection = specification.selection_model
            models.append((selection, own if selection.known_values else setting.samples))
        if self.stack.roles.treatment is not None:
            for sample in setting.sources:
                model = specification.treatment_models[sample]
                adjusts = sample == OBSERVATIONAL and not model.known_values
                models.append((model, setting.samples if adjusts else own))
        return models

    def _find_needs(self) -> Needs:
        """The same for every estimator, so that all of them analyse the same rows."""
        stack, setting = self.stack, self.setting
        needs = Needs()
        needs.add(stack.outcome, setting.sources)
        if stack.treatment:
            treated = setting.targets if setting.population == "treated" else ()
            needs.add(stack.treatment, setting.sources + treated)
        for score in self._scores.values():
            score.add_needs(stack, needs, setting.samples)
        for part in (part for term in self._predictors for part in term.parts):
            needs.add(variable_of(stack, part), setting.samples, covariate=True)
        for factor in self._by:
            needs.add(factor, setting.samples, covariate=True)
        for model, samples in self._models:
            for text in model.texts if model.known_values else ():
                needs.add(stack.catalog.number(text), samples)
            for part in self._parts(model):
                variable = variable_of(stack, part, discrete=isinstance(model.given, Cells))
                treated_too = stack.reads_treatment(part.text)
                needs.add(variable, setting.sources if treated_too else samples, covariate=True)
        return needs

    def _parts(self, model: Model) -> list[Part]:
        # With known risks, a continuous outcome's losses are still regressed on the covariates.
        regresses_loss = model.option == "outcome_model" and model.known_values and self._scores
        terms = self.specification.covariates if regresses_loss else model.terms
        return [part for term in terms for part in term.parts]

    def arm(self, level: object, option: str = "under") -> Arm:
        treatment = self.stack.treatment
        if treatment is None:
            if level is not None:
                raise SpecificationError(f"`{option}` needs a study with a `treatment`.")
            return None
        if level is None:
            raise SpecificationError(
                f"Say which level of `{treatment.text}` you mean, with `{option}=`."
            )
        return find_arm(treatment, level, option)

    def arm_text(self, arm: Arm) -> str | None:
        return None if arm is None else arm_text(self.cohort.treatment.level(arm))

    def prepare(self, arms: Sequence[Arm], naive_ignores_arm: bool = False) -> None:
        """Read and check the rows."""
        specification, stack, setting = self.specification, self.stack, self.setting
        self.arms, self._naive_ignores_arm = arms, naive_ignores_arm
        self._add_pooled_terms(arms)
        stack.snapshot()
        self.notes.add(*stack.notes, *stack.catalog.notes.values())
        design = Design(stack, setting.samples)
        missing = specification.missing
        self.cohort = Cohort(design, self._needs, self._by, missing, self.notes, specification.rows)
        self.freedom = {sample: design.degrees_of_freedom(sample) for sample in setting.samples}
        self.outcome = check_outcome(self.cohort, setting.sources)
        # The people that a row stands for, in the sample or in a bootstrap replicate.
        self._people = times(design.f, COUNT if self.choices.bootstrap else ONE)
        parts = [part for score in self._scores.values() for part in score.parts]
        memory = specification.memories.setdefault(self.cohort.rows, Memory())
        fitter = self._open_models(self._predictors, parts, memory)
        if self._is_numbered:
            for model, _ in self._models:  # cells may read more columns, so they come first
                if isinstance(model.given, Cells):
                    fitter.factors(model)
            self.units = fitter.units = specification.units(
                self.cohort, self.variables, self._held_out
            )
        self.scores = {name: self._scored(score) for name, score in self._scores.items()}
        fitter.conditions.scores = {
            self.scores[name].label: self.scores[name].link
            for name, score in self._scores.items()
            if score.is_conditioned_on
        }
        self._check_models(arms)

    def within(self, condition: Node, choices: Choices, predictors: Sequence[Term]) -> Question:
        """A fit on some of the numbered rows, with nuisance models of its own."""
        assert self.units
        part = copy(self)
        by = [self.stack.catalog.factor(text) for text in choices.by]
        if (condition, *by) not in self._parts_of_rows:
            self._parts_of_rows[condition, *by] = self.cohort.within(condition, by), Memory()
        part.choices, (part.cohort, memory) = choices, self._parts_of_rows[condition, *by]
        self.units.lead(part.cohort.rows)
        part._open_models(predictors, [], memory).units = self.units
        part._check_models(self.arms)
        return part

    def _open_models(self, predictors: Sequence[Term], parts: list[Part], memory: Memory) -> Fitter:
        specification, setting, arms = self.specification, self.setting, self.arms
        conditions = Conditions(predictors, {}, parts + [p for t in predictors for p in t.parts])
        raw = setting.population == "all" or isinstance(specification.selection_model.given, Known)
        c = case_weight(self.cohort, self._people, not raw)
        fitter = Fitter(self.cohort, c, conditions, memory, self.notes)
        # The weights of each arm before and after trimming.
        self.weights: dict[Arm, tuple[Node, Node]] = {}
        treated = setting.population == "treated"
        self.weighting = Weighting(
            setting,
            fitter,
            specification.selection_model,
            specification.treatment_models,
            specification.treated,
            treated_arm(self.cohort.treatment, specification.treated) if treated else None,
        )
        self._require_rows(arms)
        self._expectations = {
            arm: Expectations(
                self.weighting,
                specification.outcome_model,
                specification.covariates,
                self.outcome,
                arm,
            )
            for arm in arms
        }
        return fitter

    def _add_pooled_terms(self, arms: Sequence[Arm]) -> None:
        model = self.specification.outcome_model
        for part in self._parts(model) if not isinstance(model.given, Cells) else ():
            for arm in arms if self.stack.reads_treatment(part.text) else ():
                variable = variable_of(self.stack, part, arm=arm)
                if not isinstance(variable, Factor):
                    self._needs.add(variable, self.setting.samples, covariate=True)

    def _scored(self, score: Score) -> Scored:
        g, is_single = score.node(self), score.is_single(self.stack)
        if not self.outcome.is_binary:
            return Scored(score.label, g, g, 0, is_single)
        found = check_probability(self.cohort, g, TRUE, score.label, "a predicted risk")
        return Scored(score.label, g, log_odds(g, found), found.certain, is_single)

    def _require_rows(self, arms: Sequence[Arm]) -> None:
        """Each group of the target needs source rows in each arm."""
        cohort, setting, target = self.cohort, self.setting, self.weighting.target
        wanted = cohort.people(setting.targets, self.weighting.target_arm)
        if not wanted:
            raise DataError(f"There are 0 {target.noun}s. Check `treated=`, or the population.")
        self.groups = sorted(wanted)
        is_factual = self._naive_ignores_arm and self.choices.estimators == ["naive"]
        for arm in [None] if is_factual else arms:
            source, have = self.weighting.source(arm), cohort.people(setting.sources, arm)
            if not have:
                raise DataError(
                    f"There are 0 {source.plural}, and the question needs that arm. Check the "
                    "level, the setting, and any `where`."
                )
            empty = [(cohort.groups.parts[g], n) for g, n in wanted.most_common() if not have[g]]
            if empty:
                raise lacking(cohort.by, empty, source, target)
        if outside := sorted(cohort.people(setting.sources).keys() - wanted.keys()):
            first = describe_part(cohort.by, cohort.groups.parts[outside[0]])
            self.notes.add(
                f"Left out {count(len(outside), 'group')} with no {target.noun}, such as {first}."
            )

    def _check_models(self, arms: Sequence[Arm]) -> None:
        estimators, outcome_model = set(self.choices.estimators), self.specification.outcome_model
        models = self.weighting.adjusting_models() if estimators - {"naive", "om"} else []
        if estimators - {"naive", "ipw"}:
            models.append(outcome_model)
            given = outcome_model.given
            if isinstance(given, Known) and isinstance(given.value, str) and len(arms) > 1:
                raise SpecificationError(
                    "One known column cannot be the outcome model of several arms. Give one for "
                    "each, as `Known({level: column})`."
                )
        for model in models:
            self.weighting.fitter.warn_if_lacking(model)

    def masses(self, estimator: str, arm: Arm) -> Masses:
        cohort, weighting, setting = self.cohort, self.weighting, self.setting
        expectations = self._expectations[arm]
        shared = (cohort.design.f, cohort.groups, expectations)
        if estimator == "naive":
            own_arm = None if self._naive_ignores_arm else arm
            rows = cohort.having(setting.sources, own_arm)
            c = only(rows, weighting.fitter.c)
            people = cohort.people(setting.sources, own_arm)
            return Masses(estimator, c, c, c, rows, *shared, people, people)
        source, t = weighting.source(arm), weighting.t
        is_modelled = set(self.choices.estimators) - {"naive", "ipw"}
        if is_modelled and source.where is not weighting.target.where:
            expectations.mu  # noqa: B018  fitted first, as it shows most plainly what a source lacks
        r, unscaled = self._weights(arm), self._trimmed(arm, source)
        others = set(setting.targets) - set(setting.sources)
        people = cohort.people(setting.sources) + cohort.people(others, weighting.target_arm)
        sources = cohort.people(setting.sources, arm)
        masses = Masses(estimator, t, r, unscaled, source.where, *shared, people, sources)
        if estimator in TARGETED and r is not t:
            masses.targeted = Targeting(expectations, self.groups, self._weights).mu(estimator)
        return masses

    def _weights(self, arm: Arm) -> Node:
        r, t = self._trimmed(arm, self.weighting.source(arm)), self.weighting.t
        if self.choices.normalize and r is not t:
            return apply("weights/normalize", "r", r=r, t=t, grp=self.cohort.groups)
        return r

    def _trimmed(self, arm: Arm, source: Group) -> Node:
        if arm not in self.weights:
            choices = self.choices
            r = trimmed = self.weighting.r(arm)
            rows = (self.cohort, r, self._people, source.where)
            if choices.trim:
                trimmed = trimming.at_multiple(*rows, choices.trim)
            elif choices.trim_quantile:
                trimmed = trimming.at_quantile(*rows, choices.trim_quantile)
            self.weights[arm] = (r, trimmed)
        return self.weights[arm][1]
