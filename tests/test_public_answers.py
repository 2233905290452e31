"""Published and outside answers, on public data."""

import json
import re

import polars as pl
import pytest

import cfsql
from tests.helpers import one

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

NHEFS_TERMS = [
    *["sex", "race", "factor(education)", "factor(exercise)", "factor(active)"],
    *[term for x in ("age", "smokeintensity", "smokeyrs", "wt71") for term in (x, f"{x} * {x}")],
]
DEMOGRAPHICS = ["age", "education", "black", "hispanic", "married", "nodegree"]


def read(path):
    return json.loads(path.read_text())["answers"]


@pytest.fixture
def answers(public):
    found = read(public / "answers.json")
    return {a["id"]: {name: v["value"] for name, v in a["values"].items()} for a in found}


def close(value, tolerance=1e-6):
    return pytest.approx(value, rel=tolerance)


def test_cfperformance_with_the_defaults(study, public):
    folder, terms = public / "cfperformance", ["age", "biomarker", "smoking"]
    roles = {"outcome": "event", "treatment": "treatment", "source": "source"}
    opened = study(folder / "transport_sim.csv", covariates=terms, **roles)
    options = {"metrics": ["mean", "mse", "auc", "sensitivity"], "estimator": ["om", "ipw", "dr"]}
    results = {
        setting: opened.evaluate("risk_score", 0, setting=setting, threshold=0.3, **options)
        for setting in ("observational", "transport", "joint")
    }
    for wanted in read(folder / "answers_defaults.json"):
        row = one(
            results[wanted["setting"]], estimator=wanted["estimator"], metric=wanted["metric"]
        )
        assert row["estimate"] == pytest.approx(wanted["estimate"], abs=1e-7)
        assert row["std_error"] == close(wanted["std_error"], 5e-3)


@pytest.mark.local
def test_cfperformance_and_ipeval(study, public):
    questions = {}
    for wanted in read(public / "cfperformance/answers.json"):
        if "calibration" not in wanted["metric"]:
            question = (wanted["file"], wanted["setting"], wanted["estimator"] == "ipw_hajek")
            questions.setdefault((*question, wanted.get("level", 0)), []).append(wanted)
    assert sum(map(len, questions.values())) > 100
    for (file, setting, normalize, level), group in questions.items():
        factual = setting == "factual_transport"
        opened = study(
            public / "cfperformance" / file,
            outcome="event",
            treatment=None if factual else "treatment",
            source="source" if "transport" in file else None,
            covariates=group[0]["covariates"],
        )
        result = opened.evaluate(
            "risk_score",
            None if factual else level,
            setting="transport" if factual else setting,
            estimator=list({wanted["estimator"].removesuffix("_hajek") for wanted in group}),
            metrics=list({wanted["metric"] for wanted in group}),
            threshold=list({wanted["threshold"] for wanted in group if "threshold" in wanted})
            or None,
            normalize=normalize,
        )
        for wanted in group:
            labels = {name: wanted[name] for name in ("metric", "threshold") if name in wanted}
            row = one(result, estimator=wanted["estimator"].removesuffix("_hajek"), **labels)
            assert row["estimate"] == close(wanted["value"]), wanted


@pytest.mark.local
def test_cfperformance_calibration(study, public):
    answers = [a for a in read(public / "cfperformance/answers.json") if "binned" in a["metric"]]
    assert len(answers) == 12
    for wanted in answers:
        factual = wanted["setting"] == "factual_transport"
        result = study(
            public / "cfperformance" / wanted["file"],
            outcome="event",
            treatment=None if factual else "treatment",
            source="source" if "transport" in wanted["file"] else None,
            covariates=wanted["covariates"],
        ).calibration(
            "risk_score",
            wanted.get("level"),
            bins=wanted["bin_edges"],
            setting="transport" if factual else wanted["setting"],
            estimator=wanted["estimator"],
            normalize=False,
        )
        found = result.to_polars().filter(metric=wanted["metric"].rpartition("_")[2])
        assert found["estimate"].to_list() == close(wanted["value"]), wanted


