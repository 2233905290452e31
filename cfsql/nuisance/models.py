"""How users describe a nuisance model, and that description once it has been checked."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from cfsql.data.history import History, first_terms
from cfsql.data.terms import Term
from cfsql.errors import SpecificationError, require_choice, whole_number
from cfsql.nuisance.training import is_estimator

FAMILIES = ("gaussian", "binomial")
_SAMPLER_LIMITS = {
    "draws": (10, 20_000),
    "burn_in": (0, 100_000),
    "chains": (1, 64),
    "trees": (1, 2_000),
}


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
class Bayes(GLM):
    """Bayesian linear or logistic regression.

    Args:
        terms, family: As for `GLM`.
        draws: From the posterior.
    """

    draws: int = 1000


@dataclass(frozen=True)
class BART:
    """Bayesian additive regression trees, with a probit link for a binary response.

    Args:
        terms: By default, the study's covariates and whatever the question conditions on.
        draws: Kept from all the chains together.
        burn_in: The iterations that each chain discards.
    """

    terms: Sequence[str] | None = None
    _: KW_ONLY
    draws: int = 1000
    burn_in: int = 250
    chains: int = 4
    trees: int = 200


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
    given: GLM | Cells | Known | Learner | BART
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
    def draws(self) -> int:
        """From its posterior, or 0 if it has none. BART's chains are of equal length."""
        given = self.given
        if isinstance(given, BART):
            return -(-given.draws // given.chains) * given.chains
        return given.draws if isinstance(given, Bayes) else 0

    @property
    def texts(self) -> list[str]:
        parts = [part.text for term in self.terms for part in term.parts]
        return parts + [value for value in self.known_values if isinstance(value, str)]


def read_model(
    option: str,
    given: object,
    covariates: tuple[Term, ...],
    names: Collection[str],
    history: History | None = None,
) -> Model:
    """With visits, its terms are those of the first."""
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
    if not isinstance(given, GLM | Cells | Learner | BART):
        raise SpecificationError(
            f"`{option}` must be a list of terms, a scikit-learn estimator, `cfsql.GLM`, "
            f"`Cells`, `Known`, `Bayes` or `BART`, and not a {type(given).__name__}."
        )
    if isinstance(given, GLM) and given.family is not None:
        require_choice(
            "family",
            given.family,
            FAMILIES if option in ("outcome_model", "predictors") else ["binomial"],
        )
    for name, (least, most) in _SAMPLER_LIMITS.items():
        if isinstance(given, Bayes | BART) and hasattr(given, name):
            whole_number(name, getattr(given, name), least, most)
    if isinstance(given, BART) and given.draws < 10 * given.chains:
        raise SpecificationError("BART needs 10 `draws` or more for each of its `chains`.")
    terms = covariates if given.terms is None else first_terms(given.terms, names, option, history)
    splines = [term.text for term in terms if any(part.form == "spline" for part in term.parts)]
    if isinstance(given, Cells) and splines:
        raise SpecificationError(f"`Cells` needs discrete terms, and `{splines[0]}` is a spline.")
    return Model(option, given, terms, is_default=given.terms is None)


def given_terms(given: object) -> list[str]:
    """Those that a user's model names, before it is checked."""
    terms = given.terms if isinstance(given, GLM | Cells | Learner | BART) else given
    terms = [terms] if isinstance(terms, str) else terms
    return [t for t in terms if isinstance(t, str)] if isinstance(terms, list | tuple) else []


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
