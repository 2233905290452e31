"""A simulated ICU trial and registry with known truth, analysed end to end."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl

from cfsql.results import Result
from cfsql.study import Study

COVARIATES = ["age", "sex", "admission", "spline(sbp, 4)", "ventilated"]


def _expit(value: pl.Expr) -> pl.Expr:
    return 1 / (1 + (-value).exp())


def simulate(patients: int = 150_000, seed: int = 1) -> pl.DataFrame:
    """Simulated ICU patients. About one in fifteen is in a trial of a monitoring catheter.

    The trial favours younger patients, whom the catheter helps most. In the registry, the sickest
    get it. `risk_0` and `risk_1` are each patient's true risk of death without and with it.
    """
    rng = np.random.default_rng(seed)
    data = pl.DataFrame(
        {
            "age": rng.normal(64, 13, patients).clip(18, 95).round(),
            "sex": rng.choice(["female", "male"], patients),
            "admission": rng.choice(
                ["elective", "emergency", "medical"], patients, p=[0.2, 0.3, 0.5]
            ),
            "sbp": rng.normal(115, 22, patients).clip(60, 190).round(),
            "ventilated": rng.random(patients) < 0.6,
        }
    )
    decades, pressure = (pl.col("age") - 64) / 10, (pl.col("sbp") - 115) / 22
    severity = (
        0.6 * pl.col("ventilated") + 0.5 * (pl.col("admission") != "elective") - 0.3 * pressure
    )
    log_odds = -1.7 + 0.35 * decades + severity + 0.1 * pressure**2

    def draw(chance: pl.Expr) -> pl.Expr:
        return (pl.lit(pl.Series(rng.random(patients))) < chance).cast(pl.Int8)

    data = data.with_columns(
        trial=draw(_expit(-3.0 - 0.6 * decades)),
        risk_0=_expit(log_odds),
        risk_1=_expit(log_odds - 0.2 + 0.5 * decades),
        old_score=_expit(-0.9 + 0.3 * decades),
        new_score=_expit(-1.5 + 0.35 * decades + 0.9 * severity),
    )
    uptake = pl.when(trial=1).then(0.5).otherwise(_expit(-1.6 + 1.2 * severity + 0.15 * decades))
    data = data.with_columns(catheter=draw(uptake))
    return data.with_columns(died=draw(pl.when(catheter=1).then("risk_1").otherwise("risk_0")))


def _section(title: str, result: Result, truth: str) -> str:
    return f"{title}\n\n{result}\n\nTruth: {truth}.\n"


def sections(report: Path) -> Iterator[str]:
    data = simulate()
    registry = data.filter(trial=0)
    risk = registry["risk_0"].to_numpy()
    effect = f"a difference of {np.mean(registry['risk_1'].to_numpy() - risk):.4f}"
    yield (
        f"Simulated data: a trial of a monitoring catheter in {data['trial'].sum():,} ICU "
        f"patients,\nand a registry of {registry.height:,} others. The outcome is death.\n"
    )
    with Study(
        data, outcome="died", treatment="catheter", source="trial", covariates=COVARIATES
    ) as study:
        yield _section(
            "1. What would the catheter do in the registry's patients? The trial as it stands\n"
            "   (naive) is younger, and overstates the benefit; dr carries it to the registry.",
            study.effect(1, versus=0, estimator=["naive", "dr"]),
            effect,
        )
        yield _section(
            "2. The same question from the registry alone, where the sickest get the catheter.",
            study.effect(1, versus=0, estimator=["naive", "dr"], setting="observational"),
            effect,
        )
        scores = {"old": "old_score", "new": "new_score"}
        briers = {
            name: np.mean(risk * (1 - risk) + (risk - registry[column].to_numpy()) ** 2)
            for name, column in scores.items()
        }
        yield _section(
            "3. Which score better predicts death without the catheter, from both samples?",
            study.evaluate(scores, under=0, metrics=["mse", "auc"], setting="joint"),
            " and ".join(f"mse {value:.4f} for {name}" for name, value in briers.items()),
        )
        study.benchmark(1, versus=0, margin=0.03)
        study.fit(["age / 10", "ventilated", "admission"], under=0, setting="joint")
        study.calibration(scores, under=0, setting="joint")
        study.effect(1, versus=0, setting="observational", tilt={1: [-0.6, -0.3, 0, 0.3, 0.6]})
        study.report(report, title="A monitoring catheter in the ICU (simulated data)")