@pytest.mark.local
def test_nhefs_weighted_regression(study, public, answers):
    pooled = ["qsmk", "qsmk * smokeintensity", *NHEFS_TERMS]
    roles = {"outcome": "wt82_71", "treatment": "qsmk", "covariates": NHEFS_TERMS}
    opened = study(public / "nhefs/nhefs.csv", outcome_model=pooled, missing="drop", **roles)
    wanted = answers["nhefs_weighted_regression_dr"]
    found = opened.effect(1, estimator="wreg", normalize=False).to_polars()["estimate"]
    assert found.to_list() == close([wanted["mean1"], wanted["mean0"], wanted["diff"]])


def test_bootstrap_and_sandwich_agree(public):
    roles = {"outcome": "wt82_71", "treatment": "qsmk", "covariates": NHEFS_TERMS}
    nhefs = cfsql.Study(public / "nhefs/nhefs.csv", missing="drop", **roles)
    roles = {"outcome": "ID14", "treatment": "RXASP", "covariates": ["AGE", "SEX", "RSBP"]}
    stroke = cfsql.Study(public / "ist/ist.csv", cluster="HOSPNUM", **roles)
    every = ["om", "ipw", "dr", "tmle", "wreg", "bang_robins"]
    for ask in [
        lambda **options: nhefs.effect(1, estimator=every, **options),
        lambda **options: nhefs.fit(["age", "sex"], 0, **options).coefficients,
        lambda **options: stroke.evaluate("EXPD14", "N", **options),
    ]:
        found, wanted = (ask(**o).to_polars()["std_error"] for o in ({"bootstrap": 1000}, {}))
        assert found.to_list() == close(wanted.to_list(), 0.1)


def test_nhefs(study, public, answers):
    path, roles = public / "nhefs/nhefs.csv", {"treatment": "qsmk", "covariates": NHEFS_TERMS}
    pooled = ["qsmk", "qsmk * smokeintensity", *NHEFS_TERMS]
    opened = study(path, outcome="wt82_71", outcome_model=pooled, missing="drop", **roles)
    normalized = opened.effect(1, estimator=["naive", "om", "ipw"])
    plain = opened.effect(1, normalize=False)
    assert "Dropped 63 of 1,629 observational rows." in plain.notes
    for result, estimator, name in [
        (normalized, "ipw", "nhefs_ipw"),
        (normalized, "om", "nhefs_standardization_1566"),
        (plain, "dr", "nhefs_aipw"),
    ]:
        row, wanted = one(result, estimator=estimator, metric="difference"), answers[name]
        assert (row["estimate"], row["n"]) == (close(wanted["diff"]), 1566)
        # The published sandwich lacks the design variance's n / (n - 1).
        assert row["std_error"] == close(wanted["se_sandwich"] * (1566 / 1565) ** 0.5, 1e-5)
        assert one(result, estimator=estimator, under="0")["estimate"] == close(wanted["mean0"])
    crude = one(normalized, estimator="naive", metric="difference")
    assert crude["estimate"] == close(answers["nhefs_crude"]["diff"])
    followed = cfsql.Source(path, where="wt82_71 IS NOT NULL")
    deaths = study(followed, outcome="death", **roles).effect(1, estimator="ipw")
    assert one(deaths, metric="mean", under="1")["estimate"] == close(
        answers["nhefs_ipw_death"]["risk1"]
    )


@pytest.mark.parametrize("file", ["rct", "conf"])
@pytest.mark.parametrize(
    ("question", "population"), [("generalize", "all"), ("transport", "target")]
)
@pytest.mark.local
def test_zepid(study, public, answers, file, question, population):
    for name, estimator in [("ipsw", "ipw"), ("gformula", "om"), ("aipsw", "dr")]:
        result = study(
            public / f"zepid/generalize_{file}.csv",
            outcome="Y",
            treatment="A",
            source="S",
            selection_model=["L", "W^2"] + ["W"] * ((file, name) == ("conf", "ipsw")),
            treatment_model=["L"] if file == "conf" else [],
            outcome_model=["A", "L", "L * A", "W^2", "W^2 * A", "W^2 * A * L"],
        ).effect(1, estimator=estimator, population=population, normalize=name != "aipsw")
        wanted = answers[f"zepid_{file}_{question}_{name}"]
        assert one(result, metric="difference")["estimate"] == close(wanted["rd"])
        assert one(result, metric="ratio")["estimate"] == close(wanted["rr"])


