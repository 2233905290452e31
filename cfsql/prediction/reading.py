"""Reads a model's predictors from new data, and refuses values that the model has not seen."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from sqlglot import exp

from cfsql.builder.compose import both, negation
from cfsql.builder.nodes import Array, Node
from cfsql.data.catalog import Catalog
from cfsql.data.files import open_table
from cfsql.data.samples import OBSERVATIONAL, Input
from cfsql.data.source import Source
from cfsql.data.terms import Part
from cfsql.data.variables import Factor, Variable
from cfsql.engines.arrays import Vector, evaluate
from cfsql.engines.connect import Connections, is_uri
from cfsql.errors import DataError, SpecificationError, count, listing
from cfsql.prediction.encoding import Bound, Encoding
from cfsql.prediction.surfaces import Surface

_BATCH_ROWS = 32_768

# The number of rows that meet a condition, for each value of a code, if one is given.
Tally = Callable[[Node, Node | None], dict[int, int]]


def read_columns(
    data: object, con: object, wanted: Sequence[tuple[str, bool]], keep: Sequence[str] = ()
) -> tuple[list[pl.Series], pl.DataFrame]:
    """Each text, as labels or else as doubles; and the columns to keep, as they are."""
    source = data if isinstance(data, Source) else Source(_framed(data))
    with closing(Connections(con, None, is_uri(con))) as engines:
        one = Input("data", source, open_table(engines, source), (OBSERVATIONAL,))
        catalog, engine = Catalog([one]), one.table.engine
        catalog.open([*(text for text, _ in wanted), *keep])
        trees = [
            (catalog.factor if is_label else catalog.number)(text).tree(one)
            for text, is_label in wanted
        ]
        trees += [one.typed(one.written(text)) for text in keep]
        columns = [exp.alias_(tree, f"c{at}") for at, tree in enumerate([*trees, exp.true()])]
        query = exp.select(*columns).from_(one.table.relation()).where(one.where())
        frame = pl.DataFrame(engine.arrow(query.sql(engine.dialect)))
    *found, ones = frame.get_columns()
    kept = dict(zip(keep, found[len(wanted) :], strict=True))
    return [ones, *found[: len(wanted)]], pl.DataFrame(kept)


def _framed(data: object) -> object:
    if not isinstance(data, Mapping):
        return data
    try:
        return pl.DataFrame(dict(data), strict=False)
    except (pl.exceptions.PolarsError, TypeError, ValueError) as error:
        raise SpecificationError(f"The dict is not a table of columns: {error}") from None


@dataclass
class NewRows:
    """Predictors in this process, with their own levels."""

    bound: Bound
    arrays: dict[Node, Vector]
    size: int
    kept: pl.DataFrame

    def values(self, nodes: Sequence[Node], rows: Any = slice(None)) -> Array:
        given = {node: values[rows] for node, values in self.arrays.items()}
        size = len(range(self.size)[rows] if isinstance(rows, slice) else rows)
        return np.array(evaluate(nodes, given, size), float).reshape(len(nodes), size)

    def meeting(self, condition: Node) -> Vector:
        batches = [slice(at, at + _BATCH_ROWS) for at in range(0, self.size, _BATCH_ROWS)]
        found = [self.values([condition], rows)[0] for rows in batches]
        return np.flatnonzero(np.concatenate([[], *found]))

    def batches(self, condition: Node) -> Iterator[Vector]:
        rows = self.meeting(condition)
        return (rows[at : at + _BATCH_ROWS] for at in range(0, len(rows), _BATCH_ROWS))

    def tally(self, condition: Node, code: Node | None) -> dict[int, int]:
        rows = self.meeting(condition)
        codes, counts = np.unique(self.arrays[code][rows] if code else 0 * rows, return_counts=True)
        return dict(zip(codes.tolist(), counts.tolist(), strict=True))


def read_rows(encoding: Encoding, data: object, con: object, keep: Sequence[str]) -> NewRows:
    wanted = [(part.text, coding.levels is not None) for part, coding in encoding.codings.items()]
    (ones, *columns), kept = read_columns(data, con, wanted, keep)
    variables: dict[Part, Variable] = {}
    arrays = {}
    for (part, coding), column in zip(encoding.codings.items(), columns, strict=True):
        variables[part] = Variable(part.text, column.name, "number", {})
        if coding.levels is not None:
            levels = column.drop_nulls().unique().sort().to_list()
            variables[part] = Factor(part.text, column.name, "text", {}, levels=levels)
            column = (column.rank("dense").cast(pl.Int64) - 1).fill_null(len(levels))
        arrays[variables[part].node] = column.to_numpy()
    return NewRows(Bound(encoding, variables), arrays, len(ones), kept)


def require_seen(
    rows: Bound, surface: Surface, tally: Tally, model: str, if_missing: str | None
) -> Node:
    """Gives the rows that can be predicted. `if_missing` is the remedy, if those are an error."""
    for part, variable in rows.variables.items():
        is_factor = isinstance(variable, Factor)
        unseen = tally(negation(rows.is_seen(part)), variable.node if is_factor else None)
        missing = unseen.pop(variable.missing_code if isinstance(variable, Factor) else 0, 0)
        if unseen and isinstance(variable, Factor):
            raise DataError(
                f"`{part.text}` is {listing(map(variable.level, unseen), 3)} in "
                f"{count(sum(unseen.values()), 'row')}, and {model} was fitted only on "
                f"{listing(rows.coding(part).levels or ())}. Recode those rows with "
                "`Source(columns=)`, or leave them out with `Source(where=)`."
            )
        if missing and if_missing:
            raise DataError(
                f"`{part.text}` is missing, NaN or infinite in {count(missing, 'row')}, which "
                f"{model} cannot predict. {if_missing}, or fill the values in."
            )
    for requirement, fault in surface.requirements(rows):
        if unmet := sum(tally(both(rows.all_seen, negation(requirement)), None).values()):
            raise DataError(
                f"{count(unmet, 'row')} cannot be predicted by {model}, having {fault}. Leave "
                "them out with `Source(where=)`, or fit a simpler model."
            )
    return rows.all_seen
