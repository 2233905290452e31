"""How each sample was drawn: its weights, frequencies, strata and clusters, checked."""

from collections.abc import Iterable, Iterator, Sequence

from cfsql.builder import text
from cfsql.builder.compose import both, combine, is_finite, is_in, negation, only
from cfsql.builder.nodes import FALSE, ONE, TRUE, ZERO, Column, Keyword, Node
from cfsql.builder.relations import relation
from cfsql.data.stack import DESIGN_COLUMNS, Stack
from cfsql.data.variables import UNKNOWN
from cfsql.engines.rows import COUNT_IF, Rows
from cfsql.errors import DataError, Problem, SpecificationError, count

SAMPLE = Column("s")
_WANTED = {
    "weights": ("missing, infinite or negative", "Give each a weight of 0 or more"),
    "frequency": ("missing, negative or not whole", "Use `weights=` for survey weights; mend them"),
    "fpc": ("missing or not positive", "Give each the size of its stratum's population"),
    "strata": ("missing", "Give each a stratum"),
    "cluster": ("missing", "Give each a cluster"),
}


def count_rows(rows: Rows, conditions: Sequence[Node]) -> dict[int, list[int]]:
    """For each sample, its number of rows, and then how many of them meet each condition."""
    measures = [(COUNT_IF, condition) for condition in (TRUE, *conditions)]
    return {row[0]: list(row[1:]) for row in rows.aggregate(measures, [SAMPLE])}


def _is_bad(option: str, value: Node) -> Node:
    if option in ("strata", "cluster"):
        return combine("x IS NULL", x=value)
    rule = {"weights": "x >= 0", "frequency": "x >= 0 AND x = FLOOR(x)", "fpc": "x > 0"}[option]
    return negation(both(is_finite(value), combine(rule, x=value)))


