"""The terms of a model, as users write them."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data import expressions
from cfsql.errors import SpecificationError

MOST_TERMS, MOST_SPLINE_DF = 1_000, 30

_WRAPPED = re.compile(r"\s*(factor|spline)\s*\((.*?)(?:,\s*(\d+)\s*)?\)\s*", re.IGNORECASE)
_R_ONLY = re.compile(r"~|\b(I|C|ns|bs|poly|as\.factor)\(|\w:\w")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")


@dataclass(frozen=True)
class Part:
    """One factor of a product. A `plain` part is a number or a factor, as its type has it."""

    text: str
    form: Literal["plain", "factor", "spline"] = "plain"
    df: int = 0


@dataclass(frozen=True)
class Term:
    """The product of some parts."""

    text: str
    parts: tuple[Part, ...]


def parts_of(terms: Iterable[Term]) -> list[Part]:
    return [part for term in terms for part in term.parts]


def columns_of(names: Collection[str], terms: Iterable[Term]) -> list[str]:
    each = [sorted(expressions.columns_of(part.text, names)) for part in parts_of(terms)]
    return list(dict.fromkeys(name for own in each for name in own))


def listed(texts: object, option: str) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    if isinstance(texts, dict) or not isinstance(texts, Collection):
        raise SpecificationError(f"`{option}` must be a list of terms, such as ['age', 'sex'].")
    if len(texts) > MOST_TERMS:
        raise SpecificationError(
            f"`{option}` has {len(texts):,} terms, and the limit is {MOST_TERMS:,}."
        )
    return list(texts)


def parse_terms(texts: object, names: Collection[str], option: str) -> tuple[Term, ...]:
    return tuple(dict.fromkeys(_term(text, names) for text in listed(texts, option)))


def term_tree(text: str, names: Collection[str]) -> Tree:
    """A whole term, which may look back over a person's visits."""
    wrapped = isinstance(text, str) and _WRAPPED.fullmatch(text)
    if wrapped and (name := expressions.find_name(wrapped[2].strip(), names)):
        df = [exp.Literal.number(wrapped[3])] if wrapped[3] else []
        return exp.Anonymous(this=wrapped[1], expressions=[expressions.column(name), *df])
    return expressions.parse(text, names, over_visits=True)


def _term(text: str, names: Collection[str]) -> Term:
    if isinstance(text, str) and not expressions.find_name(text, names):
        wrapped = _WRAPPED.fullmatch(text)
        if wrapped and (name := expressions.find_name(wrapped[2].strip(), names)):
            return Term(text, (_wrapped(text, wrapped[1], name, wrapped[3]),))
        if _R_ONLY.search(_QUOTED.sub("", text)):
            raise _formula_error(text)
    tree = expressions.parse(text, names)
    if isinstance(tree, exp.Add) and all(side.find(exp.Column) for side in tree.iter_expressions()):
        raise _formula_error(text)
    if not tree.find(exp.Column):
        raise SpecificationError(
            f"The term `{text}` reads no column. Every model has an intercept."
        )
    operands = list(_operands(tree))
    if (len(operands) == 1 and not _is_wrapper(tree)) or not all(
        o.find(exp.Column) for o in operands
    ):
        return Term(text, (Part(_without_wrappers(text, tree, text)),))
    return Term(text, tuple(_part(text, operand, names) for operand in operands))


def _operands(tree: Tree) -> Iterator[Tree]:
    if isinstance(tree, exp.Mul):
        yield from _operands(tree.left)
        yield from _operands(tree.right)
    else:
        yield tree


def _is_wrapper(tree: Tree) -> bool:
    return isinstance(tree, exp.Anonymous) and tree.name.lower() in ("factor", "spline")


def _part(term: str, tree: Tree, names: Collection[str]) -> Part:
    def text_of(node: Tree) -> str:
        name = isinstance(node, exp.Column) and expressions.find_name(
            expressions.name_of(node), names
        )
        return _without_wrappers(term, node, name or node.sql("duckdb"))

    if not _is_wrapper(tree):
        return Part(text_of(tree))
    inner, *rest = tree.expressions
    df = ", ".join(argument.sql() for argument in rest) or None
    return _wrapped(term, tree.name, text_of(inner), df)


def _without_wrappers(term: str, tree: Tree, text: str) -> str:
    if any(_is_wrapper(node) for node in tree.walk()):
        raise SpecificationError(
            f"In `{term}`, factor() and spline() must be the whole term, or one side of a `*`."
        )
    return text


def _wrapped(term: str, function: str, text: str, df: str | None) -> Part:
    if function.lower() == "factor" and df is None:
        return Part(text, "factor")
    if function.lower() == "spline" and df and df.isdigit() and 1 <= int(df) <= MOST_SPLINE_DF:
        return Part(text, "spline", int(df))
    raise SpecificationError(
        f"Write `{term}` as factor(x), or as spline(x, df) with df from 1 to {MOST_SPLINE_DF}."
    )


def _formula_error(text: str) -> SpecificationError:
    return SpecificationError(
        f"`{text}` looks like an R formula. Give a list with one SQL expression for each term, as "
        "in ['age', 'age * age', 'factor(site)', 'spline(sbp, 4)']. To add two columns, put the "
        "sum in parentheses."
    )
