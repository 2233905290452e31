"""The report: its order, what it hides, and how it looks in a browser."""

import base64
import html
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression

import cfsql
from benchmarks import follow_up, lives
from cfsql.report.masking import Mask
from tests import servers
from tests.helpers import ROLES, one, sections, simulate

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

SECTIONS = ["warnings", "question", "data", "estimand", "diagnostics", "estimates"]
SECTIONS += ["performance", "credibility", "methods"]


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """Every verb, on a target whose risk is higher than the trial's."""
    data = simulate(4000)
    raised = (pl.col("s") == 0) & (pl.col("site") < 2)
    opened = cfsql.Study(
        data.with_columns(y=pl.when(raised).then(1.0).otherwise("y")),
        **ROLES,
        source="s",
        split=0.5,
    )
    opened.effect(1)
    effect = opened.effect(1)
    opened.effect(1, by="sex", trim=5, bootstrap=20)
    model = opened.fit(["x1", "sex"], 0)
    opened.fit(["x1"], 0, learner=LogisticRegression())
    opened.cross_validate({"one": ["x1"], "two": ["x1", "x2"]}, 0, folds=2)
    for verb in (opened.evaluate, opened.calibration, opened.roc, opened.decision_curve):
        verb({"new": model, "old": "g"}, 0)
    opened.effect(1, tilt=[-1, 0, 1])
    return opened.report(tmp_path_factory.mktemp("report") / "report.html"), effect


def test_the_eight_steps_follow_the_warnings(full):
    path, effect = full
    found = sections(path)
    assert list(found) == SECTIONS
    assert "The control risk under a = 0 does not transport from the trial" in found["warnings"]
    row = one(effect, metric="difference")
    assert f"{100 * row['estimate']:.1f} percentage points (95% interval" in found["question"]
    assert found["estimates"].count(f"|{row['estimate']:.3f}|{row['conf_low']:.3f} to") == 1
    for name, words in {
        "data": "Table 1",
        "estimand": "Transportability",
        "diagnostics": "Overlap, from the observational sample",
        "estimates": "odds ratio|sex = M",
        "performance": "calibration slope|new",
        "credibility": "under a tilt",
        "methods": "20 bootstrap replicates",
    }.items():
        assert words in found[name], name


