"""`check`, `balance`, `overlap` and the common support."""

import io

import numpy as np
import polars as pl
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

import cfsql
from tests.helpers import ROLES, assert_same, numbers, one, simulate
from tests.test_against_reference import CASES, build
from tests.test_bad_input import BAD_STUDIES, DATA, spoil

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

STACKED = ROLES | {"source": "s"}
ROW = pl.col("row")


def test_check_finds_every_problem_at_once(study):
    data = DATA.cast({"row": pl.Int64}).with_columns(
        **spoil("x1", None),
        **spoil("w", -1.0, ROW.is_between(10, 19)),
        **spoil("ward", "wounds", (pl.col("s") == 0) & ROW.is_between(20, 39)),
        y=pl.col("y") + 1,
        same=1,
        person=ROW // 2 * 2,
    )
    roles = STACKED | {"covariates": ["x1", "ward", "same"], "weights": "w", "id": "person"}
    found = study(data, **roles).check()
    problems = found.to_polars()
    assert not found.ok
    assert set(problems.filter(severity="error")["column"]) == {"x1", "w", "ward", "y"}
    assert set(problems.filter(severity="warning")["column"]) == {"same", "person"}
    by_sample = dict(problems.filter(column="x1")["sample", "rows"].rows())
    assert by_sample == {
        {0: "target", 1: "trial"}[s]: n for s, n in DATA[:3]["s"].value_counts().rows()
    }
    assert set(problems.filter(column="ward")["rows"]) == {data.filter(ward="wounds").height}
    assert "Error: `w` (weights)" in repr(found) and "<table>" in found._repr_html_()


def test_check_goes_past_columns_that_cannot_be_read(tmp_path):
    text = DATA.with_columns(pl.col("x1").cast(str)).with_columns(
        **spoil("x1", "<5"), **spoil("sex", "m"), **spoil("x2", None), code=pl.format("c{}", ROW)
    )
    pl.concat([text, text.with_columns(code=pl.col("code") + "x")]).write_csv(tmp_path / "a.csv")
    roles = ROLES | {"covariates": ["x1", "x2", "sex", "code"]}
    found = cfsql.Study(tmp_path / "a.csv", **roles).check()
    assert set(found.problems["column"]) == {"x1", "x2", "sex", "code"}
    assert found.flow["rows"][0] == 1200


@pytest.mark.parametrize(("changes", "arguments", "message"), BAD_STUDIES)
def test_check_raises_no_problem_of_the_data(changes, arguments, message):
    try:
        opened = cfsql.Study(DATA.with_columns(**changes), **ROLES | arguments)
    except cfsql.SpecificationError:
        return
    found = opened.check()
    with pytest.raises(cfsql.Error, match=message) as raised:
        opened.effect(1, versus=0)
    if type(raised.value) is cfsql.DataError:
        assert found.problems.height


@pytest.mark.local
def test_the_flow_of_rows(study):
    data = DATA.cast({"row": pl.Int64}).with_columns(
        **spoil("x2", None, ROW % 10 == 0), **spoil("w", 0.0, ROW % 7 == 0)
    )
    opened = study(cfsql.Source(data, where="x1 > -1"), weights="w", missing="drop", **STACKED)
    found, target = opened.check(), data.filter(s=0)
    steps = [pl.lit(True), pl.col("x1") > -1, pl.col("w") > 0, pl.col("x2").is_not_null()]
    sizes = [target.filter(steps[: at + 1]).height for at in range(4)]
    flow = found.flow.filter(sample="target")
    assert flow["rows"][:5].to_list() == [*sizes, sizes[-1]]
    assert flow["removed"][1:4].to_list() == (-np.diff(sizes)).tolist()
    assert found.ok
    assert found.flow.filter(step="analysed")["rows"].sum() == one(opened.mean(0))["n"]
    assert not cfsql.Study(DATA, **STACKED).check().problems.height


