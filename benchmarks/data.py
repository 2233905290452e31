"""Simulated data for the benchmarks."""

import numpy as np
import polars as pl
import pyarrow.parquet as pq

COVARIATES = [f"x{at}" for at in range(10)]
# 100 terms, of which the last is a factor of 50 levels.
WIDE = [*(f"x{at}" for at in range(99)), "site"]
_ROWS_AT_ONCE = 1_000_000


def expit(x):
    return 1 / (1 + np.exp(-x))


def cohort(rows, clinical=True, seed=0):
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


def registry(rows, wide=False, seed=0):
    """A cohort with all that any verb needs: three rows in ten are a trial's, and times."""
    rng = np.random.default_rng([seed, 1])
    table = cohort(rows, seed=seed).with_columns(
        s=(rng.random(rows) < 0.3).astype(int), time=rng.exponential(3, rows)
    )
    if not wide:
        return table
    others = pl.DataFrame(rng.normal(size=(rows, 89)), schema=WIDE[10:-1])
    return table.hstack(others).with_columns(
        site="site " + pl.Series(rng.integers(50, size=rows)).cast(str)
    )


def with_trial(target_rows):
    """A trial of 1,000 rows, above a target."""
    return cohort(target_rows + 1000).with_columns(s=(pl.int_range(pl.len()) < 1000).cast(int))


def write(path, rows, make=cohort, **options):
    """As Parquet, a part at a time, so that the table need not fit in memory."""
    with pq.ParquetWriter(path, make(1, **options).to_arrow().schema, compression="zstd") as file:
        for seed, start in enumerate(range(0, rows, _ROWS_AT_ONCE)):
            part = make(min(_ROWS_AT_ONCE, rows - start), seed=seed, **options)
            file.write_table(part.to_arrow(), row_group_size=2**18)
    return str(path)
