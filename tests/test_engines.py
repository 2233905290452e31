"""The engines agree, keep rows where they lie, and fail clearly."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
import sqlglot

import cfsql
from cfsql.analyses.metrics import METRICS
from cfsql.results import DIALECTS
from tests import servers
from tests.helpers import ESTIMATORS, ROLES, assert_same, simulate

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

DATA = simulate()
STACKED = ROLES | {"source": "s"}
ON_POSTGRES = pytest.mark.parametrize("engine", ["postgres"], indirect=True)
ON_SPARK = pytest.mark.parametrize("engine", ["spark"], indirect=True)


def stroke_trial(folder, con, settings):
    """Patients outside the UK are the trial, and those in it the observational sample."""
    roles = {
        "outcome": "ID14",
        "treatment": "RXASP",
        "source": "COUNTRY <> 'UK'",
        "cluster": "HOSPNUM",
    }
    terms = ["spline(AGE, 3)", "SEX", "RSBP", "RCONSC"]
    options = {"metrics": list(METRICS), "threshold": 0.1, "estimator": ESTIMATORS}
    source = cfsql.Source(Path(folder, "ist/ist.csv"), where="EXPD14 > 0")
    with cfsql.Study(source, covariates=terms, con=con, **roles) as opened:
        return [opened.evaluate("EXPD14", "N", setting=setting, **options) for setting in settings]


@pytest.mark.parametrize("engine", ["postgres", "spark"])
def test_agreement_on_the_stroke_trial(request, public, engine):
    """A cluster of Spark has the joint setting."""
    settings = ["observational", "transport", "joint"][: 1 if engine == "spark" else 3]
    found = stroke_trial(public, request.getfixturevalue(engine), settings)
    for own, wanted in zip(found, stroke_trial(public, None, settings), strict=True):
        assert_same(own, wanted, tolerance=1e-8)


def on_a_cluster(folder):
    quick_start = servers.SMALL_DATA["spark.driver.extraJavaOptions"]
    settings = {f"spark.{own}.extraJavaOptions": quick_start for own in ("driver", "executor")}
    settings["spark.sql.shuffle.partitions"] = "4"
    with servers.spark("local-cluster[2,1,1024]", settings) as session:
        found = stroke_trial(folder, session, ["joint"])
        late = cfsql.Study(DATA, con=session, **ROLES)
        assert session._jsc.sc().getExecutorMemoryStatus().size() == 3  # and the driver
    with pytest.raises(cfsql.EngineError, match="session has ended"):
        late.mean(0)
    late.close()
    assert_same(*found, *stroke_trial(folder, None, ["joint"]), tolerance=1e-8)


@pytest.mark.slow
def test_agreement_on_a_cluster_with_two_executors(public):
    servers.require_spark()
    script = f"from tests.test_engines import on_a_cluster; on_a_cluster({str(public)!r})"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent.parent, check=True)


@pytest.mark.quick
def test_a_trial_from_a_file_on_a_warehouse_table(database, tmp_path):
    names = {"x1": 'the "first" x', "x2": "select"}
    data = DATA.rename(names).with_columns(pl.col("sex").replace("F", "O'Brien; DROP"))
    data.filter(s=1).write_csv(tmp_path / "trial.csv")
    database.put("registry", data.filter(s=0).drop("a", "y"))
    roles = ROLES | {"covariates": [*names.values(), "sex"], "trial": tmp_path / "trial.csv"}
    with cfsql.Study(target="registry", con=database.con, **roles) as opened:
        wanted = cfsql.Study(target=data.filter(s=0), **roles)
        assert_same(opened.evaluate("g", 0), wanted.evaluate("g", 0))


def test_every_engine_makes_the_same_split(study):
    for options in [{}, {"cluster": "site"}]:
        roles = {"outcome": "y", "covariates": ["sex"], "split": 0.5, **options}
        results = [
            opened(DATA, **roles).evaluate("g", metrics="mse") for opened in (study, cfsql.Study)
        ]
        assert_same(*results, ["estimate", "n"])


@pytest.mark.parametrize("engine", ["postgres", "spark"], indirect=True)
def test_only_sums_come_back(database, monkeypatch):
    database.put("icu", simulate(5000))
    models = {"outcome_model": cfsql.Cells(["g > 0.5"]), "selection_model": ["spline(x1, 3)"]}
    opened = cfsql.Study("icu", con=database.con, cluster="x2", **STACKED, **models)
    engine, sizes = opened._specification.stack.engine, []
    query = engine.query
    monkeypatch.setattr(
        engine, "query", lambda sql: sizes.append(len(found := query(sql))) or found
    )
    monkeypatch.setattr(engine, "arrow", None)
    opened.evaluate("g", 0, by="sex", trim_quantile=0.9)
    opened.close()
    assert max(sizes) <= 8


@ON_SPARK
def test_spark_sorts_in_buckets_and_leaves_nothing(database, monkeypatch):
    session, statements = database.con, []
    before, cached = session.catalog.listTables(), set(session._jsc.getPersistentRDDs())
    sql = session.sql
    monkeypatch.setattr(session, "sql", lambda text: statements.append(text) or sql(text))
    with cfsql.Study(DATA, con=session, **ROLES) as opened:
        opened.evaluate("g", 0, metrics="auc")
    (sort,) = [text for text in statements if "ORDER BY g" in text]
    assert sort.count("ORDER BY g") == sort.count("PARTITION BY bucket ORDER BY g")
    assert session.catalog.listTables() == before
    assert set(session._jsc.getPersistentRDDs()) <= cached


@pytest.fixture
def analyst(database):
    """The URI of a role that may read one table, and create temporary ones."""
    database.put("icu", DATA)
    database.rows("CREATE ROLE analyst LOGIN; GRANT USAGE ON SCHEMA public TO analyst")
    database.rows("GRANT SELECT ON icu TO analyst; CREATE TABLE secrets AS SELECT * FROM icu")
    yield database.con.replace("postgres@", "analyst:hunter2@")
    database.rows(
        "GRANT TEMP ON DATABASE postgres TO public; DROP OWNED BY analyst; DROP ROLE analyst"
    )


@ON_POSTGRES
def test_rights(database, analyst):
    wanted = cfsql.Study(DATA, **STACKED).effect(1, by="sex")
    with cfsql.Study("icu", con=analyst, **STACKED) as opened:
        assert_same(opened.effect(1, by="sex"), wanted)
        assert "hunter2" not in repr(opened)
        with pytest.raises(cfsql.EngineError, match=r"Cannot create the schema.*permission denied"):
            opened.publish("pac")
    with pytest.raises(cfsql.Error, match="permission denied for table secrets"):
        cfsql.Study("secrets", con=analyst, **STACKED)
    database.rows("REVOKE TEMP ON DATABASE postgres FROM public")
    with pytest.raises(cfsql.EngineError, match=r"lacks TEMP.*stream=True"):
        cfsql.Study("icu", con=analyst, **STACKED)
    with cfsql.Study("icu", con=analyst, stream=True, **STACKED) as opened:
        assert_same(opened.effect(1, by="sex"), wanted)


@ON_POSTGRES
def test_no_password_is_shown(database):
    database.put("icu", DATA)
    uri = database.con.replace("postgres@", "postgres:hunter2@")
    for wrong in [
        uri + "_none",
        uri.replace("r2", "r2%zz"),
        uri.replace("r2", "r@2"),
        "mysql" + uri[10:],
        "password=hunter2",
    ]:
        with pytest.raises(cfsql.Error) as raised:
            cfsql.Study("icu", con=wrong, **STACKED)
        assert "hunter" not in str(raised.value)
    with cfsql.Study("icu", con=uri, **STACKED) as opened:
        assert "hunter" not in opened.publish("pac").sql
    assert "hunter" not in str(database.rows("SELECT * FROM pac.manifest"))


def leftovers(database):
    """Temporary tables go when the server ends a session, a moment after its client."""
    for _ in range(100):
        found = database.rows("SELECT relname FROM pg_class WHERE relname LIKE 'cfsql%'")
        if not found:
            break
        time.sleep(0.05)
    return found


@ON_POSTGRES
def test_a_lost_connection(database):
    opened = cfsql.Study(DATA, con=database.con + "?application_name=doomed", **STACKED)
    opened.mean(0)
    database.rows(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE application_name = 'doomed'"
    )
    with pytest.raises(cfsql.EngineError, match="connection to PostgreSQL was lost"):
        opened.mean(1)
    opened.close()
    assert leftovers(database) == []


@ON_POSTGRES
def test_ctrl_c_stops_the_query(database):
    database.put("icu", DATA)
    running = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    script = f"""import cfsql, signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
with cfsql.Study("SELECT icu.* FROM icu, pg_sleep(60)", con={database.con!r}, outcome="y") as study:
    study.mean()"""
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE) as client:
        while not database.rows(running) and client.poll() is None:
            time.sleep(0.05)
        client.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in client.communicate(timeout=30)[1]
    assert database.rows(running) == leftovers(database) == []


@pytest.mark.parametrize("dialect", DIALECTS)
def test_scripts_of_other_dialects_survive_a_round_trip(dialect):
    """This shows that sqlglot can read them, and that they lose nothing. It does not run them."""
    opened = cfsql.Study(DATA, **STACKED | {"covariates": ["spline(x1, 3)", "factor(site)"]})
    result = opened.evaluate("g", 0, by=["sex", "ward"], trim_quantile=0.9)
    (script,) = sqlglot.transpile(result.to_sql(dialect), read=dialect, write="duckdb")
    found = duckdb.connect().register("data", DATA).sql(script).pl()["estimate"]
    np.testing.assert_allclose(found.sort(), result.to_polars()["estimate"].sort(), rtol=1e-8)
