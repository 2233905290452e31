"""Simulated populations whose truth is known. The tests draw on them too."""

from functools import cache

import numpy as np
import polars as pl

from benchmarks.data import expit

RIGHT = ["x1", "x2", "x1 * x1"]
WRONG = ["x1", "x2"]


def _mean(x1, x2, a, binary):
    eta = -0.6 + 0.6 * x1 + 0.5 * x2 + 0.45 * x1**2 - a * (0.5 + 0.3 * x2)
    return expit(eta) if binary else 2 * eta


def score(x1, x2, binary):
    """The prediction under evaluation. It lacks the square."""
    eta = -0.2 + 0.5 * x1 + 0.4 * x2
    return expit(eta) if binary else 2 * eta


def _covariates(rng, n):
    x1, x2 = rng.uniform(-1.7, 1.7, n), rng.normal(size=n)
    return x1, x2, rng.random(n) < expit(0.4 + 0.3 * x1 - 0.3 * x2 - 0.4 * x1**2)


def stacked(rng, n, binary, treated=True):
    """A trial beside an observational sample with confounding. Overlap is fair."""
    x1, x2, s = _covariates(rng, n)
    a = rng.random(n) < np.where(s, 0.5, expit(-0.4 + 0.3 * x1 + 0.3 * x2 + 0.4 * x1**2)) * treated
    mean = _mean(x1, x2, a, binary)
    y = (rng.random(n) < mean).astype(float) if binary else mean + rng.normal(size=n)
    columns = {"x1": x1, "x2": x2, "s": s, "a": a.astype(int), "y": y, "g": score(x1, x2, binary)}
    return pl.DataFrame(columns)


def performance(mean, g, binary):
    """The metrics of predictions g, where the outcome has this mean and, if continuous, noise 1."""
    if not binary:
        return {"mean": mean.mean(), "mse": ((mean - g) ** 2).mean() + 1}
    ordered = mean[np.argsort(g)]
    auc = ordered @ np.cumsum(1 - ordered) / (mean.sum() * (1 - mean).sum())
    return {"mean": mean.mean(), "mse": (mean * (1 - 2 * g) + g * g).mean(), "auc": auc}


@cache
def truth(binary, draws=8_000_000):
    """In the target of `stacked`: the metrics under arm 0, and the effect."""
    x1, x2, s = _covariates(np.random.default_rng(0), draws)
    x1, x2 = x1[~s], x2[~s]
    untreated, treated = (_mean(x1, x2, a, binary) for a in (0, 1))
    found = performance(untreated, score(x1, x2, binary), binary)
    return found | {"difference": (treated - untreated).mean()}


def boyer(rng, n):
    """Experiment 2 of Boyer, Dahabreh and Steingrimsson. `risk` is the truth under arm 0."""
    x1, x2, x3 = rng.normal([0.2, 0, 0.5], np.sqrt(0.2), (n, 3)).T
    a = rng.random(n) < expit(0.5 - 2 * x1 + 3 * x1**2 + 2 * x2 - x3)
    eta = 0.2 + 3 * x1 - 2 * x1**2 + 2 * x2 + x3
    y = rng.random(n) < expit(eta - 2 * a)
    return pl.DataFrame({"x1": x1, "x2": x2, "x3": x3, "a": a, "y": y, "risk": expit(eta)})


def shifted(rng, trial_rows, target_rows, shift):
    """A trial, and a target whose two covariates are higher by `shift`. The effect there is
    1 + shift / 2, and the mean under arm 0 is 1.5 shift."""
    x = rng.normal(size=(trial_rows, 2))
    a = rng.integers(2, size=trial_rows)
    y = x @ [1, 0.5] + a * (1 + 0.5 * x[:, 0]) + rng.normal(size=trial_rows)
    trial = pl.DataFrame(x, schema=WRONG).with_columns(a=a, y=y)
    return trial, pl.DataFrame(rng.normal(shift, size=(target_rows, 2)), schema=WRONG)


def survey(rng, clusters=60, size=25):
    """A stratified cluster sample of `shifted`'s target at shift 0.3, with unequal weights."""
    stratum = np.repeat(np.arange(clusters) % 2, size)
    x = rng.normal(0, 0.4, (clusters, 2)).repeat(size, 0) + rng.normal(0, 0.9, (clusters * size, 2))
    # The second stratum is three quarters of the population, and has half of the clusters.
    x += np.where(stratum, 0.4, 0.0)[:, None]
    design = {"stratum": stratum, "site": np.arange(clusters).repeat(size), "w": 50 + 100 * stratum}
    return pl.DataFrame(x, schema=WRONG).with_columns(**design)
