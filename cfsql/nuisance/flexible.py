"""Predictions by a learner or by BART, as a column of the numbered stack."""

from dataclasses import replace

from cfsql import progress
from cfsql.builder.nodes import TRUE
from cfsql.data.units import FOLDS
from cfsql.data.values import check_probability, log_odds
from cfsql.errors import SpecificationError
from cfsql.nuisance import learners, sampling, training
from cfsql.nuisance.boxes import Boxes
from cfsql.nuisance.expansion import INTERCEPT, Regressor
from cfsql.nuisance.fitter import Fitter
from cfsql.nuisance.models import BART, Learner, Model
from cfsql.nuisance.omissions import warn_of_lacking
from cfsql.nuisance.support import Group
from cfsql.nuisance.tasks import Prediction, Task


class FlexibleFitter(Fitter):
    def predict(
        self, model: Model, task: Task, target: Group | None = None, arm: int | None = None
    ) -> Prediction:
        if isinstance(model.given, Learner):
            return self._learned(model, task, target, arm)
        if isinstance(model.given, BART):
            return self._sampled(model, task)
        return super().predict(model, task, target, arm)

    def _sampled(self, model: Model, task: Task) -> Prediction:
        """A chance by BART, as the offset of a regression on all the rows with their weights."""
        if model.option == "outcome_model":
            raise SpecificationError(
                "As `outcome_model`, BART serves `mean`, `effect` and `ignorability`, by the "
                "estimators that take draws. For this question, use a regression or a learner."
            )
        assert self.units
        cohort, units = self.cohort, self.units
        regressors = self.regressors(model)
        features = tuple(regressor.node for regressor in regressors[1:])
        posterior = sampling.posterior_of(self, model, task, features)
        assert isinstance(posterior, Boxes)
        if (key := (posterior, cohort.rows.where)) not in units.columns:
            units.columns[key] = units.attach_all(cohort.rows, features, posterior.central, 1)
            units.learned[units.columns[key][0]] = None
        (column,) = units.columns[key]
        self.notes.add(*learners.scoring_notes(cohort, in_place=False))
        link = log_odds(column, check_probability(cohort, column, TRUE, "BART", "a probability"))
        return self.regress(regressors, regressors, task, None, link)

    def _learned(
        self, model: Model, task: Task, target: Group | None, arm: int | None
    ) -> Prediction:
        """A model of the weights is recalibrated, as its odds are divided by."""
        assert self.units and isinstance(model.given, Learner)
        cohort, estimator = self.cohort, model.given.estimator
        is_risk, for_weights = task.family == "binomial", model.option != "outcome_model"
        training.require_kind(estimator, model.option, is_risk, for_weights)
        self.units.require_folds(cohort, FOLDS, f"The learner in `{model.option}`")
        if target is not None:
            self.require_support(model, task.rows, target, task.size, arm)
        added = self.added(model, self.basis.regressors(model.terms))
        by_name = training.reads_names(estimator)
        if added and training.drops_columns(estimator):
            warn_of_lacking(
                self, model, added, "Give its ColumnTransformer remainder='passthrough'"
            )
        (features, layout), (wanted, _) = (
            replace(self.basis, arm=under).features(model.terms, by_name, added)
            for under in (None, arm)
        )
        where = task.rows.where
        where = learners.balanced(cohort, task.response, where) if for_weights else where
        lesson = learners.Lesson(
            id(estimator),
            tuple(features),
            task.response,
            task.weight or self.c,
            where,
            cohort.rows.where,
        )
        seed = cohort.stack.roles.seed
        progress.step(f"cross-fitting {task.description}")
        column, notes = learners.cross_fit(
            cohort,
            self.units,
            learners.CrossFit(
                estimator,
                lesson,
                layout,
                tuple(wanted),
                for_weights,
                is_risk,
                seed,
                task.description,
            ),
        )
        self.notes.add(*notes)
        if not for_weights:
            return Prediction(column, column)
        name = type(estimator).__name__
        link = log_odds(column, check_probability(cohort, column, TRUE, name, "a probability"))
        regressors = [INTERCEPT, Regressor(link, name, is_added=True)]
        return self.regress(regressors, regressors, task, None)
