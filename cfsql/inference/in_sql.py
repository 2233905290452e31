"""Influence values as plain formulas, for SQL that must run with no Python beside it."""

from cfsql.builder.compose import add, number, times
from cfsql.builder.nodes import Node, Total, walk
from cfsql.builder.slopes import slopes_of
from cfsql.inference.influence import degree


def influence(estimate: Node) -> Node:
    """For an estimate made of totals over one key, in which the nuisance models are held fixed."""

    def earlier(total: Node) -> dict[Node, Node]:
        assert isinstance(total, Total)
        return slopes_of(total.summand)

    paths = {total: [slope] for total, slope in slopes_of(estimate).items()}
    terms = []
    for total in reversed(list(walk(list(paths), earlier))):
        assert isinstance(total, Total)
        effect = times(add(paths[total]), number(degree(total)))
        terms.append(times(effect, total.summand))
        for other, slope in earlier(total).items():
            paths.setdefault(other, []).append(times(effect, Total(slope, total.key)))
    return add(terms)
