"""Simulated data, and ways to read a result."""

import html
import re

import numpy as np
import polars as pl
import pytest

from tests.reference import expit

ESTIMATORS = ["naive", "om", "ipw", "dr"]
NUMBERS = ["estimate", "std_error", "conf_low", "conf_high"]
ROLES = {"outcome": "y", "treatment": "a", "covariates": ["x1", "x2"]}


def simulate(n=600, seed=0, binary=True, arms=2, samples=2):
    """A stacked table. `g` and `h` are predictions that the covariates do not span."""
    rng = np.random.default_rng(seed)
    x1, x2, hidden = rng.normal(size=(3, n))
    s = (rng.random(n) < expit(0.3 * x1)).astype(int)
    if samples == 3:
        s[rng.random(n) < expit(-1 + 0.3 * x2)] = 2
    a = (rng.random(n) < expit(0.4 * x2 * (s == 0))).astype(int)
    if arms == 3:
        a[rng.random(n) < expit(-0.7 + 0.3 * x1)] = 2
    eta = 0.5 * x1 - 0.3 * x2 + 0.4 * hidden - 0.4 * a
    y = rng.random(n) < expit(eta) if binary else 3 + eta + rng.normal(size=n)
    g, h = 0.4 * x1 + 0.5 * hidden, 0.3 * hidden - 0.4 * x2
    return pl.DataFrame(
        {
            "s": s,
            "x1": x1,
            "x2": x2,
            "a": a,
            "y": y.astype(float),
            "g": expit(g).round(2) if binary else 3 + g,
            "h": expit(h) if binary else 3 + h,
            "sex": rng.choice(["F", "M"], n),
            "ward": rng.choice(["cardiac", "medical", "surgical"], n),
            "w": np.where(s == 1, 1, rng.uniform(20, 80, n)),
            "f": rng.integers(1, 4, n),
            "stratum": rng.integers(3, size=n) * (s != 1),
            "site": rng.integers(8, size=n),
        }
    )


def on_spark(cases, chosen):
    """The cases of a `local` test, of which some run on Spark too."""
    return [pytest.param(own, marks=[pytest.mark.everywhere] * (own in chosen)) for own in cases]


def one(result, **labels):
    """The only row with these labels."""
    table = result.to_polars()
    (row,) = (table.filter(**labels) if labels else table).to_dicts()
    return row


def numbers(result, columns=NUMBERS):
    return result.to_polars().select(columns).to_numpy()


def assert_same(result, other, columns=NUMBERS, tolerance=1e-8):
    found, wanted = numbers(result, columns), numbers(other, columns)
    assert np.isfinite(wanted).any()
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=1e-12)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def sections(report):
    """The text of each section, with a bar after each cell."""
    found = re.findall(r'<section id="(\w+)".*?>(.*?)</section>', report.read_text(), re.DOTALL)
    return {
        name: html.unescape(re.sub("<.*?>", "", re.sub("</t[dh]>", "|", body)))
        for name, body in found
    }
