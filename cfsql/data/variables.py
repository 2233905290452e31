"""The columns of the stack: what each is called, and how each input computes it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.literals import literal
from cfsql.builder.nodes import Column, Node
from cfsql.data.expressions import as_double, as_text, fill, finite
from cfsql.data.samples import Input
from cfsql.engines.base import NUMBERS, Kind
from cfsql.errors import DataError

# The code of a value that is neither yes nor no, or of a level that was not there before.
UNKNOWN = -1

_YES_OR_NO = f"""CASE WHEN LOWER(TRIM(:x)) IN ('yes', 'y', 'true', '1') THEN 1
                     WHEN LOWER(TRIM(:x)) IN ('no', 'n', 'false', '0') THEN 0
                     WHEN :x IS NOT NULL THEN {UNKNOWN} END"""
_NUMERIC = (*NUMBERS, "boolean")


@dataclass(eq=False)
class Variable:
    """A column of the stack. It is NULL in the inputs that `trees` lacks."""

    text: str
    name: str
    kind: Kind
    trees: dict[Input, Tree]
    # Whether it was rounded to 32 bits before it became a double.
    is_single: bool = False

    @property
    def node(self) -> Node:
        return Column(self.name)

    def tree(self, source: Input) -> Tree:
        if source in self.trees:
            return self.trees[source].copy()
        types = {"integer": "BIGINT", "number": "DOUBLE", "boolean": "BOOLEAN"}
        return exp.cast(exp.null(), types.get(self.kind, "TEXT"))

    def stored(self) -> Tree:
        """What the stack keeps, from the column of this name in the union of the inputs."""
        return exp.column(self.name)


@dataclass(eq=False)
class Factor(Variable):
    """A column of codes: the position of each level, and one past the last for a missing value."""

    levels: list[Any] | None = None
    # Where the levels are value labels, what the data have for each.
    codes: dict[Any, float] = field(default_factory=dict)

    @property
    def known_levels(self) -> list[Any]:
        assert self.levels is not None
        return self.levels

    @property
    def missing_code(self) -> int:
        return len(self.known_levels)

    def level(self, code: int) -> Any:
        return [*self.known_levels, None][code]

    @cached_property
    def _codes(self) -> dict[Any, int]:
        return {level: code for code, level in enumerate([*self.known_levels, None])}

    def code(self, level: object) -> int:
        return self._codes.get(level, UNKNOWN)

    def stored(self) -> Tree:
        value = exp.column(self.name)
        tests: list[Tree] = [value.eq(literal(level)) for level in self.known_levels]
        tests.append(value.is_(exp.null()))
        ifs = [exp.If(this=test, true=exp.convert(code)) for code, test in enumerate(tests)]
        return exp.Case(ifs=ifs, default=exp.convert(UNKNOWN))


def column_name(text: str, taken: Collection[str]) -> str:
    """A short name that recalls the user's, and needs no quotes."""
    stem = "x_" + re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")[:40]
    return next(
        n for n in (stem, *(f"{stem}_{i}" for i in range(2, len(taken) + 3))) if n not in taken
    )


def common_kind(text: str, kinds: dict[Input, Kind]) -> Kind:
    """The one kind that a column has across the inputs."""
    found = set(kinds.values())
    if len(found) == 1 and found != {"single"}:
        return found.pop()
    if found <= set(_NUMERIC):
        return "number" if found & {"number", "single"} else "integer"
    said = {"text": "text", "other": "neither a number nor text"}
    places = ", and ".join(f"{said.get(k, 'a number')} in {one.label}" for one, k in kinds.items())
    raise DataError(f"`{text}` is {places}. Give it one type with `Source(columns=)`.")


def number_tree(text: str, tree: Tree, kind: Kind, yes_or_no: bool) -> Tree:
    if kind == "text" and yes_or_no:
        return as_double(fill(_YES_OR_NO, x=as_text(tree)), "integer")
    if kind not in _NUMERIC:
        raise DataError(
            f"`{text}` must be a number, and is {'text' if kind == 'text' else 'of another type'}. "
            "Convert it with a SQL expression, such as CAST(x AS DOUBLE) or year(x)."
        )
    return as_double(tree, kind)


def label_tree(tree: Tree, own: Kind, kind: Kind) -> Tree:
    """A value that is only ever compared, as `kind`."""
    if kind == "number":  # through text, a single's 0.2 stays 0.2
        return finite(as_double(as_text(tree) if own == "single" else tree, own))
    if kind == "integer":
        return exp.cast(exp.cast(tree, "INT") if own == "boolean" else tree, "BIGINT")
    return tree if kind == "boolean" else as_text(tree)


def labelled_tree(tree: Tree, labels: Mapping[float, str]) -> Tree:
    """Each code's label, or the code itself where it has none."""
    ifs = [exp.If(this=literal(float(code)), true=literal(own)) for code, own in labels.items()]
    return exp.Case(this=tree, ifs=ifs, default=as_text(tree.copy()))
