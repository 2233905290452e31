"""The peers' side of the timings. It runs in an environment of its own, and answers on stdout.

Each function takes a pandas frame, its design matrix and a solver's name, and gives one estimate,
or NaN if it has none to compare. Those not named for a library are plain scripts, with no interval.
"""

import contextlib
import json
import logging
import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy.optimize import newton
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.model_selection import KFold
from sklearn.preprocessing import SplineTransformer


def logistic(solver):
    return LogisticRegression(C=np.inf, solver=solver, max_iter=1000)


def chance(x, rows, response, solver):
    return logistic(solver).fit(x[rows], response[rows]).predict_proba(x)[:, 1]


def weights(data, x, solver):
    untreated = (data.a == 0).to_numpy()
    return untreated / chance(x.to_numpy(), slice(None), untreated, solver)


def masses(data, x, solver):
    y, r = data.y.to_numpy(), weights(data, x, solver)
    mu = chance(x.to_numpy(), r > 0, y, solver)
    return mu + r * (y - mu)


def mean(data, x, solver):
    return masses(data, x, solver).mean()


def brier(data, x, solver):
    g = data.g.to_numpy()
    return np.mean(masses(data, x, solver) * (1 - 2 * g) + g * g)


def auc(data, x, solver):
    r = weights(data, x, solver)
    return roc_auc_score(data.y[r > 0], data.g[r > 0], sample_weight=r[r > 0])


def carried_brier(data, x, solver):
    x, y, g = x.to_numpy(), data.y.to_numpy(), data.g.to_numpy()
    trial, untreated = (data.s == 1).to_numpy(), (data.a == 0).to_numpy()
    p, e = chance(x, slice(None), trial, solver), chance(x, trial, untreated, solver)
    expected = chance(x, trial & untreated, y, solver) * (1 - 2 * g) + g * g
    r = trial * untreated * (1 - p) / (p * e)
    return expected[~trial].mean() + np.average((y - g) ** 2 - expected, weights=r)


def effect(data, x, solver):
    x, y, a = x.to_numpy(), data.y.to_numpy(), (data.a == 1).to_numpy()
    e, treated, untreated = (
        chance(x, slice(None), a, solver),
        *(chance(x, rows, y, solver) for rows in (a, ~a)),
    )
    return np.mean(treated - untreated + np.where(a, (y - treated) / e, (untreated - y) / (1 - e)))


def tmle(data, x, solver):
    x, y, a = x.to_numpy(), data.y.to_numpy(), (data.a == 1).to_numpy()
    e, means = chance(x, slice(None), a, solver), []
    for rows, r in [(a, 1 / e), (~a, 1 / (1 - e))]:
        eta = logit(chance(x, rows, y, solver))
        own = r[rows], y[rows], eta[rows]
        shift = newton(lambda shift, r, y, eta: r @ (y - expit(eta + shift)), 0.0, args=own)
        means.append(expit(eta + shift).mean())
    return means[0] - means[1]


def tilts(data, x, solver):
    y, g, r = data.y.to_numpy(), data.g.to_numpy(), weights(data, x, solver)
    mu = chance(x.to_numpy(), r > 0, y, solver)
    for tilt in np.linspace(-1, 1, 21):
        scale = 1 + mu * np.expm1(tilt)
        tilted = mu * np.exp(tilt) / scale
        m1 = np.where(r > 0, y + (r - 1) * np.exp(tilt * y) / scale * (y - tilted), tilted)
        np.mean(m1 * (1 - 2 * g) + g * g)
    return np.nan


def balance(data, x, solver):
    x, a = x.to_numpy(), (data.a == 1).to_numpy()
    e, spreads = chance(x, slice(None), a, solver), [x[rows].var(axis=0) for rows in (a, ~a)]
    for r in (np.ones(len(x)), np.where(a, 1 / e, 1 / (1 - e))):
        treated, untreated = (r[rows] @ x[rows] / r[rows].sum() for rows in (a, ~a))
        (treated - untreated) / np.sqrt(np.mean(spreads, axis=0))
    return np.nan


def overlap(data, x, solver):
    e, a = chance(x.to_numpy(), slice(None), data.a.to_numpy(), solver), (data.a == 1).to_numpy()
    for rows, r in [(a, 1 / e[a]), (~a, 1 / (1 - e[~a]))]:
        np.histogram(e[rows], 40), r.sum() ** 2 / (r @ r), np.partition(r, -5)
        x[rows].agg(["min", "max"])
    return np.nan


def fit(data, x, solver):
    r = weights(data, x, solver)
    logistic(solver).fit(x.iloc[r > 0, :5], data.y[r > 0], r[r > 0])
    return np.nan


def cross_validate(data, x, solver):
    candidates, g = [x.columns[:5], x.columns[:10]], np.empty((2, len(x)))
    for seen, unseen in KFold(5, shuffle=True, random_state=0).split(x):
        own = data.iloc[seen]
        r = weights(own, x.iloc[seen], solver)
        for at, columns in enumerate(candidates):
            model = logistic(solver).fit(own[columns][r > 0], own.y[r > 0], r[r > 0])
            g[at, unseen] = model.predict_proba(x[columns].iloc[unseen])[:, 1]
    np.mean(masses(data, x, solver) * (1 - 2 * g) + g * g, axis=1)
    return np.nan


