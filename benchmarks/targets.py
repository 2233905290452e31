"""Times a censored outcome against a plain one, and strategies as their visits grow.

python -m benchmarks.follow_up_speed [--rows 1000000] [censoring] [strategies]
"""

import argparse
import statistics
import tempfile
import time

import numpy as np

import cfsql
from benchmarks import follow_up, lives

COVARIATES = [f"x{at}" for at in range(1, 11)]
VISITS = 6


def timed(path, ask, **roles):
    start = time.perf_counter()
    with cfsql.Study(path, treatment="a", **roles) as study:
        ask(study)
    return time.perf_counter() - start


def censoring(path, rows):
    """By `dr`, on 10 covariates. Every time is distinct, which is the costly case."""
    lives.censored(np.random.default_rng(0), rows, others=8).write_parquet(path)
    print("| Question | Censored, s | Plain, s | Ratio |\n|---|---|---|---|")
    for label, ask in {
        "An effect": lambda s: s.effect(1),
        "Brier score": lambda s: s.evaluate("g", 0, metrics="mse"),
        "Brier score and AUC": lambda s: s.evaluate("g", 0),
    }.items():
        outcomes = (follow_up.EVENT, "status = 1 AND time <= 2")
        runs = [
            [timed(path, ask, outcome=y, covariates=COVARIATES) for y in outcomes] for _ in range(6)
        ]
        own, plain = map(statistics.median, zip(*runs[1:], strict=True))
        print(f"| {label} | {own:.2f} | {plain:.2f} | {own / plain:.1f} |", flush=True)


def strategies(path, rows):
    """A dynamic strategy against a sustained one, by `dr`, over 6 visits with censoring."""
    _, never, dynamic = follow_up.STRATEGIES
    roles = {"id": "id", "visit": "visit", "covariates": ["z", "l"]}
    roles["outcome"] = cfsql.Event("time", "status", VISITS)
    print("| Visits | People | Seconds | For each million visits |\n|---|---|---|---|")
    for wanted in (rows, 3 * rows, 10 * rows):
        table = lives.visits(np.random.default_rng(0), people := int(wanted / 3.16), count=VISITS)
        table.write_parquet(path)
        took = statistics.median(
            timed(path, lambda s: s.effect(dynamic, never), **roles) for _ in range(3)
        )
        print(
            f"| {table.height:,} | {people:,} | {took:.1f} | {took / table.height * 1e6:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    studies = {own.__name__: own for own in (censoring, strategies)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.studies:
            print(studies[name].__doc__)
            studies[name](f"{folder}/data.parquet", arguments.rows)
