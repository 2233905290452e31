"""`Means`: a target that is known only by its published means."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import polars as pl

from cfsql.builder.literals import literal
from cfsql.data.expressions import column
from cfsql.errors import SpecificationError, suggestion

# Published shares that add up to within this of 1 were rounded.
_ROUNDING = 0.02


@dataclass(frozen=True)
class Means:
    """As `target=`: the means of some terms. They are taken to be exact.

    Args:
        values: For each column or SQL expression, its mean; or, for a factor, a dict of shares by
            level. For example `{"age": 64.5, "age^2": 4370, "sex": {"female": 0.42}}`.
    """

    values: Mapping[str, float | Mapping[Any, float]]

    def terms(self) -> dict[str, dict[str, float]]:
        """For each name, the mean of each of its columns."""
        if not isinstance(self.values, Mapping) or not self.values:
            raise SpecificationError("`Means` takes a dict, such as {'age': 64.5}.")
        return {str(name): _columns(str(name), own) for name, own in self.values.items()}

    def frame(self) -> pl.DataFrame:
        """One row, whose columns are named by the expressions that the source computes."""
        return pl.DataFrame(
            {text: [mean] for own in self.terms().values() for text, mean in own.items()}
        )

    def covariates(self, given: Sequence[str] | None) -> list[str]:
        terms = self.terms()
        for name in [given] if isinstance(given, str) else given or ():
            if name not in terms:
                raise SpecificationError(
                    f"`Means` has no mean of `{name}`. {suggestion(name, terms)}"
                )
        wanted = terms if given is None else [given] if isinstance(given, str) else given
        return [text for name in wanted for text in terms[name]]


def _columns(name: str, given: object) -> dict[str, float]:
    means: Mapping[Any, Any] = given if isinstance(given, Mapping) else {None: given}
    for mean in means.values():
        if not isinstance(mean, Real) or not math.isfinite(mean):
            raise SpecificationError(f"The mean of `{name}` must be a number, and not {mean!r}.")
    if not isinstance(given, Mapping):
        return {name: float(means[None])}
    total = sum(means.values())
    if not means or min(means.values()) < 0 or total > 1 + _ROUNDING:
        raise SpecificationError(
            f"The shares of `{name}` must be from 0 to 1, and add up to 1 or less."
        )
    scale = total if total > 1 - _ROUNDING else 1
    subject = name if name.isidentifier() else column(name).sql("duckdb")
    return {
        f"{subject} = {literal(level).sql('duckdb')}": share / scale
        for level, share in means.items()
    }
