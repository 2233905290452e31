"""A text file as people save it gives the clean result, or a message that names the cause."""

import gzip
import re
from pathlib import Path

import polars as pl
import pytest

import cfsql
from tests.helpers import ROLES, assert_same, one, simulate

CLEAN = (Path(__file__).parent.parent / "fixtures/icu.csv").read_text()
ICU = {
    "outcome": "died",
    "treatment": "catheter",
    "covariates": ["age", "sex", "ventilated", "old_score"],
}


def numbered(text):
    return "".join(f"p{at},{line}" for at, line in enumerate(text.splitlines(keepends=True)))


FORMS = {
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "padded cells": lambda text: text.replace(",", " , "),
    "title": lambda text: "ICU extract,,,\n\n" + text,
    "blank rows": lambda text: text.replace("\n", "\n\n", 5) + "," * 9 + "\n",
    "upper-case header": lambda text: text.partition("\n")[0].upper() + text[text.index("\n") :],
    "mixed line endings": lambda text: text.replace("\n", "\r\n", 50),
    "a line of spaces": lambda text: text.replace("\n", "\n  \n", 3),
    "two forms of a letter": lambda text: text.replace("female", "fe\u0301male", 9).replace(
        "female", "f\xe9male"
    ),
    "a note of two lines": lambda text: numbered(text).replace("p10,", '"a note, of\ntwo lines",'),
    "semicolons": lambda text: text.replace(",", ";"),
    "yes and no": lambda text: (
        text.replace("true", "YES", 9).replace("true", "Yes").replace("false", "no")
    ),
    "unnamed row names": lambda text: re.sub(r"\n(?=.)", '\n"7",', text),
    "trailing commas": lambda text: re.sub(r"(?<=\d)\n", ",\n", text),
    "row names": lambda text: '"",' + re.sub(r"\n(?=.)", '\n"7",', text),
}
DOUBTS = {
    "a bound": (
        lambda text: re.sub(r"\n[\d.]+", "\n<20", text, count=1),
        "`age` holds numbers.*'<20', on line 2 of icu.csv",
    ),
    "letter case": (
        lambda text: text.replace("female", "Female", 1),
        r"'Female' \(line \d+ of icu.csv\) and 'female' \(line",
    ),
    "ragged row": (lambda text: text.replace("female", "female,", 1), r"Line \d+ of icu.csv"),
    "footer": (lambda text: text + "Total: 900\n", r"Line \d+ of icu.csv"),
    "NA": (lambda text: re.sub(r"\n[\d.]+", "\nNA", text, count=2), "`age` is missing.* 2 "),
    "padded footer": (lambda text: text + "Source: registry" + "," * 9, "footer.* line 982 of"),
    "totals": (
        lambda text: re.sub(r"(?m)^(?=.)", "p,", text) + "Total,61,male,medical,9,true,1,0,0,1,1",
        "footer.* line 982 of",
    ),
    "units": (lambda text: re.sub(r"\n([\d.]+)", r"\n\1 y", text), "`age` holds numbers.* y'"),
    "thousands": (
        lambda text: re.sub(r"\n[\d.]+", '\n"1,234"', text, count=1),
        "'1,234', on line 2",
    ),
    "sums under ids": (
        lambda text: (
            numbered(text)
            + "Gesamt,61,male,medical,9,true,1,0,0,1,1\nN5,9,male,medical,9,true,1,0,0,1,1"
        ),
        "footer.* line 982 of",
    ),
    "stray quotes": (
        lambda text: numbered(text).replace("p10,", '"p10,').replace("p50,", 'p50",'),
        "stray quote joins several rows",
    ),
    "points of thousands": (
        lambda text: re.sub(r"\n(\d+)\.0", r"\n1.0\1", text).replace(",", ";"),
        "'.' may mark either decimals or thousands, such as '1.038', on line 2",
    ),
    "mostly words": (
        lambda text: re.sub(r"\n[\d.]+", "\n<LOD", text, count=700),
        r"`age` holds numbers, but as text, such as '<LOD' \(line 2 of",
    ),
    "no table": (lambda text: "", "holds no table"),
    "no rows": (lambda text: text.partition("\n")[0], "0 rows"),
}


