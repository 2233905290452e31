"""Times a doubly robust Brier score inside each engine, and measures what reaches the client.

    python -m benchmarks.engines [postgres] [spark] [duckdb]

It starts its own servers. A 1,000-row trial is carried to a target, all in one table.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import polars as pl

import cfsql
from benchmarks.data import COVARIATES, cohort
from tests import clients, servers

SCAN = f"SELECT {', '.join(f'sum({name})' for name in [*COVARIATES, 's', 'a', 'y', 'g'])} FROM icu"


def table(target_rows):
    data = cohort(target_rows + 1000, clinical=True)
    return data.with_columns(s=(pl.int_range(pl.len()) < 1000).cast(int))


def ours(con):
    roles = {"outcome": "y", "treatment": "a", "source": "s", "covariates": COVARIATES}
    with cfsql.Study("icu", con=con, **roles) as study:
        return study.evaluate("g", under=0, metrics="mse").to_polars()["estimate"].item()


def script(data):
    """The estimate alone, from a pandas frame."""
    from sklearn.linear_model import LogisticRegression

    def chance(rows, response):
        model = LogisticRegression(C=np.inf, solver="newton-cholesky")
        return model.fit(x[rows], response[rows]).predict_proba(x)[:, 1]

    x, y, g = data[COVARIATES].to_numpy(), data.y.to_numpy(), data.g.to_numpy()
    trial, untreated = (data.s == 1).to_numpy(), (data.a == 0).to_numpy()
    p, e, mu = chance(slice(None), trial), chance(trial, untreated), chance(trial & untreated, y)
    expected, r = mu * (1 - 2 * g) + g * g, trial * untreated * (1 - p) / (p * e)
    return expected[~trial].mean() + np.average((y - g) ** 2 - expected, weights=r)


def pull(client):
    """Each engine's quickest way into pandas."""
    if client.dialect == "spark":
        return client.con.table("icu").toArrow().to_pandas()
    if client.dialect == "duckdb":
        import duckdb

        with duckdb.connect(client.con) as con:
            return con.table("icu").df()
    from adbc_driver_postgresql import dbapi

    with dbapi.connect(client.con) as con, con.cursor() as cursor:
        cursor.execute("SELECT * FROM icu")
        return cursor.fetch_arrow_table().to_pandas()


def seconds(work):
    """The quicker of two runs."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@contextmanager
def counting_proxy(uri):
    """A URI for the same server, and a list of the sizes of what comes back through it."""
    port, sizes = int(uri.rpartition(":")[2].partition("/")[0]), []

    def copy(source, sink, counts):
        with suppress(OSError):
            while block := source.recv(65536):
                counts.append(len(block))
                sink.sendall(block)

    def serve():
        with (
            listener.accept()[0] as client,
            socket.create_connection(("127.0.0.1", port)) as server,
        ):
            threading.Thread(target=copy, args=(client, server, []), daemon=True).start()
            copy(server, client, sizes)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield uri.replace(f":{port}/", f":{listener.getsockname()[1]}/"), sizes


def traffic(uri):
    """In a new process, so that its peak memory is the analysis's own."""
    with counting_proxy(uri) as (proxy, sizes):
        command = [sys.executable, "-m", "benchmarks.engines", "--client", proxy]
        megabytes = json.loads(subprocess.check_output(command))
    return f"{sum(sizes):,} bytes came back; the client's peak memory was {megabytes} MB"


def peak_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


@contextmanager
def server(engine):
    if engine == "duckdb":
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "icu.duckdb")
    else:
        settings = {"spark.sql.shuffle.partitions": "4"}
        with (
            servers.postgres() if engine == "postgres" else servers.spark(settings=settings) as con
        ):
            yield con


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=list(clients.CLIENTS))
    parser.add_argument("--rows", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--client", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.client:
        ours(arguments.client)
        print(peak_megabytes())
        return
    print("| Engine | Target rows | cfsql, s | Bare scan, s | Pull and scikit-learn, s |")
    for engine in arguments.engines:
        with server(engine) as con:
            for rows in arguments.rows:
                with clients.CLIENTS[engine](con) as client:
                    client.rows("DROP TABLE IF EXISTS icu")
                    client.put("icu", table(rows))
                    measure(client, rows)


def measure(client, rows):
    works = [lambda: ours(client.con), lambda: client.rows(SCAN), lambda: script(pull(client))]
    times = " | ".join(f"{seconds(work):.2f}" for work in works)
    print(f"| {client.dialect} | {rows:,} | {times} |", flush=True)
    if client.dialect == "postgres":
        print(traffic(client.con), flush=True)


if __name__ == "__main__":
    main()
