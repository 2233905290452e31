"""`Source`: one sample, with its own filter, column names and design."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from cfsql.errors import SpecificationError

DESIGN_OPTIONS = ("weights", "strata", "fpc", "cluster", "frequency")


@dataclass(frozen=True, eq=False)
class Source:
    """Data, filtered and harmonised.

    Args:
        data: A file or a pattern of files, a frame, a DuckDB relation, or a table name or SELECT
            on the study's `con`.
        where: A SQL condition that the rows must meet.
        columns: New columns, as `{name: SQL expression}`. They hide columns of the same name.
        encoding: Of a text file that is not UTF-8, UTF-16 or Windows-1252.
        sheet: Of a workbook that has several.
        weights, strata, fpc, cluster, frequency: This sample's design, in place of the study's.
    """

    data: object = field(repr=False)
    _: KW_ONLY
    where: str | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    encoding: str | None = None
    sheet: str | None = None
    weights: str | None = None
    strata: str | None = None
    fpc: str | None = None
    cluster: str | None = None
    frequency: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping) or not all(
            isinstance(n, str) for n in self.columns
        ):
            raise SpecificationError(
                "`columns` is a dict of SQL by name, such as {'age': 'AGE_YEARS'}."
            )
        if not isinstance(self.encoding, str | None):
            raise SpecificationError(
                f"`encoding` is a name, such as 'cp1252', and not {self.encoding!r}."
            )
