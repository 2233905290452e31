"""The predictions that a question evaluates: columns, cfsql's models and scikit-learn's."""

from collections.abc import Mapping, Sequence
from typing import Any

from cfsql.analyses.options import several
from cfsql.analyses.question import Question
from cfsql.analyses.reading import Score
from cfsql.analyses.specification import Specification
from cfsql.builder.compose import both
from cfsql.builder.nodes import TRUE, Node
from cfsql.data.cohort import Needs
from cfsql.data.stack import Stack
from cfsql.data.terms import Part, Term, parse_terms
from cfsql.data.variables import Factor
from cfsql.engines.rows import COUNT_IF
from cfsql.errors import SpecificationError, listing
from cfsql.nuisance import learners, scoring, training
from cfsql.nuisance.basis import variable_of
from cfsql.nuisance.models import Learner
from cfsql.prediction.encoding import Bound, Encoding, level_key
from cfsql.prediction.model import Model
from cfsql.prediction.provenance import is_trained_on, provenance
from cfsql.prediction.reading import require_seen
from cfsql.prediction.surfaces import Surface


class Stored(Score):
    """A column or an expression."""

    is_column = True

    def __init__(self, text: str) -> None:
        self.label, self.parts = text, [Part(text)]

    def add_needs(self, stack: Stack, needs: Needs, samples: Sequence[int]) -> None:
        needs.add(stack.catalog.number(self.label), samples)

    def node(self, question: Question) -> Node:
        return question.stack.catalog.number(self.label).node

    def is_single(self, stack: Stack) -> bool:
        return stack.catalog.number(self.label).is_single


def prediction(
    question: Question, encoding: Encoding, surface: Surface, name: str, where: Node = TRUE
) -> Node:
    """A fitted model's prediction for some of a question's rows."""
    rows, bound = question.cohort.rows, Bound(encoding, encoding.variables(question.stack.catalog))

    def tally(condition: Node, code: Node | None) -> dict[int, int]:
        found = rows.aggregate([(COUNT_IF, both(where, condition))], [code] if code else [])
        return {row[0] if code else 0: round(row[-1]) for row in found if row[-1]}

    require_seen(bound, surface, tally, name, "Pass `missing='drop'` to the study")
    inputs = surface.inputs(bound)
    if surface.scorer is None:
        return inputs[0]
    assert question.units
    question.notes.add(*learners.scoring_notes(question.cohort))
    with training.predicting(name):
        return question.units.attach(rows, inputs, surface.scorer, where)


class Fitted(Score):
    """A model of cfsql's."""

    def __init__(self, name: str, model: Model) -> None:
        if model.is_effect:
            raise SpecificationError(
                f"{name!r} is a model of an effect, and an outcome is needed to evaluate against. "
                "Fit and evaluate a model for each arm."
            )
        self.label, self._contents = name, model.contents
        self.parts = [
            Part(part.text, "plain" if coding.levels is None else "factor")
            for part, coding in model.contents.encoding.codings.items()
        ]
        self.is_attached = model.contents.surface.scorer is not None

    def add_needs(self, stack: Stack, needs: Needs, samples: Sequence[int]) -> None:
        for variable in self._contents.encoding.variables(stack.catalog).values():
            needs.add(variable, samples, covariate=True)

    def node(self, question: Question) -> Node:
        own, stack = self._contents, question.stack
        tested = provenance(stack, question.variables, question.setting.sources)
        if is_trained_on(own.provenance, tested, stack.test is not None):
            raise SpecificationError(
                f"{self.label!r} was trained on these rows, so it would look better than it is. "
                "Fit and evaluate it in one study with a `split=`, evaluate it on other data, or "
                "use `cross_validate`."
            )
        under, arms = own.labels["under"], [question.arm_text(arm) for arm in question.arms]
        if under is not None and question.stack.treatment and under not in arms:
            question.notes.warn(
                f"{self.label!r} predicts under {under!r}, and is evaluated under {listing(arms)}."
            )
        horizon = own.labels.get("horizon")
        if horizon and question.outcome.horizon and horizon not in question.horizons:
            question.notes.warn(
                f"{self.label!r} predicts the risk by {horizon:g}, and is evaluated by "
                f"{question.outcome.horizon:g}."
            )
        if own.is_binary != question.outcome.is_binary:
            question.notes.warn(
                f"{self.label!r} was fitted on `{own.outcome}`, which is another kind of outcome "
                f"than `{stack.outcome.text}`."
            )
        return prediction(question, own.encoding, own.surface, repr(self.label))


