"""Users' values as SQL trees."""

from collections.abc import Mapping

from sqlglot import exp

from cfsql.builder.algebra import Tree


def literal(value: object) -> Tree:
    if isinstance(value, float):
        text = repr(value)
        number = exp.Literal.number(text if "e" in text else f"{text}e0")
        return exp.Cast(this=number, to=exp.DataType(this=exp.DType.DOUBLE))
    if isinstance(value, str) and "${" in value:  # Spark would read a variable there
        before, _, after = value.partition("${")
        return exp.DPipe(this=literal(f"{before}$"), expression=literal(f"{{{after}"))
    return exp.convert(value)


def decoded(code: Tree, levels: Mapping[int, object]) -> Tree:
    """The level that a code stands for."""
    ifs = [exp.If(this=exp.convert(at), true=literal(level)) for at, level in levels.items()]
    return exp.Case(this=code, ifs=ifs)
