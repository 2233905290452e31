"""`Uptake` and `Strategy`: what `under` can be, beside a level of the treatment."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import numpy as np

from cfsql.data.arms import Arm, arm_text
from cfsql.errors import SpecificationError


@dataclass(frozen=True)
class Uptake:
    """Each person is treated by chance.

    Args:
        chance: Of the study's `treated` level: a number, a column or an expression. With more
            than two arms, a dict of those by level, which add up to 1.
        name: What results call it.
    """

    chance: float | str | Mapping[object, float | str]
    _: KW_ONLY
    name: str | None = None

    def __post_init__(self) -> None:
        for value in self.values or [None]:  # type: ignore[list-item]
            if not isinstance(value, str) and not (isinstance(value, Real) and 0 <= value <= 1):
                raise SpecificationError(
                    f"`Uptake` takes a chance in [0, 1], or SQL for one, and not {value!r}."
                )

    @property
    def values(self) -> list[float | str]:
        return list(self.chance.values()) if isinstance(self.chance, Mapping) else [self.chance]

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        if isinstance(self.chance, Mapping):
            shown = ", ".join(f"{arm_text(level)}: {own}" for level, own in self.chance.items())
            return self.name or f"uptake {shown}"
        return self.name or f"uptake {self.chance}"


@dataclass(frozen=True)
class Strategy:
    """A rule for the treatment at every visit.

    Args:
        rule: A level, which is then sustained; or SQL over a person's history. That is either a
            condition, to give the study's `treated` level, or an expression for the level.
            `lag(x)` is the previous visit's value, and `max(x)` the greatest so far.
        stay: Stay on the `treated` level once it is started, whatever the rule says later.
        name: What results call it.
    """

    rule: str | float | bool
    _: KW_ONLY
    stay: bool = False
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.rule, str | Real | np.bool_):
            raise SpecificationError(
                f"A `Strategy` is a level or SQL, and not a {type(self.rule).__name__}."
            )
        if not isinstance(self.stay, bool):
            raise SpecificationError(f"`stay` must be True or False, and not {self.stay!r}.")

    def __str__(self) -> str:
        rule = self.rule if isinstance(self.rule, str) else f"always {arm_text(self.rule)}"
        return self.name or f"{rule}{', then stay' * self.stay}"


Policy = Uptake | Strategy
Under = Arm | Policy
