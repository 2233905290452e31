"""A seeded split into training and test rows, which the order of the rows cannot change."""

from collections.abc import Sequence

from sqlglot import exp

from cfsql.builder.algebra import Tree
from cfsql.data.expressions import as_double, as_text, fill
from cfsql.data.samples import Input
from cfsql.engines.base import NUMBERS

# Engines print doubles differently, and whole numbers alike.
_WHOLE = """CAST(CASE WHEN ABS(:x) < 1000000000000 THEN FLOOR((:x * 2000000 + 1) / 2)
                      WHEN ABS(:x) < 9000000000000000000 THEN FLOOR(:x) END AS BIGINT)"""


def _text(source: Input, written: Tree) -> Tree:
    tree, kind = source.typed(written), source.kind(written)
    return as_text(fill(_WHOLE, x=as_double(tree, kind)) if kind in (*NUMBERS, "boolean") else tree)


def _joined(texts: Sequence[Tree]) -> Tree:
    parts = [fill("COALESCE(:x, '')", x=text) for text in texts]
    return exp.ConcatWs(expressions=[exp.Literal.string("|"), *parts], coalesce=True)


def _contents(source: Input, texts: Sequence[str]) -> Tree:
    """The study's own columns, and a number that tells apart the rows that are alike in those.

    Without that number, whole cells of discrete data would go to one side, outcome and all.
    """
    own = _joined([_text(source, source.written(text)) for text in texts if source.has(text)])
    read = {name for text in texts if source.has(text) for name in source.reads(text)}
    kinds = source.table.kinds
    others = sorted(name for name in kinds if name not in read and kinds[name] != "other")
    rest = _joined([exp.Literal.string(""), *(_text(source, _column(name)) for name in others)])
    copy = fill("ROW_NUMBER() OVER (PARTITION BY :own ORDER BY MD5(:rest))", own=own, rest=rest)
    return _joined([own, as_text(copy)])


def _column(name: str) -> Tree:
    return exp.column(name, quoted=True)


def needs_contents(source: Input, identifier: str | None) -> bool:
    """Whether some rows may have neither a cluster nor an id."""
    clustered = "cluster" in source.design and len(source.samples) == 1
    return not clustered and not (identifier and source.has(identifier))


def is_test(
    source: Input, share: float, seed: int, identifier: str | None, texts: Sequence[str]
) -> Tree:
    """1 for a test row: by a hash of its cluster, else of its id, else of its contents."""
    keys = []
    if "cluster" in source.design:
        keys.append(_text(source, source.written(source.design["cluster"])))
    if identifier and source.has(identifier):
        keys.append(_text(source, source.written(identifier)))
    if needs_contents(source, identifier):
        keys.append(_contents(source, texts))
    key = exp.Coalesce(this=keys[0], expressions=keys[1:]) if keys[1:] else keys[0]
    below = fill(
        "SUBSTRING(MD5(:seed || :key), 1, 8) < :cut",
        seed=exp.Literal.string(f"{seed}|"),
        key=key,
        cut=exp.Literal.string(f"{int(share * 16**8):08x}"),
    )
    return as_double(below, "boolean")