def calibration(data, x, solver):
    m1, r = masses(data, x, solver), weights(data, x, solver)
    data.assign(m1=m1).groupby(pd.qcut(data.g, 10))[["g", "m1"]].mean()
    link, y = logit(data.g.to_numpy())[r > 0, None], data.y[r > 0]
    for columns in (link, SplineTransformer(3, include_bias=False).fit_transform(link)):
        logistic(solver).fit(columns, y, r[r > 0])
    return np.nan


def roc(data, x, solver):
    r = weights(data, x, solver)
    false, true, _ = roc_curve(data.y[r > 0], data.g[r > 0], sample_weight=r[r > 0])
    return np.trapezoid(true, false)


def decision_curve(data, x, solver):
    m1, g = masses(data, x, solver), data.g.to_numpy()
    for cut in np.arange(1, 40) / 40:
        np.mean((g > cut) * (m1 - (1 - m1) * cut / (1 - cut)))
    return np.nan


def lifelines(data, x, solver):
    """Without its robust error, whose time grows with the square of the rows."""
    from lifelines import CoxPHFitter

    e = chance(x.to_numpy(), slice(None), data.a.to_numpy(), solver)
    own = data[["a"]].assign(time=data.time.clip(upper=2), y=data.y * (data.time <= 2))
    own["r"] = np.where(data.a == 1, 1 / e, 1 / (1 - e))
    return CoxPHFitter().fit(own, "time", "y", weights_col="r").hazard_ratios_["a"]


def delicatessen(data, x, solver):
    from delicatessen import MEstimator
    from delicatessen.estimating_equations import ee_aipw

    w, a = np.c_[np.ones(len(x)), (x - x.mean()) / x.std()], data.a.to_numpy()
    arms = [np.c_[w * arm, w * (1 - arm)] for arm in (a[:, None], 1, 0)]
    model = MEstimator(
        lambda theta: ee_aipw(theta, data.y.to_numpy(), a, w, *arms),
        [0, 0.5, 0.5, *[0] * 3 * w.shape[1]],
    )
    model.estimate()
    return model.theta[0]


def causallib(data, x, solver):
    from causallib.estimation import AIPW, IPW, StratifiedStandardization

    outcome = StratifiedStandardization(logistic(solver), predict_proba=True)
    model = AIPW(outcome, IPW(logistic(solver)))
    model.fit(x, data.a, data.y)
    means = model.estimate_population_outcome(x, data.a, data.y)
    return means[1] - means[0]


def benchmark(data, x, solver):
    x, y, a = x.to_numpy(), data.y.to_numpy(), (data.a == 1).to_numpy()
    trial = (data.s == 1).to_numpy()
    p = chance(x, slice(None), trial, solver)
    for sample, odds in [(trial, (1 - p) / p), (~trial, 1)]:
        e = chance(x, sample, a, solver)
        for rows, r in [(sample & a, odds / e), (sample & ~a, odds / (1 - e))]:
            mu = chance(x, rows, y, solver)
            mu[~trial].mean() + np.average((y - mu)[rows], weights=r[rows])
    return np.nan


def causallib_balance(data, x, solver):
    from causallib.estimation import IPW
    from causallib.metrics.weight_metrics import calculate_covariate_balance

    w = IPW(logistic(solver)).fit(x, data.a).compute_weights(x, data.a)
    calculate_covariate_balance(x, data.a, w)
    return np.nan


def doubleml(data, x, solver):
    from doubleml import DoubleMLData, DoubleMLIRM

    own = DoubleMLData(x.assign(y=data.y, a=data.a), "y", "a", list(x))
    return DoubleMLIRM(own, logistic(solver), logistic(solver)).fit().coef[0]


def zepid(data, x, solver):
    """It has one solver, statsmodels' own."""
    from zepid.causal.generalize import AIPSW

    terms, in_trial = " + ".join(x), data.s == 1
    own = x.assign(s=data.s, a=data.a.where(in_trial), y=data.y.where(in_trial))
    model = AIPSW(own, exposure="a", outcome="y", selection="s", generalize=False)
    model.sampling_model(terms, stabilized=False, print_results=False)
    model.treatment_model(terms, stabilized=False, print_results=False)
    model.outcome_model(f"a * ({terms})", print_results=False)
    model.fit()
    return model.risk_difference


def design(data, covariates):
    x = data[covariates]
    return pd.get_dummies(x, drop_first=True, dtype=float) if "site" in covariates else x


def serve():
    """With a number of `rows`, as in choosing a solver, the time is of those alone."""
    for request in sys.stdin:
        name, path, covariates, solver, rows = json.loads(request)
        start = time.perf_counter()
        data = pd.read_parquet(path)
        if rows:
            data = data.sample(min(rows, len(data)), random_state=0).reset_index(drop=True)
            start = time.perf_counter()
        try:
            with contextlib.redirect_stdout(sys.stderr):
                value = globals()[name](data, design(data, covariates), solver)
            seconds = time.perf_counter() - start
        except Exception:  # as where a few rows hold no trial, or too many columns
            seconds, value = np.inf, np.nan
        print(json.dumps([seconds, float(value)]), flush=True)


if __name__ == "__main__":
    warnings.showwarning = lambda *arguments: None  # some peers reset the filters
    logging.disable()
    serve()
