"""Times each verb by interface, engine, size and width, beside a bare scan and a peer."""

import itertools
import math
import multiprocessing
import os
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import duckdb
import polars as pl

import cfsql
from benchmarks import data, tasks
from benchmarks.timing import Peers, apart, in_turn, scan, scan_sql, table_head, table_row, timed
from tests import clients, servers

# Python on each engine, and then the other two interfaces, which are on DuckDB.
WAYS = ("duckdb", "postgres", "spark", "macros", "command")
SIZES = (1_000, 100_000, 1_000_000, 10_000_000)
WIDTHS = {"narrow": data.COVARIATES, "wide": data.WIDE}
_MOST_ON_A_SERVER = 1_000_000
_BUDGET = 3


def _median(function, *arguments):
    return in_turn(partial(timed, function, *arguments), budget=_BUDGET)[0]


def _macro(task, path):
    with duckdb.connect() as con:
        con.execute("SET enable_progress_bar = false")
        cfsql.install(con)
        query = "FROM " + task.macro.format(f"'{path}'")
        return _median(lambda: con.sql(query).fetchall())[0], math.nan


def _command(task, path, covariates):
    """The whole of `cfsql run`, with its imports, its checks, its figures and its report."""
    file = Path(path).with_name("study.toml")
    file.write_text(tasks.study_file(task, path, covariates))
    command = [
        Path(sys.executable).with_name("cfsql"),
        "check" if task.verb == "check" else "run",
        file,
    ]

    def run():
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            raise cfsql.Error("The command refused.")
        return usage.ru_maxrss * 1024 / 1e6

    ((seconds, megabytes),) = in_turn(partial(timed, run), repeats=1, budget=60)
    return (seconds, math.nan), megabytes


def measure(way, task, path, covariates, client, limit):
    """The seconds and the estimate; and the peak megabytes of the process that asks."""
    if way == "macros":
        return apart(_macro, task, path, limit=limit)
    if way == "command":
        return _command(task, path, covariates)
    if way == "spark":  # a session cannot be sent to another process
        return _median(tasks.answer, task, "cohort", covariates, {"con": client.con}), math.nan
    source, options = ("cohort", {"con": client.con}) if client else (path, {})
    return apart(_median, tasks.answer, task, source, covariates, options, limit=limit)


@contextmanager
def _loaded(way, con, path):
    if con is None:
        yield None
        return
    with clients.CLIENTS[way](con) as client:
        client.put("cohort", pl.read_parquet(path))
        yield client


def _peer_times(python, names, path, covariates, limit):
    """By verb: the fastest peer's name, its seconds and its estimate."""
    found = {}
    for name in (name for name in names if tasks.TASKS[name].peers):
        with closing(Peers(python, limit)) as peers:
            peer, solver = peers.fastest(tasks.TASKS[name].peers, path, covariates)
            side = peers.side(peer, solver, path, covariates)
            (times,) = in_turn(side, repeats=3, budget=_BUDGET)
            found[name] = ("script" if peer == name else peer, *times)
    return found


def _figure(value, form):
    if math.isinf(value):
        return "over the limit"
    return "" if math.isnan(value) else format(value, form)


def _cells(measured, bare, theirs):
    try:
        (seconds, estimate), megabytes = measured()
    except multiprocessing.TimeoutError:
        return ["over the limit", *[""] * 6]
    except (cfsql.Error, duckdb.InvalidInputException) as error:
        return [f"refused ({type(error).__name__})", *[""] * 6]
    peer, other, their_estimate = theirs or ("", math.nan, math.nan)
    figures = [seconds, seconds / bare, megabytes, other, other / seconds]
    cells = map(_figure, figures, [".3f", ".1f", ".0f", ".3f", ".1f"])
    return [*cells, peer, _figure(abs(estimate - their_estimate), ".0e")]


def run(folder, chosen):
    table_head(
        *("Width", "Rows", "Way", "Verb", "Seconds", "Bare scans"),
        *("Peak MB", "Peer, s", "Peer / cfsql", "Peer", "Estimates differ by"),
    )
    with ExitStack() as running:
        starts = {
            "postgres": servers.postgres,
            "spark": partial(servers.spark, settings={"spark.sql.shuffle.partitions": "4"}),
        }
        cons = {way: running.enter_context(starts[way]()) for way in starts if way in chosen.ways}
        for width, rows in itertools.product(chosen.widths, chosen.rows):
            covariates = WIDTHS[width]
            path = data.write(f"{folder}/cohort.parquet", rows, data.registry, wide=width == "wide")
            paired = chosen.verbs if chosen.peers else []
            peers = _peer_times(chosen.peers, paired, path, covariates, chosen.limit)
            for way in chosen.ways:
                if way in cons and rows > _MOST_ON_A_SERVER:
                    continue
                with _loaded(way, cons.get(way), path) as client:
                    read = [*covariates, "a", "y", "g"]
                    bare, _ = (
                        _median(client.rows, scan_sql("cohort", read))
                        if client
                        else _median(scan, path, read)
                    )
                    for name in chosen.verbs:
                        task = tasks.TASKS[name]
                        if way != "macros" or task.macro:
                            own = partial(
                                measure, way, task, path, covariates, client, chosen.limit
                            )
                            theirs = None if way == "macros" else peers.get(name)
                            table_row(width, f"{rows:,}", way, name, *_cells(own, bare, theirs))
