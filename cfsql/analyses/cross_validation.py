"""`cross_validate`: candidate models, compared by their counterfactual loss on held-out folds."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from cfsql.analyses.answer import Answer
from cfsql.analyses.density import Density
from cfsql.analyses.evaluation import Wanted
from cfsql.analyses.fitting import Recipe, read_recipe
from cfsql.analyses.metrics import METRICS
from cfsql.analyses.options import Choices
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Reading, Score
from cfsql.analyses.scores import prediction
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import add, is_in, negation, only
from cfsql.builder.nodes import Node
from cfsql.data.units import HELD_OUT
from cfsql.errors import Error, SpecificationError, require_choice, whole_number
from cfsql.nuisance.models import Learner
from cfsql.results import Result

MOST_FOLDS = 100
_FITS = ("naive", "om", "ipw", "dr")


class _Folds:
    """Takes a fold at a time for all the candidates, so that only one fold's arrays are held."""

    def __init__(self, recipes: Mapping[str, Recipe], count: int) -> None:
        self.recipes, self._count = recipes, count
        self._parts: dict[str, list[Node]] = {}

    def predictions(self, question: Question, name: str) -> Node:
        if not self._parts:
            assert question.units
            question.units.require_folds(question.cohort, self._count, "`cross_validate`")
            for fold in range(self._count):
                for own in self.recipes:
                    self._parts.setdefault(own, []).append(self._in_fold(question, own, fold))
                question.release_parts()
        return add(self._parts[name])

    def _in_fold(self, question: Question, name: str, fold: int) -> Node:
        recipe, inside = self.recipes[name], is_in(HELD_OUT, [fold])
        choices = question.choices.of_fit(recipe.estimator, recipe.by, is_shared=True)
        try:
            part = question.within(negation(inside), choices, recipe.predictors)
            draft = recipe.draft(part, list(question.arms))
            g = prediction(question, draft.encoding, draft.finish(None), "the model", inside)
        except Error as error:
            where = f"For {name!r}, with fold {fold + 1} of {self._count} held out"
            raise type(error)(f"{where}: {error}") from None
        return only(inside, g)


class OutOfFold(Score):
    """Each fold's predictions, from a model whose nuisance models never saw that fold either."""

    def __init__(self, name: str, folds: _Folds) -> None:
        self.label, self._folds, recipe = name, folds, folds.recipes[name]
        self.terms = recipe.terms
        self.parts = [part for term in recipe.terms for part in term.parts]
        self.is_conditioned_on = isinstance(recipe.given, Learner)

    def node(self, question: Question) -> Node:
        return self._folds.predictions(question, self.label)


def _recipe(specification: Specification, given: object, estimator: str) -> Recipe:
    own: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"predictors": given}
    for name in own:
        require_choice("candidates", name, ("predictors", "learner", "estimator"))
    if not any(isinstance(value, Density) for value in own.values()):
        own.setdefault("estimator", estimator)
    require_choice("estimator", own.get("estimator", "om"), _FITS)
    return read_recipe(specification, *map(own.get, ("predictors", "learner", "estimator")))


class Comparison(Result):
    """What `cross_validate` gives.

    Attributes:
        best: The candidate that does best on the first metric, by the first estimator. It is None
            with several groups or thresholds, or if that metric does not rank models.
    """

    best: str | None = None


def cross_validate(
    specification: Specification,
    candidates: object,
    under: object,
    folds: object,
    metrics: object,
    threshold: object,
    choices: Choices,
) -> Comparison:
    choices.refuse_targeted("cross_validate")
    if not isinstance(candidates, Mapping) or not candidates:
        raise SpecificationError(
            "`cross_validate` takes a dict of candidates, such as {'small': ['age'], 'large': "
            "['age', 'sex']}."
        )
    count = whole_number("folds", folds, 2, MOST_FOLDS)
    recipes = {
        str(name): _recipe(specification, own, choices.estimators[0])
        for name, own in candidates.items()
    }
    shared = _Folds(recipes, count)
    scores = {name: OutOfFold(name, shared) for name in recipes}
    wanted = Wanted("mse" if metrics is None else metrics, threshold)
    question = Question(
        specification, choices, Reading(scores, side="training", needs_numbers=True, held_out=count)
    )
    arms = [question.arm(under)]
    question.prepare(arms, naive_ignores_arm=question.setting.name == "observational")
    question.notes.add(
        f"Each candidate was fitted {count} times, and predicts only the fold that it did not "
        "see. The intervals take those predictions as fixed."
    )
    result = Answer(question, wanted.lines(question, arms)).result(kind=Comparison)
    assert isinstance(result, Comparison)
    name, metric = next(iter(wanted.metrics.items()))
    is_loss = metric == "ici" or not isinstance(metric, str)
    best = "least" if is_loss else METRICS[str(metric)].best if metric in METRICS else None
    sign = {"least": 1, "most": -1, None: 0}[best]
    table = result.to_polars().filter(metric=name, estimator=choices.estimators[0])
    table = table.filter(pl.col("versus").is_null()) if "versus" in table.columns else table
    if sign and table.height == len(scores) and (table := table.drop_nulls("estimate")).height:
        result.best = table.sort(sign * table["estimate"], maintain_order=True)["model"][0]
        result.notes.append(f"{result.best!r} has the best {name}.")
    return result
