"""The peers' side of the timings. It runs in an environment of its own, and answers on stdout.

Each function takes a pandas frame, its design matrix and a solver's name, and gives one estimate.
"""

import contextlib
import json
import sys
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score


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


def causallib(data, x, solver):
    from causallib.estimation import AIPW, IPW, StratifiedStandardization

    outcome = StratifiedStandardization(logistic(solver), predict_proba=True)
    model = AIPW(outcome, IPW(logistic(solver)))
    model.fit(x, data.a, data.y)
    means = model.estimate_population_outcome(x, data.a, data.y)
    return means[1] - means[0]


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
        value = np.nan
        with contextlib.suppress(*[Exception] * bool(rows)):  # so few rows may hold no trial
            value = globals()[name](data, design(data, covariates), solver)
        print(json.dumps([time.perf_counter() - start, float(value)]), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    serve()