@pytest.fixture
def analyse(tmp_path):
    def run(text, saved_as="utf-8", name="icu.csv", **source):
        content = text.encode(saved_as)
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
        return cfsql.Study(cfsql.Source(tmp_path / name, **source), **ICU).effect(1)

    return run


@pytest.mark.parametrize("form", FORMS)
def test_forms(analyse, form):
    assert_same(analyse(FORMS[form](CLEAN)), analyse(CLEAN))


@pytest.mark.parametrize("doubt", DOUBTS)
def test_doubts(analyse, doubt):
    change, message = DOUBTS[doubt]
    with pytest.raises(cfsql.Error, match=message):
        analyse(change(CLEAN))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encodings(analyse, encoding):
    text = CLEAN.replace("female", "féminin")
    wanted = analyse(text, where="sex = 'féminin'", name="icu.csv.gz")
    for named in (None, encoding):
        assert_same(analyse(text, encoding, where="sex = 'féminin'", encoding=named), wanted)
    with pytest.raises(cfsql.Error, match="Name its encoding"):
        analyse(text, encoding, encoding="utf-8")


def test_yes_and_no_are_spelled_alike_across_samples(tmp_path):
    data = simulate().with_columns(smokes=pl.col("sex") == "M")
    for sample, words in [(1, ["No", "Yes"]), (0, ["N", "y"])]:
        spelled = pl.col("a", "y", "smokes").cast(int).replace_strict(dict(enumerate(words)))
        data.filter(s=sample).with_columns(spelled).write_csv(tmp_path / f"{sample}.csv")
    roles = ROLES | {"covariates": ["x1", "smokes"]}
    wanted = cfsql.Study(data, source="s", **roles).effect(1, by="smokes", population="treated")
    opened = cfsql.Study(trial=tmp_path / "1.csv", target=tmp_path / "0.csv", **roles)
    for arm in ("YES", 1):
        assert_same(opened.effect(arm, by="smokes = 'yEs'", population="treated"), wanted)


def test_a_slip_in_the_treatment_is_no_third_arm(tmp_path):
    arms = (
        pl.when(a=0)
        .then(pl.lit("none"))
        .when(site=1)
        .then(pl.lit("Drug"))
        .otherwise(pl.lit("drug"))
    )
    simulate().with_columns(a=arms).write_csv(tmp_path / "slip.csv")
    with pytest.raises(cfsql.DataError, match="`a` has both 'Drug'"):
        cfsql.Study(tmp_path / "slip.csv", **ROLES).effect("drug", "none")


def test_types_come_from_all_rows(tmp_path):
    (path := tmp_path / "late.csv").write_text("y,sex\n" + "0,F\n3,F\n" * 20_000 + "0.4,F\n")
    row = one(cfsql.Study(path, outcome="y").mean(by="sex"))
    assert (row["sex"], row["estimate"]) == ("F", pytest.approx(60_000.4 / 40_001, rel=1e-12))


def test_types_are_settled_across_samples(study, tmp_path):
    data = simulate().with_columns(
        region=pl.col("ward").replace({"cardiac": "02", "medical": "12", "surgical": "14"})
    )
    samples = {"trial": data.filter(s=1), "target": data.filter(pl.col("region") != "02", s=0)}
    for role, sample in samples.items():
        sample.write_csv(tmp_path / f"{role}.csv")
    roles = ROLES | {"covariates": ["x1", "region"]}
    result = study(**{role: tmp_path / f"{role}.csv" for role in samples}, **roles).effect(1)
    assert_same(result, study(**samples, **roles).effect(1))
    assert "`region` has leading zeros" in result.notes[0]
