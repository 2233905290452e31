"""Short runs of the simulations in benchmarks/. The full ones are in docs/validation.md."""

import numpy as np
import polars as pl
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

import cfsql
from benchmarks import models, sensitivity, simulations, worlds

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

RUNS = 40


@pytest.mark.parametrize(
    ("setting", "binary", "wrong"),
    [
        ("observational", True, "outcome"),
        ("transport", False, "weights"),
        ("joint", True, "weights"),
    ],
)
def test_dr_holds_with_one_model_wrong(setting, binary, wrong):
    runs = simulations.generators(RUNS)
    tables = [table for rng in runs for table in simulations.one_run(rng, setting, binary, wrong)]
    found = simulations.summarise(tables, "metric")
    # Each bound is about 3.5 Monte Carlo standard errors.
    assert found["bias_in_sd"].abs().max() < 3.5 / RUNS**0.5
    assert found["coverage"].min() >= 82.5


def test_boyers_first_experiment():
    found = models.boyer(15).select("naive", "ipw", "truth").to_numpy()
    wanted = [[2.9, 3.6, 3.6], [5.5, 1.0, 1.0], [16.8, 17.5, 17.5], [19.5, 15.0, 15.0]]
    np.testing.assert_allclose(found, wanted, rtol=0.05)


@pytest.mark.parametrize("setting", models.SETTINGS)
def test_each_way_to_fit_finds_the_true_risk(setting):
    data = worlds.clinic(np.random.default_rng(0), 100_000, binary=True)
    roles = {"outcome": "y", "treatment": "a", "source": "s", "covariates": models.COVARIATES}
    study, terms, new = cfsql.Study(data, **roles), models.PREDICTORS, data[:2000]
    truth = worlds.clinic_risk(new["x1"], new["male"], 0, binary=True)
    boosting = HistGradientBoostingClassifier(max_depth=2, max_iter=60)
    ways = [(terms, e) for e in ("om", "ipw", "dr")] + [(cfsql.Density(terms), "om")]
    ways += [(cfsql.Learner(boosting, terms), e) for e in ("om", "ipw", "dr")]
    ways += [(cfsql.Cells(["round(x1 * 3)", "male"]), "om"), (terms, "naive")]
    *errors, naive = [
        np.abs(study.fit(own, 0, estimator=e, setting=setting).predict(new) - truth).mean()
        for own, e in ways
    ]
    assert max(errors) < 0.025
    assert max(errors[:4]) < 0.01 < naive


@pytest.mark.slow
def test_boosting_holds_where_main_effects_fail():
    found = models.boosting(RUNS).filter(estimator="dr")
    assert dict(found["models", "coverage"].iter_rows())["main effects"] < 20
    assert found.filter(pl.col("models") == "200 trees")["coverage"].item() >= 82.5


@pytest.mark.parametrize(("setting", "binary"), [("observational", True), ("transport", False)])
def test_the_true_tilt_is_unbiased(setting, binary):
    runs = simulations.generators(RUNS // 2)
    tables = [table for rng in runs for table in sensitivity.tilt_run(rng, setting, binary)]
    found = simulations.summarise(tables, ["estimator", "metric"])
    assert found["bias_in_sd"].abs().max() < 3.5 / (RUNS // 2) ** 0.5


def test_the_benchmark_finds_hidden_confounding():
    sound, confounded = sensitivity.benchmarks(10).to_dicts()
    assert sound["effect rejects"] <= 30 and sound["joint warns"] <= 30
    assert confounded["effect rejects"] >= 80 and confounded["joint warns"] >= 80
