"""cfsql's version, and those that its numbers depend on."""

import sys

__version__ = "0.1.0"


def versions() -> dict[str, str]:
    from importlib.metadata import version

    packages = ("duckdb", "numpy", "polars", "scikit-learn", "scipy", "sqlglot")
    return {"python": sys.version.split()[0]} | {name: version(name) for name in packages}
