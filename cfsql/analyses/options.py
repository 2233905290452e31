"""The options that the verbs share, checked."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypedDict

import numpy as np

from cfsql.errors import SpecificationError, require_choice, suggestion
from cfsql.inference.masses import ESTIMATORS
from cfsql.inference.targeting import TARGETED
from cfsql.results import COLUMNS

MOST_REPLICATES = 100_000
_MOST_COMPARED = 1_000  # so that a column given by mistake is refused quickly


class Options(TypedDict, total=False):
    """The keyword arguments of every verb.

    Attributes:
        estimator: "naive", "om", "ipw" or "dr" (the default), or a list of those. Means and effects
            also take "tmle", "wreg" and "bang_robins".
        setting: "transport" (the default with a trial), "observational" or "joint".
        population: "target" (the default), "all", "trial" or "treated".
        by: One or more columns or expressions, for an estimate in each subgroup.
        normalize: Whether to scale the weights to add up to the target. True by default.
        trim: Cap the weights at this multiple of their mean.
        trim_quantile: Cap the weights at this quantile.
        bootstrap: A number of replicates, whose spread then gives the standard errors.
        interval: With `bootstrap`, "wald" (the default) or "percentile".
        confidence: The level of the intervals. 0.95 by default.
    """

    estimator: str | Sequence[str]
    setting: str | None
    population: str | None
    by: str | Sequence[str] | None
    normalize: bool
    trim: float | None
    trim_quantile: float | None
    bootstrap: int | None
    interval: str | None
    confidence: float


@dataclass(frozen=True)
class Choices:
    estimators: list[str]
    setting: str | None
    population: str | None
    by: list[str]
    normalize: bool
    trim: float | None
    trim_quantile: float | None
    bootstrap: int
    interval: str
    confidence: float
    names_estimator: bool

    def of_fit(self, estimator: str, by: list[str], is_shared: bool = False) -> "Choices":
        """The options of one fit. `is_shared` says that they also serve something else."""
        if not is_shared:
            _trims(self.trim, self.trim_quantile, [estimator])
        return replace(self, estimators=[estimator], by=by)

    def refuse_targeted(self, verb: str) -> None:
        for estimator in filter(TARGETED.__contains__, self.estimators):
            raise SpecificationError(
                f"`{estimator}` targets a mean, so it serves `mean` and `effect`, and not "
                f"`{verb}`. Use `dr`."
            )


def several(option: str, value: object) -> list[Any]:
    """One value or many, as a list without repeats."""
    if isinstance(value, str | Mapping) or not isinstance(value, Collection):
        return [value]
    if len(value) == 0:
        raise SpecificationError(f"`{option}` is empty. Give one value or more.")
    found: list[Any] = []
    for item in value:
        if isinstance(item, Collection) and not isinstance(item, str | Mapping):
            raise SpecificationError(
                f"`{option}` takes names or values, and not arrays. Put those in the data."
            )
        if item not in found[:_MOST_COMPARED]:
            found.append(item)
    return found


def checked_number(
    option: str, value: object, wanted: str, holds: Callable[[float], bool]
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not holds(float(value)):
        raise SpecificationError(f"`{option}` must be a number {wanted}, and not {value!r}.")
    return float(value)


def read_options(given: Options) -> Choices:
    for name in given.keys() - Options.__annotations__.keys():
        raise SpecificationError(
            f"There is no option `{name}`. {suggestion(name, Options.__annotations__)}"
        )
    estimators = several("estimator", given.get("estimator", "dr"))
    for estimator in estimators:
        require_choice("estimator", estimator, ESTIMATORS)
    normalize = given.get("normalize", True)
    if not isinstance(normalize, bool | np.bool_):
        raise SpecificationError(f"`normalize` must be True or False, and not {normalize!r}.")
    return Choices(
        estimators,
        given.get("setting"),
        given.get("population"),
        _by(given.get("by")),
        bool(normalize),
        *_trims(given.get("trim"), given.get("trim_quantile"), estimators),
        *_bootstrap(given.get("bootstrap"), given.get("interval")),
        checked_number(
            "confidence", given.get("confidence", 0.95), "in (0, 1)", lambda x: 0 < x < 1
        ),
        "estimator" in given,
    )


def whole_number(option: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise SpecificationError(
            f"`{option}` must be a whole number from {least} to {most:,}, and not {value!r}."
        )
    return int(value)


def _bootstrap(replicates: object, interval: str | None) -> tuple[int, str]:
    if interval is not None:
        require_choice("interval", interval, ("wald", "percentile"))
    if replicates is not None:
        return whole_number("bootstrap", replicates, 2, MOST_REPLICATES), interval or "wald"
    if interval == "percentile":
        raise SpecificationError(
            "`interval='percentile'` needs replicates, as in `bootstrap=1000`."
        )
    return 0, "wald"


def _by(given: object) -> list[str]:
    by = (
        []
        if given is None or (isinstance(given, list | tuple) and not given)
        else several("by", given)
    )
    for name in by:
        if name in COLUMNS:
            raise SpecificationError(
                f"`by` cannot be `{name}`, which results use as a column. Write `({name})`, or "
                "rename it with `Source(columns=)`."
            )
    return by


def _trims(
    trim: float | None, quantile: float | None, estimators: list[str]
) -> tuple[float | None, float | None]:
    if trim is not None and quantile is not None:
        raise SpecificationError("Give `trim` or `trim_quantile`, and not both.")
    if trim is not None:
        wanted = "above 1, as it is a multiple of the mean weight"
        trim = checked_number("trim", trim, wanted, lambda x: 1 < x < np.inf)
    if quantile is not None:
        quantile = checked_number("trim_quantile", quantile, "in [0.5, 1)", lambda x: 0.5 <= x < 1)
    option = "trim" if trim else "trim_quantile"
    if (trim or quantile) and set(estimators) <= {"naive", "om"}:
        raise SpecificationError(f"`{option}` caps weights, which `naive` and `om` do not use.")
    if (trim or quantile) and "bang_robins" in estimators:
        raise SpecificationError(
            f"`{option}` caps weights, and `bang_robins` has them as a covariate. Use `tmle`."
        )
    return trim, quantile
