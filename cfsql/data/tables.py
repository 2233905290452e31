"""The forms that data come in, each as a relation with named, typed columns."""

from __future__ import annotations

import glob
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import duckdb
import polars as pl
import sqlglot
from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data.arms import yes_or_no
from cfsql.data.expressions import column
from cfsql.engines.base import NUMBERS, Engine, Kind
from cfsql.errors import DataError, EngineError, SpecificationError, listing, suggestion

if TYPE_CHECKING:
    import pyarrow as pa

_LONGEST_NAME = 63  # in PostgreSQL, in bytes


class Table(ABC):
    """Data on an engine. `kinds` holds the columns that have been opened."""

    def __init__(self, engine: Engine, names: Sequence[str]) -> None:
        self.engine = engine
        self.names = list(names)
        self.kinds: dict[str, Kind] = {}
        # Columns of numbers that are declared to be categories.
        self.categorical: set[str] = set()
        # By column: the label of each code; how it spells yes and no; and why its type is in doubt.
        self.labels: dict[str, dict[float, str]] = {}
        self.answers: dict[str, dict[bool, str]] = {}
        self.doubts: dict[str, str] = {}
        # SQL ignores letter case, so `x` and `X` need names of their own.
        self.physical: dict[str, str] = {}
        taken: set[str] = set()
        for position, name in enumerate(names):
            free = 0 < len(name.encode()) <= _LONGEST_NAME and name.casefold() not in taken
            self.physical[name] = name if free else f"{name[:10]}_column{position}"
            taken.add(name.casefold())

    def open(self, names: Collection[str]) -> None:  # noqa: B027
        """Make these columns ready to be read, beside those that already are."""

    @property
    def origin(self) -> Table:
        """Where the columns are first read and typed."""
        return self

    def origin_names(self, names: Collection[str]) -> list[str]:
        """The columns of `origin` that these are made from."""
        return list(names)

    def is_categorical(self, name: str) -> bool:
        return self.origin_name(name) in self.origin.categorical

    def origin_name(self, name: str) -> str:
        """The column of `origin` that this one is, if it is one as it stands."""
        return name

    def receive(self, names: Collection[str]) -> None:  # noqa: B027
        """Take over these columns from `origin`, once they are open there."""

    def require_clear(self, name: str) -> None:
        """Refuse a column whose values leave open whether it is a number or a factor."""
        if doubt := self.origin.doubts.get(self.origin_name(name)):
            raise DataError(doubt)

    def labels_of(self, name: str) -> dict[float, str]:
        return self.origin.labels.get(self.origin_name(name), {})

    def stored_as(self, name: str, text: str) -> object:
        """The code of a label, or the column's own spelling of yes or no."""
        if labels := self.labels_of(name):
            codes = {label: code for code, label in labels.items()}
            if text not in codes:
                raise SpecificationError(
                    f"`{name}` has no label {text!r}. {suggestion(text, codes)}"
                )
            return float(codes[text])
        answers, answer = self.origin.answers.get(self.origin_name(name), {}), yes_or_no(text)
        return text if answer is None else answers.get(answer, text)

    def lazy_frame(self) -> pl.LazyFrame | None:
        """The opened columns under their own names, if Polars can read them in the same order."""
        return None

    @abstractmethod
    def relation(self) -> Tree:
        """What to select from."""

    def script_relation(self, dialect: str) -> Tree | None:
        """What a user's script in this dialect selects from, if it can reach the data."""
        return self.relation()


def describe(engine: Engine, relation: Tree) -> list[tuple[str, Kind]]:
    return engine.kinds(exp.select("*").from_(relation).sql(engine.dialect))


def require_same_columns(files: Mapping[str, Sequence[str]]) -> None:
    """In any order, and in any letter case."""
    (first, wanted), *others = (
        (file, {n.casefold() for n in own if n}) for file, own in files.items()
    )
    for name, found in others:
        if found != wanted:
            raise DataError(
                f"{first} and {name} differ in the columns {listing(sorted(found ^ wanted), 5)}. "
                "The files of one pattern need the same."
            )


def file_argument(path: Path) -> Tree:
    return exp.Literal.string(glob.escape(str(path)))


class Stored(Table):
    """A relation that the engine reads where it lies."""

    def __init__(self, engine: Engine, relation: Tree, names: Sequence[str] | None = None) -> None:
        found = describe(engine, relation)
        super().__init__(engine, names or [name for name, _ in found])
        self._relation = relation
        self.physical = {name: own for name, (own, _) in zip(self.names, found, strict=True)}
        self.kinds = {name: kind for name, (_, kind) in zip(self.names, found, strict=True)}

    def relation(self) -> Tree:
        return self._relation.copy()


class Parquet(Stored):
    def __init__(self, engine: Engine, paths: Sequence[Path]) -> None:
        self._paths = paths
        # By name, as each file's numbers would else be rounded to the types of the first.
        options = {"hive_partitioning": False} | ({"union_by_name": True} if paths[1:] else {})
        files = exp.array(*map(file_argument, paths)) if paths[1:] else file_argument(paths[0])
        named = [
            exp.EQ(this=exp.var(name), expression=exp.convert(v)) for name, v in options.items()
        ]
        reader = exp.Anonymous(this="read_parquet", expressions=[files, *named])
        names = {}
        try:
            for path in paths:
                names[path.name] = _scan(path).collect_schema().names()
            require_same_columns(names)
            super().__init__(engine, exp.Table(this=reader), next(iter(names.values())))
        except (EngineError, pl.exceptions.PolarsError) as error:
            raise DataError(f"{path.name} cannot be read as Parquet. {error}") from None

    def script_relation(self, dialect: str) -> Tree | None:
        return self.relation() if dialect == "duckdb" else None

    def lazy_frame(self) -> pl.LazyFrame | None:
        return None if self._paths[1:] else _scan(self._paths[0])