class Foreign(Score):
    """A scikit-learn estimator that the user has fitted."""

    is_attached = True

    def __init__(self, name: str, given: Any, names: Sequence[str]) -> None:
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        self.label = name
        self._estimator = estimator = given.estimator if isinstance(given, Learner) else given
        try:
            check_is_fitted(estimator)
        except (NotFittedError, TypeError):
            raise SpecificationError(
                f"{name!r} has not been fitted. Fit it on other rows, or pass it to `fit` as "
                "`learner=`."
            ) from None
        classes = list(getattr(estimator, "classes_", [0, 1]))
        keys = [
            str(level_key(getattr(own, "item", lambda own=own: own)())).lower() for own in classes
        ]
        if keys not in (["0", "1"], ["no", "yes"], ["n", "y"], ["false", "true"]):
            raise SpecificationError(
                f"{name!r} has the classes {listing(keys)}, so it is unclear which is the event. "
                "Fit it on 0 and 1, or evaluate a column of its predictions."
            )
        own = getattr(estimator, "feature_names_in_", None)
        texts = given.terms if isinstance(given, Learner) and given.terms is not None else own
        if texts is None:
            raise SpecificationError(
                f"{name!r} was fitted without column names. Say what it reads, in order, as in "
                "`cfsql.Learner(estimator, ['age', 'sbp'])`."
            )
        self.parts = [part for term in _columns(list(texts), names) for part in term.parts]
        self._names = None if own is None else list(own)

    def node(self, question: Question) -> Node:
        assert question.units
        estimator, stack = self._estimator, question.stack
        training.require_kind(estimator, self.label, question.outcome.is_binary, False)
        variables = [variable_of(stack, part) for part in self.parts]
        names = self._names or [variable.text for variable in variables]
        expected = getattr(estimator, "n_features_in_", len(variables))
        if expected != len(variables):
            raise SpecificationError(
                f"{self.label!r} reads {expected} features, and its terms give {len(variables)}."
            )
        levels = {
            name: [*variable.known_levels, None]
            for name, variable in zip(names, variables, strict=False)
            if isinstance(variable, Factor)
        }
        layout = scoring.Layout(names, levels, True, is_nameless=self._names is None)
        scorer = scoring.Scorer(layout, [estimator], False)
        question.notes.add(*learners.scoring_notes(question.cohort))
        with training.predicting(repr(self.label)):
            return question.units.attach(question.cohort.rows, [v.node for v in variables], scorer)


def _columns(texts: list[str], names: Sequence[str]) -> tuple[Term, ...]:
    """Each text is one feature, so a product stays whole."""
    parse_terms(texts, names, "evaluate")
    return tuple(Term(text, (Part(text),)) for text in texts)


def read_scores(specification: Specification, given: object) -> dict[str, Score]:
    if isinstance(given, Mapping):
        named = {str(name): own for name, own in given.items()}
    else:
        each = several("predictions", given)
        named = {
            own if isinstance(own, str) else f"model {at}" if each[1:] else "model": own
            for at, own in enumerate(each, start=1)
        }
    scores: dict[str, Score] = {}
    for name, own in named.items():
        if isinstance(own, str):
            scores[name] = Stored(own)
        elif isinstance(own, Model):
            scores[name] = Fitted(name, own)
        elif isinstance(own, Learner) or training.is_estimator(own):
            scores[name] = Foreign(name, own, specification.stack.catalog.names)
    if not named or len(scores) < len(named):
        raise SpecificationError(
            "Predictions are a column or SQL expression, a model from `fit`, a fitted "
            "scikit-learn estimator, or a dict of those by name."
        )
    return scores
