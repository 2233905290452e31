"""The options that the verbs share, checked."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypedDict

import numpy as np
from sqlglot import exp

from cfsql.builder.formulas import Formula
from cfsql.data import expressions
from cfsql.data.events import read_horizons
from cfsql.errors import SpecificationError, require_choice, suggestion, whole_number
from cfsql.inference.masses import ESTIMATORS
from cfsql.inference.targeting import TARGETED
from cfsql.inference.tilt import Function
from cfsql.results import COLUMNS

MOST_REPLICATES, MOST_TILTS = 100_000, 500
_MOST_COMPARED = 1_000  # so that a column given by mistake is refused quickly


class Options(TypedDict, total=False):
    """The keyword arguments of every verb.

    Attributes:
        estimator: "naive", "om", "ipw" or "dr" (the default), or a list of those. Means and effects
            also take "tmle", "wreg" and "bang_robins"; and, from posterior draws, "sate", "wvd",
            "we1", "we2", "pred" and "pencomp".
        setting: "transport" (the default with a trial), "observational" or "joint".
        population: "target" (the default), "all", "trial" or "treated".
        by: One or more columns or expressions, for an estimate in each subgroup.
        horizon: For an `Event`, one or more, in place of its own.
        normalize: Whether to scale the weights to add up to the target. True by default.
        trim: Cap the weights at this multiple of their mean.
        trim_quantile: Cap the weights at this quantile.
        common_support: Keep only the people whose covariates every arm of the source reaches.
        tilt: How far the unseen outcomes depart from the source's: a number, a grid of them, or a
            dict of those by arm.
        tilt_function: The q(y) of the tilt, in SQL over `y`. By default, `y` itself.
        bootstrap: A number of replicates, whose spread then gives the standard errors.
        interval: With `bootstrap`, "wald" (the default) or "percentile". With posterior draws,
            "rubin" (the default), "percentile" or "rubin_predictive".
        finite_population: For "pred": the source's people are part of the target's population.
        confidence: The level of the intervals. 0.95 by default.
    """

    estimator: str | Sequence[str]
    setting: str | None
    population: str | None
    by: str | Sequence[str] | None
    horizon: float | Sequence[float] | None
    normalize: bool
    trim: float | None
    trim_quantile: float | None
    common_support: bool
    tilt: float | Sequence[float] | Mapping[Any, float | Sequence[float]] | None
    tilt_function: str | None
    bootstrap: int | None
    interval: str | None
    finite_population: bool
    confidence: float


@dataclass(frozen=True)
class Choices:
    estimators: list[str]
    setting: str | None
    population: str | None
    by: list[str]
    horizons: list[float]
    normalize: bool
    trim: float | None
    trim_quantile: float | None
    common_support: bool
    tilt: list[float] | dict[object, list[float]] | None
    tilt_function: Function | None
    bootstrap: int
    interval: str | None
    finite_population: bool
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


def own_formula(text: object, names: tuple[str, ...], fault: str) -> Formula:
    """A user's arithmetic on some of these names."""
    if not isinstance(text, str):
        raise SpecificationError(fault)
    tree = expressions.spelled(text, names)
    is_text = any(found.is_string for found in tree.find_all(exp.Literal))
    if is_text or not set() < expressions.columns_of(text, names) <= set(names):
        raise SpecificationError(fault)
    tree = expressions.portable(tree, lambda found: (exp.column(found.name), None))
    if isinstance(tree, exp.Predicate | exp.Connector | exp.Not):
        tree = expressions.as_double(tree, "boolean")
    return Formula(expressions.as_double(tree, "number"))


def _flag(given: Mapping[str, Any], option: str, default: bool) -> bool:
    if not isinstance(value := given.get(option, default), bool | np.bool_):
        raise SpecificationError(f"`{option}` must be True or False, and not {value!r}.")
    return bool(value)


def read_options(given: Options, verb: str = "", refused: Collection[str] = ()) -> Choices:
    for name, value in given.items():
        if name in refused and value is not None:
            raise SpecificationError(f"`{name}` has no meaning for `{verb}`. Leave it out.")
    for name in given.keys() - Options.__annotations__.keys():
        raise SpecificationError(
            f"There is no option `{name}`. {suggestion(name, Options.__annotations__)}"
        )
    estimators = several("estimator", given.get("estimator", "dr"))
    for estimator in estimators:
        require_choice("estimator", estimator, ESTIMATORS)
    return Choices(
        estimators,
        given.get("setting"),
        given.get("population"),
        _by(given.get("by")),
        [] if given.get("horizon") is None else read_horizons(given["horizon"]),
        _flag(given, "normalize", True),
        *_trims(given.get("trim"), given.get("trim_quantile"), estimators),
        _flag(given, "common_support", False),
        *_tilts(given.get("tilt"), given.get("tilt_function"), estimators),
        *_bootstrap(given.get("bootstrap"), given.get("interval")),
        _flag(given, "finite_population", False),
        checked_number(
            "confidence", given.get("confidence", 0.95), "in (0, 1)", lambda x: 0 < x < 1
        ),
        "estimator" in given,
    )


def _tilts(given: object, function: object, estimators: list[str]) -> tuple[Any, Function | None]:
    if given is None:
        if function is not None:
            raise SpecificationError("`tilt_function` needs a `tilt`.")
        return None, None
    for estimator in set(estimators) - {"om", "ipw", "dr"}:
        raise SpecificationError(
            f"`tilt` goes with `om`, `ipw` and `dr`, and not with `{estimator}`."
        )
    grids = {
        level: [
            checked_number("tilt", eta, "that is finite", np.isfinite) + 0.0
            for eta in several("tilt", own)
        ]
        for level, own in (given.items() if isinstance(given, Mapping) else [(None, given)])
    }
    if not grids or math.prod(map(len, grids.values())) > MOST_TILTS:
        raise SpecificationError(
            f"`tilt` takes from 1 to {MOST_TILTS} values, or combinations of them."
        )
    fault = f"`tilt_function` must be SQL arithmetic on `y`, such as 'ln(y)', and not {function!r}."
    own = (
        None if function is None else Function(str(function), own_formula(function, ("y",), fault))
    )
    return grids if isinstance(given, Mapping) else grids[None], own


def _bootstrap(replicates: object, interval: str | None) -> tuple[int, str | None]:
    if interval is not None:
        require_choice("interval", interval, ("wald", "percentile", "rubin", "rubin_predictive"))
    if replicates is None:
        return 0, interval
    return whole_number("bootstrap", replicates, 2, MOST_REPLICATES), interval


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
    if (trim or quantile) and set(estimators) <= {"naive", "om", "sate", "pred", "pencomp"}:
        raise SpecificationError(f"`{option}` caps weights, which `{estimators[0]}` does not use.")
    for estimator in {"wvd", "we1", "we2"} & set(estimators) if trim or quantile else ():
        raise SpecificationError(f"`{option}` cannot cap the weights of `{estimator}`. Use `dr`.")
    if (trim or quantile) and "bang_robins" in estimators:
        raise SpecificationError(
            f"`{option}` caps weights, and `bang_robins` has them as a covariate. Use `tmle`."
        )
    return trim, quantile
