"""The levels of the treatment, as users name them and as results show them."""

from __future__ import annotations

from collections.abc import Collection
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

from cfsql.errors import DataError, SpecificationError, listing, suggestion

if TYPE_CHECKING:
    from cfsql.data.variables import Factor

# The code of a level, or None for every row.
Arm = int | None


def arm_text(level: object) -> str:
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def yes_or_no(level: object) -> bool | None:
    return {"yes": True, "y": True, "no": False, "n": False}.get(str(level).lower())


def _is_same(treatment: Factor, level: object, wanted: object) -> bool:
    """A label also goes by its code; and yes and no by any letter case, or by 1 and 0."""
    if level in treatment.codes:
        return treatment.codes[level] == wanted
    is_answer = all(yes_or_no(own) is not None for own in treatment.known_levels)
    return is_answer and yes_or_no(level) in (yes_or_no(wanted), wanted)


def find_arm(treatment: Factor, wanted: object, option: str) -> int:
    """The code of a level, given as itself or as a result shows it."""
    wanted = wanted.item() if isinstance(wanted, np.generic) else wanted
    if isinstance(wanted, Collection) and not isinstance(wanted, str):
        raise SpecificationError(f"`{option}` must be one level of `{treatment.text}`.")
    wanted = float(wanted) if isinstance(wanted, Decimal) else wanted
    for code, level in enumerate(treatment.known_levels):
        if level == wanted or arm_text(level) == arm_text(wanted):
            return code
    for code, level in enumerate(treatment.known_levels):
        if _is_same(treatment, level, wanted):
            return code
    if not treatment.levels:
        raise DataError(f"There are 0 rows with a value of `{treatment.text}`. Check the data.")
    raise SpecificationError(
        f"`{option}` is {wanted!r}, and 0 rows have that level of `{treatment.text}`. "
        + suggestion(wanted, treatment.known_levels)
    )


def treated_arm(treatment: Factor, given: object) -> int:
    """By default 1, true or yes; but not among levels such as 1 and 2, where 1 may be a control."""
    levels = treatment.known_levels
    meant = [treatment.codes.get(level, level) for level in levels]
    meant = [own if yes_or_no(own) is None else yes_or_no(own) for own in meant]
    if given is None and not (1 in meant and (0 in meant or meant == [1])):
        raise SpecificationError(
            f"Say which level of `{treatment.text}` is the treated one, with `Study(treated=)`. "
            f"Choose from {listing(levels)}."
        )
    return find_arm(treatment, 1 if given is None else given, "treated")
