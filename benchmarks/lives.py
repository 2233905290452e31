"""Simulated follow-up, with informative censoring and with visits. Each world knows its truth."""

import numpy as np
import polars as pl

from benchmarks.data import expit

HORIZON = 2.0
VISITS = 3


def _lives(rng, x1, x2, a):
    """The time to the first of two competing events, and which it is.

    The risk of the first by the horizon is logistic. Those at high risk have it sooner.
    """
    size = len(x1)
    by_horizon = rng.random(size) < expit(-0.6 + 0.8 * x1 + 0.4 * x2 - 0.6 * a)
    competes = ~by_horizon & (rng.random(size) < expit(-1.7 + 0.3 * x2))
    early = HORIZON * rng.random(size) ** np.exp(0.2 * x1)
    time = np.where(by_horizon | competes, early, HORIZON + rng.exponential(4, size))
    return time, 1 + competes


def censored(rng, size, step=0.0, others=0):
    """Half are in a trial. Those at high risk are censored sooner. `step` ties the times."""
    x1, x2 = rng.normal(size=(2, size))
    s = rng.random(size) < expit(0.4 * x1)
    a = rng.random(size) < expit(~s * (0.5 * x1 - 0.3 * x2))
    time, status = _lives(rng, x1, x2, a)
    leaves = np.minimum(rng.exponential(size=size) / (0.2 * np.exp(0.6 * x1 + 0.3 * a)), 3)
    if step:
        time, leaves = np.ceil(time / step) * step, np.ceil(leaves / step) * step
    columns = {"s": s, "x1": x1, "x2": x2, "a": a, "g": expit(-0.6 + 0.8 * x1)}
    columns |= {"time": np.minimum(time, leaves), "status": np.where(time <= leaves, status, 0)}
    columns |= {f"x{at + 3}": rng.normal(size=size) for at in range(others)}
    return pl.DataFrame(columns).cast({"s": pl.Int64, "a": pl.Int64})


def uncensored(a, size=4_000_000):
    """The target of `censored`, had each been treated with the chance `a`."""
    rng = np.random.default_rng(1)
    x1, x2 = rng.normal(size=(2, size))
    time, status = _lives(rng, x1, x2, rng.random(size) < (a(x1) if callable(a) else a))
    y = (status == 1) & (time <= HORIZON)
    found = pl.DataFrame({"x1": x1, "g": expit(-0.6 + 0.8 * x1), "y": y.astype(float)})
    return found.filter(rng.random(size) > expit(0.4 * x1))


def visits(rng, size, rule=None, count=VISITS):
    """A row for each visit. A high `l` prompts treatment, which lowers the next `l` and the risk.

    `l` is binary, so a saturated model is right at every visit, and it also foretells censoring.
    A `rule` of this and the last `l`, and the last treatment, is followed by all, to the end.
    """
    z, frail = rng.integers(2, size=size), rng.normal(size=size)
    time, status = np.full(size, float(count)), np.zeros(size, int)
    high, a, rows = np.zeros(size, bool), np.zeros(size, bool), []
    for visit in range(count):
        before = high
        high = rng.random(size) < expit(-0.3 + 0.5 * z + frail + 0.8 * before - 1.2 * a)
        chance = expit(-1.0 + 1.4 * high - 0.3 * z + 1.4 * a)
        a = rule(high, before, a) if rule else rng.random(size) < chance
        ends = rng.exponential(size=size) / np.exp(-2.1 + 0.9 * high + 0.5 * frail - 0.6 * a)
        leaves = np.inf if rule else rng.exponential(size=size) / np.exp(-2.6 + 1.2 * high)
        here = time > visit
        columns = {"id": np.arange(size), "z": z, "l": high.astype(int), "a": a.astype(int)}
        rows.append(pl.DataFrame(columns).with_columns(visit=visit).filter(here))
        stops = here & (np.minimum(ends, leaves) < 1)
        time = np.where(stops, visit + np.minimum(ends, leaves), time)
        status = np.where(stops, ends < leaves, status)
    table = pl.concat(rows)
    person = table["id"].to_numpy()
    return table.with_columns(time=time[person], status=status[person], g=0.25 + 0.2 * z[person])
