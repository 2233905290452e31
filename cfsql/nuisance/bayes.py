"""Bayesian linear and logistic regression."""

from typing import Any

import numpy as np

from cfsql.builder.nodes import Array
from cfsql.engines.threads import in_parallel
from cfsql.errors import DataError, count
from cfsql.nuisance.newton import find_aliases
from cfsql.nuisance.posteriors import ALL, Posterior, batches

# Of the normal priors on the log odds: for the intercept, and for a column's standard deviation.
_PRIOR_SDS = (10.0, 2.5)
# With so many of the rarer class for each coefficient, the posterior is as good as normal.
_NORMAL_FROM = 100
# With fewer than this in all, it is so skewed that draws need many more moves.
_SKEWED_BELOW = 5
_MOVES, _LEAPS, _STEP = 6, 3, 0.45
_VALUES_AT_ONCE = 2**20


class BayesianRegression(Posterior):
    """A linear model has the usual flat prior, and exact draws. A logistic one has weak priors."""

    def __init__(
        self, x: Array, y: Array, f: Array, is_binary: bool, draws: int, seed: int, what: str
    ) -> None:
        self.size, rng = draws, np.random.default_rng(seed)
        centre = np.average(x, axis=1, weights=f)
        spread = np.sqrt(np.average((x - centre[:, None]) ** 2, axis=1, weights=f))
        spread[spread <= 1e-12 * np.abs(centre)] = np.inf
        z = np.vstack([np.ones(len(y)), (x - centre[:, None]) / spread[:, None]])
        kept = np.delete(np.arange(len(z)), list(find_aliases((z * f) @ z.T)))
        found = np.zeros((draws, len(z)))
        if is_binary:
            found[:, kept] = _logistic(z[kept], y, f, draws, rng)
        else:
            if (freedom := f.sum() - len(kept)) < 3:
                raise DataError(f"With {count(f.sum(), 'row')}, {what} has too many terms.")
            root = np.linalg.inv(np.linalg.cholesky((z[kept] * f) @ z[kept].T))
            mode = root.T @ root @ (z[kept] @ (f * y))
            self.variances = f @ (y - mode @ z[kept]) ** 2 / rng.chisquare(freedom, draws)
            normal = _balanced_normals(rng, draws, len(kept))
            found[:, kept] = mode + np.sqrt(self.variances)[:, None] * (normal @ root)
        self._slopes = found[:, 1:] / spread
        self._intercepts = found[:, 0] - self._slopes @ centre

    def means(self, x: Array, draws: Any = ALL) -> Array:
        eta = self._intercepts[draws, None] + self._slopes[draws] @ x
        return _expit(eta) if self.variances is None else eta

    def sums(self, x: Array, weights: Array) -> Array:
        if self.variances is None:
            return super().sums(x, weights)
        return np.outer(self._intercepts, weights.sum(axis=1)) + self._slopes @ (x @ weights.T)


def _expit(eta: Array) -> Array:
    found: Array = np.negative(eta).clip(-36, 36)
    np.exp(found, out=found)
    return np.reciprocal(np.add(found, 1, out=found), out=found)


def _balanced_normals(rng: np.random.Generator, draws: int, columns: int) -> Array:
    """Each draw has its opposite among the others, which steadies the posterior mean."""
    half = rng.normal(size=((draws + 1) // 2, columns))
    return rng.permutation(np.vstack([half, -half])[:draws])


def _logistic(z: Array, y: Array, f: Array, draws: int, rng: np.random.Generator) -> Array:
    """Each draw starts from the normal approximation, and takes a few Hamiltonian moves."""
    from sklearn.linear_model import LogisticRegression

    scales = np.r_[_PRIOR_SDS[0], np.full(len(z) - 1, _PRIOR_SDS[1])]
    x = z * scales[:, None]
    # Two rows of zeros change nothing, and let it fit a response that has one class.
    solver = LogisticRegression(solver="newton-cholesky", fit_intercept=False, tol=1e-10)
    mode = solver.fit(np.r_[x.T, np.zeros((2, len(x)))], np.r_[y, 0, 1], np.r_[f, 1, 1]).coef_[0]
    risks = _expit(mode @ x)
    root = np.linalg.inv(np.linalg.cholesky((x * f * risks * (1 - risks)) @ x.T + np.eye(len(x))))
    places = _balanced_normals(rng, draws, len(x))

    weighted = (x * f).T

    def energy(place: Array, has_value: bool = True) -> tuple[Any, Array]:
        """Minus the log posterior, and its gradient."""
        beta = mode + place @ root
        eta = (beta @ x).clip(-36, 36)
        odds = 1 + np.exp(eta)
        value = has_value and np.log(odds) @ f - eta @ (f * y) + (beta * beta).sum(axis=1) / 2
        return value, ((1 - y - 1 / odds) @ weighted + beta) @ root.T

    if (rarer := min(f @ y, f @ (1 - y))) < _NORMAL_FROM * len(x):
        moves = _MOVES * (1 if rarer >= _SKEWED_BELOW else 8)
        each = batches(draws, max(_VALUES_AT_ONCE // len(y), 1))
        work = list(zip(each, [rng, *rng.spawn(len(each) - 1)], strict=True))
        moved = in_parallel(lambda own: _moved(places[own[0]], energy, moves, own[1]), work)
        places = np.vstack(list(moved))
    found: Array = (mode + places @ root) * scales
    return found


def _moved(places: Array, energy: Any, moves: int, rng: np.random.Generator) -> Array:
    (least,), _ = energy(0 * places[:1])
    value, gradient = energy(places)
    # A start that is far up a steep side would never leave it.
    while (steep := value - least > (places**2).sum(axis=1) / 2 + 3).any():
        places[steep] *= 0.7
        value[steep], gradient[steep] = energy(places[steep])
    for _ in range(moves):
        step = _STEP * rng.uniform(0.5, 1.5, (len(places), 1)) * min(1, 2 / places.shape[1] ** 0.25)
        start = speed = rng.normal(size=places.shape)
        there, slope = places, gradient
        for leap in range(1, _LEAPS + 1):
            speed = speed - step / 2 * slope
            there = there + step * speed
            new, slope = energy(there, leap == _LEAPS)
            speed = speed - step / 2 * slope
        rise = new - value + ((speed**2).sum(axis=1) - (start**2).sum(axis=1)) / 2
        taken = rng.exponential(size=len(places)) > rise
        places[taken], value[taken], gradient[taken] = there[taken], new[taken], slope[taken]
    return places
