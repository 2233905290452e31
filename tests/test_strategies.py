"""Strategies on rows of visits."""

from functools import cache

import duckdb
import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import cfsql
from benchmarks import follow_up, lives
from cfsql import Event, Strategy
from tests import reference_time as reference
from tests.helpers import ESTIMATORS, ROLES, assert_same, numbers, one, simulate

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

EVENT = Event("time", "status", 3)
VISITS = {"outcome": EVENT, **follow_up.OF_VISITS}
MODELS = {f"{name}_model": ["z", "l"] for name in ("outcome", "treatment", "censoring")}
ALWAYS, NEVER, DYNAMIC = follow_up.STRATEGIES


@cache
def visits(size=3000):
    return lives.visits(np.random.default_rng(4), size)


@cache
def expected():
    table = visits(1200)
    data = {column.name: column.to_numpy() for column in table.filter(visit=0)}
    for name in ("l", "a"):
        data[name] = np.zeros((1200, 3), int)
        data[name][table["id"], table["visit"]] = table[name]
    stops = [np.minimum(data["time"], at + 1) for at in range(3)] * 2
    starts = np.repeat([0, 1, 2] * 2, 1200)
    ends = np.concatenate([(data["status"] == 1) & (data["time"] == stop) for stop in stops])

    def estimates(k):
        found, weights = {}, []
        for strategy, rule in follow_up.STRATEGIES.items():
            means, own = reference.strategy(data, k, rule, 3)
            found |= {(str(strategy), estimator): mean for estimator, mean in means.items()}
            weights += own
        weight, arm = np.concatenate(weights[:6]), np.repeat([1, 0], 3600)
        columns = [own[weight > 0] for own in (arm, weight, starts, np.concatenate(stops), ends)]
        return found | {"ratio": reference.hazard_ratio(*columns)}

    return estimates


@pytest.mark.local
@pytest.mark.parametrize(
    "strategies", [[ALWAYS, NEVER], pytest.param([DYNAMIC], marks=pytest.mark.everywhere)]
)
def test_against_the_reference(study, strategies):
    wanted = expected()(np.ones(1200))
    result = study(visits(1200), **VISITS, **MODELS).mean(strategies, estimator=["ipw", "om", "dr"])
    for row in result.to_polars().to_dicts():
        assert row["estimate"] == pytest.approx(wanted[row["under"], row["estimator"]], rel=1e-7)
    if strategies[1:]:
        opened = study(visits(1200), **VISITS, treatment_model=["z", "l"])
        assert one(opened.hazard_ratio(*strategies))["estimate"] == pytest.approx(wanted["ratio"])


def test_errors_against_the_reference():
    """The influence of a cluster is the slope in the multiplicity of all its people."""
    cluster, z = np.arange(1200) % 6, []
    for own in range(6):
        up, down = (expected()(1 + step * (cluster == own)) for step in (1e-5, -1e-5))
        z.append({key: (up[key] - down[key]) / 2e-5 for key in up})
    errors = {key: (6 * np.var([own[key] for own in z], ddof=1)) ** 0.5 for key in z[0]}
    roles = VISITS | {"cluster": "id % 6"}
    opened = cfsql.Study(visits(1200), **roles, **MODELS)
    result = opened.mean([ALWAYS, NEVER, DYNAMIC], estimator=["ipw", "om", "dr"])
    for row in result.to_polars().to_dicts():
        assert row["std_error"] == pytest.approx(errors[row["under"], row["estimator"]], rel=1e-4)
    ratio = cfsql.Study(visits(1200), **roles, treatment_model=["z", "l"]).hazard_ratio(
        ALWAYS, NEVER
    )
    assert one(ratio)["std_error"] == pytest.approx(errors["ratio"], rel=1e-4)


