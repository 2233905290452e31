"""Each replicate equals the reference under that replicate's counts."""

import numpy as np
import polars as pl
import pytest

import cfsql
from cfsql.analyses import answer
from cfsql.data.units import UNIT
from cfsql.inference.bootstrap.counts import Resampler
from tests.helpers import ESTIMATORS, ROLES, assert_same, numbers, one, simulate
from tests.reference import solve
from tests.test_against_reference import CASES, build

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

TIMES = 4
EVERYWHERE = {"marks": pytest.mark.everywhere}


@pytest.fixture
def drawn(monkeypatch):
    """Gives how often the latest bootstrap drew each row of some data, in each replicate."""
    seen, replicate = {}, answer.replicate

    def capture(cohort, units, *rest):
        x1, unit = units.pull(cohort.rows, [cohort.stack.catalog.number("x1").node, UNIT])
        counts = Resampler(cohort.design, units).counts(range(rest[-1]))
        seen.update(zip(x1, counts.T[unit.astype(int)], strict=True))
        return replicate(cohort, units, *rest)

    monkeypatch.setattr(answer, "replicate", capture)
    return lambda x1: np.array([seen.get(x, np.ones(TIMES)) for x in x1]).T


def spread(replicates):
    return {key: np.std([own[key] for own in replicates], ddof=1) for key in replicates[0]}


@pytest.mark.local
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("survey", **EVERYWHERE),
        *["observational", "by", "by-continuous-trimmed", "survey-strata", "pooled"],
        *["three-samples-joint", "frequency-in-clusters", "known", "trimmed"],
    ],
)
def test_metrics(study, drawn, name):
    arguments, options, reference = build(CASES[name], 600)
    metrics = ["mse", "auc", "scaled_brier"] if reference.binary else ["mse", "sqrt(abs(y - g))"]
    options |= {"metrics": metrics, "estimator": ESTIMATORS, "bootstrap": TIMES}
    result = study(**arguments).evaluate("g", 0, **options)
    factual = options["setting"] == "observational"
    wanted = spread([reference.estimates(k, 0, factual) for k in drawn(reference.data["x1"])])
    for row in result.to_polars().to_dicts():
        key = (row["estimator"], row["metric"], row.get("sex", 0))
        assert (row["se_method"], row["std_error"]) == (
            "bootstrap",
            pytest.approx(wanted[key], 1e-5),
        )


@pytest.mark.local
@pytest.mark.parametrize("name", ["by", "pooled-continuous"])
def test_targeted_means_and_coefficients(study, drawn, name):
    arguments, options, reference = build(CASES[name], 600)
    arguments["covariates"] = ["x1", "x2", "ln(g / (1 - g))" if reference.binary else "g"]
    arguments["covariates"] += ["sex"] * ("by" in options)
    opened, options = study(**arguments), options | {"bootstrap": TIMES}
    result = opened.mean(0, estimator=["tmle", "wreg", "bang_robins"], **options)
    wanted = spread([reference.targeted(k, 0) for k in drawn(reference.data["x1"])])
    for row in result.to_polars().to_dicts():
        assert row["std_error"] == pytest.approx(wanted[row["estimator"], row.get("sex", 0)], 1e-5)
    reference.groups, options["by"] = 0 * reference.y, None
    model, x = opened.fit(["x1"], 0, **options), reference.x[:, :2]
    counts = drawn(reference.data["x1"])
    betas = [solve(x, *reference.masses(k, 0)["dr"][:2], reference.binary) for k in counts]
    errors = numbers(model.coefficients, ["std_error"]).ravel()
    np.testing.assert_allclose(errors, np.std(betas, axis=0, ddof=1), rtol=1e-5)
    if not reference.binary:
        (error,) = model.predict({"x1": 2.0}, interval=True)["std_error"]
        assert error == pytest.approx(np.std(np.dot(betas, [1, 2]), ddof=1), 1e-5)


@pytest.mark.local
def test_cell_means_are_found_again(study):
    """Then `om` and `ipw` are one estimator, in every replicate."""
    arguments, options, _ = build(CASES["cells"] | {"setting": "transport"}, 600)
    result = study(**arguments).mean(0, estimator=["om", "ipw"], bootstrap=TIMES, **options)
    np.testing.assert_allclose(*numbers(result))


@pytest.mark.local
def test_a_trimming_quantile_is_found_again(study, drawn):
    data = simulate().filter(s=0)
    result = study(data, **ROLES).mean(0, trim_quantile=0.8, bootstrap=TIMES)
    copies = [data[np.arange(data.height).repeat(k.astype(int))] for k in drawn(data["x1"])]
    means = [
        one(cfsql.Study(own, **ROLES).mean(0, trim_quantile=0.8))["estimate"] for own in copies
    ]
    assert one(result)["std_error"] == pytest.approx(np.std(means, ddof=1), 1e-5)


