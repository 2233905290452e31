"""Bayesian additive regression trees, sampled by stochtree."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from cfsql.builder.nodes import Array
from cfsql.errors import DataError, SpecificationError, count
from cfsql.nuisance.boxes import Box, Boxes
from cfsql.nuisance.models import BART

FEWEST_ROWS, MOST_ROWS = 20, 200_000


def sample(settings: BART, x: Array, y: Array, is_binary: bool, seed: int) -> Any:
    """stochtree's model. Each chain starts from its own roots. It is never given weights."""
    try:
        import stochtree
    except ImportError:
        raise SpecificationError("`cfsql.BART` needs cfsql's `bart` extra. Install it.") from None
    general: dict[str, Any] = {"random_seed": seed % 2**31, "num_chains": settings.chains}
    if is_binary:
        probit = stochtree.OutcomeModel(outcome="binary", link="probit")
        general |= {"outcome_model": probit, "sample_sigma2_global": False}
    model = stochtree.BARTModel()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of columns that have few values
        model.sample(
            np.ascontiguousarray(x.T),
            y,
            num_gfr=0,
            num_burnin=settings.burn_in,
            num_mcmc=-(-settings.draws // settings.chains),
            general_params=general,
            mean_forest_params={"num_trees": settings.trees},
        )
    return model


def compiled(model: Any, trees: int, is_binary: bool) -> Boxes:
    found = Boxes(_steps(model, trees), model.num_samples, is_binary, model.y_bar)
    if not is_binary:
        found.variances = np.asarray(model.global_var_samples, float)
    return found


def _steps(model: Any, trees: int) -> Iterator[tuple[int, Box, float]]:
    forests, everywhere = model.forest_container_mean, Box()

    def leftmost(draw: int, tree: int, node: int, box: Box, steps: list[Any]) -> float:
        """The value of the leftmost leaf. Adds the steps of the splits beneath the node."""
        at = (draw, tree, node)
        if forests.is_leaf_node(*at):
            return float(forests.node_leaf_values(*at)[0] * model.y_std)
        split = forests.node_split_index(*at), forests.node_split_threshold(*at)
        above = box | {(*split, True)}
        left = leftmost(draw, tree, forests.left_child_node(*at), box | {(*split, False)}, steps)
        right = leftmost(draw, tree, forests.right_child_node(*at), above, steps)
        steps.append((draw, above, right - left))
        return left

    for draw in range(model.num_samples):
        steps: list[Any] = []
        yield (
            draw,
            everywhere,
            sum(leftmost(draw, tree, 0, everywhere, steps) for tree in range(trees)),
        )
        yield from steps


def posterior(settings: BART, x: Array, y: Array, is_binary: bool, seed: int, what: str) -> Boxes:
    if not FEWEST_ROWS <= len(y) <= MOST_ROWS:
        raise DataError(
            f"BART takes from {FEWEST_ROWS} to {MOST_ROWS:,} rows, and {what} has "
            f"{count(len(y), 'row')}. Use `cfsql.Bayes`."
        )
    if y.min() == y.max() or not np.ptp(x, axis=1).any():
        raise DataError(
            f"BART needs a response and a term that vary, and {what} lacks one. Use `cfsql.Bayes`."
        )
    found = compiled(sample(settings, x, y, is_binary, seed), settings.trees, is_binary)
    found.chains = settings.chains
    return found
