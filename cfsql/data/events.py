"""`Event`: an outcome that takes time, and that follow-up may not last long enough to see."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data.catalog import Catalog
from cfsql.data.expressions import as_double, fill, finite
from cfsql.data.samples import Input
from cfsql.data.variables import UNKNOWN, Variable
from cfsql.errors import SpecificationError

MOST_HORIZONS = 100
COMPETING = 2

_STATUS = f"""CASE WHEN :status IS NULL THEN NULL WHEN :status = 1 THEN 1
                   WHEN :competes = 1 THEN :competing
                   WHEN :status = 0 AND COALESCE(:competes, 0) = 0 THEN 0 ELSE {UNKNOWN} END"""

# Gives a text over the columns of each input that has an outcome.
Written = Callable[[str], Mapping[Input, Tree]]


def read_horizons(given: Any) -> list[float]:
    is_many = isinstance(given, Collection) and not isinstance(given, str | Mapping)
    values: list[Any] = list(given) if is_many else [given]
    if not 0 < len(values) <= MOST_HORIZONS:
        raise SpecificationError(f"`horizon` takes from 1 to {MOST_HORIZONS} times.")
    for value in values:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if not is_number or not 0 < float(value) < math.inf:
            raise SpecificationError(f"`horizon` must be a time above 0, and not {value!r}.")
    return sorted({float(value) for value in values})


@dataclass(frozen=True)
class Event:
    """Whether an event happens by a horizon.

    Args:
        time: From the start of follow-up to the event, a competing event or censoring.
        status: 1 (or true, or yes) for the event, and 0 if censored.
        horizon: On the scale of `time`. Several give a curve. `hazard_ratio` needs none.
        competing: The code or codes in `status` of an event that rules this one out; or else a
            column or condition that marks it. The risk is then the cumulative incidence.
        composite: Count the competing event as the event.
    """

    time: str
    status: str
    horizon: float | Sequence[float] | None = None
    competing: int | Sequence[int] | str | None = None
    composite: bool = False

    def __post_init__(self) -> None:
        if self.horizon is not None:
            read_horizons(self.horizon)
        if not isinstance(self.composite, bool) or (self.composite and self.competing is None):
            raise SpecificationError("`composite` is True or False, and needs a `competing` event.")
        for code in self._codes:
            if not isinstance(code, Integral) or code in (0, 1):
                raise SpecificationError(
                    f"`competing` cannot be {code!r}. Give its code in `status`, such as 2, as 0 "
                    "is censored and 1 is the event; or give a column or condition that marks it."
                )

    @property
    def _codes(self) -> list[Any]:
        given = self.competing
        if given is None or isinstance(given, str):
            return []
        return list(given) if isinstance(given, Collection) else [given]

    @property
    def texts(self) -> list[str]:
        return [self.status, self.time] + (
            [self.competing] if isinstance(self.competing, str) else []
        )

    def status_variable(self, catalog: Catalog, written: Written) -> Variable:
        """0 if censored, 1 for the event, 2 for a competing one, and -1 for an unknown code."""

        def flags(text: str) -> dict[Input, Tree]:
            found = catalog.numbers(text, "y", written(text), yes_or_no=True)
            return {one: finite(tree) for one, tree in found.trees.items()}

        statuses, codes = flags(self.status), [exp.convert(int(c)) for c in self._codes]
        if isinstance(self.competing, str):
            marks = flags(self.competing)
        else:
            marks = {
                one: as_double(exp.paren(tree).isin(*codes), "boolean") if codes else exp.convert(0)
                for one, tree in statuses.items()
            }
        competing = exp.convert(1 if self.composite else COMPETING)
        trees = {
            one: as_double(
                fill(_STATUS, status=tree, competes=marks[one], competing=competing), "integer"
            )
            for one, tree in statuses.items()
            if one in marks
        }
        return Variable(self.status, "y", "number", trees)
