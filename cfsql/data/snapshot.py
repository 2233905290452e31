"""Takes the stack's snapshot: as arrays, in memory or in files, or else as a table."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from sqlglot import exp

from cfsql.builder import text
from cfsql.builder.nodes import Array
from cfsql.data.samples import Input
from cfsql.data.variables import Factor, Variable
from cfsql.engines.base import Engine
from cfsql.engines.duck import DuckDB

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_VALUES = 2**23  # at most, in each batch of a spilled stack
# The SQL for some variables over some inputs.
Query = Callable[[Sequence[Variable], Sequence[Input]], str]


def take(
    engine: Engine, query: Query, variables: Sequence[Variable], inputs: Sequence[Input]
) -> str:
    if isinstance(engine, DuckDB):
        import pyarrow as pa

        if engine.can_hold(query(variables[:1], inputs), len(variables)):
            tables = [_arrays(engine, query, variables, one) for one in inputs]
            return engine.hold(pa.concat_tables(tables))
        if engine.spill:
            with engine.reader(query(variables, inputs), _BATCH_VALUES // len(variables)) as reader:
                return engine.hold_in_files(reader)
    return engine.materialise("stack", query(variables, inputs))


def _plain_column(variable: Variable, source: Input) -> str | None:
    """The name of the table's column, if the variable is that column as a double and no more."""
    tree = variable.trees.get(source)
    if (
        type(variable) is not Variable
        or not isinstance(tree, exp.Cast)
        or not tree.is_type("double")
    ):
        return None
    names = {own: name for name, own in source.table.physical.items()}
    name = names[tree.this.name] if isinstance(tree.this, exp.Column) else ""
    is_plain = source.table.kinds.get(name) in ("integer", "number")
    return name if is_plain and name not in source.table.categorical else None


def _arrays(engine: DuckDB, query: Query, variables: Sequence[Variable], source: Input) -> pa.Table:
    """Plain numbers go round DuckDB, which would take twice as long to read and copy them.

    They are joined by position, so only where DuckDB keeps every row, and keeps them in order.
    """
    import pyarrow as pa

    frame = source.table.lazy_frame()
    reorders = any(v.trees[source].find(exp.Window) for v in variables if v.name == "d")
    if frame is None or source.source.where is not None or reorders or not engine.keeps_order:
        return engine.arrow(query(variables, [source]))
    plain = {v.name: name for v in variables if (name := _plain_column(v, source))}
    rest = engine.arrow(query([v for v in variables if v.name not in plain], [source]))
    present = frame.collect_schema().names()
    columns = [
        pl.nth(present.index(name)).cast(pl.Float64).alias(own) for own, name in plain.items()
    ]
    doubles = frame.select(columns).collect().to_arrow()
    names = [variable.name for variable in variables] + ["kept"] * ("kept" in rest.column_names)
    return pa.table({name: (doubles if name in plain else rest)[name] for name in names})


def are_same(engine: Engine, old: str, new: str, variables: Sequence[Variable]) -> bool:
    """Whether two snapshots agree, so that the models fitted on one hold for the other."""
    first, second = (_sums(engine, table, variables) for table in (old, new))
    return bool(np.allclose(first, second, rtol=1e-10, atol=0, equal_nan=True))


def fingerprint(engine: Engine, table: str, variables: Sequence[Variable]) -> str:
    """The sums are rounded, so that the order of the rows hardly matters."""
    sums = _sums(engine, table, variables).ravel() if table else np.zeros(0)
    return hashlib.sha256(" ".join(f"{own:.9g}" for own in sums).encode()).hexdigest()


def _sums(engine: Engine, table: str, variables: Sequence[Variable]) -> Array:
    sums = ["COUNT(*)"]
    y = "COALESCE(y, 0)" if any(variable.name == "y" for variable in variables) else "0"
    for variable in variables:
        sums.append(f"COUNT({variable.name})")
        if isinstance(variable, Factor) or variable.kind == "number":
            sums.append(f"SUM(ABS({variable.name}) * (1 + ABS({y})))")
    return np.array(engine.query(text.aggregate(text.rows_of(table), sums)), float)
