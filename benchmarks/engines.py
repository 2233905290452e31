"""Times an analysis inside each engine against pulling its rows, and counts what comes back.

    python -m benchmarks.engines [postgres] [spark] [duckdb]

It starts its own servers. A 1,000-row trial is carried to a target, all in one table.
"""

import argparse
import socket
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import cfsql
from benchmarks.data import COVARIATES, with_trial
from benchmarks.peers import carried_brier
from benchmarks.timing import apart, scan_sql, timed
from tests import clients, servers

SCAN = scan_sql("icu", [*COVARIATES, "s", "a", "y", "g"])


def ours(con):
    roles = {"outcome": "y", "treatment": "a", "source": "s", "covariates": COVARIATES}
    with cfsql.Study("icu", con=con, **roles) as study:
        return study.evaluate("g", under=0, metrics="mse").to_polars()["estimate"].item()


def script(data):
    """The estimate alone, from a pandas frame."""
    return carried_brier(data, data[COVARIATES], "newton-cholesky")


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
    with counting_proxy(uri) as (proxy, sizes):
        _, megabytes = apart(ours, proxy)
    return f"{sum(sizes):,} bytes came back; the client's peak memory was {megabytes:.0f} MB"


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
    arguments = parser.parse_args()
    print("| Engine | Target rows | cfsql, s | Bare scan, s | Pull and scikit-learn, s |")
    for engine in arguments.engines:
        with server(engine) as con:
            for rows in arguments.rows:
                with clients.CLIENTS[engine](con) as client:
                    client.rows("DROP TABLE IF EXISTS icu")
                    client.put("icu", with_trial(rows))
                    measure(client, rows)


def measure(client, rows):
    works = [lambda: ours(client.con), lambda: client.rows(SCAN), lambda: script(pull(client))]
    times = " | ".join(f"{min(timed(work)[0] for _ in range(2)):.2f}" for work in works)
    print(f"| {client.dialect} | {rows:,} | {times} |", flush=True)
    if client.dialect == "postgres":
        print(traffic(client.con), flush=True)


if __name__ == "__main__":
    main()
