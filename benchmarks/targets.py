"""Each speed goal as a ratio, measured in one run.

A function yields a `Ratio` for each of its goals. The two sides of a ratio run in turn.
"""

import operator
import subprocess
import sys
from contextlib import closing
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cfsql
from benchmarks import data, follow_up, lives, resampling, tasks, trees
from benchmarks.data import COVARIATES
from benchmarks.tasks import CARRIED, TASKS
from benchmarks.timing import Peers, apart, in_turn, scan, table_head, table_row, timed

MILLION = 1_000_000
_READ = [*COVARIATES, "a", "y", "g"]
_HOLDS = {"≥": operator.ge, "≤": operator.le}


class Ratio(NamedTuple):
    label: str
    top: float
    bottom: float
    sign: str
    goal: float
    note: str = ""


class Bench:
    def __init__(self, folder, peers):
        self.folder, self.peers = Path(folder), peers
        self.cohort = cache(self._cohort)

    def _cohort(self, rows, clinical=True):
        return data.write(self.folder / f"{rows}-{clinical}.parquet", rows, clinical=clinical)

    def against(self, name, task, path):
        """The peer's seconds, cfsql's, and how far their estimates lie apart."""
        with closing(Peers(self.peers)) as peers:
            theirs = peers.side(*peers.fastest([name], path, COVARIATES), path, COVARIATES)
            (top, their), (bottom, our) = in_turn(theirs, asking(task, path), repeats=7)
        return top, bottom, f"estimates differ by {abs(their - our):.0e}"


def asking(task, path, **options):
    return partial(timed, tasks.answer, task, path, COVARIATES, options)


def seconds(*sides, **options):
    return [own for own, _ in in_turn(*sides, **options)]


def peers(bench):
    auc = TASKS["auc"]._replace(arguments=TASKS["auc"].arguments | {"metrics": "auc"})
    for label, name, task, clinical, goal in [
        ("A scikit-learn script / Brier score", "brier", TASKS["brier"], True, 2),
        ("The same, on standard normal covariates", "brier", TASKS["brier"], False, 2),
        ("That script's weighted `roc_auc_score` / AUC", "auc", auc, True, 1),
        ("causallib's AIPW / effect", "causallib", TASKS["effect"], True, 3),
        ("DoubleML's IRM / effect", "doubleml", TASKS["effect"], True, 10),
    ]:
        top, bottom, note = bench.against(name, task, bench.cohort(MILLION, clinical))
        yield Ratio(label, top, bottom, "≥", goal, note)


def small(bench):
    theirs, ours, note = bench.against("brier", TASKS["brier"], bench.cohort(1000))
    yield Ratio("Brier score / the script, at 1,000 rows", ours, theirs, "≤", 5, note)


def imports(bench):
    sides = [
        partial(timed, subprocess.check_call, [sys.executable, "-c", f"import {names}"])
        for names in ("cfsql", "cfsql; cfsql.Study", "duckdb, polars, sqlglot")
    ]
    bare, whole, theirs = seconds(*sides, repeats=9)
    note = f"names load at first use; with `Study`, {whole / theirs:.1f}"
    yield Ratio("`import cfsql` / duckdb, polars and sqlglot", bare, theirs, "≤", 1.5, note)


def transport(bench):
    data.with_trial(1_500_000).write_parquet(path := str(bench.folder / "carried.parquet"))
    top, bottom, note = bench.against("zepid", CARRIED, path)
    yield Ratio("zEpid's AIPSW / effect, from 1,000 rows to 1.5M", top, bottom, "≥", 10, note)


def scans(bench):
    for rows in (MILLION, 10 * MILLION):
        path = bench.cohort(rows)
        sides = [asking(TASKS["brier"], path), asking(TASKS["auc"], path)]
        brier, both, bare = seconds(*sides, partial(timed, scan, path, _READ))
        yield Ratio(f"Brier score / a bare scan, at {rows // MILLION}M rows", brier, bare, "≤", 4)
        yield Ratio("The same, with the AUC", both, bare, "≤", 8)


