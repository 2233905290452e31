"""The stack: one snapshot of the columns that a study needs, under plain names."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from sqlglot import exp

from cfsql.builder import text as sql_text
from cfsql.builder.algebra import Tree
from cfsql.data import expressions, snapshot, split
from cfsql.data.catalog import Catalog
from cfsql.data.events import Event
from cfsql.data.expressions import fill, finite
from cfsql.data.history import VISITS_MADE, at_last_visit, written
from cfsql.data.samples import OBSERVATIONAL, SEPARATE_TARGET, TRIAL, Input
from cfsql.data.variables import UNKNOWN, Factor, Variable
from cfsql.engines.base import Engine
from cfsql.errors import DataError, SpecificationError, count

MOST_LEVELS = 1_000
DESIGN_COLUMNS = {
    "weights": "w",
    "frequency": "f",
    "fpc": "fpc",
    "strata": "stratum",
    "cluster": "cluster_id",
}
# Which rows of a split a question sees. None is all of them.
Side = Literal["training", "test"] | None
CHANGED = "The data have changed since this study first read them. Open a new study."


@dataclass(frozen=True)
class Roles:
    """The columns that have a part to play in every question."""

    outcome: str | None
    treatment: str | None
    covariates: tuple[str, ...]
    source: str | None
    split: str | float | None
    id: str | None
    seed: int
    # The outcome is then its status.
    event: Event | None = None
    visit: str | None = None
    missing_outcome: str | None = None

    @property
    def outcome_texts(self) -> list[str]:
        if self.outcome is None:
            return []
        return self.event.texts if self.event else [self.outcome]


class Stack:
    """Takes the snapshot at the first question, and again when a later one needs more columns."""

    def __init__(self, engine: Engine, catalog: Catalog, roles: Roles) -> None:
        self.engine = engine
        self.catalog = catalog
        self.roles = roles
        self.inputs = catalog.inputs
        self.history = next(filter(None, (one.history for one in self.inputs)), None)
        self.table = ""
        self.notes: list[str] = []
        self._taken: list[Variable] = []
        self.samples = {sample: one for one in self.inputs for sample in one.samples}
        self.target = SEPARATE_TARGET if SEPARATE_TARGET in self.samples else OBSERVATIONAL

    def label(self, sample: int) -> str:
        """What messages call a sample."""
        role = self.samples[sample].role
        if role != "data":
            return role
        return "trial" if sample == TRIAL else "target" if self.roles.source else "observational"

    def reads_treatment(self, text: str) -> bool:
        treatment = self.roles.treatment
        having = [one for one in self.inputs if treatment and one.has(treatment) and one.has(text)]
        return any(set() < one.reads(treatment or "") <= one.reads(text) for one in having)

    def is_treatment(self, text: str) -> bool:
        assert self.roles.treatment
        own, other = (
            expressions.spelled(t, self.catalog.names) for t in (self.roles.treatment, text)
        )
        return bool(own == other)

    def begin(
        self, texts: Iterable[str], side: Side, numbered: bool = False, has_outcome: bool = True
    ) -> None:
        """Start a question: forget what a failed one asked for, and open this one's columns."""
        catalog, roles = self.catalog, self.roles
        catalog.variables = {k: v for k, v in catalog.variables.items() if v in self._taken}
        self.has_outcome = has_outcome and roles.outcome is not None
        own = [
            *map(self.final, roles.outcome_texts * self.has_outcome),
            roles.treatment,
            roles.source,
            roles.id,
            roles.split,
        ]
        own += [text for one in self.inputs for text in one.design.values()]
        self.side = side if roles.split is not None else None
        hashed = bool(side) and isinstance(roles.split, float)
        catalog.open(
            [*texts, *(text for text in own if isinstance(text, str)), *roles.covariates],
            everything=hashed and any(split.needs_contents(one, roles.id) for one in self.inputs),
        )
        self.sample = catalog.keep("s", self._sample)
        if self.has_outcome:
            self.outcome = catalog.keep("y", self._outcome)
        self.time = catalog.keep("time", self._time) if self.has_outcome and roles.event else None
        self.visits_made = catalog.number(VISITS_MADE) if self.history else None
        self.design = {
            option: catalog.keep(option, partial(self._design, option))
            for option in DESIGN_COLUMNS
            if any(option in one.design for one in self.inputs)
        }
        self.treatment = None
        if roles.treatment is not None:
            catalog.require_clear(roles.treatment)
            self.treatment = catalog.factor(roles.treatment, "a")
        self.test = catalog.keep("d", self._test) if self.side else None
        has_ids = roles.id and (numbered or (self.time and not self.history))
        self.identifier = catalog.keep("id", self._id) if has_ids else None

    @property
    def design_names(self) -> set[str]:
        return {variable.name for variable in self.design.values()}

    def _id(self) -> Variable:
        assert self.roles.id
        return self.catalog.labels(self.roles.id, "id", self.catalog.written(self.roles.id), True)

    def has_any(self, variable: Variable, sample: int | None = None) -> bool:
        """Whether a variable has a value on any row, or any of one sample."""
        query = self._union([self.sample, variable], self.inputs).sql(self.engine.dialect)
        found = self.engine.query(sql_text.aggregate(query, [f"COUNT({variable.name})"], ["s"]))
        return any(values for own, values in found if sample in (None, own))

    def rows_read(self) -> dict[int, int]:
        """The rows of each sample, before any `where`."""
        found = dict.fromkeys(self.samples, 0)
        for one in self.inputs:
            query = exp.select(exp.alias_(self.sample.tree(one), "s")).from_(one.table.relation())
            counted = sql_text.aggregate(query.sql(self.engine.dialect), ["COUNT(*)"], ["s"])
            found |= dict(self.engine.query(counted))
        return found

    def _flag(self, text: str, name: str) -> Variable:
        return self.catalog.numbers(text, name, self.catalog.written(text), yes_or_no=True)

    def _sample(self) -> Variable:
        trees = {one: exp.convert(one.samples[0]) for one in self.inputs}
        if self.roles.source is not None:
            template = f"CASE WHEN :x = 1 THEN 1 WHEN :x = 0 THEN 0 ELSE {UNKNOWN} END"
            flag = self._flag(self.roles.source, "s")
            trees = {one: fill(template, x=tree) for one, tree in flag.trees.items()}
        return Variable(self.roles.source or "", "s", "integer", trees)

    def _outcome(self) -> Variable:
        assert self.roles.outcome
        if self.roles.event:
            return self.roles.event.status_variable(self.catalog, self._of_outcome)
        text = self.roles.outcome
        found = self.catalog.numbers(text, "y", self._of_outcome(text), yes_or_no=True)
        if not self.catalog.is_whole(self.final(text)):
            found.trees = {one: finite(tree) for one, tree in found.trees.items()}
        return found

    def _time(self) -> Variable:
        assert self.roles.event
        text = self.roles.event.time
        return self.catalog.numbers(text, "follow_up", self._of_outcome(text))

    def _of_outcome(self, text: str) -> dict[Input, Tree]:
        found = self.catalog.written(self.final(text))
        return {one: tree for one, tree in found.items() if SEPARATE_TARGET not in one.samples}

    def final(self, text: str) -> str:
        """With visits, an outcome is read from each person's last."""

        def place(node: Tree) -> Tree:
            is_column = isinstance(node, exp.Column)
            return expressions.column(at_last_visit(node.name)) if is_column else node

        if not self.history:
            return text
        return written(expressions.spelled(text, self.history.names).transform(place))

    def _design(self, option: str) -> Variable:
        texts = {one: one.design[option] for one in self.inputs if option in one.design}
        written = {one: one.written(text) for one, text in texts.items()}
        text = "` or `".join(dict.fromkeys(texts.values()))
        if option in ("strata", "cluster"):
            return self.catalog.labels(text, DESIGN_COLUMNS[option], written, ids=True)
        return self.catalog.numbers(text, DESIGN_COLUMNS[option], written)

    def _test(self) -> Variable:
        roles = self.roles
        if isinstance(roles.split, str):
            return self._flag(roles.split, "d")
        assert roles.split is not None
        texts = [text for text in (roles.source, roles.outcome, roles.treatment) if text]
        texts += sorted(roles.covariates)
        trees = {o: split.is_test(o, roles.split, roles.seed, roles.id, texts) for o in self.inputs}
        return Variable(roles.id or "split", "d", "number", trees)

    @property
    def keeps_excluded_rows(self) -> bool:
        """Under a design, rows that fail `where=` stay, as their clusters still count."""
        return any(self._is_domain(one) for one in self.inputs)

    def _is_domain(self, source: Input) -> bool:
        return source.source.where is not None and bool(set(source.design) - {"frequency"})

    def _union(
        self, variables: Sequence[Variable], inputs: Sequence[Input], script: str | None = None
    ) -> exp.Query:
        """The inputs, filtered and harmonised, one beneath another."""
        selects = []
        for one in inputs:
            where = one.where()
            domain = where if self._is_domain(one) else None
            columns: list[Tree] = []
            for variable in variables:
                tree = variable.tree(one)
                if domain and variable.name not in ("s", "d", *DESIGN_COLUMNS.values()):
                    tree = fill("CASE WHEN :kept THEN :x END", kept=domain, x=tree)
                columns.append(exp.Alias(this=tree, alias=exp.to_identifier(variable.name)))
            if self.keeps_excluded_rows:
                kept = fill("COALESCE(:kept, FALSE)", kept=domain) if domain else exp.true()
                columns.append(exp.alias_(kept, "kept"))
            relation = one.script_relation(script) if script else one.table.relation()
            select = exp.Select(expressions=columns).from_(relation, copy=False)
            selects.append(select.where(where, copy=False) if where and not domain else select)
        return exp.union(*selects, distinct=False, copy=False) if selects[1:] else selects[0]

    def recipe(self) -> Callable[[str], Tree]:
        """For a dialect, gives the query of this snapshot as a user's script would have it."""
        return partial(self._query, self._taken, self.inputs)

    def _query(
        self, variables: Sequence[Variable], inputs: Sequence[Input], script: str | None = None
    ) -> exp.Select:
        columns: list[Tree] = [
            exp.alias_(v.stored(), v.name, copy=False) if isinstance(v, Factor) else v.stored()
            for v in variables
        ]
        columns += [exp.column("kept")] * self.keeps_excluded_rows
        union = self._union(variables, inputs, script).subquery("inputs", copy=False)
        return exp.Select(expressions=columns).from_(union, copy=False)

    def _sql(self, variables: Sequence[Variable], inputs: Sequence[Input]) -> str:
        return self._query(variables, inputs).sql(self.engine.dialect, copy=False)

    def find_levels(self) -> None:
        """Learn the levels of all the new factors, in one pass."""
        variables = self.catalog.variables.values()
        factors = [v for v in variables if isinstance(v, Factor) and v.levels is None]
        if not factors:
            return
        names = [factor.name for factor in factors]
        limit = (MOST_LEVELS + 2) * len(factors)
        query = sql_text.distinct(
            self._union(factors, self.inputs).sql(self.engine.dialect), names, limit
        )
        found = self.engine.query(query)
        levels = [[row[at] for row in found if row[at] is not None] for at in range(len(factors))]
        for factor, values in zip(factors, levels, strict=True):
            if len(values) > MOST_LEVELS:
                raise SpecificationError(
                    f"`{factor.text}` has over {MOST_LEVELS:,} levels, the most that a factor, a "
                    "treatment or a `by` column may have. Is it an id or a measurement? Group it."
                )
        for factor, values in zip(factors, levels, strict=True):
            factor.levels = sorted(values)

    def snapshot(self) -> None:
        variables = list(self.catalog.variables.values())
        if variables == self._taken:
            return
        self.find_levels()
        table = snapshot.take(self.engine, self._sql, variables, self.inputs)
        if not self.table:
            self.notes = [note for one in self.inputs for note in self._filter_notes(one.rows)]
        elif snapshot.are_same(self.engine, self.table, table, self._taken):
            self.engine.drop(self.table)
        else:
            self.engine.drop(table)
            raise DataError(CHANGED)
        self.table, self._taken = table, variables

    def fingerprint(self) -> str:
        return snapshot.fingerprint(self.engine, self.table, self._taken)

    def _filter_notes(self, source: Input) -> list[str]:
        where = source.where()
        if where is None:
            return []
        counts = ["COUNT(*)", "COUNT(CASE WHEN :x THEN 1 END)", "COUNT(:x)"]
        query = exp.select(*[fill(c, x=where) for c in counts]).from_(source.table.relation())
        ((rows, kept, decided),) = self.engine.query(query.sql(self.engine.dialect))
        undecided = f" It is NULL for {count(rows - decided, 'row')}." if decided < rows else ""
        return [f"`where` keeps {kept:,} of the {count(rows, 'row')} of {source.label}.{undecided}"]
