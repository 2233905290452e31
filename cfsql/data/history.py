"""SQL over a person's history, as SQL over one row that holds all of their visits."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.literals import literal
from cfsql.data import expressions
from cfsql.data.arms import arm_text
from cfsql.data.expressions import column, fill, find_name, name_of
from cfsql.data.terms import Term, listed, parse_terms, term_tree
from cfsql.errors import SpecificationError

VISITS_MADE = "the number of visits"

# What each function over visits adds up, of each visit's value; or which extreme it takes.
_COUNTED = "CASE WHEN :x IS NOT NULL THEN 1 ELSE 0 END"
_ADDED: dict[type, str] = {
    **dict.fromkeys([exp.Sum, exp.Avg], "COALESCE(0 + :x, 0)"),
    exp.CountIf: "CASE WHEN :x THEN 1 ELSE 0 END",
    exp.Count: _COUNTED,
}
_EXTREMES = {
    **dict.fromkeys([exp.Max, exp.LogicalOr], exp.Greatest),
    **dict.fromkeys([exp.Min, exp.LogicalAnd], exp.Least),
}
_KNOWN = "lag, first, min, max, sum, avg, count, count_if, bool_or and bool_and"


def at_last_visit(name: str) -> str:
    return f"{name} at the last visit"


def columns_in(text: str, names: Collection[str]) -> set[str]:
    """The columns that a term or a rule reads, at any visit."""
    found = (find_name(name_of(own), names) for own in term_tree(text, names).find_all(exp.Column))
    return set(filter(None, found))


@dataclass(frozen=True)
class History:
    """A column's own name means its value at the first visit."""

    # The values of the visit column, in order, and how many of those visits have a treatment.
    visits: Sequence[float]
    decisions: int
    names: Sequence[str]
    # The columns that are the same at all of a person's visits, and those that tell the treatment.
    fixed: set[str]
    treating: Collection[str]
    identifier: str
    visit: str
    # Adds to `fixed` those of some columns that belong there.
    compare: Callable[[Collection[str]], None] = field(default=lambda names: None)

    def label(self, at: int) -> str:
        return f"visit {arm_text(self.visits[at])}"

    def name(self, name: str, at: int) -> str:
        return f"{name} at {self.label(at)}"

    def at(self, text: str, at: int) -> tuple[Tree, bool]:
        """A text at a visit, and whether all that it reads had been seen by then.

        The treatment has names of its own even at the first visit, as it is no arm here.
        """
        tree = _Expansion(self, text).of(term_tree(text, self.names), at)
        return tree, not _is_too_early(tree)

    def text_at(self, text: str, at: int) -> str:
        return written(self.at(text, at)[0])

    def first(self, texts: Sequence[str]) -> list[str]:
        """Some terms at the first visit, less those that look further back."""
        found = []
        for text in texts:
            if not term_tree(text, self.names).find(exp.AggFunc, exp.Window):
                found.append(text)
            elif (own := self.at(text, 0))[1] and own[0].find(exp.Column):
                found.append(written(own[0]))
        return found

    def reads_treatment_at(self, tree: Tree, at: int) -> bool:
        own = {self.name(name, at) for name in self.treating}
        return any(found.name in own for found in tree.find_all(exp.Column))


def first_terms(
    texts: object, names: Collection[str], option: str, history: History | None
) -> tuple[Term, ...]:
    return parse_terms(history.first(listed(texts, option)) if history else texts, names, option)


def written(tree: Tree) -> str:
    """A lone column is its bare name, as messages show it."""
    return tree.name if isinstance(tree, exp.Column) else tree.sql("duckdb")


def _is_too_early(tree: Tree) -> bool:
    early = [own for own in tree.walk() if own.meta.get("early")]
    return any(not own.find_ancestor(exp.Coalesce) for own in early)


def _too_early() -> Tree:
    null = exp.null()
    null.meta["early"] = True
    return null


