"""From a trial to its population: pseudo-weights and posterior draws, against simulated truth.

python -m benchmarks.populations [--runs 1000] [study ...]
"""

from itertools import product

import numpy as np
import polars as pl
from matplotlib.figure import Figure

import cfsql
from benchmarks.data import expit
from benchmarks.simulations import generators, main, pooled, show, summarise, with_truth
from cfsql.plots.panels import COLOURS

PEOPLE, SAMPLED = 20_000, 1000
ROLES = {"outcome": "y", "treatment": "a", "covariates": ["x1", "x2"]}
TALK = ["sate", "wvd", "we1", "we2", "pred"]
# The trial's log odds, as multiples of x1 + x2 and of x1 x2, for each sign.
TRIALS = {"random": (0, 0), "additive": (0.5, 0), "interaction": (0.5, 0.3)}
SCENARIOS = list(product([0, 0.5], [1, -1], TRIALS))
OUTCOME, SELECTION = ["x1", "x2", "x1 * x1"], ["x1", "x2", "x1 * x2"]


def world(rng, curve=0.5, sign=1, trial="additive", uptake=0.0, is_complex=False, shifts=(0, 0)):
    """A trial and a survey from one new population, and the population's true effects.

    `shifts` are added to each potential outcome outside the trial.
    """
    x1, x2, *noise = rng.normal(size=(4, PEOPLE))
    # Clusters of 25 differ in x1 and in the effect.
    cluster = np.arange(PEOPLE) // 25
    if is_complex:
        x1 = 0.9 * x1 + 0.44 * rng.normal(size=PEOPLE // 25)[cluster]
        noise[1] = 0.95 * noise[1] + 0.3 * rng.normal(size=PEOPLE // 25)[cluster]
    outcomes = np.array([noise[0], 1 + 0.5 * (x1 + x2) + curve * x1**2 + noise[1]])
    linear, product_ = TRIALS[trial]
    odds = sign * linear * (x1 + x2) + product_ * x1 * x2
    chance = expit(odds + np.log(SAMPLED / np.exp(odds).sum()) + 0.12)
    in_trial = rng.random(PEOPLE) < chance
    people = pl.DataFrame({"x1": x1, "x2": x2, "cluster": cluster}).with_row_index()

    def treat(a):
        return people.with_columns(a=a.astype(int), y=np.where(a, outcomes[1], outcomes[0]))

    randomised = treat(rng.random(PEOPLE) < 0.5).filter(in_trial)
    outcomes += np.array(shifts)[:, None]
    a, effects = rng.random(PEOPLE) < expit(uptake * (x1 - x2 / 2)), outcomes[1] - outcomes[0]
    survey = complex_survey(rng, treat(a)) if is_complex else simple_survey(rng, treat(a))
    randomised = randomised.join(survey.data, "index", "anti", maintain_order="left")
    return {"trial": randomised, "target": survey}, {
        "treated": effects[a].mean(),
        "target": effects.mean(),
        "mean": outcomes[1].mean(),
    }


def simple_survey(rng, people):
    rows = people.filter(rng.random(PEOPLE) < SAMPLED / PEOPLE).with_columns(w=PEOPLE / SAMPLED)
    return cfsql.Source(rows, weights="w")


def complex_survey(rng, people):
    """Two strata of clusters, by their mean x1, at two rates; and people within, by x2."""
    is_high = (people["x1"].to_numpy().reshape(-1, 25).mean(axis=1) > 0).astype(int)
    chances = np.zeros(len(is_high))
    for stratum, size in enumerate([35, 65]):
        own = np.flatnonzero(is_high == stratum)
        chances[rng.choice(own, size, replace=False)] = size / len(own)
    within = np.where(people["x2"] > 0, 0.5, 0.3)
    chances, is_high = chances.repeat(25), is_high.repeat(25)
    rows = people.with_columns(chance=chances * within, stratum=is_high)
    rows = rows.filter((chances > 0) & (rng.random(PEOPLE) < within))
    return cfsql.Source(rows, weights="1 / chance", strata="stratum", cluster="cluster")


def bayes():
    return {"outcome_model": cfsql.Bayes(OUTCOME), "selection_model": SELECTION}


def bart():
    """Smaller than the default, for time."""
    model = cfsql.BART(draws=500, burn_in=250, chains=1, trees=50)
    return {"outcome_model": model, "selection_model": model}


def effect_run(rng, models, estimators, population, labels):
    samples, truths = world(rng, **labels)
    with cfsql.Study(**samples, **ROLES, **models, seed=int(rng.integers(2**31))) as study:
        result = study.effect(1, estimator=estimators, population=population)
    table = with_truth(result, {"difference": truths[population]}, **labels)
    return table.with_columns(population=pl.lit(population))


def errors(runs, by):
    error = pl.col("estimate") - pl.col("truth")
    covered = pl.col("truth").is_between("conf_low", "conf_high")
    table = pl.concat(runs, how="diagonal_relaxed").group_by(by, maintain_order=True)
    return table.agg(
        runs=pl.len(),
        bias=error.mean(),
        rmse=(error**2).mean().sqrt(),
        coverage=100 * covered.mean(),
    )


def draw(table, path):
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    names = table.select(pl.format("{}, b = {}, sign {}", "trial", "curve", "sign")).to_series()
    scenarios = names.unique(maintain_order=True).to_list()
    ideals = {"bias": 0, "rmse": 0, "coverage": 95}
    for axes, (measure, ideal) in zip(
        figure.subplots(1, 3, sharey=True), ideals.items(), strict=True
    ):
        for at, (estimator, colour) in enumerate(zip(TALK, COLOURS, strict=False)):
            values = table.filter(estimator=estimator)[measure]
            places = np.arange(len(values)) + (at - 2) * 0.13
            axes.plot(values, places, "xs^vo"[at], color=colour, markersize=4, label=estimator)
        axes.axvline(ideal, color="black", linewidth=0.6)
        axes.set_xlabel({"rmse": "RMSE", "coverage": "Coverage, %"}.get(measure, "Bias"))
        axes.set_yticks(range(len(scenarios)), scenarios)
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    figure.savefig(path, dpi=90)


def scenarios(runs, models, path):
    cells = [{"curve": float(b), "sign": sign, "trial": trial} for b, sign, trial in SCENARIOS]
    found = [
        effect_run(np.random.default_rng([2027, at, run]), models, TALK, "treated", cell)
        for at, cell in enumerate(cells)
        for run in range(runs)
    ]
    table = errors(found, ["curve", "sign", "trial", "estimator"])
    show(table)
    draw(table, path)
    return table.group_by("estimator", maintain_order=True).agg(
        pl.sum("runs"),
        largest_bias=pl.col("bias").abs().max(),
        rmse=(pl.col("rmse") ** 2).mean().sqrt(),
        coverage=pl.mean("coverage"),
        lowest=pl.min("coverage"),
        highest=pl.max("coverage"),
    )


def talk(runs):
    """The talk's 12 scenarios, with Bayesian regression. One run in 5."""
    return scenarios(max(runs // 5, 1), bayes(), "docs/images/trial-to-population-bayes.png")


def talk_bart(runs):
    """The same with BART, and one run in 50."""
    return scenarios(max(runs // 50, 1), bart(), "docs/images/trial-to-population-bart.png")


def beyond(runs):
    """A complex survey, uptake that depends on X, and the population's effect. Half the runs."""
    cells = [
        ("treated", {"is_complex": True, "uptake": 0.0}),
        ("treated", {"is_complex": False, "uptake": 0.8}),
        ("target", {"is_complex": True, "uptake": 0.8}),
    ]
    estimators = ["we1", "we2", "pred", "om", "dr", "pencomp"]
    found = [
        effect_run(rng, bayes(), estimators, *cell)
        for cell in cells
        for rng in generators(runs // 2)
    ]
    return errors(found, ["population", "is_complex", "uptake", "estimator"])


def bent(runs):
    """Uptake that depends on X, with a membership model that has its bend. Half the runs."""
    models = bayes() | {"selection_model": [*SELECTION, "ln(1 + exp(-0.8 * (x1 - x2 / 2)))"]}
    cell = ("treated", {"is_complex": False, "uptake": 0.8})
    found = [
        effect_run(rng, models, ["we1", "we2", "pred", "dr"], *cell)
        for rng in generators(runs // 2)
    ]
    return errors(found, ["estimator"])


def clustered_run(rng):
    """A trial in 40 sites, which differ in their outcomes and in the effect."""
    samples, truths = world(rng)
    site = rng.integers(40, size=samples["trial"].height)
    level, gain = rng.normal(0, 0.3, (2, 40))[:, site]
    trial = samples["trial"].with_columns(site=site, y=pl.col("y") + level + pl.col("a") * gain)
    samples["trial"] = cfsql.Source(trial, cluster="site")
    with cfsql.Study(**samples, **ROLES, **bayes(), seed=int(rng.integers(2**31))) as study:
        result = study.effect(1, estimator=["we1", "we2", "pred", "om", "dr"], population="treated")
    return with_truth(result, {"difference": truths["treated"]})


def clustered(runs):
    """Clusters in the trial, of which the posterior knows nothing. Half the runs."""
    return errors([clustered_run(rng) for rng in generators(runs // 2)], ["estimator"])


def selection_run(rng):
    samples, truths = world(rng, curve=0, is_complex=True)
    samples["trial"] = samples["trial"].filter(a=1)
    for method in ("odds", "valliant_dever", "elliott", "chen_li_wu", "calibration", "matching"):
        terms = ["x1", "x2", "x2 > 0"] if method == "elliott" else ["x1", "x2"]
        with cfsql.Study(**samples, outcome="y", covariates=terms, selection=method) as study:
            result = study.mean(estimator=["ipw", "dr"])
        yield with_truth(result, {"mean": truths["mean"]}, method=method)


def selection(runs):
    """The mean of a sample with no treatment, against a complex survey, by each `selection`."""
    found = [table for rng in generators(runs) for table in selection_run(rng)]
    table = summarise(found, ["method", "estimator"])
    pooled(table, ["estimator"])
    return table


def ignorability_run(rng, shifts, share):
    samples, truths = world(rng, shifts=shifts)
    with cfsql.Study(**samples, **ROLES, **bayes(), seed=int(rng.integers(2**31))) as study:
        table = study.ignorability(1, share=[share, 1 - share]).to_polars()
    right, wrong = table.filter(metric="difference").to_dicts()
    return {
        "shifts": str(shifts),
        "share": share,
        "alarms": 100.0 * (table["p_value"].drop_nulls().item() < 0.05),
        "bias": right["estimate"] - truths["treated"],
        "coverage": 100.0 * (right["conf_low"] < truths["treated"] < right["conf_high"]),
        "bias at the other share": wrong["estimate"] - truths["treated"],
    }


def ignorability(runs):
    """With no shift outside the trial, a shift under treatment alone, and one in both arms."""
    cells = [((0, 0), 0), ((0, 0.5), 0), ((0.5, 0.5), 1)]
    rows = [ignorability_run(rng, *cell) for cell in cells for rng in generators(runs)]
    return pl.DataFrame(rows).group_by("shifts", "share", maintain_order=True).mean()


if __name__ == "__main__":
    main(__doc__, talk, talk_bart, beyond, bent, clustered, selection, ignorability)
