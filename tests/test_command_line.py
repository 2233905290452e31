"""Study files, and `cfsql init`, `check`, `run` and `sql`."""

import hashlib
import json
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from inspect import signature
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pytest

import cfsql
from cfsql.analyses.options import Options
from cfsql.cli import main
from cfsql.command import outputs
from cfsql.command.study_file import VERBS, StudyFile
from tests.helpers import blocks, sections, simulate

pytestmark = pytest.mark.filterwarnings("ignore::cfsql.AnalysisWarning")

ROOT = Path(__file__).parent.parent
ICU = {"outcome": "died", "treatment": "catheter", "source": "trial", "covariates": ["age", "sex"]}
HEAD = 'data = "icu.csv"\n' + "".join(f"{key} = {json.dumps(own)}\n" for key, own in ICU.items())
EFFECT = "[effect]\nunder = 1\n"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Gives the exit code, standard output and standard error. `study` is the file's text."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "fixtures/icu.csv", tmp_path)

    def run(*arguments, study=None):
        if study is not None:
            Path("study.toml").write_text(study)
        return main([str(own) for own in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def undrawn(monkeypatch):
    """Figures take most of a small run's time."""
    monkeypatch.setattr("cfsql.report.page.drawn", lambda result, form: None)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_from_init_to_a_report(cli):
    roles = ["--outcome", "died", "--treatment", "catheter", "--source", "trial"]
    assert cli("init", "icu.csv", *roles, "--covariates", "age", "sex")[:2] == (0, "")
    text = Path("study.toml").read_text()
    assert '# "admission",' in text and "# elective, emergency, medical" in text
    assert cli("init", "icu.csv")[0] == 6 and Path("study.toml").read_text() == text
    assert cli("check")[::2] == (0, "")
    code, out, err = cli("run")
    wanted = cfsql.Study("icu.csv", **ICU).effect(1)
    assert code == 0 and str(wanted) in out and "estimate" not in err and "cfsql: effect" in err
    table = pl.read_csv("study-results/tables/effect.csv")
    np.testing.assert_allclose(table["conf_low"], wanted.to_polars()["conf_low"], rtol=1e-12)
    script = Path("study-results/sql/effect.sql").read_text()
    np.testing.assert_allclose(duckdb.sql(script).pl()["estimate"], table["estimate"])
    assert Path("study-results/figures/effect.png").read_bytes().startswith(b"\x89PNG")
    manifest = json.loads(Path("study-results/manifest.json").read_text())
    assert manifest["specification"] == tomllib.loads(text) and manifest["seed"] == 0
    assert manifest["versions"]["duckdb"] == duckdb.__version__
    assert (
        manifest["inputs"]["data"][0]["sha256"]
        == hashlib.sha256(Path("icu.csv").read_bytes()).hexdigest()
    )
    assert {Path("study-results", name) for name in [*manifest["files"], "manifest.json"]} == set(
        contents("study-results")
    )


def test_the_templates_comments_are_valid_settings(cli, undrawn):
    cli(
        "init",
        "icu.csv",
        "--outcome",
        "died",
        "--treatment",
        "catheter",
        "--source",
        "trial",
        "--covariates",
        "age",
        "sex",
    )
    starts = (
        "# [[",
        "# under",
        "# versus",
        "# margin",
        "# name",
        "# predict",
        "# metrics",
        "# split",
        "# by",
        "# title",
        "# missing",
    )
    lines = [
        line[2:] if line.startswith(starts) else line
        for line in Path("study.toml").read_text().splitlines()
    ]
    code, out, _ = cli("run", study="\n".join(lines))
    assert code == 0 and all(
        f"[{name}]" in out for name in ("effect", "benchmark", "new", "evaluate")
    )
    assert cfsql.load_model("study-results/models/new.json").predictors == ["age", "sex"]


def test_init_with_awkward_names_and_no_roles(cli):
    names = ['a "b"\\', "x\ny = 1", "âge", ""]
    Path("in").mkdir()
    simulate().select("x1", "ward", "x2", "y").rename(
        dict(zip(["x1", "ward", "x2", "y"], names, strict=True))
    ).write_parquet("in/d.parquet")
    assert (
        cli("init", "--trial", "in/d.parquet", "--target", "in/*.parquet", "--out", "in/s.toml")[0]
        == 0
    )
    found = tomllib.loads(Path("in/s.toml").read_text())
    assert (found["trial"], found["target"], found["covariates"]) == ("d.parquet", "*.parquet", [])
    assert cli("check", "in/s.toml")[0] == 0


def test_a_file_of_version_1(cli, undrawn):
    code, out, _ = cli("run", ROOT / "tests/saved/1-study.toml", "--out", "saved")
    samples = {
        role: cfsql.Source("icu.csv", where=f"trial = {s}")
        for role, s in [("trial", 1), ("observational", 0)]
    }
    models = {
        "treatment_model": {"trial": cfsql.Known(0.5)},
        "outcome_model": ["age", "sex", "old_score"],
    }
    opened = cfsql.Study(**samples, **ICU | {"source": None}, **models, split=0.5, seed=3)
    wanted = opened.effect(cfsql.Uptake(0.6), 0, estimator=["ipw", "dr"])
    assert code == 0 and str(wanted) in out and "missed" in out
    assert "Counts under 10" in Path("saved/report.html").read_text()


def test_every_verb_is_reachable(cli, undrawn):
    public = {name for name in vars(cfsql.Study) if not name.startswith("_")}
    assert public - set(VERBS) == {"check", "report", "columns", "close"}
    duckdb.connect("warehouse.duckdb").close()
    cfsql.Study(cfsql.Source("icu.csv", where="age > 60"), **ICU).fit(["age"], 0).save("saved.json")
    asked = {
        **dict.fromkeys(["balance", "overlap", "check"], ""),
        **dict.fromkeys(["mean", "effect", "benchmark", "ignorability"], "under = 1"),
        "fit": 'predictors = ["age"]\nunder = 0\n'
        "learner = { RandomForestClassifier = { n_estimators = 5 } }",
        "cross_validate": 'candidates = { a = ["age"], b = { Cells = ["sex"] } }\nunder = 0',
        **dict.fromkeys(
            ["evaluate", "calibration", "roc", "decision_curve"],
            'predictions = ["fit", "saved.json"]\nunder = 0',
        ),
        "publish": 'schema = "icu"',
    }
    head = (
        HEAD + 'con = "warehouse.duckdb"\nsplit = 0.4\noutcome_model = { Bayes = { draws = 50 } }\n'
    )
    code, out, err = cli(
        "run", study=head + "".join(f"[{verb}]\n{own}\n" for verb, own in asked.items())
    )
    assert code == 0, err
    assert all(f"[{verb}]" in out for verb in asked if verb != "check")
    with duckdb.connect("warehouse.duckdb") as con:
        assert con.sql("SELECT COUNT(*) FROM icu.estimates").fetchall()[0][0] > 50
    timed = (
        f"data = '{ROOT}/fixtures/statins.csv'\ntreatment = 'therapy'\nid = 'id'\nvisit = 'year'\n"
    )
    timed += "outcome = { time = 'years', status = 'status', horizon = 6, competing = 2 }\n"
    timed += "[hazard_ratio]\nunder = { Strategy = { rule = 'statin', name = 'now' } }\n"
    timed += "versus = { Strategy = 'none' }"
    code, out, _ = cli("run", study=timed)
    assert code == 0 and "hazard_ratio  now" in out
    assert not Path("study-results/tables/roc.csv").exists()


def test_sql_for_another_engine(cli):
    code, out, _ = cli(
        "sql",
        "--dialect",
        "postgres",
        study=HEAD + EFFECT + '[fit]\npredictors = ["age"]\nunder = 0',
    )
    assert code == 0 and out.startswith("-- effect\nWITH") and "DOUBLE PRECISION" in out
    assert "-- fit\nSELECT" in out and not Path("study-results").exists()


def test_a_trial_in_a_file_and_a_registry_in_postgres(cli, postgres, undrawn):
    import psycopg

    with psycopg.connect(postgres) as con:
        con.execute(
            "CREATE TABLE adults AS SELECT 40 + at % 40 AS age FROM generate_series(1, 500) AS at"
        )
    secret = postgres.replace("postgres@", "postgres:hunter2@")
    roles = ["--outcome", "died", "--treatment", "catheter", "--covariates", "age"]
    assert cli("init", "--trial", "icu.csv", "--target", "adults", "--con", secret, *roles)[0] == 0
    text = Path("study.toml").read_text()
    code, out, err = cli("run", study=text.replace(postgres, secret))
    assert code == 0 and "hunter2" not in text + out + err
    assert not [
        path for path, content in contents("study-results").items() if b"hunter2" in content
    ]
    assert (
        cli(
            "check",
            study=text.replace(
                postgres, postgres.replace("/postgres", "/absent").replace(":/absent", ":/postgres")
            ),
        )[0]
        == 5
    )


def test_a_run_that_is_terminated_cleans_up(cli, undrawn, monkeypatch):
    monkeypatch.setattr(outputs, "_digest", lambda path: signal.raise_signal(signal.SIGTERM))
    assert cli("run", study=HEAD + EFFECT)[0] == 130
    assert not [own for own in Path().iterdir() if "results" in own.name]


def test_a_failed_run_leaves_the_last_good_output(cli, undrawn, monkeypatch):
    cli("run", study=HEAD + EFFECT + "[mean]\nunder = 0")
    Path("study-results/tables/mine.txt").write_text("a user's own")
    before = contents(".")
    assert cli("run", study=HEAD + EFFECT + "[evaluate]\npredictions = 'absent'\nunder = 0")[0] == 2
    for fault, code in [(OSError(28, "No space left on device"), 6), (KeyboardInterrupt(), 130)]:
        with monkeypatch.context() as patch:
            patch.setattr(
                outputs, "_digest", lambda path, fault=fault: (_ for _ in ()).throw(fault)
            )
            assert cli("run", study=HEAD + EFFECT)[0] == code
    assert {p: c for p, c in contents(".").items() if c != before.get(p)}.keys() == {
        Path("study.toml")
    }
    assert contents(".").keys() == before.keys()
    assert cli("run")[0] == 0
    assert (
        Path("study-results/tables/mine.txt").exists()
        and not Path("study-results/tables/mean.csv").exists()
    )
    assert cli("run", "--out", ".")[0] == 6


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        (HEAD + "covariate = 1", 2, "no key `covariate` in study.toml. Did you mean 'covariates'?"),
        (HEAD + EFFECT + "where = 'age > 1'", 2, "It belongs to a sample"),
        (HEAD.replace('"sex"', '"NULLIF(sbp, 99)"'), 3, "Pass `missing = 'drop'`"),
        ("trial = 'icu.csv'\nobservational = 'icu.csv'", 2, "the same rows of one file"),
        (HEAD + "[efect]", 2, "Did you mean 'effect'?"),
        (
            HEAD + EFFECT + "estimators = 'dr'",
            2,
            "in [effect] of study.toml. Did you mean 'estimator'?",
        ),
        (HEAD + EFFECT + "missing = 'drop'", 2, "Move it above"),
        (HEAD + "outcome_model = { Cell = [] }", 2, "Did you mean 'Cells'?"),
        (HEAD + "outcome_model = { 'os.system' = 'true' }", 2, "no key `os.system`"),
        (HEAD + "outcome_model = { Ridge = { alfa = 1 } }", 2, "Did you mean 'alpha'?"),
        (HEAD.replace('"icu.csv"', "{ data = 'icu.csv', were = 'a' }"), 2, "Did you mean 'where'?"),
        (HEAD + "[fit]\nunder = 0", 2, "needs the key `predictors`"),
        (HEAD + EFFECT + "name = '../up'", 2, "also names files"),
        (HEAD + EFFECT + EFFECT, 2, "double brackets"),
        (HEAD + "seed = “1”", 2, "line 6"),
        ("format_version = 2\n" + HEAD, 2, "Upgrade cfsql"),
        (HEAD + "[effect]\nunder = 2", 2, "In [effect] of study.toml: `under` is 2"),
        (HEAD.replace("icu", "icy"), 3, "Did you mean 'icu.csv'?"),
        (HEAD.replace('"died"', '"admission"'), 3, "text other than yes and no"),
        (
            HEAD.replace('"sex"]', '"old_score * 0"]')
            .replace('"died"', '"sbp > 120"')
            .replace('"age"', '"sbp * 1.0"'),
            2,
            "reads the outcome",
        ),
        (
            HEAD.replace('"died"', '"new_score > 0.3"').replace(
                '"sex"', '"sbp", "ventilated", "admission"'
            ),
            4,
            "does not converge",
        ),
    ],
)
def test_mistakes(cli, text, code, message):
    found, _, err = cli("run", study=text)
    assert (found, message in err) == (code, True), err
    assert sorted(path.name for path in Path().iterdir()) == ["icu.csv", "study.toml"]


