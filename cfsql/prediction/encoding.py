"""A model's predictors with their levels and knots frozen, on a stack, on new rows, or in SQL."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.compose import add, both, combine, either, is_finite, is_in, only
from cfsql.builder.literals import literal
from cfsql.builder.nodes import ONE, TRUE, ZERO, Array, Column, Dummy, Node
from cfsql.data import expressions
from cfsql.data.arms import arm_text
from cfsql.data.catalog import Catalog
from cfsql.data.terms import Part, Term
from cfsql.data.variables import Factor, Variable, label_tree
from cfsql.engines.arrays import evaluate
from cfsql.engines.base import Kind
from cfsql.nuisance.expansion import Coding, Expansion


def level_key(level: object) -> str | None:
    """The same level may be 1, 1.0, true or '1', and a date may come as its midnight."""
    if level is None:
        return None
    return arm_text(int(level) if isinstance(level, bool) else level).removesuffix(" 00:00:00")


@dataclass(frozen=True)
class Encoding:
    terms: tuple[Term, ...]
    codings: dict[Part, Coding]
    # The columns that the terms read, and the kind of each column and part.
    columns: tuple[str, ...]
    kinds: dict[str, Kind]
    # The values of a column that a risk table has by default.
    usual: dict[str, list[Any]]

    def variables(self, catalog: Catalog) -> dict[Part, Variable]:
        return {
            part: (catalog.number if coding.levels is None else catalog.factor)(part.text)
            for part, coding in self.codings.items()
        }

    def at_random(self) -> Array:
        """A regression's columns x some made-up rows, which obey no relation but the terms' own."""
        rng, size = np.random.default_rng(0), 4096
        variables: dict[Part, Variable] = {}
        values: dict[Node, Any] = {}
        for part, coding in self.codings.items():
            name = f"{coding.levels is None} {part.text}"
            if coding.levels is None:
                variables[part] = Variable(part.text, name, "number", {})
                ends = [
                    knot for p, c in self.codings.items() if p.text == part.text for knot in c.knots
                ]
                own: Any = rng.uniform(min(ends, default=-1), max(ends, default=1), size)
                own[(rng.random(size) < 0.2) & coding.has_gaps] = np.nan
            else:
                levels = [level for level in coding.levels if level is not None]
                variables[part] = Factor(part.text, name, "text", {}, levels=levels)
                own = rng.integers(len(coding.levels), size=size)
            values[variables[part].node] = own
        columns = [ONE, *(r.node for r in Bound(self, variables).regressors(self.terms))]
        return np.array(evaluate(columns, values, size))


class Frozen(Expansion):
    def __init__(self, encoding: Encoding) -> None:
        self.encoding = encoding

    def coding(self, part: Part) -> Coding:
        return self.encoding.codings[part]

    @abstractmethod
    def has_level(self, part: Part, levels: tuple[Any, ...]) -> Node: ...

    def is_present(self, part: Part) -> Node:
        return is_finite(self.value(part)) if self.coding(part).has_gaps else TRUE

    def is_seen(self, part: Part) -> Node:
        """Whether the model was fitted on values like the row's."""
        coding = self.coding(part)
        if coding.levels is not None:
            return self.has_level(part, coding.levels)
        return TRUE if coding.has_gaps else is_finite(self.value(part))

    @property
    def all_seen(self) -> Node:
        return both(*map(self.is_seen, self.encoding.codings))


class Bound(Frozen):
    """Over variables whose levels may be other than the model's."""

    def __init__(self, encoding: Encoding, variables: Mapping[Part, Variable]) -> None:
        super().__init__(encoding)
        self.variables = variables
        self._codes = {
            part: {level_key(level): at for at, level in enumerate([*own.known_levels, None])}
            for part, own in variables.items()
            if isinstance(own, Factor)
        }

    def value(self, part: Part) -> Node:
        return self.variables[part].node

    def dummy(self, part: Part, level: object) -> Node:
        codes = self._codes[part]
        code = codes.get(level_key(level))
        return ZERO if code is None else Dummy(self.value(part), code, len(codes))

    def has_level(self, part: Part, levels: tuple[Any, ...]) -> Node:
        codes, wanted = self._codes[part], set(map(level_key, levels))
        if len(wanted) == 1:
            return is_in(self.value(part), [codes[key] for key in wanted if key in codes])
        return combine("x > 0", x=add(self.dummy(part, level) for level in levels))

    def factors(self, term: Term) -> tuple[Factor, ...]:
        return tuple(v for part in term.parts if isinstance(v := self.variables[part], Factor))


class Written(Frozen):
    """Over the user's own columns. Each node here is a piece of SQL that sqlglot has written."""

    def __init__(self, encoding: Encoding, dialect: str) -> None:
        super().__init__(encoding)
        self._dialect = dialect

    def _tree(self, part: Part) -> Tree:
        kinds = self.encoding.kinds
        spelled = expressions.spelled(part.text, self.encoding.columns)
        return expressions.portable(spelled, lambda own: (own.copy(), kinds[own.name]))

    def _piece(self, tree: Tree) -> Node:
        return Column(tree.sql(self._dialect))

    def value(self, part: Part) -> Node:
        return self._piece(expressions.as_double(self._tree(part), self.encoding.kinds[part.text]))

    def dummy(self, part: Part, level: object) -> Node:
        return only(self.has_level(part, (level,)), ONE)

    def has_level(self, part: Part, levels: tuple[Any, ...]) -> Node:
        tree, kind = self._tree(part), self.encoding.kinds[part.text]
        if kind not in ("integer", "boolean"):
            tree = label_tree(tree, kind, "number" if kind == "single" else kind)
        tree = tree if isinstance(tree, exp.Column | exp.Cast) else exp.paren(tree)
        known = [literal(level) for level in levels if level is not None]
        tests: list[Tree] = [tree.is_(exp.null())] * (None in levels)
        if known:
            tests.append(tree.isin(*known) if known[1:] else tree.eq(known[0]))
        return either(*map(self._piece, tests))
