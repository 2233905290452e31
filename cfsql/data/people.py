"""Rows of visits, side by side: one row for each person, and a column for each visit."""

from collections.abc import Collection

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.literals import literal
from cfsql.data.expressions import as_double, column, fill
from cfsql.data.history import VISITS_MADE, History, at_last_visit
from cfsql.data.samples import Input
from cfsql.data.source import Source
from cfsql.data.tables import Table, describe
from cfsql.errors import SpecificationError

MOST_COLUMNS = 1_200  # PostgreSQL's tables have at most 1,600
_LAST = -1


def person_columns(rows: Input, history: History, source: str | None) -> dict[str, Tree]:
    """What tells people apart. The two samples of one table may number theirs alike."""
    texts = {"person": history.identifier} | ({"part": source} if source else {})
    return {name: rows.typed(rows.written(text)) for name, text in texts.items()}


def visit_column(rows: Input, text: str) -> Tree:
    return as_double(rows.typed(rows.written(text)), "number")


def selected(rows: Input, columns: dict[str, Tree], relation: Tree | None = None) -> exp.Select:
    query = exp.select(*(exp.alias_(tree, name) for name, tree in columns.items()))
    return query.from_(relation or rows.table.relation()).where(rows.where())


class Wide(Table):
    """At a visit that a person did not make, a column repeats their first, and is never used."""

    def __init__(self, rows: Input, history: History, source: str | None) -> None:
        self._rows, self._history, self._source = rows, history, source
        # The column and the visit that each name stands for.
        self.places = {name: (name, 0) for name in rows.names}
        for name in rows.names:
            self.places |= {history.name(name, at): (name, at) for at in range(len(history.visits))}
            self.places[at_last_visit(name)] = (name, _LAST)
        super().__init__(rows.table.engine, [*self.places, VISITS_MADE])
        self._opened: list[str] = []
        self._table = ""

    @property
    def origin(self) -> Table:
        return self._rows.table.origin

    def origin_names(self, names: Collection[str]) -> list[str]:
        rows, history = self._rows, self._history
        texts = [self.places[name][0] for name in names if name in self.places]
        texts += filter(None, [history.identifier, history.visit, self._source])
        read = rows.filter_reads().union(*map(rows.reads, texts))
        return [name for name in rows.table.names if name in read]

    def origin_name(self, name: str) -> str:
        tree = self._rows.written(self.places[name][0]) if name in self.places else None
        return tree.name if isinstance(tree, exp.Column) else ""

    def receive(self, names: Collection[str]) -> None:
        if self._table and set(names) <= set(self._opened):
            return
        self._rows.table.receive(self.origin_names(names))
        wanted = list(dict.fromkeys([VISITS_MADE, *self._opened, *names]))
        if len(wanted) > MOST_COLUMNS:
            raise SpecificationError(
                f"The columns that are read, times the visits, come to over {MOST_COLUMNS:,}, "
                "which is the limit. Use fewer covariates that change, or fewer visits."
            )
        engine, earlier = self.engine, self._table
        query = self._query(wanted, self._rows.table.relation())
        self._table, self._opened = engine.materialise("people", query.sql(engine.dialect)), wanted
        found = describe(engine, self.relation())
        self.kinds = {name: kind for name, (_, kind) in zip(wanted, found, strict=True)}
        if earlier and not engine.views_need_their_sources:
            engine.drop(earlier)

    def relation(self) -> Tree:
        return exp.table_(self._table)

    def script_relation(self, dialect: str) -> Tree | None:
        return self._query(self._opened, self._rows.script_relation(dialect)).subquery("people")

    def _query(self, names: list[str], relation: Tree) -> exp.Select:
        rows, history = self._rows, self._history
        bases = dict.fromkeys(self.places[name][0] for name in names if name in self.places)
        own = {name: f"c{at}" for at, name in enumerate(bases)}
        keys = person_columns(rows, history, self._source)
        columns = keys | {"visit": visit_column(rows, history.visit)}
        columns |= {alias: rows.typed(rows.written(name)) for name, alias in own.items()}
        aliases = [f"v{at}" for at in range(len(history.visits))]
        made = [exp.column("person", alias).is_(exp.null()).not_() for alias in aliases]

        def value(name: str) -> Tree:
            base, at = self.places.get(name, ("", _LAST))
            each = [
                exp.column(own[base], alias) if base else exp.convert(count)
                for count, alias in enumerate(aliases, start=1)
            ]
            later = range(len(each) - 1, 0, -1) if at == _LAST else [at] * bool(at)
            ifs = [exp.If(this=made[k].copy(), true=each[k]) for k in later]
            return exp.Case(ifs=ifs, default=each[0]) if ifs else each[0]

        first, *others = (
            exp.select("*")
            .from_("cfsql_visits")
            .where(fill("visit = :x", x=literal(visit)))
            .subquery(alias)
            for visit, alias in zip(history.visits, aliases, strict=True)
        )
        query = exp.select(*(value(n).as_(column(self.physical[n]).this) for n in names))
        query = query.from_(first).with_("cfsql_visits", selected(rows, columns, relation))
        for other in others:
            same = [exp.column(key, other.alias).eq(exp.column(key, first.alias)) for key in keys]
            query = query.join(other, on=exp.and_(*same), join_type="left", copy=False)
        return query


class People(Input):
    """An input of visits. Its `where` and `columns` apply to each visit's row."""

    table: Wide

    def __init__(self, rows: Input, history: History, source: str | None) -> None:
        super().__init__(rows.role, Source(None), Wide(rows, history, source), rows.samples)
        self.rows, self.history, self.design = rows, history, rows.design

    def reads(self, text: str) -> set[str]:
        """At the first visit, the table's columns beneath any that are computed."""
        own = super().reads(text)
        first = own & set(self.rows.names)
        return (own - first).union(*map(self.rows.reads, first))