def test_check_exits_with_the_datas_code(cli):
    code, out, _ = cli("check", study=HEAD.replace('"sex"', '"NULLIF(sbp, 99)"'))
    assert code == 3 and "Error: `NULLIF(sbp, 99)` is missing" in out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_a_windows_editor(cli, encoding):
    Path("study.toml").write_text(f"# é\n{HEAD}", encoding, newline="\r\n")
    assert cli("check")[0] == 0


ODD = [
    "7",
    "-1.5",
    "true",
    '"?"',
    '""',
    "[]",
    "[[1]]",
    '[1, "a"]',
    "{}",
    "{ a = 1 }",
    "2020-01-01",
    "nan",
]
ODD += [
    "{ Cells = 3 }",
    "{ Known = [] }",
    "{ Uptake = {} }",
    "{ Means = 1 }",
    "{ Ridge = { alpha = 'a' } }",
]


def places():
    """Each key that a file can have, as a template for its value."""
    start = dict(line.split(" = ", 1) for line in HEAD.splitlines())

    def top(key, value="{0}"):
        return "".join(f"{name} = {own}\n" for name, own in (start | {key: value}).items())

    for key in list(signature(cfsql.Study).parameters):
        yield top(key) + EFFECT
    for key in list(signature(cfsql.Source).parameters)[1:]:
        yield top("data", f'{{{{ data = "icu.csv", {key} = {{0}} }}}}') + EFFECT
    for key in signature(cfsql.Event).parameters:
        own = {"time": '"age"', "status": '"died"', "horizon": "60"} | {key: "{0}"}
        yield (
            top("outcome", "{{ " + ", ".join(f"{k} = {v}" for k, v in own.items()) + " }}").replace(
                '"age", ', ""
            )
            + EFFECT
        )
    needed = {
        "predictors": '["age"]',
        "predictions": '"old_score"',
        "candidates": '{{ a = ["age"] }}',
        "under": "0",
    }
    for verb in (own for own in VERBS if own not in ("hazard_ratio", "ignorability")):
        keys = [
            key
            for key in signature(getattr(cfsql.Study, verb)).parameters
            if key not in ("self", "options")
        ]
        for key in keys + list(Options.__annotations__) * (verb == "mean"):
            usual = {
                name: needed[name]
                for name in keys
                if name in needed and (verb != "benchmark" or name == "under")
            }
            yield f"{HEAD}[{verb}]\n" + "".join(
                f"{name} = {own}\n" for name, own in (usual | {key: "{0}"}).items()
            )