@pytest.mark.parametrize("controls", ["cps", "psid"])
@pytest.mark.parametrize(
    ("trial", "outcome", "earnings"),
    [("nsw_dw", "re78", ["re74", "re75"]), ("nsw", "re78", ["re75"]), ("nsw_dw", "re75", ["re74"])],
)
@pytest.mark.local
def test_lalonde(study, public, answers, controls, trial, outcome, earnings):
    files = [
        pl.read_csv(public / f"lalonde/{name}.csv") for name in (trial, f"{controls}_controls")
    ]
    data = pl.concat([files[0].filter(treat=1), files[1]], how="diagonal_relaxed")
    terms = [*DEMOGRAPHICS, *earnings, *(f"{year} = 0" for year in earnings)]
    opened = study(data, outcome=outcome, treatment="treat", covariates=terms)
    result = opened.effect(1, population="treated", estimator=["om", "ipw"])
    wanted = answers[f"lalonde_{trial}_{controls}_{outcome}"]
    for estimator, name in [("om", "outcome_model_att"), ("ipw", "logit_ipw_att")]:
        assert one(result, estimator=estimator, metric="difference")["estimate"] == close(
            wanted[name]
        )
    assert one(result, estimator="ipw", under="0")["ess"] == close(wanted["logit_ipw_control_ess"])
    balanced = study(
        data, outcome=outcome, treatment="treat", covariates=terms, selection="calibration"
    ).effect(1, population="treated", estimator="ipw")
    assert one(balanced, metric="difference")["estimate"] == close(wanted["ebal_att"], 1e-5)


@pytest.mark.local
@pytest.mark.parametrize(
    ("name", "earnings", "verdict"),
    [
        ("nsw_dw_cps_demographics", [], "disagree"),
        ("nsw_dw_cps_full", ["re74", "re75"], "agree"),
        ("nsw_dw_psid_demographics", [], "disagree"),
        ("nsw_dw_psid_full", ["re74", "re75"], "disagree"),
        ("nsw_cps_full", ["re75"], "disagree"),
        ("nsw_psid_full", ["re75"], "inconclusive"),
    ],
)
def test_lalonde_benchmarks(study, public, answers, name, earnings, verdict):
    trial, controls, _ = name.rsplit("_", 2)
    result = study(
        trial=cfsql.Source(public / f"lalonde/{trial}.csv", where="treat = 0"),
        observational=public / f"lalonde/{controls}_controls.csv",
        outcome="re78",
        treatment="treat",
        covariates=[*DEMOGRAPHICS, *earnings, *(f"{year} = 0" for year in earnings)],
    ).benchmark(under=0, population="trial", normalize=False, margin=1500)
    row, wanted = one(result, setting="difference"), answers[f"lalonde_benchmark_{name}"]
    assert (row["estimate"], row["verdict"]) == (close(wanted["gap"]), verdict)
    # The published sandwich lacks the design variance's n / (n - 1).
    assert row["std_error"] == close(wanted["se"], 2e-3)


@pytest.mark.local
def test_rhc_effective_sizes(study, public, answers):
    terms = [
        "aps1",
        "meanbp1",
        "pafi1",
        "crea1",
        "hema1",
        "paco21",
        "surv2md1",
        "resp1",
        "card",
        "edu",
        "age",
        "race",
        "sex",
    ]
    opened = study(public / "rhc/rhc.csv", treatment="swang1", covariates=terms)
    wanted = [answers["rhc_weightit_ess"][arm] for arm in ("control", "treated")]
    assert opened.overlap().to_polars().filter(metric="ess")["estimate"].to_list() == close(wanted)
    balance = opened.balance().to_polars().filter(metric="mean", estimator="ipw", term="age")
    assert balance["ess"].to_list() == close(wanted)


