"""Censored and missing outcomes, changed uptake, and the hazard ratio."""

import json
from functools import cache
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

import cfsql
from benchmarks import lives
from cfsql import Event, Uptake
from tests import reference_time as reference
from tests.helpers import ESTIMATORS, ROLES, assert_same, numbers, one, simulate
from tests.reference import regress

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

EVENT = Event("time", "status", 2, competing=2)
TIMED = {"outcome": EVENT, "treatment": "a", "source": "s", "covariates": ["x1", "x2"]}
LIFELINES = json.loads((Path(__file__).parent / "lifelines.json").read_text())


@cache
def timed(size=800, step=0.0):
    rng = np.random.default_rng(3)
    return lives.censored(rng, size, step).with_columns(
        sex=rng.choice(["F", "M"], size), site=rng.integers(30, size=size)
    )


def arrays(table):
    return {column.name: column.to_numpy() for column in table}


@cache
def expected(step):
    data = arrays(timed(260, step))

    def estimates(k):
        found, arms = {}, [reference.transported(data, k, arm, 2) for arm in (0, 1)]
        u, stays = 0.2 + 0.6 * (data["x1"] > 0), data["time"] >= 2

        def masses(share, t, r, seen, y, mu):
            r = reference.normalised(r * share, seen, (t * share).sum(), stays)
            return reference.masses(t * share, r, y, mu)

        for estimator, (m1, total) in masses(1, *arms[0]).items():
            own = reference.metrics(m1, total, data["g"])
            found |= {(estimator, metric): value for metric, value in own.items()}
            sides = [masses(1 - u, *arms[0])[estimator], masses(u, *arms[1])[estimator]]
            found[estimator, "uptake"] = sum(m1.sum() for m1, _ in sides) / total.sum()
        weights = {
            "hazard_ratio": sum(r / r.sum() for _, r, *_ in arms),
            "censored_ratio": sum(masses(1, *own)["ipw"][1] for own in arms),
        }
        times = (np.full(len(k), -1), np.minimum(data["time"], 2), arms[0][3] > 0)
        for name, weight in weights.items():
            found["ipw", name] = reference.hazard_ratio(data["a"], weight, *times)
        return found

    return reference.with_errors(estimates, data["s"])


@pytest.mark.local
@pytest.mark.parametrize("step", [0, pytest.param(0.25, marks=pytest.mark.everywhere)])
def test_against_the_reference(study, step):
    opened, estimators = study(timed(260, step), **TIMED), ["ipw", "om", "dr"]
    modelled = study(timed(260, step), **TIMED, censoring_model=["x1", "x2"])
    uptake = Uptake("CASE WHEN x1 > 0 THEN 0.8 ELSE 0.2 END")
    results = {
        None: opened.evaluate("g", 0, metrics=["mean", "mse", "auc"], estimator=estimators),
        "uptake": opened.mean(uptake, estimator=estimators),
        "hazard_ratio": opened.hazard_ratio(1),
        "censored_ratio": modelled.hazard_ratio(1),
    }
    found = {
        (row["estimator"], name or row["metric"]): (row["estimate"], row["std_error"])
        for name, result in results.items()
        for row in result.to_polars().to_dicts()
    }
    assert found.keys() == expected(step).keys()
    for key, (estimate, error) in expected(step).items():
        assert found[key][0] == pytest.approx(estimate, rel=1e-7), key
        assert found[key][1] == pytest.approx(error, rel=1e-5), key


@pytest.mark.local
@pytest.mark.parametrize("name", ["untied", "tied"])
def test_lifelines(study, name):
    saved = LIFELINES[name]
    data, horizons = pl.DataFrame(saved["data"]), saved["horizons"]
    for key, is_composite in [("kaplan_meier", True), ("aalen_johansen", False)]:
        event = Event("time", "status", horizons, competing=2, composite=is_composite)
        result = study(data, outcome=event).mean(estimator=ESTIMATORS).to_polars()
        assert result["horizon"].to_list() == np.repeat(horizons, 4).tolist()
        np.testing.assert_allclose(result["estimate"], np.repeat(saved[key], 4), rtol=1e-9)
    if "cox" in saved:
        opened = study(data, outcome=Event("time", "status", competing=2), treatment="a")
        row = one(opened.hazard_ratio(1, estimator="naive"))
        assert np.log(row["estimate"]) == pytest.approx(saved["cox"]["log_ratio"], rel=1e-6)
        error = row["std_error"] / row["estimate"] * (199 / 200) ** 0.5
        assert error == pytest.approx(saved["cox"]["robust_error"], rel=1e-6)