@dataclass
class _Expansion:
    history: History
    text: str

    def of(self, tree: Tree, at: int) -> Tree:
        if isinstance(tree, exp.Column):
            return self._column(tree, at)
        if isinstance(tree, exp.Window):
            return self._over_visits(tree.this, at, self._frame(tree, at))
        if isinstance(tree, exp.AggFunc):
            return self._over_visits(tree, at, range(at + 1))
        copy = tree.copy()
        for child in list(copy.iter_expressions()):
            child.replace(self.of(child, at))
        return copy

    def _column(self, reference: exp.Column, at: int) -> Tree:
        history = self.history
        name = find_name(name_of(reference), history.names)
        if name is None:
            return reference.copy()
        if name == find_name(history.visit, history.names):
            value = history.visits[at]
            return literal(int(value) if value.is_integer() else value)
        is_plain = (name in history.fixed or not at) and name not in history.treating
        return column(name if is_plain else history.name(name, at))

    def _future(self) -> SpecificationError:
        return SpecificationError(
            f"`{self.text}` looks into the future. Use only what is known at a visit: its own "
            "values, `lag(x)` for the one before, and `max(x)` and its kin for all so far."
        )

    def _steps(self, tree: Tree | str | None) -> int:
        if not isinstance(tree, exp.Expr) or not tree.is_int:
            raise SpecificationError(f"In `{self.text}`, a number of visits must be written out.")
        if int(tree.to_py()) < 0:
            raise self._future()
        return int(tree.to_py())

    def _frame(self, window: exp.Window, at: int) -> range:
        history, order, spec = self.history, window.args.get("order"), window.args.get("spec")
        keys = order.expressions if order else []
        sides = [spec.args.get(f"{end}_side") for end in ("start", "end")] if spec else []
        is_whole = not keys and not isinstance(window.this, exp.Lag)
        if is_whole or "FOLLOWING" in sides or any(key.args.get("desc") for key in keys):
            raise self._future()
        pairs = [(key.this, history.visit) for key in keys]
        pairs += [(key, history.identifier) for key in window.args.get("partition_by") or ()]
        is_usual = all(
            expressions.spelled(own.sql("duckdb"), history.names)
            == expressions.spelled(wanted, history.names)
            for own, wanted in pairs
        )
        if not is_usual or (spec and (spec.text("kind") != "ROWS" or spec.args.get("exclude"))):
            raise SpecificationError(
                f"In `{self.text}`, a window can only be `OVER (PARTITION BY {history.identifier} "
                f"ORDER BY {history.visit})`, with any ROWS that precede. OVER may be left out."
            )
        backs = {"UNBOUNDED": at, "CURRENT ROW": 0, None: 0}
        ends = [spec.args.get("start"), spec.args.get("end")] if spec else ["UNBOUNDED", None]
        first, last = (self._steps(e) if isinstance(e, exp.Expr) else backs[e] for e in ends)
        return range(max(at - first, 0), at - last + 1)

    def _over_visits(self, function: Tree, at: int, frame: range) -> Tree:
        if isinstance(function, exp.Lead | exp.LastValue | exp.Last):
            raise self._future()
        if isinstance(function, exp.Lag):
            back = at - self._steps(function.args.get("offset") or exp.convert(1))
            default = function.args.get("default")
            if back < 0:
                return self.of(default, at) if default else _too_early()
            return _enclosed(self.of(function.this, back))
        is_known = isinstance(function, (exp.First, exp.FirstValue, *_ADDED, *_EXTREMES))
        if not is_known or function.expressions or isinstance(function.this, exp.Distinct):
            raise SpecificationError(
                f"In `{self.text}`, the functions over a person's visits are {_KNOWN}."
            )
        values = [_enclosed(self.of(function.this, own)) for own in frame] or [_too_early()]
        if isinstance(function, exp.First | exp.FirstValue):
            return values[0]
        is_early = all(map(_is_too_early, values))
        for null in (own for value in values for own in value.find_all(exp.Null)):
            null.meta["early"] = False
        found = _joined(type(function), values)
        found.meta["early"] = is_early
        return found


def _joined(function: type, values: list[Tree]) -> Tree:
    """As in SQL, a NULL is passed over."""

    def total(template: str) -> Tree:
        terms = [fill(template, x=value) for value in values]
        return exp.paren(reduce(lambda a, b: exp.Add(this=a, expression=b), terms))

    if function in _EXTREMES:
        first, *others = values
        return (
            _EXTREMES[function](this=first, expressions=others, ignore_nulls=True)
            if others
            else first
        )
    added = total(_ADDED[function])
    if function is exp.Avg:
        return exp.paren(fill(":a / :n", a=added, n=total(_COUNTED)))
    return (
        fill("CASE WHEN :n > 0 THEN :a END", a=added, n=total(_COUNTED))
        if function is exp.Sum
        else added
    )


def _enclosed(tree: Tree) -> Tree:
    return tree if isinstance(tree, exp.Column | exp.Null | exp.Literal) else exp.paren(tree)
