"""The values of a `Known` model, for one arm."""

import math
from collections.abc import Mapping

from cfsql.builder.compose import combine, number, only
from cfsql.builder.nodes import ONE, Node
from cfsql.data.arms import find_arm, treated_arm
from cfsql.data.cohort import Cohort
from cfsql.data.values import check_probability
from cfsql.errors import SpecificationError
from cfsql.nuisance.models import Known, Model


def _node(cohort: Cohort, model: Model, value: float | str, is_probability: bool) -> Node:
    if not isinstance(value, str):
        if is_probability and not 0 <= value <= 1:
            raise SpecificationError(f"`{model.option}` is a risk, and cannot be {value!r}.")
        return number(value)
    variable = cohort.stack.catalog.number(value)
    usable = cohort.is_usable(variable)
    if is_probability:
        what = f"the probability of `{model.option}`"
        check_probability(cohort, variable.node, usable, value, what)
    return only(usable, variable.node, number(0.5))


def _by_arm(cohort: Cohort, model: Model) -> dict[int, float | str] | None:
    assert isinstance(model.given, Known)
    value = model.given.value
    if not isinstance(value, Mapping):
        return None
    if cohort.stack.treatment is None or model.option == "selection_model":
        raise SpecificationError(f"`{model.option}` has no arms. Give `Known` a single value.")
    return {find_arm(cohort.treatment, level, model.option): v for level, v in value.items()}


def known_value(cohort: Cohort, model: Model, arm: int | None, is_probability: bool) -> Node:
    values = _by_arm(cohort, model)
    if values is None:
        return _node(cohort, model, model.known_values[0], is_probability)
    assert arm is not None
    if arm not in values:
        level = cohort.treatment.level(arm)
        raise SpecificationError(f"`{model.option}` has no known value for the arm {level!r}.")
    return _node(cohort, model, values[arm], is_probability)


def known_chance(cohort: Cohort, model: Model, arm: int, arms: list[int], treated: object) -> Node:
    """The chance of an arm, in a sample that has `arms`."""
    if (values := _by_arm(cohort, model)) is not None:
        numbers = [value for value in values.values() if not isinstance(value, str)]
        if sum(numbers) > 1.02:  # 0.33 and 0.67 may be rounded up
            raise SpecificationError(f"The chances of `{model.option}` add up to {sum(numbers):g}.")
        return known_value(cohort, model, arm, is_probability=True)
    (value,) = model.known_values
    if not isinstance(value, str) and math.isclose(value * len(arms), 1):
        return number(value)
    if len(arms) > 2 or treated_arm(cohort.treatment, treated) not in arms:
        raise SpecificationError(
            f"One chance is for two arms, of which one is `treated=`. Give `{model.option}` each "
            "arm's chance, as `Known({level: chance})`."
        )
    chance = known_value(cohort, model, arm, is_probability=True)
    if arm == treated_arm(cohort.treatment, treated):
        return chance
    return combine("a - b", a=ONE, b=chance)
