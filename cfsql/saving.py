"""Writes files whole or not at all, and tables that no spreadsheet takes for formulas."""

import os
import secrets
from pathlib import Path

import polars as pl

from cfsql.errors import OutputError, SpecificationError

# Where a cell may begin, in any locale's spreadsheet; and then a mark that starts a formula.
_FORMULA = r"(^|[;\t\r\n])(\s*[=+\-@])"


def as_path(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise SpecificationError(f"Expected the path of a file, and got a {type(given).__name__}.")
    return Path(given).expanduser()


def write_whole(path: str | os.PathLike[str], text: str) -> Path:
    """If it fails, what was there stays."""
    target = as_path(path)
    partial = target.parent / f".{secrets.token_hex(8)}.part"
    try:
        partial.write_bytes(text.encode())
        partial.replace(target)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise OutputError(f"Cannot write {os.fspath(path)!r}: {error.strerror}.") from None
    return target


def _inert(texts: pl.Series) -> pl.Series:
    is_number = texts.str.contains(r"^-?[0-9.]+$")
    return texts.zip_with(is_number, texts.str.replace_all(_FORMULA, "$1'$2"))


def as_csv(table: pl.DataFrame) -> str:
    names = _inert(pl.Series(table.columns))
    columns = [_inert(own) if own.dtype == pl.String else own for own in table]
    return pl.DataFrame(dict(zip(names, columns, strict=True))).write_csv()
