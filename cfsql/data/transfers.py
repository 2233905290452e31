"""Data that lie on one engine, and are analysed on another."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data.expressions import column
from cfsql.data.tables import Frame, Table
from cfsql.engines.base import Engine

if TYPE_CHECKING:
    import pyarrow as pa

_TYPES = {"integer": "BIGINT", "number": "DOUBLE", "text": "TEXT"}


class Transferred(Frame):
    """A file or frame sent to a warehouse, or a warehouse's table streamed into DuckDB."""

    def __init__(self, engine: Engine, origin: Table) -> None:
        super().__init__(engine, origin.names, self._fetch)
        self._origin = origin

    @property
    def origin(self) -> Table:
        return self._origin

    def _fetch(self, names: list[str]) -> pa.Table:
        origin = self._origin
        columns: list[Tree] = []
        for at, name in enumerate(names):
            own = column(origin.physical[name])
            kind = _TYPES.get(origin.kinds[name])
            columns.append(exp.alias_(exp.cast(own, kind) if kind else own, f"c{at}"))
        query = exp.select(*columns).from_(origin.relation())
        return origin.engine.arrow(query.sql(origin.engine.dialect)).rename_columns(names)

    def receive(self, names: Collection[str]) -> None:
        self.open(names or list(self._origin.kinds)[:1])
