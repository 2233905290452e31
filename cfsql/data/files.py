"""Opens data in whatever form they come, and files by their suffixes."""

import glob
import os
import re
from pathlib import Path

from cfsql.data import tables
from cfsql.data.delimited import Delimited
from cfsql.data.labelled import READERS, Labelled
from cfsql.data.sheets import Sheet
from cfsql.data.source import Source
from cfsql.data.tables import Table
from cfsql.data.text_file import TextFile
from cfsql.engines.connect import Connections
from cfsql.errors import DataError, SpecificationError, suggestion

MOST_FILES = 1_000
_TEXT = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz")
_PARQUET = (".parquet", ".pq")
WORKBOOKS = (".xlsx", ".xls", ".xlsm", ".xlsb", ".ods")


def is_file(data: object) -> bool:
    """By its suffix alone."""
    name = os.fspath(data).lower() if isinstance(data, str | os.PathLike) else ""
    return name.endswith((*_TEXT, *_PARQUET, *WORKBOOKS, *READERS))


def paths_of(data: str | os.PathLike[str]) -> list[Path]:
    """The file of that name, or else those that it matches as a pattern."""
    path = Path(data).expanduser().absolute()
    if path.is_file():
        return [path]
    found = [Path(own) for own in sorted(glob.glob(str(path), recursive=True))]
    # Excel keeps a file that begins with ~$ beside each one that is open.
    found = [own for own in found if own.is_file() and not own.name.startswith("~$")]
    if len(found) > MOST_FILES:
        raise DataError(f"{os.fspath(data)!r} matches over {MOST_FILES:,} files, the limit.")
    if not found:
        others = [own.name for own in path.parent.glob("*") if is_file(own)]
        hint = f" {suggestion(path.name, others)}" if others else ""
        raise DataError(f"There is no file {os.fspath(data)!r}.{hint}")
    return found


def open_table(engines: Connections, source: Source) -> Table:
    data, engine = source.data, engines.reader
    name = os.fspath(data).lower() if isinstance(data, str | os.PathLike) else ""
    if re.match(r"[\w+]+://", name):  # not repeated in the message, as it may hold a password
        raise SpecificationError(
            "Data cannot be a URL. Pass a database as `con=`, and name a table."
        )
    if source.encoding and not name.endswith((*_TEXT, *READERS)):
        raise SpecificationError("`encoding` is for text, Stata, SAS and SPSS files only.")
    if source.sheet is not None and not name.endswith(WORKBOOKS):
        raise SpecificationError("`sheet` is for workbooks only.")
    if not isinstance(data, str | os.PathLike):
        return tables.frame(engine, data)
    if not is_file(data):
        if isinstance(data, str) and engines.database is not None:
            return tables.table_or_query(engines.database, data)
        raise SpecificationError(
            f"{os.fspath(data)!r} is not a CSV, Parquet, Excel, Stata, SAS or SPSS file by its "
            "suffix. For a table or a SELECT, pass the connection as `con=`."
        )
    paths = paths_of(data)
    if name.endswith(_PARQUET):
        return tables.Parquet(engine, paths)
    if name.endswith(WORKBOOKS):
        return Delimited(engine, [Sheet(path, source.sheet) for path in paths])
    if name.endswith(_TEXT):
        return Delimited(engine, [TextFile(path, source.encoding) for path in paths])
    return Labelled(engine, paths, source.encoding)
