"""Apache Spark. A study's relations are cached temporary views in the session that it borrows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from py4j.protocol import Py4JError
from pyspark import cloudpickle
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession, functions, types
from pyspark.sql.classic.dataframe import DataFrame as JvmFrame

from cfsql.builder import text
from cfsql.builder.relations import relation
from cfsql.engines import kernel
from cfsql.engines.base import ONES, Engine, Kind, Product, Row, Undo
from cfsql.engines.kernel import Crossed
from cfsql.errors import EngineError

# Past this many sums, Spark takes longer to compile a query than NumPy takes to run it.
MOST_SQL_SUMS = 300
_MOST_BUCKETS = 1024
_KINDS: list[tuple[Any, Kind]] = [
    (types.IntegralType, "integer"),
    (types.FloatType, "single"),
    (types.NumericType | types.NullType, "number"),
    (types.BooleanType, "boolean"),
    (types.StringType | types.CharType | types.VarcharType, "text"),
]

# Executors then need NumPy, and not cfsql.
cloudpickle.register_pickle_by_value(kernel)  # type: ignore[no-untyped-call]


class Spark(Engine):
    dialect = "spark"
    borrowed = True
    has_percentiles = False
    has_transactions = False
    row_id = "MONOTONICALLY_INCREASING_ID()"
    rows_for_pilot = 3_000_000
    runs_python = True
    views_need_their_sources = True

    def __init__(self, session: SparkSession) -> None:
        super().__init__()
        self._session = session
        self._known_edges: dict[str, list[float]] = {}
        self._checkpoints: dict[str, DataFrame] = {}

    def _has_ended(self) -> bool:
        if hasattr(self._session, "is_stopped"):  # Spark Connect
            return bool(self._session.is_stopped)
        return self._session.sparkContext._jsc is None

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (PySparkException, Py4JError, ConnectionError) as error:
            if isinstance(error, ConnectionError) or self._has_ended():
                raise EngineError(
                    "The Spark session has ended. Start one, and open a new study."
                ) from None
            # Later lines hold the statement and a Java stack trace.
            lines = str(error).strip().splitlines() or [type(error).__name__]
            first = lines[1] if len(lines) > 1 and "while calling" in lines[0] else lines[0]
            raise EngineError(f"Spark: {first.lstrip(': ')[:400]}") from None

    def query(self, sql: str) -> list[Row]:
        with self._translated():
            return [tuple(row) for row in self._session.sql(sql).collect()]

    def kinds(self, sql: str) -> list[tuple[str, Kind]]:
        with self._translated():
            fields = self._session.sql(sql).schema.fields
        return [
            (field.name, next((k for t, k in _KINDS if isinstance(field.dataType, t)), "other"))
            for field in fields
        ]

    def _materialise(self, name: str, sql: str) -> None:
        self.query(f"CACHE TABLE {name} AS {sql}")

    def checkpoint(self, purpose: str, sql: str) -> str:
        """A cached table keeps its whole plan, so such a chain would double it at each step."""
        name = self._new_name(purpose)
        with self._translated():
            self._checkpoints[name] = self._session.sql(sql).localCheckpoint()
            self._checkpoints[name].createTempView(name)
        return name

    def _load(self, name: str, frame: pa.Table) -> None:
        with self._translated():
            self._session.createDataFrame(frame).createTempView(name)

    def arrow(self, sql: str) -> pa.Table:
        with self._translated():
            return self._session.sql(sql).toArrow()

    def scored(self, sql: str, scorer: Callable[[Any], Any]) -> str:
        cloudpickle.register_pickle_by_value(sys.modules[scorer.__module__])  # type: ignore[no-untyped-call]

        def of_partition(batches: Any) -> Iterator[pa.RecordBatch]:
            for batch in filter(len, batches):
                matrix = np.array(
                    [c.to_numpy(zero_copy_only=False) for c in batch.columns[1:]], float
                )
                yield pa.record_batch([batch[0], scorer(matrix)], names=["row_id", "value"])

        name = self._new_name("scores")
        with self._translated():
            # Numbering leaves all rows in one partition.
            rows = self._session.sql(sql).repartition("row_id")
            rows.mapInArrow(of_partition, "row_id BIGINT, value DOUBLE").createTempView(name)
        return name

    def _drop(self, name: str) -> None:
        with suppress(EngineError), self._translated():  # it goes with its session
            self._session.catalog.dropTempView(name)
            # Spark Connect frees a checkpoint with its frame. A local JVM would wait for its
            # garbage collector.
            if isinstance(frame := self._checkpoints.pop(name, None), JvmFrame):
                frame._jdf.logicalPlan().rdd().unpersist(False)

    @contextmanager
    def transaction(self) -> Iterator[Undo]:
        statements: list[str] = []
        try:
            yield statements.append
        except BaseException:
            for statement in reversed(statements):
                with suppress(EngineError):
                    self.query(statement)
            raise

    def replace_view(self, name: str, sql: str, exists: bool, undo: Undo) -> None:
        if exists:
            ((definition,),) = self.query(f"SHOW CREATE TABLE {name}")
            undo(definition.replace("CREATE VIEW", "CREATE OR REPLACE VIEW", 1))
        else:
            undo(f"DROP VIEW IF EXISTS {name}")
        self.query(f"CREATE OR REPLACE VIEW {name} AS {sql}")

    def _edges(self, scores: str) -> list[float]:
        if scores not in self._known_edges:
            with self._translated():
                partitions = self._session.conf.get("spark.sql.shuffle.partitions") or ""
            buckets = min(max(int(partitions) if partitions.isdigit() else 200, 8), _MOST_BUCKETS)
            shares = ", ".join(text.double(at / buckets, self.dialect) for at in range(1, buckets))
            query = text.aggregate(scores, [f"PERCENTILE_APPROX(g, ARRAY({shares}))"])
            self._known_edges[scores] = sorted(set(self.query(query)[0][0]))
        return self._known_edges[scores]

    def running_sums(self, masses: str, repeat: Mapping[str, int], scores: str) -> str:
        """In buckets of about equal size, as one window would send all rows to one executor."""
        bucket = text.bucket("g", self._edges(scores), self.dialect)
        bucketed = text.aggregate(masses, ["*", f"{bucket} AS bucket"])
        return relation("order/running_sums_in_buckets", self.dialect, {"masses": bucketed}, repeat)

    def cross(self, sql: str, products: Sequence[Product], by: Sequence[str]) -> Crossed:
        shapes = [(len(product.left), len(product.right)) for product in products]
        sizes = [left * right for left, right in shapes]
        if sum(sizes) <= MOST_SQL_SUMS:
            return super().cross(sql, products, by)
        with self._translated():
            rows = _sum_partitions(self._session.sql(sql), products, by, shapes).collect()
        groups = {key: at for at, key in enumerate(dict.fromkeys(tuple(row[0]) for row in rows))}
        sums = np.zeros((len(groups), sum(sizes)))
        for key, place, value in rows:
            sums[groups[tuple(key)], place] = value
        parts = np.split(sums, np.cumsum(sizes)[:-1], axis=1)
        return list(groups), [p.reshape(-1, *shape) for p, shape in zip(parts, shapes, strict=True)]


def _sum_partitions(
    rows: DataFrame, products: Sequence[Product], by: Sequence[str], shapes: list[tuple[int, int]]
) -> DataFrame:
    """Each executor sums its partitions with NumPy, and Spark adds up those sums."""
    plain, ones, codes = [tuple(product[:3]) for product in products], ONES, list(by)

    def of_batch(batch: pa.RecordBatch) -> kernel.Groups:
        columns = {name: batch[name].to_numpy(zero_copy_only=False) for name in batch.schema.names}
        columns[ones] = np.ones(len(batch))
        sides = {side for product in plain for side in product[:2]}
        matrices = {side: np.array([columns[name] for name in side], float) for side in sides}
        factors = [kernel.Factors(matrices[a], matrices[b], columns[w]) for a, b, w in plain]
        return kernel.cross([columns[name] for name in codes], factors)

    def of_partition(batches: Any) -> Iterator[pa.RecordBatch]:
        groups, sums = kernel.combine((of_batch(batch) for batch in batches if len(batch)), shapes)
        flat = [np.concatenate([part[at].ravel() for part in sums]) for at in range(len(groups))]
        columns = [pa.array(groups, pa.list_(pa.int32())), pa.array(flat, pa.list_(pa.float64()))]
        yield pa.record_batch(columns, names=["key", "sums"])

    partial = rows.mapInArrow(of_partition, "key ARRAY<INT>, sums ARRAY<DOUBLE>")
    return partial.select("key", functions.posexplode("sums")).groupBy("key", "pos").sum("col")
