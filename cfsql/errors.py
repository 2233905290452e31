"""The errors and the warning that cfsql raises, and the wording that they share."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral
from typing import Any, NamedTuple


class Error(Exception):
    """The base of every error that cfsql raises."""


class SpecificationError(Error):
    """An argument is unknown, incomplete, or at odds with another."""


class DataError(Error):
    """The data cannot be read, or hold values that cannot be analysed."""


class PositivityError(DataError):
    """Part of the target has nobody in the source arm to stand in for it."""


class ConvergenceError(Error):
    """A nuisance model has no stable fit."""


class EngineError(Error):
    """The database refused a statement, or went away."""


class OutputError(Error):
    """A file or a folder cannot be written."""


class AnalysisWarning(UserWarning):
    """A result stands, but needs care. Its `notes` keep the same text."""


class Problem(NamedTuple):
    """Something wrong with the data, as `check` lists it."""

    message: str
    sample: str | None = None
    column: str | None = None
    rows: int | None = None
    severity: str = "error"


def count(number: float, noun: str) -> str:
    """For example "1 row" and "4,112 rows"."""
    return f"{number:,.0f} {noun if number == 1 else plural(noun)}"


def plural(noun: str) -> str:
    """Of a phrase about a row, such as "trial row with `a` = 1", or else of its last word."""
    found, changes = re.subn(r"\brow\b", "rows", noun, count=1)
    return found if changes else f"{noun}s"


def people(number: float) -> str:
    return "1 person" if number == 1 else f"{number:,.0f} people"


def listing(names: Iterable[object], most: int = 10) -> str:
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def suggestion(wanted: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest of the known names, or else lists them."""
    names = list(known)
    folded = {str(name).casefold(): name for name in names}
    nearest = get_close_matches(str(wanted).casefold(), folded, n=1)
    if nearest:
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"Choose from {listing(names)}."


def require_choice(option: str, value: object, choices: Iterable[str]) -> None:
    names = list(choices)
    if not isinstance(value, str) or value not in names:
        raise SpecificationError(f"`{option}` cannot be {value!r}. {suggestion(value, names)}")


def require_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise SpecificationError(
            f"{purpose} needs cfsql's `{extra}` extra. In a clone of cfsql, install it with "
            f'`pip install ".[{extra}]"`.'
        ) from None


def whole_number(option: str, value: object, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        raise SpecificationError(
            f"`{option}` must be a whole number from {least} to {most:,}, and not {value!r}."
        )
    return int(value)
