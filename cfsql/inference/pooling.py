"""Rubin's rule for posterior draws, under a design; and whether their chains agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cfsql.builder.nodes import Array
from cfsql.inference.estimates import Estimate
from cfsql.inference.intervals import Scale


class Pooled(NamedTuple):
    """An estimate, and three variances."""

    value: float
    total: float
    of_draws: float
    beside_draws: float


def _variance(values: Array) -> float:
    finite = values[np.isfinite(values)]
    return float(finite.var(ddof=1)) if len(finite) > 1 else 0.0


@np.errstate(all="ignore")
def pool(
    value: float, plain: Array, draws: Array, each: Sequence[Estimate], moved: float, scale: Scale
) -> Pooled:
    """A ratio is pooled on the log scale.

    Rubin's rule takes the draws as independent of the rows that are kept, and the posterior knows
    of no clusters. A sandwich shows by what factor that errs, and the rule is multiplied by it.

    Args:
        plain, draws: Without the noise of imputed outcomes, and as the rule has them.
        each: With one draw or another held fixed. The last is the first, with the models moving.
        moved: The variance that those models add, if rows are independent.
    """
    if not np.isfinite(value) or np.isnan(each[0].value):
        return Pooled(*[np.nan] * 4)
    values, errors = np.array([own[:2] for own in each[:-1]]).T
    if scale == "log":
        plain, draws, errors = value * np.log(plain), value * np.log(draws), errors * value / values
    independent = each[0].error ** 2 + moved
    factor = each[-1].error ** 2 / independent if independent > 0 else 1
    within = float(np.mean(errors[~np.isnan(values)] ** 2))
    between = _variance(draws)
    total = factor * (within + _variance(draws - plain) + (1 + 1 / len(draws)) * between)
    return Pooled(value, total, between, max(total - _variance(plain), within * min(factor, 1)))


def split_r_hat(values: Array, chains: int) -> float:
    length = len(values) // chains // 2
    by_chain = values[: len(values) // chains * chains].reshape(chains, -1)
    halves = by_chain[:, : 2 * length].reshape(-1, length)
    if not (within := halves.var(axis=1, ddof=1).mean()) > 0:
        return 1.0
    return float(np.sqrt(1 - 1 / length + halves.mean(axis=1).var(ddof=1) / within))
