"""Refitting replicates of a doubly robust Brier score, against a scikit-learn loop."""

import tracemalloc
from functools import partial

import numpy as np
from sklearn.linear_model import LogisticRegression

import cfsql
from benchmarks.data import COVARIATES, cohort
from benchmarks.timing import SOLVERS, in_turn, timed


def ours(data, replicates):
    with cfsql.Study(data, outcome="y", treatment="a", covariates=COVARIATES) as study:
        result = study.evaluate("g", under=0, metrics="mse", bootstrap=replicates)
    return result.to_polars()["std_error"].item()


def theirs(data, replicates, solver):
    a, y, g = (data[name].to_numpy() for name in "ayg")
    x = np.column_stack([data[COVARIATES], np.log(g / (1 - g))])
    rng, estimates = np.random.default_rng(0), []
    model = LogisticRegression(C=np.inf, solver=solver, max_iter=10_000)
    for _ in range(replicates):
        rows = rng.integers(len(y), size=len(y))
        own, untreated, seen, score = x[rows], a[rows] == 0, y[rows], g[rows]
        r = untreated / model.fit(own, untreated).predict_proba(own)[:, 1]
        mu = model.fit(own[untreated], seen[untreated]).predict_proba(own)[:, 1]
        mass = mu + r / r.mean() * (seen - mu)
        estimates.append(np.mean(mass * (1 - 2 * score) + score**2))
    return np.std(estimates, ddof=1)


def measure(rows, replicates):
    """The loop's seconds, cfsql's, and the peak megabytes of its arrays."""
    data = cohort(rows)
    tracemalloc.start()
    ours(data, replicates)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    solver = min(SOLVERS, key=lambda solver: timed(theirs, data, 10, solver)[0])
    sides = partial(timed, theirs, data, replicates, solver), partial(timed, ours, data, replicates)
    (other, _), (own, _) = in_turn(*sides, budget=15)
    return other, own, peak / 1e6
