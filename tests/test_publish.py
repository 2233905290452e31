"""A published study answers plain SQL, and publishing is all or nothing."""

import json

import duckdb
import polars as pl
import pytest

import cfsql
from cfsql.builder.relations import relation
from cfsql.engines.shelf import FORMAT_VERSION
from tests.helpers import ROLES, one, simulate

DATA = simulate().with_columns(pl.col("ward").replace("cardiac", "O'Brien; DROP"))
STACKED = ROLES | {"source": "s", "covariates": ["x1", "ward"]}


@pytest.fixture
def opened(database):
    database.put("icu", DATA)
    with cfsql.Study("icu", con=database.con, **STACKED) as study:
        yield study


def test_a_published_study_answers_queries(database, opened):
    evaluation = opened.evaluate("g", 0, by="sex")
    effect = opened.effect(1)
    opened.publish("pac")
    opened.close()
    mean = pytest.approx(one(effect, metric="mean", under="1")["estimate"])
    weights = relation(
        "weights/weights",
        database.dialect,
        {"scored": "SELECT * FROM pac.scored WHERE under = '1'"},
    )
    for query, wanted in {
        "SELECT sum(m1) / sum(t) FROM pac.masses WHERE under = '1'": mean,
        "SELECT sum(t * mu + r * (y - mu)) / sum(t) FROM pac.weights WHERE under = '1'": mean,
        "SELECT estimate FROM pac.estimates WHERE metric = 'mean' AND under = '1'": mean,
        "SELECT estimate FROM pac.estimates WHERE metric = 'auc' AND sex = 'F'": pytest.approx(
            one(evaluation, metric="auc", sex="F")["estimate"]
        ),
        f"SELECT sum(t) FROM ({weights}) AS w": DATA.filter(s=0).height,
        "SELECT min(ward) FROM pac.stack WHERE ward LIKE 'O%'": "O'Brien; DROP",
        "SELECT count(*) FROM pac.stack JOIN pac.weights USING (row_id) "
        "WHERE sample = 'trial' AND a = 1 AND r > 0": DATA.filter(s=1, a=1).height,
    }.items():
        assert database.rows(query) == [(wanted,)], query
    ((version, specification),) = database.rows(
        "SELECT format_version, specification FROM pac.manifest"
    )
    assert (version, json.loads(specification)["covariates"]) == (FORMAT_VERSION, ["x1", "ward"])


def test_a_failure_leaves_what_was_there(database, opened, monkeypatch):
    engine = type(opened._specification.stack.engine)
    replace_view = engine.replace_view

    def interrupted(self, name, *others):
        if name.endswith("manifest"):
            raise KeyboardInterrupt
        replace_view(self, name, *others)

    def publish_until_interrupted():
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine, "replace_view", interrupted)
            opened.publish("pac", estimator="om")

    def relations():
        catalog = "SELECT table_name FROM information_schema.tables WHERE table_schema = 'pac'"
        return len(database.rows("SHOW TABLES IN pac" if database.dialect == "spark" else catalog))

    publish_until_interrupted()
    opened.publish("pac")  # it would refuse a schema that had been left behind
    before = relations()
    publish_until_interrupted()
    assert database.rows("SELECT DISTINCT estimator FROM pac.masses") == [("dr",)]
    opened.publish("pac", estimator="ipw")
    opened.close()
    assert database.rows("SELECT DISTINCT estimator FROM pac.masses") == [("ipw",)]
    assert 9 == relations() <= before


def test_a_schema_that_is_not_ours_is_refused(database):
    database.put("icu", DATA)
    database.rows("CREATE SCHEMA pac")
    database.rows("CREATE TABLE pac.manifest AS SELECT 7 AS cargo")
    with cfsql.Study("icu", con=database.con, **STACKED) as study:
        for name, message in [("pac", "did not publish it"), ("a; DROP", "letters, digits")]:
            with pytest.raises(cfsql.Error, match=message):
                study.publish(name)
    assert database.rows("SELECT * FROM pac.manifest") == [(7,)]


def test_publishing_needs_a_lasting_database():
    with pytest.raises(cfsql.Error, match="outlives the study"):
        cfsql.Study(DATA, **STACKED).publish("pac")


def test_a_users_open_transaction_is_not_spoiled():
    con = duckdb.connect()
    con.execute("BEGIN; CREATE TABLE mine AS SELECT 1")
    with pytest.raises(cfsql.Error, match="Commit yours first"):
        cfsql.Study(DATA, con=con, **STACKED).publish("pac")
    assert con.execute("COMMIT; FROM mine").fetchall() == [(1,)]
