"""Wraps graphs of formulas as DuckDB table macros, with the templates in `sql/macros`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from textwrap import indent
from typing import NamedTuple

from cfsql.builder.compose import apply, number, times
from cfsql.builder.formulas import file_text
from cfsql.builder.layers import expression
from cfsql.builder.nodes import Column, Node
from cfsql.builder.relations import relation
from cfsql.builder.steps import Steps

START = "CREATE MACRO "
_SUFFIXES = ("", "_versus")
_FLAGS = "f s y in_source chosen_estimator chosen_setting has_mu has_e has_p uses_trial uses_cells"


class Line(NamedTuple):
    metric: str
    estimate: Node
    influence: Node
    scale: str
    # For each label, the macro's parameter that gives it, or NULL.
    labels: Mapping[str, str]


@dataclass
class Macro:
    name: str
    summary: str
    arms: int = 1
    has_outcome: bool = True
    has_score: bool = False
    has_variables: bool = False

    def parameters(self) -> list[str]:
        """None of these names may be a column of the steps, which a parameter would shadow."""
        required = ["data"] + ["outcome"] * self.has_outcome + ["prediction"] * self.has_score
        required += ["variables"] * self.has_variables + ["treatment", "under", "versus"] * (
            self.arms > 1
        )
        optional = ["treatment", "under"] * (self.arms == 1) + ["covariates", "trial", "setting"]
        optional += ["subgroup"] * (not self.has_variables) + ["selection_model"]
        models = ["treatment_model"] + ["outcome_model"] * self.has_outcome
        optional += [model + suffix for suffix in _SUFFIXES[: self.arms] for model in models]
        defaults = dict.fromkeys(optional, "NULL") | {"weight": "1", "frequency": "1"}
        defaults |= {"estimator": "'dr'"} if self.has_outcome else {}
        defaults |= {"threshold": "0.5"} if self.has_score else {}
        return required + [f"{name} := {value}" for name, value in defaults.items()]

    def _columns(self) -> dict[str, str]:
        columns = {"y": "NULL", "has_mu": "FALSE", "grp": "{'own': subgroup}"}
        if self.has_outcome:
            columns["y"] = (
                "CASE WHEN isfinite(CAST(outcome AS DOUBLE)) THEN CAST(outcome AS DOUBLE) END"
            )
            columns["has_mu"] = "typeof(outcome_model) <> '\"NULL\"'"
        for at, suffix in enumerate(_SUFFIXES[: self.arms]):
            level = ("under", "versus")[at]
            columns[f"in_arm_{at}"] = (
                f"typeof(treatment) = '\"NULL\"' AND {level} IS NULL OR treatment = {level}"
            )
            columns[f"own_e_{at}"] = f"CAST(treatment_model{suffix} AS DOUBLE)"
            if self.has_outcome:
                columns[f"own_mu_{at}"] = f"CAST(outcome_model{suffix} AS DOUBLE)"
        if self.arms > 1:
            columns["own_e_1"] = (
                "CAST(COALESCE(treatment_model_versus, 1 - treatment_model) AS DOUBLE)"
            )
            columns["has_e_versus"] = "typeof(treatment_model_versus) <> '\"NULL\"'"
        conditions = (
            ["covariates"]
            + ["subgroup"] * (not self.has_variables)
            + ["prediction"] * self.has_score
        )
        columns["cell"] = f"row({', '.join(conditions)})"
        if self.has_score:
            columns |= {"risk": "CAST(prediction AS DOUBLE)", "cut": "CAST(threshold AS DOUBLE)"}
        if self.has_variables:
            entries = "CAST(variables AS MAP(VARCHAR, DOUBLE))"
            columns |= {
                "grp": f"unnest(map_keys({entries}))",
                "x": f"unnest(map_values({entries}))",
            }
        return columns

    def _checks(self) -> dict[str, str]:
        checks = {}
        for at, suffix in enumerate(_SUFFIXES[: self.arms]):
            inside = f"COALESCE(own_e_{at} > 0 AND own_e_{at} <= 1, FALSE)"
            checks[f"in_source AND has_e AND NOT {inside}"] = (
                f"treatment_model{suffix} must lie within (0, 1]"
            )
            if self.has_outcome:
                unusable = f"NOT COALESCE(isfinite(own_mu_{at}), FALSE)"
                checks[f"has_mu AND {unusable}"] = f"outcome_model{suffix} is missing"
        if self.has_outcome:
            checks["in_source AND y IS NULL"] = "outcome is missing, NaN or infinite"
        if self.arms > 1:
            third = "in_source AND has_e AND NOT has_e_versus AND NOT (in_arm_0 OR in_arm_1)"
            checks[third] = "with three arms, give treatment_model_versus"
        if self.has_score:
            checks["in_source AND y NOT IN (0, 1)"] = "outcome must be 0 or 1"
            checks["NOT COALESCE(risk >= 0 AND risk <= 1, FALSE)"] = (
                "prediction must lie within [0, 1]"
            )
            checks["NOT COALESCE(cut >= 0 AND cut < 1, FALSE)"] = "threshold must lie within [0, 1)"
        if self.has_variables:
            checks["NOT COALESCE(isfinite(x), FALSE)"] = "one of the variables is missing"
        return checks

    def text(self, steps: Steps, ending: str, *between: str) -> str:
        head = _template("rows").substitute(
            estimator="estimator" if self.has_outcome else "'ipw'",
            columns=",\n    ".join(f"{sql} AS {name}" for name, sql in self._columns().items()),
            checks="\n    ".join(
                f"WHEN {bad} THEN error('{why}')" for bad, why in self._checks().items()
            ),
        )
        parameters = indent(",\n".join(self.parameters()), "  ")
        body = "WITH\n" + ",\n".join(own.rstrip() for own in (head, *between, steps.text(ending)))
        return f"-- {self.summary}\n{START}{self.name}(\n{parameters}\n) AS TABLE\n{body};\n"


def _template(name: str) -> Template:
    return Template(file_text(f"macros/{name}"))


def _alike(merged: str, sums: str) -> str:
    """Such rows may differ in the columns `merged`, for which `sums` then stand."""
    return _template("alike").substitute(merged=f"source_row, {merged}", sums=sums)


def _steps(nodes: Sequence[Node], carried: str, first: str = "cf_stack") -> Steps:
    columns = [Column(name) for name in carried.split()]
    return Steps("duckdb", [*columns, *nodes], first, names_shared=True)


def rows(macro: Macro, outputs: Mapping[str, Node]) -> str:
    """A macro that gives the user's rows, with more columns."""
    steps = _steps(list(outputs.values()), "source_row")
    columns = ", ".join(f"{steps.sql(node)} AS {name}" for name, node in outputs.items())
    return macro.text(steps, f"SELECT source_row.*, {columns} FROM {steps.last}")


