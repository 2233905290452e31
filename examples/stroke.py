"""How well would a random forest predict early death after a stroke in the United Kingdom?

It has the form of the CASS analysis in Boyer's talk: a forest for each arm is fitted on half of the
data and evaluated on the rest, from a trial, an observational sample, and both. Patients outside
the UK serve as the trial, and those in it as the observational sample. Their risks differ, and
the joint analysis warns of it.

    python examples/stroke.py ist.csv

Data: the International Stroke Trial database (Sandercock, Niewada and Czlonkowska 2011; ODC-By).
"""

import sys

import polars as pl
from sklearn.ensemble import RandomForestRegressor

import cfsql

PREDICTORS = ["AGE", "SEX", "RSBP", "RCONSC", "STYPE"]
SETTINGS = ["transport", "observational", "joint"]

study = cfsql.Study(
    cfsql.Source(sys.argv[1], where="STYPE <> 'OTH'"),
    outcome="ID14",
    treatment="RXASP",
    source="COUNTRY <> 'UK'",
    covariates=[*PREDICTORS, "RDELAY", "RDEF1", "RDEF4", "RVISINF", "RSLEEP"],
    split=0.5,
)
forest = RandomForestRegressor(100, min_samples_leaf=50, max_features=0.5)
tables, figures = [], {}
for aspirin in ("Y", "N"):
    models = {
        setting: study.fit(PREDICTORS, aspirin, estimator="ipw", learner=forest, setting=setting)
        for setting in SETTINGS
    }
    for setting, model in models.items():
        result = study.evaluate(model, aspirin, metrics=["mse", "auc", "oe_ratio"], setting=setting)
        tables.append(result.to_polars())
    figures[aspirin] = study.calibration(models, aspirin, setting="observational").plot()

cell = pl.format("{} ({})", pl.col("estimate").round(3), pl.col("std_error").round(3))
table = pl.concat(tables).with_columns(cell=cell)
print("Each forest's doubly robust performance in the UK, by the data that fit and test it.")
print(table.pivot("metric", index=["under", "setting"], values="cell"))