def test_units_are_drawn_within_strata_and_samples(drawn):
    data = simulate()
    design = {"weights": "w", "strata": "stratum", "cluster": "site"}
    cfsql.Study(data, source="s", **ROLES, **design).mean(0, bootstrap=TIMES)
    for k in drawn(data["x1"]):
        units = data.with_columns(k=k).unique(["s", "stratum", "site", "k"])
        strata = units.group_by("s", "stratum").agg(
            pl.len(), pl.sum("k"), (pl.col("k") * 7 / 8).alias("whole")
        )
        assert strata["len"].to_list() == [8] * 4
        np.testing.assert_allclose(strata["k"], 8)
        np.testing.assert_allclose(np.array(strata["whole"].to_list()) % 1, 0, atol=1e-12)


@pytest.mark.parametrize(
    "design",
    [
        {"frequency": "f"},
        {"strata": "stratum", "weights": "w", "fpc": "0.6 + 0 * w"},
        {"cluster": "floor(x2 * 8)"},
    ],
    ids=lambda design: next(iter(design)),
)
def test_it_agrees_with_the_design_variance(design):
    data = cfsql.Source(simulate(binary=False).filter(s=0), where="x1 > -0.5")
    opened = cfsql.Study(data, outcome="y", **design)
    # With 4,000 replicates, the Monte Carlo error of a standard error is 1.1%.
    assert_same(opened.mean(bootstrap=4000), opened.mean(), ["std_error"], 0.05)


@pytest.mark.local
def test_the_seed_alone_decides(study):
    data, options = simulate(), {"bootstrap": 20, "interval": "percentile"}
    roles = ROLES | {"source": "s", "cluster": "ward || CAST(site AS TEXT)"}
    wanted = cfsql.Study(data, **roles).effect(1, **options)
    assert_same(study(data.reverse(), **roles).effect(1, **options), wanted, tolerance=1e-6)
    other = study(data, seed=1, **roles).effect(1, **options)
    assert not np.allclose(numbers(other, ["std_error"]), numbers(wanted, ["std_error"]))


def test_percentile_intervals(drawn):
    data = simulate(binary=False)
    opened = cfsql.Study(data, outcome="y", covariates=["x1"])
    row = one(opened.mean(bootstrap=TIMES, interval="percentile", confidence=0.5))
    means = [np.average(data["y"], weights=k) for k in drawn(data["x1"])]
    assert [row["conf_low"], row["conf_high"]] == pytest.approx(np.quantile(means, [0.25, 0.75]))


@pytest.mark.local
def test_failed_replicates_are_counted(study):
    data = pl.DataFrame({"a": [1, 1] + [0] * 38, "y": np.arange(40.0), "x1": np.arange(40.0)})
    result = study(data, outcome="y", treatment="a").mean(1, estimator="ipw", bootstrap=200)
    (failed,) = [int(n.split()[-2]) for n in result.notes if n.startswith("The bootstrap has 200")]
    assert 10 < failed < 45  # an arm of two is missed with the chance 0.95 ** 40, or 13%
    assert any(f"Up to {failed} of the 200" in warning for warning in result.warnings)
    assert one(result)["std_error"] < 0.5


def test_a_rare_level_does_not_fail_the_replicates():
    data = simulate().filter(s=0).with_row_index().with_columns(rare=pl.col("index") < 6)
    opened = cfsql.Study(data, **ROLES | {"covariates": ["x1", "x2", "rare"]})
    result = opened.effect(1, bootstrap=1000)
    assert any("a rare level had no rows" in note for note in result.notes)
    assert any("of which 0 failed" in note for note in result.notes)
    assert_same(result, opened.effect(1), ["std_error"], 0.15)


def test_every_verb_takes_it():
    opened = cfsql.Study(simulate(3000), split=0.5, **ROLES)
    for ask in [
        lambda **o: opened.calibration("g", 0, bins=3, **o),
        lambda **o: opened.roc("g", 0, threshold=[0.4, 0.5], **o),
        lambda **o: opened.decision_curve("g", 0, threshold=0.4, **o),
        lambda **o: opened.cross_validate({"one": ["x1"], "two": ["x1", "x2"]}, 0, **o),
        lambda **o: opened.fit(cfsql.Cells(["ward"]), 0, **o).coefficients,
        lambda **o: opened.fit(cfsql.Density(["x1"]), 0, **o).risk_table(x1=[-1, 1]),
    ]:
        found, wanted = (ask(**o).to_polars() for o in ({"bootstrap": 500}, {}))
        assert set(found["se_method"]) == {"bootstrap"}
        np.testing.assert_allclose(found["estimate"], wanted["estimate"], rtol=1e-7)
        smooth = found["metric"] != "ici"
        errors = (table.filter(smooth)["std_error"] for table in (found, wanted))
        np.testing.assert_allclose(*errors, rtol=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bootstrap": True}, "whole number"),
        ({"bootstrap": 1}, "from 2 to 100,000"),
        ({"bootstrap": 10**9}, "from 2 to 100,000"),
        ({"interval": "percentile"}, "needs replicates"),
        ({"bootstrap": 9, "interval": "bca"}, "`interval` cannot be"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(cfsql.SpecificationError, match=message):
        cfsql.Study(simulate(), **ROLES).mean(0, **options)
