"""Times 1,000 refitting replicates of a doubly robust Brier score against a scikit-learn loop.

python -m benchmarks.resampling [--rows 10000] [--replicates 1000]
"""

import argparse
import statistics
import time
import tracemalloc

import numpy as np
from sklearn.linear_model import LogisticRegression

import cfsql
from benchmarks.data import COVARIATES, cohort
from benchmarks.speed import SOLVERS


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


def timed(function, *arguments):
    start = time.perf_counter()
    found = function(*arguments)
    return time.perf_counter() - start, found


def peak_megabytes(data, replicates):
    tracemalloc.start()
    ours(data, replicates)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--replicates", type=int, default=1000)
    rows, replicates = vars(parser.parse_args()).values()
    print("| Covariates | cfsql, s | Loop, s | Ratio | Errors' ratio | MB | MB, 5 times as many |")
    print("|---|---|---|---|---|---|---|")
    for kind in ("standard normal", "clinical"):
        data = cohort(rows, clinical=kind == "clinical")
        memory = [peak_megabytes(data, times) for times in (replicates, 5 * replicates)]
        solver = min(SOLVERS, key=lambda solver: timed(theirs, data, 10, solver)[0])
        runs = [
            (timed(ours, data, replicates), timed(theirs, data, replicates, solver))
            for _ in range(3)
        ]
        own, other = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
        times = f"{own:.2f} | {other:.2f} ({solver}) | {other / own:.1f}"
        errors = runs[0][0][1] / runs[0][1][1]
        print(
            f"| {kind} | {times} | {errors:.2f} | {memory[0]:.0f} | {memory[1]:.0f} |", flush=True
        )


if __name__ == "__main__":
    main()
