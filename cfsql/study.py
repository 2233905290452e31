"""`Study`: the data, the models and the verbs."""

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from threading import Lock
from typing import Self, Unpack

from cfsql import progress
from cfsql.analyses import verbs
from cfsql.analyses.options import Options, read_options
from cfsql.analyses.publish import publish
from cfsql.analyses.specification import Asked, specify
from cfsql.data.samples import assign_design, open_inputs
from cfsql.engines.connect import Connections
from cfsql.engines.threads import one_blas_thread
from cfsql.errors import AnalysisWarning, Error
from cfsql.nuisance.models import GLM, Cells, Known
from cfsql.results import Result

NuisanceModel = Sequence[str] | GLM | Cells | Known | None


class Study:
    """Trial, observational and target samples, and the models that connect them.

    Data is a CSV or Parquet file, a Polars, pandas or Arrow frame, a DuckDB relation, a table's
    name or a SELECT on `con`, or a `Source` around one of those. Wherever a column is named, a SQL
    expression will do.

    Args:
        data: One stacked table. Or give `trial`, `observational` and `target` separately.
        outcome: Binary (0/1, boolean, yes/no) or continuous.
        treatment: Any two or more levels. Leave it out to move a mean or a model as it is.
        covariates: The terms that every nuisance model has by default.
        source: In a stacked table, 1 for the trial and 0 for the target.
        split: 1 for the test rows that `evaluate` sees; or their share, for a seeded split.
        weights, strata, fpc: The survey design of the samples outside the trial.
        cluster, frequency: Of each sample that has the column.
        treated: The level that `population="treated"` and `Known` mean. By default, 1 or true.
        id: Identifies a person, for a seeded split.
        missing: "error", "drop" (complete cases) or "indicator" (for covariates).
        outcome_model: Fitted in each arm, unless its terms mention the treatment.
        treatment_model: One model, or a dict with the keys "trial" and "observational".
        selection_model: The chance of being in the trial, against the target.
        con: A DuckDB connection or file, a postgresql:// URI, or a SparkSession.
        stream: Copy the needed columns out of PostgreSQL, and analyse them in DuckDB.
        seed: Of the split.
        memory_limit: For DuckDB, such as "2GB".
    """

    def __init__(
        self,
        data: object = None,
        *,
        trial: object = None,
        observational: object = None,
        target: object = None,
        outcome: str,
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
        missing: str = "error",
        outcome_model: NuisanceModel = None,
        treatment_model: NuisanceModel | Mapping[str, NuisanceModel] = None,
        selection_model: NuisanceModel = None,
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
                seed=seed,
                treated=treated,
                missing=missing,
                models={
                    "outcome_model": outcome_model,
                    "treatment_model": treatment_model,
                    "selection_model": selection_model,
                },
            )
        except BaseException:
            self.close()
            raise

    def mean(self, under: object = None, **options: Unpack[Options]) -> Result:
        """The population's mean outcome, had everyone taken the arm (or each arm) `under`."""
        return self._ask("mean", verbs.mean, under, read_options(options))

    def effect(
        self, under: object = None, versus: object = None, **options: Unpack[Options]
    ) -> Result:
        """Each arm's mean, their difference and, for a binary outcome, their ratio and odds ratio.

        `under` may list several arms. `versus` may be left out if just one other arm remains.
        """
        return self._ask("effect", verbs.effect, under, versus, read_options(options))

    def evaluate(
        self,
        predictions: str | Sequence[str] | Mapping[str, str],
        under: object = None,
        *,
        metrics: str | Sequence[str | Mapping[str, str]] | Mapping[str, str] | None = None,
        threshold: float | Sequence[float] | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """How well predictions would do in the population, had everyone taken the arm `under`.

        Args:
            predictions: A column, or a dict of them by name. Each is compared with the first.
            metrics: Names, or losses in SQL over `y` and `g`. By default "mse" and, for a binary
                outcome, "auc".
            threshold: One or more, above which a prediction is positive.
        """
        choices = read_options(options)
        return self._ask(
            "evaluate", verbs.evaluate, predictions, under, metrics, threshold, choices
        )

    def publish(self, schema: str, **options: Unpack[Options]) -> Result:
        """Write the study into a schema of its `con`, as relations that any SQL client can read.

        The schema must be new, or one that cfsql published, which is then replaced. Its `scored`,
        `weights` and `masses` are those of each arm's mean, under `options`. Its `estimates` also
        hold every result of this study so far.
        """
        return self._ask("publish", publish, schema, read_options(options))

    def _ask(self, name: str, verb: Callable[..., Result], *arguments: object) -> Result:
        if not self._close.alive:
            raise Error("This study is closed. Open a new one.")
        with self._lock, progress.reporting(name), one_blas_thread():
            try:
                result = verb(self._specification, *arguments)
            finally:
                self._specification.release()
            if verb is not publish:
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
