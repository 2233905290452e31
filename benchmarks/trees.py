"""Times the standardizing of 1,000 BART draws over a registry, against stochtree's own prediction.

python -m benchmarks.trees [--rows 1500000]

Sampling is left out of both times. stochtree predicts a slice, and its time is scaled up.
"""

import argparse
import multiprocessing
import resource
from unittest import mock

import numpy as np

import cfsql
from benchmarks.data import COVARIATES, cohort
from benchmarks.resampling import timed
from cfsql.nuisance import bart

SLICE = 3000


def measure(rows, is_binary):
    trial, target = cohort(1000, clinical=True), cohort(rows, clinical=True, seed=1)[COVARIATES]
    if not is_binary:
        trial = trial.with_columns(y=4 * trial["g"] + trial["y"])
    roles = {"outcome": "y", "covariates": COVARIATES, "outcome_model": cfsql.BART()}
    sampled, sample = [], bart.sample

    def keep(*arguments):
        sampled.append(timed(sample, *arguments))
        return sampled[-1][1]

    def draws(own):
        with cfsql.Study(trial=trial, target=own, **roles) as study:
            return study.mean(estimator="om").draws["value"].to_numpy()

    with mock.patch.object(bart, "sample", keep):
        whole, _ = timed(draws, target)
    ((sampling, model),) = sampled
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    compiling, _ = timed(bart.compiled, model, 200, is_binary)
    scale = {"scale": "probability"} if is_binary else {}
    x = target[:SLICE].to_numpy(order="c")
    theirs, wanted = timed(lambda: model.predict(x, terms="y_hat", **scale).mean(axis=0))
    with mock.patch.object(bart, "sample", lambda *_: model):
        gap = np.abs(draws(target[:SLICE]) - wanted).max()
    ours, theirs = whole - sampling, theirs * rows / SLICE
    times = f"{ours:.1f} | {compiling:.1f} | {theirs:,.0f} | {theirs / ours:.0f}"
    return f"{times} | {gap:.0e} | {peak:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_500_000)
    rows = parser.parse_args().rows
    print(
        "| Outcome | cfsql, s | Of which compiling | stochtree, s | Ratio | Draws differ by | GB |"
    )
    print("|---|---|---|---|---|---|---|")
    for name in ("continuous", "binary"):
        with multiprocessing.get_context("spawn").Pool(1) as own:  # for a peak of its own
            print(f"| {name} | {own.apply(measure, (rows, name == 'binary'))} |", flush=True)


if __name__ == "__main__":
    main()