@pytest.mark.parametrize("setting", ["observational", "transport", "joint"])
@pytest.mark.parametrize("kind", ["binary", "continuous", "event"])
def test_one_visit_is_the_plain_analysis(setting, kind):
    data, roles = simulate(binary=kind == "binary"), ROLES | {"source": "s"}
    if kind == "event":
        data = lives.censored(np.random.default_rng(0), 800)
        roles["outcome"] = Event("time", "status", 2, competing=2)
    plain = cfsql.Study(data, **roles)
    opened = cfsql.Study(
        data.with_row_index().with_columns(visit=1), **roles, id="index", visit="visit"
    )
    options = {"estimator": ESTIMATORS, "setting": setting}
    wanted = plain.effect(1, 0, **options)
    assert_same(opened.effect(1, 0, **options), wanted)
    assert_same(opened.effect(ALWAYS, NEVER, **options), wanted)
    options["metrics"] = ["mse", "mae"]
    assert_same(opened.evaluate("g", NEVER, **options), plain.evaluate("g", 0, **options))
    assert_same(
        *(
            s.fit(["x1"], arm, setting=setting).coefficients
            for s, arm in [(opened, NEVER), (plain, 0)]
        )
    )


def test_saturated_models_agree():
    models = {name: cfsql.Cells() for name in MODELS}
    opened = cfsql.Study(visits(20_000), **VISITS, **models)
    found = numbers(opened.mean([NEVER, DYNAMIC], estimator=["ipw", "om", "dr"])).reshape(3, -1)
    np.testing.assert_allclose(found[1:], found[:2], rtol=1e-8)


@pytest.mark.parametrize(
    ("rule", "same"),
    [
        ("lag(l) OVER (PARTITION BY id ORDER BY visit) = 1", "lag(l, 1, 0)"),
        ("max(l) = 1", Strategy("l = 1", stay=True)),
        ("bool_or(l = 1)", "count_if(l = 1) > 0"),
        ("avg(l) = 1", "min(l)"),
        (
            "sum(l) OVER (ORDER BY visit ROWS BETWEEN 1 PRECEDING AND CURRENT ROW) = 2",
            "l * lag(l) = 1",
        ),
        ("first(l) = 1", "CASE WHEN visit = 0 THEN l ELSE lag(a) END"),
        ("l = 1 OR max(lag(a)) = 1", Strategy("l", stay=True)),
        ("visit >= 1", "lag(1, 1, 0)"),
        ("0", NEVER),
        ("sum(CASE WHEN l = 1 THEN 1 END) >= 1", "max(l)"),
        ("avg(NULLIF(l, 0)) = 1", "count(NULLIF(l, 0)) > 0"),
        ("bool_or(l = 1 OR lag(l) = 1)", "count_if(l = 1 OR lag(l) = 1) > 0"),
        ("bool_or(l = 1 OR lag(l) = 1)", "max(l)"),
    ],
)
def test_ways_to_write_a_rule(rule, same):
    opened = cfsql.Study(visits(), **VISITS, **MODELS)
    found = opened.mean(Strategy(rule))
    wanted = opened.mean(Strategy(same) if isinstance(same, str) else same)
    assert_same(found, wanted)
    assert found.followers.drop("under").equals(wanted.followers.drop("under"))


def test_followers_are_counted():
    result = cfsql.Study(visits(), **VISITS).mean(NEVER)
    data = visits().sort("id", "visit").with_columns(started=pl.col("a").cum_sum().over("id"))
    wanted = data.group_by("visit").agg(
        came=(pl.col("started") == pl.col("a")).sum(), followed=(pl.col("started") == 0).sum()
    )
    assert result.followers.drop("under").rows() == wanted.sort("visit").rows()
    assert f"0: {wanted.sort('visit')['followed'][0]:,} of 3,000" in result.notes[0]


