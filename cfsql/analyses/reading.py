"""What a question reads beside the study's own columns, and in which samples it needs each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from cfsql.analyses.options import Choices
from cfsql.analyses.policies import Policy, Strategy, Under, Uptake
from cfsql.analyses.rules import Rule
from cfsql.analyses.specification import Specification
from cfsql.analyses.uptake import Mix
from cfsql.builder.nodes import Node
from cfsql.data import slips
from cfsql.data.cohort import Needs
from cfsql.data.samples import OBSERVATIONAL
from cfsql.data.stack import Side, Stack
from cfsql.data.terms import Part, Term, columns_of, parts_of
from cfsql.data.variables import Factor, Variable
from cfsql.engines.base import NUMBERS
from cfsql.errors import SpecificationError
from cfsql.inference.masses import OF_DRAWS
from cfsql.inference.setting import Setting
from cfsql.nuisance.basis import variable_of
from cfsql.nuisance.models import BART, Cells, Learner, Model

if TYPE_CHECKING:
    from cfsql.analyses.question import Question


class Score(ABC):
    """Predictions to evaluate, wherever they come from."""

    label: str
    # What they are computed from.
    parts: Sequence[Part]
    # Whether Python computes them, so that they come back as a column of numbered rows.
    is_attached = False
    # Whether the user can change them with an expression.
    is_column = False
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
    is_column: bool

    def as_stored(self, threshold: float) -> float:
        """A risk of 0.3 that was stored in 32 bits is not above a threshold of 0.3."""
        return float(np.float32(threshold)) if self.is_single else threshold


@dataclass(frozen=True)
class Reading:
    scores: Mapping[str, Score] = field(default_factory=dict)
    # Those of a model to fit; and terms that are only described.
    predictors: Sequence[Term] = ()
    described: Sequence[Term] = ()
    # The part of a split to read.
    side: Side = None
    needs_numbers: bool = False
    held_out: int = 1
    # A diagnostic needs no outcome, and reports what an estimate would refuse.
    is_diagnostic: bool = False
    # Whether the verb can work from posterior draws of the outcome model.
    takes_draws: bool = False
    # Whether published means cannot stand in for the target.
    needs_rows: bool = False
    # Whether each source is to answer alone, so that each must reach the target.
    compares: bool = False
    # Whether the result has tipping points, which need tilts between those asked for.
    has_tipping_points: bool = False
    takes_horizons: bool = False
    # Whether the question is of hazards, which need no horizon, and not of risks.
    is_of_hazards: bool = False

    def weighs_censoring(self, specification: Specification) -> bool:
        """A Cox model copes with censoring by itself, unless the user has a model of it."""
        model = specification.censoring_model
        is_modelled = not model.is_default and bool(model.terms or model.known_values)
        return specification.censors and (is_modelled or not self.is_of_hazards)

    @property
    def conditions(self) -> list[Term]:
        """The terms that the default nuisance models gain."""
        return [*self.predictors, *(term for score in self.scores.values() for term in score.terms)]

    @property
    def score_parts(self) -> list[Part]:
        return [part for score in self.scores.values() for part in score.parts]


def uses_draws(specification: Specification, choices: Choices, reading: Reading) -> bool:
    is_asked = bool({"om", "dr", *OF_DRAWS} & set(choices.estimators))
    return reading.takes_draws and is_asked and bool(specification.outcome_model.draws)


class Columns:
    """Opens a question's columns on the stack."""

    def __init__(
        self, specification: Specification, setting: Setting, choices: Choices, reading: Reading
    ) -> None:
        self._specification, self._setting, self._reading = specification, setting, reading
        stack = specification.stack
        self.models = self._models_by_samples(choices)
        read = {
            "terms": [part.text for part in parts_of(reading.described)],
            "predictors": [part.text for part in parts_of(reading.conditions)],
            "evaluate": [part.text for part in reading.score_parts],
            "by": choices.by,
        }
        for option, texts in read.items():
            for text in texts:
                specification.require_baseline(text, option)
        self.has_folds = reading.needs_numbers or any(
            isinstance(model.given, Learner) for model, _ in self.models
        )
        self.is_numbered = (
            self.has_folds
            or bool(choices.bootstrap)
            or any(score.is_attached for score in reading.scores.values())
            or any(isinstance(model.given, BART) for model, _ in self.models)
            or specification.selection == "matching"
            or uses_draws(specification, choices, reading)
        )
        own = [*read.values(), *(model.texts for model, _ in self.models)]
        # Under `drop`, a diagnostic leaves out the rows that an estimate would.
        has_outcome = not reading.is_diagnostic or specification.missing == "drop"
        stack.begin(
            [text for texts in own for text in texts], reading.side, self.is_numbered, has_outcome
        )
        self.mixes: dict[Uptake, Mix] = {}
        self.rules: dict[Strategy, Rule] = {}
        self.by = [stack.catalog.factor(text) for text in choices.by]
        self.needs = self._find_needs()
        for name in columns_of(stack.catalog.names, reading.conditions):
            if stack.catalog.own_kind(name) in NUMBERS:  # for a risk table's usual values
                stack.catalog.number(name)
        stack.find_levels()
        for factor in filter(None, [stack.treatment, *self.by]):
            slips.require_distinct_levels(stack.catalog, factor)

    def _models_by_samples(self, choices: Choices) -> list[tuple[Model, tuple[int, ...]]]:
        """The models of this setting, each with the samples whose rows it reads."""
        specification, setting = self._specification, self._setting
        # Only this estimator reads the chances of the target's rows.
        own = setting.samples if "bang_robins" in choices.estimators else setting.sources
        models = [(specification.outcome_model, setting.samples)]
        if self._reading.is_diagnostic and specification.missing != "drop":
            models = []
        if models and self._reading.weighs_censoring(specification):
            models.append((specification.censoring_model, setting.sources))
        if len(setting.samples) > 1 or specification.selection == "calibration":
            selection = specification.selection_model
            models.append((selection, own if selection.known_values else setting.samples))
        if specification.stack.roles.treatment is not None:
            for sample in setting.sources:
                model = specification.treatment_models[sample]
                adjusts = sample == OBSERVATIONAL and not model.known_values
                models.append((model, setting.samples if adjusts else own))
        return models

    def _find_needs(self) -> Needs:
        """The same for all the estimators, so that they analyse the same rows."""
        stack, setting, reading = self._specification.stack, self._setting, self._reading
        needs = Needs()
        if stack.has_outcome and (not reading.is_diagnostic or stack.has_any(stack.outcome)):
            needs.add(stack.outcome, setting.sources)
            if stack.time:
                needs.add(stack.time, setting.sources)
            if stack.roles.missing_outcome:
                needs.optional.add(stack.outcome)
        if stack.treatment:
            treated = setting.targets if setting.population == "treated" else ()
            needs.add(stack.treatment, setting.sources + treated)
        for score in reading.scores.values():
            score.add_needs(stack, needs, setting.samples)
        own = set(parts_of(self._specification.covariates))
        parts = [
            *parts_of(reading.conditions),
            *(p for p in parts_of(reading.described) if p in own),
        ]
        others = [variable_of(stack, part) for part in parts]
        for variable in [*others, *self.by]:
            needs.add(variable, setting.samples, covariate=True)
        for model, samples in self.models:
            for text in model.texts if model.known_values else ():
                needs.add(stack.catalog.number(text), samples)
            for part in self._parts(model):
                variable = variable_of(stack, part, discrete=isinstance(model.given, Cells))
                treated_too = stack.reads_treatment(part.text)
                needs.add(variable, setting.sources if treated_too else samples, covariate=True)
        for variable in (variable_of(stack, part) for part in parts_of(reading.described)):
            if variable not in needs.samples:
                needs.optional.add(variable)
            needs.add(variable, setting.samples, covariate=True)
        return needs

    def _parts(self, model: Model) -> list[Part]:
        # With known risks, a continuous outcome's losses are still regressed on the covariates.
        regresses = model.option == "outcome_model" and model.known_values and self._reading.scores
        return parts_of(self._specification.covariates if regresses else model.terms)

    def add_arms(self, arms: Sequence[Under]) -> None:
        specification, setting = self._specification, self._setting
        if len({str(arm) for arm in arms if isinstance(arm, Policy)}) < len(
            {a for a in arms if isinstance(a, Policy)}
        ):
            raise SpecificationError("Two of the strategies have one `name`. Give each its own.")
        for arm in arms:
            if isinstance(arm, Uptake):
                self.mixes[arm] = Mix(specification, arm, self.needs, setting.samples)
            elif isinstance(arm, Strategy):
                self.rules[arm] = Rule(specification, arm, self.needs, setting)
        for part in parts_of(self.policy_terms):
            self.needs.add(variable_of(specification.stack, part), setting.samples, covariate=True)
        self._add_pooled_terms(self.levels(arms))

    @property
    def policy_terms(self) -> list[Term]:
        """What the default models gain, as an uptake or a strategy depends on it."""
        each: list[Mix | Rule] = [*self.mixes.values(), *self.rules.values()]
        return [term for own in each for term in own.terms]

    def levels(self, arms: Sequence[Under]) -> list[int | None]:
        """The arms themselves, and those that uptakes mix. A strategy minds its own."""
        found = [arm for arm in arms if not isinstance(arm, Policy)]
        mixed = [own for arm in arms if isinstance(arm, Uptake) for own in self.mixes[arm].shares]
        return list(dict.fromkeys([*found, *mixed]))

    @property
    def all_models(self) -> list[Model]:
        visits = [visit for rule in self.rules.values() for visit in rule.visits]
        later = [[v.outcome_model, v.censoring_model, *v.treatment_models.values()] for v in visits]
        return [model for model, _ in self.models] + [model for own in later for model in own]

    def _add_pooled_terms(self, arms: Sequence[int | None]) -> None:
        """Those of the outcome model that read the treatment, as they would be in each arm."""
        stack, model = self._specification.stack, self._specification.outcome_model
        is_read = not self._reading.is_diagnostic and not isinstance(model.given, Cells)
        for part in self._parts(model) if is_read else ():
            for arm in arms if stack.reads_treatment(part.text) else ():
                variable = variable_of(stack, part, arm=arm)
                if not isinstance(variable, Factor):
                    self.needs.add(variable, self._setting.samples, covariate=True)

    @property
    def covariates(self) -> list[Variable]:
        """The variables that every sample has, and that describe a person before treatment."""
        stack, everywhere = self._specification.stack, set(self._setting.samples)
        return [
            variable
            for variable, samples in self.needs.samples.items()
            if samples == everywhere
            and variable not in self.needs.later
            and variable not in self.needs.indispensable | self.needs.optional
            and not stack.reads_treatment(variable.text)
        ]
