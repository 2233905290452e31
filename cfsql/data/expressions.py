"""Users' text as SQL trees: parsed, confined to one row, and made to mean one thing everywhere."""

from collections.abc import Callable, Collection
from functools import lru_cache

import sqlglot
from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.builder.literals import literal
from cfsql.data.functions import require_pure
from cfsql.engines.base import NUMBERS, Kind
from cfsql.errors import SpecificationError, suggestion

_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Pow, exp.Neg)
_NOT_OF_ONE_PERSON = (exp.Query, exp.Table, exp.Star, exp.Columns, exp.Rand)
_NOT_A_VALUE = (exp.Alias, exp.Tuple, exp.Placeholder, exp.Parameter)


def column(name: str) -> exp.Column:
    return exp.Column(this=exp.Identifier(this=name, quoted=True))


def name_of(reference: exp.Column) -> str:
    """A column's name, which may hold dots, as R's do."""
    return ".".join(part.name for part in reference.parts)


def find_name(name: str, names: Collection[str]) -> str | None:
    """The name itself or, failing that, the only one that differs in letter case alone."""
    if name in names:
        return name
    alike = [other for other in names if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else None


def parse(text: object, names: Collection[str], over_visits: bool = False) -> Tree:
    """A column's name is that column; any other text is an expression. Do not change the tree."""
    if not isinstance(text, str):
        raise SpecificationError(
            f"Expected a column's name or a SQL expression, and got a {type(text).__name__}."
        )
    if name := find_name(text, names):
        return column(name)
    tree = _parse(text)
    if tree is None:
        raise SpecificationError(
            f"`{text}` is neither a column nor one SQL expression. {suggestion(text, names)}"
        )
    if tree.find(*_NOT_OF_ONE_PERSON) or (tree.find(exp.AggFunc, exp.Window) and not over_visits):
        raise SpecificationError(
            f"`{text}` must depend on one row alone: no subquery, aggregate, window or random "
            "number. Compute it in the data first."
        )
    require_pure(tree, text)
    return tree


@lru_cache(maxsize=4096)
def _parse(text: str) -> Tree | None:
    try:
        statements = sqlglot.parse(text, dialect="duckdb")
    except (sqlglot.errors.SqlglotError, RecursionError):
        return None
    tree = statements[0] if len(statements) == 1 else None
    if not isinstance(tree, exp.Condition | exp.Query) or isinstance(tree, _NOT_A_VALUE):
        return None
    for node in tree.walk():
        node.comments = None
    return tree


def spelled(text: str, names: Collection[str]) -> Tree:
    """A text's tree, with each column spelled as the data spell it."""

    def place(node: Tree) -> Tree:
        if not isinstance(node, exp.Column):
            return node
        return column(find_name(name_of(node), names) or name_of(node))

    return parse(text, names).transform(place).unnest()


def columns_of(text: str, names: Collection[str]) -> set[str]:
    references = (name_of(found) for found in parse(text, names).find_all(exp.Column))
    return {find_name(name, names) or name for name in references}


def replaced(tree: Tree, treatment: Tree, level: object) -> Tree:
    """The tree with a level wherever it has the treatment."""

    def place(node: Tree) -> Tree:
        if node != treatment:
            return node
        is_counted = isinstance(level, bool) and in_arithmetic(node)
        return literal(int(bool(level)) if is_counted else level)

    return tree.transform(place)


def respelled(tree: Tree, stored_as: Callable[[str, str], object]) -> Tree:
    """The tree with each text that a column is compared with, as that column stores it."""
    copy = tree.copy()
    for text in [own for own in copy.find_all(exp.Literal) if own.is_string]:
        test = text.parent
        if isinstance(test, exp.If) and text.arg_key == "this":  # as in CASE x WHEN 'a'
            test = test.parent
        elif not isinstance(test, exp.EQ | exp.NEQ | exp.In | exp.Nullif | exp.NullSafeEQ):
            continue
        other = test and (test.expression if text is test.this else test.this)
        if other and isinstance(other := other.unnest(), exp.Column):
            text.replace(literal(stored_as(other.name, text.name)))
    return copy


def with_treatment(text: str, treatment: str, level: object, names: Collection[str]) -> str:
    return replaced(spelled(text, names), spelled(treatment, names), level).sql("duckdb")


def as_double(tree: Tree, kind: Kind) -> Tree:
    if isinstance(tree, exp.Cast) and tree.is_type("double"):
        return tree
    if kind == "boolean":
        tree = exp.Cast(this=tree, to=exp.DataType(this=exp.DType.INT))
    return exp.Cast(this=tree, to=exp.DataType(this=exp.DType.DOUBLE))


def as_text(tree: Tree) -> Tree:
    return exp.Cast(this=tree, to=exp.DataType(this=exp.DType.TEXT))


def fill(template: str, **trees: Tree) -> Tree:
    """One of cfsql's own expressions, with trees in place of its `:names`."""

    def place(node: Tree) -> Tree:
        if not isinstance(node, exp.Placeholder):
            return node
        tree = trees[node.name].copy()
        return exp.paren(tree, copy=False) if isinstance(tree, exp.Binary | exp.Predicate) else tree

    return _template(template).transform(place)


@lru_cache(maxsize=256)
def _template(text: str) -> Tree:
    return sqlglot.parse_one(text)


def finite(tree: Tree) -> Tree:
    """A double, with NULL for NaN and the infinities."""
    return fill("CASE WHEN ABS(:x) < CAST('Infinity' AS DOUBLE) THEN :x END", x=tree)


def in_arithmetic(node: Tree) -> bool:
    parent = node.parent
    return (
        in_arithmetic(parent) if isinstance(parent, exp.Paren) else isinstance(parent, _ARITHMETIC)
    )


def portable(tree: Tree, lookup: Callable[[exp.Column], tuple[Tree, Kind | None]]) -> Tree:
    """The tree over a sample's own columns, with its arithmetic in doubles.

    So small integers do not overflow, and a condition can be multiplied. Where one engine would
    give an infinity and another would raise, all give NULL. NaN is NULL too, and not the
    greatest number.
    """
    copy = exp.paren(tree)
    singles: set[int] = set()
    for node in reversed(list(copy.this.walk())):
        counted = in_arithmetic(node)
        if isinstance(node, exp.Column):
            found, kind = lookup(node)
            if counted and kind in (*NUMBERS, "boolean"):
                found = as_double(found, kind)
            if kind in ("number", "single") and node.find_ancestor(exp.Predicate, exp.Func):
                found = fill("NULLIF(:x, CAST('NaN' AS FLOAT))", x=found)
            if kind == "single" and not counted:
                singles.add(id(node.parent))
            node.replace(found)
        elif isinstance(node, exp.Literal) and node.is_number and not node.is_int:
            node.replace(literal(float(node.this)))
        elif counted and isinstance(node, exp.Predicate | exp.Connector | exp.Not):
            node.replace(as_double(node.copy(), "boolean"))
        elif isinstance(node, exp.Div):
            node.set("expression", fill("NULLIF(:x, 0)", x=node.expression))
        elif isinstance(node, exp.Ln | exp.Log | exp.Sqrt):
            side = "expression" if node.args.get("expression") else "this"
            rule = ">=" if isinstance(node, exp.Sqrt) else ">"
            node.set(side, fill(f"CASE WHEN :x {rule} 0 THEN :x END", x=node.args[side]))
    # 0.3 as a single is not 0.3 as a double, so what a single is compared with is rounded alike.
    for comparison in [node for node in copy.find_all(exp.Predicate) if id(node) in singles]:
        for other in list(comparison.iter_expressions()):
            if not other.find(exp.Column, exp.Null):
                other.replace(exp.Cast(this=other.copy(), to=exp.DataType(this=exp.DType.FLOAT)))
    result: Tree = copy.this.pop()
    return result