def test_layouts_and_labels_change_nothing(tmp_path):
    data = visits()
    wanted = cfsql.Study(data, **VISITS).effect(DYNAMIC, NEVER)
    is_last = pl.col("visit") == pl.col("visit").max().over("id")
    periods = data.with_columns(
        time=pl.min_horizontal("time", pl.col("visit") + 1), status=pl.col("status") * is_last
    )
    words = data.with_columns(
        a=pl.col("a").replace_strict({0: "no drug", 1: "statin"}),
        id=pl.format("p{}", "id"),
        visit=2001 + 2 * pl.col("visit"),
        z=pl.when(pl.col("visit") == 0).then("z"),
    ).rename({"l": "high LDL"})
    words.write_csv(tmp_path / "visits.csv")
    for table in (data.sample(fraction=1, shuffle=True, seed=0), periods, data.cast({"a": bool})):
        assert_same(cfsql.Study(table, **VISITS).effect(DYNAMIC, NEVER), wanted)
    roles = VISITS | {"covariates": ["z", "high LDL"], "treated": "statin"}
    rule = Strategy('"high LDL" = 1 AND lag("high LDL") = 1', stay=True)
    assert_same(
        cfsql.Study(tmp_path / "visits.csv", **roles).effect(rule, Strategy("no drug")), wanted
    )


def test_a_flag_that_is_null_or_one_changes():
    """As a LEFT JOIN gives it. `z` is on the first row only, and is no covariate."""
    data = visits().with_columns(flag=pl.when(l=1).then(1), first_z=pl.when(visit=0).then("z"))
    wanted = cfsql.Study(data, **VISITS | {"covariates": ["l"]})
    for options in [
        {"covariates": ["flag IS NOT NULL"]},
        {"covariates": ["flag"], "missing": "indicator"},
    ]:
        opened = cfsql.Study(data, **VISITS | options)
        assert_same(opened.mean(NEVER), wanted.mean(NEVER))
        for rule, same in [("coalesce(flag, 0) = 1", "l = 1"), ("first_z = 1", "z = 1")]:
            assert_same(opened.mean(Strategy(rule)), wanted.mean(Strategy(same)), tolerance=1e-6)


def test_visits_are_not_taken_for_people():
    with pytest.raises(cfsql.DataError, match="If the rows are visits, give `visit=`"):
        cfsql.Study(visits(), **VISITS | {"visit": None}).mean(0)


def test_visits_after_the_horizon_do_not_count():
    early = cfsql.Source(visits(), where="visit < 2")
    found, wanted = (
        cfsql.Study(data, **VISITS).mean(NEVER, horizon=[0.5, 2]) for data in (visits(), early)
    )
    assert_same(found, wanted)
    assert found.followers["visit"].to_list() == [0, 1]
    assert_same(*(cfsql.Study(visits(), **VISITS).mean(arm, horizon=1) for arm in (NEVER, 0)))


def test_a_level_is_by_intention_to_treat():
    found = cfsql.Study(visits(), **VISITS).hazard_ratio(1)
    first = cfsql.Study(
        visits().filter(visit=0), outcome=EVENT, treatment="a", covariates=["z", "l"]
    )
    assert_same(found, first.hazard_ratio(1))
    assert any(own.startswith("Intention to treat") for own in found.assumptions)


def final_outcomes(size):
    """A number at a last visit that has no treatment. Those with a high `l` drop out."""
    rng = np.random.default_rng(0)
    level, a, y, here, rows = (
        np.zeros(size),
        np.zeros(size),
        np.zeros(size),
        np.full(size, True),
        [],
    )
    for visit in range(5):
        level = 0.5 * level - 0.5 * a + rng.normal(size=size)
        a = rng.random(size) < lives.expit(0.5 * level + 2 * a - 1.5)
        y = y + level - a
        rows.append(
            pl.DataFrame({"id": range(size), "visit": visit, "l": level, "a": a * 1}).filter(here)
        )
        here &= rng.random(size) > lives.expit(level - 3)
    rows.append(pl.DataFrame({"id": range(size), "visit": 5, "y": y}).filter(here))
    return pl.concat(rows, how="diagonal_relaxed")


