"""The peers' side of `speed.py`. It runs in an environment of its own, and answers on stdout."""

import json
import sys
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

COVARIATES = [f"x{at}" for at in range(10)]


def logistic(solver):
    return LogisticRegression(C=np.inf, solver=solver, max_iter=1000)


def brier(path, solver):
    data = pd.read_parquet(path)
    x, untreated = data[COVARIATES].to_numpy(), (data.a == 0).to_numpy()
    y, g = data.y.to_numpy(), data.g.to_numpy()
    e = logistic(solver).fit(x, untreated).predict_proba(x)[:, 1]
    mu = logistic(solver).fit(x[untreated], y[untreated]).predict_proba(x)[:, 1]
    expected = mu * (1 - 2 * g) + g * g
    return np.mean(expected + untreated / e * ((y - g) ** 2 - expected))


def auc(path, solver):
    data = pd.read_parquet(path)
    x, untreated = data[COVARIATES].to_numpy(), (data.a == 0).to_numpy()
    y, g = data.y.to_numpy(), data.g.to_numpy()
    e = logistic(solver).fit(x, untreated).predict_proba(x)[:, 1]
    return roc_auc_score(y[untreated], g[untreated], sample_weight=1 / e[untreated])


def causallib(path, solver):
    from causallib.estimation import AIPW, IPW, StratifiedStandardization

    data = pd.read_parquet(path)
    outcome = StratifiedStandardization(logistic(solver), predict_proba=True)
    model = AIPW(outcome, IPW(logistic(solver)))
    model.fit(data[COVARIATES], data.a, data.y)
    means = model.estimate_population_outcome(data[COVARIATES], data.a, data.y)
    return means[1] - means[0]


def doubleml(path, solver):
    from doubleml import DoubleMLData, DoubleMLIRM

    data = DoubleMLData(pd.read_parquet(path), "y", "a", COVARIATES)
    return DoubleMLIRM(data, logistic(solver), logistic(solver)).fit().coef[0]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for request in sys.stdin:
        name, path, solver = json.loads(request)
        start = time.perf_counter()
        value = globals()[name](path, solver)
        print(json.dumps([time.perf_counter() - start, float(value)]), flush=True)
