"""What must not change an answer, and what must."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import cfsql
from benchmarks import worlds
from tests.helpers import ESTIMATORS, ROLES, assert_same, numbers, on_spark, one, simulate
from tests.reference import regress

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

STACKED = ROLES | {"source": "s", "covariates": ["spline(x1, 3)", "x2", "ward"]}
EVERY = {"estimator": ESTIMATORS}


def evaluation(opened, **options):
    return opened.evaluate("g", under=0, **EVERY | options)


@pytest.mark.local
@pytest.mark.parametrize("split", [None, 0.6])
def test_row_order(study, split):
    data = simulate()
    shuffled = data.sample(fraction=1, shuffle=True, seed=1)
    assert_same(*(evaluation(study(d, split=split, **STACKED), by="sex") for d in (data, shuffled)))


@pytest.mark.parametrize("setting", ["observational", "transport", "joint"])
@pytest.mark.local
def test_weight_scale(study, setting):
    opened = [study(simulate(), weights=text, **STACKED) for text in ("w", "w * 1000")]
    assert_same(*(evaluation(each, setting=setting) for each in opened))


@pytest.mark.local
def test_swapping_text_arms_flips_the_effect(study):
    data = simulate().with_columns(
        a=pl.col("a").replace_strict({1: "RHC", 0: "No RHC"}),
        swapped=pl.col("a").replace_strict({0: "RHC", 1: "No RHC"}),
    )
    effect, flipped = (
        study(data, **STACKED | {"treatment": name})
        .effect("RHC", **EVERY)
        .to_polars()
        .filter(metric="difference")
        for name in ("a", "swapped")
    )
    assert set(effect["versus"]) == {"No RHC"}
    np.testing.assert_allclose(flipped["estimate"], -effect["estimate"], rtol=1e-8)
    np.testing.assert_allclose(flipped["std_error"], effect["std_error"], rtol=1e-7)


@pytest.mark.local
def test_relabelling_three_arms_and_levels(study):
    data = simulate(arms=3)
    names = {0: "z", 1: "a", 2: "m"}
    renamed = data.with_columns(pl.col("a").replace_strict(names), pl.col("ward").str.reverse())
    options = {"covariates": ["x1", "ward", "ward * x2"]}
    assert_same(
        study(data, **ROLES | options).effect([1, 2], versus=0, **EVERY),
        study(renamed, **ROLES | options).effect(["a", "m"], versus="z", **EVERY),
    )


@pytest.mark.local
@pytest.mark.parametrize("options", [{}, {"trim": 1.5}, {"trim_quantile": 0.9}])
def test_a_frequency_is_so_many_copies(study, options):
    data = simulate()
    copies = data[np.repeat(np.arange(data.height), data["f"].to_numpy())]
    counted = evaluation(study(data, frequency="f", weights="w", **STACKED), **options)
    repeated = evaluation(study(copies, weights="w", **STACKED), **options)
    assert_same(counted, repeated, ["estimate", "std_error", "conf_low", "n", "ess"])


@pytest.mark.local
def test_a_constant_added_to_the_outcome_moves_no_subgroup_effect(study):
    data = simulate(binary=False)
    results = [
        study(data, **STACKED | {"outcome": y}).effect(1, by="sex", **EVERY)
        for y in ("y", "y + 1000")
    ]
    plain, shifted = (result.to_polars().filter(metric="difference") for result in results)
    np.testing.assert_allclose(
        *(t.select("estimate", "std_error") for t in (plain, shifted)), rtol=1e-7
    )


def test_the_units_of_a_covariate(study):
    data = simulate().with_columns(year=2020 + pl.col("x1"), dollars=1e5 * pl.col("x2"))
    plain = study(data, **ROLES | {"covariates": ["x1", "x1^2", "x2", "x2^2"]})
    scaled = study(data, **ROLES | {"covariates": ["year", "year^2", "dollars", "dollars^2"]})
    assert_same(plain.effect(1, **EVERY), scaled.effect(1, **EVERY), tolerance=1e-6)


@pytest.mark.local
def test_separate_samples_equal_the_stacked_table(study):
    data, roles = simulate(), STACKED | {"source": None, "weights": "w"}
    target = data.filter(s=0).drop("a", "y").rename({"x2": "other"})
    target = cfsql.Source(target, columns={"x2": "other"})
    separate = study(trial=cfsql.Source(data.drop("w"), where="s = 1"), target=target, **roles)
    assert_same(evaluation(separate), evaluation(study(data, weights="w", **STACKED)))


@pytest.mark.local
def test_transport_ignores_the_targets_treatment_and_outcome(study):
    data = simulate()
    junk = pl.when(s=1).then("y").when(pl.col("x1") > 0).then(-99).otherwise(np.nan)
    spoiled = data.with_columns(y=junk, a=pl.when(s=1).then("a"))
    assert_same(*(evaluation(study(d, **STACKED)) for d in (data, spoiled)))


@pytest.mark.local
def test_evaluate_sees_only_test_rows_and_effects_see_all(study):
    data = simulate(900).with_columns(d=pl.col("site") > 2)
    split = study(data.with_columns(g=pl.when("d").then("g")), split="d", **STACKED)
    assert_same(
        evaluation(split), evaluation(study(data.filter("d"), **STACKED)), ["std_error", "n"]
    )
    assert_same(split.effect(1), study(data, **STACKED).effect(1))


def test_a_split_by_share(study):
    data = simulate(2000).with_row_index("id")

    def tested(data=data, **options):
        opened = study(data, outcome="y", split=0.3, **options)
        return one(opened.evaluate("g", metrics="mean"))

    assert tested(id="id", seed=1) == pytest.approx(tested(data.reverse(), id="id", seed=1))
    assert len({tested(id="id", seed=seed)["n"] for seed in range(3)}) > 1
    # Rows that are alike in every column still go to both sides.
    alike = tested(data.select("y", g=0.5))
    assert abs(alike["n"] - 600) < 4 * (2000 * 0.21) ** 0.5
    assert abs(alike["estimate"] - data["y"].mean()) < 4 * alike["std_error"]
    assert tested(cluster="floor(id / 50)")["n"] % 50 == 0


def test_tied_and_constant_scores(study):
    data = simulate().with_columns(
        tied=pl.col("g").round(1), constant=0.3, certain=pl.col("g").round()
    )
    opened = study(data, **ROLES)
    for name in ("tied", "certain"):
        found = one(opened.evaluate(name, 0, metrics="auc", estimator="naive"))
        assert found["estimate"] == pytest.approx(roc_auc_score(data["y"], data[name]))
    constant = opened.evaluate("constant", 0, metrics="auc", **EVERY)
    np.testing.assert_allclose(
        numbers(constant, ["estimate", "std_error"]), [[0.5, 0]] * 4, atol=1e-9
    )


@pytest.mark.local
def test_a_score_that_reads_more_than_the_covariates(study):
    rng = np.random.default_rng(0)
    x, other = rng.normal(size=(2, 20_000))
    risk = worlds.expit(0.3 * x + 1.3 * other)
    a = rng.random(len(x)) < worlds.expit(x)
    data = pl.DataFrame({"x": x, "a": a, "y": rng.random(len(x)) < risk * (1 - 0.5 * a), "g": risk})
    roles = {"outcome": "y", "treatment": "a", "covariates": ["x"]}
    result = study(data, **roles).evaluate("g", False, metrics="auc", estimator=["om", "ipw", "dr"])
    estimate, error = numbers(result, ["estimate", "std_error"]).T
    assert (abs(estimate - worlds.performance(risk, risk, True)["auc"]) < 3 * error).all()
    with pytest.warns(cfsql.AnalysisWarning, match="`outcome_model` lacks `g`"):
        study(data, outcome_model=["x"], **roles).evaluate("g", False, metrics="auc")


@pytest.mark.local
def test_cells_make_the_estimators_one(study):
    models = {f"{name}_model": cfsql.Cells() for name in ("outcome", "treatment", "selection")}
    data = simulate(2000).with_columns(pl.col("g").round())
    opened = study(data, **STACKED | {"covariates": ["sex", "ward"]}, **models)
    assert_same(*(opened.evaluate("g", 0, metrics="mse", estimator=name) for name in ("om", "ipw")))
    assert_same(*(opened.effect(1, estimator=name, by="sex") for name in ("om", "ipw")))


def test_a_small_trial_beside_a_registry_is_not_clipped():
    trial, target = worlds.shifted(np.random.default_rng(0), 1000, 1_500_000, 0.3)
    roles = ROLES | {"trial": trial, "target": target}
    table = cfsql.Study(**roles).mean(0, estimator=["naive", "om", "ipw", "dr"]).to_polars()
    misses = (table["estimate"] - 0.45).abs() / table["std_error"]
    assert misses[0] > 4
    assert misses[1:].max() < 3


@pytest.mark.local
@pytest.mark.parametrize("rare", on_spark([0, 60], [60]))
def test_large_fits_reach_the_exact_solution(study, rare):
    """From 100,000 rows on, a fit starts from a subsample, which may miss a rare level."""
    data = simulate(300_000).with_row_index().with_columns(rare=pl.col("index") < rare)
    roles = ROLES | {"covariates": ["x1", "x2", "rare"]}
    x = np.column_stack([np.ones(data.height), data["x1"], data["x2"], *[data["rare"]][: rare > 0]])
    y, untreated = data["y"].to_numpy(), data["a"].to_numpy() == 0
    mu = regress(x, y, np.ones(len(y)), untreated, logistic=True)
    assert one(study(data, **roles).mean(0, estimator="om"))["estimate"] == pytest.approx(
        mu.mean(), rel=1e-9
    )
