"""The values of a study file, as the objects that Python's arguments are.

A table whose one key is a class, such as `{ Cells = ["sex"] }`, is that class of that value.
"""

from collections.abc import Callable, Collection, Mapping
from importlib import import_module
from inspect import signature
from typing import Any

from cfsql.analyses.density import Density
from cfsql.analyses.policies import Strategy, Uptake
from cfsql.data.events import Event
from cfsql.data.means import Means
from cfsql.data.source import Source
from cfsql.errors import SpecificationError, suggestion
from cfsql.nuisance.models import BART, GLM, Bayes, Cells, Known, Learner

CLASSES: dict[str, Callable[..., object]] = {
    own.__name__: own
    for own in (
        BART,
        GLM,
        Bayes,
        Cells,
        Density,
        Event,
        Known,
        Learner,
        Means,
        Source,
        Strategy,
        Uptake,
    )
}
# The only scikit-learn estimators that a file can name. Their settings are plain values.
_LEARNERS = {
    **{
        f"{kind}{task}": "ensemble"
        for kind in ("RandomForest", "ExtraTrees", "HistGradientBoosting", "GradientBoosting")
        for task in ("Classifier", "Regressor")
    },
    **dict.fromkeys(["LogisticRegression", "LinearRegression", "Ridge", "Lasso"], "linear_model"),
}
# Their value may itself be a table, by level or by term.
_OF_TABLES = (Known, Means, Uptake)


def require_keys(given: Mapping[str, object], known: Collection[str], where: str) -> None:
    for key in (key for key in given if key not in known):
        hint = suggestion(key, known)
        if key in ("where", "columns", "encoding", "sheet"):
            hint = f'It belongs to a sample, as in data = {{ data = "file.csv", {key} = … }}.'
        raise SpecificationError(f"There is no key `{key}` in {where}. {hint}")


def require_given(given: Collection[str], make: Callable[..., object], where: str) -> None:
    for name, own in signature(make).parameters.items():
        is_needed = own.default is own.empty and own.kind is own.POSITIONAL_OR_KEYWORD
        if is_needed and name not in (*given, "self"):
            raise SpecificationError(f"{where[0].upper()}{where[1:]} needs the key `{name}`.")


def made(make: Callable[..., Any], value: object, name: str) -> Any:
    """From its first argument, or from a table of its arguments."""
    known = signature(make).parameters
    if not isinstance(value, dict) or (make in _OF_TABLES and not value.keys() & known.keys()):
        value = {next(iter(known)): value}
    require_keys(value, known, f"`{name}`")
    require_given(value, make, f"`{name}`")
    return make(**{key: own if key == "columns" else decoded(own) for key, own in value.items()})


def decoded(value: object, is_class: bool = False) -> Any:
    """With `is_class`, a table can only be a class."""
    if isinstance(value, list):
        return [decoded(own, is_class) for own in value]
    if not isinstance(value, dict):
        return value
    if is_class:
        require_keys(value, [*CLASSES, *_LEARNERS], "a table that stands for a class")
    if len(value) == 1:
        ((name, own),) = value.items()
        if name in CLASSES:
            return made(CLASSES[name], own, name)
        if name in _LEARNERS:
            if not isinstance(own, dict):
                raise SpecificationError(f"`{name}` takes a table of its settings, or {{}}.")
            return made(getattr(import_module(f"sklearn.{_LEARNERS[name]}"), name), own, name)
    return {key: decoded(own) for key, own in value.items()}
