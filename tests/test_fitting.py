"""`fit` and `cross_validate`: which rows they see, and what they refuse."""

import duckdb
import numpy as np
import polars as pl
import pytest

import cfsql
from benchmarks import worlds
from cfsql.analyses import answer
from cfsql.data.units import HELD_OUT
from tests.helpers import ROLES, assert_same, numbers, one, simulate
from tests.reference import expit

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

STACKED = ROLES | {"source": "s"}


@pytest.mark.local
def test_a_fit_sees_only_training_rows(study):
    data = simulate().with_columns(d=pl.col("f") == 1)
    found = study(data, split="d", **STACKED).fit(["spline(x1, 3)", "sex"], 0)
    wanted = study(data.filter(~pl.col("d")), **STACKED).fit(["spline(x1, 3)", "sex"], 0)
    assert_same(found.coefficients, wanted.coefficients)


def test_training_rows_are_not_evaluated(tmp_path):
    data = simulate().with_columns(d=pl.col("f") == 1)
    whole, halves = (cfsql.Study(data, split=split, **STACKED) for split in (None, 0.5))
    halves.fit(["x1"], 0).save(tmp_path / "half.json")
    half, everything = cfsql.load_model(tmp_path / "half.json"), whole.fit(["x1"], 0)
    by_column = cfsql.Study(data, split="d", **STACKED).fit(["x1"], 0)
    wider = data.filter(s=0).with_columns(pl.col("ward").replace("surgical", "medical"))
    for opened, model in [
        (whole, everything),
        (whole, half),
        (halves, everything),
        (cfsql.Study(data.reverse(), split=0.5, seed=1, **STACKED), half),
        (cfsql.Study(data, split="NOT d", **STACKED), by_column),
        (cfsql.Study(data.filter(~pl.col("d")), **STACKED), by_column),
        (cfsql.Study(data, **ROLES), everything),
        (whole, cfsql.Study(data, **ROLES).fit(["x1"], 0)),
        (cfsql.Study(data, **STACKED | {"covariates": ["factor(f)"]}), whole.fit(["f"], 0)),
        (cfsql.Study(trial=data.filter(s=1), target=wider, **ROLES), whole.fit(["ward"], 0)),
    ]:
        for verb in (opened.evaluate, opened.calibration, opened.roc, opened.decision_curve):
            with pytest.raises(cfsql.SpecificationError, match=r"trained on these rows.*`split=`"):
                verb(model, 0)
    halves.evaluate(half, 0)
    whole.evaluate(everything, 0, setting="observational")
    cfsql.Study(data.filter("d"), **STACKED).evaluate(by_column, 0)
    cfsql.Study(simulate(seed=1), **STACKED).evaluate(everything, 0)


@pytest.mark.parametrize("form", [list, cfsql.Cells, cfsql.Density])
def test_row_order_weight_scale_and_labels(form):
    data = simulate()
    other = data.reverse().with_columns(
        pl.col("w") * 7, pl.col("a").replace_strict({0: "z", 1: "b"})
    )
    tables = [
        cfsql.Study(own, weights="w", **STACKED).fit(form(["ward", "sex"]), under).risk_table()
        for own, under in [(data, 0), (other, "z")]
    ]
    assert_same(*tables, tolerance=1e-7)


def test_a_frequency_is_so_many_copies():
    data = simulate()
    copies = data[np.repeat(np.arange(data.height), data["f"].to_numpy())]
    opened = cfsql.Study(data, frequency="f", **STACKED), cfsql.Study(copies, **STACKED)
    assert_same(*(own.fit(["spline(x1, 3)"], 0).risk_table() for own in opened))
    assert_same(*(own.calibration("h", 0) for own in opened), tolerance=1e-7)


