"""A fitted model on new rows, in SQL, and in a file."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

import cfsql
from tests.helpers import ROLES, assert_same, numbers, one, simulate

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

ODD = 'it\'s "a" ${ward} \\ --'
TERMS = ["spline(x1, 4)", "the ward", "sex * x2", "factor(site)", "ln(w)", "x2 > 0.5", "flag"]
FORMS = {
    "logistic": {"predictors": TERMS},
    "linear": {"predictors": cfsql.GLM(TERMS, family="gaussian")},
    "effect": {"predictors": TERMS, "versus": 1},
    "cells": {"predictors": cfsql.Cells(["the ward", "flag"])},
    "cells of an effect": {"predictors": cfsql.Cells(["sex", "x1 > 0"]), "versus": 1},
    "intercept": {"predictors": []},
}


def patients(n=1500, seed=0):
    ward = pl.col("ward").replace("medical", ODD).alias("the ward")
    return simulate(n, seed).with_columns(ward, flag=pl.col("f") > 1).with_row_index("id")


def fit(data=None, roles=(), **arguments):
    opened = cfsql.Study(patients() if data is None else data, **ROLES | dict(roles))
    return opened.fit(**{"under": 0} | arguments)


def in_sql(database, model, data):
    database.put(table := "patients", data.cast({"id": pl.Int64}))
    rows = database.rows(f"SELECT {model.to_sql(database.dialect)} FROM {table} ORDER BY id")
    return np.array(rows, float).ravel()


@pytest.mark.quick
def test_sql_equals_predict(database):
    data = patients(300, 1).with_columns(pl.col("x1") * 3).cast({"id": pl.Int64})
    models = [fit(**arguments) for arguments in FORMS.values()]
    database.put(table := "patients", data)
    columns = ", ".join(model.to_sql(database.dialect) for model in models)
    found = np.array(database.rows(f"SELECT {columns} FROM {table} ORDER BY id"), float)
    for model, own in zip(models, found.T, strict=True):
        np.testing.assert_allclose(own, model.predict(data), rtol=0, atol=1e-10)
    stored = models[0].predict(table, con=database.con, keep="id").sort("id")
    np.testing.assert_allclose(stored["estimate"], found[:, 0], rtol=0, atol=1e-10)


def changed(column, value):
    first = pl.when(id=0).then(pl.lit(value)).otherwise(column)
    return patients(20, 1).with_columns(first.alias(column))


@pytest.mark.parametrize(
    ("form", "column", "value", "message"),
    [
        ("logistic", "the ward", "burns", "`the ward` is 'burns' in 1 row"),
        ("logistic", "site", 99, "`site` is 99 in 1 row"),
        ("cells", "the ward", "Cardiac", "'Cardiac' in 1 row"),
        ("logistic", "sex", None, "`sex` is missing"),
        ("logistic", "x1", None, "`x1` is missing"),
        ("logistic", "x2", float("nan"), "`x2` is missing"),
        ("linear", "w", -1.0, r"`ln\(w\)` is missing"),
    ],
)
@pytest.mark.local
def test_an_unseen_value_is_an_error_or_null(database, form, column, value, message):
    model, data = fit(**FORMS[form]), changed(column, value)
    with pytest.raises(cfsql.DataError, match=message):
        model.predict(data)
    found = in_sql(database, model, data)
    assert np.isnan(found).tolist() == [True] + [False] * 19
    if "missing" in message:
        np.testing.assert_allclose(model.predict(data, missing="null"), found)


@pytest.mark.parametrize("predictors", [["sex * ward"], cfsql.Cells(["sex", "ward"])])
@pytest.mark.local
def test_an_unseen_combination_is_an_error_or_null(database, predictors):
    is_odd = (pl.col("sex") == "M") & (pl.col("ward") == "surgical")
    model, data = fit(patients().filter(~is_odd), predictors=predictors), patients(50)
    with pytest.raises(cfsql.DataError, match=f"{data.filter(is_odd).height} rows cannot be pred"):
        model.predict(data)
    assert np.isnan(in_sql(database, model, data)).tolist() == data.select(is_odd)[:, 0].to_list()


def test_a_level_that_only_the_trial_has_is_unseen():
    data = patients().filter((pl.col("s") == 1) | (pl.col("ward") != "cardiac"))
    for estimator in ("om", "ipw", "dr"):
        model = fit(data, {"source": "s"}, predictors=["ward"], estimator=estimator)
        assert model.coefficients.to_polars()["term"][1:].to_list() == ["ward = surgical"]
        with pytest.raises(cfsql.DataError, match="'cardiac'"):
            model.predict(data)


@pytest.mark.local
def test_missing_predictors_with_an_indicator(database):
    gaps = {n: pl.when(pl.col("id") % k > 0).then(n) for n, k in {"x1": 7, "ward": 5}.items()}
    data = patients().with_columns(**gaps)
    model = fit(data, {"missing": "indicator"}, predictors=["spline(x1, 2)", "ward"])
    assert {"x1 IS NULL", "ward IS NULL"} < set(model.coefficients.to_polars()["term"])
    np.testing.assert_allclose(in_sql(database, model, data), model.predict(data), atol=1e-10)
    mean = cfsql.Study(
        data,
        **ROLES | {"covariates": [*ROLES["covariates"], "spline(x1, 2)", "ward"]},
        missing="indicator",
    ).mean(0)
    assert model.predict(data).mean() == pytest.approx(one(mean)["estimate"])


def test_predict_reads_every_kind_of_data(tmp_path):
    model, data = fit(predictors=TERMS), patients(200, 1)
    data.write_csv(tmp_path / "new.csv", separator=";", decimal_comma=True)
    data.write_parquet(tmp_path / "new.parquet")
    renamed = cfsql.Source(data.rename({"x1": "z"}), columns={"x1": "z"})
    forms = [data.to_pandas(), data.to_arrow(), data.lazy(), data.to_dict(), renamed]
    forms += [data.cast({"site": pl.Float64, "flag": pl.Int8, "sex": pl.Categorical})]
    for form in [*forms, tmp_path / "new.csv", str(tmp_path / "new.parquet")]:
        np.testing.assert_allclose(model.predict(form), model.predict(data), rtol=1e-12)
    assert model.predict(data[:0]).shape == (0,)
    with pytest.raises(cfsql.SpecificationError, match="no column `x1`"):
        model.predict(data.drop("x1"))


@pytest.mark.parametrize("form", [*FORMS, "density"])
def test_a_reloaded_model_is_the_same(form, tmp_path):
    model = fit(**FORMS.get(form, {"predictors": cfsql.Density(["x1", "the ward"])}))
    model.save(tmp_path / "model.json")
    loaded, data = cfsql.load_model(tmp_path / "model.json"), patients(100, 1)
    assert loaded.predict(data, interval=True).equals(model.predict(data, interval=True))
    assert repr(loaded) == repr(model)
    assert form == "density" or loaded.to_sql("spark") == model.to_sql("spark")
    assert [path.name for path in tmp_path.iterdir()] == ["model.json"]


def test_a_file_does_not_grow_with_the_data(tmp_path):
    for n in (500, 50_000):
        fit(patients(n), predictors=["x1", "sex"]).save(tmp_path / f"{n}.json")
    assert (tmp_path / "50000.json").stat().st_size < 1.1 * (tmp_path / "500.json").stat().st_size


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("saved").glob("*.json")), ids=lambda p: p.stem
)
def test_files_of_every_format_version_open(path):
    """Each lies beside the predictions that it gave when it was saved."""
    wanted = pl.read_csv(path.with_suffix(".csv"))
    found = cfsql.load_model(path).predict(wanted, interval=True)
    np.testing.assert_allclose(found.to_numpy(), wanted[found.columns].to_numpy(), rtol=1e-12)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "not whole JSON"),
        (lambda text: "", "not whole JSON"),
        (lambda text: "[]", "not a model"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade cfsql"),
        (lambda text: text.replace('"M"', '"m"'), "damaged, or was edited"),
        (lambda text: text.replace('"surface"', '"other"'), "damaged, or was edited"),
    ],
)
def test_a_damaged_file(tmp_path, damage, message):
    path = tmp_path / "model.json"
    fit(predictors=["x1", "sex"]).save(path)
    text = path.read_text()
    path.write_text(json.dumps(json.loads(text), sort_keys=True), encoding="utf-16")
    assert cfsql.load_model(path).predictors == ["x1", "sex"]
    path.write_text(damage(text))
    with pytest.raises(cfsql.DataError, match=message):
        cfsql.load_model(path)


def test_a_black_box_hands_over_its_learner(tmp_path):
    model = fit(predictors=["x1", "x2"], estimator="ipw", learner=LogisticRegression())
    data = patients(20)
    np.testing.assert_allclose(
        model.learner.predict_proba(data["x1", "x2"])[:, 1], model.predict(data)
    )
    for act in (model.to_sql, lambda: model.save(tmp_path / "m.json")):
        with pytest.raises(cfsql.SpecificationError, match="`learner`"):
            act()


def test_a_risk_table():
    model = fit(predictors=["x1", "sex", "flag"])
    table = model.risk_table(x1=np.array([-1, 0.5])).to_polars()
    assert table.select("x1", "sex", "flag").n_unique() == table.height == 8
    wanted = model.predict(table, interval=True)
    assert table[wanted.columns].equals(wanted)
    assert model.risk_table().to_polars()["x1"].unique().sort().to_list() == [
        -3,
        -2,
        -1,
        0,
        1,
        2,
        3,
    ]
    assert len(model.risk_table().plot().axes) == 2
    with pytest.raises(cfsql.SpecificationError, match="Did you mean 'sex'"):
        model.risk_table(sexx="F")
    with pytest.raises(cfsql.SpecificationError, match="the limit is 100,000"):
        model.risk_table(x1=range(100_000))


def test_odds_ratios():
    model = fit(predictors=["x1", "sex"])
    ends = ["estimate", "conf_low", "conf_high"]
    np.testing.assert_allclose(
        numbers(model.odds_ratios, ends), np.exp(numbers(model.coefficients, ends))[1:]
    )
    row = one(
        fit(
            predictors=["x1", "sex"],
            confidence=1 - one(model.coefficients, term="sex = M")["p_value"],
        ).odds_ratios,
        term="sex = M",
    )
    assert min(abs(row["conf_low"] - 1), abs(row["conf_high"] - 1)) < 1e-9


@pytest.mark.local
@pytest.mark.parametrize(
    "arguments",
    [
        FORMS["logistic"],
        FORMS["cells"],
        {"predictors": cfsql.Density(["x1", "sex"])},
        {"predictors": ["x1", "sex"], "learner": LogisticRegression()},
    ],
    ids=["logistic", "cells", "density", "learner"],
)
def test_a_model_is_evaluated_as_its_column(study, arguments):
    model, data = fit(**arguments), patients(600, 1)
    opened = study(data.with_columns(risk=model.predict(data)), source="s", **ROLES)
    assert_same(opened.evaluate(model, 0), opened.evaluate("risk", 0), tolerance=1e-7)
