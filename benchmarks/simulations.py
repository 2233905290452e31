"""Bias and coverage against simulated truth. Prints the tables of docs/validation.md.

python -m benchmarks.simulations [--runs 1000] [study ...]
"""

import argparse
import warnings
from itertools import product

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression

import cfsql
from benchmarks import worlds
from benchmarks.worlds import RIGHT, WRONG

ESTIMATORS = ["om", "ipw", "dr"]
SETTINGS = ["observational", "transport", "joint", "no treatment"]


def generators(runs):
    return (np.random.default_rng([2027, run]) for run in range(runs))


def summarise(runs, by):
    error = pl.col("estimate") - pl.col("truth")
    covered = pl.col("truth").is_between(pl.col("conf_low"), pl.col("conf_high"))
    table = pl.concat(runs, how="diagonal").group_by(by, maintain_order=True)
    return table.agg(
        runs=pl.len(), bias_in_sd=error.mean() / error.std(), coverage=100 * covered.mean()
    )


def with_truth(result, truth, **labels):
    table = result.to_polars().filter(pl.col("metric").is_in(list(truth)))
    labelled = {name: pl.lit(value) for name, value in labels.items()}
    return table.with_columns(truth=pl.col("metric").replace_strict(truth), **labelled)


def one_run(rng, setting, binary, wrong):
    treated = setting != "no treatment"
    data = worlds.stacked(rng, 3000, binary, treated)
    models = {"outcome_model": RIGHT, "selection_model": RIGHT}
    models |= {"treatment": "a", "treatment_model": RIGHT} if treated else {}
    for name in models:
        if name.endswith("_model") and wrong == ("outcome" if "outcome" in name else "weights"):
            models[name] = WRONG
    options = {"estimator": ESTIMATORS if wrong == "neither" else "dr"}
    options |= {"setting": setting} if treated else {}
    labels = {"setting": setting, "outcome": "binary" if binary else "continuous", "wrong": wrong}
    truth = worlds.truth(binary)
    metrics = [metric for metric in truth if metric != "difference"]
    with cfsql.Study(data, outcome="y", source="s", **models) as study:
        result = study.evaluate("g", 0 if treated else None, metrics=metrics, **options)
        yield with_truth(result, truth, **labels)
        if treated:
            effect = {"difference": truth["difference"]}
            yield with_truth(study.effect(1, **options), effect, **labels)


def core(runs):
    """Every setting and estimator, with right models, and `dr` with either one wrong."""
    cells = product(SETTINGS, [True, False], ["neither", "outcome", "weights"])
    by = ["setting", "outcome", "wrong", "estimator", "metric"]
    found = pl.concat(
        summarise([table for rng in generators(runs) for table in one_run(rng, *cell)], by)
        for cell in cells
    )
    return pooled(found, ["setting", "estimator", "wrong"])


def pooled(found, by):
    """Prints any cell that is not valid, and gives the cells pooled."""
    show(found.filter(~pl.col("coverage").is_between(92, 98) | (pl.col("bias_in_sd").abs() > 0.1)))
    print(f"Pooled coverage of {found.height} cells: {found['coverage'].mean():.1f}%")
    return found.group_by(by, maintain_order=True).agg(
        cells=pl.len(),
        largest_bias_in_sd=pl.col("bias_in_sd").abs().max(),
        coverage=pl.col("coverage").mean(),
        lowest=pl.col("coverage").min(),
        highest=pl.col("coverage").max(),
    )


def boyer_run(rng, population):
    wrong = ["x1", "x2", "x3"]
    right = [*wrong, "x1 * x1"]
    train, test = worlds.boyer(rng, 1000), worlds.boyer(rng, 1000)
    model = LogisticRegression(C=np.inf).fit(train[wrong], train["y"])
    test = test.with_columns(g=model.predict_proba(test[wrong])[:, 1])
    g = model.predict_proba(population[wrong])[:, 1]
    truth = worlds.performance(population["risk"].to_numpy(), g, binary=True)
    yield pl.DataFrame({"column": "truth", "metric": list(truth), "estimate": truth.values()})[1:]
    for label, e, mu, estimators in [
        ("", right, right, ["naive", *ESTIMATORS]),
        (", e wrong", wrong, right, ["ipw", "dr"]),
        (", mu wrong", right, wrong, ["om", "dr"]),
    ]:
        study = cfsql.Study(test, outcome="y", treatment="a", treatment_model=e, outcome_model=mu)
        table = study.evaluate("g", under=0, estimator=estimators).to_polars()
        yield table.select((pl.col("estimator") + label).alias("column"), "metric", "estimate")


def boyer(runs):
    """Experiment 2 of Boyer, Dahabreh and Steingrimsson: the mean of each estimate."""
    population = worlds.boyer(np.random.default_rng(0), 100_000)
    found = pl.concat(table for rng in generators(runs) for table in boyer_run(rng, population))
    return found.pivot("column", index="metric", values="estimate", aggregate_function="mean")


def hard_run(rng, case):
    shift, rows, options, design = case
    trial, target = worlds.shifted(rng, *rows, shift)
    if design:
        target = worlds.survey(rng)
    study = cfsql.Study(
        trial=trial, target=target, outcome="y", treatment="a", covariates=WRONG, **design
    )
    return study.effect(1, **{"estimator": ESTIMATORS} | options)


def hard(runs):
    """The effect, transported under a survey design, with heavy weights, and with trimming."""
    survey = {"weights": "w", "strata": "stratum", "cluster": "site"}
    cases = {
        "survey target": (0.3, (1000, 1), {}, survey),
        "heavy weights": (1.0, (1200, 1800), {}, {}),
        "very heavy weights": (1.4, (1200, 1800), {}, {}),
        "heavy, trim=5": (1.0, (1200, 1800), {"estimator": "dr", "trim": 5}, {}),
        "heavy, trim_quantile=0.95": (
            1.0,
            (1200, 1800),
            {"estimator": "dr", "trim_quantile": 0.95},
            {},
        ),
    }
    return _effects(cases, runs)


def registry(runs):
    """The effect, transported from 1,000 rows to 1.5 million. A fifth of the runs."""
    return _effects({"1,000 to 1.5M": (0.3, (1000, 1_500_000), {}, {})}, runs // 5)


def _effects(cases, runs):
    found = [
        with_truth(hard_run(rng, case), {"difference": 1 + case[0] / 2}, case=name)
        for name, case in cases.items()
        for rng in generators(runs)
    ]
    return summarise(found, ["case", "estimator"])


def show(table):
    settings = {"tbl_hide_column_data_types": True, "tbl_hide_dataframe_shape": True}
    with pl.Config(
        tbl_formatting="MARKDOWN",
        tbl_rows=-1,
        tbl_cols=-1,
        float_precision=3,
        tbl_width_chars=200,
        **settings,
    ):
        print(table, end="\n\n", flush=True)


def main(description, *each):
    studies = {study.__name__: study for study in each}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("studies", nargs="*", default=list(studies), help=", ".join(studies))
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", cfsql.AnalysisWarning)
    for name in arguments.studies:
        print(studies[name].__doc__)
        show(studies[name](arguments.runs))


if __name__ == "__main__":
    main(__doc__, core, boyer, hard, registry)
