"""Simulated populations whose truth is known. The tests draw on them too."""

from functools import cache

import numpy as np
import polars as pl

from benchmarks.data import expit

RIGHT = ["x1", "x2", "x1 * x1"]
WRONG = ["x1", "x2"]
NONLINEAR_EFFECT = (2 / np.pi) ** 0.5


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


def boyer_first(rng, n):
    """Experiment 1 of Boyer, Dahabreh and Steingrimsson. `untreated` is the outcome under arm 0."""
    x = rng.uniform(0, 10, n)
    a = (rng.random(n) < expit(-1.5 + 0.3 * x)).astype(int)
    untreated = 1 + x + 0.5 * x**2 + rng.normal(size=n)
    return pl.DataFrame({"x": x, "a": a, "y": untreated - 3 * a, "untreated": untreated})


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


def _patients(rng, n, trial):
    x1, male = rng.uniform(-1.5, 1.5, n), rng.random(n) < np.where(trial, 0.6, 0.45)
    return x1, male.astype(int), 0.4 * x1 + 0.4 * trial + rng.normal(size=n)


def risk(x1, male, x2, a, binary):
    eta = -0.7 + 0.5 * x1 + 0.4 * male + 0.8 * x2 - a * (0.6 + 0.3 * x1)
    return expit(eta) if binary else 2 * eta


def clinic(rng, n, binary):
    """A trial and an observational sample. `x2` confounds and shifts, and is not a predictor."""
    s = rng.random(n) < 0.5
    x1, male, x2 = _patients(rng, n, s)
    a = rng.random(n) < np.where(s, 0.5, expit(-0.3 + 0.2 * x1 + 0.6 * x2))
    mean = risk(x1, male, x2, a, binary)
    y = (rng.random(n) < mean).astype(float) if binary else mean + rng.normal(size=n)
    return pl.DataFrame({"x1": x1, "male": male, "x2": x2, "s": s, "a": a.astype(int), "y": y})


def clinic_risk(x1, male, a, binary):
    """The target's mean outcome given the two predictors, by quadrature over `x2`."""
    noise, weights = np.polynomial.hermite_e.hermegauss(40)
    x1, male = (np.asarray(own)[:, None] for own in (x1, male))
    return risk(x1, male, 0.4 * x1 + noise, a, binary) @ weights / weights.sum()


def nonlinear(rng, n, s=None):
    """Main effects miss both the outcome and the treatment. With `s`, it is a randomised trial,
    whose `x1` is less spread. Outside the trial, the effect is `NONLINEAR_EFFECT`."""
    x1, x2, x3 = rng.normal(size=(3, n))
    x1 = 0.85 * x1 if s else x1
    bend = np.abs(x1) - 0.8 + 0.7 * np.sin(2 * x2)
    a = (rng.random(n) < (0.5 if s else expit(0.8 * bend.clip(-2, 2)))).astype(int)
    y = 1.5 * bend + 0.5 * x3 + a * np.abs(x1) + rng.normal(size=n)
    return pl.DataFrame({"x1": x1, "x2": x2, "x3": x3, "a": a, "y": y})
