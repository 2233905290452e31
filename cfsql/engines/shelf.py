"""Writes a published study into a schema: all of it or none, and only where it may."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from cfsql.builder.text import rows_of
from cfsql.engines.base import Engine
from cfsql.errors import EngineError, SpecificationError

if TYPE_CHECKING:
    import pyarrow as pa

FORMAT_VERSION = 1
_TABLES = ("rows", "estimates", "manifest")


class Shelf:
    """A publication is three tables, named with its edition, behind views with fixed names."""

    def __init__(self, engine: Engine, schema: object) -> None:
        if not isinstance(schema, str) or not re.fullmatch(r"[A-Za-z_]\w{0,62}", schema, re.ASCII):
            raise SpecificationError(
                "A schema's name takes up to 63 letters, digits and underscores."
            )
        self.engine, self.name = engine, schema.lower()
        self._schema, self._within_views = engine.schema_names(self.name)
        self.edition = secrets.token_hex(4)

    def _previous_edition(self) -> str | None:
        try:
            found = self.engine.query(
                f"SELECT format_version, edition FROM {self._schema}.manifest "
                "WHERE producer = 'cfsql'"
            )
        except EngineError:
            return None
        if len(found) != 1 or not re.fullmatch("[0-9a-f]{8}", str(found[0][1])):
            return None
        version, edition = found[0]
        if version > FORMAT_VERSION:
            raise SpecificationError(
                f"A newer cfsql published `{self.name}`. Upgrade, or use another name."
            )
        return str(edition)

    def _create_schema(self) -> None:
        try:
            self.engine.query(f"CREATE SCHEMA {self._schema}")
        except EngineError as error:
            if "exists" not in str(error).lower():
                raise EngineError(f"Cannot create the schema `{self.name}`. {error}") from None
            raise SpecificationError(
                f"The schema `{self.name}` exists, and cfsql did not publish it. Choose a new name."
            ) from None

    def write(
        self, rows: str, frames: Mapping[str, pa.Table], views: Callable[[str], Mapping[str, str]]
    ) -> None:
        """`views` gives the queries of the row-level views, from the name of the table of rows."""
        engine, schema = self.engine, self._schema
        previous = self._previous_edition()
        with ExitStack() as loaded:
            tables = {"rows": rows}
            for name, frame in frames.items():
                temporary = engine.load(name, frame)
                loaded.callback(engine.drop, temporary)
                tables[name] = rows_of(temporary)
            own = {name: f"{self._within_views}{name}_{self.edition}" for name in tables}
            queries = {**views(own["rows"]), **{name: rows_of(own[name]) for name in frames}}
            with engine.transaction() as undo:
                if previous is None:
                    self._create_schema()
                    undo(f"DROP SCHEMA {schema}")
                for name, query in tables.items():
                    undo(f"DROP TABLE IF EXISTS {schema}.{name}_{self.edition}")
                    engine.query(f"CREATE TABLE {schema}.{name}_{self.edition} AS {query}")
                for name, query in queries.items():
                    engine.replace_view(f"{schema}.{name}", query, bool(previous), undo)
                if previous and engine.has_transactions:
                    self._drop_tables(previous)
        if previous and not engine.has_transactions:
            self._drop_tables(previous)

    def _drop_tables(self, edition: str) -> None:
        for name in _TABLES:
            self.engine.query(f"DROP TABLE IF EXISTS {self._schema}.{name}_{edition}")
