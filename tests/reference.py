"""A slow reference for every estimator, in plain NumPy. It shares no code with cfsql.

`k` scales each row's multiplicity, so that differences in `k` give influence values by definition.
"""

from dataclasses import dataclass, field

import numpy as np

TRIAL, OBSERVATIONAL, TARGET = 1, 0, 2


def expit(x):
    return 1 / (1 + np.exp(-x))


def regress(x, y, c, rows, logistic, at=None):
    """Predictions for all rows, or for the design `at`."""
    at = x if at is None else at
    x, y, c = x[rows], y[rows], c[rows]
    beta = np.zeros(x.shape[1])
    for _ in range(50):
        mu = expit(x @ beta) if logistic else x @ beta
        weights = c * mu * (1 - mu) if logistic else c
        step = np.linalg.solve((x.T * weights) @ x, x.T @ (c * (y - mu)))
        beta += step
        if np.abs(step).max() < 1e-11:
            return expit(at @ beta) if logistic else at @ beta
    raise AssertionError("the reference did not converge")


def solve(x, m1, total, logistic, offset=0):
    """The coefficients at which x'(m1 - total g) is 0."""
    beta = np.zeros(x.shape[1])
    for _ in range(50):
        g = expit(x @ beta + offset) if logistic else x @ beta + offset
        weights = total * g * (1 - g) if logistic else total
        step = np.linalg.solve((x.T * weights) @ x, x.T @ (m1 - total * g))
        beta += step
        if np.abs(step).max() < 1e-11:
            return beta
    raise AssertionError("the reference did not converge")


def log_linear(x, y, c):
    beta = np.r_[np.log(np.average(y, weights=c)), np.zeros(x.shape[1] - 1)]
    for _ in range(50):
        mean = np.exp(x @ beta)
        step = np.linalg.solve((x.T * c * mean) @ x, x.T @ (c * (y - mean)))
        beta += step
        if np.abs(step).max() < 1e-11:
            return np.exp(x @ beta)
    raise AssertionError("the reference did not converge")


def natural_spline(x, knots):
    """An intercept and the truncated power basis."""
    cubes = [
        (np.maximum(x - knot, 0) ** 3 - np.maximum(x - knots[-1], 0) ** 3) / (knots[-1] - knot)
        for knot in knots[:-1]
    ]
    return np.column_stack([np.ones(len(x)), x, *(cube - cubes[-1] for cube in cubes[:-1])])


