"""Can a survey stand in for a trial's control group?

Data: the National Supported Work trial and the Current Population Survey (LaLonde 1986; Dehejia and
Wahba 1999), from the `causaldata` package. Install it with `pip install ".[examples]"`.
"""

import pandas as pd
from causaldata import cps_mixtape, nsw_mixtape

import cfsql

trial, survey = nsw_mixtape.load_pandas().data, cps_mixtape.load_pandas().data
roles = {"outcome": "re78", "treatment": "treat"}

print("The trial: the effect of job training on earnings in 1978, in dollars.")
print(cfsql.Study(trial, **roles).effect(1, versus=0, estimator="naive"))

print("\nThe trainees against the survey, which is nothing like them until it is adjusted.")
study = cfsql.Study(
    pd.concat([trial[trial.treat == 1], survey]),
    covariates=[
        *["age", "educ", "black", "hisp", "marr", "nodegree"],
        *["re74", "re75", "re74 = 0", "re75 = 0"],
    ],
    **roles,
)
print(study.effect(1, versus=0, population="treated", estimator=["naive", "om", "ipw", "dr"]))