def test_an_outcome_at_the_end_with_dropout():
    roles = {"outcome": "y", "treatment": "a", "id": "id", "visit": "visit", "covariates": ["l"]}
    data = final_outcomes(40_000)
    with pytest.raises(cfsql.DataError, match="missing_outcome='weight'"):
        cfsql.Study(data, **roles).mean(NEVER)
    truth = -5 - sum(1 - 0.5**visit for visit in range(5))
    for model in (None, ["l", "sum(l)", "a", "a * l", "lag(a)"], LinearRegression()):
        opened = cfsql.Study(data, **roles, missing_outcome="weight", outcome_model=model)
        result = opened.effect(ALWAYS, NEVER, estimator=["naive", "dr"])
        naive, dr = (one(result, metric="difference", estimator=e) for e in ("naive", "dr"))
        assert abs(dr["estimate"] - truth) < 3 * dr["std_error"] < abs(naive["estimate"] - truth)


def test_every_verb_takes_a_strategy():
    con = duckdb.connect()
    opened = cfsql.Study(visits(20_000), **VISITS, split=0.5, con=con)
    truth = follow_up.truth_under(NEVER)["mean"]
    learner = {"learner": LogisticRegression(), "estimator": "ipw"}
    for model in [opened.fit(["z", "l"], NEVER), opened.fit(["z", "l"], NEVER, **learner)]:
        assert model.predict(visits(20_000).filter(visit=0)).mean() == pytest.approx(
            truth, abs=0.03
        )
        ratio = one(opened.evaluate(model, NEVER, metrics="oe_ratio"))
        assert abs(ratio["estimate"] - 1) < 4.5 * ratio["std_error"]
    assert opened.cross_validate({"z": ["z"], "both": ["z", "l"]}, NEVER, folds=2).best == "both"
    assert opened.calibration("g", NEVER, bins=[0, 0.3, 1]).to_polars().height
    result = opened.effect(DYNAMIC, NEVER, by="z", trim=5)
    np.testing.assert_allclose(con.sql(result.sql).pl()["estimate"], result.to_polars()["estimate"])
    assert opened.check().ok


def test_the_bootstrap_draws_people():
    opened = cfsql.Study(visits(), **VISITS)
    found, wanted = (opened.mean(NEVER, bootstrap=times) for times in (300, None))
    assert_same(found, wanted, ["estimate", "std_error"], tolerance=0.12)


def test_a_strategy_is_carried_to_a_target():
    target = visits().filter(visit=0, z=1).select("z", "l")
    opened = cfsql.Study(observational=visits(20_000), target=target, **VISITS)
    truth = follow_up.followed(NEVER).filter(z=1)["y"].mean()
    for row in opened.mean(NEVER, estimator=["ipw", "om", "dr"]).to_polars().to_dicts():
        assert abs(row["estimate"] - truth) < 3 * row["std_error"]
    assert one(opened.mean(NEVER, bootstrap=3))["std_error"] > 0