@pytest.mark.slow
def test_no_value_gives_a_traceback(cli):
    faults = {}
    for template in places():
        for value in ODD:
            Path("study.toml").write_text(template.format(value))
            try:
                file = StudyFile.read(Path("study.toml"))
                with cfsql.Study(**file.arguments) as opened:
                    list(file.answers(opened, lambda text: None))
            except cfsql.Error:
                pass
            except Exception as error:
                (line,) = [own for own in template.splitlines() if "{0}" in own]
                faults.setdefault(line, []).append(f"{value}: {error!r}"[:90])
    assert not faults, "\n".join(
        f"{line}: {len(own)}, as {own[-1]}" for line, own in faults.items()
    )


def test_an_id_as_a_factor_is_refused(cli):
    pl.select(y=pl.int_range(300_000) % 2, id=pl.format("p{}", pl.int_range(300_000))).write_csv(
        "ids.csv"
    )
    code, _, err = cli("run", study='data = "ids.csv"\noutcome = "y"\ncovariates = ["id"]')
    assert code == 2 and "`id` has over 1,000 levels" in err
    with pytest.raises(cfsql.SpecificationError, match="1,001 terms, and the limit is 1,000"):
        cfsql.Study("ids.csv", covariates=[f"y * {at}" for at in range(1001)])


