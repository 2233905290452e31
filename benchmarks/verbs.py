"""Times the verbs from a Parquet file to the answer, beside one doubly robust Brier score.

python -m benchmarks.verbs [--rows 1000000] [verb ...]
"""

import argparse
import statistics
import tempfile
import time

import numpy as np

import cfsql
from benchmarks.data import COVARIATES, cohort

FEW = COVARIATES[:5]
VERBS = {
    "tilts": (
        "21 tilts of it",
        lambda s: s.evaluate("g", 0, metrics="mse", tilt=np.linspace(-1, 1, 21)),
    ),
    "balance": ("`balance`", lambda s: s.balance()),
    "overlap": ("`overlap`", lambda s: s.overlap()),
    "check": ("`check`", lambda s: s.check()),
    "fit": ("`fit`, on 5 predictors", lambda s: s.fit(FEW, 0)),
    "tmle": ("An effect by `tmle`", lambda s: s.effect(1, estimator="tmle")),
    "calibration": ("`calibration`", lambda s: s.calibration("g", 0)),
    "roc": ("`roc`", lambda s: s.roc("g", 0)),
    "decision": ("`decision_curve`", lambda s: s.decision_curve("g", 0)),
    "folds": (
        "`cross_validate`, of 2 models",
        lambda s: s.cross_validate({"a": FEW, "b": COVARIATES}, 0),
    ),
}


def brier(study):
    return study.evaluate("g", 0, metrics="mse")


def timed(path, ask):
    start = time.perf_counter()
    with cfsql.Study(path, outcome="y", treatment="a", covariates=COVARIATES) as study:
        ask(study)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("verbs", nargs="*", default=list(VERBS), help=", ".join(VERBS))
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print("| Verb | Seconds | One Brier score, s | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        cohort(arguments.rows, clinical=True).write_parquet(path := f"{folder}/cohort.parquet")
        for label, ask in map(VERBS.get, arguments.verbs):
            runs = [(timed(path, ask), timed(path, brier)) for _ in range(arguments.repeats + 1)]
            own, other = map(statistics.median, zip(*runs[1:], strict=True))
            print(f"| {label} | {own:.3f} | {other:.3f} | {own / other:.1f} |", flush=True)


if __name__ == "__main__":
    main()
