"""Every combination of some values of a model's predictors."""

import math
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import numpy as np

from cfsql.data.expressions import find_name
from cfsql.errors import SpecificationError, suggestion
from cfsql.prediction.encoding import Encoding
from cfsql.results import COLUMNS


def grid_of(
    encoding: Encoding, given: Mapping[str, Any], most: int
) -> tuple[list[str], dict[str, list[Any]]]:
    """What a result calls each column, and the columns. Those not given have their usual values."""
    if not isinstance(given, Mapping):
        raise SpecificationError(
            "Give the predictors' values as a dict, such as {'age': [50, 70]}."
        )
    axes = {}
    for name, values in given.items():
        if not (column := find_name(str(name), encoding.columns)):
            raise SpecificationError(
                f"`{name}` is not a predictor of the model. {suggestion(name, encoding.columns)}"
            )
        is_many = isinstance(values, Iterable) and not isinstance(values, str)
        own = list(values) if is_many else [values]
        axes[column] = [v.item() if isinstance(v, np.generic) else v for v in own]
    for column in encoding.columns:
        if not axes.setdefault(column, encoding.usual.get(column, [])):
            raise SpecificationError(f"Give one value or more of `{column}` to predict at.")
    if (size := math.prod(map(len, axes.values()))) > most:
        raise SpecificationError(
            f"The grid would have {size:,} points, and the limit is {most:,}. Give fewer values "
            "for some predictors."
        )
    points = list(product(*axes.values()))
    names = [f"({name})" if name in COLUMNS else name for name in axes]
    return names, {name: [point[at] for point in points] for at, name in enumerate(axes)}