def test_the_manuals_commands_and_file(cli, undrawn):
    shutil.copytree(ROOT / "fixtures", "fixtures")
    for page in ("docs/command-line.md", "README.md"):
        lines = [line for block in blocks(ROOT / page, "sh") for line in block.splitlines()]
        commands = [shlex.split(line)[1:] for line in lines if line.startswith("cfsql ")]
        assert len(commands) == 3 and not any(cli(*own)[0] for own in commands)
        Path("study.toml").unlink()
    (text,) = blocks(ROOT / "docs/command-line.md", "toml")
    assert cli("run", study=text)[0] == 0 and Path("study-results/tables/by sex.csv").exists()


def test_the_installed_command(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "cfsql", "run"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("cfsql: Cannot read") and done.stderr.endswith("`cfsql init`.\n")


def test_the_stroke_trials_control_risk_does_not_transport(cli, public, undrawn):
    """Dead or dependent at six months, from outside the UK to within it."""
    roles = ["--outcome", "OCCODE IN (1, 2)", "--treatment", "RXASP", "--source", "COUNTRY <> 'UK'"]
    shutil.copy(public / "ist/ist.csv", ".")
    cli("init", "ist.csv", *roles, "--covariates", "AGE", "SEX", "RSBP", "RCONSC", "STYPE")
    known = 'data = { data = "ist.csv", where = "OCCODE BETWEEN 1 AND 4" }'
    assert (
        cli("run", study=Path("study.toml").read_text().replace('data = "ist.csv"', known))[0] == 0
    )
    assert (
        "The control risk under RXASP = N does not transport"
        in sections(Path("study-results/report.html"))["warnings"]
    )
    table = pl.read_csv("study-results/tables/benchmark.csv").filter(setting="difference")
    assert table["verdict"].to_list() == ["disagree", "disagree", "inconclusive"]
