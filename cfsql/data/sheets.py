"""A sheet of a workbook, whose cells are then read just as a text file's are."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from cfsql.data.text_file import TextFile
from cfsql.errors import DataError, SpecificationError, listing, require_extra, suggestion


class Sheet(TextFile):
    delimiters, line, is_utf8 = "\t", "row", False

    def __init__(self, path: Path, sheet: str | None) -> None:
        calamine = require_extra("python_calamine", "files", f"Reading {path.name}")
        try:
            with calamine.CalamineWorkbook.from_path(path) as book:
                rows = _chosen(book, path.name, sheet).to_python(skip_empty_area=False)
        except (calamine.CalamineError, OSError) as error:
            raise DataError(f"{path.name} cannot be read as a workbook: {error}") from None
        copy = io.StringIO()
        csv.writer(copy, delimiter="\t", lineterminator="\n").writerows(map(_cells, rows))
        self._text = copy.getvalue()
        super().__init__(path, "utf-8")

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        yield io.StringIO(self._text)


def _chosen(book: Any, name: str, sheet: str | None) -> Any:
    read = partial(book.get_sheet_by_name, load_merged_cells=False)
    if sheet is not None:
        if sheet not in book.sheet_names:
            raise SpecificationError(
                f"{name} has no sheet {sheet!r}. {suggestion(sheet, book.sheet_names)}"
            )
        return read(sheet)
    sheets = [read(own) for own in book.sheet_names]
    first, *others = [own for own in sheets if own.height] or sheets[:1]
    if others:
        raise SpecificationError(
            f"{name} has the sheets {listing(own.name for own in (first, *others))}. Say which "
            "has the data, with `Source(sheet=)`."
        )
    return first


def _cells(row: list[object]) -> list[object]:
    """A workbook keeps every number as a double."""
    return [
        int(cell) if isinstance(cell, float) and cell.is_integer() else " ".join(str(cell).split())
        for cell in row
    ]