def test_the_predictors_join_the_nuisance_models():
    data = simulate()
    found = cfsql.Study(data, **ROLES).fit(["h", "ward"], 0, estimator="om")
    spanned = ROLES | {"covariates": ["x1", "x2", "h", "ward"]}
    assert_same(
        found.coefficients,
        cfsql.Study(data, **spanned).fit(["h", "ward"], 0, estimator="om").coefficients,
    )
    lacking = cfsql.Study(data, outcome_model=["x1"], **ROLES).fit(["h"], 0)
    assert any("`outcome_model` lacks `h`" in warning for warning in lacking.warnings)


def test_the_factual_model_needs_no_arm():
    opened = cfsql.Study(simulate(), **ROLES)
    plain = cfsql.Study(simulate(), outcome="y").fit(["x1"]).coefficients
    for under in (None, 0):
        assert_same(opened.fit(["x1"], under, estimator="naive").coefficients, plain)


def density_world(n, rng):
    x1, sex = rng.uniform(-1, 1, n), rng.choice(["F", "M"], n)
    x2 = 0.5 * x1 + (sex == "M") + rng.normal(size=n)
    smokes = rng.random(n) < expit(x1 - 0.5 * x2)
    ward = np.where(rng.random(n) < expit(x1), "a", np.where(rng.random(n) < 0.3, "b", "c"))
    eta = -1 + x1 + x2 - 0.2 * x2**2 + smokes + (ward == "b") - (ward == "a")
    a = rng.random(n) < expit(0.5 * x2)
    columns = {"x1": x1, "x2": x2, "x3": smokes, "sex": sex, "ward": ward, "a": a}
    return pl.DataFrame(columns | {"y": rng.random(n) < expit(eta - a), "risk": expit(eta)})


@pytest.mark.local
def test_density_integration_finds_the_truth(study):
    rng = np.random.default_rng(0)
    truth = density_world(2_000_000, rng).with_columns(pl.col("x1").round(1))
    truth = (
        truth.filter(pl.col("x1").is_in([-0.8, 0, 0.7])).group_by("x1", "sex").agg(pl.mean("risk"))
    )
    roles = ROLES | {"covariates": ["x1", "x2", "x2 * x2", "x3", "ward"]}
    model = study(density_world(40_000, rng), **roles).fit(cfsql.Density(["x1", "sex"]), 0)
    found = model.predict(truth, interval=True)
    assert ((found["estimate"] - truth["risk"]).abs() < 3 * found["std_error"]).all()
    assert found["std_error"].max() < 0.01


@pytest.mark.parametrize("versus", [None, 1])
@pytest.mark.parametrize("outcome_model", [None, ["a", "x1", "x2", "a * x2", "(a * x1)"]])
def test_a_linear_integral_is_the_two_stage_fit(versus, outcome_model):
    """Then the two are the same estimator, but for the error of the draws."""
    opened = cfsql.Study(simulate(binary=False), outcome_model=outcome_model, **STACKED)
    integral, regression = (
        opened.fit(own, 0, versus, estimator="om").risk_table()
        for own in (cfsql.Density(["x1"]), ["x1"])
    )
    assert_same(integral, regression, ["estimate", "std_error"], 0.01)


def test_a_level_with_no_events():
    data = simulate().with_columns(y=pl.col("y") * (pl.col("ward") != "medical"))
    model = cfsql.Study(data, **ROLES).fit(["x1", "ward"], 0, estimator="ipw")
    table = model.coefficients.to_polars()
    assert table.filter(pl.col("estimate").is_null())["term"].to_list() == ["ward = medical"]
    assert "no events" in model.warnings[0]
    assert model.predict({"x1": 0, "ward": "medical"}) < 1e-9


def test_no_events_at_all():
    opened = cfsql.Study(simulate().with_columns(y=pl.col("y") * pl.col("a")), **ROLES)
    for estimator in ("om", "ipw", "dr"):
        with pytest.raises(cfsql.DataError, match="no events"):
            opened.fit(["x1"], 0, estimator=estimator)


