"""`fit`: a model of the outcome under an arm, or of an effect, given some predictors."""

from dataclasses import dataclass, replace
from typing import Any

from cfsql.analyses import density, effects, stages
from cfsql.analyses.answer import Answer
from cfsql.analyses.density import Density
from cfsql.analyses.freezing import freeze
from cfsql.analyses.options import Choices
from cfsql.analyses.policies import Policy, Under
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading
from cfsql.analyses.specification import Specification
from cfsql.data.terms import Part, Term
from cfsql.errors import SpecificationError
from cfsql.nuisance.models import GLM, Cells, Learner, read_model
from cfsql.nuisance.training import is_estimator
from cfsql.prediction.model import Model
from cfsql.prediction.provenance import provenance
from cfsql.prediction.storage import Contents


@dataclass(frozen=True)
class Recipe:
    """A model to fit."""

    given: GLM | Cells | Learner | Density
    terms: tuple[Term, ...]
    estimator: str

    @property
    def by(self) -> list[str]:
        return [term.text for term in self.terms] if isinstance(self.given, Cells) else []

    @property
    def predictors(self) -> tuple[Term, ...]:
        """What the nuisance models need beside `by`."""
        return () if self.by else self.terms

    def draft(self, question: Question, arms: list[Under]) -> stages.Draft:
        if any(question.tilts(arm)[1:] for arm in arms):
            raise SpecificationError(
                "`fit` gives one model, so it takes one `tilt` for each arm. Call it for each "
                "tilt; the study reuses its nuisance models."
            )
        if question.choices.tilt and isinstance(self.given, Density):
            raise SpecificationError("`Density` cannot take a `tilt`. Use a regression or `Cells`.")
        if isinstance(self.given, Density) and any(isinstance(arm, Policy) for arm in arms):
            raise SpecificationError("`Density` takes a level, and no `Uptake` or `Strategy`.")
        sides = [question.masses(self.estimator, arm, *question.tilts(arm)) for arm in arms]
        if isinstance(self.given, GLM):
            encoding = freeze(question, self.terms, stages.population(question, sides))
            return stages.regression(question, self.given, encoding, sides)
        if isinstance(self.given, Learner):
            return stages.learner(question, self.given, self.terms, sides)
        build = stages.cells if isinstance(self.given, Cells) else density.integrated
        return build(question, self.terms, sides)


def read_recipe(
    specification: Specification, predictors: Any, learner: Any, estimator: str | None
) -> Recipe:
    forms, names = (GLM, Cells, Learner, Density), specification.stack.catalog.names
    given = predictors if isinstance(predictors, forms) else GLM(predictors)
    if learner is not None:
        if isinstance(predictors, forms) or getattr(learner, "terms", None) is not None:
            raise SpecificationError("With `learner=`, give the predictors once, as a list.")
        given = (
            replace(learner, terms=predictors)
            if isinstance(learner, forms)
            else Learner(learner, predictors)
        )
    if given.terms is None or is_estimator(given.terms):
        raise SpecificationError(
            "Give the predictors as a list of terms, such as ['age', 'sex']. A scikit-learn "
            "estimator goes beside them, as `learner=`, or as `cfsql.Learner(estimator, terms)`."
        )
    model = read_model(
        "predictors", GLM(given.terms) if isinstance(given, Density) else given, (), names
    )
    terms = model.terms
    if isinstance(given, Density):
        if estimator not in (None, "om"):
            raise SpecificationError(
                "`Density` integrates the outcome model, so its estimator is 'om'."
            )
        return Recipe(
            given, tuple(dict.fromkeys([*terms, *density.own_columns(names, terms)])), "om"
        )
    if isinstance(given, Cells):
        terms = tuple(Term(text, (Part(text, "factor"),)) for text in dict.fromkeys(model.texts))
    assert isinstance(model.given, GLM | Cells | Learner)
    return Recipe(model.given, terms, estimator or "dr")


def fit(
    specification: Specification,
    predictors: object,
    under: object,
    versus: object,
    learner: object,
    choices: Choices,
) -> Model:
    choices.refuse_targeted("fit")
    if choices.estimators[1:]:
        raise SpecificationError("`fit` gives one model, so it takes one `estimator`.")
    if choices.by:
        raise SpecificationError(
            "`fit` gives one model, so it takes no `by`. Use a product, such as 'sex * age', as a "
            "predictor."
        )
    estimator = choices.estimators[0] if choices.names_estimator else None
    recipe = read_recipe(specification, predictors, learner, estimator)
    is_learner = isinstance(recipe.given, Learner)
    if is_learner and choices.bootstrap:
        raise SpecificationError(
            "`bootstrap` gives no valid interval for a `learner`'s predictions. Leave it out."
        )
    choices = choices.of_fit(recipe.estimator, recipe.by)
    question = Question(
        specification,
        choices,
        Reading(predictors=recipe.predictors, side="training", needs_numbers=is_learner),
    )
    is_naive = recipe.estimator == "naive" and versus is None
    arms = [None if is_naive and under is None else question.arm(under)]
    if versus is not None:
        arms.append(effects.reference_arm(question, arms, versus))
    is_factual = is_naive and (under is None or question.setting.name == "observational")
    question.prepare(arms, naive_ignores_arm=is_factual)
    return Model(_contents(question, recipe, arms, is_factual))


def _contents(question: Question, recipe: Recipe, arms: list[Under], is_factual: bool) -> Contents:
    draft = recipe.draft(question, arms)
    overall = effects.mean_line(question, recipe.estimator, arms[0], question.tilts(arms[0])[0])
    if isinstance(recipe.given, Learner):
        overall = overall._replace(needs_error=False)
    answer = Answer(question, draft.lines or [overall], draft.others)
    surface = draft.finish(answer)
    if question.choices.interval == "percentile":
        question.notes.add(
            "The coefficients have percentile intervals. Those of predictions are Wald intervals "
            "from the replicates' covariance."
        )
    named: dict[str, Any] = {
        "under": None if is_factual else question.arm_text(arms[0]),
        "versus": question.arm_text(arms[1]) if arms[1:] else None,
        "tilt": question.tilts(arms[0])[0],
        "tilt_versus": question.tilts(arms[1])[0] if arms[1:] else None,
    }
    records = [
        answer.record(line, group) | named for line in answer.lines for group in question.groups
    ]
    if isinstance(recipe.given, Cells):
        records = [
            record | {"term": stages.cell_name(question, draft.encoding, group)}
            for record, group in zip(records, question.groups, strict=True)
        ]
    labels = {name: records[0][name] for name in ("estimator", "setting", "population", *named)}
    if question.outcome.horizon:
        labels["horizon"] = question.outcome.horizon
    whole = records if recipe.by else records[:1]
    labels |= {
        "metric": "difference" if arms[1:] else "mean",
        "se_method": next(filter(None, (record.get("se_method") for record in records)), None),
        "n": sum(record["n"] for record in whole),
        "ess": sum(record["ess"] for record in whole),
    }
    roles, notes = question.stack.roles, question.notes
    return Contents(
        labels,
        question.stack.outcome.text,
        roles.treatment,
        question.outcome.is_binary,
        draft.encoding,
        surface,
        records if draft.lines else [],
        notes.all(),
        notes.warnings,
        notes.assumptions,
        provenance(question.stack, question.variables, question.setting.sources),
    )
