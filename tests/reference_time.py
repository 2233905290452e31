"""A slow reference for censoring, strategies and hazard ratios. It shares no code with cfsql.

Every function takes the rows' multiplicities `k`, so that differences in them give the errors.
"""

import numpy as np

from tests.reference import regress


def cox(x, ends, at_risk, k):
    """The coefficients. `at_risk[i, j]` is how much of j is in the risk set of i."""
    beta = np.zeros(x.shape[1])
    for _ in range(50):
        shares = at_risk[ends] * k * np.exp(x @ beta)
        shares /= shares.sum(axis=1, keepdims=True)
        means = shares @ x
        information = (x.T * (k[ends] @ shares)) @ x - (means.T * k[ends]) @ means
        step = np.linalg.solve(information, k[ends] @ (x[ends] - means))
        beta += step
        if np.abs(step).max(initial=0) < 1e-12:
            return beta
    raise AssertionError("the reference did not converge")


def uncensoring(x, time, censored, stays, k):
    """1 / G just before each row's time, or 0 if it is censored. `x` has no intercept."""
    at_risk = (time > time[:, None]) + 0.5 * ((time == time[:, None]) & censored)
    risk, hazard = np.exp(x @ cox(x, censored, at_risk, k)), np.zeros(len(time))
    for u in np.unique(time[censored]):
        lost = censored & (time == u)
        here = (time > u) | lost
        mean_risk = np.average(risk, weights=k * (here - lost / 2))
        hazard[time > u] -= np.log1p(-k[lost].sum() / k[here].sum()) / mean_risk
    weight = np.exp(risk * hazard) * ~censored
    return weight * to_stayers(k * weight, k.sum(), stays)


def to_stayers(r, total, stays):
    """The factor, on the stayers alone, that makes some weights add up."""
    return np.where(stays, (total - r[~stays].sum()) / r[stays].sum(), 1)


def aalen_johansen(time, status, horizon):
    """The risk of status 1, from the definition."""
    risk, free = 0.0, 1.0
    for u in np.unique(time[time <= horizon]):
        at_risk = (time >= u).sum()
        risk += free * ((time == u) & (status == 1)).sum() / at_risk
        free *= 1 - ((time == u) & (status > 0)).sum() / at_risk
    return risk


def design(data, names):
    return np.column_stack([np.ones(len(data["a"])), *(data[name] for name in names)])


def transported(data, k, arm, horizon):
    """From the trial, under an arm: t, r, the weight of censoring, y and mu."""
    x, trial = design(data, ["x1", "x2"]), data["s"] == 1
    rows, time = trial & (data["a"] == arm), data["time"]
    censored = (data["status"] == 0) & (time < horizon)
    y = ((data["status"] == 1) & (time <= horizon)).astype(float)
    p = regress(x, trial * 1.0, k, np.full(len(k), True), True)
    e = regress(x, rows * 1.0, k, trial, True)
    seen = np.zeros(len(k))
    seen[rows] = uncensoring(
        x[rows, 1:], time[rows], censored[rows], time[rows] >= horizon, k[rows]
    )
    t, r = k * ~trial, k * rows * (1 - p) / p / e
    return t, r, seen, y, regress(x, y, k * seen, seen > 0, True)


def normalised(r, seen, total, stays):
    r = r * total / r.sum() * seen
    return r * to_stayers(r, total, stays)


def masses(t, r, y, mu):
    return {"ipw": (r * y, r), "om": (t * mu, t), "dr": (t * mu + r * (y - mu), t)}


def metrics(m1, total, g):
    m0 = total - m1
    wins = (g[:, None] > g) + 0.5 * (g[:, None] == g)
    own = m1 * m0
    return {
        "mean": m1.sum() / total.sum(),
        "mse": (m1 @ (1 - g) ** 2 + m0 @ g**2) / total.sum(),
        "auc": (m1 @ wins @ m0 - own.sum() / 2) / (m1.sum() * m0.sum() - own.sum()),
    }


def hazard_ratio(arm, weight, start, stop, ends):
    """From rows of follow-up, each at risk over (start, stop]."""
    at_risk = (start < stop[:, None]) & (stop >= stop[:, None])
    return np.exp(cox(arm[:, None] * 1.0, ends & (weight > 0), at_risk, weight)[0])


def strategy(data, k, rule, visits):
    """The mean by each estimator, and each visit's weights without censoring.

    `data` has a row for each person, with `l` and `a` as people x visits. Models read z and l.
    """
    time, size = data["time"], len(k)
    y = (data["status"] == 1) * 1.0
    came, r, plain, stages = np.full(size, True), k.copy(), k.copy(), []
    for at in range(visits):
        x = np.column_stack([np.ones(size), data["z"], data["l"][:, at]])
        took, before = data["a"][:, at], data["a"][:, at - 1] * bool(at)
        assigned = rule(data["l"][:, at], data["l"][:, at - 1] * bool(at), before)
        e = np.ones(size)
        for level in np.unique(before[came]):
            own = came & (before == level)
            e[own] = regress(x, took * 1.0, k, own, True)[own]
        follows = came & (took == assigned)
        goes_on = (time > at + 1) & (at + 1 < visits)
        censored = ~goes_on & (data["status"] == 0) & (time < visits)
        seen, stays = np.zeros(size), came & (goes_on | (time >= visits))
        seen[follows] = uncensoring(
            x[follows, 1:], time[follows], censored[follows], stays[follows], k[follows]
        )
        factor = follows / np.where(took, e, 1 - e + ~came)
        r, plain = (np.where(came, own * factor, own) for own in (r, plain))
        final = normalised(r, np.where(came, seen, 1), k.sum(), stays)
        stages.append((x, seen, goes_on, final, follows * plain * k.sum() / plain.sum()))
        r = np.where(came, r * seen, r)
        came = follows & goes_on
    later, correction = y, 0
    for x, seen, goes_on, r, _ in reversed(stages):
        response = np.where(goes_on, later, y)
        later = regress(x, response, k * seen, seen > 0, True)
        correction += (r * (seen > 0)) @ (response - later)
    found = {"ipw": stages[-1][3] @ y, "om": k @ later, "dr": k @ later + correction}
    return {name: value / k.sum() for name, value in found.items()}, [own[4] for own in stages]


def with_errors(estimates, samples, step=1e-5):
    """For each key of `estimates(k)`: its value, and the error of independent samples."""
    size = len(samples)
    values = estimates(np.ones(size))
    z = np.zeros((size, len(values)))
    for row, change in enumerate(step * np.eye(size)):
        up, down = (np.array(list(estimates(1 + own).values())) for own in (change, -change))
        z[row] = (up - down) / (2 * step)
    variance = sum((samples == s).sum() * z[samples == s].var(axis=0, ddof=1) for s in set(samples))
    return {key: pair for key, *pair in zip(values, values.values(), variance**0.5, strict=True)}