@pytest.mark.parametrize("level", ["a", "z"])
def test_a_doubly_robust_risk_below_zero_is_refused(level):
    data = simulate().with_row_index().filter(s=0)
    rare = pl.col("index") < 20
    data = data.with_columns(
        ward=pl.when(rare).then(pl.lit(level)).otherwise("ward"),
        y=pl.when(rare).then(0).otherwise("y"),
        mu=pl.when(rare & (pl.col("a") == 0)).then(0.9).otherwise(0.05),
    )
    opened = cfsql.Study(data, outcome_model=cfsql.Known("mu"), **ROLES)
    with pytest.raises(cfsql.ConvergenceError, match=r"outside \[0, 1\].*`ward`"):
        opened.fit(["ward"], 0)


@pytest.mark.local
@pytest.mark.parametrize("form", [["spline(x1, 2)", "sex"], cfsql.Cells(["sex"])])
def test_cross_validation_is_a_fit_for_each_fold(study, monkeypatch, form):
    seen, start = {}, answer.Answer.__init__

    def capture(self, question, *rest):
        x1 = question.stack.catalog.number("x1").node
        seen.update(question.units.pull(question.cohort.rows, [x1, HELD_OUT]).T)
        start(self, question, *rest)

    data, roles = simulate().with_columns(d=pl.col("f") == 1), STACKED | {"cluster": "site"}
    with monkeypatch.context() as patch:
        patch.setattr(answer.Answer, "__init__", capture)
        result = study(data, split="d", **roles).cross_validate({"m": form}, 0, folds=3)
    data = data.filter(~pl.col("d")).with_columns(fold=pl.col("x1").replace_strict(seen))
    assert data.n_unique(["s", "site", "fold"]) == 16
    parts = [
        own.with_columns(
            g=cfsql.Study(data.filter(pl.col("fold") != k), **roles).fit(form, 0).predict(own)
        )
        for (k,), own in data.group_by("fold")
    ]
    terms = ["x1", "x2", *getattr(form, "terms", form)]
    models = dict.fromkeys(["outcome_model", "treatment_model", "selection_model"], terms)
    wanted = cfsql.Study(pl.concat(parts), **roles, **models).evaluate("g", 0, metrics="mse")
    assert_same(result, wanted, tolerance=1e-7)


def test_folds_do_not_leak_the_outcomes_of_rows_that_are_alike():
    rng, areas = np.random.default_rng(0), []
    for _ in range(10):
        noise = pl.DataFrame({"site": rng.integers(40, size=2000), "y": rng.integers(2, size=2000)})
        opened = cfsql.Study(noise, outcome="y", covariates=["factor(site)"])
        areas.append(one(opened.cross_validate({"m": ["factor(site)"]}, metrics="auc"))["estimate"])
    assert np.mean(areas) == pytest.approx(0.5, abs=0.02)


def test_density_computes_functions_of_what_it_draws():
    data = density_world(3000, np.random.default_rng(0))
    tables = [
        cfsql.Study(data, **ROLES, outcome_model=["x1", "x2", *terms])
        .fit(cfsql.Density(["x1"]), 0)
        .risk_table()
        for terms in (["x2 * x2", "x1 * x2"], ["x2^2", "(x1 * x2)"])
    ]
    assert_same(*tables)
    with pytest.raises(cfsql.SpecificationError, match="`x2` must be a term"):
        cfsql.Study(data, **ROLES, outcome_model=["x1", "(x1 * x2)"]).fit(cfsql.Density(["x1"]), 0)


def test_a_model_of_another_arm_is_pointed_out():
    opened = cfsql.Study(simulate(), split=0.5, **ROLES)
    assert "predicts under '1'" in opened.evaluate(opened.fit(["x1"], 1), 0).warnings[0]


