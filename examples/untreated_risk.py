"""What is a smoker's risk of death by 1992, had they not quit?

The tables have the form of the MESA analysis in Boyer's talk: a factual and a counterfactual fit,
and then each one's performance by four estimators.

Data: the NHANES I Epidemiologic Follow-up Study, as extracted by Hernán and Robins for "Causal
Inference: What If", from the `causaldata` package. Install it with `pip install ".[examples]"`.
"""

import polars as pl
from causaldata import nhefs

import cfsql

PREDICTORS = ["age / 10", "sex", "smokeintensity / 10", "smokeyrs / 10", "wt71 / 10"]
OTHERS = ["race", "factor(education)", "factor(exercise)", "factor(active)"]

study = cfsql.Study(
    nhefs.load_pandas().data,
    outcome="death",
    treatment="qsmk",
    covariates=PREDICTORS + OTHERS,
    split=0.5,
    id="seqn",
)
models = {
    "factual": study.fit(PREDICTORS, estimator="naive"),
    "counterfactual": study.fit(PREDICTORS, under=0, estimator="ipw"),
}
for name, model in models.items():
    print(f"The {name} fit.\n{model.odds_ratios}\n")

estimators = ["naive", "om", "ipw", "dr"]
result = study.evaluate(models, under=0, estimator=estimators, bootstrap=1000)
cell = pl.format("{} ({})", pl.col("estimate").round(3), pl.col("std_error").round(3))
table = result.to_polars().filter(pl.col("versus").is_null())
table = table.select("estimator", pl.format("{}, {}", "metric", "model").alias("column"), cell=cell)
print("Performance had nobody quit, with errors from 1,000 bootstrap replicates.")
print(table.pivot("column", index="estimator"))

calibration = study.calibration(models, under=0, bins=5)
figures = {
    "calibration": calibration.plot(),
    "roc": study.roc(models, under=0).plot(),
    "decision": study.decision_curve(models, under=0).plot(),
    "odds": models["counterfactual"].odds_ratios.plot(),
}
