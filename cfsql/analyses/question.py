"""One question put to a study: its rows, its nuisance models and its pseudo-populations."""

import math
from collections.abc import Sequence

from cfsql.analyses.options import Choices
from cfsql.analyses.specification import Specification
from cfsql.builder.nodes import Node, apply, number, only
from cfsql.data.arms import arm_text, find_arm, treated_arm
from cfsql.data.cohort import Cohort, Needs, describe_part
from cfsql.data.design import Design
from cfsql.data.samples import OBSERVATIONAL
from cfsql.data.terms import Part
from cfsql.data.values import check_outcome, check_probability
from cfsql.data.variables import Factor, Variable
from cfsql.errors import DataError, SpecificationError, count
from cfsql.inference import trimming
from cfsql.inference.masses import Masses
from cfsql.inference.outcomes import Expectations
from cfsql.inference.setting import choose_setting
from cfsql.inference.weights import Weighting, case_weight
from cfsql.notes import Notes
from cfsql.nuisance.basis import variable_of
from cfsql.nuisance.fitter import Fitter, Memory
from cfsql.nuisance.models import Cells, Known, Model
from cfsql.nuisance.support import Group, lacking

Arm = int | None


class Question:
    """Built in two steps, so that a verb can name its arms once it knows the treatment's levels."""

    def __init__(
        self, specification: Specification, choices: Choices, scores: Sequence[str] = ()
    ) -> None:
        """With `scores`, the predictions to evaluate, only a split's test rows are analysed."""
        self.specification, self.choices = specification, choices
        self.stack = stack = specification.stack
        self.setting = choose_setting(stack, choices.setting, choices.population)
        self.notes = Notes()
        self._models = self._models_by_samples()
        for text in choices.by:
            specification.require_baseline(text, "by")
        for text in scores:
            specification.require_baseline(text, "evaluate")
        texts = [*choices.by, *scores, *(text for m, _ in self._models for text in m.texts)]
        stack.begin(texts, test_rows=bool(scores))
        self.scores = {text: stack.catalog.number(text) for text in scores}
        self._by = [stack.catalog.factor(text) for text in choices.by]
        self._needs = self._find_needs()
        stack.find_levels()
        if specification.treated is not None:
            self.arm(specification.treated, "treated")
        # The weights of each arm before and after trimming.
        self.weights: dict[Arm, tuple[Node, Node]] = {}

    @property
    def variables(self) -> list[Variable]:
        """Those that the question reads."""
        return list(self._needs.samples)

    def _models_by_samples(self) -> list[tuple[Model, tuple[int, ...]]]:
        """The models of this setting, each with the samples whose rows it reads."""
        specification, setting = self.specification, self.setting
        models = [(specification.outcome_model, setting.samples)]
        if len(setting.samples) > 1:
            selection = specification.selection_model
            models.append(
                (selection, setting.sources if selection.known_values else setting.samples)
            )
        if self.stack.roles.treatment is not None:
            for sample in setting.sources:
                model = specification.treatment_models[sample]
                adjusts = sample == OBSERVATIONAL and not model.known_values
                models.append((model, setting.samples if adjusts else setting.sources))
        return models

    def _find_needs(self) -> Needs:
        """The same for every estimator, so that all of them analyse the same rows."""
        stack, setting = self.stack, self.setting
        needs = Needs()
        needs.add(stack.outcome, setting.sources)
        if stack.treatment:
            treated = setting.targets if setting.population == "treated" else ()
            needs.add(stack.treatment, setting.sources + treated)
        for variable in self.scores.values():
            needs.add(variable, setting.samples)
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
        regresses_loss = model.option == "outcome_model" and model.known_values and self.scores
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
        self._naive_ignores_arm = naive_ignores_arm
        self._add_pooled_terms(arms)
        stack.snapshot()
        self.notes.add(*stack.notes, *stack.catalog.notes.values())
        design = Design(stack, setting.samples)
        missing = specification.missing
        self.cohort = Cohort(design, self._needs, self._by, missing, self.notes, specification.rows)
        self.freedom = {sample: design.degrees_of_freedom(sample) for sample in setting.samples}
        self.outcome = check_outcome(self.cohort, setting.sources)
        self.certain: dict[str, int] = {}
        links = {text: self._on_link_scale(text) for text in self.scores}
        raw = setting.population == "all" or isinstance(specification.selection_model.given, Known)
        memory = specification.memories.setdefault(self.cohort.rows, Memory())
        fitter = Fitter(self.cohort, case_weight(self.cohort, not raw), links, memory, self.notes)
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
        self._check_models(arms)

    def _add_pooled_terms(self, arms: Sequence[Arm]) -> None:
        model = self.specification.outcome_model
        for part in self._parts(model) if not isinstance(model.given, Cells) else ():
            for arm in arms if self.stack.reads_treatment(part.text) else ():
                variable = variable_of(self.stack, part, arm=arm)
                if not isinstance(variable, Factor):
                    self._needs.add(variable, self.setting.samples, covariate=True)

    def _on_link_scale(self, text: str) -> Node:
        variable = self.scores[text]
        if not self.outcome.is_binary:
            return variable.node
        self.certain[text], low, high = check_probability(self.cohort, variable, "a predicted risk")
        bounds = {
            "lowest": math.log(low / (1 - low)) - 1,
            "highest": math.log(high / (1 - high)) + 1,
        }
        values = {name: number(bound * bool(self.certain[text])) for name, bound in bounds.items()}
        return apply("models/log_odds", "log_odds", g=variable.node, **values)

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
        models = self.weighting.adjusting_models() if estimators & {"ipw", "dr"} else []
        if estimators & {"om", "dr"}:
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
        if {"om", "dr"} & set(
            self.choices.estimators
        ) and source.where is not weighting.target.where:
            expectations.mu  # noqa: B018  fitted first, as it shows most plainly what a source lacks
        unscaled = r = self._trimmed(arm, source)
        if self.choices.normalize and r is not t:
            r = apply("weights/normalize", "r", r=r, t=t, grp=cohort.groups)
        others = set(setting.targets) - set(setting.sources)
        people = cohort.people(setting.sources) + cohort.people(others, weighting.target_arm)
        sources = cohort.people(setting.sources, arm)
        return Masses(estimator, t, r, unscaled, source.where, *shared, people, sources)

    def _trimmed(self, arm: Arm, source: Group) -> Node:
        if arm not in self.weights:
            choices = self.choices
            r = trimmed = self.weighting.r(arm)
            if choices.trim:
                trimmed = trimming.at_multiple(self.cohort, r, source.where, choices.trim)
            elif choices.trim_quantile:
                trimmed = trimming.at_quantile(self.cohort, r, source.where, choices.trim_quantile)
            self.weights[arm] = (r, trimmed)
        return self.weights[arm][1]
