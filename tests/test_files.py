"""Workbooks, the files of Stata, SAS and SPSS, and patterns of files."""

import gzip
import sys

import openpyxl
import polars as pl
import pyreadstat
import pytest

import cfsql
from tests.helpers import assert_same, simulate

DATA = simulate().select("s", "x1", "x2", "a", "y", "ward", grade=1 + pl.col("site") % 3)
ROLES = {"outcome": "y", "treatment": "a", "covariates": ["x1", "x2", "ward"]}
LABELS = {"a": {0: "Placebo", 1: "Drug"}, "grade": {1: "low", 2: "middle", 3: "high"}}
WRITERS = {
    ".dta": pyreadstat.write_dta,
    ".sav": pyreadstat.write_sav,
    ".xpt": pyreadstat.write_xport,
}


def write(path, data=DATA, **options):
    WRITERS[path.suffix](data, path, **options)
    return path


def workbook(path, sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def effect(data, **options):
    return cfsql.Study(data, **ROLES | options).effect(1)


@pytest.mark.local
@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format(study, tmp_path, suffix):
    assert_same(study(write(tmp_path / f"data{suffix}"), **ROLES).effect(1), effect(DATA))


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_value_labels(tmp_path, suffix):
    path = write(tmp_path / f"data{suffix}", variable_value_labels=LABELS)
    opened = cfsql.Study(path, **ROLES | {"covariates": ["x1", "grade"]})
    wanted = cfsql.Study(DATA, **ROLES | {"covariates": ["x1", "factor(grade)"]})
    for arm in ("Drug", 1):
        result = opened.effect(arm, population="treated")
        assert_same(result, wanted.effect(1, population="treated"))
        assert result.to_polars()["under"][:2].to_list() == ["Drug", "Placebo"]
    assert set(opened.mean(1, by="grade").to_polars()["grade"]) == {"low", "middle", "high"}
    for by in ("grade = 'high'", "grade > 2", "CASE grade WHEN 'high' THEN 1 ELSE 0 END"):
        assert_same(opened.mean(1, by=by), wanted.mean(1, by="grade = 3"))
    model = opened.fit(["grade"], 0)
    assert model.predict(path) == pytest.approx(wanted.fit(["factor(grade)"], 0).predict(DATA))
    assert "'middle'" in model.to_sql() and model.risk_table().to_polars().height == 3
    with pytest.raises(cfsql.Error, match=r"no label 'hihg'. Did you mean 'high'"):
        opened.mean(1, by="grade = 'hihg'")


def test_labels_meet_codes_text_and_other_codings(tmp_path):
    roles = ROLES | {"covariates": ["x1", "grade"]}
    wanted = effect(DATA, source="s", covariates=["x1", "factor(grade)"])
    trial = write(tmp_path / "trial.dta", DATA.filter(s=1), variable_value_labels=LABELS)
    target = DATA.filter(s=0).select("x1", "grade")
    turned = {"grade": {4 - code: label for code, label in LABELS["grade"].items()}}
    for other in [
        target,
        target.with_columns(pl.col("grade").replace_strict(LABELS["grade"])),
        write(
            tmp_path / "t.sav",
            target.with_columns(grade=4 - pl.col("grade")),
            variable_value_labels=turned,
        ),
    ]:
        assert_same(cfsql.Study(trial=trial, target=other, **roles).effect(1), wanted)


def test_labelled_outcomes(tmp_path):
    data = DATA.with_columns(y=2 - pl.col("y"), z=pl.when(grade=1).then(9).otherwise("y"))
    labels = {"y": {1: "Yes", 2: "No"}, "z": {0: "alive", 1: "dead", 9: "unknown"}}
    path = write(tmp_path / "data.sav", data, variable_value_labels=labels)
    assert_same(effect(path), effect(DATA))
    with pytest.raises(cfsql.DataError, match=r"`z` has the labels 'alive', 'dead', 'unknown'"):
        effect(path, outcome="z")


def test_codes_that_differ_between_samples_are_not_numbers(tmp_path):
    samples = {}
    for role, s, labels in [
        ("trial", 1, ["Dead", "Alive"]),
        ("observational", 0, ["Alive", "Dead"]),
    ]:
        data = DATA.filter(s=s).with_columns(y=(pl.col("y") - s).abs())
        samples[role] = write(
            tmp_path / f"{role}.dta", data, variable_value_labels={"y": dict(enumerate(labels))}
        )
    for outcome in ("y", "y = 1"):
        with pytest.raises(cfsql.DataError, match="has another code in the observational sample"):
            effect(None, **samples, outcome=outcome)
    assert_same(effect(None, **samples, outcome="y = 'Dead'"), effect(DATA, source="s"))


def test_partly_labelled_columns_and_numbers_as_text(tmp_path):
    data = DATA.with_columns(
        score=pl.int_range(pl.len()) % 12 - 1, age=(pl.col("x1") * 9).round().cast(str)
    )
    labels = {"score": {-1: "Refused"}, "grade": {1: "low", 2: "middle"}}
    path = write(tmp_path / "data.sav", data, variable_value_labels=labels)
    assert_same(effect(path, covariates=["grade"]), effect(data, covariates=["factor(grade)"]))
    for term, message in [("score", "labelled 'Refused'"), ("age", "holds numbers, but as text")]:
        with pytest.raises(cfsql.DataError, match=message):
            effect(path, covariates=[term])


def test_missing_codes(tmp_path):
    lacks = pl.int_range(pl.len()) < 7
    coded = DATA.with_columns(x1=pl.when(lacks).then(999).otherwise("x1"))
    stata = DATA.to_pandas().astype({"x1": object})
    stata.loc[:6, "x1"] = "a"
    wanted = effect(DATA[7:])
    for path in [
        write(tmp_path / "spss.sav", coded, missing_ranges={"x1": [999]}),
        write(tmp_path / "stata.dta", stata, missing_user_values={"x1": ["a"]}),
        write(tmp_path / "text.dta", DATA.with_columns(ward=pl.when(~lacks).then("ward"))),
    ]:
        with pytest.raises(cfsql.DataError, match=r"is missing.* in 7 observational rows"):
            effect(path)
        assert_same(effect(path, missing="drop"), wanted)
    path = write(tmp_path / "labelled.sav", coded, variable_value_labels={"x1": {999: "Refused"}})
    with pytest.raises(cfsql.DataError, match=r"the code 999, which is labelled 'Refused'"):
        effect(path)
    mended = cfsql.Source(path, columns={"x1": "NULLIF(x1, 999)"})
    assert_same(effect(mended, missing="drop"), wanted)


def test_workbooks(tmp_path):
    rows = [[None, *row] for row in (DATA.columns, *DATA.rows())]
    titled = [["An extract"], [], *rows[:9], [], *rows[9:]]
    assert_same(effect(workbook(tmp_path / "one.xlsx", {"Data": titled})), effect(DATA))
    path = workbook(tmp_path / "two.xlsx", {"Notes": [["Read me"]], "Data": rows})
    assert_same(effect(cfsql.Source(path, sheet="Data")), effect(DATA))
    bounded = [*rows[:400], [None, 1, "<5", *rows[400][3:]], *rows[401:]]
    totalled = [*rows, [None, "Total", 1.5, 2.5, 1, 1, "medical", 2]]
    for data, message in [
        (path, "has the sheets 'Notes', 'Data'"),
        (cfsql.Source(path, sheet="data "), "Did you mean 'Data'"),
        (workbook(tmp_path / "late.xlsx", {"A": bounded}), "'<5', on row 401 of late.xlsx"),
        (workbook(tmp_path / "sum.xlsx", {"A": totalled}), "footer.* row 602 of sum.xlsx"),
        (cfsql.Source(DATA, sheet="Data"), "for workbooks only"),
    ]:
        with pytest.raises(cfsql.Error, match=message):
            effect(data)


@pytest.mark.parametrize(
    "suffix", [".xlsx", ".xls", ".dta", ".sav", ".sas7bdat", ".xpt", ".csv.gz"]
)
def test_a_damaged_file_is_named(tmp_path, suffix):
    (path := tmp_path / f"broken{suffix}").write_bytes(b"a,b\n1,2\n" * 20)
    with pytest.raises(cfsql.DataError, match=f"broken{suffix} cannot be read"):
        effect(path)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "data.dta")
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(cfsql.SpecificationError, match=r"`files` extra"):
        effect(path)


