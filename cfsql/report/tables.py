"""Results as the tables of a report."""

import polars as pl

from cfsql.analyses.balance import Balance
from cfsql.analyses.overlap import Overlap
from cfsql.display import Shown
from cfsql.report.findings import Finding, Findings
from cfsql.report.masking import HIDDEN
from cfsql.report.words import metric_name
from cfsql.results import LABELS, cell, decimals_for

MOST_ROWS = 120
# The points of a curve are in its figure.
_POINTS = {
    "calibration": ["smooth", "observed", "predicted"],
    "roc": ["sensitivity", "specificity"],
    "decision_curve": ["net_benefit"],
}
_STEPS = {
    "input": "read",
    "where": "after the filter",
    "weights": "with a weight above 0",
    "missing": "with complete values",
}
_HEADINGS = {
    "p_value": "p",
    "ess": "effective n",
    "weight_sum": "sum, over the target",
    "weight": "largest",
    "weight_share": "its share",
    "beyond_support": "share of the target beyond",
}


def flow(found: Findings) -> Shown:
    """Steps that remove nobody are left out."""
    rows = []
    for own in found.checked.flow.filter(pl.col("removed").ne_missing(0)).partition_by(
        "sample", maintain_order=True
    ):
        for at, (step, lost, left) in enumerate(found.mask.flow(own.drop("sample").rows())):
            rows.append((own["sample"][0] * (not at), _STEPS.get(step, step), lost, left))
    unit = "people" if found.specification.stack.history else "rows"
    table = pl.DataFrame(
        rows, dict.fromkeys(["sample", "step", "removed", unit], pl.String), orient="row"
    )
    return Shown("The flow of rows", table, ["removed", unit])


def table_one(found: Findings) -> list[Shown]:
    """The widest, as each setting's describes the same people."""
    each = [own.shown.tables()[0] for own in found.of("balance") if own.shown]
    widest = max(each, key=lambda own: own.cells.width, default=None)
    return [widest._replace(heading="Table 1. Mean (SD), or share")] if widest else []


def of_finding(found: Findings, own: Finding) -> list[Shown]:
    result = own.shown
    if result is None:
        return []
    if isinstance(result, Balance):
        return result.tables()[1:2]
    if isinstance(result, Overlap):
        return [
            Shown(
                heading,
                cells.rename(_HEADINGS, strict=False),
                [_HEADINGS.get(n, n) for n in numeric],
            )
            for heading, cells, numeric in result.tables()
        ]
    table = result.to_polars().with_columns(pl.Series(" mark", result.marks, pl.String))
    table = table.filter(~pl.col("metric").is_in(_POINTS.get(own.verb, [""])))
    if table.is_empty():
        return []
    labels = [name for name in (*LABELS, *result.by) if name in table.columns]
    same = [name for name in labels[1:] if table[name].n_unique() == 1]
    heading = ", ".join(f"{n}: {cell(n, table[n][0], 0)}" for n in same if table[n][0] is not None)
    if table.height > MOST_ROWS:
        heading += f" (the first {MOST_ROWS} of {table.height:,} rows)"
    decimals, rows = max(decimals_for(table["std_error"]) - 1, 0), []
    interval = f"{100 * own.choices.confidence:g}% interval"
    for row in table.head(MOST_ROWS).iter_rows(named=True):
        text = {name: cell(name, value, decimals) for name, value in row.items()}
        shown = {name: text[name] for name in labels if name not in same}
        shown["metric"] = metric_name(row["metric"], found.is_binary)
        shown["estimate"] = row[" mark"] or text["estimate"] or "undefined"
        shown[interval] = text["conf_low"] and f"{text['conf_low']} to {text['conf_high']}"
        text["n"] = text["n"] or row[" mark"] or HIDDEN * bool(result.marks.count())
        others = ["verdict", "p_value", "n"] if "verdict" in row else ["p_value", "n", "ess"]
        rows.append(
            shown | {_HEADINGS.get(name, name): text[name] for name in others if name in row}
        )
    return [Shown(heading, pl.DataFrame(rows), ["estimate", interval, "n", *_HEADINGS.values()])]