def moments(x, w, f):
    mean, size = np.average(x, weights=w), w.sum() ** 2 / (w * w / f).sum()
    return mean, np.average((x - mean) ** 2, weights=w) * size / (size - 1)


@pytest.mark.local
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("by", marks=pytest.mark.everywhere),
        *[
            "observational",
            "survey",
            "trimmed",
            "observational-treated",
            "three-arms",
            "three-samples",
        ],
    ],
)
def test_balance_and_weights_equal_the_reference(study, name):
    arguments, options, reference = build(CASES[name], 400)
    arguments["covariates"] = ["x1", "x2", "ln(g / (1 - g))"]
    opened, k = study(**arguments), np.ones(400)
    table = opened.balance(terms=["x1", "ward"], **options).to_polars()
    weights = opened.overlap(**options).to_polars()
    c, sources, f = reference.case_weights(k), np.isin(reference.s, reference.sources), reference.f
    values = {"x1": reference.data["x1"], "ward = medical": reference.data["ward"] == "medical"}
    reference.normalize = False
    for group in np.unique(reference.groups):
        rows, labels = reference.groups == group, {"sex": group} if reference.by else {}
        sides = {}
        for arm in (0, 1):
            t, r = reference.weights(k, c, arm, sources & (reference.a == arm))
            sides[arm] = {"naive": c * sources * (reference.a == arm) * rows, "ipw": r * rows}
            own = weights.filter(under=str(arm), **labels)
            np.testing.assert_allclose(
                own.filter(metric="weight")["estimate"], np.sort(r * rows / f)[::-1][:5], rtol=1e-7
            )
            assert own.filter(metric="weight_sum")["estimate"].item() == pytest.approx(
                r @ rows / (t @ rows)
            )
        for term, x in values.items():
            mean, scale = moments(x, t * rows, f)
            pooled = np.mean([moments(x, sides[arm]["naive"], f)[1] for arm in (0, 1)])
            for estimator in ("naive", "ipw"):
                (m0, v0), (m1, v1) = (moments(x, sides[arm][estimator], f) for arm in (0, 1))
                own = table.filter(term=term, estimator=estimator, **labels)
                wanted = {
                    ("smd", "0", "target"): (m0 - mean) / scale**0.5,
                    ("smd", "1", "0"): (m1 - m0) / pooled**0.5,
                }
                if term == "x1":
                    wanted |= {
                        ("variance_ratio", "0", "target"): v0 / scale,
                        ("variance_ratio", "1", "0"): v1 / v0,
                    }
                for (metric, under, versus), value in wanted.items():
                    assert own.filter(metric=metric, under=under, versus=versus)[
                        "estimate"
                    ].item() == pytest.approx(value, rel=1e-6)


def test_table_one():
    data = simulate().with_columns(**{"x2": pl.when(pl.col("f") > 1).then("x2")})
    result = cfsql.Study(
        data,
        treatment="a",
        source="s",
        covariates=["spline(x1, 3)", "x2", "sex"],
        missing="indicator",
    ).balance()
    table, trial, target = result.table(), data.filter(s=1), data.filter(s=0)
    assert table.columns == [
        "term",
        "trial",
        "trial 0",
        "trial 1",
        "target",
        "target 0",
        "target 1",
    ]
    cells = dict(table["term", "trial"].rows())
    assert cells == {
        "n": str(trial.height),
        "x1": f"{trial['x1'].mean():.3f} ({trial['x1'].std():.3f})",
        "x2": cells["x2"],
        "x2 IS NULL": f"{trial['x2'].is_null().mean():.1%}",
        "sex = F": f"{(trial['sex'] == 'F').mean():.1%}",
        "sex = M": f"{(trial['sex'] == 'M').mean():.1%}",
    }
    rows = result.to_polars().filter(pl.col("under").is_null(), sample="trial", estimator="naive")
    assert rows.filter(metric="mean", term="x2")["estimate"].item() == pytest.approx(
        trial["x2"].mean()
    )
    z = stats.ttest_ind(trial["x1"], target["x1"], equal_var=False).statistic
    assert rows.filter(metric="smd", term="x1")["p_value"].item() == pytest.approx(
        2 * stats.norm.sf(abs(z))
    )