def test_the_error_is_greenwoods():
    data = arrays(timed(step=0.25))
    time, ends = data["time"], data["status"] > 0
    counts = [((time >= u).sum(), (ends & (time == u)).sum()) for u in np.arange(1, 9) / 4]
    row = one(cfsql.Study(timed(step=0.25), outcome=Event("time", "status > 0", 2)).mean())
    variance = (1 - row["estimate"]) ** 2 * sum(d / n / (n - d) for n, d in counts)
    assert row["std_error"] == pytest.approx((variance * 800 / 799) ** 0.5, rel=1e-8)


@pytest.mark.parametrize("options", [{}, {"censoring_model": cfsql.Cells()}])
def test_each_group_and_arm_has_its_own_curve(options):
    data = timed(step=0.25)
    opened = cfsql.Study(data, outcome=EVENT, treatment="a", **options)
    for row in opened.mean([0, 1], estimator=ESTIMATORS, by="sex").to_polars().to_dicts():
        own = arrays(data.filter(sex=row["sex"], a=int(row["under"])))
        assert row["estimate"] == pytest.approx(
            reference.aalen_johansen(own["time"], own["status"], 2)
        )


def test_without_censoring_it_is_the_plain_outcome():
    data = timed().filter((pl.col("status") > 0) | (pl.col("time") >= 2))
    plain = cfsql.Study(data, **TIMED | {"outcome": "status = 1 AND time <= 2"})
    weighted = cfsql.Study(
        data, **TIMED | {"outcome": "status = 1 AND time <= 2"}, missing_outcome="weight"
    )
    for ask in [
        lambda s: s.effect(1, estimator=[*ESTIMATORS, "tmle"], tilt=None),
        lambda s: s.evaluate("g", 0, setting="joint"),
        lambda s: s.fit(["x1"], 0).coefficients,
    ]:
        assert_same(ask(cfsql.Study(data, **TIMED)), ask(plain), tolerance=1e-12)
        assert_same(ask(weighted), ask(plain), tolerance=1e-12)


def test_ways_to_name_a_competing_event():
    data = timed().with_columns(died=pl.col("status") == 2, cause=pl.col("status").cast(str))
    first, *others = (
        cfsql.Study(data, **TIMED | {"outcome": Event("time", status, 2, competing)}).effect(1)
        for status, competing in [
            ("status", 2),
            ("status", [2, 3]),
            ("status", "died"),
            ("cause = '1'", "NULLIF(cause, '0') = '2'"),
        ]
    )
    for other in others:
        assert_same(other, first)


def test_order_scale_labels_and_units_change_nothing():
    def ask(data, arm=1, outcome=EVENT, **design):
        opened = cfsql.Study(data, **TIMED | {"outcome": outcome}, **design)
        results = [opened.effect(arm, setting="observational"), opened.hazard_ratio(arm)]
        return np.concatenate([numbers(result) for result in results])

    data = timed(step=0.25).with_columns(w=1 + pl.col("site") % 3)
    wanted = ask(data, weights="w")
    for found in [
        ask(data.sample(fraction=1, shuffle=True, seed=1), weights="w"),
        ask(data, weights="w * 1000"),
        ask(
            data.with_columns(a=pl.col("a").replace_strict({1: "drug", 0: "none"})),
            "drug",
            weights="w",
        ),
        ask(data, outcome=Event("time * 365.25", "status", 730.5, competing=2), weights="w"),
    ]:
        np.testing.assert_allclose(found, wanted, rtol=1e-7)
    repeated = data.select(pl.all().repeat_by("w").explode())
    np.testing.assert_allclose(ask(data, frequency="w"), ask(repeated), rtol=1e-7)


def test_several_horizons_are_each_alone():
    opened = cfsql.Study(timed(), **TIMED)
    for ask in (
        opened.effect,
        opened.hazard_ratio,
        lambda arm, **o: opened.evaluate("g", arm, **o),
    ):
        curve = ask(1, horizon=[2, 0.5, 1])
        wanted = np.concatenate([numbers(ask(1, horizon=own)) for own in (0.5, 1, 2)])
        np.testing.assert_allclose(numbers(curve), wanted, rtol=1e-9)
        assert curve.plot().axes[0].get_xlabel() == "Horizon"


