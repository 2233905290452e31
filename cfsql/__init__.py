"""What would happen under this treatment, in our population?"""

from cfsql.analyses.density import Density
from cfsql.analyses.macros import install
from cfsql.analyses.policies import Strategy, Uptake
from cfsql.data.events import Event
from cfsql.data.means import Means
from cfsql.data.source import Source
from cfsql.errors import (
    AnalysisWarning,
    ConvergenceError,
    DataError,
    EngineError,
    Error,
    OutputError,
    PositivityError,
    SpecificationError,
)
from cfsql.nuisance.models import BART, GLM, Bayes, Cells, Known, Learner
from cfsql.prediction.model import Model, load_model
from cfsql.results import Result
from cfsql.study import Study
from cfsql.version import __version__

__all__ = [
    "BART",
    "GLM",
    "AnalysisWarning",
    "Bayes",
    "Cells",
    "ConvergenceError",
    "DataError",
    "Density",
    "EngineError",
    "Error",
    "Event",
    "Known",
    "Learner",
    "Means",
    "Model",
    "OutputError",
    "PositivityError",
    "Result",
    "Source",
    "SpecificationError",
    "Strategy",
    "Study",
    "Uptake",
    "__version__",
    "install",
    "load_model",
]