@pytest.mark.parametrize("missing", ["error", "drop"])
@pytest.mark.parametrize("verb", ["balance", "overlap"])
def test_no_outcome_is_needed(verb, missing):
    data = simulate()
    wanted = getattr(cfsql.Study(data, **STACKED), verb)()
    blinded = data.reverse().with_columns(y=pl.lit(None, pl.Float64))
    for roles in (STACKED, STACKED | {"outcome": None}):
        found = getattr(cfsql.Study(blinded, missing=missing, **roles), verb)()
        assert_same(found, wanted, ["estimate", "n"])
    with pytest.raises(cfsql.SpecificationError, match="has no `outcome`"):
        cfsql.Study(data, **roles).mean(0)


def test_balance_is_of_the_rows_that_an_estimate_analyses():
    opened = cfsql.Study(DATA.with_columns(**spoil("y", None, ROW < 99)), missing="drop", **ROLES)
    row = one(opened.balance(), metric="mean", estimator="ipw", under="0", term="x1")
    assert row["ess"] == pytest.approx(one(opened.mean(0))["ess"])


def gappy():
    """The trial has nobody with x1 over 1, no wounds, and no man in the surgical ward."""
    data = simulate(3000).with_columns(
        ward=pl.when(pl.col("site") == 0).then(pl.lit("wounds")).otherwise("ward")
    )
    lacks = (
        (pl.col("x1") > 1)
        | (pl.col("ward") == "wounds")
        | ((pl.col("sex") == "M") & (pl.col("ward") == "surgical"))
    )
    return data.filter((pl.col("s") == 0) | ~lacks).with_columns(lacks=lacks)


GAPPY = STACKED | {"covariates": ["x1", "sex", "ward"]}


def test_overlap_names_what_lies_beyond_the_source(study):
    data = gappy()
    result, target = study(data, **GAPPY).overlap(0), data.filter(s=0)
    highest = data.filter(s=1, a=0)["x1"].max()
    beyond = dict(result.to_polars().filter(metric="beyond_support")["term", "estimate"].rows())
    wanted = {
        "ward = wounds": target["ward"] == "wounds",
        "sex = M and ward = surgical": (target["sex"] == "M") & (target["ward"] == "surgical"),
        f"x1 > {highest:.6g}": target["x1"] > highest,
    }
    assert {term: beyond[term] for term in wanted} == pytest.approx(
        {t: own.mean() for t, own in wanted.items()}
    )
    assert not any("wounds and" in term or "and ward = wounds" in term for term in beyond if term)
    assert beyond[None] == pytest.approx(target["lacks"].mean(), abs=0.02)
    assert one(result, metric="common_support")["estimate"] == pytest.approx(1 - beyond[None])
    assert "`sex` = 'M' and `ward` = 'surgical'" in result.warnings[0]


def test_scores():
    data = simulate().filter(s=0)
    table = cfsql.Study(data, **ROLES).overlap().to_polars().filter(under="1")
    e = (
        LogisticRegression(C=np.inf, tol=1e-12)
        .fit(data["x1", "x2"], data["a"])
        .predict_proba(data["x1", "x2"])[data["a"] == 1, 1]
    )
    found = table.filter(pl.col("metric").is_in(["min", "median", "p95"]))["estimate"]
    np.testing.assert_allclose(found, np.quantile(e, [0, 0.5, 0.95]), rtol=1e-6)
    bins = table.filter(metric="histogram")
    np.testing.assert_allclose(
        bins["estimate"].cum_sum(), [(e <= edge + 1e-7).mean() for edge in bins["threshold"]]
    )


def test_fair_overlap_gives_no_warning():
    assert not cfsql.Study(simulate(5000), **GAPPY).overlap().warnings