@pytest.mark.local
def test_the_bootstrap_refits_the_censoring_model(study, engine):
    times = 400 if engine == "duckdb" else 6
    opened = study(timed(), **TIMED, cluster="site" if engine == "duckdb" else None)
    for ask in (opened.effect, opened.hazard_ratio):
        found = ask(1, estimator="ipw", bootstrap=times)
        if engine == "duckdb":
            wanted = numbers(ask(1, estimator="ipw"), ["std_error"])
            np.testing.assert_allclose(numbers(found, ["std_error"]), wanted, rtol=0.12)
        else:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("cfsql.engines.duck.HELD_SHARE", 0.2)
                local = getattr(cfsql.Study(timed(), **TIMED), ask.__name__)
                assert_same(found, local(1, estimator="ipw", bootstrap=times), tolerance=1e-4)


def test_a_replicate_is_the_estimate_on_its_counts(monkeypatch):
    """Every replicate draws the same counts, so their spread is 0 and their value is known."""
    from cfsql.inference.bootstrap.counts import Resampler

    data = timed().sort("s", "x1")
    counts = np.random.default_rng(0).integers(3, size=data.height)
    monkeypatch.setattr(
        Resampler, "counts", lambda self, some: np.tile(counts * 1.0, (len(some), 1))
    )
    roles = TIMED | {"covariates": ["x1", "x2"], "censoring_model": ["x1", "x2"]}
    for verb in ("mean", "hazard_ratio"):
        drawn = getattr(cfsql.Study(data.drop("g"), **roles), verb)(
            1, bootstrap=2, interval="percentile"
        )
        again = getattr(cfsql.Study(data.with_columns(f=counts), **roles, frequency="f"), verb)(1)
        assert one(drawn)["conf_low"] == pytest.approx(one(again)["estimate"], rel=1e-4)


def test_every_verb_takes_an_event(tmp_path):
    data = timed(3000)
    con = duckdb.connect()
    opened = cfsql.Study(data, **TIMED, split=0.5, con=con)
    model = opened.fit(["x1"], 0)
    model.save(tmp_path / "model.json")
    assert "`status` by 2" in repr(cfsql.load_model(tmp_path / "model.json"))
    learned = opened.fit(["x1"], 0, learner=LogisticRegression())
    assert np.abs(learned.predict(data) - model.predict(data)).max() < 0.1
    assert one(opened.evaluate(model, 0), metric="auc")["estimate"] > 0.65
    slope = one(opened.calibration("g", 0), metric="calibration_slope")  # g has the true slope
    assert abs(slope["estimate"] - 1) < 3 * slope["std_error"]
    assert opened.cross_validate({"x1": ["x1"], "none": ["sex"]}, 0).best == "x1"
    assert one(opened.benchmark(0), setting="difference")["p_value"] > 0.01
    for result in [opened.roc(model, 0), opened.decision_curve(model, 0, threshold=[0.2, 0.4])]:
        assert result.to_polars()["std_error"].null_count() == 0
    tilted = opened.mean(0, tilt=[0, 0.5], estimator=["om", "ipw", "dr"], setting="observational")
    plain, moved = numbers(tilted, ["estimate"]).reshape(3, 2).T
    assert np.ptp(moved - plain) < 0.005 < 0.03 < (moved - plain).min()
    targeted = numbers(opened.mean(0, estimator=["dr", "tmle", "wreg", "bang_robins"]))
    assert np.ptp(targeted, axis=0).max() < targeted[0, 1] / 4  # of a standard error
    assert opened.check().ok and opened.balance().to_polars().height
    for result in [opened.effect(1, by="sex"), opened.hazard_ratio(1), opened.mean(Uptake(0.6))]:
        np.testing.assert_allclose(
            con.sql(result.sql).pl()["estimate"], result.to_polars()["estimate"]
        )
    risk = one(opened.publish("followed"), metric="mean", under="0")["estimate"]
    query = "SELECT SUM(m1) / SUM(t) FROM followed.masses WHERE under = '0'"
    assert con.sql(query).fetchall()[0][0] == pytest.approx(risk)


def test_a_large_fit_starts_from_a_subsample(monkeypatch):
    data = lives.censored(np.random.default_rng(0), 20_000)
    wanted = cfsql.Study(data, **TIMED).effect(1, estimator="ipw")
    monkeypatch.setattr("cfsql.nuisance.moments._PILOT_ROWS", 500)
    assert_same(cfsql.Study(data, **TIMED).effect(1, estimator="ipw"), wanted, tolerance=1e-4)