def balance(macro: Macro, outputs: Mapping[str, Node]) -> str:
    steps = _steps(list(outputs.values()), "grp", "cf_alike")
    columns = ", ".join(f"any_value({steps.sql(node)}) AS {name}" for name, node in outputs.items())
    ending = f"SELECT grp AS variable, {columns} FROM {steps.last} GROUP BY grp ORDER BY grp"
    means = "SUM(f) AS f, SUM(f * x) / SUM(f) AS x, SUM(f * x * x) / SUM(f) AS x_squared"
    return macro.text(steps, ending, _alike("f, x", means))


def _interval_end(critical_value: float) -> str:
    values = {
        "estimate": Column("estimate"),
        "reach": times(number(critical_value), Column("own_error")),
    }
    logit, log, linear = (
        expression(apply("variance/interval", scale, **values), "duckdb")
        for scale in ("logit", "log", "linear")
    )
    return (
        f"CASE WHEN scale = 'logit' AND is_binary THEN {logit} "
        f"WHEN scale = 'log' THEN {log} ELSE {linear} END"
    )


def estimates(macro: Macro, lines: Sequence[Line], critical_value: float) -> str:
    """A macro that gives results. Outside its own subgroup, a row has no influence."""
    nodes = {f"value_{at}": line.estimate for at, line in enumerate(lines)}
    nodes |= {f"z_{at}": line.influence for at, line in enumerate(lines)}
    steps = _steps(list(nodes.values()), f"grp {_FLAGS}", "cf_alike")
    tables = {
        "units": "SELECT * REPLACE ({'grp': grp, 's': s} AS s), 0 AS stratum FROM cf_values",
        "sizes": "SELECT {'grp': grp, 's': s} AS s, 0 AS stratum, 1 AS unsampled, "
        "SUM(SUM(f)) OVER (PARTITION BY cf_values.s) AS n FROM cf_values GROUP BY grp, cf_values.s",
    }
    structs = []
    for at, line in enumerate(lines):
        fields = {"place": at, "own_metric": f"'{line.metric}'", "scale": f"'{line.scale}'"}
        fields |= {f"own_{label}": value for label, value in line.labels.items()}
        fields |= {
            "estimate": f"CASE WHEN isfinite(value_{at}) THEN value_{at} END",
            "variance": f"variance_{at}",
        }
        structs.append(
            "\n    {" + ", ".join(f"'{name}': {sql}" for name, sql in fields.items()) + "}"
        )
    casts = {
        "versus": "CAST(own_versus AS VARCHAR) AS versus,",
        "threshold": "CAST(own_threshold AS DOUBLE) AS threshold,",
    }
    ending = _template("estimates").substitute(
        last=steps.last,
        values=",\n         ".join(f"{steps.sql(node)} AS {name}" for name, node in nodes.items()),
        variance=relation("variance/design", "duckdb", tables, {"z": len(lines)}),
        summed=", ".join(f"sum(variance_{at}) AS variance_{at}" for at in range(len(lines))),
        estimates=", ".join(f"any_value(value_{at}) AS value_{at}" for at in range(len(lines))),
        lines=",".join(structs),
        labels=" ".join(casts.get(label, "") for label in lines[0].labels),
        low=_interval_end(-critical_value),
        high=_interval_end(critical_value),
    )
    return macro.text(steps, f",\n{ending}", _alike("f", "SUM(f) AS f"))
