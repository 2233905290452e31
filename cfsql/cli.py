"""The command line. Results go to standard output, and progress to standard error."""

import argparse
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from io import TextIOWrapper
from pathlib import Path

from cfsql import demo
from cfsql.analyses import macros
from cfsql.command import outputs
from cfsql.command.study_file import SAMPLES, StudyFile
from cfsql.command.template import template
from cfsql.data.files import WORKBOOKS
from cfsql.data.source import Source
from cfsql.errors import (
    AnalysisWarning,
    ConvergenceError,
    DataError,
    EngineError,
    Error,
    OutputError,
    SpecificationError,
)
from cfsql.report.masking import MIN_COUNT
from cfsql.results import DIALECTS
from cfsql.saving import write_whole
from cfsql.study import Study
from cfsql.version import __version__

# Python itself exits with 1 at a fault of cfsql's own, and argparse with 2.
EXIT_CODES = {
    SpecificationError: 2,
    DataError: 3,
    ConvergenceError: 4,
    EngineError: 5,
    OutputError: 6,
}
_ROLES = ("outcome", "treatment", "source", "covariates")


def _say(text: str) -> None:
    print(f"cfsql: {text}", file=sys.stderr, flush=True)


def in_toml(text: str) -> str:
    """Advice that is written for Python, as a study file would have it."""
    text = re.sub(r"`(?:cfsql\.)?Source\((?:path, )?(\w+=[^`]*)\)`", r"the sample's `\1`", text)
    text = re.sub(r"`(\w+)=`", r"`\1`", text)
    return re.sub(
        r"`(\w+)=(True`|False`)?", lambda own: f"`{own[1]} = {(own[2] or '').lower()}", text
    )


def _demo(given: argparse.Namespace) -> None:
    for section in demo.sections(given.out):
        print(section, flush=True)
    _say(f"wrote {given.out}")


def _init(given: argparse.Namespace) -> None:
    if os.path.lexists(given.out):
        raise OutputError(f"{str(given.out)!r} exists. Remove it, or name another with --out.")
    named = {role: name for role in SAMPLES if (name := getattr(given, role))}
    if not named:
        raise SpecificationError(
            "Name the data, as in `cfsql init trial.csv`. See `cfsql init --help`."
        )
    books = [role for role, name in named.items() if name.lower().endswith(WORKBOOKS)] or named
    samples = {
        role: Source(name, sheet=given.sheet if role in books else None)
        for role, name in named.items()
    }
    roles = {role: getattr(given, role) for role in _ROLES}
    write_whole(given.out, template(samples, given.con, roles, given.out.parent))
    _say(f"wrote {given.out}. Edit it, and then run `cfsql check {given.out}`.")


def _check(given: argparse.Namespace) -> None:
    file = StudyFile.read(given.study)
    with Study(**file.arguments) as study:
        found = study.check(**file.settings["check"])
    print(in_toml(str(found)))
    if not found.ok:
        raise DataError("The data have errors, which would stop a run.")


def _run(given: argparse.Namespace) -> None:
    file = StudyFile.read(given.study)
    folder = given.out or given.study.with_name(f"{given.study.stem}-results")
    with outputs.replacing(folder) as new, Study(**file.arguments) as study:
        names = {}
        for ask, answer in file.answers(study, _say):
            print(f"[{ask.name}]\n{answer}\n", flush=True)
            names[id(answer)] = ask.name
        _say("report")
        found = study._findings(file.settings["report"].get("min_count", MIN_COUNT))
        for own in (own for own in found.estimates if id(own.answer) not in names):
            print(f"[{own.verb}]\n{own.answer}\n", flush=True)
        outputs.write(new, file, found, names, outputs.fingerprints(file, found))
        for ask, answer in file.answers(study, _say, publishes=True):
            print(f"[{ask.name}]\n{answer}\n", flush=True)
    has = ", which has warnings" * bool(found.warnings)
    _say(f"wrote {folder / outputs.REPORT}{has}")


def _sql(given: argparse.Namespace) -> None:
    file = StudyFile.read(given.study)
    if all(ask.verb == "publish" for ask in file.questions):
        raise SpecificationError(
            f"{given.study.name} asks nothing. Add a question, such as [[effect]]."
        )
    with Study(**file.arguments) as study:
        for ask, answer in file.answers(study, _say):
            for warning in answer.warnings:
                _say(f"warning: {warning}")
            try:
                print(f"-- {ask.name}\n{outputs.sql_of(answer, given.dialect)}")
            except SpecificationError as error:
                print(f"-- {ask.name}: {error}\n")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="cfsql",
        description="What would happen under this treatment, in our population?",
        epilog="Exit codes: 2 for the command or the study file, 3 for the data, 4 for a model "
        "with no fit, 5 for the database, and 6 for an output that cannot be written.",
    )
    parser.add_argument("--version", action="version", version=f"cfsql {__version__}")
    commands, each = parser.add_subparsers(required=True, metavar="command"), {}
    for name, run, words in [
        ("init", _init, "write a commented study file from the data"),
        ("check", _check, "list every problem in a study's data"),
        ("run", _run, "answer a study's questions, and write its report, tables, figures and SQL"),
        ("sql", _sql, "print the statements that compute a study's estimates"),
        ("demo", _demo, "analyse a simulated ICU trial and registry, and write its report"),
        ("macros", lambda _: print(macros.script()), "print the DuckDB table macros"),
    ]:
        each[name] = commands.add_parser(name, help=words, description=words)
        each[name].set_defaults(run=run)
    for name in ("check", "run", "sql"):
        each[name].add_argument("study", nargs="?", type=Path, default="study.toml")
    each["run"].add_argument("--out", type=Path, help="a folder; by default, study-results")
    each["sql"].add_argument("--dialect", choices=DIALECTS, default="duckdb")
    each["demo"].add_argument("--out", type=Path, default="cfsql-demo.html")
    init = each["init"]
    init.add_argument("data", nargs="?", help="one file, pattern or table with all the rows")
    for role in SAMPLES[1:]:
        init.add_argument(f"--{role}", metavar="DATA", help=f"or else the {role} sample alone")
    init.add_argument("--con", help="a postgresql:// URI or a DuckDB file, for tables")
    init.add_argument("--sheet", help="of a workbook that has several")
    init.add_argument("--outcome", metavar="COLUMN")
    init.add_argument("--treatment", metavar="COLUMN")
    init.add_argument("--source", metavar="CONDITION", help="marks the trial's rows in one table")
    init.add_argument("--covariates", metavar="TERM", nargs="+")
    init.add_argument("--out", type=Path, default="study.toml")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    if isinstance(sys.stdout, TextIOWrapper):  # a console may lack some letters
        sys.stdout.reconfigure(errors="backslashreplace")
    # As for Ctrl-C, so that temporary tables and files are removed.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AnalysisWarning)  # each result prints its own
            given.run(given)
    except Error as error:
        _say(in_toml(str(error)))
        return next((code for kind, code in EXIT_CODES.items() if isinstance(error, kind)), 1)
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0
