"""The question, and the main findings, in sentences."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from cfsql.report.findings import Finding, Findings
from cfsql.report.words import POPULATIONS, SOURCES, joined, metric_name
from cfsql.results import COLUMNS

Row = dict[str, Any]
_MOST_SENTENCES = 12


def outcome(found: Findings, horizon: float | None = None) -> str:
    text = f"{metric_name('mean', found.is_binary)} of `{found.specification.stack.roles.outcome}`"
    return f"{text} by time {horizon:g}" if horizon else text


def arms(each: Sequence[Finding], found: Findings) -> str:
    """Those that some findings are under."""
    named = [text for own in each for text in own.labels("under")]
    named += [
        text for own in each if own.verb in ("hazard_ratio", "fit") for text in own.labels("versus")
    ]
    treatment = found.specification.stack.roles.treatment
    either = joined(f"`{text}`" for text in named).replace("` and `", "` or `")
    return f", had `{treatment}` been set to {either}" if named else ""


def question(found: Findings) -> str:
    roles = found.specification.stack.roles
    if roles.outcome is None:
        return "How alike are the samples and their arms? The study has no outcome yet."
    pairs = [pair for own in found.estimates for pair in own.settings()]
    where = joined(POPULATIONS[population] for _, population in pairs)
    if roles.treatment is None:
        return f"What is the {outcome(found)} in {where}?"
    under = f"under each choice of `{roles.treatment}`"
    return f"What would the {outcome(found)} be in {where}, {under}?"


def estimands(found: Findings) -> list[str]:
    sources: dict[str, list[str]] = {}
    for setting, population in (pair for own in found.estimates for pair in own.settings()):
        sources.setdefault(POPULATIONS[population], []).append(SOURCES[setting])
    had = arms(found.estimates, found)
    return [
        f"Outcomes in {where}{had}, as learned from {joined(own)}."
        for where, own in sources.items()
    ]


def _digits(row: Row, value: float, is_risk: bool) -> str:
    return f"{100 * value:z.1f}" if is_risk else f"{value:z,.{_decimals(row)}f}"


def _value(row: Row, is_risk: bool) -> str:
    is_gap = "difference" in (row["metric"], row["setting"])
    return (
        _digits(row, row["estimate"], is_risk) + (" percentage points" if is_gap else "%") * is_risk
    )


def _number(row: Row, is_risk: bool, confidence: float) -> str:
    if row["conf_low"] is None:
        return _value(row, is_risk)
    low, high = (_digits(row, row[end], is_risk) for end in ("conf_low", "conf_high"))
    return f"{_value(row, is_risk)} ({100 * confidence:g}% interval {low} to {high})"


def _decimals(row: Row) -> int:
    size = row["std_error"] or abs(row["estimate"]) / 100 or 1
    return next((digits for digits in range(9) if size * 10**digits >= 3), 9)


def _headline(own: Finding) -> pl.DataFrame:
    """The rows that speak for a result: of everyone, at the last horizon, by its best estimator."""
    table = own.table.drop_nulls("estimate") if own.shown else own.table
    if table.is_empty() or own.choices.by or own.choices.tilt or set(table.columns) - set(COLUMNS):
        return table.clear()
    ranked = sorted(
        table["estimator"].unique(maintain_order=True), key=lambda e: (e != "dr", e == "naive")
    )
    table = table.filter(estimator=ranked[0])
    return table.filter(horizon=table["horizon"].max()) if "horizon" in table.columns else table


def _under(found: Findings, row: Row) -> str:
    """An arm of 0 or 1 says little by itself."""
    under, treatment = row["under"], found.specification.stack.roles.treatment
    is_terse = under is not None and (len(under) < 3 or under in ("True", "False"))
    return "" if under is None else f" under `{f'{treatment} = ' * is_terse}{under}`"


def _of_estimates(found: Findings, own: Finding) -> Iterator[str]:
    rows, confidence = _headline(own).to_dicts(), own.choices.confidence
    means = [r for r in rows if r["metric"] == "mean"]
    start = "Unadjusted" if rows and rows[0]["estimator"] == "naive" else None
    start = start or (rows and f"By {SOURCES[rows[0]['setting']]}") or ""
    if means:
        each = joined(_number(r, found.is_binary, confidence) + _under(found, r) for r in means)
        where = POPULATIONS.get(means[0]["population"], means[0]["population"])
        yield f"{start}, the {outcome(found, means[0].get('horizon'))} in {where} would be {each}."
    for row in (r for r in rows if r["metric"] in ("difference", "hazard_ratio")):
        is_risk = found.is_binary and row["metric"] == "difference"
        yield (
            f"{start}, the {metric_name(row['metric'], found.is_binary)}{_under(found, row)} "
            f"against `{row['versus']}` is {_number(row, is_risk, confidence)}."
        )


def _of_benchmark(
    found: Findings, own: Finding, verdicts: Sequence[str] = ("agree", "inconclusive")
) -> Iterator[str]:
    table = _headline(own)
    labels = [name for name in ("metric", "under", "model", "threshold") if name in table.columns]
    parts = table.partition_by(labels, maintain_order=True) if table.height else []
    for rows in sorted(parts, key=lambda rows: rows["under"][0] != found.control):
        each = {row["setting"]: row for row in rows.to_dicts()}
        sides = [row for name, row in each.items() if name in SOURCES and name != "joint"]
        gap = each.get("difference") or each.get("ratio")
        if gap and gap["verdict"] in verdicts and len(sides) == 2 and rows.height == len(each):
            is_risk = found.is_binary and gap["metric"] in ("mean", "difference")
            values = [f"{_value(row, is_risk)} by {SOURCES[row['setting']]}" for row in sides]
            size = _number(gap, is_risk, own.choices.confidence)
            verdict = _verdict(found, own, gap)
            yield f"{verdict} It is {joined(values)}: a {gap['setting']} of {size}."


def _verdict(found: Findings, own: Finding, gap: Row) -> str:
    what = metric_name(gap["metric"], found.is_binary) + _under(found, gap)
    if gap.get("versus"):
        what += f" against `{gap['versus']}`"
    elif gap["metric"] == "mean" and gap["under"] == found.control is not None:
        what = f"control {what}"
    if gap["verdict"] == "agree":
        return f"The sources agree on the {what}, within the margin."
    if gap["verdict"] == "inconclusive":
        return f"On the {what}, the sources are not shown to differ, nor to agree."
    if "published" in own.labels("setting"):
        return f"The sources disagree on the {what}."
    if not any("sources disagree" in text for text in own.answer.warnings):
        return f"The {what} may not transport, though among several tests that could be chance."
    return f"The {what} does not transport from the trial, or else the other sample is confounded."


def failures(found: Findings) -> list[str]:
    """The benchmarks that found a difference, which belong among the warnings."""
    return [
        text for own in found.of("benchmark") for text in _of_benchmark(found, own, ["disagree"])
    ]


def _of_performance(found: Findings, own: Finding) -> Iterator[str]:
    table = _headline(own)
    if "versus" in table.columns:
        table = table.filter(pl.col("versus").is_null())
    if "threshold" in table.columns:
        table = table.filter(pl.col("threshold").is_null())
    for rows in table.partition_by("under", "model", maintain_order=True) if table.height else ():
        first, confidence = rows.row(0, named=True), own.choices.confidence
        each = [
            f"{metric_name(r['metric'], found.is_binary)} {_number(r, False, confidence)}"
            for r in rows.to_dicts()
        ]
        yield f"As a prediction{_under(found, first)}, `{first['model']}` has {joined(each)}."


def in_brief(found: Findings) -> list[str]:
    kinds = [
        (_of_estimates, ["effect", "mean", "hazard_ratio"]),
        (_of_benchmark, ["benchmark"]),
        (_of_performance, ["evaluate"]),
    ]
    texts = [text for say, verbs in kinds for own in found.of(*verbs) for text in say(found, own)]
    return list(dict.fromkeys(texts))[:_MOST_SENTENCES]