def test_cross_validation_chooses_by_the_counterfactual_loss():
    data = worlds.boyer_first(np.random.default_rng(0), 4000)
    opened = cfsql.Study(data, outcome="y", treatment="a", covariates=["x", "x * x"])
    candidates = {
        "line": ["x"],
        "factual": {"predictors": ["x", "x * x"], "estimator": "naive"},
        "weighted": {"predictors": ["x", "x * x"], "estimator": "ipw"},
    }
    result = opened.cross_validate(candidates, 0)
    assert result.best == "weighted"
    assert result.to_polars()["estimate"][2] == pytest.approx(1, abs=0.1)
    assert opened.cross_validate(candidates, 0, estimator="naive").best == "factual"


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda s: s.fit(["x1"]), "Say which level"),
        (lambda s: s.fit(["x1"], [0, 1]), "one level"),
        (lambda s: s.fit(["x1"], 0, 0), "Name two arms"),
        (lambda s: s.fit(["x1", "y"], 0), "reads the outcome"),
        (lambda s: s.fit(["a * x1"], 0), "reads the treatment"),
        (lambda s: s.fit("x1 + x2", 0), "R formula"),
        (lambda s: s.fit(None, 0), "list of terms"),
        (lambda s: s.fit(["x1"], 0, by="sex"), "no `by`"),
        (lambda s: s.fit(["x1"], 0, estimator=["om", "dr"]), "one `estimator`"),
        (lambda s: s.fit(["x1"], 0, estimator="tmle"), "targets a mean"),
        (lambda s: s.fit(["factor(x1)"], 0, estimator="naive"), "the limit is 500"),
        (lambda s: s.fit(cfsql.Density(["x1"]), 0, estimator="dr"), "estimator is 'om'"),
        (lambda s: s.fit(cfsql.Density(["x1"]), 0, trim=5), "caps weights"),
        (lambda s: s.fit(cfsql.Density(["x1", "x2", "g", "h", "w", "f"]), 0), "at most 5,000"),
        (lambda s: s.fit(cfsql.Cells(["spline(x1, 2)"]), 0), "discrete terms"),
        (lambda s: s.fit(cfsql.Cells(["sex"]), 0).odds_ratios, "Only a logistic model"),
        (lambda s: s.evaluate(s.fit(["x1"], 0, 1), 0), "model of an effect"),
        (lambda s: s.evaluate("g", 0, estimator="wreg"), "targets a mean"),
        (lambda s: s.mean(0, estimator="bang_robins", trim=5), "as a covariate"),
        (lambda s: s.cross_validate([["x1"]], 0), "dict of candidates"),
        (lambda s: s.cross_validate({"m": ["x1"]}, 0, folds=1), "`folds` must be"),
        (lambda s: s.cross_validate({"m": {"terms": ["x1"]}}, 0), "`candidates` cannot be"),
        (lambda s: s.cross_validate({"m": ["factor(x1 > 2.7)"]}, 0), "'m', with fold|occurs in"),
    ],
)
def test_bad_questions(ask, message):
    with pytest.raises(cfsql.Error, match=message):
        ask(cfsql.Study(simulate(), **ROLES))


def test_tmle_stays_within_bounds():
    rng = np.random.default_rng(0)
    lowest = {"dr": 1.0, "tmle": 1.0}
    for _ in range(30):
        x = rng.normal(size=150)
        data = {"x1": x, "a": rng.random(150) < expit(2.5 * x), "y": rng.random(150) < 0.03}
        roles = {"outcome": "y", "treatment": "a", "covariates": ["x1"]}
        opened = cfsql.Study(
            pl.DataFrame(data).with_columns(mu=0.5 * (pl.col("x1") < -1) + 0.01),
            outcome_model=cfsql.Known("mu"),
            **roles,
        )
        found = numbers(opened.mean(1, estimator=list(lowest)), ["estimate"]).ravel()
        lowest = dict(zip(lowest, np.minimum(found, list(lowest.values())), strict=True))
    assert lowest["dr"] < 0 <= lowest["tmle"]


def test_a_fit_can_be_published():
    con = duckdb.connect()
    opened = cfsql.Study(simulate(), con=con, split=0.5, **ROLES)
    curve = opened.calibration(opened.fit(["x1"], 0), 0)
    opened.publish("p", estimator="tmle", bootstrap=20)
    query = "SELECT estimate FROM p.estimates WHERE metric = 'ici'"
    assert con.sql(query).fetchall() == [(one(curve, metric="ici")["estimate"],)]
