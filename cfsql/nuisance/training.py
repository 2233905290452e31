"""Trains a copy of any scikit-learn estimator, on weighted rows and on chances."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cfsql.builder.nodes import Array
from cfsql.errors import ConvergenceError, DataError, SpecificationError
from cfsql.nuisance.scoring import Layout


def is_estimator(given: object) -> bool:
    return all(hasattr(given, name) for name in ("fit", "get_params"))


def _members(estimator: Any) -> Iterator[Any]:
    yield estimator
    yield from filter(is_estimator, estimator.get_params(deep=True).values())


def _choosers(estimator: Any) -> list[Any]:
    from sklearn.compose import ColumnTransformer

    return [member for member in _members(estimator) if isinstance(member, ColumnTransformer)]


def reads_names(estimator: Any) -> bool:
    """Whether it picks its columns itself, and so wants factors as they are in the data."""
    return bool(_choosers(estimator))


def drops_columns(estimator: Any) -> bool:
    return any(chooser.remainder == "drop" for chooser in _choosers(estimator))


def require_kind(estimator: Any, option: str, is_binary: bool, needs_chances: bool) -> None:
    from sklearn.base import is_classifier

    name = type(estimator).__name__
    if is_classifier(estimator) and not is_binary:
        raise SpecificationError(
            f"`{option}` is a classifier, {name}, and must predict a number. Use a regressor."
        )
    if (needs_chances or is_classifier(estimator)) and not hasattr(estimator, "predict_proba"):
        raise SpecificationError(
            f"`{option}` must give probabilities, and {name} has no `predict_proba`. Use a "
            "classifier that has one, such as CalibratedClassifierCV around it."
        )
    if not hasattr(estimator, "predict"):
        raise SpecificationError(f"`{option}` must predict, and {name} has no `predict`.")


def weight_argument(estimator: Any) -> str | None:
    """The argument of `fit` that takes weights, if there is one."""
    if hasattr(estimator, "steps"):
        name, last = estimator.steps[-1]
        inner = weight_argument(last)
        return inner and f"{name}__{inner}"
    parameters = inspect.signature(estimator.fit).parameters
    if "sample_weight" in parameters:
        return "sample_weight"
    passes_on = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    inner = getattr(estimator, "estimator", None) or getattr(estimator, "regressor", None)
    return weight_argument(inner) if passes_on and is_estimator(inner) else None


def _seeded(estimator: Any, seed: int) -> Any:
    from sklearn.base import clone

    copy = clone(estimator)
    parameters = copy.get_params(deep=True).items()
    unset = [name for name, value in parameters if name.endswith("random_state") and value is None]
    return copy.set_params(**dict.fromkeys(unset, seed % 2**32))


def train(
    estimator: Any, layout: Layout, x: Array, y: Array, weight: Array, seed: int, what: str
) -> Any:
    """`x` is features x rows. A classifier sees a chance as a weighted case and non-case."""
    from sklearn.dummy import DummyRegressor

    rng = np.random.default_rng(seed % 2**63)
    # The rows come sorted, and an estimator's own cross-validation would cut them in slices.
    rows = rng.permutation(np.flatnonzero(weight > 0))
    y, weight = y[rows], weight[rows]
    if not len(rows):
        raise ConvergenceError(f"There are no rows left to train {what} on. It needs more data.")
    if y.min() == y.max():
        return DummyRegressor().fit(x[:, rows].T, y)
    if hasattr(estimator, "predict_proba"):
        masses = np.outer(weight, [1, 0]) + np.outer(weight * y.clip(0, 1), [-1, 1])
        own, classes = np.nonzero(masses)
        rows, weight, y = rows[own], masses[own, classes], classes  # type: ignore[assignment]
    arguments = {}
    if np.ptp(weight) > 1e-12 * weight.max():
        if name := weight_argument(estimator):
            # Two rows that share one person's weight still count as one.
            arguments[name] = weight * (len(np.unique(rows)) / weight.sum())
        else:
            drawn = resampled(weight, rng)
            rows, y = rows[drawn], y[drawn]
    try:
        return _seeded(estimator, seed).fit(layout.frame(x[:, rows]), y, **arguments)
    except (ValueError, TypeError, KeyError) as error:
        raise ConvergenceError(
            f"{type(estimator).__name__} could not be trained as {what}: {_cause(error)}"
        ) from error


def resampled(weight: Array, rng: np.random.Generator) -> Any:
    """Rows in proportion to their weights: one from each of as many equal stretches."""
    steps = (np.arange(len(weight)) + rng.random(len(weight))) * weight.mean()
    return np.searchsorted(np.cumsum(weight), steps).clip(max=len(weight) - 1)


@contextmanager
def predicting(what: str) -> Iterator[None]:
    """Names the learner that refuses some rows."""
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"{what} cannot predict these rows: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
