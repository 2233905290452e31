"""Clocks, peak memory, and the peers' process."""

import json
import math
import multiprocessing
import select
import statistics
import subprocess
import time
import warnings
from functools import partial
from pathlib import Path

import duckdb

SOLVERS = ("lbfgs", "newton-cholesky")
_TRIAL_VALUES = 1_000_000


def timed(function, *arguments):
    """The seconds, and what the function gave."""
    start = time.perf_counter()
    found = function(*arguments)
    return time.perf_counter() - start, found


def in_turn(*sides, repeats=5, budget=20):
    """Each side's median seconds and last answer. A side gives both, as `timed` does.

    A first round warms the sides up, and counts only if it alone has spent the budget.
    """
    rounds = []
    while len(rounds) <= repeats and sum(run[0] for own in rounds for run in own) < budget:
        rounds.append([side() for side in sides])
    return [
        (statistics.median(seconds for seconds, _ in runs), runs[-1][1])
        for runs in zip(*rounds[1:] or rounds, strict=True)
    ]


def scan(path, columns):
    """The sum of each column, by DuckDB. No analysis can read less."""
    return duckdb.sql(scan_sql(f"'{path}'", columns)).fetchall()


def scan_sql(table, columns):
    sums = [f"max({name})" if name == "site" else f"sum({name})" for name in columns]
    return f"SELECT {', '.join(sums)} FROM {table}"


def peak_megabytes(process="self"):
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def _with_peak(function, arguments):
    warnings.simplefilter("ignore")
    return function(*arguments), peak_megabytes()


def apart(function, *arguments, limit=None):
    """What a function gives in a new process, and that process's peak megabytes."""
    with multiprocessing.get_context("spawn").Pool(1) as own:
        return own.apply_async(_with_peak, (function, arguments)).get(limit)


class Peers:
    """The functions of `peers.py`, in a process of their own."""

    def __init__(self, python, limit=None):
        """A peer that takes over `limit` seconds is stopped, and its time is infinite."""
        command = [python, str(Path(__file__).with_name("peers.py"))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._limit, self._start = limit, partial(subprocess.Popen, command, **pipes)
        self._process = self._start()

    def _ask(self, name, solver, path, covariates, rows=None):
        request = [name, path, covariates, solver, rows]
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], self._limit)[0]:
            self._process.kill()
            self.close()
            self._process = self._start()
            return math.inf, math.nan
        answer = json.loads(self._process.stdout.readline())
        time.sleep(0.2)  # for its BLAS threads to stop spinning
        return answer

    def fastest(self, names, path, covariates):
        """The name and solver that are quickest on some rows, once they are warm."""
        if names[1:]:
            tries = {name: (name, SOLVERS[1], path, covariates) for name in names}
            names = [min(names, key=lambda n: min(self._ask(*tries[n], 2000)[0] for _ in "12"))]
        self._ask(names[0], SOLVERS[1], path, covariates, 1000)
        each = [(names[0], solver) for solver in SOLVERS]
        rows = _TRIAL_VALUES // len(covariates)
        return min(each, key=lambda own: self._ask(*own, path, covariates, rows)[0])

    def side(self, name, solver, path, covariates):
        """For `in_turn`."""
        return partial(self._ask, name, solver, path, covariates)

    def close(self):
        self._process.communicate()


def table_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table_head(*names):
    table_row(*names)
    print("|---" * len(names) + "|")