def diagnostics(bench):
    sides = [asking(TASKS[name], bench.cohort(MILLION)) for name in ("tilts", "balance", "brier")]
    tilts, balance, brier = seconds(*sides)
    yield Ratio("21 tilts / one Brier score", tilts, brier, "≤", 4)
    yield Ratio("`balance` / one Brier score", balance, brier, "≤", 1)


def bootstrap(bench):
    theirs, ours, megabytes = resampling.measure(10_000, 1000)
    note = f"arrays peak at {megabytes:.0f} MB"
    yield Ratio("A scikit-learn loop / 1,000 replicates of 10,000 rows", theirs, ours, "≥", 5, note)


def bart(bench):
    for label, is_binary, goal in [
        ("stochtree / 1,000 BART draws over 1.5M rows", False, 50),
        ("The same, for a binary outcome", True, 15),
    ]:
        (theirs, ours, gap, peak), _ = apart(trees.measure, 1_500_000, is_binary)
        yield Ratio(label, theirs, ours, "≥", goal, f"draws differ by {gap:.0e}")
        yield Ratio("The process's peak there, in GB / 2", peak / 1000, 2, "≤", 1)


def censoring(bench):
    """Every time is distinct, which is the costly case."""
    path = bench.folder / "censored.parquet"
    lives.censored(np.random.default_rng(0), MILLION, others=8).write_parquet(path)
    covariates = [f"x{at}" for at in range(1, 11)]
    for label, name in [
        ("A censored effect / a plain one", "effect"),
        ("The same, for Brier", "brier"),
    ]:
        sides = [
            partial(
                timed, tasks.answer, TASKS[name]._replace(roles={"outcome": y}), path, covariates
            )
            for y in (follow_up.EVENT, "status = 1 AND time <= 2")
        ]
        yield Ratio(label, *seconds(*sides), "≤", 4)


def strategies(bench):
    """A dynamic strategy against a sustained one, over 6 visits with censoring."""
    _, never, dynamic = follow_up.STRATEGIES
    roles = {"id": "id", "visit": "visit", "outcome": cfsql.Event("time", "status", 6)}
    task = tasks.Task("effect", {"under": dynamic, "versus": never}, roles=roles)
    found = []
    for visits in (10 * MILLION, MILLION):
        table = lives.visits(np.random.default_rng(0), int(visits / 3.16), count=6)
        table.write_parquet(path := bench.folder / "visits.parquet")
        found += seconds(partial(timed, tasks.answer, task, path, ["z", "l"]), budget=10)
    yield Ratio("A strategy's effect at 10M visits / at 1M", *found, "≤", 15)


def memory(bench):
    (large, peak), (little, _) = (
        apart(asking(TASKS["auc"], bench.cohort(rows), memory_limit="2GB"))
        for rows in (50 * MILLION, 5 * MILLION)
    )
    label = 'Brier and AUC at 50M rows / at 5M, under `memory_limit="2GB"`'
    yield Ratio(label, large[0], little[0], "≤", 15)
    yield Ratio("The process's peak there, in GB / the limit", peak / 1000, 2, "≤", 1.5)


NEED_PEERS = {own.__name__: own for own in (peers, transport, small)}
GOALS = NEED_PEERS | {
    own.__name__: own
    for own in (imports, scans, diagnostics, bootstrap, bart, censoring, strategies, memory)
}


def run(folder, chosen):
    """Gives whether every goal was met."""
    bench, verdicts = Bench(folder, chosen.peers), []
    table_head("Ratio of", "Seconds", "Ratio", "Goal", "Note")
    for name in chosen.goals:
        for label, top, bottom, sign, goal, note in GOALS[name](bench):
            verdicts.append(_HOLDS[sign](top / bottom, goal))
            ratio = f"{top / bottom:.1f}" + ("" if verdicts[-1] else ", **missed**")
            table_row(label, f"{top:.3g} / {bottom:.3g}", ratio, f"{sign} {goal}", note)
    return all(verdicts)