def _scan(path: Path) -> pl.LazyFrame:
    return pl.scan_parquet(path, glob=False, hive_partitioning=False)


def table_or_query(engine: Engine, text: str) -> Table:
    """A table's name, or a SELECT, in the engine's own dialect."""
    relation: Tree = exp.Table(this=exp.Identifier(this=text, quoted=True))
    try:
        statements = sqlglot.parse(text, dialect=engine.dialect)
    except sqlglot.errors.SqlglotError:
        statements = []
    first = statements[0] if statements else None
    if (
        isinstance(first, exp.Query)
        and not any(statements[1:])
        and not first.find(exp.DML, exp.Into)
    ):
        relation = first.subquery("source")
    elif isinstance(first, exp.Column | exp.Dot) and len(statements) == 1:
        relation = exp.to_table(text, dialect=engine.dialect)
    try:
        return Stored(engine, relation)
    except EngineError as error:
        raise DataError(
            f"{text!r} is not a table or one SELECT that the connection can read. {error}"
        ) from None


class Frame(Table):
    """Data in this process. Only the columns that a study reads are handed to the engine."""

    def __init__(
        self,
        engine: Engine,
        names: Sequence[str],
        take: Callable[[list[str]], pa.Table],
    ) -> None:
        super().__init__(engine, names)
        self._take = take
        self._loaded: str | None = None
        self._frame: pa.Table = None

    def open(self, names: Collection[str]) -> None:
        if self._loaded and set(names) <= set(self.kinds):
            return
        wanted = [name for name in self.names if name in names or name in self.kinds]
        wanted = wanted or self.names[:1]
        self._frame = self._take(wanted)
        frame = self._frame.rename_columns([self.physical[name] for name in wanted])
        # An earlier copy stays, as the scripts of earlier results may read it.
        self._loaded = self.engine.load("frame", frame)
        found = describe(self.engine, self.relation())
        self.categorical = {f.name for f in self._frame.schema if hasattr(f.type, "index_type")}
        self.kinds = {name: kind for name, (_, kind) in zip(wanted, found, strict=True)}

    def lazy_frame(self) -> pl.LazyFrame:
        numbers = [
            name
            for name, kind in self.kinds.items()
            if kind in NUMBERS and name not in self.categorical
        ]
        return pl.DataFrame(self._frame.select(numbers)).lazy()

    def relation(self) -> Tree:
        assert self._loaded
        return exp.table_(self._loaded)

    def script_relation(self, dialect: str) -> Tree | None:
        return self.relation() if self.engine.borrowed and dialect == self.engine.dialect else None


def frame(engine: Engine, data: Any) -> Table:
    """A Polars, pandas or Arrow frame, or a DuckDB relation."""
    take: Callable[[list[str]], pa.Table]
    if isinstance(data, duckdb.DuckDBPyRelation):
        names = data.columns
        take = lambda wanted: _from_relation(data, wanted)  # noqa: E731
    elif isinstance(data, pl.DataFrame | pl.LazyFrame):
        lazy = data.clone().lazy()
        names = lazy.collect_schema().names()
        take = lambda wanted: _from_polars(lazy, [names.index(n) for n in wanted])  # noqa: E731
    elif type(data).__module__.startswith("pandas") and hasattr(data, "columns"):
        names = [str(name) for name in data.columns]
        own = data.copy(deep=False).set_axis(names, axis="columns")
        take = lambda wanted: _from_pandas(own, wanted)  # noqa: E731
    elif hasattr(data, "__arrow_c_stream__") and hasattr(data, "schema"):
        import pyarrow as pa

        table = pa.RecordBatchReader.from_stream(data).read_all()
        names, take = table.column_names, table.select
    else:
        raise SpecificationError(
            "Data must be a file, a Polars, pandas or Arrow frame, a DuckDB relation, or a table "
            f"or SELECT on `con=`, and not a {type(data).__name__}."
        )
    return Frame(engine, names, take)


def _from_polars(data: pl.LazyFrame, positions: list[int]) -> pa.Table:
    widened = {pl.Int128: pl.Decimal(38, 0), pl.UInt128: pl.Decimal(38, 0), pl.Float16: pl.Float32}
    return data.select(pl.nth(positions)).cast(widened).collect().to_arrow()  # type: ignore[arg-type]


def _from_relation(data: duckdb.DuckDBPyRelation, names: list[str]) -> pa.Table:
    try:
        return data.project(
            ", ".join(column(name).sql("duckdb") for name in names)
        ).to_arrow_table()
    except duckdb.Error as error:
        raise DataError(f"The relation cannot be read. {str(error).splitlines()[0]}") from None


def _from_pandas(data: Any, names: list[str]) -> pa.Table:
    import pyarrow as pa

    arrays = []
    for name in names:
        values = data[name]
        if hasattr(values, "cat") and values.cat.categories.dtype.kind == "O":
            values = values.cat.rename_categories([str(level) for level in values.cat.categories])
        elif values.dtype == "float16":
            values = values.astype("float32")
        try:
            arrays.append(
                pa.array(
                    values.sparse.to_dense() if hasattr(values, "sparse") else values,
                    from_pandas=True,
                )
            )
        except (pa.ArrowException, TypeError):
            raise DataError(f"`{name}` mixes values of several types. Give it one type.") from None
    return pa.table(arrays, names=names)
