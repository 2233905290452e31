"""Newton's method for a regression, on whatever supplies its passes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cfsql.builder.nodes import Array
from cfsql.nuisance.moments import Moments, Passes

MOST_STEPS = 100
# A column is aliased if earlier ones explain all but this share of its sum of squares.
ALIASED = 1e-11
# The fit has converged when a step would remove no more than this share of the loss.
_TOLERANCE = 1e-13
# From a start this close, one more step leaves an error far below rounding in the estimates.
_CLOSE = 1e-9
_MOST_HALVINGS = 30
_MOST_LOG_ODDS = 36


@dataclass
class Solution:
    """In terms of the centred columns. Aliased columns have the coefficient 0."""

    coefficients: Array
    # Its product with its own transpose is the inverse of the information.
    root: Array
    # For each aliased column, the combination of columns that is 0 on every fitted row.
    aliases: dict[int, Array]
    # Under separation, the direction in which the coefficients would go on for ever.
    drift: Array | None
    spreads: Array
    is_perfect: bool
    converged: bool


def find_aliases(gram: Array) -> dict[int, Array]:
    """The columns that earlier ones explain, by a Cholesky factorisation that skips them."""
    size = len(gram)
    scale = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    unit = gram / np.outer(scale, scale)
    lower = np.zeros((size, size))
    dropped = []
    for at in range(size):
        rest = unit[at:, at] - lower[at:, :at] @ lower[at, :at]
        if rest[0] > ALIASED:
            lower[at:, at] = rest / np.sqrt(rest[0])
        else:
            dropped.append(at)
    if not dropped:
        return {}
    kept = np.delete(np.arange(size), dropped)
    combinations = np.zeros((size, len(dropped)))
    combinations[kept] = -np.linalg.solve(
        unit[np.ix_(kept, kept)], unit[np.ix_(kept, np.array(dropped))]
    )
    combinations[dropped, range(len(dropped))] = 1
    return {at: combinations[:, k] * scale[at] / scale for k, at in enumerate(dropped)}


def _inverse_root(information: Array, kept: NDArray[np.intp]) -> Array:
    """For the kept columns. Directions that rounding has emptied are left alone."""
    block = information[np.ix_(kept, kept)]
    scale = np.sqrt(np.maximum(np.diag(block), np.finfo(float).tiny))
    values, vectors = np.linalg.eigh(block / np.outer(scale, scale))
    usable = values > 1e-15 * values[-1]
    root = np.zeros((len(information), usable.sum()))
    root[kept] = vectors[:, usable] / np.sqrt(values[usable]) / scale[:, None]
    return root


def _intercept_only(passes: Passes) -> Array:
    start = np.zeros(len(passes.centre))
    start[0] = mean = passes.mean_response
    if passes.family == "poisson":
        start[0] = np.log(mean)
    if passes.family == "binomial":
        with np.errstate(divide="ignore"):
            odds = np.log(max(mean, 0)) - np.log(max(1 - mean, 0))
        start[0] = np.clip(odds, -_MOST_LOG_ODDS, _MOST_LOG_ODDS)
    return start


def _start(passes: Passes, pilot: Passes) -> Array:
    """A subsample's fit. Its ridge keeps a column that the subsample barely sees near 0."""
    coefficients = _intercept_only(passes)
    now = pilot(coefficients)
    squares = np.diag(now.information)
    ridge = np.where(squares > 0, 2e-4 * squares, 1.0)
    for _ in range(10):
        root = _inverse_root(now.information + np.diag(ridge), np.arange(len(ridge)))
        inverse = root @ root.T
        gradient = now.gradient - ridge * (coefficients - _intercept_only(passes))
        step = inverse @ gradient
        if step @ gradient < 1e-5 * now.loss:
            return _polish(passes, coefficients + step, inverse, _CLOSE / 4 * now.loss)
        coefficients, now = _descend(pilot, coefficients, now, step)
    return _intercept_only(passes)


def _polish(passes: Passes, start: Array, inverse: Array, tolerance: float) -> Array:
    """Cheap steps on the full gradient, with the subsample's curvature, while they gain fast."""
    best, gradient = start, passes.gradient(start)
    gain = gradient @ inverse @ gradient
    while gain > tolerance:
        step = -inverse @ gradient
        found = passes.gradient(best - step)
        change = found - gradient
        if not (found @ inverse @ found < gain / 4 and step @ change > 0):
            break
        turn = np.eye(len(step)) - np.outer(step, change) / (step @ change)
        inverse = turn @ inverse @ turn.T + np.outer(step, step) / (step @ change)  # BFGS
        best, gradient, previous = best - step, found, gain
        gain = gradient @ inverse @ gradient
        if gain * gain / previous < tolerance:  # one more step like the last will do
            return best + inverse @ gradient
    return best


def _descend(passes: Passes, start: Array, now: Moments, step: Array) -> tuple[Array, Moments]:
    """Take the step, or as much of it as does not raise the loss."""
    noise = 1e-10 * abs(now.loss) + 1e-14 * passes.total_weight * {
        "binomial": 1,
        "cox": 1,
        "poisson": passes.mean_response,
    }.get(passes.family, 0)
    for halvings in range(_MOST_HALVINGS):
        there = start + step / 2**halvings
        found = passes(there)
        if found.loss <= now.loss + noise:
            return there, found
    return start, now


def solve(passes: Passes) -> Solution:
    with passes.pilot() as pilot:
        coefficients = _start(passes, pilot) if pilot else _intercept_only(passes)
    now = first = passes(coefficients)
    size = len(coefficients)
    if not all(np.isfinite(part).all() for part in first):
        return Solution(coefficients, np.eye(size), {}, None, np.ones(size), False, False)
    aliases = find_aliases(first.information)
    for at, combination in aliases.items():
        coefficients = coefficients - coefficients[at] * combination
    kept = np.delete(np.arange(size), list(aliases))
    separates = passes.family in ("binomial", "cox")
    # A gaussian response that is constant but for rounding has no loss to measure against.
    floor = passes.total_weight * (1e-2 if separates else 1e-15 * passes.mean_response**2)
    if passes.family == "poisson":
        floor = 1e-8 * passes.total_weight * passes.mean_response
    tolerance = _TOLERANCE * max(abs(first.loss), floor)
    spreads = np.sqrt(np.diag(first.information) / first.information[0, 0])
    gain = np.inf
    for _ in range(MOST_STEPS):
        root = _inverse_root(now.information, kept)
        step = root @ (root.T @ now.gradient)
        previous, gain = gain, float(step @ now.gradient)
        # A step that is long, and yet gains nothing, moves only rows that are fitted as certain.
        drifts = separates and step @ first.information @ step > 1e3 * max(gain, 1e-3 * tolerance)
        is_close = (
            pilot and gain <= _CLOSE * first.loss and now is first and np.abs(step).max() < 1e-2
        )
        if converged := bool(gain <= tolerance or is_close):
            break
        # Under separation, each step gains about 1/e of the last. Stride on once little is left.
        if separates and 0.3 < gain / previous < 0.45 and gain < 1e-5 * first.loss:
            step *= min(np.log(gain / tolerance) + 1, 8)
        before = coefficients
        coefficients, now = _descend(passes, coefficients, now, step)
        if coefficients is before:
            break
    coefficients = coefficients + step
    coefficients[0] -= passes.shift
    return Solution(
        coefficients,
        root,
        aliases,
        step if drifts else None,
        spreads,
        is_perfect=bool(drifts and now.loss < 1e-9 * first.loss),
        converged=converged,
    )
