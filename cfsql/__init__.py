"""What would happen under this treatment, in our population?"""

from importlib import import_module
from typing import TYPE_CHECKING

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
from cfsql.version import __version__

if TYPE_CHECKING:
    from cfsql.analyses.density import Density
    from cfsql.analyses.macros import install
    from cfsql.analyses.policies import Strategy, Uptake
    from cfsql.data.events import Event
    from cfsql.data.means import Means
    from cfsql.data.source import Source
    from cfsql.nuisance.models import BART, GLM, Bayes, Cells, Known, Learner
    from cfsql.prediction.model import Model, load_model
    from cfsql.results import Result
    from cfsql.study import Study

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

# Each is imported at its first use, so that scoring a saved model does not load every analysis.
_NAMES = {
    "analyses.density": ["Density"],
    "analyses.macros": ["install"],
    "analyses.policies": ["Strategy", "Uptake"],
    "data.events": ["Event"],
    "data.means": ["Means"],
    "data.source": ["Source"],
    "nuisance.models": ["BART", "GLM", "Bayes", "Cells", "Known", "Learner"],
    "prediction.model": ["Model", "load_model"],
    "results": ["Result"],
    "study": ["Study"],
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _NAMES.items():
            if name in names:
                return getattr(import_module(f"cfsql.{module}"), name)
        raise AttributeError(f"module 'cfsql' has no attribute {name!r}")
