"""Simulated data for the benchmarks."""

import numpy as np
import polars as pl

COVARIATES = [f"x{at}" for at in range(10)]


def expit(x):
    return 1 / (1 + np.exp(-x))


def cohort(rows, clinical, seed=0):
    """Ten covariates, a treatment, a binary outcome, and a risk score that they do not span.

    Standard normal covariates are the best case for scikit-learn's default solver. `clinical` ones
    are correlated and in their own units, as in a registry.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 10))
    if clinical:
        x = 0.85 * x + 0.5 * rng.normal(size=(rows, 1))
        x[:, 7:] = x[:, 7:] > [0, 0.5, 1]
    a = rng.random(rows) < expit(x @ np.linspace(0.3, -0.2, 10))
    risk = x @ np.linspace(-0.2, 0.5, 10) - 1
    y = rng.random(rows) < expit(risk - 0.5 * a)
    g = expit(risk + 0.2 * rng.normal(size=rows))
    if clinical:
        x = x * [14, 22, 5, 40, 1.2, 18, 3, 1, 1, 1] + [63, 128, 27, 200, 4, 85, 13, 0, 0, 0]
    return pl.DataFrame(x, schema=COVARIATES).with_columns(a=a.astype(int), y=y.astype(int), g=g)
