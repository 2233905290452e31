"""Which parts of a graph a replicate changes, and in what order they are found."""

from collections.abc import Iterable, Mapping
from functools import cache

from cfsql.builder.compose import combine, number
from cfsql.builder.nodes import Coefficient, Fit, Least, Node, Refitted, Running, Total, walk
from cfsql.data.units import COUNT
from cfsql.nuisance.glm import FittedGLM
from cfsql.nuisance.learners import CrossFit


class Plan:
    """Knots, levels, bin edges and the predictions under evaluation stay as they are."""

    def __init__(
        self, roots: Iterable[Node], fits: Iterable[FittedGLM], learned: Mapping[Node, CrossFit]
    ) -> None:
        self.fits: dict[Node, FittedGLM] = {fit.own: fit for fit in fits}
        self.learned = learned
        self.centred = cache(self._centred)
        found = list(walk(roots, self.reads))
        equations = [n for fit in found if fit in self.fits for n in self.equation(fit)]
        self.order = list(walk([*found, *equations], self.reads))
        # How many estimates lie beneath each node that varies, one upon another.
        self.depth: dict[Node, int] = {}
        self.stages: list[list[Node]] = []
        for node in self.order:
            below = [self.depth[other] for other in self.reads(node) if other in self.depth]
            if below or node is COUNT:
                self.depth[node] = depth = max(below, default=0)
                if (
                    isinstance(node, Total | Least | Running)
                    or node in self.fits
                    or node in learned
                ):
                    self.stages += [[] for _ in range(len(self.stages), depth + 1)]
                    self.stages[depth].append(node)
                    self.depth[node] += 1

    @property
    def learns(self) -> bool:
        return any(node in self.learned for node in self.depth)

    def estimates_beneath(self, roots: Iterable[Node]) -> list[Node]:
        """The fits and learners that they rest on. A coefficient minds its own fits, by group."""

        def reads(node: Node) -> Iterable[Node]:
            own = self.reads(node)
            return (
                [n for fit in own for n in self.reads(fit)]
                if isinstance(node, Coefficient)
                else own
            )

        return [node for node in walk(roots, reads) if node in self.fits or node in self.learned]

    def _centred(self, fit: Fit) -> tuple[Node, ...]:
        pairs = zip(fit.columns, self.fits[fit.origin].centre, strict=True)
        return tuple(combine("x - centre", x=x, centre=number(mean)) for x, mean in pairs)

    def equation(self, fit: Node) -> tuple[Node, Node]:
        """What each row adds to a fit's gradient and to its information, less the columns."""
        assert isinstance(fit, Fit)
        return fit.summand, self.fits[fit].regression.curvature(fit, fit.variance)

    def risk_sets(self, fit: Node) -> list[Running]:
        """The running sums in a fit's equation that move with the fit itself, in order."""
        below = walk(self.equation(fit), lambda node: () if node is fit else self.reads(node))
        own = self.depth[fit]
        return [n for n in below if isinstance(n, Running) and self.depth.get(n, 0) > own]

    def reads(self, node: Node) -> tuple[Node, ...]:
        if isinstance(node, Refitted):
            return (node.again,)
        if isinstance(node, Coefficient):
            return tuple(fit for fit in node.fits if fit)
        if isinstance(node, Total | Least | Running):
            return (*node.inputs, node.key)
        if isinstance(node, Fit):
            regression = self.fits[node.origin].regression
            rest = (node.fitted,) if node.fitted else regression.reads
            return (*self.centred(node), regression.offset, *rest)
        if node in self.learned:
            own = self.learned[node]
            return (*own.training_nodes, *own.wanted, own.lesson.where)
        return node.inputs
