"""Would a catheter's effect in a trial hold for the patients who get one in practice?

It has the form of the PAC-Man analysis in Elliott's talk: a trial of 1,013, and a registry of 1,052
treated patients who each stand for 100. The data are simulated, with means like those of the talk's
table. The catheter helps in district hospitals and harms in teaching ones, which the trial
under-represents. It needs the `bart` extra.

    python examples/catheter.py [draws]
"""

import sys

import numpy as np
import polars as pl

import cfsql

# In the trial, and in the registry.
NUMBERS = {"age": (64.5, 61.9, 14), "apache2": (17.8, 17.5, 6), "coma_score": (3.95, 3.77, 2)}
SHARES = {
    "female": (0.418, 0.390),
    "ventilated": (0.903, 0.862),
    "teaching": (0.215, 0.412),
    "cardiac": (0.038, 0.032),
    "renal": (0.012, 0.012),
    "respiratory": (0.036, 0.025),
    "liver": (0.025, 0.022),
    "immune": (0.078, 0.068),
}
ADMISSIONS = [(0.063, 0.274, 0.663), (0.093, 0.231, 0.676)]
rng = np.random.default_rng(2005)


def patients(size, sample):
    """Also gives the true effect on those who were treated."""
    x = {name: rng.normal(own[sample], own[2], size) for name, own in NUMBERS.items()}
    x |= {name: (rng.random(size) < own[sample]).astype(int) for name, own in SHARES.items()}
    x["admission"] = rng.choice(["elective", "emergency", "medical"], size, p=ADMISSIONS[sample])
    severity = 0.1 * (x["apache2"] - 18) + 0.02 * (x["age"] - 64) + 0.5 * x["liver"]
    x["survival_chance"] = 1 / (1 + np.exp(severity - 0.15 + rng.normal(0, 0.4, size)))
    odds = 0.7 + severity - 0.6 * (x["admission"] == "elective")
    risks = [1 / (1 + np.exp(-odds - arm * (1.4 * x["teaching"] - 0.45))) for arm in (0, 1)]
    treated = rng.random(size) < (0.5, 1)[sample]
    died = rng.random(size) < np.where(treated, risks[1], risks[0])
    data = pl.DataFrame(x).with_columns(catheter=treated.astype(int), died=died)
    return data, (risks[1] - risks[0])[treated].mean()


(trial, in_trial), (registry, in_registry) = patients(1013, 0), patients(1052, 1)
bart = cfsql.BART(draws=int(sys.argv[1]) if sys.argv[1:] else 1000, trees=50)
study = cfsql.Study(
    trial=trial,
    target=cfsql.Source(registry, weights="100"),
    outcome="died",
    treatment="catheter",
    covariates=[*NUMBERS, *SHARES, "admission", "survival_chance"],
    outcome_model=bart,
    selection_model=bart,
)
print(study.balance(population="treated").table())

result = study.effect(1, versus=0, population="treated", estimator=["sate", "we1", "we2", "pred"])
table = result.to_polars().filter(metric="difference")
print(table.select("estimator", "estimate", "conf_low", "conf_high", "se_method"))
print(f"The true effects are {in_trial:.3f} in the trial and {in_registry:.3f} in the registry.")

check = study.ignorability(under=1)
print(check)
figures = {"draws": result.plot_draws(), "ignorability": check.plot()}
