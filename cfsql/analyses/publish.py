"""Publishes a study as relations that any SQL client can read."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from datetime import UTC, datetime
from typing import Any

import polars as pl
from sqlglot import exp

from cfsql.analyses import effects
from cfsql.analyses.answer import Line, answer
from cfsql.analyses.options import Choices
from cfsql.analyses.question import Question
from cfsql.analyses.specification import Asked, Specification
from cfsql.builder import published
from cfsql.builder.algebra import Tree
from cfsql.builder.literals import decoded, literal
from cfsql.builder.nodes import Node
from cfsql.data.arms import Arm
from cfsql.data.expressions import as_text
from cfsql.data.variables import Factor
from cfsql.engines.shelf import FORMAT_VERSION, Shelf
from cfsql.results import COLUMNS, Result
from cfsql.version import __version__, versions


def _question(specification: Specification, choices: Choices) -> tuple[Question, list[Arm]]:
    """About every arm that the source has."""
    survey = Question(specification, choices)
    survey.prepare(None)
    question = Question(specification, choices)  # whose pooled terms are set to each arm
    question.prepare(survey.levels)
    return question, list(survey.levels)


class _Columns:
    """The table of rows, which holds each value once, and the views onto it."""

    def __init__(self, question: Question) -> None:
        self.question = question
        self._inner: dict[Node, str] = {}
        self._outer: dict[str, Tree] = {}
        self._views: dict[str, list[tuple[dict[str, Tree], dict[str, str]]]] = {}
        self.expressions: dict[str, str] = {}

    def _store(self, node: Node, levels: Mapping[int, Any] | None = None) -> str:
        inner = self._inner.setdefault(node, f"c{len(self._inner)}")
        self._outer[inner] = decoded(exp.column(inner), levels) if levels else exp.column(inner)
        return inner

    def add(self, view: str, labels: Mapping[str, str | None], nodes: Mapping[str, Node]) -> None:
        trees = {name: as_text(literal(value)) for name, value in labels.items()}
        self._views.setdefault(view, []).append(
            (trees, {n: self._store(v) for n, v in nodes.items()})
        )

    def add_stack(self) -> None:
        stack, samples = self.question.stack, self.question.setting.samples
        columns = {"sample": self._store(stack.sample.node, {s: stack.label(s) for s in samples})}
        design = [v for option, v in stack.design.items() if option != "fpc"]
        for variable in dict.fromkeys([*self.question.variables, *design]):
            short = variable.name.removeprefix("x_")
            is_free = short.isidentifier() and short not in (
                "row_id",
                "sample",
                "a",
                "y",
                "w",
                "f",
                "stratum",
                "cluster_id",
            )
            name = short if is_free else variable.name
            levels = (
                dict(enumerate(variable.known_levels)) if isinstance(variable, Factor) else None
            )
            columns[name], self.expressions[name] = (
                self._store(variable.node, levels),
                variable.text,
            )
        self._views["stack"] = [({}, columns)]

    def table(self) -> str:
        engine = self.question.stack.engine
        inner = self.question.cohort.rows.select({name: node for node, name in self._inner.items()})
        return published.table_of_rows(inner, self._outer, engine.row_id, engine.dialect)

    def views(self, table: str) -> dict[str, str]:
        dialect = self.question.stack.engine.dialect
        return {name: published.view(table, parts, dialect) for name, parts in self._views.items()}


def _columns(question: Question, arms: Sequence[Arm]) -> _Columns:
    columns, weighting = _Columns(question), question.weighting
    columns.add_stack()
    estimators = question.choices.estimators
    for arm in arms:
        under = {"under": question.arm_text(arm)}
        weighted = question.masses("ipw", arm)
        mu = {"mu": weighted.expectations.mu} if {"om", "dr"} & set(estimators) else {}
        rows = {
            "in_target": weighting.target.where,
            "in_arm": weighted.in_arm,
            "c": weighting.fitter.c,
        }
        columns.add("scored", under, rows | weighting.densities(arm) | mu)
        columns.add("weights", under, {"t": weighted.t, "r": weighted.r, "y": weighted.y} | mu)
        for estimator in estimators:
            masses = question.masses(estimator, arm)
            m0 = {"m0": masses.m0} if question.outcome.is_binary else {}
            columns.add(
                "masses", under | {"estimator": estimator}, {"t": masses.t, "m1": masses.m1} | m0
            )
    return columns


def _estimates(results: Sequence[Result]) -> pl.DataFrame:
    """Each estimate once, under the first question that gave it."""
    tables = [
        table.with_columns(pl.exclude(COLUMNS).cast(pl.String)).select(
            pl.lit(at).alias("question"), pl.all()
        )
        for at, table in enumerate(result.to_polars() for result in results)
    ]
    joined = pl.concat(tables, how="diagonal")
    rounded = pl.col("estimate", "conf_low").round_sig_figs(9)
    labels = pl.exclude(
        "question",
        "estimate",
        "std_error",
        "conf_low",
        "conf_high",
        "ess",
        "p_value",
        "precision_gain",
    )
    return joined.filter(pl.struct(labels, rounded).is_first_distinct())


def _json(value: object) -> str:
    def plain(other: Any) -> object:
        return {"type": type(other).__name__, **vars(other)} if is_dataclass(other) else str(other)

    return json.dumps(value, default=plain, ensure_ascii=False, skipkeys=True)


def publish(specification: Specification, schema: object, choices: Choices) -> Result:
    engine = specification.stack.engine
    shelf = Shelf(engine, schema)
    question, arms = _question(specification, choices)
    lines: list[Line] = effects.effect_lines(question, arms[1:], arms[0])
    result = answer(question, lines)
    asked = [
        Asked("publish", [choices], result),
        *(a for a in specification.history if a.verb not in ("balance", "overlap")),
    ]
    columns = _columns(question, arms)
    manifest = {
        "producer": "cfsql",
        "format_version": FORMAT_VERSION,
        "cfsql_version": __version__,
        "edition": shelf.edition,
        "published_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "engine": engine.dialect,
        "versions": _json(versions()),
        "specification": _json(specification.arguments),
        "columns": _json(columns.expressions),
        "questions": _json(
            [
                {
                    "verb": a.verb,
                    "arguments": a.arguments,
                    "notes": a.result.notes,
                    "assumptions": a.result.assumptions,
                }
                for a in asked
            ]
        ),
    }
    frames = {
        "estimates": _estimates([a.result for a in asked if isinstance(a.result, Result)]),
        "manifest": pl.DataFrame([manifest]),
    }
    oldest = pl.CompatLevel.oldest()
    shelf.write(
        columns.table(),
        {n: f.to_arrow(compat_level=oldest) for n, f in frames.items()},
        columns.views,
    )
    return result
