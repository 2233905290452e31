"""Types the columns of text files, once, from every row of every sample."""

from collections import Counter
from collections.abc import Collection, Mapping

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data.arms import yes_or_no
from cfsql.data.delimited import Delimited
from cfsql.data.expressions import column, fill
from cfsql.data.tables import Table
from cfsql.engines.base import Kind
from cfsql.errors import count

_NUMBER = "TRY_CAST(REPLACE(:x, ',', '.') AS DOUBLE)"
# The first form that a value has. 1,234 may be a thousand or a decimal, so it is a form apart.
_FORM = f"""CASE
    WHEN :x IS NULL THEN 0
    WHEN {_NUMBER} IS NULL THEN CASE
        WHEN LOWER(:x) IN ('true', 'false') THEN 1
        WHEN LOWER(:x) IN ('yes', 'y', 'no', 'n') THEN 9 ELSE 2 END
    WHEN :x LIKE '%.%' THEN CASE
        WHEN :x LIKE '%.___' AND REGEXP_LIKE(:x, '^[-+]?[1-9][0-9]?[0-9]?[.]') THEN 10 ELSE 3 END
    WHEN :x LIKE '%,%' THEN
        CASE WHEN REGEXP_LIKE(:x, '^[-+]?[1-9][0-9]?[0-9]?,[0-9][0-9][0-9]$') THEN 4 ELSE 5 END
    WHEN NOT REGEXP_LIKE(:x, '^[-+]?[0-9]+$') THEN 6
    WHEN :x LIKE '0_%' OR LENGTH(:x) > 18 THEN 7
    ELSE 8 END"""
_FORMS = ("missing", "boolean", "word", "point", "thousand", "comma", "exponent", "code", "whole")
# These are also counted apart: the words yes and no, and points that may mark thousands.
_KINDS_OF = {9: ("word", "answer"), 10: ("point", "grouped")}
_ANSWER = "CASE WHEN LOWER(:x) LIKE 'y%' THEN :a WHEN :x IS NOT NULL THEN :b END"
_CASTS: dict[Kind, str] = {
    "boolean": "LOWER(:x) = 'true'",
    "integer": "CAST(:x AS BIGINT)",
    "number": "CAST(REPLACE(:x, ',', '.') AS DOUBLE)",
    "text": ":x",
}


def settle(opened: Mapping[Table, Collection[str]]) -> dict[str, str]:
    """Type the newly opened columns. Gives a note for each column of digits kept as text."""
    columns: dict[str, list[tuple[Delimited, str, Counter[str]]]] = {}
    for table, names in opened.items():
        if isinstance(table, Delimited):
            for name, forms in _census(table, [n for n in names if n not in table.typed]).items():
                columns.setdefault(name.casefold(), []).append((table, name, forms))
    texts = {n.casefold() for table in opened for n, kind in table.kinds.items() if kind == "text"}
    notes = {}
    for folded, copies in columns.items():
        # Columns of one file that differ in letter case alone are different columns.
        pooled = len({table for table, _, _ in copies}) == len(copies)
        together = sum((forms for _, _, forms in copies), Counter[str]())
        for table, name, forms in copies:
            kind = "text" if pooled and folded in texts else _kind(together if pooled else forms)
            doubt = _doubt(table, name, forms, together if pooled else forms)
            if doubt:
                kind, table.doubts[name] = "text", doubt
            elif kind == "text" and forms["code"] and not forms["word"]:
                notes[name] = (
                    f"`{name}` has leading zeros or over 18 digits, so it is read as text."
                )
            table.kinds[name] = kind
            table.typed[name] = fill(_CASTS[kind], x=column(table.physical[name]))
        for some in [copies] if pooled else [[own] for own in copies]:
            if all(forms["answer"] == _size(forms) for _, _, forms in some) and together["answer"]:
                _spell_alike([(table, name) for table, name, _ in some])
    return notes


def _spell_alike(columns: list[tuple[Delimited, str]]) -> None:
    """Give yes and no their commonest spellings."""
    spellings = Counter[str]()
    for table, name in columns:
        text = column(table.physical[name])
        query = _select(table, text, exp.Count(this=text)).group_by(text).sql("duckdb")
        spellings += Counter(dict(table.engine.query(query)))
    ranked = sorted(spellings, key=lambda own: (spellings[own], own))
    answers = {bool(yes_or_no(own)): own for own in ranked}
    said = {word: exp.convert(answers.get(word == "yes", word)) for word in ("yes", "no")}
    for table, name in columns:
        table.answers[name] = answers
        if len(spellings) > len(answers):
            table.typed[name] = fill(
                _ANSWER, x=column(table.physical[name]), a=said["yes"], b=said["no"]
            )


def _size(forms: Counter[str]) -> int:
    return sum(rows for form, rows in forms.items() if form in _FORMS)


def _forms(counts: dict[int, int]) -> Counter[str]:
    found = Counter[str]()
    for form, rows in counts.items():
        for name in _KINDS_OF.get(form) or [_FORMS[form]] * bool(form):
            found[name] += rows
    return found


def _select(table: Delimited, *columns: Tree) -> exp.Select:
    return exp.select(*columns).from_(table.as_text())


def _census(table: Delimited, names: list[str]) -> dict[str, Counter[str]]:
    if not names:
        return {}
    forms = [fill(_FORM, x=column(table.physical[name])) for name in names]
    counts = exp.select(*[exp.Anonymous(this="histogram", expressions=[own]) for own in forms])
    each = [table.engine.query(counts.from_(own).sql("duckdb"))[0] for own in table.staged]
    for name, found in zip(names, zip(*each, strict=True), strict=True):
        table.forms[name] = [_forms(own or {}) for own in found]
    return {name: sum(table.forms[name], Counter[str]()) for name in names}


def _kind(forms: Counter[str]) -> Kind:
    if set(forms) == {"boolean"}:
        return "boolean"
    if forms["word"] or forms["boolean"]:
        return "text"
    if set(forms) <= {"whole", "code"} and forms:
        return "text" if forms["code"] else "integer"
    return "number"


def _doubt(table: Delimited, name: str, own: Counter[str], together: Counter[str]) -> str | None:
    """Why the column cannot be taken for a number or a factor without being told."""
    text, words = column(table.physical[name]), together["word"] + together["boolean"]

    def example(condition: str) -> str:
        query = _select(table, text).where(fill(condition, x=text)).limit(1)
        ((value,),) = table.engine.query(query.sql("duckdb"))
        return f"{value[:20]!r}, on {table.place(name, value) or table.files[0].name}"

    if own["word"] + own["boolean"] and words < _size(together) / 2:
        return (
            f"`{name}` holds numbers, but {count(own['word'] + own['boolean'], 'row')} of text "
            f"such as {example(f':x IS NOT NULL AND {_NUMBER} IS NULL')}. Mend those, convert them "
            f"with `Source(columns=)`, or use `factor({name})` if the values are codes."
        )
    for file, forms in zip(table.files, table.forms[name], strict=True):
        commas = forms["comma"] + forms["thousand"]
        mark = "," if commas and (forms["point"] or not forms["comma"]) else None
        # A file has semicolons because its decimals have commas.
        if not mark and file.layout.delimiter == ";" and 0 < forms["grouped"] == forms["point"]:
            mark = "."
        if mark and not words:
            found = example(f":x LIKE '%{mark}%'")
            return (
                f"`{name}` has numbers in {file.name} whose {mark!r} may mark either decimals or "
                f"thousands, such as {found}. Save the file without "
                "separators of thousands, or convert the column with `Source(columns=)`."
            )
    return None
