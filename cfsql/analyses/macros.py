"""DuckDB table macros, generated from the formulas that Python runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import NormalDist

import duckdb

from cfsql.analyses.metrics import METRICS, binary_metric, has_threshold
from cfsql.builder import macro_text
from cfsql.builder.compose import apply, both, combine, only, times
from cfsql.builder.macro_text import Line, Macro
from cfsql.builder.nodes import ONE, Column, Held, Key, Named, Node, Total
from cfsql.engines.duck import DuckDB
from cfsql.errors import SpecificationError
from cfsql.inference.in_sql import influence

_GROUPS, _CELLS, _SAMPLES = (Key((Column(name),), ()) for name in ("grp", "cell", "s"))
_Y, _F, _S = Column("y"), Column("f"), Column("s")
_CRITICAL_VALUE = NormalDist().inv_cdf(0.975)


@dataclass
class _Arm:
    """The weights and masses under one arm. They read the columns of macros/rows.sql."""

    number: int

    def _own(self, name: str) -> Node:
        return Column(f"{name}_{self.number}")

    @cached_property
    def c(self) -> Node:
        return Held(apply("weights/case_weight", "c", f=_F, w=Column("w"), s=_SAMPLES))

    @cached_property
    def in_arm(self) -> Node:
        return both(Column("in_source"), self._own("in_arm"))

    def _model(self, name: str, given: Node, response: Node, rows: Node) -> Node:
        """The user's own predictions, or else cell means."""
        cells = apply("models/cells", "mean", fitted=rows, c=self.c, y=response, cell=_CELLS)
        own = combine("COALESCE(given, 0.5)", given=given)
        return Held(Named(only(Column(f"has_{name}"), own, cells), name))

    @cached_property
    def t(self) -> Node:
        values = {"s": _S, "uses_cells": Column("uses_cells"), "grp": _GROUPS, "cell": _CELLS}
        in_target = apply("macros/positivity", "in_target", people=only(self.in_arm, _F), **values)
        return apply("weights/weights", "t", in_target=Held(in_target), c=self.c)

    @cached_property
    def r(self) -> Node:
        in_trial, took_arm = combine("s = 1", s=_S), only(self._own("in_arm"), ONE)
        p = self._model("p", Column("own_p"), only(in_trial, ONE), combine("s >= 0", s=_S))
        p = only(Column("uses_trial"), p)
        rest = combine("1 - p", p=p)
        raw = apply(
            "weights/weights",
            "r",
            in_arm=self.in_arm,
            c=self.c,
            target_density=rest,
            trial_density=p,
            observational_density=only(Column("uses_observational"), rest),
            e_trial=self._model("e", self._own("own_e"), took_arm, in_trial),
            e_observational=self._model("e", self._own("own_e"), took_arm, combine("s = 0", s=_S)),
        )
        return apply("weights/normalize", "r", r=raw, t=self.t, grp=_GROUPS)

    @cached_property
    def mu(self) -> Node:
        return self._model("mu", self._own("own_mu"), _Y, self.in_arm)

    def mass(self, name: str) -> Node:
        values = {"t": self.t, "r": self.r, "y": _Y, "mu": self.mu}
        each = {file: apply(f"masses/{file}", name, **values) for file in ("om", "ipw", "dr")}
        choice = "CASE WHEN chosen = 'om' THEN om WHEN chosen = 'ipw' THEN ipw ELSE dr END"
        return Named(combine(choice, chosen=Column("chosen_estimator"), **each), name)

    @property
    def mean(self) -> Node:
        return apply("metrics/mean", "mean", m1=self.mass("m1"), t=self.t, grp=_GROUPS)


def _line(metric: str, node: Node, scale: str, **labels: str) -> Line:
    return Line(metric, node, influence(node), scale, {"under": "under"} | labels)


def _effect_lines(arm: _Arm, reference: _Arm) -> list[Line]:
    lines = [
        _line("mean", arm.mean, "logit", versus="NULL"),
        _line("mean", reference.mean, "logit", under="versus", versus="NULL"),
    ]
    for name, scale in {"difference": "linear", "ratio": "log", "odds_ratio": "log"}.items():
        node = apply("metrics/contrasts", name, estimate=arm.mean, baseline=reference.mean)
        lines.append(_line(name, node, scale, versus="versus"))
    return lines


def _metric_lines(arm: _Arm) -> list[Line]:
    columns = {"m1": arm.mass("m1"), "m0": arm.mass("m0"), "t": arm.t, "g": Column("risk")}
    columns |= {"f": _F, "grp": _GROUPS, "threshold": Column("cut")}
    return [
        _line(
            name,
            binary_metric(name, columns),
            metric.scale,
            threshold="threshold" if has_threshold(name) else "NULL",
        )
        for name, metric in METRICS.items()
    ]


def _balance(arm: _Arm) -> Mapping[str, Node]:
    file, x = "diagnostics/balance", Column("x")
    weights = {"target_mean": arm.t, "source_mean": only(arm.in_arm, arm.c), "weighted_mean": arm.r}
    means = {
        name: apply(file, "mean", total=Total(times(w, x), _GROUPS), size=Total(w, _GROUPS))
        for name, w in weights.items()
    }
    sums = {
        "size": Total(arm.t, _GROUPS),
        "squares": Total(times(arm.t, Column("x_squared")), _GROUPS),
    }
    ess = apply("weights/effective_size", "ess", r=arm.t, f=_F, grp=_GROUPS)
    scale = apply(file, "variance", mean=means["target_mean"], ess=ess, **sums)
    return means | {
        name: apply(file, "smd", mean=means[mean], other_mean=means["target_mean"], scale=scale)
        for name, mean in {"smd_before": "source_mean", "smd_after": "weighted_mean"}.items()
    }


def _macros() -> Sequence[str]:
    arm, reference = _Arm(0), _Arm(1)
    weights = {"t": arm.t, "r": arm.r}
    masses = weights | {"mu": arm.mu, "m1": arm.mass("m1"), "m0": arm.mass("m0")}

    def estimates(macro: Macro, lines: list[Line]) -> str:
        return macro_text.estimates(macro, lines, _CRITICAL_VALUE)

    return [
        macro_text.rows(
            Macro("cf_weights", "Each row's weights t and r.", has_outcome=False), weights
        ),
        macro_text.rows(Macro("cf_masses", "Each row's masses of cases and non-cases."), masses),
        estimates(Macro("cf_mean", "The mean under an arm."), [_line("mean", arm.mean, "logit")]),
        estimates(
            Macro("cf_effect", "One arm against another.", arms=2), _effect_lines(arm, reference)
        ),
        estimates(
            Macro("cf_metrics", "How well a risk does under an arm.", has_score=True),
            _metric_lines(arm),
        ),
        macro_text.balance(
            Macro(
                "cf_balance",
                "Means before and after weighting.",
                has_outcome=False,
                has_variables=True,
            ),
            _balance(arm),
        ),
    ]


@cache
def script(temporary: bool = False) -> str:
    start = f"CREATE OR REPLACE {'TEMP ' * temporary}MACRO "
    return "\n".join(text.replace(macro_text.START, start, 1) for text in _macros())


def install(con: duckdb.DuckDBPyConnection, temporary: bool = False) -> None:
    """Create the `cf_*` table macros in a DuckDB database, where they then need no Python.

    Args:
        temporary: Create them for this connection only, as a read-only database requires.
    """
    if not isinstance(con, duckdb.DuckDBPyConnection):
        raise SpecificationError(
            f"`install` takes a DuckDB connection, not a {type(con).__name__}."
        )
    DuckDB(con).query(script(temporary))