@dataclass
class Reference:
    data: dict
    setting: str = "observational"
    population: str = "target"
    normalize: bool = True
    trim: float | None = None
    trim_quantile: float | None = None
    by: str | None = None
    cells: bool = False
    pooled: bool = False
    known: dict = field(default_factory=dict)
    threshold: float = 0.4

    def __post_init__(self):
        data, n = self.data, len(self.data["y"])
        self.s, self.g = data["s"], data["g"]
        self.a = data.get("a", np.zeros(n))
        self.y = np.nan_to_num(data["y"])
        self.f, self.w = data.get("f", np.ones(n)), data.get("w", np.ones(n))
        self.binary = set(self.y) <= {0, 1}
        self.groups = data[self.by] if self.by else np.zeros(n)
        self.sources = {"observational": [0], "transport": [1], "joint": [0, 1]}[self.setting]
        self.home = TARGET if TARGET in self.s else OBSERVATIONAL
        self.target = {
            "target": self.s == self.home,
            "treated": (self.s == self.home) & (self.a == 1),
            "trial": self.s == TRIAL,
            "all": np.ones(n, bool),
        }[self.population]
        samples = set(self.sources) | set(self.s[self.target])
        self.used = np.isin(self.s, list(samples))
        if self.cells:
            self.x = np.equal.outer(data["cell"], np.unique(data["cell"])).astype(float)
            return
        link = np.log(self.g / (1 - self.g)) if self.binary else self.g
        dummies = np.equal.outer(self.groups, np.unique(self.groups)[1:])
        self.x = np.column_stack([np.ones(n), data["x1"], data["x2"], link, dummies])

    def case_weights(self, k):
        c = k * self.f * self.w
        if self.population != "all" and "p" not in self.known:
            for sample in np.unique(self.s):
                rows = self.s == sample
                c[rows] *= (k * self.f)[rows].sum() / c[rows].sum()
        return c

    def chance(self, c, sample, arm):
        rows = self.s == sample
        arms = np.unique(self.a[rows])
        if len(arms) == 1:
            return np.full(len(c), float(arm in arms))
        if "e" in self.known:
            return self.known["e"] if arm == 1 else 1 - self.known["e"]
        each = {b: regress(self.x, self.a == b, c, rows, not self.cells) for b in arms}
        return each[arm] / sum(each.values())

    def odds(self, c, sample, others):
        inside = self.s == sample
        p = self.known.get("p")
        if p is None:
            p = regress(self.x, inside, c, inside | others, not self.cells)
        return p / (1 - p)

    def density(self, c, sample):
        """Of a source sample, over that of the target."""
        if self.population == "all":
            odds = {s: self.odds(c, s, self.s == self.home) for s in set(self.s) - {self.home}}
            return odds.get(sample, 1) / (1 + sum(odds.values()))
        if not (self.target & (self.s == sample)).any():
            return self.odds(c, sample, self.target)
        return 1 / self.chance(c, sample, 1) if self.population == "treated" else 1

    def weights(self, k, c, arm, source):
        reach = sum(self.density(c, s) * self.chance(c, s, arm) for s in self.sources)
        t, r = c * self.target, np.where(source, c / reach, 0)
        for group in np.unique(self.groups):
            rows = source & (self.groups == group)
            people = (k * self.f)[rows]
            if self.trim:
                r[rows] = np.minimum(r[rows], people * self.trim * r[rows].sum() / people.sum())
            if self.trim_quantile:
                each = np.repeat(r[rows] / people, self.f[rows].astype(int))
                r[rows] = np.minimum(r[rows], people * np.quantile(each, self.trim_quantile))
            if self.normalize:
                r[rows] *= t[self.groups == group].sum() / r[rows].sum()
        return t, r

    def expect(self, value, c, arm, source, logistic):
        if not self.pooled:
            return regress(self.x, value, c, source, logistic and not self.cells)
        design = lambda a: np.column_stack([self.x, a, a * self.data["x1"]])  # noqa: E731
        under = design(np.full(len(c), arm))
        return regress(design(self.a), value, c, np.isin(self.s, self.sources), logistic, under)

    def estimates(self, k, arm, naive_ignores_arm=False):
        """{(estimator, metric, group): estimate}"""
        c, y, g = self.case_weights(k), self.y, self.g
        sources = np.isin(self.s, self.sources)
        source = sources & (self.a == arm)
        t, r = self.weights(k, c, arm, source)
        mu = self.known["mu"] if "mu" in self.known else self.expect(y, c, arm, source, self.binary)
        values = {"y": (y, mu), "not y": (1 - y, 1 - mu)}
        if not self.binary:
            design = self.x if self.cells else self.x[:, :1]
            noise = regress(design, (y - mu) ** 2, c, source, False)
            values["mse"] = ((y - g) ** 2, (mu - g) ** 2 + noise)
            values["y2"] = (y**2, mu**2 + noise)
            for name, loss in [("mae", abs(y - g)), ("sqrt(abs(y - g))", np.sqrt(abs(y - g)))]:
                values[name] = (loss, self.expect(loss, c, arm, source, False))
        own = c * (sources if naive_ignores_arm else source)
        rules = {
            "naive": (own, lambda v, h: own * v),
            "om": (t, lambda v, h: t * h),
            "ipw": (t, lambda v, h: r * v),
            "dr": (t, lambda v, h: t * h + r * (v - h)),
        }
        found = {}
        for estimator, (total, rule) in rules.items():
            for group in np.unique(self.groups):
                rows = self.groups == group
                masses = {name: rule(*pair)[rows] for name, pair in values.items()}
                metrics = self.binary_metrics if self.binary else self.continuous_metrics
                for metric, value in metrics(masses, total[rows], g[rows], self.f[rows]).items():
                    found[estimator, metric, group] = value
        return found

    def masses(self, k, arm, naive_ignores_arm=False):
        """{estimator: (m1, m1 + m0, t)}"""
        c, sources = self.case_weights(k), np.isin(self.s, self.sources)
        source = sources & (self.a == arm)
        t, r = self.weights(k, c, arm, source)
        mu = self.known.get("mu")
        mu = self.expect(self.y, c, arm, source, self.binary) if mu is None else mu
        own = c * (sources if naive_ignores_arm else source)
        return {
            "naive": (own * self.y, own, own),
            "om": (t * mu, t, t),
            "ipw": (r * self.y, r, t),
            "dr": (t * mu + r * (self.y - mu), t, t),
        }

    def tilted(self, k, arm, eta, q=lambda y: y):
        """{(estimator, metric, group): estimate}, and each estimator's m1 and total mass."""
        c, y, g = self.case_weights(k), self.y, self.g
        source = np.isin(self.s, self.sources) & (self.a == arm)
        t, r = self.weights(k, c, arm, source)
        o, mu, factor = t * source, self.expect(y, c, arm, source, self.binary), np.exp(eta * q(y))
        if self.binary:
            one, zero = np.exp(eta * q(1.0)), np.exp(eta * q(0.0))
            s = mu * one + (1 - mu) * zero
            risks = (mu, mu * one / s)
            values = {"y": (y, *risks), "not y": (1 - y, *(1 - risk for risk in risks))}
        else:
            s = (
                self.expect(factor, c, arm, source, False)
                if self.cells
                else log_linear(self.x, factor, c * source)
            )
            means = mu, self.expect(y, c * factor, arm, source, False)
            design = self.x if self.cells else self.x[:, :1]
            pairs = list(zip(means, (c, c * factor), strict=True))
            noise = [regress(design, (y - mean) ** 2, w, source, False) for mean, w in pairs]
            values = {
                "y": (y, *means),
                "mse": (
                    (y - g) ** 2,
                    *((m - g) ** 2 + v for m, v in zip(means, noise, strict=True)),
                ),
                "y2": (y**2, *(m**2 + v for m, v in zip(means, noise, strict=True))),
            }
            for name, loss in [("mae", abs(y - g)), ("sqrt(abs(y - g))", np.sqrt(abs(y - g)))]:
                values[name] = (loss, *(self.expect(loss, w, arm, source, False) for _, w in pairs))
        lift = (r - o) * factor / s
        weights = o + lift
        for group in np.unique(self.groups) if self.normalize and not self.binary else ():
            weights[self.groups == group] *= (
                t @ (self.groups == group) / (weights @ (self.groups == group))
            )
        rules = {
            "om": lambda v, h, tilted: o * h + (t - o) * tilted,
            "ipw": lambda v, h, tilted: weights * v,
            "dr": lambda v, h, tilted: o * h + (t - o) * tilted + o * (v - h) + lift * (v - tilted),
        }
        found, metrics = {}, self.binary_metrics if self.binary else self.continuous_metrics
        for estimator, rule in rules.items():
            for group in np.unique(self.groups):
                rows = self.groups == group
                masses = {name: rule(*own)[rows] for name, own in values.items()}
                own = metrics(masses, t[rows], g[rows], self.f[rows])
                found |= {(estimator, metric, group): value for metric, value in own.items()}
        totals = {"om": t, "ipw": weights, "dr": t}
        return found, {name: (rule(*values["y"]), totals[name]) for name, rule in rules.items()}

    def targeted(self, k, arm):
        """{(estimator, group): mean}"""
        c, sources, y = self.case_weights(k), np.isin(self.s, self.sources), self.y
        arms = np.unique(self.a[sources]) if self.pooled else [arm]
        t, r = self.weights(k, c, arm, sources & (self.a == arm))
        groups = np.equal.outer(self.groups, np.unique(self.groups))
        mu = self.expect(y, c, arm, sources & (self.a == arm), self.binary)
        low, high = (0, 1) if self.binary else (y[sources].min(), y[sources].max())
        scaled = mu if self.binary else np.clip((mu - low) / (high - low), 5e-4, 1 - 5e-4)
        offset = np.log(scaled / (1 - scaled))
        shift = solve(groups * 1.0, r * (y - low) / (high - low), r, True, offset)
        changed = {"tmle": low + (high - low) * expit(offset + groups @ shift)}
        reach = {
            b: sum(self.density(c, s) * self.chance(c, s, b) for s in self.sources) for b in arms
        }
        each = sum(self.weights(k, c, b, sources & (self.a == b))[1] for b in arms)
        for name, weight, power in [("wreg", each, 0), ("bang_robins", c, -1)]:

            def design(a, power=power):
                extra = [groups * ((a == b) * reach[b] ** power)[:, None] for b in arms]
                pooled = [a, a * self.data["x1"]] if self.pooled else []
                return np.column_stack([self.x, *pooled, *extra])

            rows = sources & np.isin(self.a, arms)
            x, under = design(self.a), design(np.full(len(y), arm))
            _, sizes, directions = np.linalg.svd(x[rows], full_matrices=False)
            kept = directions[sizes > 1e-9 * sizes[0]].T
            changed[name] = regress(x @ kept, y, weight, rows, self.binary, under @ kept)
        return {
            (name, group): (t * own)[rows].sum() / t[rows].sum()
            for name, own in changed.items()
            for group, rows in zip(np.unique(self.groups), groups.T, strict=True)
        }

    def calibration(self, k, arm, naive_ignores_arm, edges, points):
        """{(estimator, metric, group, bin or point): estimate}"""
        to_link = (lambda g: np.log(g / (1 - g))) if self.binary else (lambda g: g)
        back = expit if self.binary else (lambda eta: eta)
        link, found = to_link(self.g), {}
        people = np.repeat(link[self.target], self.f[self.target].astype(int))
        knots = np.quantile(people, np.linspace(0, 1, 4))
        x = natural_spline(link, knots)
        for estimator, masses in self.masses(k, arm, naive_ignores_arm).items():
            for group in np.unique(self.groups):
                m1, total, t = (mass * (self.groups == group) for mass in masses)
                smooth = solve(x, m1, total, self.binary)
                own = {
                    ("calibration_intercept", None): solve(x[:, :1], m1, total, self.binary, link)[
                        0
                    ],
                    ("calibration_slope", None): solve(x[:, :2], m1, total, self.binary)[1],
                    ("ici", None): t @ np.abs(back(x @ smooth) - self.g) / t.sum(),
                }
                curve = back(natural_spline(to_link(np.array(points)), knots) @ smooth)
                own |= {("smooth", point): at for point, at in zip(points, curve, strict=True)}
                for at in range(1, len(edges)):
                    inside = (self.g > edges[at - 1]) & (self.g <= edges[at])
                    own["observed", at] = m1 @ inside / (total @ inside)
                    own["predicted", at] = (t * self.g) @ inside / (t @ inside)
                found |= {(estimator, name, group, at): v for (name, at), v in own.items()}
        return found

    def binary_metrics(self, masses, t, g, f):
        m1, m0, total, positive = masses["y"], masses["not y"], t.sum(), g > self.threshold
        pairs = np.outer(m1, m0) - np.diag(m1 * m0 / f)
        mean, mse = m1.sum() / total, (m1 @ (1 - g) ** 2 + m0 @ g**2) / total
        odds = self.threshold / (1 - self.threshold)
        return {
            "mean": mean,
            "mse": mse,
            "mae": (m1 @ (1 - g) + m0 @ g) / total,
            "log_loss": -(m1 @ np.log(g) + m0 @ np.log(1 - g)) / total,
            "sqrt(abs(y - g))": (m1 @ np.sqrt(1 - g) + m0 @ np.sqrt(g)) / total,
            "scaled_brier": 1 - mse / (mean * (1 - mean)),
            "auc": (pairs * (np.sign(np.subtract.outer(g, g)) + 1) / 2).sum() / pairs.sum(),
            "sensitivity": m1 @ positive / m1.sum(),
            "specificity": m0 @ ~positive / m0.sum(),
            "ppv": m1 @ positive / ((m1 + m0) @ positive),
            "npv": m0 @ ~positive / ((m1 + m0) @ ~positive),
            "net_benefit": (m1 - odds * m0) @ positive / total,
            "oe_ratio": m1.sum() / (t @ g),
        }

    def continuous_metrics(self, masses, t, g, f):
        means = {name: mass.sum() / t.sum() for name, mass in masses.items()}
        return {
            "mean": means["y"],
            "scaled_brier": 1 - means["mse"] / (means["y2"] - means["y"] ** 2),
            "oe_ratio": masses["y"].sum() / (t @ g),
        } | {name: means[name] for name in ("mse", "mae", "sqrt(abs(y - g))")}

    def influence(self, estimator, step=1e-5):
        """The keys of `estimator(k)`, its values, and their slopes in each row's log k."""
        n = len(self.y)
        found = estimator(np.ones(n))
        z = np.zeros((n, len(found)))
        for row in np.flatnonzero(self.used):
            up, down = (estimator(np.exp(h * (np.arange(n) == row))) for h in (step, -step))
            z[row] = [(up[key] - down[key]) / (2 * step) for key in found]
        return list(found), np.array(list(found.values())), z

    def standard_errors(self, z):
        return np.sqrt(np.diag(self.covariance(z)))

    def covariance(self, z):
        strata, clusters = self.data.get("stratum", 0 * self.s), self.data.get("site")
        variance = 0
        for sample, stratum in set(zip(self.s[self.used], strata[self.used], strict=True)):
            rows = (self.s == sample) & (strata == stratum)
            if clusters is None:
                units = np.repeat(z[rows] / self.f[rows, None], self.f[rows].astype(int), axis=0)
            else:
                units = np.array(
                    [z[rows & (clusters == one)].sum(0) for one in set(clusters[rows])]
                )
            variance += len(units) * np.atleast_2d(np.cov(units.T))
        return variance
