"""What a nuisance model is asked, and what it answers."""

from typing import NamedTuple

from cfsql.builder.nodes import EVERYONE, Key, Node
from cfsql.nuisance.support import Group


class Task(NamedTuple):
    """What a model is asked to predict, and from which rows."""

    name: str
    description: str
    response: Node
    rows: Group
    size: float
    family: str = "binomial"
    # In place of the case weight.
    weight: Node | None = None
    # Columns beside the model's own: as fitted, and as predicted from.
    extra: tuple[tuple[Node, Node], ...] = ()


class Prediction(NamedTuple):
    node: Node
    # What it tends to under separation, and the terms that would then be to blame.
    limit: Node
    suspects: tuple[str, ...] = ()
    cells: Key = EVERYONE
