"""Bad input gets an error that names the column, the count and the remedy."""

import numpy as np
import polars as pl
import pytest

import cfsql
from tests.helpers import ROLES, assert_same, one, simulate

DATA = simulate().with_row_index("row")
FIRST_THREE = pl.col("row") < 3
IN_TARGET = pl.col("s") == 0
STACKED = {"source": "s"}


def spoil(column, value, where=FIRST_THREE):
    return {column: pl.when(where).then(pl.lit(value)).otherwise(column)}


# What is changed in the data, the study's arguments, and what the message says.
BAD_STUDIES = [
    ({}, {"outcome": "yy"}, "no column `yy`.*Did you mean 'y'"),
    ({}, {"covariates": ["ln(wardd)"]}, "no column `wardd`.*Did you mean 'ward'"),
    ({}, {"covariates": ["x1 + x2"]}, "R formula"),
    ({}, {"covariates": "y ~ x1"}, "R formula"),
    ({}, {"covariates": ["I(x1^2)"]}, "R formula"),
    ({}, {"covariates": ["x1; DROP TABLE t"]}, "neither a column nor one SQL expression"),
    ({}, {"covariates": ["x1 - (SELECT 1)"]}, "one row alone"),
    ({}, {"covariates": ["spline(x1)"]}, r"spline\(x, df\)"),
    ({}, {"covariates": ["x1", "y"]}, "`y` reads the outcome"),
    ({}, {"covariates": ["a * x1"]}, "reads the treatment.*`covariates`"),
    ({}, {"treatment_model": ["a"]}, "reads the treatment.*`treatment_model`"),
    ({}, {"missing": "dorp"}, "Did you mean 'drop'"),
    ({}, {"fpc": "w"}, "`fpc` is for describing one sample"),
    ({}, {"selection_model": []}, "`selection_model` needs.*two samples"),
    ({}, {"outcome_model": object()}, "`outcome_model` must be"),
    ({}, {"treatment_model": cfsql.Known(1.5)}, "probability"),
    ({}, {"outcome_model": cfsql.Known("g")}, "one for each"),
    ({}, {"treatment_model": cfsql.Known({0: 0.9, 1: 0.9})}, "add up to 1.8"),
    ({"a": 1 + pl.col("a")}, {"treated": "yes"}, "`treated` is 'yes'"),
    ({}, {"split": 0.5, "frequency": "f"}, "`split`.*`frequency`"),
    ({}, {"source": "ward"}, "`ward` must be 1 in the trial.*600 rows"),
    (spoil("x1", None), {}, "`x1` is missing.* 3 observational rows.*missing='drop'"),
    (spoil("x1", np.nan), {}, "`x1` is missing, NaN or infinite in 3 "),
    (spoil("x2", -np.inf), {}, "`x2` is missing, NaN or infinite in 3 "),
    (spoil("y", np.nan), {"missing": "indicator"}, "`y` is missing.* 3 .*missing='drop'"),
    (spoil("a", None), {}, "`a` is missing in 3 "),
    (spoil("w", None), {"weights": "w", "missing": "drop"}, r"`w` \(weights\) is missing.* 3 "),
    (spoil("w", -1), {"weights": "w"}, "negative in 3 "),
    (spoil("f", 1.5), {"frequency": "f"}, "not whole in 3 "),
    (spoil("site", None), {"cluster": "site"}, r"`site` \(cluster\) is missing in 3 "),
    (spoil("stratum", 9, pl.col("row") == 0), {"strata": "stratum"}, "1 stratum with one row"),
    ({"y": pl.col("y") + 1}, {}, "two values 1 and 2.*y = 2"),
    ({"y": pl.col("y").replace_strict({0: "alive", 1: "dead"})}, {}, "which value is the event"),
    ({"s": 1}, STACKED, "target sample has 0 rows"),
    (spoil("a", 0, ~IN_TARGET), STACKED, "0 trial rows with `a` = 1"),
    (
        spoil("ward", "transfer", IN_TARGET & (pl.col("row") < 9)),
        STACKED | {"covariates": ["ward"]},
        r"`ward` = 'transfer' occurs in \d target rows and no trial row.*where=",
    ),
    (
        spoil("ward", "a first level", (pl.col("a") == 0) & (pl.col("row") < 9)),
        {"covariates": ["ward"]},
        "`ward` = 'a first level' occurs in .* no observational row with `a` = 1",
    ),
    (
        spoil("sex", "F", (pl.col("a") == 1) & (pl.col("ward") == "cardiac")),
        {"covariates": ["ward", "sex"], "outcome_model": cfsql.Cells()},
        "`ward` = 'cardiac' with `sex` = 'M' occurs in",
    ),
    (spoil("x2", 0.5, ~IN_TARGET), STACKED, "`x2` is constant in the trial rows.* target rows"),
    ({"a": (pl.col("x2") > 0).cast(int)}, {}, "Positivity fails: .* target rows.*`x2`"),
    (spoil("x1", 9, IN_TARGET), STACKED, "Positivity fails.*`x1` \\(in `selection_model`\\)"),
    ({"y": pl.col("x1") > 0}, {}, "does not converge.*`x1`"),
    (
        {"row": "r" + (pl.col("row") // 4).cast(str)},
        {"covariates": ["row"]},
        "`row` = .*other levels",
    ),
    ({"day": pl.date(2020, 1, 1)}, {"covariates": ["day"]}, "`day` must be a number"),
]

BAD_OPTIONS = [
    ({"under": None}, "which level of `a`.*`under=`"),
    ({"under": 2}, "`under` is 2, and 0 rows.*Choose from 0, 1"),
    ({"estimator": "aipw"}, "Did you mean 'ipw'"),
    ({"estimater": "dr"}, "no option `estimater`. Did you mean 'estimator'"),
    ({"setting": "transport"}, "needs a trial"),
    ({"population": "trial"}, "needs a trial"),
    ({"by": "a"}, "reads the treatment.*`by`"),
    ({"by": "metric"}, "`by` cannot be `metric`"),
    ({"by": "site + 10 * (x1 > 2.2)"}, "occurs in .* and no observational row with"),
    ({"trim": 0.05}, "`trim` must be a number above 1"),
    ({"trim": 5, "trim_quantile": 0.9}, "not both"),
    ({"trim": 5, "estimator": "om"}, "`trim` caps weights"),
    ({"confidence": 95}, "`confidence`"),
    ({"metrics": "sensitivty"}, "Did you mean 'sensitivity'"),
    ({"metrics": "ppv"}, "`threshold` for 'ppv'"),
    ({"threshold": 0.2}, "`threshold` needs a metric"),
    ({"metrics": "abs(y - x1)"}, "arithmetic on `y`"),
    ({"predictions": "g * 100"}, r"outside \[0, 1\] in 600 rows"),
    ({"predictions": np.ones((600, 2))}, "not arrays"),
    ({"predictions": "y"}, "reads the outcome"),
    ({"predictions": "floor(2 * g)", "metrics": "log_loss"}, "exactly 0 or 1 in 600 rows"),
    ({"predictions": "nullif(g, 0.5)"}, "is missing, NaN or infinite in"),
]


@pytest.mark.parametrize(("changes", "arguments", "message"), BAD_STUDIES)
def test_bad_study(study, changes, arguments, message):
    with pytest.raises(cfsql.Error, match=message):
        study(DATA.with_columns(**changes), **ROLES | arguments).effect(1, versus=0)


@pytest.mark.parametrize(("options", "message"), BAD_OPTIONS)
def test_bad_option(study, options, message):
    with pytest.raises(cfsql.Error, match=message):
        study(DATA, **ROLES).evaluate(**{"predictions": "g", "under": 0} | options)


@pytest.mark.parametrize("estimator", ["om", "ipw"])
def test_every_estimator_refuses_a_term_that_is_constant_in_the_source(study, estimator):
    data = DATA.with_columns(**spoil("x2", 0.1, ~IN_TARGET))
    with pytest.raises(cfsql.PositivityError, match="`x2` is constant"):
        study(data, treatment_model=[], **ROLES | STACKED).mean(0, estimator=estimator)


def test_an_id_as_a_factor_is_refused_and_the_study_goes_on(study):
    opened = study(simulate(3000), **ROLES)
    with pytest.raises(cfsql.Error, match="`x1` has over 1,000 levels"):
        opened.mean(0, by="x1")
    assert one(opened.mean(0))["n"] == 3000


def test_dropping_is_counted(study):
    data = DATA.with_columns(**spoil("x1", np.inf), **spoil("y", None, pl.col("row") == 9))
    result = study(data, missing="drop", **ROLES).effect(1)
    assert_same(result, study(DATA.filter(~FIRST_THREE, pl.col("row") != 9), **ROLES).effect(1))
    assert "Dropped 4 of 600 observational rows." in result.notes
    assert "`x1` is missing, NaN or infinite in 3 observational rows." in result.notes


def test_indicators_stand_in_for_missing_covariates(study):
    gap = pl.col("site") == 0
    data = DATA.with_columns(**spoil("x1", None, gap), **spoil("sex", None, pl.col("site") == 1))
    filled = ["coalesce(x1, 7)", "x1 IS NULL", "coalesce(sex, '?')"]
    result = study(data, missing="indicator", **ROLES | {"covariates": ["x1", "sex"]}).effect(1)
    assert_same(result, study(data, **ROLES | {"covariates": filled}).effect(1))
    assert any(f"{data.filter(gap).height} observational rows" in note for note in result.notes)


def test_an_aliased_term_is_dropped_with_a_note(study):
    result = study(DATA, **ROLES | {"covariates": ["x1", "x2", "2 * x1 - x2", "0 * x1"]}).effect(1)
    assert_same(result, study(DATA, **ROLES).effect(1))
    assert {note.split("`")[1] for note in result.notes} == {"2 * x1 - x2", "0 * x1"}


@pytest.mark.parametrize("level", ["a first level", "the last level"])
def test_a_rare_level_with_no_events_fits(study, level):
    rare = pl.col("row") < 12
    data = DATA.with_columns(**spoil("ward", level, rare), **spoil("y", 0, rare))
    roles = ROLES | {"covariates": ["ward"]}
    assert_same(
        study(data, **roles).effect(1), study(data, outcome_model=cfsql.Cells(), **roles).effect(1)
    )


def test_a_level_that_only_the_source_has_gets_no_weight(study):
    data = DATA.filter(~IN_TARGET | (pl.col("sex") == "F"))
    roles = ROLES | STACKED | {"covariates": ["x1", "sex"], "treatment_model": cfsql.Known(0.5)}
    results = [study(d, **roles).effect(1, estimator="ipw") for d in (data, data.filter(sex="F"))]
    assert_same(*results, ["estimate", "ess"])


def test_no_events_gives_null_ratios_and_a_warning(study):
    data = DATA.with_columns(**spoil("y", 0, pl.col("a") == 0))
    with pytest.warns(cfsql.AnalysisWarning) as raised:
        result = study(data, **ROLES).effect(1)
    assert one(result, metric="ratio")["estimate"] is None
    assert one(result, under="0")["estimate"] == pytest.approx(0, abs=1e-9)
    assert [str(warning.message) for warning in raised] == result.notes


def test_a_low_effective_sample_size_is_a_warning(study):
    data = DATA.with_columns(x1=pl.col("x1") + 3 * IN_TARGET)
    with pytest.warns(cfsql.AnalysisWarning) as raised:
        result = study(data, **ROLES | STACKED).mean(0)
    assert "effective sample size is low" in result.notes[0] == str(raised[0].message)
    assert raised[0].filename == __file__


def test_trimming_says_what_it_moved(study):
    (note,) = study(DATA, **ROLES).mean(0, trim_quantile=0.9).notes
    people = DATA.filter(a=0).height
    assert f"capped {int((people - 1) * 0.1) + 1} of the {people} " in note


def test_an_arm_in_one_cluster_has_no_standard_error(study):
    data = DATA.with_columns(a=pl.col("site") == 0)
    with pytest.warns(cfsql.AnalysisWarning, match=r"no standard error.*one cluster"):
        result = study(data, cluster="site", **ROLES).effect(True)
    assert result.to_polars()["std_error"].is_null().to_list() == [True, False, True, True, True]