@pytest.mark.local
@pytest.mark.parametrize("model", [None, LogisticRegression()], ids=["regression", "learner"])
def test_the_common_support(study, model):
    data = gappy()
    opened = study(data, selection_model=model, **GAPPY)
    with pytest.raises(cfsql.PositivityError):
        opened.effect(1)
    result = opened.effect(1, common_support=True)
    (note,) = [text for text in result.notes if "common support keeps" in text]
    assert f"of the {data.filter(s=0).height:,} target rows" in note
    assert "`ward = wounds` from 0.1" in note and "to 0;" in note
    table = opened.balance(common_support=True, terms=["lacks"]).to_polars().filter(metric="mean")
    assert table["estimate"].max() == 0
    if model is not None:  # whose score plays no part, so the rows are known
        arms = [data.filter(s=1, a=arm)["x1"] for arm in (0, 1)]
        inside = data.filter(
            ~pl.col("lacks"),
            pl.col("x1").is_between(max(own.min() for own in arms), min(own.max() for own in arms)),
        )
        assert_same(result, study(inside, selection_model=model, **GAPPY).effect(1), tolerance=1e-6)


def test_the_common_support_goes_with_other_options():
    opened = cfsql.Study(gappy(), weights="w", cluster="site", **GAPPY)
    options = {"common_support": True, "by": "sex", "trim": 3}
    plain = opened.mean(0, **options)
    np.testing.assert_allclose(
        *(numbers(own, ["estimate"]) for own in (plain, opened.mean(0, bootstrap=5, **options)))
    )
    assert "wounds" not in repr(
        opened.fit(["ward"], 0, common_support=True).coefficients.to_polars()["term"].to_list()
    )


@pytest.mark.parametrize("verb", ["balance", "overlap"])
@pytest.mark.parametrize(
    ("roles", "options"),
    [
        (GAPPY, {"by": "sex"}),
        (GAPPY | {"treatment": None}, {}),
        (ROLES | {"treatment": None}, {}),
        (GAPPY, {"setting": "joint", "population": "all"}),
        (
            GAPPY
            | {
                "covariates": ["sex"],
                "selection_model": cfsql.Cells(),
                "treatment_model": cfsql.Known(0.5),
            },
            {},
        ),
        (GAPPY | {"treatment": "site"}, {"by": "ward", "under": [1, 2]}),
    ],
)
def test_they_print_and_plot(verb, roles, options):
    result = getattr(cfsql.Study(gappy(), **roles), verb)(**options)
    assert "<table>" in result._repr_html_() and repr(result)
    result.plot().savefig(io.BytesIO())


def test_options_with_no_meaning_are_refused():
    opened = cfsql.Study(simulate(), **ROLES)
    for option in ({"estimator": "ipw"}, {"bootstrap": 9}, {"confidence": 0.9}):
        with pytest.raises(cfsql.SpecificationError, match="has no meaning for `balance`"):
            opened.balance(**option)
    with pytest.raises(cfsql.SpecificationError, match="reads the outcome"):
        opened.balance(terms=["y"])


@pytest.mark.local
def test_a_date_has_its_spread(study):
    data = simulate().with_columns(day=pl.col("x1") + 20240116)
    found = study(data, **STACKED).balance(terms=["x1", "day"]).to_polars()
    near, far = (found.filter(pl.col("metric") != "mean", term=t) for t in ("x1", "day"))
    np.testing.assert_allclose(far["estimate"], near["estimate"], atol=1e-6)


def test_a_term_that_is_constant_in_the_target_is_still_compared():
    data = simulate().with_columns(z=pl.col("s") * (pl.col("sex") == "F"))
    result = cfsql.Study(data, **STACKED).balance(terms=["z", "2 * s"])
    assert (
        one(result, term="z", metric="smd", estimator="ipw", under="1", versus="target")["estimate"]
        > 0.5
    )
    assert "no spread" in " ".join(result.notes)


