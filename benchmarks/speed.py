"""Times cfsql against its peers, from a Parquet file to the answer, and prints a table.

    python -m venv .venv-peers && .venv-peers/bin/pip install causallib doubleml pyarrow
    python -m benchmarks.speed --peers .venv-peers/bin/python

Runs alternate between the two sides. Each peer gets the faster of two scikit-learn solvers.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import cfsql
from benchmarks.data import COVARIATES, cohort

SOLVERS = ("lbfgs", "newton-cholesky")
TASKS = {
    "brier": ("Brier score, against a scikit-learn script", "mse"),
    "auc": ("AUC, against that script's weighted `roc_auc_score`", "auc"),
    "causallib": ("Effect, against causallib's AIPW", "difference"),
    "doubleml": ("Effect, against DoubleML's IRM", "difference"),
}


def ours(path, metric):
    start = time.perf_counter()
    with cfsql.Study(path, outcome="y", treatment="a", covariates=COVARIATES) as study:
        if metric == "difference":
            result = study.effect(1, versus=0)
        else:
            result = study.evaluate("g", under=0, metrics=metric)
    return time.perf_counter() - start, result.to_polars().filter(metric=metric)["estimate"].item()


def theirs(peer, *request):
    print(json.dumps(request), file=peer.stdin, flush=True)
    answer = json.loads(peer.stdout.readline())
    time.sleep(0.2)  # for its BLAS threads to stop spinning
    return answer


def compare(peer, task, path, repeats):
    label, metric = TASKS[task]
    theirs(peer, task, path, SOLVERS[1])
    solver = min(SOLVERS, key=lambda solver: theirs(peer, task, path, solver)[0])
    ours(path, metric)
    runs = [(ours(path, metric), theirs(peer, task, path, solver)) for _ in range(repeats)]
    own, other = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
    gap = abs(runs[0][0][1] - runs[0][1][1])
    return f"{label} | {own:.3f} | {other:.3f} ({solver}) | {other / own:.1f} | {gap:.0e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    command = [arguments.peers, str(Path(__file__).with_name("peers.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    print("| Covariates | Task | cfsql, s | Peer, s | Ratio | Estimates differ by |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, **pipes) as peer:
        for kind in ("standard normal", "clinical"):
            path = f"{folder}/{kind}.parquet"
            cohort(arguments.rows, clinical=kind == "clinical").write_parquet(path)
            for task in arguments.tasks:
                repeats = min(arguments.repeats, 3) if task == "doubleml" else arguments.repeats
                print(f"| {kind} | {compare(peer, task, path, repeats)} |", flush=True)


if __name__ == "__main__":
    main()
