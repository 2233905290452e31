"""Which samples supply outcomes, and which rows they stand in for."""

from dataclasses import dataclass

from cfsql.data.samples import OBSERVATIONAL, TRIAL
from cfsql.data.stack import Stack
from cfsql.errors import SpecificationError, require_choice

SOURCES = {
    "observational": (OBSERVATIONAL,),
    "transport": (TRIAL,),
    "joint": (TRIAL, OBSERVATIONAL),
}
POPULATIONS = ("target", "all", "trial", "treated")


@dataclass(frozen=True)
class Setting:
    name: str
    population: str
    sources: tuple[int, ...]
    targets: tuple[int, ...]

    @property
    def samples(self) -> tuple[int, ...]:
        return tuple(sorted({*self.sources, *self.targets}))

    @property
    def is_joint(self) -> bool:
        return len(self.sources) > 1


def choose_setting(stack: Stack, name: str | None, population: str | None) -> Setting:
    has_trial, has_target = TRIAL in stack.samples, stack.target in stack.samples
    if name is None:
        name = "transport" if has_trial else "observational"
    if population is None:
        population = "target" if has_target else "trial"
    require_choice("setting", name, SOURCES)
    require_choice("population", population, POPULATIONS)
    targets = {
        "target": (stack.target,),
        "treated": (stack.target if has_target else TRIAL,),
        "trial": (TRIAL,),
        "all": tuple(sorted(stack.samples)),
    }[population]
    for option, value, samples in [
        ("setting", name, SOURCES[name]),
        ("population", population, targets),
    ]:
        for sample in set(samples) - set(stack.samples):
            lacking = "a trial" if sample == TRIAL else "a sample outside the trial"
            raise SpecificationError(
                f"`{option}={value!r}` needs {lacking}, and this study has none. Give the samples "
                "separately, or mark the trial's rows with `source=`."
            )
    if population == "treated" and stack.roles.treatment is None:
        raise SpecificationError("`population='treated'` needs a study with a `treatment`.")
    return Setting(name, population, SOURCES[name], targets)
