"""What is the ten-year risk of cardiovascular disease under each of four statin strategies?

These are the four questions that open Boyer's talk. The cohort is simulated, so the true risks are
known. A high LDL prompts treatment, which lowers the next LDL; the frail drop out sooner; and
people die of other causes.

    python examples/statins.py [people]
"""

import sys

import numpy as np
import polars as pl

import cfsql

LEVELS = np.array(["none", "lifestyle", "statin"])
NONE, LIFESTYLE, STATIN = range(3)
# Each strategy in SQL; and for the simulation, from the year, this and the last LDL.
STRATEGIES = {
    cfsql.Strategy("statin", name="statins today"): lambda year, ldl, before: STATIN,
    cfsql.Strategy(
        "CASE WHEN ldl > 190 AND lag(ldl) > 190 THEN 'statin' ELSE 'none' END",
        stay=True,
        name="after two LDLs over 190",
    ): lambda year, ldl, before: np.where((ldl > 190) & (before > 190), STATIN, NONE),
    cfsql.Strategy(
        "CASE WHEN year > 0 AND ldl > 160 THEN 'statin' ELSE 'lifestyle' END",
        stay=True,
        name="lifestyle first",
    ): lambda year, ldl, before: np.where((year > 0) & (ldl > 160), STATIN, LIFESTYLE),
    cfsql.Strategy("none", name="never"): lambda year, ldl, before: NONE,
}


def simulate(size, rule=None, seed=0):
    """A visit every two years. With a rule, everyone follows it and nobody drops out."""
    rng = np.random.default_rng(seed)
    age, smoker = rng.uniform(45, 75, size).round(), rng.random(size) < 0.25
    usual = rng.normal(160, 25, size) + 8 * smoker
    years, status = np.full(size, 10.0), np.zeros(size, int)
    ldl, took, rows = np.zeros(size), np.full(size, NONE), []
    for year in range(0, 10, 2):
        before, ldl = ldl, (usual - np.array([0, 10, 45])[took] + rng.normal(0, 12, size)).round()
        if rule:
            took = np.where(took == STATIN, STATIN, rule(year, ldl, before))
        else:
            odds = np.outer((ldl - 160) / 40 + 0.3 * smoker, [0, 0.2, 0.9]) + np.array(
                [0.3, 0, -0.3]
            )
            habit = np.diag([2, 2, 3.5])[took] * bool(year)
            took = (odds + habit + rng.gumbel(size=(size, 3))).argmax(axis=1)
        aged = (age + year - 60) / 10
        rates = [
            np.exp(-4.0 + 0.3 * aged + 0.5 * smoker + (ldl - 160) / 100) * (not rule) + 1e-300,
            np.exp(-4.1 + 0.5 * aged + 0.6 * smoker + (ldl - 160) / 90 - 0.15 * (took == STATIN)),
            np.exp(-4.8 + 0.8 * aged + 0.6 * smoker),
        ]
        waits, here = rng.exponential(size=(3, size)) / rates, years > year
        columns = {"id": range(size), "year": year, "age": age, "smoker": smoker * 1, "ldl": ldl}
        rows.append(pl.DataFrame(columns | {"therapy": LEVELS[took]}).filter(here))
        ends = here & (waits.min(axis=0) < 2)
        years = np.where(ends, year + np.ceil(100 * waits.min(axis=0).clip(max=2)) / 100, years)
        status = np.where(ends, waits.argmin(axis=0), status)
    table = pl.concat(rows).sort("id", "year")
    return table.with_columns(years=years[table["id"]].round(2), status=status[table["id"]])


study = cfsql.Study(
    simulate(int(sys.argv[1]) if sys.argv[1:] else 40_000),
    outcome=cfsql.Event(time="years", status="status", horizon=10, competing=2),
    treatment="therapy",
    treated="statin",
    id="id",
    visit="year",
    covariates=["age", "smoker", "ldl"],
)
today, *_, never = STRATEGIES

risks = study.mean(list(STRATEGIES), estimator=["naive", "dr"])
truths = {
    str(strategy): (simulate(300_000, rule, seed=1).filter(year=0)["status"] == 1).mean()
    for strategy, rule in STRATEGIES.items()
}
table = risks.to_polars().select(
    "under", "estimator", "estimate", "std_error", truth=pl.col("under").replace_strict(truths)
)
print("Simulated data. The ten-year risk under each strategy.")
print(table.with_columns(pl.selectors.float().round(3)))
print("The people who follow each strategy, by the year of the visit.")
print(risks.followers.pivot("visit", index="under", values="followed"))

print(study.hazard_ratio("statin", versus="none"))
print(study.hazard_ratio(today, versus=never))

untreated = study.fit(["age", "smoker", "ldl"], under=never)
print(untreated.risk_table({"age": [50, 70], "smoker": [0, 1], "ldl": [130, 190]}))

figure = study.effect(list(STRATEGIES)[:3], versus=never, horizon=[2, 4, 6, 8, 10]).plot()