class Design:
    """The design of the samples that one question uses."""

    def __init__(
        self, stack: Stack, samples: Sequence[int], problems: list[Problem] | None = None
    ) -> None:
        """What is wrong goes to `problems` or, without that list, is raised."""
        self.stack = stack
        self.samples = tuple(samples)
        self.sample = SAMPLE if self.samples[1:] else Keyword(str(samples[0]))
        self.kept = Column("kept") if stack.keeps_excluded_rows else TRUE
        self._has = {
            option: {s for s in samples if option in self._declared(s)} for option in DESIGN_COLUMNS
        }
        found = list(self._check())
        if problems is not None:
            problems += found
        elif found:
            raise DataError(found[0].message)
        self.w, self.f = self._column("weights"), self._column("frequency")
        in_samples = TRUE if set(samples) == set(stack.samples) else is_in(SAMPLE, samples)
        flag = "d = 1" if stack.side == "test" else "d = 0"
        test = TRUE if stack.test is None or not stack.side else combine(flag, d=stack.test.node)
        # The frame is what was sampled; the domain is the part of it that is analysed. A split
        # of clusters may leave a stratum just one, so there the other side stays in the frame.
        split_is_domain = any(self.has("strata", s) and self.has("cluster", s) for s in samples)
        self.frame = both(in_samples, _positive(self.f), TRUE if split_is_domain else test)
        self.domain = both(self.frame, self.kept, test, _positive(self.w))

    def _declared(self, sample: int) -> Iterable[str]:
        source = self.stack.samples[sample]
        if len(source.samples) > 1 and self.stack.label(sample) == "trial":
            return set(source.design) & {"cluster", "frequency"}
        return source.design

    def has(self, option: str, sample: int) -> bool:
        return sample in self._has[option]

    def is_declared(self, sample: int) -> bool:
        return any(self.has(option, sample) for option in ("weights", "strata", "cluster", "fpc"))

    def among(self, samples: Iterable[int]) -> Node:
        """Whether a row, which is of one of this design's samples, is of one of these."""
        wanted = sorted(set(samples) & set(self.samples))
        return TRUE if len(wanted) == len(self.samples) else is_in(SAMPLE, wanted)

    def _column(self, option: str) -> Node:
        return only(self.among(self._has[option]), Column(DESIGN_COLUMNS[option]), ONE)

    def _check(self) -> Iterator[Problem]:
        stack = self.stack
        options = [option for option in DESIGN_COLUMNS if self._has[option]]
        if not options and stack.test is None and stack.roles.source is None:
            return
        conditions = [self.kept, FALSE]
        if stack.test is not None:
            flagged = combine("COALESCE(d = 0 OR d = 1, FALSE)", d=stack.test.node)
            conditions[1] = both(self.kept, negation(flagged))
        for option in options:
            value = stack.design[option].node
            applies = self.kept if option == "weights" else TRUE
            conditions += [both(applies, _is_bad(option, value)), combine("x IS NULL", x=value)]
        counts = count_rows(Rows(stack.engine, stack.table), conditions)
        if unknown := counts.get(UNKNOWN, [0, 0])[1]:
            message = (
                f"`{stack.roles.source}` must be 1 in the trial and 0 in the target, and is "
                f"neither in {count(unknown, 'row')}. Use a condition, such as "
                "`source=\"study = 'trial'\"`, or leave those rows out with `Source(where=)`."
            )
            yield Problem(message, None, stack.roles.source, unknown)
        for sample in sorted(set(self.samples) & set(counts)):
            rows, _, unsplit, *found = counts[sample]
            noun = f"{stack.label(sample)} row"
            if unsplit:
                assert stack.test
                message = (
                    f"`{stack.test.text}` says neither testing (1) nor training (0) in "
                    f"{count(unsplit, noun)}. Fill it in, or use `Source(where=)`."
                )
                yield Problem(message, stack.label(sample), stack.test.text, unsplit)
            for option, bad, null in zip(options, found[::2], found[1::2], strict=True):
                optional = option in ("cluster", "frequency") and len(self._has[option]) > 1
                if optional and null == rows and len(stack.samples[sample].samples) > 1:
                    self._has[option].discard(sample)  # this part of the table lacks the column
                elif bad and self.has(option, sample):
                    fault, remedy = _WANTED[option]
                    message = (
                        f"`{stack.design[option].text}` ({option}) is {fault} in "
                        f"{count(bad, noun)}. {remedy}, or leave them out of the data."
                    )
                    yield Problem(message, stack.label(sample), stack.design[option].text, bad)

    def unit_columns(self, sample: int) -> dict[str, Node]:
        """What places a row in the design."""
        stratum = Column("stratum") if self.has("strata", sample) else Keyword("0")
        cluster = {"cluster_id": Column("cluster_id")} if self.has("cluster", sample) else {}
        return {"s": self.sample, "stratum": stratum, **cluster}

    def sizes(self, samples: Sequence[int]) -> str:
        """A query for the units in each stratum, of samples that share a kind of design."""
        stack, first = self.stack, samples[0]
        fpc = Column("fpc") if self.has("fpc", first) else ZERO
        columns = self.unit_columns(first) | {"fpc": fpc}
        rows = Rows(stack.engine, stack.table, both(self.frame, self.among(samples)))
        if self.has("cluster", first):
            sampled = text.aggregate(rows.select(columns), ["1 AS f"], list(columns))
        else:
            sampled = rows.select(columns | {"f": self.f})
        return relation("variance/sizes", stack.engine.dialect, {"sampled": sampled})

    def degrees_of_freedom(self, sample: int) -> float:
        """Clusters less strata, or infinity without clusters. Refuses a stratum of one unit."""
        stack = self.stack
        if not any(self.has(option, sample) for option in ("strata", "cluster", "fpc")):
            return float("inf")
        if self.has("fpc", sample):
            self._check_fpc_is_constant(sample)
        measures = ["SUM(n) - COUNT(*)"]
        measures += [COUNT_IF.format(c) for c in ("n = 1 AND unsampled > 0", "unsampled < 0")]
        ((freedom, lonely, overfull),) = stack.engine.query(
            text.aggregate(self.sizes([sample]), measures)
        )
        unit = "cluster" if self.has("cluster", sample) else "row"
        if overfull:
            raise DataError(
                f"`{stack.design['fpc'].text}` (fpc) is less than the number of {unit}s sampled, "
                f"in {_strata(overfull)}. Give the number of {unit}s in the population."
            )
        if lonely and self.has("strata", sample):
            raise DataError(
                f"`{stack.design['strata'].text}` has {_strata(lonely)} with one {unit} in the "
                f"{stack.label(sample)} sample, which gives no variance. Merge each with another."
            )
        if lonely:
            raise DataError(
                f"The {stack.label(sample)} sample has one {unit}, which gives no variance. Give "
                "`cluster` only to samples with several, through `cfsql.Source`."
            )
        return max(float(freedom or 0), 1.0) if unit == "cluster" else float("inf")

    def _check_fpc_is_constant(self, sample: int) -> None:
        stack = self.stack
        rows = Rows(stack.engine, stack.table, both(self.frame, self.among([sample])))
        query = rows.select({"stratum": self.unit_columns(sample)["stratum"], "fpc": Column("fpc")})
        spreads = text.aggregate(query, ["MAX(fpc) > MIN(fpc) AS varies"], ["stratum"])
        ((varying,),) = stack.engine.query(text.aggregate(spreads, [COUNT_IF.format("varies")]))
        if varying:
            raise SpecificationError(
                f"`{stack.design['fpc'].text}` (fpc) varies within {_strata(varying)}. It is the "
                "size of a stratum's population; name the strata with `strata=`."
            )


def _positive(value: Node) -> Node:
    return combine("x > 0", x=value)


def _strata(number: int) -> str:
    return "1 stratum" if number == 1 else f"{number:,} strata"