@pytest.mark.local
def test_the_psid_sample_is_flagged(study, public):
    files = [pl.read_csv(public / f"lalonde/{name}.csv") for name in ("nsw_dw", "psid_controls")]
    data = pl.concat([files[0].filter(treat=1), files[1]], how="diagonal_relaxed")
    terms = [*DEMOGRAPHICS, "re74", "re75", "re74 = 0", "re75 = 0"]
    text = " ".join(
        study(data, treatment="treat", covariates=terms).overlap(population="treated").warnings
    )
    for words in ["count as 9.7", "carries 27% of their weight", "13 (7.0%) have `age` below 18"]:
        assert words in text


@pytest.mark.local
def test_the_empty_actg_cells_are_flagged(study, public):
    cells = pl.read_csv(public / "actg/cdc_2008_cells.csv").rename({"aa_indicator": "black"})
    cells = cells.with_columns(band=pl.col("AgeGroup").str.head(2).cast(int))
    starts = cells["band"].unique().sort().to_list()
    trial = pl.read_csv(public / "actg/actg320.csv")
    trial = trial.with_columns(
        band=pl.Series([max(s for s in starts if s <= age) for age in trial["age"]])
    )
    roles = {"treatment": "art", "covariates": ["factor(band)", "black", "idu"]}
    result = study(trial=trial, target=cells, frequency="cases", **roles).overlap()
    empty = cells.join(trial, ["band", "black", "idu"], "anti")
    (warning,) = [text for text in result.warnings if text.startswith("No trial row is like")]
    assert empty.height == 2
    assert f"{empty['cases'].sum():,} (" in warning or all(
        f"{n:,} (" in warning for n in empty["cases"]
    )
    assert f"`band` = {empty['band'][0]}" in warning


def test_the_stroke_trials_control_risk_does_not_transport(public):
    roles = {"outcome": "ID14", "treatment": "RXASP", "source": "COUNTRY <> 'UK'"}
    opened = cfsql.Study(public / "ist/ist.csv", covariates=["SEX", "RSBP"], **roles)
    assert one(opened.benchmark("N", margin=0.01), setting="difference")["verdict"] == "disagree"
    assert "disagree on the mean" in opened.effect("Y", setting="joint").warnings[0]


def test_actg_320_to_wihs(study, public, answers):
    wihs = cfsql.Source(public / "actg/wihs.csv", columns={"age": "ageatfda", "idu": "BASEIDU"})
    roles = {"outcome": "d", "treatment": "art", "covariates": ["age", "black", "idu"]}
    opened = study(trial=public / "actg/actg320.csv", target=wihs, treatment_model=[], **roles)
    result, wanted = (
        opened.effect(1, estimator=["naive", "om", "ipw", "dr"]),
        answers["actg320_to_wihs"],
    )
    for estimator, name in [("naive", "trial"), ("om", "om"), ("ipw", "ipw"), ("dr", "dr")]:
        assert one(result, estimator=estimator, metric="difference")["estimate"] == close(
            wanted[f"{name}_rd"]
        )
    error = one(result, estimator="ipw", metric="difference")["std_error"]
    assert error == close(wanted["ipw_se_sandwich"], 1e-3)


def test_actg_320_to_cell_counts(study, public, answers):
    bands = "CASE WHEN age < 35 THEN 1 WHEN age < 45 THEN 2 ELSE 3 END"
    trial = cfsql.Source(public / "actg/actg320.csv", columns={"band": bands})
    start = "CAST(left(AgeGroup, 2) AS INT)"
    columns = {"band": bands.replace("age", start), "black": "aa_indicator"}
    target = cfsql.Source(public / "actg/cdc_2008_cells.csv", columns=columns)
    roles = {"outcome": "d", "treatment": "art", "covariates": ["factor(band)", "black", "idu"]}
    opened = study(trial=trial, target=target, frequency="cases", treatment_model=[], **roles)
    result = opened.effect(1, estimator=["om", "ipw", "dr"])
    for row in result.to_polars().filter(metric="difference").to_dicts():
        assert row["estimate"] == close(answers["actg320_to_cdc_cells"][f"{row['estimator']}_rd"])


