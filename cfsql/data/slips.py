"""Refuses factors whose levels look like slips of typing, and says where a file has them."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from sqlglot import exp

from cfsql.data.catalog import Catalog
from cfsql.data.delimited import Delimited
from cfsql.data.variables import Factor
from cfsql.errors import DataError

_MOST_GROUPS_OF_NUMBERS = 12
_MEASURED = re.compile(r"(EUR |USD |GBP |CHF |\W*)\d[\d.,' ]*(\D+[23]?)?")


def require_distinct_levels(catalog: Catalog, factor: Factor) -> None:
    """In a text file, `Male` beside `male` is more likely a slip than two levels."""
    clash = _clashing_levels(factor.known_levels)
    first, second = (_place(catalog, factor.text, level) for level in clash) if clash else ("", "")
    if clash and (first or second):
        raise DataError(
            f"`{factor.text}` has both {clash[0]!r}{first} and {clash[1]!r}{second}. Merge "
            f"them, as `lower({factor.text})` may, or write `CAST({factor.text} AS TEXT)` if "
            "they are two levels."
        )


def require_no_number(catalog: Catalog, factor: Factor) -> None:
    """A few such levels may be groups, as "<65" and "65+" are. Many are measurements."""
    numbers, text = _numeric_levels(factor.known_levels), factor.text
    written = catalog.written(text)
    is_declared = any(one.table.is_categorical(tree.name) for one, tree in written.items())
    if len(numbers) > _MOST_GROUPS_OF_NUMBERS and not is_declared:
        odd = min(
            factor.known_levels,
            key=lambda own: (own in numbers, own.replace(".", "").isdigit()),
        )
        place = _place(catalog, text, odd)
        raise DataError(
            f"`{text}` holds numbers, but as text, such as {odd[:20]!r}{place}. Convert it "
            f"with `Source(columns=)`, or use `factor({text})` if the values are codes."
        )


def _place(catalog: Catalog, text: str, value: str) -> str:
    """Where a text file has a value of a column."""
    for one, tree in catalog.written(text).items():
        file, name = one.table.origin, one.table.origin_name(tree.name)
        if (
            isinstance(file, Delimited)
            and isinstance(tree, exp.Column)
            and name
            and (found := file.place(name, value))
        ):
            return f" ({found})"
    return ""


def _numeric_levels(levels: Sequence[Any]) -> list[str]:
    """The levels that are numbers, perhaps with a mark or unit; none, if any is a code."""
    texts = [level for level in levels if isinstance(level, str)]
    is_coded = any(re.fullmatch(r"0\d+|\d{16,}", level) for level in texts)
    return [] if is_coded else [level for level in texts if _MEASURED.fullmatch(level)]


def _clashing_levels(levels: Sequence[Any]) -> tuple[str, str] | None:
    """Two levels that differ only in letter case, spacing, a final full stop or Unicode form."""
    seen: dict[str, str] = {}
    for level in levels:
        if isinstance(level, str):
            word = "".join(unicodedata.normalize("NFKC", level).casefold().split()).rstrip(".")
            if seen.setdefault(word, level) != level:
                return seen[word], level
    return None
