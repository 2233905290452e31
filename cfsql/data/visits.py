"""Checks rows of visits, and finds their schedule."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from cfsql.builder import text as sql_text
from cfsql.builder.algebra import Tree
from cfsql.data.catalog import Catalog
from cfsql.data.expressions import as_text, fill, finite
from cfsql.data.history import History, columns_in
from cfsql.data.people import People, person_columns, selected, visit_column
from cfsql.data.samples import Input
from cfsql.data.stack import Roles
from cfsql.engines.base import NUMBERS
from cfsql.engines.rows import COUNT_IF
from cfsql.errors import DataError, SpecificationError, people

MOST_VISITS = 60


def widen(inputs: Sequence[Input], roles: Roles, terms: Iterable[str]) -> list[Input]:
    """The inputs with one row for each person. A target may have that already."""
    if roles.id is None or roles.visit is None:
        raise SpecificationError("`visit` needs an `id`, which says whose visit each row is.")
    long = [one for one in inputs if one.role != "target" or one.has(roles.visit) or not inputs[1:]]
    for one in long:
        one.require(roles.visit)
        one.require(roles.id)
    catalog = Catalog(long)
    compared = sorted({name for text in terms for name in columns_in(text, catalog.names)})
    designs = [text for one in long for text in one.design.values()]
    texts = [roles.id, roles.visit, roles.source, roles.split, roles.treatment]
    texts = [*texts, *roles.outcome_texts, *compared, *designs]
    catalog.open(text for text in texts if isinstance(text, str))
    catalog.number(roles.visit)
    history = History(*_schedule(long, roles), catalog.names, set(), (), roles.id, roles.visit)
    seen: set[str] = set()

    def compare(names: Collection[str]) -> None:
        new = sorted(set(names) - seen)
        if new or not seen:
            catalog.open(new)
            each = [_check_people(catalog, one, history, roles, new) for one in long]
            history.fixed.update(set(new).difference(*each))
            seen.update(new, [""])

    compare(compared)
    treating = {
        name
        for one in long
        if roles.treatment and one.has(roles.treatment)
        for name in one.names
        if one.has(name) and one.reads(name) & _telling(one, roles)
    }
    history = replace(history, treating=treating, compare=compare)
    return [People(one, history, roles.source) if one in long else one for one in inputs]


def _telling(one: Input, roles: Roles) -> set[str]:
    assert roles.treatment and roles.visit
    return one.reads(roles.treatment) - one.reads(roles.visit)


def _schedule(inputs: Sequence[Input], roles: Roles) -> tuple[list[float], int]:
    """The values of the visit, and how many of them there are up to the last with a treatment."""
    assert roles.visit and roles.id
    treated: dict[float, int] = {}
    for one in inputs:
        engine = one.table.engine
        columns = {"visit": finite(visit_column(one, roles.visit)), "person": _value(one, roles.id)}
        has_treatment = roles.treatment and one.has(roles.treatment)
        columns["a"] = _value(one, roles.treatment if has_treatment else roles.id)
        counts = ["COUNT(*)", "COUNT(person)", "COUNT(a)"]
        query = selected(one, columns).sql(engine.dialect)
        found = engine.query(sql_text.aggregate(query, counts, ["visit"], MOST_VISITS + 1))
        for text, rows in [
            (roles.visit, sum(rows for visit, rows, *_ in found if visit is None)),
            (roles.id, sum(rows - named for _, rows, named, _ in found)),
        ]:
            if rows and len(found) <= MOST_VISITS:
                raise DataError(f"`{text}` is missing in {rows:,} rows of {one.label}. Fill it in.")
        for visit, _, _, own in found:
            treated[visit] = treated.get(visit, 0) + own * bool(has_treatment)
    if len(treated) > MOST_VISITS:
        raise DataError(
            f"`{roles.visit}` has over {MOST_VISITS} values, which is the limit. Number the "
            "visits of one schedule that everyone shares, such as 0, 1, 2."
        )
    if not treated:
        raise DataError("There are 0 rows to analyse. Check the data, and any `where`.")
    visits = sorted(treated)
    return visits, max((at + 1 for at, visit in enumerate(visits) if treated[visit]), default=1)


def _value(one: Input, text: str | None) -> Tree:
    """In a type that has a least and a greatest value on every engine."""
    tree = one.written(text or "")
    kind, typed = one.kind(tree), one.typed(tree)
    return as_text(typed) if kind not in NUMBERS else typed if kind == "integer" else finite(typed)


def _check_people(
    catalog: Catalog, one: Input, history: History, roles: Roles, compared: Sequence[str]
) -> list[str]:
    """Refuse what is not a run of visits from the first. Gives the columns that change."""
    engine, keys = one.table.engine, person_columns(one, history, roles.source)
    lasting = [*one.design.values(), *[roles.split] * isinstance(roles.split, str)]
    texts = [text for text in dict.fromkeys([*compared, *lasting]) if one.has(text)]  # type: ignore[arg-type]
    columns = keys | {"visit": visit_column(one, history.visit)}
    columns |= {f"c{at}": _value(one, text) for at, text in enumerate(texts)}  # type: ignore[arg-type]
    place = sql_text.bucket("MAX(visit)", history.visits[:-1], engine.dialect)
    faults = ["COUNT(DISTINCT visit) < COUNT(*)", f"COUNT(*) <= {place}", "FALSE"]
    if roles.event and all(map(one.has, roles.outcome_texts)):
        status = roles.event.status_variable(catalog, catalog.written).trees[one]
        columns |= {"ended": fill("CASE WHEN :x > 0 THEN 1 ELSE 0 END", x=status)}
        columns |= {"lasted": _value(one, roles.event.time)}
        faults[2] = (
            "MIN(CASE WHEN ended = 1 THEN visit END) < MAX(visit) "
            "AND (MIN(ended) = 0 OR MIN(lasted) < MAX(lasted))"
        )
    # For each column: whether it has two values; a value beside a gap; and one at a later visit.
    is_later = f"visit > {sql_text.double(history.visits[0], engine.dialect)}"
    for own in (f"c{at}" for at in range(len(texts))):
        faults += [
            f"MIN({own}) <> MAX({own})",
            f"COUNT({own}) BETWEEN 1 AND COUNT(*) - 1",
            f"COUNT(CASE WHEN {is_later} THEN {own} END) > 0",
        ]
    each = [f"{fault} AS f{at}" for at, fault in enumerate(faults)]
    persons = sql_text.aggregate(selected(one, columns).sql(engine.dialect), each, list(keys))
    counts = [COUNT_IF.format(f"f{at}") for at in range(len(faults))]
    ((repeats, skips, outlasts, *found),) = engine.query(sql_text.aggregate(persons, counts))
    # A gap is a change too, unless the column is only ever on the first row.
    triples = zip(found[::3], found[1::3], found[2::3], strict=True)
    changes = [differs or (gaps if later else 0) for differs, gaps, later in triples]
    if repeats:
        raise DataError(
            f"`{history.visit}` is repeated for {people(repeats)} in {one.label}. Give one row "
            f"for each `{history.identifier}` and visit."
        )
    if skips:
        raise DataError(
            f"A `{history.visit}` is skipped by {people(skips)} in {one.label}. Everyone needs a "
            f"row from {history.label(0)} to their last. Add the rows, with the last values "
            "carried forward, or end their follow-up at the visit that they missed."
        )
    if outlasts:
        raise DataError(
            f"There are rows after the event for {people(outlasts)} in {one.label}. The outcome "
            "is read from a person's last row, so remove them."
        )
    for text, changed in zip(texts, changes, strict=True):
        if changed and text in lasting:
            raise DataError(
                f"`{text}` changes between the visits of {people(changed)} in {one.label}. It "
                "describes a person, so give each one value."
            )
    return [str(text) for text, changed in zip(texts, changes, strict=True) if changed]
