"""How users describe a nuisance model, and that description once it has been checked."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from cfsql.data.terms import Term, parse_terms
from cfsql.errors import SpecificationError, require_choice
from cfsql.nuisance.training import is_estimator

FAMILIES = ("gaussian", "binomial")


@dataclass(frozen=True)
class GLM:
    """An unpenalised regression.

    Args:
        terms: By default, the study's covariates and whatever the question conditions on.
        family: "binomial" or "gaussian". By default, binomial unless the outcome is continuous.
    """

    terms: Sequence[str] | None = None
    family: str | None = None


@dataclass(frozen=True)
class Cells:
    """A saturated model: one mean for each combination of the terms' values.

    Args:
        terms: By default, the study's covariates and whatever the question conditions on.
    """

    terms: Sequence[str] | None = None


@dataclass(frozen=True)
class Known:
    """Values that need no fit.

    Args:
        value: A number, a column or an expression; or a dict of those, with one for each arm.
            As a treatment model, a single value is the chance of the study's `treated` level.
    """

    value: float | str | Mapping[object, float | str]


@dataclass(frozen=True)
class Learner:
    """A scikit-learn estimator or pipeline, with the terms that it reads.

    Args:
        estimator: It is copied, and never changed.
        terms: By default, the study's covariates and whatever the question conditions on.
    """

    estimator: Any
    terms: Sequence[str] | None = None


@dataclass(frozen=True, eq=False)
class Model:
    option: str
    given: GLM | Cells | Known | Learner
    terms: tuple[Term, ...]
    # Whether the terms were left to cfsql, which then adds what the question conditions on.
    is_default: bool

    @property
    def known_values(self) -> list[float | str]:
        if not isinstance(self.given, Known):
            return []
        value = self.given.value
        return list(value.values()) if isinstance(value, Mapping) else [value]

    @property
    def texts(self) -> list[str]:
        parts = [part.text for term in self.terms for part in term.parts]
        return parts + [value for value in self.known_values if isinstance(value, str)]


def read_model(
    option: str, given: object, covariates: tuple[Term, ...], names: Collection[str]
) -> Model:
    if given is None or isinstance(given, list | tuple | str):
        given = GLM(given)
    if isinstance(given, Known):
        model = Model(option, given, (), is_default=False)
        for value in model.known_values:
            _check_known(option, value)
        return model
    if is_estimator(given):
        given = Learner(given)
    if isinstance(given, Learner):
        given = Learner(
            copy_of(given.estimator, option.replace("predictors", "learner")), given.terms
        )
    if not isinstance(given, GLM | Cells | Learner):
        raise SpecificationError(
            f"`{option}` must be a list of terms, a scikit-learn estimator, `cfsql.GLM`, "
            f"`cfsql.Cells` or `cfsql.Known`, and not a {type(given).__name__}."
        )
    if isinstance(given, GLM) and given.family is not None:
        require_choice(
            "family",
            given.family,
            FAMILIES if option in ("outcome_model", "predictors") else ["binomial"],
        )
    terms = covariates if given.terms is None else parse_terms(given.terms, names, option)
    splines = [term.text for term in terms if any(part.form == "spline" for part in term.parts)]
    if isinstance(given, Cells) and splines:
        raise SpecificationError(f"`Cells` needs discrete terms, and `{splines[0]}` is a spline.")
    return Model(option, given, terms, is_default=given.terms is None)


def copy_of(estimator: object, option: str) -> Any:
    """An unfitted copy, which later changes to the user's object cannot reach."""
    if isinstance(estimator, type) or not is_estimator(estimator):
        raise SpecificationError(
            f"`{option}` needs a scikit-learn estimator, such as RandomForestClassifier(), and "
            f"not a {type(estimator).__name__}."
        )
    from sklearn.base import clone

    return clone(estimator)


def _check_known(option: str, value: object) -> None:
    if isinstance(value, str):
        return
    if not isinstance(value, Real) or not math.isfinite(value):
        raise SpecificationError(f"`Known` takes a number or a column, and not {value!r}.")
    if option != "outcome_model" and not 0 < float(value) <= 1:
        raise SpecificationError(f"`{option}` is a probability in (0, 1], and cannot be {value!r}.")
