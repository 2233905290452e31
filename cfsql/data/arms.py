"""The levels of the treatment, as users name them and as results show them."""

import numpy as np

from cfsql.data.variables import Factor
from cfsql.errors import SpecificationError, suggestion


def arm_text(level: object) -> str:
    return str(int(level) if isinstance(level, float) and level.is_integer() else level)


def find_arm(treatment: Factor, wanted: object, option: str) -> int:
    """The code of a level, given as itself or as a result shows it."""
    wanted = wanted.item() if isinstance(wanted, np.generic) else wanted
    for code, level in enumerate(treatment.known_levels):
        if level == wanted or arm_text(level) == arm_text(wanted):
            return code
    if option == "treated":
        advice = "Say which level is the treated one, with `Study(treated=)`. "
    else:
        advice = ""
    raise SpecificationError(
        f"`{option}` is {wanted!r}, and 0 rows have that level of `{treatment.text}`. {advice}"
        + (suggestion(wanted, treatment.known_levels) if treatment.levels else "It has no values.")
    )
