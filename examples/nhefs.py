"""Does quitting smoking make people gain weight?

Data: the NHANES I Epidemiologic Follow-up Study, as extracted by Hernán and Robins for "Causal
Inference: What If", from the `causaldata` package. Install it with `pip install ".[examples]"`.
"""

from causaldata import nhefs

import cfsql

study = cfsql.Study(
    nhefs.load_pandas().data,
    outcome="wt82_71",
    treatment="qsmk",
    covariates=[
        *["sex", "race", "factor(education)", "factor(exercise)", "factor(active)"],
        *["age", "age^2", "wt71", "wt71^2"],
        *["smokeintensity", "smokeintensity^2", "smokeyrs", "smokeyrs^2"],
    ],
    missing="drop",  # 63 people were not weighed again
)

print("Kilograms gained from 1971 to 1982. The book's weighted estimate is 3.44.")
print(study.effect(1, versus=0, estimator=["naive", "om", "ipw", "dr"]))

print("\nBy sex, where 1 is female.")
print(study.effect(1, versus=0, by="sex"))
