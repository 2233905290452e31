"""Starts the PostgreSQL and the Spark that the tests use, on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest


def unavailable(reason):
    (pytest.fail if os.environ.get("CFSQL_NO_SKIPS") else pytest.skip)(reason)


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def postgres():
    """Gives the URI of a superuser."""
    path = os.pathsep.join([*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]])
    initdb = shutil.which("initdb", path=path)
    if not initdb or not find_spec("psycopg"):
        unavailable("PostgreSQL's server or psycopg is not installed")
    user = "postgres" if hasattr(os, "geteuid") and os.geteuid() == 0 else None  # it refuses root
    with tempfile.TemporaryDirectory(prefix="cfsql-postgres-") as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [Path(initdb).with_name(program), "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, capture_output=True)

        port = _free_port()
        settings = f"-c listen_addresses=127.0.0.1 -c fsync=off -k {folder} -p {port}"
        run("initdb", "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-sync")
        run("pg_ctl", "-o", settings, "-l", f"{folder}/log", "start")
        try:
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "-m", "immediate", "stop")


def require_spark():
    if not shutil.which("java") or not find_spec("pyspark"):
        unavailable("Java or pyspark is not installed")


# For tiny tables, on which planning and compiling are all the cost.
SMALL_DATA = {
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
}


@contextmanager
def spark(master="local[2]", settings=SMALL_DATA):
    require_spark()
    import pyspark

    os.environ.update(
        SPARK_LOCAL_IP="127.0.0.1",
        SPARK_HOME=str(Path(pyspark.__file__).parent),
        SPARK_SCALA_VERSION="2.13",
        PYSPARK_PYTHON=sys.executable,
    )
    with tempfile.TemporaryDirectory(prefix="cfsql-spark-") as folder:
        always = {
            "spark.driver.host": "127.0.0.1",
            "spark.driver.memory": "3g",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "OFF",
            "spark.sql.warehouse.dir": folder,
        }
        session = (
            pyspark.sql.SparkSession.builder.master(master)
            .config(map=always | settings)
            .getOrCreate()
        )
        try:
            yield session
        finally:
            session.stop()