SOME = pl.col("id") < 50


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda d: pl.concat([d, d.head(2)]), {}, "`visit` is repeated for 2 people"),
        (
            lambda d: d.filter(~SOME | (pl.col("visit") != 1)),
            {},
            r"`visit` is skipped by \d+ people",
        ),
        (lambda d: d.filter(~SOME | (pl.col("visit") != 0)), {}, "row from visit 0 to their last"),
        (
            lambda d: d.filter(~SOME | (pl.col("visit") < 2)),
            {},
            r"no row for visit 2 for \d+ people",
        ),
        (lambda d: d.with_columns(visit=pl.col("time")), {}, "over 60 values"),
        (lambda d: d.with_columns(id=pl.when(~SOME).then("id")), {}, "`id` is missing"),
        (lambda d: d.with_columns(status=pl.col("visit") == 0), {}, "rows after the event"),
        (lambda d: d, {"id": None}, "`visit` needs an `id`"),
        (lambda d: d, {"visit": None}, "needs a row for each visit"),
        (
            lambda d: (
                d.filter(visit=0).drop("visit").join(pl.DataFrame({"visit": range(3)}), how="cross")
            ),
            {},
            "Everyone has a row for visit 2",
        ),
        (lambda d: d, {"id": None, "visit": None}, "needs a row for each visit"),
        (lambda d: d, {"weights": "1 + l"}, "changes between the visits"),
        (lambda d: d, {"outcome": "status"}, "left before visit 2 without the event"),
        (lambda d: d, {"covariates": ["lead(l)"]}, "looks into the future"),
        (lambda d: d, {"covariates": ["lag(status)"]}, "reads the outcome"),
        (lambda d: d, {"treatment_model": cfsql.Known(0.5)}, "takes a column"),
        (
            lambda d: d.with_columns(l=pl.when(~SOME | (pl.col("visit") < 2)).then("l")),
            {"missing": "drop"},
            "`l at visit 2` is missing.*favour",
        ),
        (
            lambda d: d.with_columns(a=pl.col("a") | (pl.col("visit") == 1).cast(int)),
            {},
            r"Nobody follows 'always 0' at visit 1: 0 of the [\d,]+ people",
        ),
        (
            lambda d: d.with_columns(a=pl.col("a") | (pl.col("l") * (pl.col("visit") == 2))),
            {},
            "Positivity fails.*no chance to follow it at visit 2, by `l at visit 2`",
        ),
    ],
)
def test_bad_visits(change, options, message):
    with pytest.raises(cfsql.Error, match=message):
        cfsql.Study(change(visits()), **VISITS | options).mean(NEVER)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("lead(l) = 1", "looks into the future"),
        ("lag(l, -1) = 1", "looks into the future"),
        ("max(l) OVER (PARTITION BY id) = 1", "looks into the future"),
        ("max(l) OVER (ORDER BY visit DESC) = 1", "looks into the future"),
        ("sum(l) OVER (ORDER BY visit ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING) = 1", "the future"),
        ("status = 1", "reads the outcome"),
        ("time > 2", "reads the outcome"),
        ("lag(l) OVER (PARTITION BY z ORDER BY visit) = 1", "a window can only be"),
        ("median(l) = 1", "the functions over a person's visits"),
        ("a = 1", "reads the treatment that it is to decide"),
        ("lag(l)", "gives no level at visit 0"),
        ("2 * l", "gives 2.*which is no level of `a`"),
        ("ldl > 190", "no column `ldl`"),
        ("", "neither a column nor"),
        (2, "0 rows have that level"),
        ("(SELECT 1) = 1", "no subquery"),
    ],
)
def test_bad_rules(rule, message):
    with pytest.raises(cfsql.Error, match=message):
        cfsql.Study(visits(), **VISITS).mean(Strategy(rule))


@pytest.mark.parametrize("wrong", ["outcome", "weights"])
def test_dr_holds_with_one_model_wrong(wrong):
    """In one large sample each, where `naive` is far off."""
    rng, models = np.random.default_rng(0), follow_up.models_with(wrong, "treatment_model")
    opened = cfsql.Study(lives.visits(rng, 100_000), **VISITS, **models)
    timed = cfsql.Study(
        lives.censored(rng, 100_000), outcome=follow_up.EVENT, **follow_up.ROLES, **models
    )
    cases = [(opened, own, follow_up.truth_under(own)) for own in (NEVER, DYNAMIC)]
    for study, arm, truth in [*cases, (timed, 0, follow_up.truth(0))]:
        result = study.mean(arm, estimator=["naive", "dr"], setting="observational")
        naive, dr = (
            abs(r["estimate"] - truth["mean"]) / r["std_error"]
            for r in result.to_polars().to_dicts()
        )
        assert dr < 3 < 5 < naive