@pytest.mark.local
def test_rhc_with_rare_levels(study, public, answers):
    path = public / "rhc/rhc.csv"
    left_out = {"death", "t3d30", "dth30", "swang1", "adld3p", "urin1", "ptid"}
    terms = [name for name in pl.read_csv(path, n_rows=0).columns if name not in left_out]
    roles = {"outcome": "dth30", "treatment": "swang1", "treated": "RHC", "missing": "indicator"}
    opened, wanted = study(path, covariates=terms, **roles), answers["rhc_full_propensity"]
    row = one(opened.effect("RHC", estimator=["ipw", "dr"]), estimator="ipw", metric="difference")
    assert row["estimate"] == close(wanted["ate"])
    assert row["std_error"] == close(wanted["ate_se_sandwich"], 1e-3)


@pytest.mark.parametrize(
    ("name", "design"),
    [
        ("api_srs_mean", {"fpc": "fpc"}),
        ("api_strat_fpc_mean", {"strata": "stype", "fpc": "fpc"}),
        ("api_strat_mean", {"strata": "stype"}),
        ("api_clus1_fpc_mean", {"cluster": "dnum", "fpc": "fpc"}),
        ("api_clus1_mean", {"cluster": "dnum"}),
        ("api_clus2_mean", {"cluster": "dnum"}),
    ],
)
def test_survey_means(study, public, name, design):
    (wanted,) = [found for found in read(public / "survey/answers.json") if found["id"] == name]
    row = one(study(public / wanted["file"], outcome="api00", weights="pw", **design).mean())
    assert row["estimate"] == close(wanted["estimate"]["api00"], 1e-9)
    assert row["std_error"] == close(wanted["se"]["api00"], 1e-9)
    if wanted["degf"] == 14:
        assert (row["conf_high"] - row["estimate"]) / row["std_error"] == close(2.144787)


@pytest.mark.local
def test_survey_regressions(study, public):
    answers = [found for found in read(public / "survey/answers.json") if "glm" in found["call"]]
    assert len(answers) == 11
    names = {
        "svydesign(": "cluster",
        "strata = ": "strata",
        "weights = ": "weights",
        "fpc = ": "fpc",
    }
    for wanted in answers:
        found = {
            o: re.search(re.escape(r) + r"~(\D\w+)", wanted["design"]) for r, o in names.items()
        }
        outcome = "api00" if "api00" in wanted["call"] else '"sch.wide"'
        terms = ["ell", "meals", "mobility"]
        if "nhanes" in wanted["id"]:
            outcome, terms = "HI_CHOL", ["factor(race)", "agecat", "factor(RIAGENDR)"]
        design = {option: match[1] for option, match in found.items() if match}
        opened = study(public / wanted["file"], outcome=outcome, missing="drop", **design)
        table = opened.fit(terms).coefficients.to_polars()
        assert table["estimate"].to_list() == close(list(wanted["estimate"].values()), 1e-7)
        assert table["std_error"].to_list() == close(list(wanted["se"].values()))


def test_survey_domains(study, public):
    wanted = {found["id"]: found for found in read(public / "survey/answers.json")}
    path = public / "survey/nhanes.csv"
    design = {"weights": "WTMEC2YR", "strata": "SDMVSTRA", "cluster": "SDMVPSU"}
    whole = study(path, outcome="HI_CHOL", missing="drop", **design)
    domain = cfsql.Source(path, where="race = 4 AND agecat = '(59,Inf]'", **design)
    for row, name in [
        (one(whole.mean()), "nhanes_mean"),
        (
            one(whole.mean(by=["race", "agecat"]), race=4, agecat="(59,Inf]"),
            "nhanes_domain_race4_old",
        ),
        (one(study(domain, outcome="HI_CHOL", missing="drop").mean()), "nhanes_domain_race4_old"),
    ]:
        assert row["estimate"] == close(wanted[name]["estimate"]["HI_CHOL"], 1e-9)
        assert row["std_error"] == close(wanted[name]["se"]["HI_CHOL"], 1e-9)