@pytest.mark.parametrize("missing", ["error", "drop", "indicator"])
def test_describing_a_term_with_gaps_leaves_the_analysis_alone(missing):
    data = simulate().with_columns(g=pl.when(pl.col("x1") > 0).then("g"))
    study = cfsql.Study(data, **STACKED, missing=missing)
    found, plain = (study.balance(terms=own).to_polars() for own in (["x1", "g"], ["x1"]))
    np.testing.assert_allclose(found.filter(term="x1")["estimate"], plain["estimate"])
    row = found.filter(pl.col("under").is_null(), term="g", metric="mean", sample="target")
    assert row["estimate"].item() == pytest.approx(data.filter(s=0)["g"].mean())


def test_diagnostics_take_learners_and_groups_of_frequencies():
    learned = cfsql.Study(simulate(), **STACKED, selection_model=LogisticRegression())
    assert one(learned.overlap(1), metric="ess")["estimate"] > 100
    assert "ipw" in learned.balance().to_polars()["estimator"]
    data, wanted = simulate(), pl.col("metric").is_in(["median", "p05"])
    copies = data[np.arange(data.height).repeat(data["f"])]
    counted = cfsql.Study(data, **STACKED, frequency="f").overlap(by="sex").to_polars()
    copied = cfsql.Study(copies, **STACKED).overlap(by="sex").to_polars()
    np.testing.assert_allclose(*(own.filter(wanted)["estimate"] for own in (counted, copied)))


IN_TRIAL = pl.col("s") == 1
ONE_SEX = {"sex": pl.when(IN_TRIAL, ward="cardiac").then(pl.lit("F")).otherwise("sex")}


@pytest.mark.parametrize(
    ("changes", "roles", "options", "cause"),
    [
        (ONE_SEX, {"outcome_model": cfsql.Cells(["sex", "ward"])}, {}, "cardiac"),
        (ONE_SEX, {"covariates": ["sex", "ward", "sex * ward"]}, {}, "cardiac"),
        (
            {"x1": pl.when(IN_TRIAL | (pl.col("x2") < 1)).then("x1")},
            {"missing": "indicator"},
            {},
            "missing `x1`",
        ),
        (
            {"e": pl.when(pl.col("x1") > 2).then(0.0).otherwise(0.5)},
            {"treatment_model": cfsql.Known("e")},
            {"setting": "observational"},
            "Positivity",
        ),
        ({"a": pl.col("a") * pl.col("s")}, {}, {"population": "treated"}, "0 treated"),
        ({"test": pl.lit(0)}, {"split": "test"}, {}, "0 test rows"),
        ({"x1": pl.col("x1") + 20 * pl.col("s")}, {}, {}, "`x1` below"),
    ],
)
def test_check_foresees_what_an_estimate_refuses(changes, roles, options, cause):
    study = cfsql.Study(simulate().with_columns(**changes), **STACKED | roles)
    assert cause in " ".join(study.check(**options).problems.filter(severity="error")["message"])
    with pytest.raises(cfsql.Error):
        study.evaluate("g", [0, 1], **options)


def test_check_covers_every_sample_and_goes_on_past_a_failing_expression():
    data = simulate()
    gappy = data.with_columns(x1=pl.when(pl.col("x2") < 1).then("x1"))
    found = cfsql.Study(trial=data, observational=gappy, target=data, **ROLES).check()
    assert found.problems["sample", "column"].rows() == [("observational", "x1")]
    assert set(found.flow["sample"]) == {"trial", "observational", "target"}
    roles = STACKED | {"covariates": ["x1", "cast(ward AS int)"]}
    assert set(cfsql.Study(gappy, **roles).check().problems["column"]) == {*roles["covariates"]}
    unplaced = data.with_columns(s=pl.when(pl.col("x2") < 2).then("s"))
    flow = cfsql.Study(unplaced, **STACKED).check().flow
    assert flow.filter(step="input")["rows"].sum() == data.height