def test_it_opens_offline_at_desktop_and_phone_widths(full):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        servers.unavailable("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        for width in (1200, 375):
            page = browser.new_context(
                viewport={"width": width, "height": 800}, offline=True
            ).new_page()
            requests, faults = [], []
            page.on("request", lambda request, seen=requests: seen.append(request.url))
            page.on("console", lambda message, seen=faults: seen.append(message.text))
            page.goto(full[0].as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [full[0].as_uri()]
            assert not faults
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            sizes = page.evaluate("[...document.images].map(own => own.naturalWidth)")
            assert len(sizes) > 10 and all(sizes)
            assert page.locator("#warnings").bounding_box()["y"] < 300
        page.set_viewport_size({"width": 700, "height": 1000})  # A4, within its margins
        page.emulate_media(media="print")
        assert page.evaluate("document.documentElement.scrollWidth") <= 700
        browser.close()


@pytest.mark.local
def test_with_nothing_asked_it_gives_the_effect(study, tmp_path):
    data = simulate()
    opened = study(trial=data.filter(s=1), target=data.filter(s=0).select("x1", "x2"), **ROLES)
    found = sections(opened.report(tmp_path / "r.html", title="A title", question="Does it help?"))
    assert "Does it help?" in found["question"] and "risk difference" in found["estimates"]
    assert "not put to any test" in found["credibility"]


def other_studies():
    data, rng = simulate(binary=False), np.random.default_rng(0)
    yield cfsql.Study(data, treatment="a", covariates=["x1"]), "Nothing was estimated"
    yield (
        cfsql.Study(data, outcome="y", weights="w", cluster="site"),
        "design (weights and cluster)",
    )
    yield cfsql.Study(trial=data, target=cfsql.Means({"x1": 0.2}), outcome="y"), "published means"
    drawn = cfsql.Study(data, **ROLES, source="s", outcome_model=cfsql.Bayes(draws=50))
    drawn.ignorability(1)
    drawn.benchmark(1, 0, against=(-0.4, -0.6, -0.2), estimator="ipw")
    yield drawn, "by the published estimate"
    event = cfsql.Event("time", "status", [1, 2], 2)
    yield cfsql.Study(lives.censored(rng, 1500), outcome=event, **follow_up.ROLES), "by time 2"
    followed = cfsql.Study(
        lives.visits(rng, 2000), outcome=cfsql.Event("time", "status"), **follow_up.OF_VISITS
    )
    followed.hazard_ratio(cfsql.Strategy(1), follow_up.NEVER)
    yield followed, "hazard ratio under always 1 against always 0"


def test_other_kinds_of_study(tmp_path):
    for opened, words in other_studies():
        assert words in " ".join(sections(opened.report(tmp_path / "r.html")).values())


def rare():
    """Three people are transfers, three more lack `x2`, and a crude arm has two events."""
    at = pl.int_range(pl.len())
    data = (
        simulate()
        .sort("a")
        .with_columns(
            ward=pl.when((at < 2) | (at == 599)).then(pl.lit("transfer")).otherwise("ward"),
            x2=pl.when(~at.is_between(100, 102)).then("x2"),
            rare=at.is_in([10, 11]) | (at > 500),
        )
    )
    return data, {
        "outcome": "y",
        "treatment": "a",
        "covariates": ["x1", "x2", "ward"],
        "missing": "drop",
    }


def test_small_counts_are_masked(tmp_path):
    data, roles = rare()
    opened = cfsql.Study(data, **roles)
    opened.effect(1, by="ward", estimator="naive")
    masked, plain = (
        sections(opened.report(tmp_path / "r.html", min_count=least)) for least in (5, 0)
    )
    assert "with complete values|3|597|" in plain["data"] and "read||600|" in plain["data"]
    assert (
        "ward = transfer|0.5%|" in plain["data"] and "in 3 observational rows" in plain["warnings"]
    )
    assert "with complete values|<5|597|" in masked["data"] and "read||about 600|" in masked["data"]
    assert "ward = transfer|<5|<5|<5|" in masked["data"]
    assert masked["data"].count("|masked|masked|masked|") == 1  # or the shares would add up to it
    assert re.search(r"risk\|1\|\|transfer\|<5\|\|<5\|", masked["estimates"])
    assert not re.search(
        r"(?<![\d.,=] )\b[1-4] (\w+ )?(rows?|people|of)\b", " ".join(masked.values())
    )
    assert (
        "|masked||" in masked["estimates"]
        and "transfer" not in masked["warnings"].partition("An estimate")[2][:99]
    )
    assert "|min|" in plain["diagnostics"] and "|min|" not in masked["diagnostics"]


@pytest.mark.parametrize("estimator", ["naive", "dr"])
def test_a_risk_does_not_give_away_few_events(tmp_path, estimator):
    data, roles = rare()
    opened = cfsql.Study(data, **roles | {"outcome": "rare", "covariates": []})
    opened.effect(1, estimator=estimator)
    found = sections(opened.report(tmp_path / "r.html"))
    assert found["estimates"].count("|masked|") == 5 and "%" not in found["question"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Dropped 3 of 603 trial rows.", "Dropped <5 of about 600 trial rows."),
        ("`where` keeps 1,001 of the 1,004 rows", "`where` keeps 1,001 of the about 1,000 rows"),
        ("0: 40 of 90; 1: 2 of 4.", "0: 40 of 90; 1: <5 of <5."),
        ("is like these: 2 (0.3%) have `x` = 3", "is like these: <5 have `x` = 3"),
        ("The 80 rows with `a` = 1 have 1 event,", "The 80 rows with `a` = 1 have <5 event,"),
        ("in 12 rows, `3 rows` and 0 people", "in 12 rows, `3 rows` and 0 people"),
        ("disagree in 2 of 3 comparisons", "disagree in 2 of 3 comparisons"),
    ],
)
def test_counts_in_notes(text, wanted):
    assert Mask(5).text(text) == wanted


def test_bins_with_few_events_are_hidden():
    opened = cfsql.Study(simulate().with_columns(y=pl.col("y") * (pl.col("site") < 1)), outcome="y")
    events = (
        60 * opened.calibration("x1 * 0.01 + 0.1").to_polars().filter(metric="observed")["estimate"]
    )
    shown = opened._findings().of("calibration")[0].table.filter(metric="observed")["estimate"]
    assert shown.is_null().to_list() == events.round().is_between(1, 4).to_list() != [False] * 10


def test_users_text_stays_text(tmp_path):
    name, tag = "<b>$x^$ {{7*7}}", "<script>alert(1)</script>"
    levels = {"cardiac": tag, "medical": '=HYPERLINK("x")', "surgical": r"$\frac$ 東京"}
    data = simulate().with_columns(
        pl.col("ward").replace_strict(levels).alias(name), a=pl.format("@{}$_$", "a")
    )
    opened = cfsql.Study(data, **ROLES | {"covariates": ["x1", name]})
    result = opened.effect("@1$_$", by=name)
    opened.fit([name], "@0$_$")
    page = opened.report(tmp_path / "r.html", title=tag, question=f"`{tag}` {tag}").read_text()
    assert "<script" not in page and "<b>" not in page and html.escape(name) in page
    figures = [
        ElementTree.fromstring(base64.b64decode(own)) for own in re.findall('base64,(.*?)"', page)
    ]
    assert tag in "".join(text for figure in figures for text in figure.itertext())
    assert not [own for figure in figures for own in figure.iter() if "script" in own.tag]
    result.to_csv(tmp_path / "r.csv")
    table = pl.read_csv(tmp_path / "r.csv")
    assert set(table["under"]) == {"'@0$_$", "'@1$_$"} and '\'=HYPERLINK("x")' in table[name]
    assert table["estimate"].to_list() == result.to_polars()["estimate"].to_list()


def test_a_report_that_fails_leaves_the_last(tmp_path):
    opened = cfsql.Study(simulate(), **ROLES)
    (path := tmp_path / "r.html").write_text("the last")
    for options, message in [({"min_count": -1}, "whole number"), ({"title": 3}, "must be text")]:
        with pytest.raises(cfsql.SpecificationError, match=message):
            opened.report(path, **options)
    with pytest.raises(cfsql.OutputError, match="No such file"):
        opened.report(tmp_path / "absent" / "r.html")
    assert [own.read_text() for own in tmp_path.iterdir()] == ["the last"]
