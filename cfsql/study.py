"""`Study`: the data, the models and the verbs."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, Protocol, Self, TypeVar, Unpack

from cfsql import progress
from cfsql.analyses import curves, effects, evaluation, fitting
from cfsql.analyses.balance import Balance, balance
from cfsql.analyses.benchmark import Subject, benchmark
from cfsql.analyses.benchmark_curves import benchmark_model
from cfsql.analyses.check import Check, check
from cfsql.analyses.cross_validation import Comparison, cross_validate
from cfsql.analyses.density import Density
from cfsql.analyses.hazards import hazard_ratio
from cfsql.analyses.ignorability import ignorability
from cfsql.analyses.options import Options, read_options
from cfsql.analyses.overlap import Overlap, overlap
from cfsql.analyses.publish import publish
from cfsql.analyses.specification import Asked, specify
from cfsql.data.events import Event
from cfsql.data.means import Means
from cfsql.data.samples import assign_design, open_inputs
from cfsql.engines.connect import Connections
from cfsql.engines.threads import one_blas_thread
from cfsql.errors import AnalysisWarning, Error
from cfsql.nuisance.models import BART, GLM, Cells, Known, Learner
from cfsql.prediction.model import Model
from cfsql.report import page
from cfsql.report.findings import Findings, gather
from cfsql.report.masking import MIN_COUNT
from cfsql.results import Result
from cfsql.saving import as_path, write_whole


class Estimator(Protocol):
    """A scikit-learn estimator or pipeline."""

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...


NuisanceModel = Sequence[str] | GLM | Cells | Known | Learner | BART | Estimator | None
Predictors = Sequence[str] | GLM | Cells | Learner | Density
Prediction = str | Model | Learner | Estimator
Predictions = Prediction | Sequence[Prediction] | Mapping[str, Prediction]
Metrics = str | Sequence[str | Mapping[str, str]] | Mapping[str, str] | None
Thresholds = float | Sequence[float] | None
Answered = TypeVar("Answered", bound=Result | Model | Check)

_TILTS = ("tilt", "tilt_function")
_OF_ESTIMATES = ("estimator", "horizon", "bootstrap", "interval", "confidence", *_TILTS)


class Study:
    """Trial, observational and target samples, and the models that connect them.

    Data is a file (CSV, Parquet, Excel, Stata, SAS or SPSS) or a pattern of files, a Polars, pandas
    or Arrow frame, a DuckDB relation, a table's name or a SELECT on `con`, or a `Source` around one
    of those. Wherever a column is named, a SQL expression will do.

    Args:
        data: One stacked table. Or give `trial`, `observational` and `target` separately. A
            target may be `Means`.
        outcome: Binary (0/1, boolean, yes/no), continuous, or an `Event`. The diagnostics need
            none.
        treatment: Any two or more levels. Leave it out to move a mean or a model as it is.
        covariates: The terms that every nuisance model has by default.
        source: In a stacked table, 1 for the trial and 0 for the target.
        split: 1 for the test rows that `evaluate` sees; or their share, for a seeded split.
        weights, strata, fpc: The survey design of the samples outside the trial.
        cluster, frequency: Of each sample that has the column.
        treated: The level that `population="treated"` and `Known` mean. By default, 1 or true.
        id: Identifies a person, whose rows a seeded split and folds keep together.
        visit: Where each row is a visit, its number in a schedule that everyone shares.
        missing: "error", "drop" (complete cases) or "indicator" (for covariates).
        missing_outcome: "weight" keeps the rows that lack the outcome, and makes up for them.
        selection: How a source is weighted to the target: "odds" (the default), "valliant_dever",
            "elliott", "chen_li_wu", "calibration" or "matching".
        outcome_model: Fitted in each arm, unless its terms mention the treatment.
        treatment_model: One model, or a dict with the keys "trial" and "observational".
        selection_model: The chance of being in the trial, against the target.
        censoring_model: Of being censored, or of lacking the outcome. It is fitted in each sample
            and, unless its terms mention the treatment, in each arm.
        con: A DuckDB connection or file, a postgresql:// URI, or a SparkSession.
        stream: Copy the needed columns out of PostgreSQL, and analyse them in DuckDB.
        seed: Of the split, the folds, the bootstrap and the learners.
        memory_limit: Such as "2GB", and at least "250MB". Larger data spill to private files.
    """

    def __init__(
        self,
        data: object = None,
        *,
        trial: object = None,
        observational: object = None,
        target: object = None,
        outcome: str | Event | None = None,
        treatment: str | None = None,
        covariates: Sequence[str] | None = None,
        source: str | None = None,
        split: str | float | None = None,
        weights: str | None = None,
        strata: str | None = None,
        fpc: str | None = None,
        cluster: str | None = None,
        frequency: str | None = None,
        treated: object = None,
        id: str | None = None,
        visit: str | None = None,
        missing: str = "error",
        missing_outcome: str | None = None,
        selection: str | None = None,
        outcome_model: NuisanceModel = None,
        treatment_model: NuisanceModel | Mapping[str, NuisanceModel] = None,
        selection_model: NuisanceModel = None,
        censoring_model: NuisanceModel = None,
        con: object = None,
        stream: bool = False,
        seed: int = 0,
        memory_limit: str | None = None,
    ) -> None:
        engines = Connections(con, memory_limit, stream)
        self._close = weakref.finalize(self, engines.close)
        self._lock = Lock()
        given = {"data": data, "trial": trial, "observational": observational, "target": target}
        design = {"weights": weights, "strata": strata, "fpc": fpc}
        try:
            covariates = target.covariates(covariates) if isinstance(target, Means) else covariates
            inputs = open_inputs(engines, given, stacked=source is not None)
            assign_design(inputs, design | {"cluster": cluster, "frequency": frequency})
            self._specification = specify(
                engines.engine,
                inputs,
                outcome=outcome,
                treatment=treatment,
                covariates=() if covariates is None else covariates,
                source=source,
                split=split,
                identifier=id,
                visit=visit,
                seed=seed,
                treated=treated,
                missing=missing,
                missing_outcome=missing_outcome,
                selection=selection,
                models={
                    "outcome_model": outcome_model,
                    "treatment_model": treatment_model,
                    "selection_model": selection_model,
                    "censoring_model": censoring_model,
                },
            )
        except BaseException:
            self.close()
            raise

    def check(self, *, setting: str | None = None, population: str | None = None) -> Check:
        """Every problem in the data at once, and the flow of rows. It fits nothing."""
        return self._ask(
            "check", check, read_options({"setting": setting, "population": population})
        )

    def balance(
        self,
        under: object = None,
        *,
        terms: Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> Balance:
        """The covariates by sample and arm, and their differences before and after weighting.

        Args:
            under: The arms to weight. By default, all of them.
            terms: What to describe. By default, the covariates and the terms of the weights.
        """
        choices = read_options(options, "balance", (*_OF_ESTIMATES, "normalize"))
        return self._ask("balance", balance, under, terms, choices)

    def overlap(self, under: object = None, **options: Unpack[Options]) -> Overlap:
        """The scores, the largest weights, and the part of the target that the source lacks."""
        choices = read_options(options, "overlap", (*_OF_ESTIMATES, "normalize"))
        return self._ask("overlap", overlap, under, choices)

    def mean(self, under: object = None, **options: Unpack[Options]) -> Result:
        """The population's mean outcome, had everyone taken the arm (or each arm) `under`."""
        return self._ask("mean", effects.mean, under, read_options(options))

    def effect(
        self, under: object = None, versus: object = None, **options: Unpack[Options]
    ) -> Result:
        """Each arm's mean, their difference and, for a binary outcome, their ratio and odds ratio.

        `under` may list several arms. `versus` may be left out if just one other arm remains.
        """
        return self._ask("effect", effects.effect, under, versus, read_options(options))

    def hazard_ratio(
        self, under: object = None, versus: object = None, **options: Unpack[Options]
    ) -> Result:
        """Cox's model of the arm alone, weighted to the population, with a robust interval.

        Between levels it is by intention to treat, and between strategies per protocol.
        """
        refused = (*_TILTS, "finite_population")
        choices = read_options({"estimator": "ipw"} | options, "hazard_ratio", refused)
        return self._ask("hazard_ratio", hazard_ratio, under, versus, choices)

    def fit(
        self,
        predictors: Predictors,
        under: object = None,
        versus: object = None,
        *,
        learner: Estimator | GLM | Cells | Density | None = None,
        **options: Unpack[Options],
    ) -> Model:
        """A model of the outcome given some predictors, had everyone taken the arm `under`.

        Args:
            predictors: Terms for a regression; or `GLM`, `Cells`, `Density` or `Learner` of terms.
            versus: Another arm, for a model of the effect: the first arm's model less this one's.
            learner: A scikit-learn estimator, in place of the regression.
        """
        choices = read_options(options)
        return self._ask("fit", fitting.fit, predictors, under, versus, learner, choices)

    def cross_validate(
        self,
        candidates: Mapping[str, Predictors | Mapping[str, Any]],
        under: object = None,
        *,
        folds: int = 5,
        metrics: Metrics = None,
        threshold: Thresholds = None,
        **options: Unpack[Options],
    ) -> Comparison:
        """Each candidate's counterfactual loss on folds that it was not fitted on.

        Args:
            candidates: By name, the `predictors` of `fit`, or a dict of its `predictors`,
                `learner` and `estimator`. Each is compared with the first.
            metrics: As in `evaluate`. By default "mse".
        """
        arguments = (
            candidates,
            under,
            folds,
            metrics,
            threshold,
            read_options(options, "cross_validate", _TILTS),
        )
        return self._ask("cross_validate", cross_validate, *arguments)

    def evaluate(
        self,
        predictions: Predictions,
        under: object = None,
        *,
        metrics: Metrics = None,
        threshold: Thresholds = None,
        **options: Unpack[Options],
    ) -> Result:
        """How well predictions would do in the population, had everyone taken the arm `under`.

        Args:
            predictions: A column, a model from `fit`, a fitted scikit-learn estimator, or a dict of
                them by name. Each is compared with the first.
            metrics: Names, or losses in SQL over `y` and `g`. By default "mse" and, for a binary
                outcome, "auc".
            threshold: One or more, above which a prediction is positive.
        """
        choices = read_options(options)
        return self._ask(
            "evaluate", evaluation.evaluate, predictions, under, metrics, threshold, choices
        )

    def calibration(
        self,
        predictions: Predictions,
        under: object = None,
        *,
        bins: int | Sequence[float] = 10,
        **options: Unpack[Options],
    ) -> Result:
        """Outcomes against predictions: in bins, as a smooth curve, and as three summaries.

        Args:
            bins: A number of quantile bins, or their edges. A bin has its upper edge.
        """
        choices = read_options(options)
        return self._ask("calibration", curves.calibration, predictions, under, bins, choices)

    def roc(
        self,
        predictions: Predictions,
        under: object = None,
        *,
        threshold: Thresholds = None,
        **options: Unpack[Options],
    ) -> Result:
        """The AUC, and the sensitivity and specificity at thresholds: by default, 39 quantiles."""
        return self._ask("roc", curves.roc, predictions, under, threshold, read_options(options))

    def decision_curve(
        self,
        predictions: Predictions,
        under: object = None,
        *,
        threshold: Thresholds = None,
        **options: Unpack[Options],
    ) -> Result:
        """The net benefit of acting on the predictions, and on everyone, at each threshold."""
        arguments = (predictions, under, threshold, read_options(options))
        return self._ask("decision_curve", curves.decision_curve, *arguments)

    def benchmark(
        self,
        under: object = None,
        versus: object = None,
        *,
        predictions: Predictions | None = None,
        metrics: Metrics = None,
        threshold: Thresholds = None,
        predictors: Sequence[str] | GLM | None = None,
        at: Mapping[str, Any] | None = None,
        against: Sequence[float] | Mapping[str, float] | None = None,
        margin: float | Mapping[str, float] | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """The trial's estimate against the observational sample's, over one population.

        It compares the mean `under` an arm or, with `versus`, an effect.

        Args:
            predictions: Compare their `metrics`, as in `evaluate`.
            predictors: Compare the model of `fit`: its coefficients, and its curve `at` values.
            against: A published (estimate, low, high), to stand in for the second source.
            margin: The largest difference that would not matter; or a dict of them, by metric.
        """
        subject = Subject(under, versus, predictions, metrics, threshold, predictors, at)
        verb = benchmark if predictors is None else benchmark_model
        choices = read_options(options, "benchmark", _TILTS)
        return self._ask("benchmark", verb, subject, against, margin, choices)

    def ignorability(
        self,
        under: object = None,
        versus: object = None,
        *,
        share: float | Sequence[float] = (0, 0.25, 0.5, 0.75, 1),
        **options: Unpack[Options],
    ) -> Result:
        """Whether the trial predicts the outcomes of the target's rows in the arm `under`.

        Args:
            share: The parts of the gap that would also be there under the other arm. Each gives a
                corrected effect.
        """
        fixed = ("estimator", "setting", "population", "interval", "finite_population", "normalize")
        choices = read_options(options, "ignorability", (*fixed, "trim", "trim_quantile"))
        return self._ask("ignorability", ignorability, under, versus, share, choices)

    def publish(self, schema: str, **options: Unpack[Options]) -> Result:
        """Write the study into a schema of its `con`, as relations that any SQL client can read.

        The schema must be new, or one that cfsql published, which is then replaced. Its `scored`,
        `weights` and `masses` are those of each arm's mean, under `options`. Its `estimates` also
        hold every result of this study so far.
        """
        return self._ask("publish", publish, schema, read_options(options, "publish", _TILTS))

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        title: str | None = None,
        question: str | None = None,
        min_count: int = MIN_COUNT,
    ) -> Path:
        """Write all that the study has been asked as one HTML file, which needs no network.

        It adds the flow of rows, Table 1, balance and overlap; a benchmark, if a trial and an
        observational sample both have outcomes; and the effect, if nothing else was estimated.

        Args:
            question: In your own words.
            min_count: Smaller counts are masked. 0 masks nothing.
        """
        path = as_path(path)
        return write_whole(path, page.html(self._findings(min_count), title, question))

    def _findings(self, min_count: int = MIN_COUNT) -> Findings:
        """What `report` and the command line's outputs are made of."""
        with self._working("report"):
            return gather(self._specification, min_count)

    @property
    def columns(self) -> list[str]:
        """The names of the columns of its samples."""
        inputs = self._specification.stack.inputs
        return list(dict.fromkeys(name for one in inputs for name in one.rows.names))

    @contextmanager
    def _working(self, name: str) -> Iterator[None]:
        if not self._close.alive:
            raise Error("This study is closed. Open a new one.")
        with self._lock, progress.reporting(name), one_blas_thread():
            try:
                yield
            finally:
                self._specification.release()

    def _ask(self, name: str, verb: Callable[..., Answered], *arguments: object) -> Answered:
        with self._working(name):
            result = verb(self._specification, *arguments)
            if name != "publish" and not isinstance(result, Check):
                self._specification.history.append(Asked(name, arguments, result))
        for warning in result.warnings:
            warnings.warn(warning, AnalysisWarning, stacklevel=3)
        return result

    def close(self) -> None:
        """Remove the study's temporary tables. Its results stay usable."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        stack = self._specification.stack
        samples = ", ".join(stack.label(sample) for sample in stack.samples)
        roles = f"outcome={stack.roles.outcome!r}, treatment={stack.roles.treatment!r}"
        return f"<cfsql.Study of {samples}: {roles}, on {stack.engine.dialect}>"
