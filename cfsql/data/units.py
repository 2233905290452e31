"""The stack with its rows numbered, for folds, for resampling, and to take predictions back.

Rows are numbered by their contents, so the order in which they came never matters.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from cfsql.builder import numbering, text
from cfsql.builder.compose import apply, both, combine, either, number
from cfsql.builder.layers import expression
from cfsql.builder.nodes import ONE, TRUE, Array, Column, Keyword, Node
from cfsql.data.cohort import Cohort
from cfsql.data.variables import Variable
from cfsql.engines.arrays import to_vectors
from cfsql.engines.duck import DuckDB
from cfsql.engines.rows import MAX, Rows
from cfsql.errors import DataError, SpecificationError, count, people

ROW, UNIT = Column("row_id"), Column("unit")
# How often a row is drawn: once, except in a bootstrap replicate.
COUNT = Column("k")
# The folds that learners are cross-fitted over, and those of a cross-validation.
FOLD, HELD_OUT = Column("fold"), Column("held_out")
FOLDS = 5
# A seeded number in [0, 1) for each row.
DRAW = Column("draw")

_PERSON, _PLACE = Column("person"), Column("place")
_MODULUS = 2**31 - 1
_CHUNK_VALUES = 2**22

# Takes a matrix of columns x rows, and gives a value for each row.
Scorer = Callable[[Array], Array]


def _hash(x: Node, seed: int, purpose: int) -> Node:
    salts = np.random.default_rng([seed % 2**63, purpose]).integers(1, _MODULUS, 4)
    terms = {name: Keyword(str(salt)) for name, salt in zip("abcd", salts, strict=True)}
    return apply("resampling/hash", "hash", x=x, **terms)


class Units:
    """A unit is a cluster or else a row. Folds also keep the rows of one `id` together."""

    def __init__(self, cohort: Cohort, variables: Sequence[Variable], held_out: int) -> None:
        """With a `held_out` of 0 there are no folds, which saves a sort."""
        self.engine, self._design = cohort.stack.engine, cohort.design
        self._followers: list[Rows] = []
        self._tables: list[str] = []
        # The cross-fitted learners whose predictions are columns here.
        self.learned: dict[Node, Any] = {}
        # Other columns that have been attached, by what they were made from.
        self.columns: dict[object, list[Node]] = {}
        query = self._query(cohort, variables, held_out)
        if isinstance(self.engine, DuckDB) and cohort.stack.table in self.engine.held:
            self._use(self.engine.hold(self.engine.arrow(numbering.in_order(query))))
        else:
            self._use(self.engine.materialise("numbered", query))
        ((last,),) = Rows(self.engine, self.table).aggregate([(MAX, ROW)])
        self.size = last + 1

    def _query(self, cohort: Cohort, variables: Sequence[Variable], held_out: int) -> str:
        stack, design, dialect = cohort.stack, cohort.design, self.engine.dialect
        # Under a declared design, units outside the domain are drawn too.
        declared = design.among(filter(design.is_declared, design.samples))
        sampled = either(both(design.frame, declared), cohort.rows.where)
        query = text.rows_of(stack.table, expression(sampled, dialect))

        def label(option: str) -> list[str]:
            having = [sample for sample in design.samples if design.has(option, sample)]
            if not having:
                return []
            own = combine(
                "CASE WHEN has THEN x END", has=design.among(having), x=stack.design[option].node
            )
            return [numbering.label(expression(own, dialect))]

        strata, clusters = ["s", *label("strata")], label("cluster")
        persons = [numbering.label(stack.identifier.name)] if stack.identifier else []
        own = sorted(variables, key=lambda v: (v.text not in stack.roles.covariates, v.text))
        own.sort(key=lambda v: v is stack.treatment or (stack.has_outcome and v is stack.outcome))
        contents = [v.name for v in own] + [n for n in ("w", "f") if n in stack.design_names]
        order = numbering.row_number([*strata, *clusters, *contents, *persons])
        query = numbering.with_columns(query, {ROW.name: order})

        def rank(*labels: str) -> str:
            keys = numbering.first_known(*labels, ROW.name)
            return numbering.rank([*strata, *keys]) if labels else ROW.name

        ranks = {UNIT.name: rank(*clusters), _PERSON.name: rank(*clusters, *persons)}
        seed = stack.roles.seed
        # Rows that are alike lie side by side, so dealing them out in turn would leak outcomes.
        place = numbering.rank(["s", expression(_hash(_PERSON, seed, 0), dialect), _PERSON.name])
        query = numbering.with_columns(query, ranks)
        sizes = {"place": _PLACE, "parts": Keyword(str(held_out)), "folds": Keyword(str(FOLDS))}
        columns = {COUNT: ONE, DRAW: combine("a / b", a=_hash(ROW, seed, 2), b=number(_MODULUS))}
        if held_out:
            query = numbering.with_columns(query, {_PLACE.name: place})
            columns[FOLD] = apply("resampling/folds", "fold", **sizes)
            columns[HELD_OUT] = apply("resampling/folds", "held_out", **sizes)
        return numbering.with_columns(
            query,
            {column.name: expression(node, dialect) for column, node in columns.items()},
        )

    def _use(self, table: str) -> None:
        if not self.engine.views_need_their_sources:
            self.close()
        self.table = table
        self._tables.append(table)
        for rows in self._followers:
            rows.table = table

    def lead(self, rows: Rows) -> None:
        """Make some rows read the numbered table, with whatever columns it comes to have."""
        if rows not in self._followers:
            self._followers.append(rows)
        rows.table = self.table

    def close(self) -> None:
        while self._tables:
            self.engine.drop(self._tables.pop())

    def require_folds(self, cohort: Cohort, folds: int, purpose: str) -> None:
        """Refuse samples that cannot be divided fairly."""
        design, stack = cohort.design, cohort.stack
        found = cohort.rows.aggregate([("COUNT(DISTINCT {})", _PERSON)], [design.sample])
        sizes: dict[int, int] = dict(found)
        for sample in design.samples:
            if design.has("frequency", sample) and not design.has("cluster", sample):
                raise SpecificationError(
                    f"{purpose} cannot divide rows that have a `frequency` into folds. Give one "
                    "row for each person."
                )
            if sizes[sample] < folds:
                has_clusters = design.has("cluster", sample)
                size = count(sizes[sample], "cluster") if has_clusters else people(sizes[sample])
                raise DataError(
                    f"{purpose} takes {folds} folds, and the {stack.label(sample)} sample has "
                    f"{size}."
                )

    def chunks(
        self, rows: Rows, nodes: Sequence[Node], where: Node, room: int = 0
    ) -> Iterator[Array]:
        """Matrices of the row's number and the nodes x some rows. `room` is for the caller's."""
        outputs = {ROW.name: ROW} | {f"c{at}": node for at, node in enumerate(nodes)}
        length = max(_CHUNK_VALUES // (len(outputs) + room), 1024)
        for start in range(0, self.size, length):
            bounds = {"low": Keyword(str(start)), "high": Keyword(str(start + length))}
            inside = combine("x >= low AND x < high", x=ROW, **bounds)
            table = self.engine.arrow(rows.select(outputs, both(where, inside)))
            matrix = np.array(to_vectors(table), float)
            yield matrix if (np.diff(matrix[0]) > 0).all() else matrix[:, np.argsort(matrix[0])]

    def pull(self, rows: Rows, nodes: Sequence[Node], where: Node = TRUE) -> Array:
        """Some rows in this process, as a matrix of nodes x rows, in the order of their numbers."""
        return np.concatenate([chunk[1:] for chunk in self.chunks(rows, nodes, where)], axis=1)

    def attach(self, rows: Rows, nodes: Sequence[Node], scorer: Scorer, where: Node = TRUE) -> Node:
        """A new column, from a scorer of `nuisance.scoring`. It runs by the rows if it can."""
        if not self.engine.runs_python:
            return self.attach_all(rows, nodes, scorer, 1, where)[0]
        outputs = {ROW.name: ROW} | {f"c{at}": node for at, node in enumerate(nodes)}
        scores = self.engine.scored(rows.select(outputs, where), scorer)
        return self._join(scores, {self.engine.new_column(): "value"})[0]

    def attach_all(
        self, rows: Rows, nodes: Sequence[Node], scorer: Scorer, width: int, where: Node = TRUE
    ) -> list[Node]:
        """New columns, which a function computes in this process, a batch of rows at a time."""
        values = np.zeros((width, self.size))
        for chunk in self.chunks(rows, nodes, where):
            if chunk.size:
                values[:, chunk[0].astype(np.intp)] = scorer(chunk[1:])
        return self._put(values)

    def attach_query(self, query: str) -> Node:
        """A new column, from a query of `row_id` and `value`. It is 0 on other rows."""
        if not self._is_held:
            scores = self.engine.materialise("scores", query)
            return combine(
                "COALESCE(x, 0)", x=self._join(scores, {self.engine.new_column(): "value"})[0]
            )
        values, (numbers, found) = np.zeros((1, self.size)), to_vectors(self.engine.arrow(query))
        values[0, numbers] = found
        return self._put(values)[0]

    @property
    def _is_held(self) -> bool:
        return isinstance(self.engine, DuckDB) and self.table in self.engine.held

    def _put(self, values: Array) -> list[Node]:
        engine = self.engine
        columns = {engine.new_column(): own for own in values}
        frame = pl.DataFrame(columns | {ROW.name: np.arange(self.size)}).to_arrow()
        if not (isinstance(engine, DuckDB) and self._is_held):
            return self._join(engine.load("scores", frame), {name: name for name in columns})
        table = engine.held[self.table]
        for name in columns:
            table = table.append_column(name, frame[name])
        self._use(engine.hold(table))
        return [Column(name) for name in columns]

    def _join(self, other: str, columns: dict[str, str]) -> list[Node]:
        self._tables.append(other)
        joined = numbering.beside(self.table, other, ROW.name, columns)
        self._use(self.engine.materialise("numbered", joined))
        return [Column(name) for name in columns]
