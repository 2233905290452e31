"""Large fits start from a subsample. Here small ones do, for each kind of fit."""

import numpy as np
import pytest

import cfsql
from benchmarks import follow_up, lives
from cfsql.engines import postgres
from cfsql.nuisance import moments, newton
from tests.helpers import ROLES, assert_same, simulate

pytestmark = [pytest.mark.local, pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")]

STACK, PLAIN = simulate(6000), ROLES | {"source": "s"}
QUESTIONS = {
    "a fit": (STACK, PLAIN, lambda own: own.fit(["x1"], 0).coefficients),
    "a weighted fit": (STACK, PLAIN, lambda own: own.fit(["x1"], 0, estimator="ipw").coefficients),
    "calibration": (STACK, PLAIN, lambda own: own.calibration("g", 0, bins=2)),
    "targeting": (STACK, PLAIN, lambda own: own.mean(0, estimator=["tmle", "wreg", "bang_robins"])),
    "a tilt": (STACK, PLAIN, lambda own: own.fit(["x1"], 0, tilt=0.3).coefficients),
    "folds": (STACK, PLAIN, lambda own: own.cross_validate({"one": ["x1"]}, 0, folds=2)),
    "a survey": (
        STACK,
        PLAIN | {"weights": "w", "selection": "elliott"},
        lambda own: own.mean(0, trim=3),
    ),
    "censoring": (
        lives.censored(np.random.default_rng(3), 6000),
        follow_up.ROLES | {"outcome": follow_up.EVENT},
        lambda own: own.fit(["x1"], 0).coefficients,
    ),
    "a strategy": (
        lives.visits(np.random.default_rng(4), 6000, count=2),
        follow_up.OF_VISITS | {"outcome": cfsql.Event("time", "status", 2)},
        lambda own: own.mean(cfsql.Strategy(0)),
    ),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_start_changes_nothing(name, study, monkeypatch):
    table, roles, ask = QUESTIONS[name]
    with cfsql.Study(table, **roles) as plain:
        wanted = ask(plain)
    starts, start = [], newton._start
    monkeypatch.setattr(newton, "_start", lambda *given: starts.append(1) or start(*given))
    monkeypatch.setattr(moments, "_PILOT_ROWS", 200)
    monkeypatch.setattr(moments, "_PILOT_ROWS_PER_COLUMN", 1)
    monkeypatch.setattr(postgres.Postgres, "rows_for_pilot", 0)
    assert_same(ask(study(table, **roles)), wanted, tolerance=1e-4)
    assert starts