def test_patterns(tmp_path):
    """The parts differ in their order of columns, their form, and their types."""
    data = DATA.with_columns(
        x2=pl.when(pl.int_range(pl.len()) < 200).then(pl.col("x2").round()).otherwise("x2")
    )
    first, second = data[:200].cast({"x2": int}), data[200:].select(data.columns[::-1])
    for name, part, separator in [("1", first, ","), ("2", second, ";")]:
        part.write_parquet(tmp_path / f"{name}.parquet")
        write(tmp_path / f"{name}.dta", part)
        (tmp_path / f"{name}.csv.gz").write_bytes(
            gzip.compress(part.write_csv(separator=separator).encode())
        )
    for suffix in ("parquet", "dta", "csv.gz"):
        assert_same(effect(f"{tmp_path}/*.{suffix}"), effect(data))
    second.drop("ward").write_parquet(tmp_path / "3.parquet")
    with pytest.raises(
        cfsql.DataError, match=r"1.parquet and 3.parquet differ in the columns 'ward'"
    ):
        effect(f"{tmp_path}/*.parquet")
    with pytest.raises(cfsql.DataError, match=r"There is no file"):
        effect(f"{tmp_path}/*.csv")


@pytest.mark.parametrize(
    "term",
    [
        "length(pg_read_file('notes.txt'))",
        "x1 * lo_export(1, 'notes.txt')",
        "x1 > length(reflect('java.lang.String', 'valueOf', 1))",
        "x1 > length(current_setting('temp_directory'))",
        "x1 > nextval('counter')",
        "x1 > length(read_text('notes.txt'))",
        "read_csv('notes.txt') = x1",
        "elsewhere.abs(x1)",
        "x1 IN (SELECT 1 FROM 'notes.csv')",
        "x1 IN notes",
        "x1; COPY (SELECT 1) TO 'notes.csv'",
    ],
)
def test_a_term_only_computes(term):
    for options in ({"covariates": [term]}, {"outcome": term}, {"weights": term}):
        with pytest.raises(
            cfsql.SpecificationError, match=r"can only call|no subquery|IN takes|neither"
        ):
            cfsql.Study(DATA, **ROLES | options)
    with pytest.raises(
        cfsql.SpecificationError, match=r"can only call|no subquery|IN takes|neither"
    ):
        cfsql.Study(cfsql.Source(DATA, where=term), **ROLES)
