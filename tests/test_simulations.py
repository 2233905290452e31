"""A short run of benchmarks/simulations.py. The full one is in docs/validation.md."""

import pytest

from benchmarks import simulations

RUNS = 40


@pytest.mark.parametrize(
    ("setting", "binary", "wrong"),
    [
        ("observational", True, "outcome"),
        ("transport", False, "weights"),
        ("joint", True, "weights"),
    ],
)
@pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")
def test_dr_holds_with_one_model_wrong(setting, binary, wrong):
    runs = simulations.generators(RUNS)
    tables = [table for rng in runs for table in simulations.one_run(rng, setting, binary, wrong)]
    found = simulations.summarise(tables, "metric")
    # Each bound is about 3.5 Monte Carlo standard errors.
    assert found["bias_in_sd"].abs().max() < 3.5 / RUNS**0.5
    assert found["coverage"].min() >= 82.5
