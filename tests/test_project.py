"""The docs, the examples and the demo run, and the layers hold."""

import ast
import inspect
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pytest

import cfsql
from cfsql import demo
from cfsql.analyses.metrics import METRICS, Metric
from cfsql.analyses.options import Options
from cfsql.builder import formulas
from cfsql.cli import main
from cfsql.nuisance import glm
from tests.helpers import ROLES, blocks, one, simulate

ROOT = Path(__file__).parent.parent
LAYERS = [
    "builder",
    "engines",
    "data",
    "nuisance",
    "inference",
    "prediction",
    "analyses",
    "report",
    "study",
    "demo",
    "command",
    "cli",
]


PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if blocks(page, "python")
]


@pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    assert "study" in names


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "published"), [("nhefs", "3.44"), ("lalonde", "1,794")])
def test_examples(name, published, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert re.search(rf"^difference .* {published}", capsys.readouterr().out, re.MULTILINE)


def test_the_example_of_two_fits(capsys):
    found = runpy.run_path(str(ROOT / "examples/untreated_risk.py"))
    assert re.search(r"dr +┆ 0\.1\d+ \(0\.0\d+\)", capsys.readouterr().out)
    assert one(found["result"], metric="auc", estimator="dr", model="factual")["estimate"] > 0.75


@pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")
def test_the_example_of_a_treated_registry(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["catheter.py", "100"])
    found = runpy.run_path(str(ROOT / "examples/catheter.py"))
    for row in found["table"].to_dicts():
        truth = found["in_trial" if row["estimator"] == "sate" else "in_registry"]
        assert abs(row["estimate"] - truth) < 3 * row["std_error"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The trial and the observational sample disagree")
def test_the_example_of_forests(public, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["stroke.py", str(public / "ist/ist.csv")])
    table = runpy.run_path(str(ROOT / "examples/stroke.py"))["table"].filter(metric="auc")
    assert table["estimate"].min() > 0.7
    assert set(table.sort("std_error")["setting"][:2]) == {"joint"}


@pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")
def test_the_example_of_strategies(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["statins.py", "20000"])
    table = runpy.run_path(str(ROOT / "examples/statins.py"))["table"].filter(estimator="dr")
    assert ((table["estimate"] - table["truth"]).abs() < 3 * table["std_error"]).all()


def test_the_notebook():
    _, cells = runpy.run_path(str(ROOT / "examples/notebook.py"))["app"].run()
    age = cells["balance"].row(0, named=True)
    assert abs(age["smd_after"]) < 0.1 < abs(age["smd_before"])
    assert "difference" in cells["effect"]["metric"]
    risk = one(cells["published"], metric="mean", under="0")["estimate"]
    assert cells["risks"]["risk"][0] == pytest.approx(risk)


def test_sql_in_the_docs(monkeypatch):
    monkeypatch.chdir(ROOT)
    con = duckdb.connect()
    cfsql.install(con)
    for block in blocks(ROOT / "docs/sql.md", "sql"):
        assert con.execute(block).fetchall()


def test_the_demo_finds_its_truth(capsys, tmp_path):
    assert main(["demo", "--out", str(tmp_path / "demo.html")]) == 0
    assert "simulated data" in (tmp_path / "demo.html").read_text()
    assert capsys.readouterr().out.startswith("Simulated data")
    data = demo.simulate()
    registry = data.filter(trial=0)
    truth = (registry["risk_1"] - registry["risk_0"]).mean()
    roles = {"outcome": "died", "treatment": "catheter", "source": "trial"}
    opened = cfsql.Study(data, covariates=demo.COVARIATES, **roles)
    for setting in ("transport", "observational"):
        result = opened.effect(1, estimator=["naive", "dr"], setting=setting)
        naive, adjusted = (one(result, metric="difference", estimator=e) for e in ("naive", "dr"))
        assert abs(adjusted["estimate"] - truth) < 3 * adjusted["std_error"]
        assert abs(naive["estimate"] - truth) > 5 * naive["std_error"]


def test_folders_import_only_downwards():
    def level(name):
        return LAYERS.index(name) if name in LAYERS else -1

    for path in (ROOT / "cfsql").rglob("*.py"):
        own = path.relative_to(ROOT / "cfsql").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if (
                isinstance(node, ast.ImportFrom)
                and node.module.startswith("cfsql")
                and "__" not in own
            ):
                name = [*node.module.split("."), node.names[0].name][1]
                assert level(name) <= level(own), f"{path.name} imports {name}"


def test_an_analysis_imports_nothing_slow():
    script = """import sys, cfsql
cfsql.Study("fixtures/icu.csv", outcome="died", treatment="catheter", covariates=["age"]).effect(1)
print(*{"pandas", "scipy", "matplotlib", "sklearn"} & set(sys.modules))"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True)
    assert ran.stdout.strip() == b""


def call_of(name, function):
    """As the reference writes it, without annotations."""
    own = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in own.parameters.values()
        if parameter.name != "self"
    ]
    text = str(own.replace(parameters=parameters, return_annotation=own.empty))
    return name + text.replace("'", '"').replace("<factory>", "{}")


def test_the_reference_has_every_public_name_as_it_is():
    page = " ".join((ROOT / "docs/reference.md").read_text().split())
    for name in cfsql.__all__:
        own = getattr(cfsql, name)
        is_called = callable(own) and not name.endswith(("Error", "Warning", "Model", "Result"))
        assert f"`{call_of(name, own) if is_called else name}`" in page
    for name, own in vars(cfsql.Study).items():
        if not name.startswith("_"):
            assert f"`{call_of(name, own) if callable(own) else name}`" in page
    for name in Options.__annotations__:
        assert f"`{name}`" in page


def test_links_in_the_docs_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, heading in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if heading:
                found = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", own.lower()).replace(" ", "-") for own in found]
                assert heading in slugs, f"{page.name}: {target}#{heading}"


@pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")
def test_a_second_verb_refits_nothing(monkeypatch):
    fitted, fit = [], glm.fit
    monkeypatch.setattr(glm, "fit", lambda *arguments: fitted.append(1) or fit(*arguments))
    roles = {"outcome": "died", "treatment": "catheter", "source": "trial"}
    with cfsql.Study(ROOT / "fixtures/icu.csv", covariates=["age", "sex"], **roles) as study:
        study.effect(1)
        assert len(fitted) == 4
        study.mean(0, estimator=["om", "ipw", "dr"], trim=10)
        study.effect(1, tilt=0.2)
        study.balance()
        study.overlap()
    assert len(fitted) == 4


def test_a_new_metric_is_one_file_and_one_line(monkeypatch, tmp_path):
    shutil.copytree(ROOT / "sql", tmp_path / "sql")
    text = "-- Youden's index.\nSELECT sensitivity + specificity - 1 AS youden FROM metrics"
    (tmp_path / "sql/metrics/youden.sql").write_text(text)
    monkeypatch.setattr(formulas, "SQL_FOLDER", tmp_path / "sql")
    monkeypatch.setitem(METRICS, "youden", Metric("linear", "Youden's index", "most"))
    asked = {"under": 0, "threshold": 0.45, "metrics": ["youden", "sensitivity", "specificity"]}
    with cfsql.Study(simulate(), **ROLES) as study:
        youden, *rates = study.evaluate("g", **asked).to_polars().to_dicts()
        assert study.cross_validate({"one": ["x1"], "both": ["x1", "x2"]}, **asked).best
        assert "Youden&#39;s index" in study.report(tmp_path / "report.html").read_text()
    assert youden["estimate"] == pytest.approx(sum(own["estimate"] for own in rates) - 1)
    assert 0 < youden["std_error"] < sum(own["std_error"] for own in rates)


@pytest.mark.parametrize("name", ["load_model", "Source", "Strategy", "install"])
def test_a_name_can_be_the_first_that_is_used(name):
    script = f"import sys; from cfsql import {name}; print('cfsql.study' in sys.modules)"
    ran = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, check=True)
    assert ran.stdout.strip() == b"False"