def test_whole_years_with_heavy_censoring():
    """A quarter are censored each year. Breslow's ties would be 7 standard errors off."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=100_000)
    event, leaves = np.ceil(
        rng.exponential(size=(2, len(x))) / [0.15 * np.exp(x), 0.3 * np.exp(0.6 * x)]
    )
    data = pl.DataFrame({"x": x, "time": np.minimum(event, leaves), "status": event <= leaves})
    row = one(
        cfsql.Study(data, outcome=Event("time", "status", 4), covariates=["x"]).mean(
            estimator="ipw"
        )
    )
    assert abs(row["estimate"] - np.mean(1 - np.exp(-0.6 * np.exp(x)))) < 3 * row["std_error"]


def test_rare_censoring_and_levels_without_any():
    data = timed().with_columns(is_lost=(pl.col("status") == 0) & (pl.col("time") < 2))
    few = data.filter(~pl.col("is_lost") | (pl.int_range(pl.len()) % 40 == 0))
    result = cfsql.Study(few, **TIMED | {"covariates": ["x1", "x2", "sex"]}).effect(1)
    assert any("Kaplan-Meier" in note for note in result.notes)
    men_only = data.filter(~pl.col("is_lost") | (pl.col("sex") == "M"))
    found, wanted = (
        cfsql.Study(men_only, outcome=EVENT, covariates=["sex"], censoring_model=model).mean(
            estimator="ipw"
        )
        for model in (None, cfsql.Cells())
    )
    assert_same(found, wanted, tolerance=0.01)


def test_people_who_cannot_reach_the_horizon_are_refused():
    """A third entered so late that the study closed on them."""
    late = pl.col("site") < 10
    closes = pl.when(late).then(0.5 + pl.col("site") / 10).otherwise(9)
    data = timed(3000).with_columns(
        late=late,
        time=pl.min_horizontal("time", closes),
        status=pl.col("status") * (pl.col("time") <= closes),
    )
    with pytest.raises(cfsql.PositivityError, match=r"reach the horizon|settles who is censored"):
        cfsql.Study(data, **TIMED | {"covariates": ["x1", "late"]}).effect(1)


@pytest.mark.parametrize(
    ("outcome", "options", "message"),
    [
        (Event("time", "status", 5, 2), {}, "horizon, 5, is past the end of follow-up"),
        (Event("time - a", "status", 1, 2), {}, r"`time - a` is negative in \d+ rows"),
        (Event("time", "status", 2), {}, r"`status` has an unknown code in \d+ rows"),
        (Event("time", "sex", 2), {}, "`sex` has an unknown code"),
        (Event("time", "status", competing=2), {}, "needs a `horizon`"),
        (Event("NULLIF(time, 3)", "status", 2, 2), {}, r"is missing, NaN or infinite in \d+"),
        (
            Event("LEAST(time, 3 - 2 * a)", "status * (time < 3 - 2 * a)", 2, 2),
            {},
            "which is 1 for",
        ),
        (EVENT, {"covariates": ["time"]}, "reads the outcome"),
        (EVENT, {"censoring_model": LogisticRegression()}, "list of terms for a Cox model"),
        (EVENT, {"outcome_model": cfsql.Bayes()}, "Posterior draws cannot go with an `Event`"),
        (EVENT, {"missing_outcome": "weight"}, "censor people"),
        ("status = 1", {"censoring_model": []}, "`censoring_model` needs an `Event`"),
        ("status = 1", {"missing_outcome": "drop"}, "`missing_outcome` cannot be 'drop'"),
        ("NULLIF(status, 2)", {}, "`missing_outcome='weight'`"),
    ],
)
def test_bad_studies(outcome, options, message):
    with pytest.raises(cfsql.Error, match=message):
        cfsql.Study(timed(), **TIMED | {"outcome": outcome} | options).effect(1)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda s: Event("time", "status", -1), "must be a time above 0"),
        (lambda s: Event("time", "status", 1, competing=1), "`competing` cannot be 1"),
        (lambda s: Event("time", "status", 1, composite=True), "needs a `competing` event"),
        (lambda s: s.fit(["x1"], 0, horizon=[1, 2]), "Choose one for this question"),
        (lambda s: s.mean(0, horizon=[1, 2], tilt=0.5), "with no `tilt`"),
        (lambda s: s.hazard_ratio(1, estimator="dr"), "'ipw' or 'naive'"),
        (lambda s: s.hazard_ratio(1, tilt=1), "`tilt` has no meaning"),
        (lambda s: Uptake(60), "a chance in"),
        (lambda s: s.mean(Uptake("x1")), r"lies outside \[0, 1\]"),
        (lambda s: s.mean(Uptake("a")), "reads the treatment"),
        (lambda s: s.mean(Uptake({0: 0.5, 1: 0.6})), "add up to 1"),
        (lambda s: s.mean(Uptake(0.5), estimator="tmle"), "`tmle` cannot go with `Uptake`"),
        (lambda s: s.mean(Uptake(0.5), tilt=1), "`tilt` cannot go with `Uptake`"),
        (lambda s: s.balance(Uptake(0.5)), "take levels"),
    ],
)
def test_bad_questions(ask, message):
    with pytest.raises(cfsql.Error, match=message):
        ask(cfsql.Study(timed(), **TIMED))


def test_an_arm_without_events_has_no_hazard_ratio():
    opened = cfsql.Study(timed(), **TIMED | {"outcome": Event("time", "status = 1 AND a = 0")})
    result = opened.hazard_ratio(1)
    assert one(result)["estimate"] is None and "no finite value" in result.warnings[0]


@pytest.mark.local
def test_missing_outcomes_against_the_reference(study):
    data = simulate(200, binary=False, seed=2)
    is_seen = np.random.default_rng(0).random(200) < 0.75 + 0.15 * np.tanh(data["x1"].to_numpy())
    data, own = data.with_columns(y=pl.when(pl.Series(is_seen)).then("y")), arrays(data)
    x, rows = reference.design(own, ["x1", "x2"]), own["a"] == 1

    def estimates(k):
        seen = rows * is_seen / regress(x, is_seen * 1.0, k, rows, True)
        r = k * seen / regress(x, rows * 1.0, k, k > 0, True)
        r *= k.sum() / r.sum()
        found = reference.masses(k, r, own["y"], regress(x, own["y"], k * seen, seen > 0, False))
        return {name: m1.sum() / total.sum() for name, (m1, total) in found.items()}

    wanted = reference.with_errors(estimates, np.zeros(200))
    result = study(data, **ROLES, missing_outcome="weight").mean(1, estimator=list(wanted))
    np.testing.assert_allclose(numbers(result)[:, :2], list(wanted.values()), rtol=1e-6)
    assert any(own.startswith("Missing outcomes") for own in result.assumptions)


@pytest.mark.parametrize("binary", [True, False])
def test_an_uptake_mixes_its_arms(binary):
    opened = cfsql.Study(simulate(binary=binary, arms=3), **ROLES, source="s")
    options = {"estimator": ESTIMATORS, "metrics": ["mean", "mse", "mae"], "by": "sex"}
    first, second = (opened.evaluate("g", arm, **options) for arm in (0, 2))
    mixed = opened.evaluate("g", Uptake({0: 0.4, 2: 0.6}), **options)
    wanted = 0.4 * numbers(first, ["estimate"]) + 0.6 * numbers(second, ["estimate"])
    np.testing.assert_allclose(numbers(mixed, ["estimate"]), wanted, rtol=1e-9)
    assert_same(opened.evaluate("g", Uptake({0: 1}), **options), first)
    with pytest.raises(cfsql.SpecificationError, match="One chance is for two arms"):
        opened.mean(Uptake(0.6))


def test_a_model_under_an_uptake():
    data = simulate(20_000)
    opened = cfsql.Study(data, **ROLES)
    none, some, every = (opened.fit(["x1"], Uptake(u)).predict(data) for u in (0, 0.6, 1))
    np.testing.assert_allclose(some, 0.4 * none + 0.6 * every, atol=0.005)
    learned = opened.fit(["x1"], Uptake(0.6), learner=LogisticRegression()).predict(data)
    np.testing.assert_allclose(learned, some, atol=0.02)
    effects = (
        one(opened.effect(*arms), metric="difference")
        for arms in [(Uptake(0.6), Uptake(0.05)), (1, 0)]
    )
    changed, whole = (np.array([row["estimate"], row["std_error"]]) for row in effects)
    np.testing.assert_allclose(changed, 0.55 * whole)