@pytest.mark.local
def test_nonprobsvy(study, public, answers):
    def means(selection, normalize=True, **models):
        result = study(
            trial=public / "nonprobsvy/admin.csv",
            target=cfsql.Source(public / "nonprobsvy/jvs.csv", weights="weight", strata="size"),
            outcome="single_shift",
            covariates=["factor(region)", "private", "nace", "size"],
            selection=selection,
            **models,
        ).mean(estimator=["naive", "om", "ipw", "dr"], normalize=normalize)
        return {row["estimator"]: row for row in result.to_polars().to_dicts()}

    ipw, om, dr = (answers[f"nonprob_{name}"] for name in ("ipw_mle", "mass_imputation", "dr"))
    hajek = means("chen_li_wu")
    plain = means("chen_li_wu", normalize=False, outcome_model=cfsql.GLM(family="gaussian"))
    pooled = answers["nonprob_pooled_logit"]["inverse_probability"]
    for row, wanted in [
        (hajek["naive"], ipw["naive"]),
        (hajek["ipw"], ipw["hajek"]),
        (plain["ipw"], ipw["ht"]),
        (hajek["om"], om["logistic"]),
        (plain["om"], om["linear"]),
        (hajek["dr"], dr["logistic"]),
        (plain["dr"], dr["linear"]),
        (means("valliant_dever")["ipw"], pooled),
    ]:
        assert row["estimate"] == close(wanted)
    assert hajek["om"]["std_error"] == close(om["logistic_se"], 1e-3)


@pytest.mark.local
def test_actg_hazard_ratio(study, public, answers):
    """Ties are by Breslow's rule, and the answer's are by Efron's."""
    opened = study(
        trial=public / "actg/actg320.csv", outcome=cfsql.Event("days", "d"), treatment="art"
    )
    row, wanted = one(opened.hazard_ratio(1, versus=0)), answers["actg320_trial_hr"]
    found = [row[name] for name in ("estimate", "conf_low", "conf_high")]
    assert [round(own, 2) for own in found] == [0.51, 0.33, 0.77]
    assert found == pytest.approx([wanted["hr"], wanted["lo"], wanted["hi"]], abs=0.002)


@pytest.mark.local
def test_nhefs_with_missing_outcomes(study, public, answers):
    roles = {"outcome": "wt82_71", "treatment": "qsmk", "covariates": NHEFS_TERMS}
    roles |= {"missing_outcome": "weight", "censoring_model": [*NHEFS_TERMS, "qsmk"]}
    result = study(public / "nhefs/nhefs.csv", **roles).effect(1, estimator="ipw")
    wanted = answers["nhefs_ipw_censoring"]
    assert one(result, metric="difference")["estimate"] == close(wanted["diff"])
    assert one(result, under="0")["estimate"] == close(wanted["mean0"])


@pytest.mark.local
def test_the_actg_bridge(study, public, answers):
    """Triple against dual therapy in ACTG 320, and dual against single in ACTG 175, moved there."""
    path = public / "actg/actg175_320_bridge.csv"
    early, late = (
        cfsql.Source(path, where=f"study = {s} AND cd4 BETWEEN 50 AND 300") for s in (0, 1)
    )
    terms = ["male", "black", "idu", "age", "age_rs0", "age_rs1", "age_rs2", "factor(karnof_cat)"]
    roles = {"outcome": cfsql.Event("t", "delta", 365), "treatment": "art", "covariates": terms}
    roles["treatment_model"] = []
    effects = [
        study(trial=late, **roles).effect(2, versus=1, estimator="ipw"),
        study(trial=early, target=late, **roles).effect(1, versus=0, estimator="ipw"),
    ]
    found = sum(one(own, metric="difference")["estimate"] for own in effects)
    assert found == pytest.approx(answers["actg_bridge_rd365"]["rd"], abs=0.01)


@pytest.mark.parametrize("name", ["nhefs.csv", "nhefs.dta", "nhefs.sas7bdat", "NHEFS.xls"])
def test_nhefs_in_each_format(public, answers, name):
    roles = {"outcome": "wt82_71", "treatment": "qsmk", "covariates": NHEFS_TERMS}
    result = cfsql.Study(public / "nhefs" / name, **roles, missing="drop").effect(
        1, estimator="ipw"
    )
    row, wanted = one(result, metric="difference"), answers["nhefs_ipw"]
    assert (row["estimate"], row["n"]) == (close(wanted["diff"]), 1566)
