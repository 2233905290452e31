"""The inputs of a study, and the samples that each one holds."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data import expressions
from cfsql.data.expressions import find_name, name_of
from cfsql.data.files import open_table
from cfsql.data.history import History
from cfsql.data.means import Means
from cfsql.data.source import DESIGN_OPTIONS, Source
from cfsql.data.tables import Table
from cfsql.data.transfers import Transferred
from cfsql.engines.base import Kind
from cfsql.engines.connect import Connections
from cfsql.errors import DataError, SpecificationError, suggestion

# The stack's column `s`. The first sample outside the trial is the target too, unless there is a
# second.
OBSERVATIONAL, TRIAL, SEPARATE_TARGET = 0, 1, 2


class Input:
    """One table of a study, seen through its `Source`."""

    def __init__(self, role: str, source: Source, table: Table, samples: tuple[int, ...]) -> None:
        self.role = role
        self.source = source
        self.table = table
        self.samples = samples
        self.names = list(dict.fromkeys([*source.columns, *table.names]))
        # Whether it is one row of published means.
        self.is_means = False
        self.design: dict[str, str] = {}
        # If its rows are people, the input of their visits, and what those are.
        self.rows: Input = self
        self.history: History | None = None
        self._reads: dict[str, set[str]] = {}
        self._derived = {
            name: expressions.parse(text, table.names) for name, text in source.columns.items()
        }
        for name, tree in self._derived.items():
            self._require(tree, table.names, source.columns[name])
        self._where = None
        if source.where is not None:
            self._where = expressions.parse(source.where, self.names)
            self._require(self._where, self.names, source.where)

    @property
    def label(self) -> str:
        return "the data" if self.role == "data" else f"the {self.role} sample"

    def _require(self, tree: Tree, names: Collection[str], text: str) -> None:
        for reference in tree.find_all(exp.Column):
            name = name_of(reference)
            found = find_name(name, names)
            if found is None:
                within = "" if name == text else f" (in `{text}`)"
                wanted = text if find_name(text.replace(" ", "_"), names) else name
                raise SpecificationError(
                    f"There is no column `{name}`{within} in {self.label}. "
                    + suggestion(wanted, self.rows.names if self.history else names)
                )
            if self.table.names.count(found) > 1:
                raise DataError(f"Two columns of {self.label} are named `{found}`. Rename one.")

    def require(self, text: str) -> None:
        self._require(expressions.parse(text, self.names), self.names, text)

    def has(self, text: str) -> bool:
        try:
            self.reads(text)
        except SpecificationError:
            return False
        return True

    def _harmonised(self, tree: Tree, own_first: bool = False) -> Tree:
        """The tree over the table's own columns, each by its exact name."""

        def place(node: Tree) -> Tree:
            if not isinstance(node, exp.Column):
                return node
            own = find_name(name_of(node), self.table.names)
            new = find_name(name_of(node), self.names)
            if new in self._derived and not (own_first and own):
                return exp.paren(self._harmonised(self._derived[new], own_first=True))
            assert own
            return expressions.column(own)

        return tree.transform(place)

    def written(self, text: str) -> Tree:
        return self._harmonised(expressions.parse(text, self.names)).unnest()

    def reads(self, text: str) -> set[str]:
        """The table's columns that a text reads."""
        if not isinstance(text, str) or text not in self._reads:
            self.require(text)
            self._reads[text] = {found.name for found in self.written(text).find_all(exp.Column)}
        return self._reads[text]

    def filter_reads(self) -> set[str]:
        where = self._harmonised(self._where, own_first=True) if self._where else exp.true()
        return {found.name for found in where.find_all(exp.Column)}

    def typed(self, written: Tree) -> Tree:
        """A tree from `written`, as the engine runs it. Its columns must have been opened."""

        def lookup(reference: exp.Column) -> tuple[Tree, Kind]:
            if expressions.in_arithmetic(reference):
                self.table.require_clear(reference.name)
            own = expressions.column(self.table.physical[reference.name])
            return own, self.table.kinds[reference.name]

        return expressions.portable(expressions.respelled(written, self.table.stored_as), lookup)

    def where(self) -> Tree | None:
        return self._where and self.typed(self._harmonised(self._where, own_first=True))

    def script_relation(self, dialect: str) -> Tree:
        """What a user's script selects from."""
        found = self.table.script_relation(dialect)
        if found is None:
            found = exp.table_(self.role)
            found.add_comments([f"Give {self.label} this name, or put its table here"])
        return found

    def labels(self, written: Tree) -> Mapping[float, str]:
        return self.table.labels_of(written.name) if isinstance(written, exp.Column) else {}

    def has_values(self, written: Tree) -> bool:
        """An empty column's type says nothing, as when a target has no treatment to show."""
        tree = self.typed(written)
        tree = expressions.finite(tree) if self.kind(written) in ("number", "single") else tree
        query = exp.select(exp.Count(this=tree)).from_(self.table.relation())
        return bool(self.table.engine.query(query.sql(self.table.engine.dialect))[0][0])

    def kind(self, written: Tree) -> Kind:
        if isinstance(written, exp.Column):
            return self.table.kinds[written.name]
        query = exp.select(self.typed(written)).from_(self.table.relation())
        ((_, kind),) = self.table.engine.kinds(query.sql(self.table.engine.dialect))
        return kind


def open_inputs(engines: Connections, given: Mapping[str, object], stacked: bool) -> list[Input]:
    """The inputs for `data`, `trial`, `observational` and `target`, where given."""
    given = {role: data for role, data in given.items() if data is not None}
    if not given or ("data" in given and len(given) > 1):
        raise SpecificationError(
            "Give either one stacked table, or samples as `trial=`, `observational=` and `target=`."
        )
    if stacked and "data" not in given:
        raise SpecificationError("`source` is for one stacked table, and not for separate samples.")
    samples = {
        "data": (OBSERVATIONAL, TRIAL) if stacked else (OBSERVATIONAL,),
        "trial": (TRIAL,),
        "observational": (OBSERVATIONAL,),
        "target": (SEPARATE_TARGET if "observational" in given else OBSERVATIONAL,),
    }
    inputs = []
    for role, data in given.items():
        is_means = isinstance(data, Means)
        if is_means and (role != "target" or len(given) == 1):
            raise SpecificationError(
                "`Means` is a `target=`, beside a trial or an observational sample."
            )
        source = (
            data
            if isinstance(data, Source)
            else Source(data.frame() if isinstance(data, Means) else data)
        )
        table = open_table(engines, source)
        if table.engine is not engines.engine:
            table = Transferred(engines.engine, table)
        inputs.append(Input(role, source, table, samples[role]))
        inputs[-1].is_means = is_means
    return inputs


def assign_design(inputs: list[Input], options: Mapping[str, str | None]) -> None:
    """Give each input its own design columns, and those of the study's that apply to it."""
    for option in DESIGN_OPTIONS:
        text = options[option]
        free = [one for one in inputs if getattr(one.source, option) is None and not one.is_means]
        if option in ("cluster", "frequency"):
            takers = [one for one in free if text is not None and one.has(text)] or free[:1]
        else:
            takers = [one for one in free if one.role != "trial"]
        if text is not None and not takers:
            raise SpecificationError(
                f"`{option}` applies to no sample here. A trial takes its design through "
                f"`cfsql.Source(data, {option}=)`, and a `Source` overrides the study."
            )
        for one in inputs:
            chosen = text if one in takers else getattr(one.source, option)
            if chosen is not None:
                one.require(chosen)
                one.design[option] = chosen
